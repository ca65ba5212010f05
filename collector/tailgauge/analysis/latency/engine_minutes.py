"""Adds up the samples of an engine's series and of its histograms by minute.

A sample belongs to the minute in which it ends, so counts stay whole and add up. A week of one replica has
10,080 minutes, so they are kept in columns, and become `EngineRollup`s only at the step that is asked for.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailgauge.analysis.latency.span_coverage import FinishedMinutes, SpanCoverage
from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.latency.buckets import BucketHistogram
from tailgauge.model.latency.engine_rollups import COUNT_FIELDS, EngineRollup, merge_engine_rollups
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.replicas import Replica, make_engine_replica
from tailgauge.model.telemetry.samples import Samples, Series, drop_failed_scrapes
from tailgauge.model.times import MINUTE_US, PLAUSIBLE_TIMES, TimeRange
from tailgauge_agent.shared import protocol

_RATES_BY_FIELD = {
    "finished_requests": "requests_finished_per_second",
    "succeeded_requests": "requests_succeeded_per_second",
    "failed_requests": "requests_failed_per_second",
    "refused_requests": "requests_refused_per_second",
    "aborted_requests": "requests_aborted_per_second",
    "prompt_tokens": "prompt_tokens_per_second",
    "output_tokens": "output_tokens_per_second",
}
# Without a histogram, these rates of the engine's series still give a latency's sum and count.
_SUM_AND_COUNT_RATES = {
    LatencyMetric.TOKEN_GAP: ("requests_decoding", "token_gaps_per_second"),
    LatencyMetric.TTFT: ("ttft_seconds_per_second", "first_tokens_per_second"),
}
_MINUTE_MS = MINUTE_US // 1000


class _BucketColumns(NamedTuple):
    """One latency's histogram in each minute."""

    lowers: list[float]
    uppers: list[float]
    counts: NDArray[np.int32]  # A row for each bucket, and a column for each minute.
    sums_seconds: Floats


@dataclass(frozen=True)
class EngineMinutes:
    """What one replica's engine reported in each minute in which any of its samples ended."""

    replica: Replica
    kind: str | None
    model: str | None
    pod_uid: str | None
    finished: FinishedMinutes
    first_ends_us: Ints
    last_ends_us: Ints
    has_traffic: Mask
    amounts: Mapping[str, Floats]  # By field of `EngineRollup`. NaN means that the engine does not count it.
    histograms: Mapping[LatencyMetric, _BucketColumns]

    def roll_up(
        self, coverage: SpanCoverage, step_us: int, time_range: TimeRange = PLAUSIBLE_TIMES
    ) -> list[EngineRollup]:
        """Returns the roll-ups of the minutes that start in a range, with the traced ones apart."""
        starts_us = self.finished.starts_us
        is_in_range = (starts_us >= time_range.start_us) & (starts_us < time_range.end_us)
        ratios, gap_ratios = coverage
        is_traced = ratios == 0
        is_untraced = (ratios == 1) & (gap_ratios == 1)
        rollups = self.sum_minutes(is_in_range & is_untraced, step_us)
        rollups += self.sum_minutes(is_in_range & is_traced, step_us, is_traced=True)
        is_divided = is_in_range & ~is_traced & ~is_untraced
        if not is_divided.any():
            return rollups
        for whole, index in zip(
            self.sum_minutes(is_divided, MINUTE_US), np.flatnonzero(is_divided), strict=True
        ):
            rollups += whole.split(float(ratios[index]), float(gap_ratios[index]))
        return merge_engine_rollups(rollups, step_us)

    def sum_minutes(self, is_selected: Mask, step_us: int, is_traced: bool = False) -> list[EngineRollup]:
        """Adds up the selected minutes in each step, in order of time."""
        if not is_selected.any():
            return []
        steps_us, firsts = np.unique(
            self.finished.starts_us[is_selected] // step_us * step_us, return_index=True
        )

        def add_up(values: NDArray[Any]) -> NDArray[Any]:
            return np.add.reduceat(values[..., is_selected], firsts, axis=-1, dtype=np.float64)

        last_traffic_us = self.last_ends_us * self.has_traffic
        columns: dict[str, Sequence[Any]] = {
            "start_unix_us": steps_us.tolist(),
            "first_end_unix_us": np.minimum.reduceat(self.first_ends_us[is_selected], firsts).tolist(),
            "last_end_unix_us": np.maximum.reduceat(self.last_ends_us[is_selected], firsts).tolist(),
            "last_traffic_unix_us": np.maximum.reduceat(last_traffic_us[is_selected], firsts).tolist(),
            "sampled_seconds": add_up(self.amounts["sampled_seconds"]).tolist(),
        }
        for name in COUNT_FIELDS:
            sums = add_up(np.nan_to_num(self.amounts[name])).astype(np.int64)
            is_known = add_up(~np.isnan(self.amounts[name])) > 0
            columns[name] = np.where(
                is_known, sums.astype(object), EngineRollup._field_defaults[name]
            ).tolist()
        for metric, buckets in self.histograms.items():
            columns[metric.column] = [
                BucketHistogram.from_buckets(buckets.lowers, buckets.uppers, counts, sum_seconds)
                for counts, sum_seconds in zip(
                    add_up(buckets.counts).T, add_up(buckets.sums_seconds), strict=True
                )
            ]
        shared: dict[str, Any] = {
            "replica_id": self.replica.id,
            "is_traced": is_traced,
            "kind": self.kind,
            "model": self.model,
            "pod_uid": self.pod_uid,
        }
        return [
            EngineRollup(**shared, **dict(zip(columns, row, strict=True)))
            for row in zip(*columns.values(), strict=True)
        ]


def sum_engines_by_minute(all_series: Iterable[Series]) -> list[EngineMinutes]:
    """Returns the minutes of each engine among the series, with one entry for each of its models and pods.

    An engine must be there only once at any time, and not both from an agent and from Prometheus.
    """
    groups: dict[tuple[Replica, str | None, str | None], list[Series]] = {}
    for series in all_series:
        is_of_engine = series.key.scope in ("engine", protocol.LATENCY_SCOPE)
        if is_of_engine and "deployment" in series.labels:
            replica = make_engine_replica(series.key.node, series.labels)
            key = (replica, series.labels.get("model"), series.labels.get("pod_uid"))
            groups.setdefault(key, []).append(series)
    all_minutes = []
    for key, group in groups.items():
        # A failed scrape covers no time. Dropping those copies the samples, so it is done group by group.
        if scraped := [series for series in map(drop_failed_scrapes, group) if len(series.samples)]:
            all_minutes.append(_sum_by_minute(*key, scraped))
    return all_minutes


def _sum_by_minute(
    replica: Replica, model: str | None, pod_uid: str | None, group: Sequence[Series]
) -> EngineMinutes:
    bins = _MinuteBins(group)
    engines = [series.samples for series in group if series.key.scope == "engine"]
    amounts = {name: bins.sum_rate(engines, rate).round() for name, rate in _RATES_BY_FIELD.items()}
    # Engines differ in whether their count of finished requests includes failures and aborts.
    outcomes = [amounts[f"{outcome}_requests"] for outcome in ("succeeded", "failed", "aborted")]
    finished = np.fmax(amounts["finished_requests"], np.nansum(outcomes, axis=0))
    amounts["finished_requests"] = finished
    amounts["unchecked_requests"] = finished * np.isnan(amounts["failed_requests"])
    amounts["sampled_seconds"] = bins.sum_sampled_seconds(engines)
    earlier = np.nan_to_num(bins.sum_rate(engines, "requests_finished_per_second", only_earlier=True))

    histograms = {}
    for metric in LatencyMetric:
        of_metric = [series for series in group if series.labels.get("metric") == metric]
        histograms[metric] = _sum_histograms(bins, of_metric, engines, metric)
    signs_of_traffic = [amounts[name] for name in ("finished_requests", "refused_requests", "output_tokens")]
    signs_of_traffic += [buckets.sums_seconds for buckets in histograms.values()]
    return EngineMinutes(
        replica=replica,
        kind=next((series.labels["kind"] for series in group if "kind" in series.labels), None),
        model=model,
        pod_uid=pod_uid,
        finished=FinishedMinutes(
            bins.starts_ms * 1000,
            finished,
            np.minimum(earlier, finished).round(3),
            np.nan_to_num(amounts["output_tokens"]),
        ),
        first_ends_us=bins.first_ends_ms * 1000,
        last_ends_us=bins.last_ends_ms * 1000,
        has_traffic=np.nansum(signs_of_traffic, axis=0) > 0,
        amounts={name: amounts[name] for name in ("sampled_seconds", *COUNT_FIELDS)},
        histograms=histograms,
    )


def _sum_histograms(
    bins: "_MinuteBins", histograms: Sequence[Series], engines: Sequence[Samples], metric: LatencyMetric
) -> _BucketColumns:
    counts_by_bucket: dict[tuple[float, float], Floats] = {}
    sums_seconds = np.zeros(len(bins))
    has_histogram = np.zeros(len(bins), bool)
    for series in histograms:
        samples = series.samples
        try:
            edges = (0, *protocol.parse_edges(series.labels.get("edges_seconds", "")), math.inf)
            is_known = ~np.isnan(samples.values["sum_seconds"])
        except (ValueError, KeyError):
            continue
        indexes = bins.locate(samples)
        sums_seconds += bins.sum_known(indexes, samples.values["sum_seconds"])
        has_histogram |= bins.mark_near(samples[is_known])
        for name, lower, upper in zip(protocol.BUCKET_METRICS, edges, edges[1:], strict=False):
            if name in samples.values:
                counts = bins.sum_known(indexes[is_known], samples.values[name][is_known])
                counts_by_bucket[lower, upper] = counts_by_bucket.get((lower, upper), 0) + counts

    if metric in _SUM_AND_COUNT_RATES and not has_histogram.all():
        sums, counts = (np.nan_to_num(bins.sum_rate(engines, rate)) for rate in _SUM_AND_COUNT_RATES[metric])
        is_substituted = ~has_histogram & (counts.round() > 0)
        sums_seconds += sums * is_substituted
        counts_by_bucket[0, math.inf] = counts * is_substituted
    used = {bucket: counts for bucket, counts in sorted(counts_by_bucket.items()) if counts.any()}
    matrix = np.array(list(used.values())).reshape(len(used), len(bins)).round().clip(max=2**31 - 1)
    return _BucketColumns(
        [lower for lower, _ in used], [upper for _, upper in used], matrix.astype(np.int32), sums_seconds
    )


class _MinuteBins:
    """The minutes in which any sample of some series ended. Sums are arrays with an entry for each."""

    def __init__(self, group: Sequence[Series]) -> None:
        ends_ms = np.sort(np.concatenate([series.samples.time_unix_ms for series in group]))
        self.starts_ms, firsts = np.unique(_find_minutes_ms(ends_ms), return_index=True)
        self.first_ends_ms = ends_ms[firsts]
        self.last_ends_ms = np.maximum.reduceat(ends_ms, firsts)

    def __len__(self) -> int:
        return len(self.starts_ms)

    def locate(self, samples: Samples) -> Ints:
        """Returns the index of each sample's minute."""
        return np.searchsorted(self.starts_ms, _find_minutes_ms(samples.time_unix_ms))

    def sum_known(self, indexes: Ints, values: NDArray[Any]) -> Floats:
        return np.bincount(indexes, np.nan_to_num(values), len(self)).astype(np.float64)

    def sum_rate(self, engines: Sequence[Samples], metric: str, only_earlier: bool = False) -> Floats:
        """Turns a rate per second into amounts, which are NaN in the minutes that have no value.

        With `only_earlier`, it takes only the part of each interval that lies before the sample's minute.
        """
        totals = np.zeros(len(self))
        is_known = np.zeros(len(self), bool)
        for samples in engines:
            if metric in samples.values:
                rates = samples.values[metric]
                indexes = self.locate(samples)
                lengths_ms = samples.interval_ms
                if only_earlier:
                    lengths_ms = np.maximum(self.starts_ms[indexes] - samples.time_unix_ms + lengths_ms, 0)
                totals += self.sum_known(indexes, rates * (lengths_ms / 1000))
                is_known[indexes[~np.isnan(rates)]] = True
        return np.where(is_known, totals, np.nan)

    def sum_sampled_seconds(self, engines: Sequence[Samples]) -> Floats:
        """Returns the time that the samples cover. The ranks of one scrape count once."""
        if not engines:
            return np.zeros(len(self))
        ends_ms = np.concatenate([samples.time_unix_ms for samples in engines])
        intervals_ms = np.concatenate([samples.interval_ms for samples in engines])
        ends_ms, firsts = np.unique(ends_ms, return_index=True)
        indexes = np.searchsorted(self.starts_ms, _find_minutes_ms(ends_ms))
        return self.sum_known(indexes, intervals_ms[firsts] / 1000)

    def mark_near(self, samples: Samples) -> Mask:
        """Marks the minutes that the samples' intervals overlap, and the minutes next to those."""
        firsts = np.searchsorted(
            self.starts_ms, _find_minutes_ms(samples.time_unix_ms - samples.interval_ms + 1) - _MINUTE_MS
        )
        stops = np.searchsorted(self.starts_ms, _find_minutes_ms(samples.time_unix_ms) + _MINUTE_MS, "right")
        changes = np.bincount(firsts, minlength=len(self) + 1) - np.bincount(stops, minlength=len(self) + 1)
        return np.cumsum(changes)[:-1] > 0


def _find_minutes_ms(ends_ms: Ints) -> Ints:
    """Returns the start of each sample's minute. One that ends on a whole minute covers the minute before."""
    return (ends_ms - 1) // _MINUTE_MS * _MINUTE_MS
