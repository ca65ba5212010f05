"""Documents for people outside the team."""
