"""`tailgauge-agent tap`: a pass-through that times what passes."""
