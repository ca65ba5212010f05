"""The standard widths of the windows of time into which summaries and charts cut a range."""

from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US

MAX_WINDOWS = 120  # By default, a summary's time range is cut into at most about this many windows.

# The widths that a window may have, in ascending order.
_WINDOW_WIDTHS_US = (
    *(minutes * MINUTE_US for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR_US for hours in (1, 2, 3, 6, 12)),
    *(days * DAY_US for days in (1, 7, 28, 364)),
)


def round_up_window_width_us(min_width_us: float, step_us: int) -> int:
    """Returns the narrowest standard width that is wide enough and a multiple of the step.

    If none is wide enough, it returns the widest.
    """
    widths_us = [width_us for width_us in _WINDOW_WIDTHS_US if width_us % step_us == 0]
    return next((width_us for width_us in widths_us if width_us >= min_width_us), widths_us[-1])
