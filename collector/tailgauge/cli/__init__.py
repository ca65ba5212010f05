"""The `tailgauge` command."""
