"""Sentences on objectives and alerts that the terminal and the dashboard share."""

from collections.abc import Callable, Sequence
from datetime import datetime

from tailgauge.model.alerts import Alerts, Delivery
from tailgauge.model.objectives import Latency
from tailgauge.model.standings import Credit, Standing
from tailgauge.model.units import counted, format_attainment, format_duration

_CURRENT_SECONDS = 60


def standing_basis(standing: Standing) -> str:
    if not standing.measured_at:
        return f"Coverage: {standing.coverage.label}."
    metrics = [Latency(name).label for name in standing.basis.split("+") if name != "outcome"]
    sentences = [f"Judged on {' and '.join(metrics) or 'failures'}, at the {standing.measured_at}."]
    if standing.attainment_interval:
        low, high = (format_attainment(end, standing.target_ratio) for end in standing.attainment_interval)
        sentences.append(f"{standing.good:,} good of {standing.total:,}; 95% interval {low} to {high}.")
    if standing.unmeasured:
        sentences.append(f"Not judged, for lack of the figure: {counted(standing.unmeasured, 'request')}.")
    sentences.append(f"Coverage: {standing.coverage.label}.")
    if standing.coverage.has_holes:
        sentences.append(f"{standing.coverage.watched_label.capitalize()} of the time was monitored.")
    return " ".join(sentences)


def owed_to_tenants(credits: Sequence[Credit]) -> str:
    """A sentence to append to the operator's headline, or nothing."""
    owed = [credit for credit in credits if credit.tenant and credit.is_owed]
    if not owed:
        return ""
    tenants = {credit.tenant for credit in owed}
    whom = f"tenant {owed[0].tenant}" if len(tenants) == 1 else counted(len(tenants), "tenant")
    condition = "" if any(credit.state == "due" for credit in owed) else "Provisionally, "
    return f" {condition}{'a' if condition else 'A'} service credit is owed to {whom}."


def staleness_sentence(as_of: datetime, now: datetime) -> str:
    """A warning if standings are too old to pass for current, or nothing."""
    if (age_seconds := (now - as_of).total_seconds()) <= _CURRENT_SECONDS:
        return ""
    return (
        f"The objectives and budgets are {format_duration(age_seconds)} old, as the collector is behind with"
        " counting. They may no longer hold."
    )


def quiet_sentence(alerts: Alerts) -> str:
    """What the list of alerts does not say by itself."""
    firing = any(not one.resolved_at for one in alerts.alerts)
    state = (
        "" if firing else "No alert is firing." if alerts.checked_at else "Alerts have not been checked yet."
    )
    return (
        f"{state} {'' if alerts.destinations else 'No destination is configured, so nobody is told.'}".strip()
    )


def delivery_outcome(delivery: Delivery, written: Callable[[datetime], str] = "{:%H:%M:%S}".format) -> str:
    tries = counted(delivery.attempts, "attempt")
    if delivery.state == "delivered":
        return "delivered" + (f" after {tries}" if delivery.attempts > 1 else "")
    if delivery.state == "failed":
        return f"failed after {tries}: {delivery.detail}"
    if not (delivery.detail and delivery.next_attempt_at):
        return "on its way"
    return f"{delivery.detail}; {tries}, the next at {written(delivery.next_attempt_at)}"
