"""Alerts for a tail that strays from the median."""

from collections.abc import Callable, Iterator, Mapping, Set

from tailgauge.alerts.burn_sources import Burn, deployments_behind
from tailgauge.alerts.suspects import Suspects, subject_labels
from tailgauge.model.alert_state import Condition, alert_key
from tailgauge.model.alerts import AlertName
from tailgauge.model.objectives import Objective
from tailgauge.model.standings import Standing, Subject, Verdict
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US
from tailgauge.model.units import format_duration

SHORT_US, LONG_US = WINDOWS_US = (10 * MINUTE_US, HOUR_US)


def tail_conditions(
    objective: Objective,
    subject: Subject,
    burn_over: Callable[[int], Burn],
    burns_by_deployment: Callable[[int], Mapping[str, Burn]],
    standing_over: Callable[[int], Standing],
    suspects: Suspects,
    firing: Set[str],
) -> Iterator[Condition]:
    key = alert_key(AlertName.TAIL_RATIO, objective.name, *subject)
    length_us, standing = SHORT_US, standing_over(SHORT_US)
    # The long window serves light traffic, and keeps a ratio that hovers at the limit from flapping.
    if standing.verdict is Verdict.TOO_LITTLE_DATA or (key in firing and standing.verdict is Verdict.MET):
        length_us, standing = LONG_US, standing_over(LONG_US)
    breached = standing.verdict is Verdict.BREACHED and not (
        length_us == LONG_US and key not in firing and _is_within(standing_over(SHORT_US), objective)
    )
    if breached or key in firing:
        observed = f"Over the last {format_duration(length_us / SECOND_US)}: {standing.reason}"
        by_errors = breached and (standing.observed or 0) <= objective.ratio_limit
        state = "breached by failed requests" if by_errors else f"at {standing.amount(standing.observed)}"
        advice = "Healthy servers break this rule too. See in the dashboard how much is own load."
        allowed_ratio = 1 - objective.target_ratio
        deployments = deployments_behind(burns_by_deployment(length_us), allowed_ratio)
        story = suspects.story(
            standing,
            length_us,
            deployments,
            by_errors,
            title=f"{objective.name} for {subject.label} is {state}",
            observed=observed,
            expected=objective.description,
            if_slow=advice,
        )

        def fires_without(count_failed: Callable[[int], int]) -> bool:
            return burn_over(length_us).without(count_failed(length_us)).bad_ratio > allowed_ratio

        yield Condition(
            key,
            AlertName.TAIL_RATIO,
            subject_labels(objective, subject, deployments),
            story,
            suspects.now_us,
            resolution=None if breached else observed,
            outages=suspects.failed_requests.find_outages(subject, deployments, fires_without)
            if by_errors
            else {},
        )


def _is_within(standing: Standing, objective: Objective) -> bool:
    """TPOT never meets an objective on gaps, but enough of it within the limit is no reason to alert."""
    enough = standing.total >= objective.min_requests
    return enough and standing.observed is not None and standing.observed <= objective.ratio_limit
