"""Declares what the collector exports at /metrics: its own work, requests, and the fleet's gauges."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tailgauge.service.runtime.gauges import FleetGauges
from tailgauge.service.runtime.request_metrics import RequestMetrics

_SIGNALS = ("traces", "samples")


class CollectorMetrics:
    """One collector's metrics. They are in a separate registry, so that a test can run several collectors."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.gauges = FleetGauges()
        self.registry.register(self.gauges)
        self.requests = RequestMetrics()
        self.registry.register(self.requests)

        self.spans = self._add_counter(
            "spans", "Spans received.", "result", ("stored", "duplicate", "ignored", "rejected")
        )
        self.samples = self._add_counter(
            "samples", "Samples received.", "result", ("stored", "duplicate", "rejected")
        )
        self.impossible_fields = self._add_counter(
            "impossible_fields", "Impossible values that were stored as unknown.", "signal", _SIGNALS
        )
        self.unavailable = self._add_counter(
            "ingest_unavailable", "Batches that could not be stored.", "signal", _SIGNALS
        )
        self.overloaded = Counter(
            "tailgauge_ingest_overloaded",
            "Batches rejected because ingest was overloaded.",
            registry=self.registry,
        )
        self.analyses = self._add_counter(
            "analyses", "Analyses of one replica.", "result", ("done", "failed")
        )
        self.ingest_seconds = Histogram(
            "tailgauge_ingest_seconds",
            "The time from decoding a batch to committing it.",
            ["signal"],
            registry=self.registry,
        )
        self.analyzed_until = Gauge(
            "tailgauge_analysed_until_timestamp_seconds",
            "All data that had arrived by this time has been analyzed.",
            registry=self.registry,
        )

    def _add_counter(self, name: str, help_text: str, label: str, label_values: Sequence[str]) -> Counter:
        counter = Counter(f"tailgauge_{name}", help_text, [label], registry=self.registry)
        # Each series starts at zero, because rate() misses the first event of one that appears with it.
        for value in label_values:
            counter.labels(value)
        return counter
