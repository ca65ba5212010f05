"""Sentences about objectives that the terminal, the dashboard and reports share."""

from collections.abc import Sequence
from datetime import datetime

from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.status import ServiceCredit, SloStatus, format_count_bounds
from tailgauge.model.units import format_attainment, format_count, format_duration

# Statuses that are older than this are shown with a warning.
_MAX_CURRENT_AGE_SECONDS = 60


def describe_status_basis(status: SloStatus) -> str:
    """Says what a verdict rests on: the metric, where it was measured, the counts and the coverage."""
    coverage_sentence = f"Coverage: {status.coverage.label}."
    if not status.measured_at:
        return coverage_sentence
    metrics = [LatencyMetric(name).label for name in status.basis.split("+") if name != "outcome"]
    sentences = [f"Judged on {' and '.join(metrics) or 'failures'}, {status.source_label}."]
    if status.traced_requests and status.untraced_requests:
        sentences.append(f"Without a span: {format_count(status.untraced_requests, 'request')}.")
    if status.attainment_bounds:
        sentences.append(f"{format_count_bounds(status.good, status.undecided)} good of {status.total:,}.")
    if status.attainment_interval:
        low, high = (format_attainment(bound, status.target_ratio) for bound in status.attainment_interval)
        sentences.append(f"{status.good:,} good of {status.total:,}; 95% interval {low} to {high}.")
    if status.unmeasured:
        sentences.append(f"Not judged, for lack of the figure: {format_count(status.unmeasured, 'request')}.")
    sentences.append(coverage_sentence)
    if status.coverage.has_unmonitored_time:
        sentences.append(f"{status.coverage.monitored_label.capitalize()} of the time was monitored.")
    return " ".join(sentences)


def describe_tenant_credits(credits: Sequence[ServiceCredit]) -> str:
    """Says which tenants are owed a credit, or returns "" if none is.

    The sentence starts with a space, because it is appended to the operator's headline.
    """
    owed_credits = [credit for credit in credits if credit.tenant and credit.is_owed]
    if not owed_credits:
        return ""
    tenants = {credit.tenant for credit in owed_credits}
    if len(tenants) == 1:
        recipients = f"tenant {owed_credits[0].tenant}"
    else:
        recipients = format_count(len(tenants), "tenant")
    if any(credit.state == "due" for credit in owed_credits):
        return f" A service credit is owed to {recipients}."
    return f" Provisionally, a service credit is owed to {recipients}."


def describe_staleness(as_of: datetime, now: datetime) -> str:
    """Returns a warning if statuses are too old to pass for current ones, or else ""."""
    age_seconds = (now - as_of).total_seconds()
    if age_seconds <= _MAX_CURRENT_AGE_SECONDS:
        return ""
    return (
        f"The objectives and budgets are {format_duration(age_seconds)} old, as the collector is behind with"
        " counting. They may no longer hold."
    )
