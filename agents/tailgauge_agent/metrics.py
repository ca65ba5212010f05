"""The agent's Prometheus metrics: its own health, and its latest readings."""

from collections.abc import Awaitable, Callable, Iterator, Mapping

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from tailgauge_agent.protocol import AMOUNTS
from tailgauge_agent.relay.forward import Forwarder
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.relay.stamp import Stamper
from tailgauge_agent.sampler import Sampler

_PREFIX = "tailgauge_agent_"
_READING_LABELS = {"gpu": ("model",), "engine": ("deployment", "kind"), "host": ()}


def metrics_endpoint(registry: CollectorRegistry) -> Callable[[Request], Awaitable[Response]]:
    async def metrics(request: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return metrics


class AgentMetrics(Collector):
    def __init__(self, sampler: Sampler, stamper: Stamper, forwarder: Forwarder | None) -> None:
        self._sampler, self._stamper, self._forwarder = sampler, stamper, forwarder
        self.decode_steps: Mapping[str, int] = {}
        self.refused_calls: Mapping[str, int] = {}
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.spans = Counter(f"{_PREFIX}spans", "Spans acknowledged.", registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        gpus = self._sampler.gpus
        yield GaugeMetricFamily(f"{_PREFIX}gpus", "GPUs and MIG instances being read.", len(gpus.devices))
        yield GaugeMetricFamily(
            f"{_PREFIX}gpu_problems", "GPUs or drivers that cannot be read.", len(gpus.problems)
        )
        yield CounterMetricFamily(
            f"{_PREFIX}gpu_sampler_restarts", "Times the NVML child was replaced.", gpus.restarts
        )
        yield GaugeMetricFamily(
            f"{_PREFIX}engines", "Engines found on this node.", len(self._sampler.processes.watched)
        )
        yield CounterMetricFamily(
            f"{_PREFIX}unbound_spans", "Engines' spans that fit no one engine.", self._stamper.unbound_spans
        )
        copies = CounterMetricFamily(
            f"{_PREFIX}forwarded_spans", "Copies for the other endpoint.", labels=["result"]
        )
        for result, count in self._forwarder.spans.items() if self._forwarder else ():
            copies.add_metric([result], count)
        yield copies
        steps = CounterMetricFamily(f"{_PREFIX}decode_steps", "SGLang's step spans.", labels=["result"])
        for result, count in self.decode_steps.items():
            steps.add_metric([result], count)
        yield steps
        refused = CounterMetricFamily(
            f"{_PREFIX}refused_batches", "Batches of spans whose sender may not send them.", labels=["reason"]
        )
        for reason, count in self.refused_calls.items():
            refused.add_metric([reason], count)
        yield refused
        yield from self._readings()

    def _readings(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily] = {}
        for reading in self._sampler.latest():
            if (label_names := _READING_LABELS.get(reading.scope)) is None:
                continue  # Processes come and go too fast to be series.
            labels = {name: reading.labels.get(name, "") for name in label_names}
            labels |= {reading.scope: reading.id} if label_names else {}
            # Amounts since the last sample would mislead at a scrape's pace.
            for metric in reading.values.keys() - AMOUNTS:
                name = f"tailgauge_{reading.scope}_{metric.removeprefix(f'{reading.scope}_')}"
                family = families.setdefault(
                    name, GaugeMetricFamily(name, "The latest reading.", labels=list(labels))
                )
                family.add_metric(list(labels.values()), reading.values[metric])
        return iter(families.values())


class DeliveryMetrics(Collector):
    def __init__(self, spool: Spool, sender: Sender) -> None:
        self._spool, self._sender = spool, sender

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            f"{_PREFIX}spool_bytes", "Data waiting for the collector.", self._spool.size_bytes
        )
        failing = self._sender.problem is not None
        yield GaugeMetricFamily(
            f"{_PREFIX}send_failing", "1 while the collector is not taking data.", failing
        )
        for kind, items in (("traces", "spans"), ("samples", "samples")):
            dropped = CounterMetricFamily(
                f"{_PREFIX}dropped_{items}", "Given up or turned away.", labels=["reason"]
            )
            for reason in ("spool_full", "refused"):
                dropped.add_metric([reason], self._spool.dropped.get((kind, reason), 0))
            yield dropped
