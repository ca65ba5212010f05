"""The evidence for and against each cause."""
