"""A simulated H100 fleet. All that it sends is labelled as simulated."""
