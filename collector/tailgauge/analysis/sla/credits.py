"""Works out the service credit that a breach earns, from the objective's credit tiers."""

from dataclasses import replace
from typing import NamedTuple
from zoneinfo import ZoneInfo

from tailgauge.analysis.slo.evaluator import SloEvaluator
from tailgauge.model.calendars import find_period_ending_at
from tailgauge.model.slo.history import ObjectiveVersion
from tailgauge.model.slo.objectives import WILDCARD, BudgetPeriod, CreditTier, Objective
from tailgauge.model.slo.status import CreditState, ServiceCredit, SloStatus, Verdict
from tailgauge.model.times import TimeRange, to_unix_us
from tailgauge.model.units import format_percent


class BillingPeriod(NamedTuple):
    """The time range whose fee a credit is a share of."""

    time_range: TimeRange
    zone: ZoneInfo
    is_over: bool


class _CreditDecision(NamedTuple):
    """The fields of a `ServiceCredit` that the tiers and the period decide."""

    state: CreditState
    credit_ratio: float | None
    reason: str


def compute_credit(
    evaluator: SloEvaluator, version: ObjectiveVersion, status: SloStatus, period: BillingPeriod
) -> ServiceCredit:
    """Returns the credit for one status of an objective that has credit tiers."""
    decision = _decide_credit(evaluator, version, status, period)
    return ServiceCredit(
        objective=version.objective.name,
        version=status.version,
        subject=status.subject.label,
        tenant=status.tenant,
        simulated=status.simulated,
        state=decision.state,
        credit_ratio=decision.credit_ratio,
        reason=decision.reason,
    )


def compute_tenant_credits(
    evaluator: SloEvaluator, version: ObjectiveVersion, elapsed_range: TimeRange, period: BillingPeriod
) -> list[ServiceCredit]:
    """Returns the credits that an objective for all tenants together owes, or may owe, to single tenants.

    It can be met overall and still be breached for one tenant, whose own report then shows a credit. The
    operator must see that credit too. `elapsed_range` is the part of the period that has passed.
    """
    objective = version.objective
    if objective.tenant is not None or not objective.credits:
        return []
    # Making each tenant a subject groups the requests once, instead of once for every tenant.
    per_tenant = replace(version, objective=objective.model_copy(update={"tenant": WILDCARD}))
    credits = []
    for subject in evaluator.list_subjects(per_tenant, elapsed_range):
        measurement = evaluator.measure(per_tenant, subject, elapsed_range.clip_to(version.in_force))
        # Only a tenant below the target is worth a full evaluation.
        if subject.tenant and measurement.counts.good < objective.target_ratio * measurement.total:
            status = evaluator.evaluate(per_tenant, subject, elapsed_range)
            credit = compute_credit(evaluator, per_tenant, status, period)
            if status.verdict is Verdict.BREACHED and credit.state != "none":
                credits.append(credit)
    return credits


def _decide_credit(
    evaluator: SloEvaluator, version: ObjectiveVersion, status: SloStatus, period: BillingPeriod
) -> _CreditDecision:
    """Finds the tier that a breach reached, and whether missing data or the period leaves it open."""
    objective = version.objective
    attainment_ratio = status.max_attainment_ratio
    if status.verdict is Verdict.TOO_LITTLE_DATA or attainment_ratio is None:
        return _CreditDecision("withheld", None, status.reason)
    if status.verdict is Verdict.MET:
        return _CreditDecision("none", 0, "The objective was met.")

    evaluated_range = TimeRange(to_unix_us(status.start), to_unix_us(status.end))
    seen_ratio = evaluator.compute_seen_ratio(version, status.subject, evaluated_range)
    tier = _find_tier(objective, attainment_ratio)
    lowest_ratio = status.attainment_bounds[0] if status.attainment_bounds else attainment_ratio
    worst_case_tier = _find_tier(objective, lowest_ratio * seen_ratio)

    reason = f"Attainment was {status.attainment_label}"
    if (lowest_tier := _find_tier(objective, lowest_ratio)) and lowest_tier != tier:
        least = format_percent(tier.credit_ratio) if tier else "nothing"
        reason += f", so the credit lies between {least} and {format_percent(lowest_tier.credit_ratio)}."
        advice = evaluator.explain_undecided(version, status.subject, evaluated_range)
        return _CreditDecision("withheld", None, " ".join([reason, *advice]))
    if tier:
        reason += f", below the tier of {format_percent(tier.below_ratio)}."
    else:
        reason += ", which is not below any tier."
    if worst_case_tier and worst_case_tier != tier:
        reason += f" Missing data could bring the credit to {format_percent(worst_case_tier.credit_ratio)}."

    if tier is None:
        return (
            _CreditDecision("withheld", None, reason)
            if worst_case_tier
            else _CreditDecision("none", 0, reason)
        )
    if why_provisional := _explain_why_provisional(objective, evaluated_range, period):
        return _CreditDecision("provisional", tier.credit_ratio, f"{reason} {why_provisional}")
    return _CreditDecision("due", tier.credit_ratio, reason)


def _explain_why_provisional(
    objective: Objective, evaluated_range: TimeRange, period: BillingPeriod
) -> str | None:
    """Says why a credit is not final for this period, or returns None if it is."""
    if not period.is_over:
        return "The period is not over."
    if evaluated_range.length_us < period.time_range.length_us:
        return "This version held for only part of the range."
    settling_periods: list[BudgetPeriod] = [objective.period]
    if isinstance(objective.period, int):
        # A rolling period has no end of its own, so any whole week or month settles it too.
        settling_periods += ["week", "month"]
    end_us = period.time_range.end_us
    settling_ranges = [find_period_ending_at(unit, end_us, period.zone) for unit in settling_periods]
    if period.time_range not in settling_ranges:
        return f"It is settled by the {objective.period_label}."
    return None


def _find_tier(objective: Objective, attainment_ratio: float) -> CreditTier | None:
    """Returns the lowest tier that the attainment is below."""
    # The rounding keeps an attainment of exactly a tier's edge from falling below it by a float's last bit.
    reached_tiers = (tier for tier in objective.credits if round(attainment_ratio, 12) < tier.below_ratio)
    return min(reached_tiers, key=lambda tier: tier.below_ratio, default=None)
