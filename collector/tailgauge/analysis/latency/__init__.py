"""Computes latency summaries, and explains the slowest requests.

Start with `summary`, which turns a `deployment_traffic.DeploymentTraffic` into percentiles and a verdict on
the tail ratio. `tail_split` says why the tail is slow, and `request_explanation` does so for one request.

Without spans, `engine_minutes` sums an engine's samples, `span_coverage` decides which of the minutes count,
and `bounded_latency` adds their histograms to whatever spans there are.
"""
