"""Requests whose truth is known, as an engine's metrics count them and as its spans report them."""

import base64
from dataclasses import dataclass, field

import numpy as np

from tailgauge.analysis.latency.deployment_traffic import split_by_deployment
from tailgauge.analysis.latency.recorded_engines import find_recorded_engines
from tailgauge.analysis.latency.summary import summarize_deployment
from tailgauge.model.latency.summary import DiagnosisCoverage
from tailgauge.model.telemetry.histograms import build_histogram
from tailgauge_agent.shared import protocol
from tests.support.payloads import T0, batch, export, other_span, read_batches, read_spans, series, span

EDGES_SECONDS = {
    "ttft": (0.1, 0.25, 0.5, 1),
    "tpot": (0.01, 0.025, 0.05, 0.075),
    "token_gap": (0.01, 0.025, 0.05, 0.075),
}
GAPS_PER_REQUEST = 10


@dataclass
class CountedEngine:
    """An engine on which requests end at an even rate. Times are in seconds after T0.

    Each has a TTFT of 200 ms and ten gaps of 20 ms, but for one gap of `last_gap_seconds`.
    """

    seconds: int = 600
    requests_per_second: float = 2
    scrape_seconds: int = 5
    first_scrape_second: int = 0
    last_gap_seconds: float = 0.02
    node: str = "gpu-07"
    labels: dict = field(default_factory=dict)
    edges_seconds: dict = field(default_factory=EDGES_SECONDS.copy)
    failing_ratio: float | None = None  # None means that the engine counts no failures.
    is_prefill: bool = False  # It then ends each reply after one token.

    @property
    def ends(self):
        count = round(self.seconds * self.requests_per_second)
        return self.first_scrape_second + (np.arange(count) + 0.5) / self.requests_per_second

    @property
    def tpot_seconds(self):
        return (0.02 * (GAPS_PER_REQUEST - 1) + self.last_gap_seconds) / GAPS_PER_REQUEST

    def make_spans(self, start=0, end=np.inf, sampled_ratio=1, resource=None):
        """Returns an export of the requests that ended in a period, or of a random sample of them."""
        ends = self.ends[(self.ends >= start) & (self.ends < end)]
        ends = ends[np.random.default_rng(len(ends)).random(len(ends)) < sampled_ratio]
        stamp = {"host.name": self.node, protocol.REPLICA_KEY: self.node}
        spans = [span(T0 + second, tpot=self.tpot_seconds) for second in ends]
        return export(spans, stamp if resource is None else resource)

    def make_gap_spans(self, start=0, end=None):
        """Returns an export with a span of the token gaps for every five seconds of a period."""
        gaps = build_histogram(np.full(round(5 * self.requests_per_second * GAPS_PER_REQUEST), 0.02))
        pairs = {protocol.GAP_HISTOGRAM_KEY: base64.b64encode(gaps).decode()}
        starts = range(start, end or self.seconds, 5)
        spans = [other_span(protocol.GAPS_SPAN, pairs, second, second + 4.999) for second in starts]
        return export(spans, {"host.name": self.node, protocol.REPLICA_KEY: self.node})

    def make_samples(self, start=0, end=np.inf):
        """Returns a batch with the engine's series and its histograms, of the scrapes in a period."""
        scrapes = self.first_scrape_second + np.arange(0, self.seconds + 1, self.scrape_seconds)
        counts = np.diff(np.searchsorted(self.ends, scrapes))
        is_kept = (scrapes[1:] > start) & (scrapes[1:] <= end)
        seconds, counts = scrapes[1:][is_kept].tolist(), counts[is_kept]
        labels = {"kind": "vllm", "model": "qwen", "deployment": "chat", "replica": self.node} | self.labels

        def to_rates(per_request):
            return (counts * per_request / self.scrape_seconds).tolist()

        rates = {
            "requests_finished_per_second": to_rates(1),
            "output_tokens_per_second": to_rates(GAPS_PER_REQUEST + 1),
            "token_gaps_per_second": to_rates(GAPS_PER_REQUEST),
            "requests_decoding": to_rates(GAPS_PER_REQUEST * self.tpot_seconds),
        }
        if self.is_prefill:
            rates = {
                name: to_rates(1) for name in ("requests_finished_per_second", "output_tokens_per_second")
            }
        if self.failing_ratio is not None:
            rates["requests_failed_per_second"] = to_rates(self.failing_ratio)
            rates["requests_succeeded_per_second"] = to_rates(1 - self.failing_ratio)
        entries = [series("engine", "1:1", seconds, labels, **rates)]
        values_by_metric = {
            "ttft": [0.2],
            "tpot": [self.tpot_seconds],
            "e2e": [0.2 + GAPS_PER_REQUEST * self.tpot_seconds],
            "token_gap": [0.02] * (GAPS_PER_REQUEST - 1) + [self.last_gap_seconds],
        }
        for metric, edges in self.edges_seconds.items():
            if self.is_prefill and metric in ("tpot", "token_gap"):
                continue
            values = values_by_metric[metric]
            columns = {
                protocol.BUCKET_METRICS[bucket]: (counts * count).tolist()
                for bucket, count in enumerate(np.bincount(np.searchsorted(edges, values)))
                if count
            }
            edges_text = protocol.format_edges(edges)
            series_id = protocol.build_latency_id("1:1", metric, edges_text)
            histogram_labels = labels | {"metric": metric, "edges_seconds": edges_text}
            sums = (counts * sum(values)).tolist()
            entries.append(
                series("latency", series_id, seconds, histogram_labels, sum_seconds=sums, **columns)
            )
        return batch(*entries, node=self.node) | {"interval_ms": self.scrape_seconds * 1000}


def summarize_counted(engines, *exports):
    """Returns the summary that files with the engines' samples and these spans give, without a diagnosis."""
    requests = read_spans(*exports).to_requests()
    series = read_batches(*(engine.make_samples() for engine in engines)).build_series()
    [traffic] = split_by_deployment(requests, engines=find_recorded_engines(requests, series))
    return summarize_deployment(traffic, DiagnosisCoverage())


def make_calls(ends, resource):
    """Returns an export of requests that were timed outside the engine."""
    pairs = {"gen_ai.latency.time_to_first_token": 0.21, "gen_ai.usage.completion_tokens": 11}
    return export([other_span(protocol.CALL_SPAN, pairs, end - 0.41, end) for end in ends], resource)
