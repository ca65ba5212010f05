"""Sorts the Prometheus series of an engine by what they measure, and by data-parallel rank.

It looks only at names and labels, so it serves both a scrape by the agent and a Prometheus's history.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Generic, NamedTuple, Protocol, TypeVar

from tailgauge_agent.shared.engines.registry import ALL_SERIES, ENGINES
from tailgauge_agent.shared.engines.spec import EngineSpec
from tailgauge_agent.shared.protocol import thin_edges


def _add_suffix(histograms: Iterable[str], suffix: str) -> tuple[str, ...]:
    return tuple(f"{histogram}_{suffix}" for histogram in histograms)


# Each table maps a name of ours to the names of the engines' series for it.
GAUGES = {
    "requests_running": ALL_SERIES.requests_running,
    "requests_waiting": ALL_SERIES.requests_waiting,
    "kv_cache_ratio": ALL_SERIES.kv_cache_ratio,
    "prefix_cache_hit_ratio": ALL_SERIES.prefix_cache_hit_ratio,
    "tokens_per_step": ALL_SERIES.tokens_per_step,
}
# These metrics are a counter's increase per second.
RATE_COUNTERS = {
    "preemptions_per_second": ALL_SERIES.preemptions,
    "output_tokens_per_second": ALL_SERIES.output_tokens,
    "requests_finished_per_second": ALL_SERIES.finished_requests,
    # The seconds of token gaps that pass in one second are the mean number of requests that are decoding.
    "requests_decoding": _add_suffix(ALL_SERIES.token_gap_histograms, "sum"),
    "token_gaps_per_second": _add_suffix(ALL_SERIES.token_gap_histograms, "count"),
    "steps_per_second": _add_suffix(ALL_SERIES.step_histograms, "count"),
    "ttft_seconds_per_second": _add_suffix(ALL_SERIES.ttft_histograms, "sum"),
    "first_tokens_per_second": _add_suffix(ALL_SERIES.ttft_histograms, "count"),
    "queue_seconds_per_second": _add_suffix(ALL_SERIES.queue_histograms, "sum"),
    "queue_times_per_second": _add_suffix(ALL_SERIES.queue_histograms, "count"),
    "prefill_seconds_per_second": _add_suffix(ALL_SERIES.prefill_histograms, "sum"),
    "prefill_times_per_second": _add_suffix(ALL_SERIES.prefill_histograms, "count"),
    "prompt_tokens_per_second": ALL_SERIES.prompt_tokens,
}
# The prefix cache's hit ratio and the prefill rate are derived from these.
PREFILL_COUNTERS = {
    "computed_tokens": ALL_SERIES.computed_prompt_tokens,
    "reused_tokens": ALL_SERIES.reused_prompt_tokens,
    "prompt_tokens": ALL_SERIES.prompt_tokens,
    "transferred_tokens": ALL_SERIES.transferred_tokens,
    "hit_tokens": ALL_SERIES.cache_hit_tokens,
    "query_tokens": ALL_SERIES.cache_query_tokens,
    "hit_blocks": ALL_SERIES.cache_hit_blocks,
    "miss_blocks": ALL_SERIES.cache_miss_blocks,
}
DRAFT_COUNTERS = {"drafts": ALL_SERIES.drafts, "accepted_tokens": ALL_SERIES.accepted_draft_tokens}
# Their sum is the output tokens, where `split_by_rank` has left no total of those. With several ranks, each
# rank has the first and the server has the second.
OUTPUT_COUNTERS = {"decode_tokens": ALL_SERIES.decode_tokens, "first_tokens": ALL_SERIES.first_tokens}
COUNTERS = RATE_COUNTERS | PREFILL_COUNTERS | DRAFT_COUNTERS | OUTPUT_COUNTERS
GAP_BUCKETS = _add_suffix(ALL_SERIES.token_gap_histograms, "bucket")
_HISTOGRAMS = {
    "ttft": ALL_SERIES.ttft_histograms,
    "token_gap": ALL_SERIES.token_gap_histograms,
    "tpot": ALL_SERIES.tpot_histograms,
    "e2e": ALL_SERIES.e2e_histograms,
}
_REPLY_LENGTH_BUCKETS = _add_suffix(ALL_SERIES.reply_length_histograms, "bucket")
_OUTCOME_COUNTERS_BY_NAME = {counter.name: counter for counter in ALL_SERIES.outcome_counters}
_GAUGE_NAMES = {name for names in GAUGES.values() for name in names}
_HIT_COUNTERS = (*ALL_SERIES.cache_hit_tokens, *ALL_SERIES.cache_hit_blocks)

# The series of a request's prompt that an engine's counters of each step replace.
_PROMPT_TOTALS = (*ALL_SERIES.prompt_tokens, *ALL_SERIES.cache_hit_tokens, *ALL_SERIES.prefix_cache_hit_ratio)

_SELECTOR = re.compile(r'(?P<name>[^{]+)\{(?P<label>\w+)="[^"]*"\}')
_SELECTORS = {name for names in (*GAUGES.values(), *COUNTERS.values()) for name in names}
_SELECTING_LABEL_BY_NAME = {
    match["name"]: match["label"] for match in map(_SELECTOR.fullmatch, _SELECTORS) if match
}
STEP_COUNTER_NAMES = {selector.partition("{")[0] for selector in ALL_SERIES.decode_tokens}

ENGINE_SERIES_NAMES = {
    *(selector.partition("{")[0] for selector in _SELECTORS),
    *(f"{name}_{suffix}" for name in chain(*_HISTOGRAMS.values()) for suffix in ("bucket", "sum")),
    *_REPLY_LENGTH_BUCKETS,
    *_OUTCOME_COUNTERS_BY_NAME,
}
# Ray adds a prefix. It and the OpenTelemetry Collector can replace the colon.
_RENAMED_PREFIX = re.compile(r"^(?:ray_)?(vllm|sglang|llamacpp)[:_]")


class Labeled(Protocol):
    """A Prometheus series, or one sample of it."""

    @property
    def name(self) -> str: ...

    @property
    def labels(self) -> Mapping[str, str]: ...


SeriesT = TypeVar("SeriesT", bound=Labeled)


class ScrapedSample(NamedTuple):
    """One line of a metrics page."""

    name: str
    labels: dict[str, str]
    key: bytes  # The name and labels exactly as written, which identify the series.
    value: float


class Histogram(NamedTuple, Generic[SeriesT]):
    """The series of one latency with one set of edges. Each list of them is to be added up."""

    metric: str  # One of `protocol.LATENCY_METRICS`.
    edges_seconds: tuple[float, ...]
    buckets: list[list[SeriesT]]  # The cumulative counts at each edge, and last the count of all.
    sums: list[SeriesT]
    zeros: list[SeriesT]  # The count of the values that stand for "none". Subtract it from each bucket.


def normalize_series_name(name: str) -> str:
    """Returns the name that the engine itself gives a series, as in "vllm:x" for "ray_vllm_x"."""
    return _RENAMED_PREFIX.sub(r"\1:", name)


def find_engine_kind(series_names: Collection[str]) -> EngineSpec | None:
    """Returns the engine that exports series with these names."""
    for kind in ENGINES:
        histograms = (*kind.series.ttft_histograms, *kind.series.token_gap_histograms)
        names = (*kind.series.requests_running, *kind.series.output_tokens, *_add_suffix(histograms, "count"))
        if any(name in series_names for name in names):
            return kind
    return None


def split_by_rank(samples: Sequence[SeriesT]) -> dict[str | None, list[SeriesT]]:
    """Groups a scrape's usable samples by data-parallel rank.

    None has all the samples of an engine with one rank. Otherwise it has those that are about the whole
    server, if there are any. SGLang, for example, counts its gaps only for all ranks together.
    """
    samples = [sample for sample in samples if sample.name in ENGINE_SERIES_NAMES]
    samples = drop_series(samples, _list_replaced_series(samples))

    samples_by_rank: dict[str | None, list[SeriesT]] = {}
    for sample in samples:
        samples_by_rank.setdefault(_find_rank(sample), []).append(sample)
    samples_by_rank = {rank: _drop_repeats(group) for rank, group in samples_by_rank.items()}
    if len(samples_by_rank.keys() - {None}) > 1:
        return samples_by_rank
    return {None: list(chain(*samples_by_rank.values()))}


def drop_series(samples: Iterable[SeriesT], selectors: Collection[str]) -> list[SeriesT]:
    """Returns the samples without those of these series, which are named as in `EngineSeries`."""
    return [sample for sample in samples if _to_selector(sample) not in selectors]


def _to_selector(sample: Labeled) -> str:
    """Returns the sample's name, with its value for the label by which `EngineSeries` selects, if any."""
    if label := _SELECTING_LABEL_BY_NAME.get(sample.name):
        return f'{sample.name}{{{label}="{sample.labels.get(label, "")}"}}'
    return sample.name


def _list_replaced_series(samples: Sequence[Labeled]) -> set[str]:
    """Returns the series for which the scrape has better ones.

    That is decided for the whole server, because its totals would otherwise be added to its ranks' counts.
    """
    selectors = set(map(_to_selector, samples))
    replaced = set() if selectors.isdisjoint(ALL_SERIES.decode_tokens) else set(ALL_SERIES.output_tokens)
    if any(sample.name in STEP_COUNTER_NAMES for sample in samples):
        replaced.update(_PROMPT_TOTALS)
    if not selectors.isdisjoint(_HIT_COUNTERS):
        replaced.update(ALL_SERIES.prefix_cache_hit_ratio)  # It is an average since the engine started.
    return replaced


def _find_rank(sample: Labeled) -> str | None:
    for label in ALL_SERIES.data_parallel_rank_labels:
        if sample.labels.get(label, "").isdecimal():
            return sample.labels[label]
    return None


def _drop_repeats(samples: list[SeriesT]) -> list[SeriesT]:
    """Drops the samples of one data-parallel rank whose requests are counted in others of its samples."""
    for label in ALL_SERIES.duplicate_rank_labels:
        # With data-parallel attention, a rank's lowest tensor-parallel rank is not 0.
        values = {sample.labels[label] for sample in samples if label in sample.labels}
        if len(values) > 1:
            lowest = min(values, key=lambda value: (len(value), value))
            samples = [sample for sample in samples if sample.labels.get(label, lowest) == lowest]
    for label in ALL_SERIES.breakdown_labels:
        # Only a gauge is exported as a total too. A counter's empty value stands for requests without one.
        # Prometheus stores an empty label as none.
        if totaled_names := _GAUGE_NAMES & {
            sample.name for sample in samples if not sample.labels.get(label)
        }:
            samples = [
                sample
                for sample in samples
                if sample.name not in totaled_names or not sample.labels.get(label)
            ]
    return samples


def select_series(samples_by_name: Mapping[str, list[SeriesT]], names: Sequence[str]) -> list[SeriesT]:
    """Returns the samples of the first of these names that the scrape has."""
    return next((samples_by_name[name] for name in names if name in samples_by_name), [])


def group_by_selector(samples: Iterable[SeriesT]) -> dict[str, list[SeriesT]]:
    """Groups samples by the names that `EngineSeries` has for them."""
    samples_by_name: dict[str, list[SeriesT]] = {}
    for sample in samples:
        samples_by_name.setdefault(_to_selector(sample), []).append(sample)
    return samples_by_name


def group_by_outcome(samples: Iterable[SeriesT]) -> dict[str, list[SeriesT]]:
    """Returns the counters for each outcome that the engine counts. One with none has not happened yet."""
    samples_by_outcome: dict[str, list[SeriesT]] = {}
    for sample in samples:
        if counter := _OUTCOME_COUNTERS_BY_NAME.get(sample.name):
            for implied_outcome in counter.implied_outcomes:
                samples_by_outcome.setdefault(implied_outcome, [])
            if outcome := counter.read_outcome(sample.labels):
                samples_by_outcome.setdefault(outcome, []).append(sample)
    return samples_by_outcome


def find_histograms(samples: Iterable[SeriesT]) -> list[Histogram[SeriesT]]:
    """Returns the latency histograms among one rank's samples.

    A histogram may have several parts, such as one for streamed requests and one for others. It then has the
    edges that they all have. A part without its sum or its last bucket is left out.
    """
    samples_by_name = group_by_selector(samples)
    histograms = []
    for metric, names in _HISTOGRAMS.items():
        name = next((name for name in names if f"{name}_bucket" in samples_by_name), None)
        if name is None:
            continue
        sums_by_part = {_identify_part(sample): sample for sample in samples_by_name.get(f"{name}_sum", ())}
        buckets_by_part: dict[frozenset[tuple[str, str]], dict[float, SeriesT]] = {}
        for sample in samples_by_name[f"{name}_bucket"]:
            with suppress(KeyError, ValueError):
                buckets_by_part.setdefault(_identify_part(sample), {})[float(sample.labels["le"])] = sample
        parts = [part for part in sums_by_part if math.inf in buckets_by_part.get(part, ())]
        if not parts:
            continue
        common_edges = set.intersection(*(set(buckets_by_part[part]) for part in parts))
        if edges_seconds := thin_edges(sorted(edge for edge in common_edges if 0 <= edge < math.inf)):
            buckets = [[buckets_by_part[part][edge] for part in parts] for edge in (*edges_seconds, math.inf)]
            sums = [sums_by_part[part] for part in parts]
            zeros = _select_one_token_counts(samples_by_name) if metric == "tpot" else []
            histograms.append(Histogram(metric, tuple(edges_seconds), buckets, sums, zeros))
    return histograms


def _select_one_token_counts(samples_by_name: Mapping[str, list[SeriesT]]) -> list[SeriesT]:
    """Returns the counts of the replies that have at most one token, and so no TPOT."""
    buckets = select_series(samples_by_name, _REPLY_LENGTH_BUCKETS)
    return [bucket for bucket in buckets if bucket.labels.get("le") in ("1", "1.0")]


def _identify_part(sample: Labeled) -> frozenset[tuple[str, str]]:
    """Returns the labels that the buckets and the sum of one part of a histogram share."""
    return frozenset(item for item in sample.labels.items() if item[0] not in ("le", "__name__"))
