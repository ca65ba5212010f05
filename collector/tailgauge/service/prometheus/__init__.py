"""Reads a Prometheus server, for the running collector and for `analyze` and `import` alike.

Start with `history`, which reads a time range page by page. `client` sends the queries, and `connection` sets
up its credentials. `readers.prometheus` turns the replies into samples.
"""
