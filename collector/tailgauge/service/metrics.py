"""The collector's own Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tailgauge.service.gauges import Gauges


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.gauges = Gauges()
        registry.register(self.gauges)

        def counter(name: str, help_text: str, label: str, *values: str) -> Counter:
            metric = Counter(f"tailgauge_{name}", help_text, [label], registry=registry)
            for value in values:  # A series that starts at its first event hides that event from rate().
                metric.labels(value)
            return metric

        self.spans = counter(
            "spans", "Spans received.", "result", "stored", "duplicate", "ignored", "rejected"
        )
        self.samples = counter("samples", "Samples received.", "result", "stored", "duplicate", "rejected")
        self.impossible_fields = counter(
            "impossible_fields", "Values taken as unknown.", "signal", "traces", "samples"
        )
        self.unavailable = counter(
            "ingest_unavailable", "Batches that could not be stored.", "signal", "traces", "samples"
        )
        self.overloaded = Counter(
            "tailgauge_ingest_overloaded", "Batches refused for want of room.", registry=registry
        )
        self.analyses = counter("analyses", "Analyses of one replica.", "result", "done", "failed")
        self.ingest_seconds = Histogram(
            "tailgauge_ingest_seconds", "From a decoded batch to its commit.", ["signal"], registry=registry
        )
        self.analysed_until = Gauge(
            "tailgauge_analysed_until_timestamp_seconds",
            "What had arrived by this time is analysed.",
            registry=registry,
        )
