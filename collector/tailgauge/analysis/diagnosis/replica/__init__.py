"""Lays out one replica's raw requests and samples in five-second windows. Nothing here uses a baseline.

Start with `segment_data.py`. Its `SegmentData` is what the rest of the diagnosis reads, and it is built from:

- `segments.py`, which cuts the data at restarts, and `grid.py`, the windows.
- `node_series.py` and `counters.py`, the samples of the replica's nodes, which `worker_nodes.py` finds.
- `request_traffic.py` and `engine_load.py`, the load according to the spans and to the engine's metrics.
- `window_traffic.py`, which chooses between those two for what arrived in each window, and for its TTFT.
- `observations.py`, which pairs each observed latency with the load that should explain it.
- `speculation.py`, the tokens that each step gave.

`ownership.py` decides which replica is diagnosed from an engine's metrics at each time.
`coverage.py` tells whether a reading was sound, and `blackouts.py` finds when no GPU of a node answered.
"""
