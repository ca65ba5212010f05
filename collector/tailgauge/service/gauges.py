"""The fleet's state as gauges. A scrape gets what was last worked out, and nothing once that is old."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tailgauge.model.alerts import Alert
from tailgauge.model.causes import Cause
from tailgauge.model.health import Health
from tailgauge.model.objectives import Latency
from tailgauge.model.standings import Standings, Verdict
from tailgauge.model.summary import Summary

Reading = tuple[str, tuple[object, ...], float | None]  # A gauge, its labels' values, and its own.

_DEPLOYMENT = ("deployment", "simulated")
_OBJECTIVE = ("objective", "deployment", "model", "tenant", "contractual", "simulated")
_GAUGES = {
    "latency_seconds": ("Percentiles of the last five minutes.", (*_DEPLOYMENT, "metric", "percentile")),
    "recent_requests": ("Requests that ended in the last five minutes.", _DEPLOYMENT),
    "tail_ratio": ("P99 over P50 in the last five minutes.", (*_DEPLOYMENT, "basis")),
    "slowdown_ratio": ("Observed over expected time per token.", (*_DEPLOYMENT, "replica")),
    "open_incidents": ("Incidents that are open.", (*_DEPLOYMENT, "cause", "kind")),
    "error_budget_left_ratio": ("Of the objective's period. Negative once overspent.", _OBJECTIVE),
    "objective_attainment_ratio": ("Good over all, in the objective's period.", _OBJECTIVE),
    "objective_coverage_ratio": ("Spans over the engine's count, in the objective's period.", _OBJECTIVE),
    "objective_verdict": ("1 for the verdict that holds.", (*_OBJECTIVE, "verdict")),
    "objectives_as_of_timestamp_seconds": ("The time up to which the objectives' gauges are counted.", ()),
    "alerts_firing": (
        "Alerts that fire and are not silenced.",
        ("alert", "level", "deployment", "objective", "node", "simulated"),
    ),
    "deliveries_pending": ("Messages that wait in the outbox.", ("destination",)),
    "stalled": ("1 while a part of tailgauge itself is stalled.", ("part",)),
    "config_ok": ("0 while the config file has a mistake.", ()),
}


class Gauges(Collector):
    def __init__(self) -> None:
        self._batches: dict[str, tuple[float, list[Reading]]] = {}

    def publish(self, batch: str, readings: list[Reading], good_for_seconds: float) -> None:
        self._batches = self._batches | {batch: (time.monotonic() + good_for_seconds, readings)}

    def collect(self) -> Iterator[Metric]:
        families = {
            name: GaugeMetricFamily(f"tailgauge_{name}", text, labels=labels)
            for name, (text, labels) in _GAUGES.items()
        }
        for good_until, readings in self._batches.values():
            # Two replicas can have one label, and Prometheus takes a series once.
            once = {(name, labels): value for name, labels, value in readings if value is not None}
            for (name, labels), value in once.items() if time.monotonic() <= good_until else ():
                families[name].add_metric([_label(one) for one in labels], value)
        return iter(families.values())


def of_traffic(summary: Summary, health: Health) -> Iterator[Reading]:
    for deployment in summary.deployments:
        own = (deployment.name, deployment.simulated)
        yield "recent_requests", own, deployment.requests
        for metric in Latency:
            figures = getattr(deployment, metric.column)
            for percent in (50, 90, 95, 99) if figures else ():
                yield "latency_seconds", (*own, metric, percent), getattr(figures, f"p{percent}")
        if deployment.jitter.verdict is not Verdict.TOO_LITTLE_DATA:
            yield "tail_ratio", (*own, deployment.jitter.basis), deployment.jitter.p99_over_p50
    for replica in health.replicas:
        yield "slowdown_ratio", (replica.deployment, replica.simulated, replica.replica), replica.slowdown
    still_open = Counter(
        (one.deployment, one.simulated, one.cause) for one in summary.incidents if not one.end
    )
    known = {(one.name, one.simulated) for one in summary.deployments} | {key[:2] for key in still_open}
    for name, simulated in known:
        for cause in Cause:
            yield "open_incidents", (name, simulated, cause, cause.kind), still_open[name, simulated, cause]


def of_objectives(standings: Standings) -> Iterator[Reading]:
    yield "objectives_as_of_timestamp_seconds", (), standings.as_of.timestamp()
    for one in standings.objectives:
        own, budget = (one.objective, *one.subject, one.contractual, one.simulated), one.budget
        yield (
            "error_budget_left_ratio",
            own,
            budget.left_ratio if budget and not budget.is_upper_bound else None,
        )
        yield "objective_attainment_ratio", own, one.attainment_ratio
        yield "objective_coverage_ratio", own, one.coverage.ratio
        for verdict in Verdict:
            yield "objective_verdict", (*own, verdict), one.verdict is verdict


def of_alerting(
    firing: list[Alert], pending: Mapping[str, int], stalled: Mapping[str, bool], config_ok: bool
) -> Iterator[Reading]:
    counts = Counter(
        (one.name, one.severity, *map(one.labels.get, ("deployment", "objective", "node")), one.simulated)
        for one in firing
        if not one.silenced_by
    )
    yield from (("alerts_firing", labels, count) for labels, count in counts.items())
    yield from (("deliveries_pending", (name,), count) for name, count in pending.items())
    yield from (("stalled", (part,), is_stalled) for part, is_stalled in stalled.items())
    yield "config_ok", (), config_ok


def _label(value: object) -> str:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
