"""Finds the periods in which a deployment's requests lost their tenant, as after a mistyped header."""

from collections.abc import Collection

import numpy as np

from tailgauge.model.activity import Rows
from tailgauge.model.ledger import Ledger
from tailgauge.model.requests import Viewpoint
from tailgauge.model.times import HOUR_US, MINUTE_US, Range, join_ranges

_MIN_HOURS = 6  # With fewer hours of traffic, minutes are compared.
_REFERENCE_SHARE = 0.25
_ANONYMOUS_RISE = 1.5
# Anonymous traffic that comes and goes this often, within a day each time, is a habit such as a nightly job.
_MIN_HABIT_PERIODS = 5
_MAX_HABIT_US = 20 * HOUR_US


def find_unlabelled_periods(
    ledger: Ledger, time_range: Range, deployments: Collection[str]
) -> dict[tuple[str, Viewpoint], list[Range]]:
    """Returns, for each view that has any, the periods in which anonymous requests replaced labelled ones."""
    periods = {}
    for key, rows in ledger.tenant_counts(time_range.outer(HOUR_US), HOUR_US, deployments).items():
        if rows["has_tenant"].all() or not rows["has_tenant"].any():
            continue
        if len(np.unique(rows["start_us"] // HOUR_US)) >= _MIN_HOURS:
            periods[key] = _without_habits(_find_periods(rows, HOUR_US))
        elif (by_minute := ledger.tenant_counts(time_range, MINUTE_US, [key[0]]).get(key)) is not None:
            periods[key] = _find_periods(by_minute, MINUTE_US)
    return {key: ranges for key, ranges in periods.items() if ranges}


def _find_periods(rows: Rows, step_us: int) -> list[Range]:
    rows = rows[rows["requests"] > 0]
    steps, step_of_row = np.unique(rows["start_us"] // step_us, return_inverse=True)
    labelled, anonymous = (
        np.bincount(step_of_row, rows["requests"] * chosen, len(steps))
        for chosen in (rows["has_tenant"], ~rows["has_tenant"])
    )
    if not labelled.any():
        return []
    # What is usual is taken from the best-labelled steps, as the label may be missing for most of the range.
    anonymous_share = anonymous / (anonymous + labelled)
    is_reference = anonymous_share <= np.quantile(anonymous_share[labelled > 0], _REFERENCE_SHARE)
    usual_labelled, usual_anonymous = (np.median(counts[is_reference]) for counts in (labelled, anonymous))
    has_risen = anonymous > _ANONYMOUS_RISE * usual_anonymous + 3 * np.sqrt(usual_anonymous)
    has_fallen = (labelled == 0) | (labelled < usual_labelled - 2 * np.sqrt(usual_labelled))
    # Steps without any request do not end a period.
    edges = np.flatnonzero(np.diff(has_risen & has_fallen, prepend=False, append=False))
    return join_ranges(
        (
            Range(int(steps[first]) * step_us, int(steps[end - 1] + 1) * step_us)
            for first, end in zip(edges[::2], edges[1::2], strict=True)
        ),
        step_us,
    )


def _without_habits(periods: list[Range]) -> list[Range]:
    long_periods = [period for period in periods if period.length_us > _MAX_HABIT_US]
    return long_periods if len(periods) - len(long_periods) >= _MIN_HABIT_PERIODS else periods
