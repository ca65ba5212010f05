"""Stores the roll-ups of engines' metrics, from which latency is known where there are no spans.

`engine_rollups` writes them, and `engine_queries` reads those of a time range.
"""
