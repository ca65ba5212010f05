"""The node agent, and the wire formats that it shares with the collector."""
