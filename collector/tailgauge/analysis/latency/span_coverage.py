"""Decides, for each engine and minute, whether its requests are counted from spans or from its metrics.

Spans count wherever there are any, even if they are only a sample. Metrics count in a run of minutes without
spans, unless sampling or a lull explains that run. In the minute in which spans start or stop, metrics count
for the requests that the spans lack. Summaries and objectives, of files and of stored data, all use this.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Floats, Ints
from tailgauge.model.telemetry.replicas import SYNTHETIC_SOURCES, Replica, Vantage, Viewpoint
from tailgauge.model.times import MINUTE_US

# Sampling explains no longer a time without spans than this.
_MAX_SAMPLING_MINUTES = 30
# A minute's result depends on no counts that are further from it than this.
REACH_US = (2 * _MAX_SAMPLING_MINUTES + 2) * MINUTE_US
# Where this many spans were to be expected, sampling leaves none in one case of 22,000.
_MIN_EXPECTED_SPANS = 10
_RATIO_DECIMALS = 6  # A ratio is stored and compared, so it must not vary with the order of a sum.


class SpanMinutes(NamedTuple):
    """What one replica's spans reported. Several entries may have the same minute, and then they add up."""

    starts_us: Ints
    requests: Floats
    gap_tokens: Floats  # The tokens whose gaps it sent in gap spans.


class FinishedMinutes(NamedTuple):
    """What an engine counted in the minutes in which any of its samples ended, in ascending order."""

    starts_us: Ints
    requests: Floats
    # How many of those probably finished in the minute before, in which the first sample's interval began.
    earlier_requests: Floats
    output_tokens: Floats


class SpanCoverage(NamedTuple):
    """The arguments of `EngineRollup.split`, for each of an engine's minutes."""

    untraced_ratios: Floats
    untraced_gap_ratios: Floats


def match_spans_to_engines(
    span_replicas: Iterable[Replica], engines: Collection[Replica]
) -> dict[Replica, list[Replica]]:
    """Returns, for each engine, the replicas whose spans may report its requests.

    `engines` must include all the engines of a deployment. Generated load, such as a canary's, is only a
    part of what an engine serves, so its spans stand for none.
    """
    matches: dict[Replica, list[Replica]] = {engine: [] for engine in engines}
    for replica in span_replicas:
        if replica.source not in SYNTHETIC_SOURCES and not replica.is_joined:
            for engine in _find_engines(replica, engines):
                matches[engine].append(replica)
    return matches


def adopt_deployment(engine: Replica, span_replicas: Collection[Replica]) -> Replica:
    """Returns an engine's replica in the deployment that its own spans name, with its id unchanged.

    Its series may have been given a name from its pod's, while its spans have the one that the user chose.
    """
    names = {replica.deployment for replica in span_replicas if replica.source is None}
    if len(names) != 1 or engine.deployment in names:
        return engine
    return replace(
        engine, deployment=names.pop(), provisional_name=engine.provisional_name or engine.deployment
    )


def _find_engines(replica: Replica, engines: Collection[Replica]) -> list[Replica]:
    in_deployment = [engine for engine in engines if engine.deployment == replica.deployment]
    if replica.vantage is not Vantage.ENGINE:  # A tap, a gateway or a client names no replica.
        return in_deployment
    if replica in engines:  # The collector files an engine under the replica of its spans.
        return [replica]
    # A container's host name is its pod's name, so that is the node of spans which passed no agent.
    in_pod = [
        engine
        for engine in engines
        if replica.matches_pod_labels(engine.to_series_labels())
        or (engine.pod and engine.pod == replica.node)
    ]
    if in_pod:
        return in_pod
    is_engine_itself = replica.source is None
    candidates = [engine for engine in in_deployment if not (is_engine_itself and replica.pod and engine.pod)]
    if on_node := [engine for engine in candidates if engine.node == replica.node]:
        return [engine for engine in on_node if engine.name == replica.name] or on_node
    # Spans that cannot be placed could be any engine's, and must not be counted a second time. An agent
    # places those that pass it, so theirs is an engine whose metrics are not read.
    return [] if replica.is_stamped and replica.node else candidates


def compute_span_coverage(finished: FinishedMinutes, spans: Mapping[Replica, SpanMinutes]) -> SpanCoverage:
    """Divides an engine's minutes between its metrics and the spans of the replicas that match it.

    Both should reach `REACH_US` beyond the minutes whose result is wanted.
    """
    if not spans or not len(finished.starts_us):
        return SpanCoverage(np.ones(len(finished.starts_us)), np.ones(len(finished.starts_us)))
    origin_us = int(finished.starts_us[0]) - REACH_US
    indexes = (finished.starts_us - origin_us) // MINUTE_US
    length = int(indexes[-1]) + REACH_US // MINUTE_US + 1
    span_counts, gap_tokens = _sum_fullest_view(spans, origin_us, length)

    counted = np.bincount(indexes, finished.requests, length).astype(np.float64)
    earlier = np.bincount(indexes, finished.earlier_requests, length).astype(np.float64)
    ratios = _find_untraced_ratios(counted, counted - earlier + np.roll(earlier, -1), span_counts, indexes)

    # What a minute's samples hold of the minute before is counted as that minute is.
    earlier_shares = finished.earlier_requests / np.maximum(finished.requests, 1)
    sample_ratios = ratios[indexes] + earlier_shares * (ratios[indexes - 1] - ratios[indexes])
    decoded_tokens = np.bincount(indexes, np.maximum(finished.output_tokens - finished.requests, 0), length)
    gap_ratios = _find_untraced_gap_ratios(decoded_tokens.astype(np.float64), gap_tokens, ratios)[indexes]
    gap_ratios = np.where((gap_tokens[indexes] > 0) & (sample_ratios > 0), gap_ratios, sample_ratios)
    return SpanCoverage(sample_ratios.round(_RATIO_DECIMALS), gap_ratios.round(_RATIO_DECIMALS))


def _find_untraced_gap_ratios(decoded_tokens: Floats, gap_tokens: Floats, ratios: Floats) -> Floats:
    """Returns, for the minutes that have gap spans, the share of the gaps that those lack.

    Gap spans are never sampled, and can come without request spans. So they lack gaps only where they start
    or stop, which is next to a minute whose gaps are counted from metrics.
    """
    is_from_metrics = (gap_tokens == 0) & (decoded_tokens > 0) & (ratios > 0)
    is_boundary = np.roll(is_from_metrics, 1) | np.roll(is_from_metrics, -1)
    return np.where(is_boundary, np.maximum(1 - gap_tokens / np.maximum(decoded_tokens, 1), 0), 0.0)


def _sum_fullest_view(
    spans: Mapping[Replica, SpanMinutes], origin_us: int, length: int
) -> tuple[Floats, Floats]:
    """Returns each minute's requests in the view that has the most, and the tokens in its gap spans."""
    counts_by_view: dict[Viewpoint, Floats] = {}
    gap_tokens = np.zeros(length)
    for replica, minutes in spans.items():
        indexes = (minutes.starts_us - origin_us) // MINUTE_US
        is_near = (indexes >= 0) & (indexes < length)
        counts = counts_by_view.setdefault(replica.viewpoint, np.zeros(length))
        counts += np.bincount(indexes[is_near], minutes.requests[is_near], length)
        gap_tokens += np.bincount(indexes[is_near], minutes.gap_tokens[is_near], length)
    return np.max(list(counts_by_view.values()), axis=0), gap_tokens


def _find_untraced_ratios(counted: Floats, finished: Floats, spans: Floats, sampled_minutes: Ints) -> Floats:
    """Returns the share of each minute's requests that only the engine's metrics report.

    `counted` has each request in the minute in which its sample ended, and `finished` in the minute in which
    it probably did itself. `sampled_minutes` are the indexes of the minutes that have samples.
    """
    has_spans = spans > 0
    ratios = np.zeros(len(spans))
    changes = np.flatnonzero(np.diff(has_spans, prepend=True, append=True))
    for start, stop in changes.reshape(-1, 2).tolist():
        # In the first minute after spans, the engine may only be catching up with them, or they may be late.
        first_sure = start + 1
        if stop - start <= _MAX_SAMPLING_MINUTES and not counted[first_sure:stop].any():
            continue
        spans_per_request = _estimate_spans_per_request(finished, spans, start, stop)
        sampled_length = min(stop, sampled_minutes[-1] + 1) - max(start, sampled_minutes[0])
        is_long = sampled_length > _MAX_SAMPLING_MINUTES
        min_requests = 1 if is_long else _MIN_EXPECTED_SPANS / min(spans_per_request, 1)

        # Each end of a long run is judged by the minutes near it, so that no result depends on distant data.
        ratios[start:stop] = 1
        ends = []
        if start > 0:
            ends.append((start - 1, slice(start, min(start + _MAX_SAMPLING_MINUTES, stop))))
        if stop < len(spans):
            ends.append((stop, slice(max(stop - _MAX_SAMPLING_MINUTES, start), stop)))
        for _, near in ends:
            ratios[near] = 0
        for boundary, near in ends:
            if counted[max(near.start, first_sure) : near.stop].sum() >= min_requests:
                ratios[near] = 1
                # A gateway's spans are those of all the engines behind it.
                traced = spans[boundary] / max(spans_per_request, 1)
                ratios[boundary] = max(1 - traced / finished[boundary], 0) if finished[boundary] > 0 else 0
    return ratios


def _estimate_spans_per_request(finished: Floats, spans: Floats, start: int, stop: int) -> float:
    """Returns the ratio of spans to the engine's count around a run without spans, or 1 if it is unknown."""
    # Spans may have started or stopped within the two minutes next to the run, so those are the last resort.
    for margin in (1, 0):
        before = slice(max(start - _MAX_SAMPLING_MINUTES, 0), max(start - margin, 0))
        nearby = np.r_[before, stop + margin : min(stop + _MAX_SAMPLING_MINUTES, len(spans))]
        nearby = nearby[finished[nearby] > 0]
        if spans[nearby].any():
            return float(spans[nearby].sum() / finished[nearby].sum())
    return 1
