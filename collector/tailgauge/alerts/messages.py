"""Messages, and the pace of their retries."""

import uuid
from collections.abc import Sequence

from tailgauge.alerts.lifecycle import fixed_labels
from tailgauge.model.alerts import Alert, AlertName, Announcement, Attempt, Event, Message, Severity
from tailgauge.model.times import DAY_US, SECOND_US, to_datetime

GIVEN_UP_US = DAY_US

# A page that is hours late is of no use, so the pauses stop growing early.
_PAUSES_SECONDS = (2, 5, 15, 30, 60, 120, 300)


def new_message(
    event: Event, now_us: int, alerts: Sequence[Alert] = (), report: Announcement | None = None
) -> Message:
    return Message(
        id=f"msg_{uuid.uuid4().hex}", event=event, at=to_datetime(now_us), alerts=list(alerts), report=report
    )


def next_attempt_us(attempt: Attempt, attempts: int, created_us: int, now_us: int) -> int | None:
    """None if there will be none."""
    if attempt.outcome != "retry" or now_us - created_us >= GIVEN_UP_US:
        return None
    pause_seconds = _PAUSES_SECONDS[min(attempts, len(_PAUSES_SECONDS)) - 1]
    return now_us + round(max(pause_seconds, attempt.retry_after_seconds or 0) * SECOND_US)


def trial_messages(link: str | None, now_us: int) -> list[Message]:
    """An alert and its resolve, so that nothing is left open."""
    alert = Alert(
        id=uuid.uuid4().hex,
        name=AlertName.TRIAL,
        severity=Severity.NOTICE,
        labels=fixed_labels(AlertName.TRIAL, Severity.NOTICE, simulated=False),
        title="A trial alert from tailgauge",
        observed="Somebody ran `tailgauge alerts test`",
        expected="This message arrives",
        cause="None. This is a trial.",
        next_step="There is nothing to do.",
        link=link,
        started_at=to_datetime(now_us - SECOND_US),
    )
    ended = alert.model_copy(update={"resolved_at": to_datetime(now_us), "resolution": "The trial is over."})
    return [new_message(Event.FIRING, now_us, [alert]), new_message(Event.RESOLVED, now_us, [ended])]
