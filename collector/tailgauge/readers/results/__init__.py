"""Results of benchmarks, and tables of requests: a module for each format."""
