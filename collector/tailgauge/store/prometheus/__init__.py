"""Stores how far each Prometheus that the collector follows has been read."""
