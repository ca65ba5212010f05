"""Makes up the series that a Prometheus stores about an engine, and converts series in the reader's way."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from tailgauge.model.telemetry.samples import merge_series
from tailgauge.readers.prometheus.duplicates import DuplicateFinder
from tailgauge.readers.prometheus.exporters import ExporterJoiner
from tailgauge.readers.prometheus.histograms import HistogramSteps
from tailgauge.readers.prometheus.pages import EnginePage, describe_targets
from tailgauge.readers.prometheus.raw_series import RawSeries, merge_raw_series
from tailgauge.readers.prometheus.targets import add_buckets, find_targets

START_MS = 1_790_000_100_000  # A multiple of five minutes.
TARGET = {"job": "engines", "instance": "10.0.0.1:8000"}
_EDGES = ("0.01", "0.025", "0.05", "0.1", "1", "+Inf")


class ScrapedEngine:
    """An engine that serves random requests between scrapes. `totals` counts what any scrape has seen."""

    def __init__(self, kind="vllm", ranks=1, model="llama", seed=0, with_tpot=False, **target_labels):
        self.totals = Counter()
        self.time_ms = START_MS
        self._kind = kind
        self._ranks = ranks
        self._with_tpot = with_tpot
        self._model = model
        self._target = TARGET | target_labels
        self._random = np.random.default_rng(seed)
        self._samples = defaultdict(list)
        self.restart()

    def restart(self):
        """Begins again from zero. Only vLLM exports its counters before they rise."""
        self._values = Counter()
        self._unseen = Counter()
        for rank in range(self._ranks):
            self._serve(rank, 0)
        return self

    def run(self, scrapes, interval_ms=15_000, requests=6, up=1):
        """Serves and is scraped. `up` is 0 for scrapes that fail, and None for those that are not made."""
        for _ in range(scrapes):
            self.time_ms += interval_ms
            for rank in range(self._ranks):
                self._serve(rank, requests)
            if up is not None:
                self._samples["up", ()].append((self.time_ms, up))
            if up:
                self.totals += self._unseen
                self._unseen = Counter()
                for key, value in self._values.items():
                    self._samples[key].append((self.time_ms, value))
        return self

    def start(self):
        """Is scraped once while it is idle, so that all that follows can be counted."""
        return self.run(1, 1234, requests=0)

    @property
    def series(self):
        return [
            RawSeries(
                name,
                {label: value for label, value in labels if value} | self._target,
                np.array([time_ms for time_ms, _ in samples]),
                np.array([value for _, value in samples], float),
            )
            for (name, labels), samples in self._samples.items()
        ]

    def _serve(self, rank, requests):
        gaps = self._random.choice([0.02, 0.02, 0.02, 0.04, 0.2], 10 * requests) + self._random.random() / 500
        ttfts = self._random.uniform(0.02, 1.5, requests)
        failures = int(requests > 0 and self._random.random() < 0.1 and self._kind != "trtllm")
        prompt_tokens = 100 * requests
        hit_tokens = int(self._random.integers(0, 130)) * requests  # At times more than the prompt tokens.
        running = int(self._random.integers(1, 9)) if requests else 0
        self._unseen.update(ttft=requests, failed=failures)
        if self._kind != "trtllm":
            self._unseen.update(token_gap=len(gaps), gap_seconds=gaps.sum())

        if self._kind == "vllm":
            own = {"engine": str(rank)}
            self._set("vllm:num_requests_running", running, own)
            self._set("vllm:kv_cache_usage_perc", running / 10, own)
            self._add("vllm:generation_tokens_total", len(gaps) + requests, own)
            self._add("vllm:prompt_tokens_total", prompt_tokens, own)
            self._add("vllm:prefix_cache_hits_total", hit_tokens, own)
            self._add("vllm:prefix_cache_queries_total", prompt_tokens, own)
            self._add("vllm:spec_decode_num_drafts_total", 9 * requests, own)
            self._add("vllm:spec_decode_num_accepted_tokens_total", 7 * requests, own)
            self._add("vllm:request_success_total", requests - failures, own | {"finished_reason": "stop"})
            self._add("vllm:request_success_total", failures, own | {"finished_reason": "error"})
            self._observe("vllm:inter_token_latency_seconds", gaps, own)
            self._observe("vllm:time_to_first_token_seconds", ttfts, own)
            if self._with_tpot:  # Every other reply has one token, and so a TPOT of 0.
                is_long = np.arange(requests) % 2
                self._observe("vllm:request_time_per_output_token_seconds", 0.04 * is_long, own)
                self._observe("vllm:request_generation_tokens", 1 + 20 * is_long, own)
        elif self._kind == "sglang":
            for tp_rank in (2 * rank, 2 * rank + 1):
                own = {"dp_rank": str(rank), "tp_rank": str(tp_rank)}
                self._set("sglang:num_running_reqs", running, own | {"priority": ""})
                self._set("sglang:num_running_reqs", running, own | {"priority": "1"})
                self._add("sglang:realtime_tokens_total", len(gaps), own | {"mode": "decode"})
                self._add("sglang:realtime_tokens_total", prompt_tokens, own | {"mode": "prefill_compute"})
                self._add("sglang:realtime_tokens_total", hit_tokens, own | {"mode": "prefill_cache"})
            self._add("sglang:num_requests_total", requests, {})
            response = {"method": "POST", "endpoint": "/generate", "model_name": ""}
            self._add("sglang:http_responses_total", requests - failures, response | {"status_code": "200"})
            self._add("sglang:http_responses_total", failures, response | {"status_code": "500"})
            self._observe("sglang:inter_token_latency_seconds", gaps, {})
            is_streaming = str(self._random.random() < 0.8)
            self._observe("sglang:time_to_first_token_seconds", ttfts, {"is_streaming": is_streaming})
        else:
            self._set("trtllm_num_requests_running", running, {})
            self._add("trtllm_generation_tokens_total", len(gaps) + requests, {})
            self._add("trtllm_prompt_tokens_total", prompt_tokens, {})
            self._add("trtllm_kv_cache_reused_blocks_total", hit_tokens // 16, {})
            self._add("trtllm_kv_cache_missed_blocks_total", requests, {})
            self._add("trtllm_request_success_total", requests - failures, {"finished_reason": "stop"})
            self._observe("trtllm_time_to_first_token_seconds", ttfts, {})

    def _make_key(self, name, labels):
        return name, tuple(({"model_name": self._model} | labels).items())

    def _set(self, name, value, labels):
        self._values[self._make_key(name, labels)] = value

    def _add(self, name, amount, labels):
        if amount or self._kind == "vllm":
            self._values[self._make_key(name, labels)] += amount

    def _observe(self, name, latencies, labels):
        if len(latencies) or self._kind == "vllm":
            self._values[self._make_key(f"{name}_sum", labels)] += latencies.sum()
            self._values[self._make_key(f"{name}_count", labels)] += len(latencies)
            for edge in _EDGES:
                key = self._make_key(f"{name}_bucket", labels | {"le": edge})
                self._values[key] += int((latencies <= float(edge)).sum())


def relabel(all_series, **labels):
    return [replace(series, labels={**series.labels, **labels}) for series in all_series]


def clip(all_series, start_ms, end_ms):
    return merge_raw_series(series.clip_to(start_ms, end_ms) for series in all_series)


def convert(all_series, step_ms=0, start_ms=0, end_ms=2**50):
    """Returns the samples that these raw series give as one page."""
    all_series = merge_raw_series(all_series)
    targets = DuplicateFinder().resolve(find_targets(all_series))
    add_buckets(targets, all_series)
    joined = ExporterJoiner().join(describe_targets(targets), all_series, start_ms, end_ms)
    return EnginePage(targets, joined, HistogramSteps(step_ms), start_ms, end_ms).build_series()


def select_scope(all_series, scope):
    return [series for series in all_series if series.key.scope == scope]


def count_totals(all_series):
    """Returns what samples add up to, in the form of `ScrapedEngine.totals`."""
    totals = Counter()
    for series in select_scope(all_series, "latency"):
        values = dict(series.samples.values)
        sum_seconds = float(values.pop("sum_seconds").sum())
        totals[series.labels["metric"]] += int(np.nansum(list(values.values())))
        totals["gap_seconds"] += sum_seconds if series.labels["metric"] == "token_gap" else 0
    for series in select_scope(all_series, "engine"):
        rates = series.samples.values.get("requests_failed_per_second", 0)
        totals["failed"] += round(np.nansum(rates * series.samples.interval_ms) / 1000)
    return +totals


def list_values(all_series):
    """Returns every known value by its series, time, interval and metric. No sample may come twice."""
    assert sum(len(part.samples) for part in all_series) == sum(
        len(s.samples) for s in merge_series(all_series)
    )
    return {
        (series.key, time_ms, interval_ms, name): value
        for series in all_series
        for name, values in series.samples.values.items()
        for time_ms, interval_ms, value in zip(
            series.samples.time_unix_ms.tolist(),
            series.samples.interval_ms.tolist(),
            values.tolist(),
            strict=True,
        )
        if not np.isnan(value)
    }


def make_eventful_fleet():
    """Returns the series and the totals of an hour of engines to which everything happens."""
    steady = ScrapedEngine(instance="10.0.0.1:8000").start().run(240)
    crashing = ScrapedEngine(instance="10.0.0.2:8000", seed=1).start().run(50).restart().run(5).restart()
    crashing.run(9).run(2, up=0).run(30).run(90, requests=0, up=0).restart().start().run(50)
    slow = (
        ScrapedEngine("sglang", 2, instance="10.0.0.3:8000").start().run(20, 60_000).run(4, 60_000, up=None)
    )
    slow.run(10, 60_000).restart().run(2, 60_000, requests=0).run(20, 60_000)
    first_pod = ScrapedEngine("trtllm", instance="10.0.0.4:8000", pod="a-0").start().run(45, 30_000)
    second_pod = ScrapedEngine("trtllm", instance="10.0.0.4:8000", pod="a-1")
    second_pod.time_ms = first_pod.time_ms + 40_000
    second_pod.start().run(60, 30_000)
    doubled = ScrapedEngine(instance="10.0.0.5:8000", seed=2).start().run(480, 7500)

    engines = [steady, crashing, slow, first_pod, second_pod]
    all_series = [series for engine in engines for series in engine.series]
    first, second = split_between_two_servers(doubled.series)
    all_series += clip(first, 0, START_MS + 1_000_000) + clip(first, START_MS + 1_300_000, 2**50) + second
    return merge_raw_series(all_series), sum((engine.totals for engine in engines), doubled.totals)


def split_between_two_servers(all_series):
    """Returns the series as two Prometheuses have them that take turns to scrape."""
    times_ms = np.unique(np.concatenate([series.time_unix_ms for series in all_series]))
    return [
        [
            RawSeries(
                series.name,
                {**series.labels, "prometheus_replica": f"prometheus-{turn}"},
                series.time_unix_ms[is_own],
                series.values[is_own],
            )
            for series in all_series
            if (is_own := np.isin(series.time_unix_ms, times_ms[turn::2])).any()
        ]
        for turn in (0, 1)
    ]
