"""Who may do what at the collector."""
