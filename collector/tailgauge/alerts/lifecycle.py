"""Squares the conditions of the moment with the alerts on record, so that each fires and resolves once."""

import uuid
from collections.abc import Iterator, Sequence

from tailgauge.alerts import from_incidents
from tailgauge.model.alert_state import Condition, Tracked
from tailgauge.model.alerts import Alert, AlertName, Event, Severity, Story
from tailgauge.model.config import AlertPolicy
from tailgauge.model.times import SECOND_US, to_datetime, to_unix_us

Step = tuple[Tracked, Event | None]

_WITHDRAWN = "Later data withdrew this finding. Do not act on it."
_GONE = "What it was about is no longer configured, or has no requests."


def advance(
    on_record: Sequence[Tracked], conditions: Sequence[Condition], policy: AlertPolicy, now_us: int
) -> Iterator[Step]:
    """`on_record` holds the firing alerts and those resolved lately. Every firing one comes back."""
    waiting = {condition.key: condition for condition in conditions}
    firing = [one for one in on_record if not one.alert.resolved_at]
    # Those that keep their key choose first. Another's incident may have been given a new cause.
    heirs = {one.key: waiting.pop(one.key) for one in firing if _goes_on(waiting.get(one.key))}
    for tracked in firing:
        if tracked.key not in heirs:
            related = [one for one in waiting.values() if one.key == tracked.key or _shares(tracked, one)]
            related = [
                one for one in related if one.key == tracked.key or one.key not in {t.key for t in firing}
            ]
            if heir := min(related, key=lambda one: not _goes_on(one), default=None):
                heirs[tracked.key] = waiting.pop(heir.key)
    for tracked in firing:
        merged = any(_shares(tracked, one) for one in conditions)
        yield from _carried_on(tracked, heirs.get(tracked.key), merged, policy, now_us)
    for condition in waiting.values():
        severity = policy.severities.get(condition.name)
        if severity and (
            _goes_on(condition) or (condition.worth_telling and not _was_told(condition, on_record))
        ):
            yield _fired(condition, severity, now_us), None


def _goes_on(condition: Condition | None) -> bool:
    return condition is not None and condition.resolution is None


def _shares(tracked: Tracked, condition: Condition) -> bool:
    is_about_them = tracked.alert.name in from_incidents.NAMES and condition.name in from_incidents.NAMES
    return is_about_them and bool({*tracked.alert.incidents} & {*condition.story.incidents})


def _was_told(condition: Condition, on_record: Sequence[Tracked]) -> bool:
    return any(
        _shares(one, condition)
        or (
            one.key == condition.key
            and (not (end := one.alert.resolved_at) or to_unix_us(end) > condition.began_us)
        )
        for one in on_record
    )


def _carried_on(
    tracked: Tracked, condition: Condition | None, merged: bool, policy: AlertPolicy, now_us: int
) -> Iterator[Step]:
    alert = tracked.alert
    if condition is None:
        about_incidents = alert.name in from_incidents.NAMES
        resolution = "Another alert now covers it." if merged else _WITHDRAWN if about_incidents else _GONE
        yield _clearing(tracked, resolution, policy, now_us)
        return
    severity = policy.severities.get(condition.name)
    corrected = bool(condition.blame and tracked.blame and condition.blame.corrects(tracked.blame))
    if severity is None:
        # What it was said to be stays, so that the reader sees what is taken back.
        resolution = f"Later data gives it another cause. {condition.story.cause}"
        yield _clearing(
            tracked, resolution if corrected else "This kind of alert was turned off.", policy, now_us
        )
    elif severity.rank > alert.severity.rank and _goes_on(condition):
        # Labels are an alert's identity, so a higher severity takes a new one.
        yield _resolved(tracked, f"A {severity} alert takes its place.", now_us)
        yield _fired(condition, severity, now_us), None
    elif condition.resolution and not condition.blame:
        yield _clearing(tracked, condition.resolution, policy, now_us)
    else:
        changes = {
            "key": condition.key,
            "scopes": condition.scopes,
            "blame": condition.blame,
            "outages": condition.outages,
        }
        # Simulated traffic may have left its windows, and is no more real for that.
        story = condition.story.model_copy(update={"simulated": alert.simulated or condition.story.simulated})
        tracked = tracked.model_copy(update=changes | {"alert": alert.model_copy(update=_told(story))})
        if condition.resolution and not corrected:
            yield _clearing(tracked, condition.resolution, policy, now_us)
        else:
            yield tracked.model_copy(update={"clear_since_us": None}), Event.UPDATED if corrected else None


def _clearing(tracked: Tracked, resolution: str, policy: AlertPolicy, now_us: int) -> Step:
    """It must stay clear for a while, so that trouble that comes in pulses is one alert."""
    since_us = tracked.clear_since_us or now_us
    if now_us - since_us >= policy.resolve_after_seconds * SECOND_US:
        return _resolved(tracked, resolution, now_us)
    return tracked.model_copy(update={"clear_since_us": since_us}), None


def _resolved(tracked: Tracked, resolution: str, now_us: int) -> Step:
    alert = tracked.alert.model_copy(update={"resolved_at": to_datetime(now_us), "resolution": resolution})
    return tracked.model_copy(update={"alert": alert}), Event.RESOLVED


def _fired(condition: Condition, severity: Severity, now_us: int) -> Tracked:
    story = condition.story
    if condition.resolution:
        story = story.model_copy(update={"title": f"{story.title} (already over)"})
    labels = fixed_labels(condition.name, severity, story.simulated) | condition.scopes[0]
    named = {"id": uuid.uuid4().hex, "name": condition.name, "severity": severity, "labels": labels}
    alert = Alert.model_validate(
        _told(story) | named | {"started_at": to_datetime(min(condition.began_us, now_us))}
    )
    return Tracked(
        key=condition.key,
        alert=alert,
        scopes=condition.scopes,
        blame=condition.blame,
        outages=condition.outages,
    )


def fixed_labels(name: AlertName, severity: Severity, simulated: bool) -> dict[str, str]:
    return {"alertname": name.value, "severity": severity.value, "simulated": str(simulated).lower()}


def _told(story: Story) -> dict[str, object]:
    return dict(story) | {"title": "[simulated] " * story.simulated + story.title}
