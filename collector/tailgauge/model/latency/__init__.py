"""The results of latency analysis, as the HTTP API and `--json` give them.

`summary` has a deployment's percentiles and its tail ratio. `explanations` has where one request's time went.
Where there are no spans, latency comes from `engine_rollups`, whose histograms (`buckets`) give only bounds.
"""
