"""Converts the raw series of one time range, which is called a page, into engine and `latency` series."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.names import clean_name
from tailgauge.model.telemetry.samples import MetricMatrix, Samples, Series, SeriesKey, merge_samples
from tailgauge.readers.prometheus.counters import Counters
from tailgauge.readers.prometheus.duplicates import have_different_counters
from tailgauge.readers.prometheus.engine_metrics import Metrics, compute_engine_metrics
from tailgauge.readers.prometheus.exporters import EngineTarget, JoinedPage, Placement
from tailgauge.readers.prometheus.histograms import (
    HistogramSteps,
    choose_histogram_scrapes,
    count_histograms,
    estimate_long_gaps,
)
from tailgauge.readers.prometheus.scrapes import END_OF_TIME_MS, Scrapes, Source, Table
from tailgauge.readers.prometheus.targets import Target
from tailgauge_agent.shared import protocol
from tailgauge_agent.shared.engines.identity import build_exported_identity
from tailgauge_agent.shared.engines.registry import ALL_SERIES
from tailgauge_agent.shared.engines.series import GAP_BUCKETS
from tailgauge_agent.shared.engines.vllm import CACHE_INFO_SERIES

_UP_METRIC = "engine_up"
_MAX_ID_CHARACTERS = 200  # It leaves room in an id for a digest, a rank and a histogram.
# A ratio that is really 1 can come out slightly above it.
_MAX_OVERSHOOT_RATIO = 1.01


def describe_targets(targets: Sequence[Target]) -> list[EngineTarget]:
    """Returns what the exporters' joiner needs to know of each target."""
    return [
        EngineTarget(
            (target.original or target).engine_labels,
            target.kind.name,
            target.model,
            int(target.scrape_times_ms[0]),
            target.last_attempt_ms,
        )
        for target in targets
    ]


class EnginePage:
    """The engines that were scraped after `start_ms` and up to `end_ms`.

    The targets must have their series from `LOOKBACK_MS` and one step before that range. They need their
    buckets only by the time of `build_series`.
    """

    def __init__(
        self, targets: Sequence[Target], joined: JoinedPage, steps: HistogramSteps, start_ms: int, end_ms: int
    ) -> None:
        sources_by_engine: dict[SeriesKey, list[tuple[Source, Placement]]] = {}
        for target, placements in zip(targets, joined.placements, strict=True):
            bounds_ms = [0, *(placement.start_ms for placement in placements[1:]), END_OF_TIME_MS]
            for index, placement in enumerate(placements):
                source = Source(target, bounds_ms[index], bounds_ms[index + 1])
                if source.select(target.scrape_times_ms).any():
                    sources_by_engine.setdefault(_identify(target, placement), []).append((source, placement))
        engines = [
            _Engine([source for source, _ in pairs], pairs[0][1], steps, start_ms, end_ms)
            for pairs in sources_by_engine.values()
        ]
        self._engines = [engine for engine in engines if not engine.counters.are_mixed]
        self._exporter_series = joined.series
        self.mixed_targets = [
            engine.scrapes.sources[0].target for engine in engines if engine.counters.are_mixed
        ]
        # Their labels make them one engine with another target, and so they are not counted.
        self.hidden_targets = [
            source.target
            for first, *others in (engine.scrapes.sources for engine in self._engines)
            for source in others
            if have_different_counters(source.target, first.target)
        ]

    def list_irregular_targets(self) -> list[Target]:
        """Returns the targets whose buckets are needed at other scrapes than the last of each step."""
        return [target for engine in self._engines for target in engine.list_irregular_targets()]

    def build_series(self, deployment: str | None = None) -> list[Series]:
        """Returns the engines' and the exporters' series. `deployment` replaces the deployments' names."""
        all_series = [series for engine in self._engines for series in engine.build_series()]
        all_series += self._exporter_series
        if not deployment:
            return all_series
        return [
            replace(series, labels={**series.labels, "deployment": clean_name(deployment)})
            if "deployment" in series.labels
            else series
            for series in all_series
        ]


class _Engine:
    """One engine within a page."""

    def __init__(
        self,
        sources: Sequence[Source],
        placement: Placement,
        steps: HistogramSteps,
        start_ms: int,
        end_ms: int,
    ) -> None:
        self.scrapes = Scrapes(sources)
        self.counters = Counters(self.scrapes)
        self._target = sources[0].target
        self._placement = placement
        self._key = _identify(self._target, placement)
        self._steps = steps
        self._start_ms = start_ms
        self._end_ms = end_ms
        self._histogram_columns = choose_histogram_scrapes(
            self.scrapes, self.counters, steps, start_ms, end_ms
        )
        rows, values = self.scrapes.scalars
        step_tokens = values[[row.position for row in rows if row.name in ALL_SERIES.tokens_per_step]]
        self._is_speculative = (step_tokens >= 1).any(axis=0)  # For each scrape.

    def list_irregular_targets(self) -> Iterator[Target]:
        whole_steps = HistogramSteps(self._steps.step_ms)
        for index, source in enumerate(self.scrapes.sources):
            columns = self._histogram_columns[self.scrapes.source_indexes[self._histogram_columns] == index]
            times_ms = self.scrapes.time_unix_ms[columns]
            step_ends_ms = whole_steps.find_ends_ms(times_ms)
            is_last = source.target.find_last_scrapes_ms(step_ends_ms) == times_ms
            if not (is_last & (step_ends_ms <= self._end_ms)).all():
                yield source.target

    def build_series(self) -> Iterator[Series]:
        labels = self._build_labels()
        buckets = self._tabulate_buckets()
        metrics_by_rank = compute_engine_metrics(self.scrapes, self.counters)
        self._add_long_gaps(metrics_by_rank, buckets)
        for rank, samples in self._build_engine_samples(metrics_by_rank).items():
            series_id, rank_labels = self._identify_rank(rank)
            yield Series(self._key._replace(id=series_id), labels | rank_labels, samples)
        labels = {label: value for label, value in labels.items() if label != "settings"}
        yield from self._build_latency_series(buckets, labels)

    def _identify_rank(self, rank: str | None) -> tuple[str, dict[str, str]]:
        return (self._key.id, {}) if rank is None else (f"{self._key.id}/{rank}", {"rank": rank})

    def _build_labels(self) -> dict[str, str]:
        rows, values = self.scrapes.scalars
        cache_rows = [
            row for row in rows if row.name == CACHE_INFO_SERIES and not np.isnan(values[row.position, -1])
        ]
        kind_name = self._target.kind.name
        labels = {"kind": kind_name, protocol.ORIGIN_LABEL: protocol.PROMETHEUS_ORIGIN}
        labels |= build_exported_identity(
            kind_name, self._target.model, self._placement.image, cache_rows[0].labels if cache_rows else None
        )
        if self._is_speculative.any() or any(row.name in ALL_SERIES.drafts for row in rows):
            labels["speculative"] = "true"
        return {
            label: value if label in protocol.LIST_LABELS else clean_name(value)
            for label, value in {**labels, **self._placement.labels}.items()
        }

    def _tabulate_buckets(self) -> Table:
        buckets = self.scrapes.tabulate(source.target.buckets for source in self.scrapes.sources)
        if list_misleading_series := self._target.kind.list_misleading_series:
            misleading_names = list_misleading_series({}, True)
            for row in buckets.rows:
                if row.name in misleading_names:
                    buckets.values[row.position, self._is_speculative] = np.nan
        return buckets

    def _add_long_gaps(self, metrics_by_rank: Mapping[str | None, Metrics], buckets: Table) -> None:
        times_ms = self.scrapes.time_unix_ms
        gap_buckets = buckets.select([row for row in buckets.rows if row.name in GAP_BUCKETS])
        all_counts = count_histograms(self.scrapes, self.counters, gap_buckets, np.arange(len(times_ms)))
        for key, (columns, start_ms, counts, _) in all_counts.items():
            is_usable = (start_ms == times_ms[columns - 1]) & ~self.counters.has_restarted[columns]
            estimates = estimate_long_gaps(key.edges_seconds, counts[:, is_usable])
            elapsed_seconds = (times_ms[columns] - start_ms)[is_usable] / 1000
            names = ("long_gaps_per_second", "long_gap_excess_seconds_per_second")
            for name, amounts in zip(names, estimates, strict=True) if is_usable.any() else ():
                rates = metrics_by_rank[key.rank].setdefault(name, np.full(len(times_ms), np.nan))
                rates[columns[is_usable]] = amounts / elapsed_seconds

    def _build_engine_samples(
        self, metrics_by_rank: Mapping[str | None, Metrics]
    ) -> dict[str | None, Samples]:
        scrapes = self.scrapes
        times_ms = scrapes.time_unix_ms
        is_in_page = self._select_in_page(times_ms)
        intervals_ms = times_ms - self.counters.start_ms
        # A sample that spans failed scrapes does not show that the engine was up all along.
        up_values = np.where(scrapes.find_latest_failures_ms() > self.counters.start_ms, np.nan, 1)
        samples_by_rank = {}
        for rank, metrics in metrics_by_rank.items():
            metrics = {name: _drop_impossible(name, values) for name, values in sorted(metrics.items())}
            is_kept = is_in_page & ~np.isnan(list(metrics.values())).all(axis=0)
            if is_kept.any():
                metrics = {
                    name: values[is_kept] for name, values in (metrics | {_UP_METRIC: up_values}).items()
                }
                samples_by_rank[rank] = _build_samples(times_ms[is_kept], intervals_ms[is_kept], metrics)

        is_in_page = self._select_in_page(scrapes.failure_times_ms)
        if is_in_page.any():
            down = {_UP_METRIC: np.zeros(is_in_page.sum())}
            parts = [
                _build_samples(
                    scrapes.failure_times_ms[is_in_page], scrapes.failure_intervals_ms[is_in_page], down
                )
            ]
            samples_by_rank[None] = merge_samples(
                [*parts, samples_by_rank[None]] if None in samples_by_rank else parts
            )
        return samples_by_rank

    def _build_latency_series(self, buckets: Table, labels: dict[str, str]) -> Iterator[Series]:
        all_counts = count_histograms(self.scrapes, self.counters, buckets, self._histogram_columns)
        for key, (columns, start_ms, counts, sum_seconds) in all_counts.items():
            times_ms = self.scrapes.time_unix_ms[columns]
            is_kept = self._select_in_page(self._steps.find_ends_ms(times_ms))
            if not is_kept.any():
                continue
            counts = np.where(counts > 0, counts, np.nan)[:, is_kept]
            values = {
                "sum_seconds": sum_seconds[is_kept],
                **dict(zip(protocol.BUCKET_METRICS, counts, strict=False)),
            }
            edges_text = protocol.format_edges(key.edges_seconds)
            engine_id, rank_labels = self._identify_rank(key.rank)
            series_id = protocol.build_latency_id(engine_id, key.metric, edges_text)
            yield Series(
                self._key._replace(scope=protocol.LATENCY_SCOPE, id=series_id),
                labels | rank_labels | {"metric": key.metric, "edges_seconds": edges_text},
                _build_samples(times_ms[is_kept], (times_ms - start_ms)[is_kept], values),
            )

    def _select_in_page(self, times_ms: Ints) -> Mask:
        return (times_ms > self._start_ms) & (times_ms <= self._end_ms)


def _identify(target: Target, placement: Placement) -> SeriesKey:
    """Returns the key of an engine's series. A new model or image begins a new series."""
    digest = zlib.crc32(json.dumps([placement.id, target.kind.name, target.model, placement.image]).encode())
    return SeriesKey(placement.node, "engine", f"{placement.id[:_MAX_ID_CHARACTERS]}~{digest:08x}", None)


def _drop_impossible(metric_name: str, values: Floats) -> Floats:
    metric = protocol.METRICS[metric_name]
    is_possible = (values >= metric.minimum) & (values <= metric.maximum * _MAX_OVERSHOOT_RATIO)
    return np.where(is_possible, np.minimum(values, metric.maximum), np.nan)


def _build_samples(times_ms: Ints, intervals_ms: Ints, metrics: Mapping[str, Floats]) -> Samples:
    """Returns samples with those of the metrics that have any value."""
    rows = np.array(list(metrics.values()), np.float32)
    names = list(metrics)
    known = np.flatnonzero(~np.isnan(rows).all(axis=1))
    return Samples(times_ms, intervals_ms, MetricMatrix(tuple(names[index] for index in known), rows[known]))
