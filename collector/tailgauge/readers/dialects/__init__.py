"""A module for each kind of sender. Each reads a span as a `Reading`, or gives None for another sender's."""
