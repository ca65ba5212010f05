"""The alert rules for an error budget that is being spent too fast: `fast_burn` and `slow_burn`.

The burn rate is the share of bad events divided by the share that the objective allows. These are
multiwindow, multi-burn-rate alerts: each tier fires only if the rate is above its threshold over a long
window, which shows that it matters, and over a short one, which shows that it is still going on. Where an
engine's buckets give only bounds, the rate is the lower one.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tailgauge.alerts.rules.bad_requests import BurnCounts, OutageFailureCounter
from tailgauge.alerts.rules.objective_context import ObjectiveAlertContext
from tailgauge.model.alerting.alerts import AlertName
from tailgauge.model.alerting.state import AlertCondition
from tailgauge.model.config import AlertPolicy
from tailgauge.model.slo.objectives import Objective
from tailgauge.model.slo.status import SloStatus, format_count_bounds
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, SECOND_US, ceil_to
from tailgauge.model.units import UNKNOWN, format_count, format_duration, format_percent


class BurnRateTier(NamedTuple):
    """A burn rate, and the two windows in which it must be exceeded for an alert to fire."""

    name: AlertName
    long_us: int
    short_us: int
    burn_rate: float


# These tiers are for a period of 30 days. They fire at 2%, 5%, 10% and 10% of its budget.
_TIER_PERIOD_DAYS = 30
_TIERS = (
    BurnRateTier(AlertName.FAST_BURN, long_us=HOUR_US, short_us=5 * MINUTE_US, burn_rate=14.4),
    BurnRateTier(AlertName.FAST_BURN, long_us=6 * HOUR_US, short_us=30 * MINUTE_US, burn_rate=6),
    BurnRateTier(AlertName.SLOW_BURN, long_us=DAY_US, short_us=2 * HOUR_US, burn_rate=3),
    BurnRateTier(AlertName.SLOW_BURN, long_us=3 * DAY_US, short_us=6 * HOUR_US, burn_rate=1),
)
MAX_WINDOW_US = max(tier.long_us for tier in _TIERS)

_CALENDAR_PERIOD_DAYS = {"week": 7, "month": 30, "quarter": 91}
# Events are counted by the minute, so a window must be a few minutes long.
_MIN_WINDOW_US = 3 * MINUTE_US
# With a low target, even total failure is below the usual thresholds. This share of bad events always fires.
_MAX_REQUIRED_BAD_RATIO = 0.5
# A firing alert continues until the rate is below this share of its threshold, so that it does not flap.
_RESOLVE_BELOW_RATIO = 0.5
# Rounding to this many digits removes the floating-point error from values such as 1 - 0.999.
_RATIO_DIGITS = 12


def scale_tiers(objective: Objective) -> list[BurnRateTier]:
    """Returns the tiers adapted to an objective's period and target.

    A shorter period shrinks the windows and keeps the rates. Lowering the rates instead could take them
    below 1, which would alert on a service that meets its objective.
    """
    period = objective.period
    period_days = period if isinstance(period, int) else _CALENDAR_PERIOD_DAYS[period]
    max_burn_rate = max(_MAX_REQUIRED_BAD_RATIO / (1 - objective.target_ratio), 1)

    def scale_window(window_us: int) -> int:
        scaled_us = window_us * min(period_days, _TIER_PERIOD_DAYS) // _TIER_PERIOD_DAYS
        return max(ceil_to(scaled_us, MINUTE_US), _MIN_WINDOW_US)

    return [
        BurnRateTier(
            tier.name,
            scale_window(tier.long_us),
            scale_window(tier.short_us),
            min(tier.burn_rate, max_burn_rate),
        )
        for tier in _TIERS
    ]


def list_windows_us(objective: Objective) -> list[int]:
    """Returns the lengths of all the windows that an objective's tiers use, the shortest first."""
    tiers = scale_tiers(objective)
    return sorted({tier.long_us for tier in tiers} | {tier.short_us for tier in tiers})


def evaluate_burn_rates(context: ObjectiveAlertContext, policy: AlertPolicy) -> Iterator[AlertCondition]:
    """Yields the conditions for `fast_burn` and `slow_burn`, where one is exceeded or already firing."""
    is_fast_burn_active = False
    for name in (AlertName.FAST_BURN, AlertName.SLOW_BURN):
        is_firing = context.build_key(name) in context.firing_keys
        tier = _find_exceeded_tier(context.objective, name, context.windows.count_events, policy, is_firing)
        # A fast burn is also a slow one, so no `slow_burn` starts while `fast_burn` is alerting.
        if is_firing or (tier and not is_fast_burn_active):
            yield _build_condition(context, name, tier, policy)
        is_fast_burn_active = tier is not None and policy.severities.get(name) is not None


def _find_exceeded_tier(
    objective: Objective,
    name: AlertName,
    count_events: Callable[[int], BurnCounts],
    policy: AlertPolicy,
    is_firing: bool,
) -> BurnRateTier | None:
    """Returns the first of an alert's tiers whose threshold is exceeded, or None."""
    allowed_ratio = 1 - objective.target_ratio
    windows_us = list_windows_us(objective)

    def count_latest_events(min_window_us: int, max_window_us: int) -> BurnCounts:
        """Counts over the shortest window with enough requests, since a few good ones are no recovery."""
        for window_us in windows_us:
            if min_window_us <= window_us < max_window_us:
                counts = count_events(window_us)
                if counts.total >= policy.min_requests:
                    return counts
        return count_events(max_window_us)

    def is_exceeded(tier: BurnRateTier) -> bool:
        threshold_ratio = round(tier.burn_rate * allowed_ratio, _RATIO_DIGITS)
        long_counts = count_events(tier.long_us)
        if is_firing:
            latest_counts = count_latest_events(tier.short_us, tier.long_us)
            return (
                min(long_counts.bad_ratio, latest_counts.bad_ratio) > threshold_ratio * _RESOLVE_BELOW_RATIO
            )
        if long_counts.total < policy.min_requests or long_counts.bad < policy.min_bad_requests:
            return False
        # A problem that is over still fills both windows of a slow tier. To keep it from firing again from
        # those, the very latest requests must be bad too.
        short_counts = count_events(tier.short_us)
        latest_counts = count_latest_events(windows_us[0], tier.long_us)
        return min(long_counts.bad_ratio, short_counts.bad_ratio, latest_counts.bad_ratio) > threshold_ratio

    return next((tier for tier in scale_tiers(objective) if tier.name is name and is_exceeded(tier)), None)


def _build_condition(
    context: ObjectiveAlertContext, name: AlertName, exceeded_tier: BurnRateTier | None, policy: AlertPolicy
) -> AlertCondition:
    """Describes the burn. With no exceeded tier it is over, and the figures are those of the first tier."""
    objective = context.objective
    tier = exceeded_tier or next(tier for tier in scale_tiers(objective) if tier.name is name)
    long_counts = context.windows.count_events(tier.long_us)
    short_counts = context.windows.count_events(tier.short_us)
    status = context.windows.evaluate(tier.short_us)
    # The deployments and the kind of bad request are taken from the latest window that has any.
    bad_window_us = tier.short_us if short_counts.bad else tier.long_us
    deployments = context.find_deployments(bad_window_us)

    burn_rate = long_counts.bad_ratio / context.allowed_ratio
    rate = f"at least {burn_rate:.1f}×" if long_counts.undecided else f"{burn_rate:.1f}×"
    long_summary = _describe_window(long_counts, tier.long_us, status)
    short_summary = _describe_window(short_counts, tier.short_us, status)
    allowed_percent = format_percent(round(context.allowed_ratio, _RATIO_DIGITS))
    content = context.build_content(
        status,
        tier.long_us,
        deployments,
        is_mostly_failures=context.windows.count_events(bad_window_us).is_mostly_failures,
        title=f"{objective.name} for {context.subject.label} burns its budget {rate} too fast",
        observed=f"{long_summary}. {short_summary}{_describe_latency_and_failures(status)}.",
        expected=f"{objective.description}: at most {allowed_percent} bad",
        advice_if_slow="Compare load and queue with what is usual.",
    )

    resolution = None
    outages = {}
    if not exceeded_tier:
        resolution = f"{short_summary}."
        may_still_burn = short_counts.max_bad_ratio > tier.burn_rate * context.allowed_ratio
        if not short_counts.total or (short_counts.undecided and may_still_burn):
            resolution += " So recovery is not confirmed."
    elif long_counts.failed:
        outages = _find_outages(context, name, deployments, policy)
    return AlertCondition(
        key=context.build_key(name),
        name=name,
        scopes=context.build_scopes(deployments),
        content=content,
        began_us=context.now_us,
        resolution=resolution,
        outages=outages,
    )


def _find_outages(
    context: ObjectiveAlertContext, name: AlertName, deployments: list[str], policy: AlertPolicy
) -> dict[str, int]:
    """Returns the outages without whose failed requests this alert would not start firing."""

    def fires_without(count_outage_failures: OutageFailureCounter) -> bool:
        def count_other_events(window_us: int) -> BurnCounts:
            return context.windows.count_events(window_us).exclude_failures(count_outage_failures(window_us))

        tier = _find_exceeded_tier(context.objective, name, count_other_events, policy, is_firing=False)
        return tier is not None

    return context.failures.find_outages(deployments, fires_without)


def _describe_window(counts: BurnCounts, window_us: int, status: SloStatus) -> str:
    start = f"In the last {format_duration(window_us / SECOND_US)},"
    if not counts.total:
        return f"{start} no request ended"
    bad = format_count_bounds(counts.bad, counts.undecided)
    share = f"{counts.bad_ratio:.1%}" + (f" to {counts.max_bad_ratio:.1%}" if counts.undecided else "")
    return f"{start} {bad} of {counts.total:,} {status.counted} were bad ({share})"


def _describe_latency_and_failures(status: SloStatus) -> str:
    """Returns an ending such as ", at 3 s against 1 s, and 2 requests failed", or nothing."""
    ending = ""
    if status.observed_label != UNKNOWN and status.limit is not None:
        observed = status.observed_label if status.observed_bounds else f"at {status.observed_label}"
        ending += f", {observed} against {status.format_amount(status.limit)}"
    if status.errors:
        ending += f", and {format_count(status.errors, 'request')} failed"
    return ending
