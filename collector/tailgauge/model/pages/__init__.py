"""What each page of the dashboard is given."""
