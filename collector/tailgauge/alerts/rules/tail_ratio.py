"""The alert rule for a tail ratio objective, such as P99 ≤ 1.15 × P50 of the time between tokens."""

from collections.abc import Iterator

from tailgauge.alerts.rules.bad_requests import OutageFailureCounter
from tailgauge.alerts.rules.objective_context import ObjectiveAlertContext
from tailgauge.model.alerting.alerts import AlertName
from tailgauge.model.alerting.state import AlertCondition
from tailgauge.model.slo.objectives import Objective
from tailgauge.model.slo.status import SloStatus, Verdict
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US
from tailgauge.model.units import format_duration

# The ratio is normally taken over the short window. The long one is used if traffic is too light for that.
# To resolve an alert, the long window must meet the objective too, so that a ratio at the limit cannot flap.
SHORT_WINDOW_US = 10 * MINUTE_US
LONG_WINDOW_US = HOUR_US


def evaluate_tail_ratio_alert(context: ObjectiveAlertContext) -> Iterator[AlertCondition]:
    """Yields the condition for `tail_ratio`, if the objective is breached or its alert is already firing."""
    is_firing = context.build_key(AlertName.TAIL_RATIO) in context.firing_keys
    short_status = context.windows.evaluate(SHORT_WINDOW_US)
    needs_long_window = short_status.verdict is Verdict.TOO_LITTLE_DATA or (
        is_firing and short_status.verdict is Verdict.MET
    )
    window_us = LONG_WINDOW_US if needs_long_window else SHORT_WINDOW_US
    status = context.windows.evaluate(window_us)

    is_breached = status.verdict is Verdict.BREACHED
    if needs_long_window and not is_firing and _is_within_limit(short_status, context.objective):
        is_breached = False  # The breach lies earlier in the long window, and is over.
    if is_breached or is_firing:
        yield _build_condition(context, status, window_us, is_breached)


def _is_within_limit(status: SloStatus, objective: Objective) -> bool:
    """Whether enough requests show a ratio that may be within the limit, even if that does not meet it.

    Where token gaps are not recorded, an objective on them is measured by TPOT, which can breach it but
    can never meet it.
    """
    has_enough_requests = status.total >= objective.min_requests
    ratio = _get_lowest_ratio(status)
    return has_enough_requests and ratio is not None and ratio <= objective.ratio_limit


def _get_lowest_ratio(status: SloStatus) -> float | None:
    return status.observed_bounds[0] if status.observed_bounds else status.observed


def _build_condition(
    context: ObjectiveAlertContext, status: SloStatus, window_us: int, is_breached: bool
) -> AlertCondition:
    """Describes the ratio in this window. If it is not breached, the condition is over."""
    objective = context.objective
    observed = f"Over the last {format_duration(window_us / SECOND_US)}: {status.reason}"
    deployments = context.find_deployments(window_us)
    # Too many failed requests breach the objective even if the ratio of the others is within the limit.
    is_breached_by_failures = is_breached and (_get_lowest_ratio(status) or 0) <= objective.ratio_limit

    def fires_without(count_outage_failures: OutageFailureCounter) -> bool:
        """Whether the alert would still fire if the requests that failed in outages had been good."""
        counts = context.windows.count_events(window_us).exclude_failures(count_outage_failures(window_us))
        return counts.bad_ratio > context.allowed_ratio

    if is_breached_by_failures:
        state = "breached by failed requests"
        outages = context.failures.find_outages(deployments, fires_without)
    else:
        state = status.observed_label if status.observed_bounds else f"at {status.observed_label}"
        outages = {}
    content = context.build_content(
        status,
        window_us,
        deployments,
        is_mostly_failures=is_breached_by_failures,
        title=f"{objective.name} for {context.subject.label} is {state}",
        observed=observed,
        expected=objective.description,
        advice_if_slow="Healthy servers break this rule too. See in the dashboard how much is own load.",
    )
    return AlertCondition(
        key=context.build_key(AlertName.TAIL_RATIO),
        name=AlertName.TAIL_RATIO,
        scopes=context.build_scopes(deployments),
        content=content,
        began_us=context.now_us,
        resolution=None if is_breached else observed,
        outages=outages,
    )
