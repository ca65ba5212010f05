"""Builds the SLA page's objectives: ranks them, sums them up, and charts how an error budget was spent."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from tailgauge.analysis.latency.window_widths import round_up_window_width_us
from tailgauge.analysis.slo.measurer import SliMeasurer
from tailgauge.analysis.slo.reader import SliReader
from tailgauge.model.pages.sla import BurnDown
from tailgauge.model.slo.history import ObjectiveVersion
from tailgauge.model.slo.status import SloStatus, Verdict, format_count_bounds
from tailgauge.model.times import MINUTE_US, TimeRange, ceil_to, to_datetime
from tailgauge.model.units import format_count

# The bad events are counted separately for each step of a burn-down, so there are few steps.
_MAX_BURN_DOWN_STEPS = 28


def sort_statuses(statuses: Sequence[SloStatus]) -> list[SloStatus]:
    """Puts contractual objectives first, then the worst verdict, and then the least budget left."""

    def rank(status: SloStatus) -> tuple[object, ...]:
        left_ratio = status.budget.min_left_ratio if status.budget else None
        return not status.contractual, status.verdict.sort_order, left_ratio or 0

    return sorted(statuses, key=rank)


def describe_statuses(statuses: Sequence[SloStatus]) -> str:
    """Counts the objectives by verdict. If some are contractual, the sentence is about those."""
    if not statuses:
        return "There is no objective."
    contractual = [status for status in statuses if status.contractual]
    leading_statuses = contractual or statuses
    noun = "contractual objective" if contractual else "objective"
    verdict_counts = Counter(status.verdict_label for status in leading_statuses)
    verdicts = ", ".join(f"{count:,} {label}" for label, count in verdict_counts.items())
    headline = f"Of {format_count(len(leading_statuses), noun)}: {verdicts}."
    other_breaches = sum(status.verdict is Verdict.BREACHED and not status.contractual for status in statuses)
    if contractual and other_breaches:
        headline += f" Of the others, {other_breaches:,} breached."
    return headline


def build_burn_down(
    status: SloStatus, version: ObjectiveVersion, reader: SliReader, time_range: TimeRange
) -> BurnDown:
    """Computes how much of an error budget was left after each step of the range.

    Every point is a share of the budget at its present size, although the budget has grown with each
    request of the period.
    """
    budget = status.budget
    if not budget or budget.min_left_ratio is None:
        return BurnDown(status=status, points=[], finding=f"Its budget is unknown. {status.reason}")
    # Of two bounds, the curve follows the one that the verdict needs.
    is_met = status.verdict is Verdict.MET
    final_ratio = budget.left_bounds[1] if budget.left_bounds and not is_met else budget.min_left_ratio
    measurer = SliMeasurer(reader, None)
    steps = _divide_into_steps(time_range)
    bad_counts = [measurer.count_bad(version, status, step) for step in steps]

    # These counts are read later than the budget was, and from histograms, so their sum can differ from
    # the budget's. They give only the curve's shape, which is scaled to end at what the budget has left.
    total_bad = sum(bad or 0 for bad in bad_counts)
    bad_so_far = 0
    points: list[tuple[datetime, float | None]] = [(to_datetime(time_range.start_us), 1)]
    for step, bad in zip(steps, bad_counts, strict=True):
        bad_so_far += bad or 0
        # With no shape to follow, whatever was spent is drawn in the last step.
        is_last_step = step.end_us == time_range.end_us
        progress_ratio = bad_so_far / total_bad if total_bad else float(is_last_step)
        left_ratio = 1 - (1 - final_ratio) * progress_ratio
        points.append((to_datetime(step.end_us), None if bad is None else left_ratio))
    finding = (
        f"{format_count_bounds(budget.bad, budget.undecided)} of {budget.total:,} {status.counted} were bad"
        f" in the {budget.period}, and the budget is {budget.allowed:,.0f}: {budget.label}."
    )
    if budget.left_bounds:
        finding += f" The line is the {'least' if is_met else 'most'} that can be left."
    return BurnDown(status=status, points=points, finding=finding)


def _divide_into_steps(time_range: TimeRange) -> list[TimeRange]:
    """Cuts a range at round times. The first and the last step may be shorter than the others."""
    start_us, end_us = time_range
    step_us = round_up_window_width_us(time_range.length_us / _MAX_BURN_DOWN_STEPS, MINUTE_US)
    inner_edges_us = range(ceil_to(start_us + 1, step_us), end_us, step_us)
    return [TimeRange(*edges_us) for edges_us in pairwise([start_us, *inner_edges_us, end_us])]
