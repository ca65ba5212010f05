"""Renders the result of `tailgauge analyze` as one HTML page. Start with `page`."""
