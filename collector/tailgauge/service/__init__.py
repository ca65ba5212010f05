"""The collector: ingest, queries and the background worker."""
