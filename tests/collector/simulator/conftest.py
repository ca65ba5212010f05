import statistics

import pytest

from tailgauge.simulator.conditions import CALM, Conditions
from tailgauge.simulator.fleet import CODE, QWEN_14B
from tailgauge.simulator.node import Node, NodeSpec
from tailgauge_agent.otlp.messages import scalars, spans_of

START = 1_790_000_010


class Sent:
    """What one node sent in a short run, troubled from `onset` on."""

    start = START

    def __init__(self, trouble=None, seconds=30, onset=0, model=QWEN_14B, workload=CODE, **options):
        troubled = Conditions(**trouble or {})

        def conditions(now):
            return troubled if now >= START + onset else CALM

        spec = NodeSpec("gpu-07", "chat", model, workload, conditions, **options)
        self.export, self.batch = Node(spec, START).advance(START + seconds)
        self.spans = [span for resource in self.export.resource_spans for span in spans_of(resource)]
        self.requests = [scalars(span.attributes) for span in self.spans]

    def series(self, scope_or_id):
        return [series for series in self.batch["series"] if scope_or_id in (series["scope"], series["id"])]

    def values(self, scope_or_id, metric, position=0):
        values = self.series(scope_or_id)[position]["values"][metric]
        return [value for value in values if value is not None]

    def mean(self, scope_or_id, metric, position=0):
        return statistics.fmean(self.values(scope_or_id, metric, position))

    @property
    def gap_seconds(self):
        return self.mean("engine", "requests_decoding") / self.mean("engine", "token_gaps_per_second")

    @property
    def prefill_seconds(self):
        return statistics.median(request["gen_ai.latency.time_in_model_prefill"] for request in self.requests)


@pytest.fixture(scope="session")
def simulate():
    return Sent


@pytest.fixture(scope="session")
def calm():
    return Sent()
