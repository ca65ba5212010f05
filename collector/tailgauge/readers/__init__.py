"""Bytes to requests and samples. Files and the live service share these."""
