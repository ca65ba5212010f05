"""Turns the series that a Prometheus has stored into the samples that an agent would have sent.

Start with `pages`, which converts the raw series of one time range. Nothing here uses the network:
`service.prometheus` asks a server, and `saved_replies` reads files.

- `replies` parses the query API's JSON into the `RawSeries` of `raw_series`.
- `targets` sorts an engine's series by scrape target, and `scrapes` lines them up by time.
- `duplicates` finds the targets that scrape one engine at different addresses.
- `engine_metrics` and `histograms` compute the values, and `exporters` adds GPUs, hosts and pods.
"""
