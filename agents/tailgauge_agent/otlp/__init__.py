"""Receiving OTLP traces. The agent and the collector both use this."""
