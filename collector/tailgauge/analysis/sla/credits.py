"""Service credits, from an objective's tiers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal
from zoneinfo import ZoneInfo

from tailgauge.analysis.sla.assessor import Assessor
from tailgauge.model.calendars import period_ending
from tailgauge.model.history import Version
from tailgauge.model.objectives import EACH, CreditTier, Objective, Period
from tailgauge.model.standings import Credit, Standing, Verdict
from tailgauge.model.times import Range, to_unix_us
from tailgauge.model.units import format_attainment, format_percent


def credits_of_tenants(
    assessor: Assessor, version: Version, elapsed: Range, span: Range, zone: ZoneInfo, is_over: bool = False
) -> Iterator[Credit]:
    """Yields the credits that a shared objective owes or may owe to tenants, as their reports have them.

    `elapsed` is the part of `span` that has passed.
    """
    if version.objective.tenant is not None or not version.objective.credits:
        return
    # Judging each tenant as a subject groups the requests once, and not once for every tenant.
    for_each = replace(version, objective=version.objective.model_copy(update={"tenant": EACH}))
    for subject in assessor.subjects(for_each, elapsed):
        measured = assessor.measure(for_each, subject, elapsed.cut_to(version.in_force))
        if subject.tenant and measured.counts.good < version.objective.target_ratio * measured.total:
            standing = assessor.standing(for_each, subject, elapsed)
            credit = credit_of(assessor, for_each, standing, span, zone, is_over)
            if standing.verdict is Verdict.BREACHED and credit.state != "none":
                yield credit


def credit_of(
    assessor: Assessor, version: Version, standing: Standing, span: Range, zone: ZoneInfo, is_over: bool
) -> Credit:
    objective = version.objective

    def credit(
        state: Literal["due", "none", "withheld", "provisional"], ratio: float | None, why: str
    ) -> Credit:
        names = {"objective": objective.name, "version": standing.version, "subject": standing.subject.label}
        return Credit.model_validate(
            names
            | {
                "tenant": standing.tenant,
                "simulated": standing.simulated,
                "state": state,
                "credit_ratio": ratio,
                "reason": why,
            }
        )

    attained = standing.attainment_ratio
    if standing.verdict is Verdict.TOO_LITTLE_DATA or attained is None:
        return credit("withheld", None, standing.reason)
    if standing.verdict is Verdict.MET:
        return credit("none", 0, "The objective was met.")
    told = f"Attainment was {format_attainment(attained, objective.target_ratio)}"
    judged_range = Range(to_unix_us(standing.start), to_unix_us(standing.end))
    tier = _find_tier(objective, attained)
    worst_tier = _find_tier(
        objective, attained * assessor.seen_share(version, standing.subject, judged_range)
    )
    told += (
        f", below the tier of {format_percent(tier.below_ratio)}."
        if tier
        else ", which is not below any tier."
    )
    if worst_tier and worst_tier != tier:
        told += f" Missing data could bring the credit to {format_percent(worst_tier.credit_ratio)}."
    if tier is None:
        return credit("withheld", None, told) if worst_tier else credit("none", 0, told)
    if not is_over:
        return credit("provisional", tier.credit_ratio, f"{told} The period is not over.")
    if judged_range.length_us < span.length_us:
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


def _find_tier(objective: Objective, attainment_ratio: float) -> CreditTier | None:
    """Returns the lowest tier that the attainment is below."""
    reached = (tier for tier in objective.credits if round(attainment_ratio, 12) < tier.below_ratio)
    return min(reached, key=lambda tier: tier.below_ratio, default=None)
