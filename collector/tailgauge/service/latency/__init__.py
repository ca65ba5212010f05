"""Answers queries about latency, by loading stored data and passing it to `analysis.latency`.

Start with `fleet_summary`, which is behind `GET /api/v1/summary`. `request_lookup` is behind
`tailgauge explain`. `engine_rollups` keeps the stored roll-ups of engines' metrics up to date.
"""
