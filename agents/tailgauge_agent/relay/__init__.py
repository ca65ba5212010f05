"""The way of a span through the agent: bind, scrub, spool, send."""
