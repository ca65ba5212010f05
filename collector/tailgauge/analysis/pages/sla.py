"""Objectives in the order of their urgency, and how a budget was spent."""

from collections.abc import Sequence
from itertools import pairwise

from tailgauge.analysis.sla.books import Books
from tailgauge.analysis.sla.measuring import Measurer
from tailgauge.analysis.summary import window_width_us
from tailgauge.model.history import Version
from tailgauge.model.pages.sla import BurnDown
from tailgauge.model.standings import Standing, Verdict
from tailgauge.model.times import MINUTE_US, Range, ceil_to, to_datetime
from tailgauge.model.units import counted

_MAX_STEPS = 28


def worst_first(standings: Sequence[Standing]) -> list[Standing]:
    def rank(one: Standing) -> tuple[object, ...]:
        return not one.contractual, one.verdict.order, (one.budget and one.budget.left_ratio) or 0

    return sorted(standings, key=rank)


def headline(standings: Sequence[Standing]) -> str:
    contractual = [one for one in standings if one.contractual]
    chosen, what = (contractual, "contractual objective") if contractual else (standings, "objective")
    parts = [
        f"{count:,} {label}"
        for label in dict.fromkeys(one.verdict_label for one in chosen)
        for count in [sum(one.verdict_label == label for one in chosen)]
    ]
    breached = sum(one.verdict is Verdict.BREACHED and not one.contractual for one in standings)
    others = f" Of the others, {breached:,} breached." if contractual and breached else ""
    return (
        f"Of {counted(len(chosen), what)}: {', '.join(parts)}.{others}"
        if chosen
        else "There is no objective."
    )


def burn_edges_us(span: Range) -> list[int]:
    step_us = window_width_us(span.length_us / _MAX_STEPS, MINUTE_US)
    return [span.start_us, *range(ceil_to(span.start_us + 1, step_us), span.end_us, step_us), span.end_us]


def burn_down(standing: Standing, version: Version, books: Books, edges_us: Sequence[int]) -> BurnDown:
    """Against the budget as it stands now, which has grown with each request of the period."""
    budget = standing.budget
    if not budget or budget.left_ratio is None:
        return BurnDown(standing=standing, points=[], finding=f"Its budget is unknown. {standing.reason}")
    measurer = Measurer(books, None)
    steps = [measurer.bad_in(version, standing, Range(*pair)) for pair in pairwise(edges_us)]
    # The steps are read later than the budget, and from histograms, so they give only its shape.
    seen, spent = sum(filter(None, steps)), 0
    points: list[tuple[int, float | None]] = [(edges_us[0], 1)]
    for end_us, bad in zip(edges_us[1:], steps, strict=True):
        spent += bad or 0
        left = 1 - (1 - budget.left_ratio) * (spent / seen if seen else end_us == edges_us[-1])
        points.append((end_us, None if bad is None else left))
    finding = (
        f"{budget.bad:,} of {budget.total:,} {standing.counted} were bad in the {budget.period}, and the"
        f" budget is {budget.allowed:,.0f}: {budget.label}."
    )
    return BurnDown(
        standing=standing, points=[(to_datetime(at), left) for at, left in points], finding=finding
    )
