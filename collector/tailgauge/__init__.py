"""The collector, the analysis and the command line."""
