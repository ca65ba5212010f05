"""Alerts for a tail that strays from the median."""

from collections.abc import Callable, Iterator, Set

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
        story = suspects.story(
            standing,
            length_us,
            title=f"{objective.name} for {subject.label} is {state}",
            observed=observed,
            expected=objective.description,
            otherwise="Look for the failures in the engine's log." if by_errors else advice,
        )
        scopes, resolution = subject_labels(objective, standing), None if breached else observed
        yield Condition(key, AlertName.TAIL_RATIO, scopes, story, suspects.now_us, resolution=resolution)


def _is_within(standing: Standing, objective: Objective) -> bool:
    """TPOT never meets an objective on gaps, but enough of it within the limit is no reason to alert."""
    enough = standing.total >= objective.min_requests
    return enough and standing.observed is not None and standing.observed <= objective.ratio_limit
