"""Diagnoses days of a Prometheus's scrapes, for which the analysis of every second would be too slow.

Start with `analyzer`. It learns baselines from a few hours that `condensed` picks, has `screen` compare every
scrape with those, and runs the usual analysis around the times that stand out.
"""
