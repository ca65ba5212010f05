"""Alerts for an error budget that is spent too fast, by a long and a short window at once."""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from typing import NamedTuple

from tailgauge.alerts.burn_sources import Burn, deployments_behind
from tailgauge.alerts.suspects import Suspects, subject_labels
from tailgauge.model.alert_state import Condition, alert_key
from tailgauge.model.alerts import AlertName
from tailgauge.model.config import AlertPolicy
from tailgauge.model.objectives import Objective
from tailgauge.model.standings import Standing, Subject
from tailgauge.model.times import DAY_US, HOUR_US, MINUTE_US, SECOND_US, ceil_to
from tailgauge.model.units import counted, format_duration, format_percent

_CALENDAR_DAYS = {"week": 7, "month": 30, "quarter": 91}
_CALM_SHARE = 0.5  # Of a tier's rate. An alert goes on above it, so that it does not flap.
_SHORTEST_US = 3 * MINUTE_US


class Tier(NamedTuple):
    name: AlertName
    long_us: int
    short_us: int
    factor: float


# For 30 days. They fire at 2%, 5%, 10% and 10% of the budget.
_TIERS = (
    Tier(AlertName.FAST_BURN, HOUR_US, 5 * MINUTE_US, 14.4),
    Tier(AlertName.FAST_BURN, 6 * HOUR_US, 30 * MINUTE_US, 6),
    Tier(AlertName.SLOW_BURN, DAY_US, 2 * HOUR_US, 3),
    Tier(AlertName.SLOW_BURN, 3 * DAY_US, 6 * HOUR_US, 1),
)


def tiers(objective: Objective) -> list[Tier]:
    # A shorter period shrinks the windows. Shrinking the factors would alert on a service that is in order.
    days = objective.period if isinstance(objective.period, int) else _CALENDAR_DAYS[objective.period]
    # With a low target even total failure burns slowly, so half of it is enough.
    highest = max(0.5 / (1 - objective.target_ratio), 1)

    def scaled(length_us: int) -> int:
        return max(ceil_to(length_us * min(days, 30) // 30, MINUTE_US), _SHORTEST_US)

    return [
        Tier(one.name, scaled(one.long_us), scaled(one.short_us), min(one.factor, highest)) for one in _TIERS
    ]


def burn_conditions(
    objective: Objective,
    subject: Subject,
    burn_over: Callable[[int], Burn],
    burns_by_deployment: Callable[[int], Mapping[str, Burn]],
    standing_over: Callable[[int], Standing],
    suspects: Suspects,
    policy: AlertPolicy,
    firing: Set[str],
) -> Iterator[Condition]:
    """The callables take a window's length."""
    allowed_ratio = 1 - objective.target_ratio

    def fires_without(name: AlertName, count_failed: Callable[[int], int]) -> bool:
        def rest_over(length_us: int) -> Burn:
            return burn_over(length_us).without(count_failed(length_us))

        return _burning_tier(objective, name, rest_over, policy, was_firing=False) is not None

    paged = False
    for name in (AlertName.FAST_BURN, AlertName.SLOW_BURN):
        key = alert_key(name, objective.name, *subject)
        tier = _burning_tier(objective, name, burn_over, policy, key in firing)
        if key in firing or (tier and not paged):
            shown = tier or next(one for one in tiers(objective) if one.name is name)
            long, short = burn_over(shown.long_us), burn_over(shown.short_us)
            standing = standing_over(shown.short_us)
            speed = long.bad_ratio / allowed_ratio
            recent = _share(short, shown.short_us, standing)
            bad_length_us = shown.short_us if short.bad else shown.long_us
            deployments = deployments_behind(burns_by_deployment(bad_length_us), allowed_ratio)
            story = suspects.story(
                standing,
                shown.long_us,
                deployments,
                burn_over(bad_length_us).is_mostly_failures,
                title=f"{objective.name} for {subject.label} burns its budget {speed:.1f}× too fast",
                observed=f"{_share(long, shown.long_us, standing)}. {recent}{_figures(standing)}.",
                expected=f"{objective.description}: at most {format_percent(round(allowed_ratio, 12))} bad",
                if_slow="Compare load and queue with what is usual.",
            )
            unknown = "" if short.total else " So recovery is not confirmed."
            resolution = None if tier else f"{recent}.{unknown}"
            scopes = subject_labels(objective, subject, deployments)
            outages = (
                suspects.failed_requests.find_outages(subject, deployments, partial(fires_without, name))
                if tier and long.failed
                else {}
            )
            yield Condition(key, name, scopes, story, suspects.now_us, resolution=resolution, outages=outages)
        paged = bool(tier) and policy.severities.get(name) is not None


def _burning_tier(
    objective: Objective,
    name: AlertName,
    burn_over: Callable[[int], Burn],
    policy: AlertPolicy,
    was_firing: bool,
) -> Tier | None:
    """Returns the first of an alert's tiers whose rate is exceeded."""
    allowed_ratio = 1 - objective.target_ratio
    lengths_us = sorted(
        {length_us for tier in tiers(objective) for length_us in (tier.long_us, tier.short_us)}
    )

    def lately(shortest_us: int, longest_us: int) -> Burn:
        """Over as long as it takes to have enough requests: a few good ones are no recovery."""
        burns = (burn_over(one) for one in lengths_us if shortest_us <= one < longest_us)
        return next((one for one in burns if one.total >= policy.min_requests), burn_over(longest_us))

    def burns(tier: Tier) -> bool:
        long, least = burn_over(tier.long_us), round(tier.factor * allowed_ratio, 12)
        if was_firing:
            return min(long.bad_ratio, lately(tier.short_us, tier.long_us).bad_ratio) > least * _CALM_SHARE
        enough = long.total >= policy.min_requests and long.bad >= policy.min_bad_requests
        # Trouble that is over still fills the longer windows, and must not fire again from those.
        now = (burn_over(tier.short_us), lately(lengths_us[0], tier.long_us))
        return enough and min(one.bad_ratio for one in (long, *now)) > least

    return next((tier for tier in tiers(objective) if tier.name is name and burns(tier)), None)


def _share(burn: Burn, length_us: int, standing: Standing) -> str:
    window = f"In the last {format_duration(length_us / SECOND_US)},"
    if not burn.total:
        return f"{window} no request ended"
    return f"{window} {burn.bad:,} of {burn.total:,} {standing.counted} were bad ({burn.bad_ratio:.1%})"


def _figures(standing: Standing) -> str:
    failed = f", and {counted(standing.errors, 'request')} failed" if standing.errors else ""
    if standing.observed is None or standing.limit is None:
        return failed
    return f", at {standing.amount(standing.observed)} against {standing.amount(standing.limit)}{failed}"
