"""The shared vocabulary: requests, samples, roll-ups, windows, incidents and summaries."""
