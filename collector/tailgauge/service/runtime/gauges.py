"""Exports the fleet's state as Prometheus gauges: latency, incidents, objectives and alerts.

Background tasks compute the values and publish them here, so a scrape never queries the database. A value
that is unknown or out of date is left out, and is never exported as zero.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tailgauge.model.alerting.alerts import Alert
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.health import FleetHealth
from tailgauge.model.latency.engine_rollups import EngineTraffic
from tailgauge.model.latency.summary import DeploymentSummary, FleetSummary
from tailgauge.model.prometheus_status import SourceStatus
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.status import SloStatuses, Verdict
from tailgauge.model.times import SECOND_US

_PERCENTILES = (50, 90, 95, 99)

_DEPLOYMENT_LABELS = ("deployment", "simulated")
_INCIDENT_LABELS = (*_DEPLOYMENT_LABELS, "incident", "replica", "symptom", "cause", "culprit")
_OBJECTIVE_LABELS = ("objective", "deployment", "model", "tenant", "contractual", "simulated")
# Each gauge's help text and labels, by its name without the prefix "tailgauge_".
_GAUGES = {
    "latency_seconds": (
        "Latency percentiles of the last five minutes.",
        (*_DEPLOYMENT_LABELS, "metric", "percentile"),
    ),
    "latency_bound_seconds": (
        "The least and the most that a percentile of the last five minutes can be, where spans lack it.",
        (*_DEPLOYMENT_LABELS, "metric", "percentile", "bound"),
    ),
    "latency_mean_seconds": (
        "The exact mean of each latency that has bounds.",
        (*_DEPLOYMENT_LABELS, "metric"),
    ),
    "untraced_requests_per_second": (
        "Requests of the last five minutes that only the engines' metrics counted.",
        _DEPLOYMENT_LABELS,
    ),
    "untraced_failure_ratio": (
        "The share of those requests that failed or were refused.",
        _DEPLOYMENT_LABELS,
    ),
    "recent_requests": ("Requests that ended in the last five minutes.", _DEPLOYMENT_LABELS),
    "tail_ratio": ("P99 divided by P50, in the last five minutes.", (*_DEPLOYMENT_LABELS, "basis")),
    "slowdown_ratio": (
        "Observed time per token, divided by what the replica's load explains.",
        (*_DEPLOYMENT_LABELS, "replica"),
    ),
    "open_incidents": (
        "Incidents that are open. One with several causes counts under each.",
        (*_DEPLOYMENT_LABELS, "cause", "kind"),
    ),
    "incident_active": (
        "1 for each incident that is open, and 0 for one that ended in the last five minutes.",
        _INCIDENT_LABELS,
    ),
    "incident_start_timestamp_seconds": ("When each of those incidents began.", _INCIDENT_LABELS),
    "rollout_timestamp_seconds": (
        "When a rollout of the last five minutes began.",
        (*_DEPLOYMENT_LABELS, "change"),
    ),
    "error_budget_left_ratio": (
        "The share of the error budget that is left in the objective's period. Negative once overspent.",
        _OBJECTIVE_LABELS,
    ),
    "objective_attainment_ratio": ("The share of good events in the objective's period.", _OBJECTIVE_LABELS),
    "objective_coverage_ratio": (
        "Spans received, divided by the requests that the engine counted, in the objective's period.",
        _OBJECTIVE_LABELS,
    ),
    "objective_verdict": (
        "1 for the objective's current verdict, and 0 for the others.",
        (*_OBJECTIVE_LABELS, "verdict"),
    ),
    "objectives_as_of_timestamp_seconds": ("The time up to which the objectives' gauges are counted.", ()),
    "alerts_firing": (
        "Alerts that are firing and are not silenced or inhibited.",
        ("alert", "level", "deployment", "objective", "node", "simulated"),
    ),
    "deliveries_pending": ("Messages that are waiting to be delivered.", ("destination",)),
    "stalled": ("1 while this part of tailgauge itself is stalled.", ("part",)),
    "prometheus_up": ("0 while a Prometheus that is followed cannot be read, or has no engine.", ("source",)),
    "prometheus_read_until_timestamp_seconds": ("The time up to which it has been read.", ("source",)),
    "config_ok": ("0 while the config file has an error and cannot be reloaded.", ()),
}


class GaugeReading(NamedTuple):
    """The value of one series."""

    name: str  # A key of `_GAUGES`.
    label_values: tuple[object, ...]  # In the order of that gauge's labels.
    value: float | None  # None if it is unknown.


class _GaugeBatch(NamedTuple):
    expires_at: float  # On the monotonic clock.
    readings: list[GaugeReading]


class FleetGauges(Collector):
    """A Prometheus collector that serves the latest published readings until they expire."""

    def __init__(self) -> None:
        self._batches: dict[str, _GaugeBatch] = {}

    def publish(self, batch_name: str, readings: list[GaugeReading], lifetime_seconds: float) -> None:
        """Replaces all the readings that were published under this name."""
        self._batches[batch_name] = _GaugeBatch(time.monotonic() + lifetime_seconds, readings)

    def collect(self) -> Iterator[Metric]:
        families = {
            name: GaugeMetricFamily(f"tailgauge_{name}", help_text, labels=labels)
            for name, (help_text, labels) in _GAUGES.items()
        }
        # This iterates over a copy, because other threads publish during a scrape.
        for batch in self._batches.copy().values():
            if time.monotonic() > batch.expires_at:
                continue
            # Two replicas can have the same labels, and Prometheus accepts each series only once.
            series = {(name, labels): value for name, labels, value in batch.readings if value is not None}
            for (name, label_values), value in series.items():
                families[name].add_metric([_format_label(label) for label in label_values], value)
        return iter(families.values())


def read_traffic(summary: FleetSummary, health: FleetHealth) -> Iterator[GaugeReading]:
    """Yields the gauges for each deployment's recent requests, its replicas and its open incidents."""
    for deployment in summary.deployments:
        labels = (deployment.name, deployment.simulated)
        yield GaugeReading("recent_requests", labels, deployment.requests)
        for metric in LatencyMetric:
            if percentiles := getattr(deployment, metric.column):
                for percent in _PERCENTILES:
                    seconds = getattr(percentiles, f"p{percent}")
                    yield GaugeReading("latency_seconds", (*labels, metric, percent), seconds)
        yield from _read_bounds(deployment)
        if deployment.jitter.verdict is not Verdict.TOO_LITTLE_DATA:
            yield GaugeReading(
                "tail_ratio", (*labels, deployment.jitter.basis), deployment.jitter.p99_over_p50
            )
    for replica in health.replicas:
        replica_labels = (replica.deployment, replica.simulated, replica.replica)
        yield GaugeReading("slowdown_ratio", replica_labels, replica.slowdown)
    yield from _read_open_incidents(summary)
    yield from _read_each_incident(summary)
    for rollout in summary.rollouts:
        rollout_labels = (rollout.deployment, rollout.simulated, rollout.label)
        yield GaugeReading("rollout_timestamp_seconds", rollout_labels, rollout.at.timestamp())


def _read_bounds(deployment: DeploymentSummary) -> Iterator[GaugeReading]:
    """Yields the latencies that come from engines' histograms.

    They are not exported as histograms, because `histogram_quantile` would interpolate in their wide buckets.
    """
    for metric in LatencyMetric:
        if latency := getattr(deployment.bounds, metric.column):
            labels = (deployment.name, deployment.simulated, metric)
            yield GaugeReading("latency_mean_seconds", labels, latency.mean)
            for percent in _PERCENTILES:
                for bound, seconds in getattr(latency, f"p{percent}"):
                    yield GaugeReading("latency_bound_seconds", (*labels, percent, bound), seconds)


def read_untraced(engines_by_deployment: Mapping[str, EngineTraffic]) -> Iterator[GaugeReading]:
    """Yields the gauges for the requests that have no spans. The roll-ups must be of single replicas."""
    for name, engines in engines_by_deployment.items():
        if not engines.untraced:
            continue
        seconds_by_replica: Counter[int] = Counter()
        for rollup in engines.rollups:
            seconds_by_replica[rollup.replica_id] += round(rollup.sampled_seconds)
        # The newest samples have yet to arrive, so the rate is of the time that the others cover.
        first_end_us = min(rollup.first_end_unix_us for rollup in engines.rollups)
        last_end_us = max(rollup.last_end_unix_us for rollup in engines.rollups)
        seconds = max((last_end_us - first_end_us) / SECOND_US, *seconds_by_replica.values(), 1)
        labels = (name, any(replica.simulated for replica in engines.replicas))
        request_count = sum(rollup.requests for rollup in engines.untraced)
        yield GaugeReading("untraced_requests_per_second", labels, request_count / seconds)
        checked = [rollup for rollup in engines.untraced if rollup.errors is not None]
        if checked_count := sum(rollup.requests for rollup in checked):
            error_count = sum(rollup.errors or 0 for rollup in checked)
            yield GaugeReading("untraced_failure_ratio", labels, error_count / checked_count)


def _read_open_incidents(summary: FleetSummary) -> Iterator[GaugeReading]:
    """Yields a count for every cause in every deployment, with zeros, so that each series always exists."""
    counts = Counter(
        (incident.deployment, incident.simulated, cause)
        for incident in summary.incidents
        if not incident.end
        for cause in incident.cause_set
    )
    deployments = {(deployment.name, deployment.simulated) for deployment in summary.deployments}
    deployments |= {(name, simulated) for name, simulated, _ in counts}
    for name, simulated in deployments:
        for cause in Cause:
            labels = (name, simulated, cause, cause.kind)
            yield GaugeReading("open_incidents", labels, counts[name, simulated, cause])


def _read_each_incident(summary: FleetSummary) -> Iterator[GaugeReading]:
    """Yields the gauges from which Grafana draws incidents as annotations."""
    for incident in summary.incidents:
        culprit = incident.culprit and incident.culprit.label
        place = (incident.deployment, incident.simulated, incident.id, incident.replica)
        labels = (*place, incident.symptom, incident.cause, culprit)
        yield GaugeReading("incident_active", labels, not incident.end)
        yield GaugeReading("incident_start_timestamp_seconds", labels, incident.start.timestamp())


def read_objectives(statuses: SloStatuses) -> Iterator[GaugeReading]:
    """Yields the gauges for each objective and subject."""
    yield GaugeReading("objectives_as_of_timestamp_seconds", (), statuses.as_of.timestamp())
    for status in statuses.objectives:
        labels = (status.objective, *status.subject, status.contractual, status.simulated)
        # With missing data the budget is only an upper bound, which a rule could mistake for being safe.
        if status.budget and not status.budget.is_upper_bound:
            yield GaugeReading("error_budget_left_ratio", labels, status.budget.left_ratio)
        yield GaugeReading("objective_attainment_ratio", labels, status.attainment_ratio)
        yield GaugeReading("objective_coverage_ratio", labels, status.coverage.ratio)
        for verdict in Verdict:
            yield GaugeReading("objective_verdict", (*labels, verdict), status.verdict is verdict)


def read_alerting(
    firing: list[Alert],
    pending_counts: Mapping[str, int],
    stalled_parts: Mapping[str, bool],
    is_config_ok: bool,
) -> Iterator[GaugeReading]:
    """Yields the gauges for alerts, for each destination's backlog, and for tailgauge's health."""
    alert_counts: Counter[tuple[object, ...]] = Counter()
    for alert in firing:
        if not alert.silenced_by:
            scope = [alert.labels.get(label) for label in ("deployment", "objective", "node")]
            alert_counts[(alert.name, alert.severity, *scope, alert.simulated)] += 1
    for labels, count in alert_counts.items():
        yield GaugeReading("alerts_firing", labels, count)
    for destination, count in pending_counts.items():
        yield GaugeReading("deliveries_pending", (destination,), count)
    for part, is_stalled in stalled_parts.items():
        yield GaugeReading("stalled", (part,), is_stalled)
    yield GaugeReading("config_ok", (), is_config_ok)


def read_prometheus_servers(statuses: list[SourceStatus]) -> Iterator[GaugeReading]:
    """Yields the gauges for each Prometheus that the collector follows."""
    for status in statuses:
        labels = (status.name,)
        yield GaugeReading("prometheus_up", labels, None if status.state == "starting" else not status.error)
        read_until_seconds = status.read_until.timestamp() if status.read_until else None
        yield GaugeReading("prometheus_read_until_timestamp_seconds", labels, read_until_seconds)


def _format_label(value: object) -> str:
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)
