"""Sources of single token gaps, and of the requests that engines leave out."""
