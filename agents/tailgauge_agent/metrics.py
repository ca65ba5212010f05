"""The agent's own Prometheus metrics."""

from collections.abc import Awaitable, Callable, Iterator

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.sampler import Sampler


def metrics_endpoint(registry: CollectorRegistry) -> Callable[[Request], Awaitable[Response]]:
    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return metrics


class AgentMetrics(Collector):
    def __init__(self, sampler: Sampler, spool: Spool, sender: Sender) -> None:
        self._sampler, self._spool, self._sender = sampler, spool, sender
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.spans = Counter("tailgauge_agent_spans", "Spans taken into the spool.", registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        gauges = [
            ("gpus", "GPUs being read.", len(self._sampler.gpus.devices)),
            ("engines", "Engines found on this node.", len(self._sampler.processes.watched)),
            ("spool_bytes", "Data waiting for the collector.", self._spool.size_bytes),
            ("send_failing", "1 while the collector is not taking data.", self._sender.problem is not None),
        ]
        for name, help_text, value in gauges:
            yield GaugeMetricFamily(f"tailgauge_agent_{name}", help_text, value=value)
        dropped = CounterMetricFamily(
            "tailgauge_agent_dropped_batches", "Batches given up.", labels=["reason"]
        )
        dropped.add_metric(["spool_full"], self._spool.evicted_batches)
        dropped.add_metric(["refused"], self._sender.refused_batches)
        yield dropped
