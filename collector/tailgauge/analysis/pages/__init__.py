"""Every figure, order and sentence that the dashboard shows."""
