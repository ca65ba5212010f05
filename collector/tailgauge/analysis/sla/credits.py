"""Service credits, from an objective's tiers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal
from zoneinfo import ZoneInfo

from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.model.calendars import period_ending
from tailgauge.model.history import Version
from tailgauge.model.objectives import EACH, Objective, Period
from tailgauge.model.standings import Credit, Standing, Verdict
from tailgauge.model.times import Range, to_unix_us
from tailgauge.model.units import format_attainment, format_percent


def credits_of_tenants(
    assessor: Assessor, version: Version, elapsed: Range, span: Range, zone: ZoneInfo, is_over: bool = False
) -> Iterator[Credit]:
    """Yields the credits that a shared objective owes to single tenants, as their own reports have them.

    `elapsed` is the part of `span` that has passed.
    """
    if version.objective.tenant is not None or not version.objective.credits:
        return
    # Judging each tenant as a subject groups the requests once, and not once for every tenant.
    for_each = replace(version, objective=version.objective.model_copy(update={"tenant": EACH}))
    highest_tier = max(tier.below_ratio for tier in version.objective.credits)
    for subject in assessor.subjects(for_each, elapsed):
        measured = assessor.measure(for_each, subject, elapsed.cut_to(version.in_force))
        if subject.tenant and measured.counts.good < highest_tier * measured.total:
            standing = assessor.standing(for_each, subject, elapsed)
            if (credit := credit_of(version.objective, standing, span, zone, is_over)).is_owed:
                yield credit


def credit_of(objective: Objective, standing: Standing, span: Range, zone: ZoneInfo, is_over: bool) -> Credit:
    def credit(
        state: Literal["due", "none", "withheld", "provisional"], ratio: float | None, why: str
    ) -> Credit:
        names = {"objective": objective.name, "version": standing.version, "subject": standing.subject.label}
        return Credit.model_validate(
            names | {"tenant": standing.tenant, "state": state, "credit_ratio": ratio, "reason": why}
        )

    attained = standing.attainment_ratio
    if standing.verdict is Verdict.TOO_LITTLE_DATA or attained is None:
        return credit("withheld", None, standing.reason)
    if standing.verdict is Verdict.MET:
        return credit("none", 0, "The objective was met.")
    told = f"Attainment was {format_attainment(attained, objective.target_ratio)}"
    if not (reached := [tier for tier in objective.credits if round(attained, 12) < tier.below_ratio]):
        return credit("none", 0, f"{told}, which is not below any tier.")
    tier = min(reached, key=lambda tier: tier.below_ratio)
    told += f", below the tier of {format_percent(tier.below_ratio)}."
    if not is_over:
        return credit("provisional", tier.credit_ratio, f"{told} The period is not over.")
    if to_unix_us(standing.end) - to_unix_us(standing.start) < span.length_us:
        return credit(
            "provisional", tier.credit_ratio, f"{told} This version held for only part of the range."
        )
    # A rolling period has no end of its own, so any whole week or month settles it too.
    periods: list[Period] = (
        [objective.period] if isinstance(objective.period, str) else [objective.period, "week", "month"]
    )
    if span not in [period_ending(period, span.end_us, zone) for period in periods]:
        return credit(
            "provisional", tier.credit_ratio, f"{told} It is settled by the {objective.period_label}."
        )
    return credit("due", tier.credit_ratio, told)
