"""Cuts a replica's data into segments, within each of which one baseline can apply.

A cut is made at a restart of the engine, a change of model, a reset of the baseline, or a long silence.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from tailgauge.analysis.correlation.clock_offsets.alignment import ClockAlignment, align_clocks
from tailgauge.analysis.diagnosis.replica.engine_runs import (
    MAX_HANDOVER_US,
    EngineRun,
    find_engine_runs,
    was_start_observed,
)
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.model.arrays import Ints, Mask
from tailgauge.model.diagnosis.setups import ReplicaSetup
from tailgauge.model.telemetry.samples import Samples, Series
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE_TIMES, SECOND_US, TimeRange, merge_ranges

# A longer time without data ends a segment, so that no grid has to span it.
_MAX_SILENCE_US = HOUR_US
# After a silence, the new segment begins with the earliest start among the first so many requests to end.
_FIRST_REQUEST_COUNT = 100
# A model must serve this many requests in a row to be a change of setup. Otherwise models are alternating.
_MIN_REQUESTS_PER_MODEL = 10
# A segment's setup names a model only if that model served more than this share of its requests.
_MIN_MAIN_MODEL_RATIO = 0.95
# An engine can freeze between two requests, so any of this many last samples shows that it had traffic.
_LAST_SAMPLE_COUNT = 30
# Traffic before the first span counts if it began this much earlier. An engine that has just started warms
# itself up with requests that leave no span.
_MIN_TIME_BEFORE_SPANS_US = MINUTE_US
# This bounds the size of a stored setup.
_MAX_PROCESS_IDS = 32


@dataclass(frozen=True)
class Segment:
    """A part of a replica's history during which the same engine ran with the same setup."""

    time_range: TimeRange
    requests: pd.DataFrame  # In order of their ends, and on the node's clock as far as that is possible.
    setup: ReplicaSetup
    engine_started_us: int | None  # Set only if the data shows the engine starting as the segment begins.
    clock_alignments: Sequence[ClockAlignment] = ()  # Where the spans were not on the node's clock.


def find_segments(
    requests: pd.DataFrame,
    replica_series: ReplicaSeries,
    resets_us: Sequence[int],
    is_current: bool,
    metrics_range: TimeRange | None = None,
) -> list[Segment]:
    """Return a replica's segments in order. `requests` must be in order of their ends.

    A segment extends past its last request for as long as the engine reports, since a stalled engine sends no
    spans. For the last segment, that applies only if the replica `is_current`. Otherwise, those later samples
    belong to the replica that replaced it. With a `metrics_range`, segments cover all of the engine's samples
    in that range instead, both before the first request and after the last.
    """
    requests, clock_alignments = align_clocks(requests, replica_series)
    durations_us = requests[["e2e_seconds", "decode_seconds"]].max(axis=1).fillna(0).to_numpy() * SECOND_US
    ends_us = requests["end_unix_us"].to_numpy()
    starts_us = (ends_us - durations_us).astype(np.int64)
    runs = find_engine_runs(replica_series, starts_us, ends_us)
    cuts_us = _find_cuts(requests, starts_us, ends_us, runs, resets_us)
    sampled_ranges = list(_find_sampled_ranges(replica_series))
    traffic_ranges = []
    if metrics_range:
        sampled_ranges = _clip_ranges(sampled_ranges, metrics_range)
        traffic_ranges = _clip_ranges(_find_traffic_ranges(replica_series), metrics_range)
        # Each silence of the engine ends a segment, unless the requests go on through it.
        with_requests = [TimeRange(int(starts_us.min()), int(ends_us.max()))] if len(ends_us) else []
        parts = merge_ranges([*sampled_ranges, *with_requests], _MAX_SILENCE_US)
        cuts_us = sorted({*cuts_us, *(part.start_us for part in parts[1:])})

    segments = []
    for start_us, end_us in pairwise([PLAUSIBLE_TIMES.start_us, *cuts_us, PLAUSIBLE_TIMES.end_us]):
        bounds = TimeRange(start_us, end_us)
        is_inside = (ends_us >= start_us) & (ends_us < end_us)
        may_use_samples = metrics_range or is_current or end_us <= ends_us.max(initial=0)
        time_range = _find_extent(
            bounds,
            starts_us[is_inside],
            ends_us[is_inside],
            sampled_ranges if may_use_samples else [],
            traffic_ranges,
        )
        if time_range is None:
            continue
        run = next((run for run in reversed(runs) if run.time_range.overlaps(time_range)), None)
        engine_started_us = None
        if run and start_us <= run.time_range.start_us <= time_range.start_us + MAX_HANDOVER_US:
            engine_started_us = (
                run.time_range.start_us if was_start_observed(run, runs, replica_series) else None
            )
        segment_requests = requests[is_inside]
        setup = _describe_setup(segment_requests, replica_series, time_range, run)
        segments.append(Segment(time_range, segment_requests, setup, engine_started_us, clock_alignments))
    return segments


def _find_cuts(
    requests: pd.DataFrame,
    starts_us: Ints,
    ends_us: Ints,
    runs: Sequence[EngineRun],
    resets_us: Sequence[int],
) -> list[int]:
    """Return, in order, the times at which one segment ends and the next begins."""
    restarts_us = [run.time_range.start_us for run in runs[1:]]
    certain_cuts_us = sorted({*restarts_us, *resets_us})
    # A new model mostly comes with a restart, and the two should make one cut.
    model_changes_us = [
        change_us
        for change_us in _find_model_changes(requests, starts_us)
        if not _coincides_with_any(change_us, certain_cuts_us, ends_us)
    ]
    first_after_silences = np.flatnonzero(np.diff(ends_us) > _MAX_SILENCE_US) + 1
    resumptions_us = [
        int(starts_us[first : first + _FIRST_REQUEST_COUNT].min()) for first in first_after_silences
    ]
    return sorted({*certain_cuts_us, *model_changes_us, *resumptions_us})


def _find_model_changes(requests: pd.DataFrame, starts_us: Ints) -> list[int]:
    """Return the times at which the model changed.

    Models that alternate, like LoRA adapters, do not count.
    """
    has_model = requests["model"].notna().to_numpy()
    order = np.argsort(starts_us[has_model], kind="stable")
    model_codes = pd.factorize(requests["model"][has_model])[0][order]
    times_us = starts_us[has_model][order]
    # A streak is a row of requests to the same model. The data may cut the first and the last one short.
    streak_starts = np.flatnonzero(np.diff(model_codes, prepend=-1))
    inner_streak_lengths = np.diff(streak_starts, append=len(model_codes))[1:-1]
    if (inner_streak_lengths < _MIN_REQUESTS_PER_MODEL).any():
        return []
    return [int(time_us) for time_us in times_us[streak_starts[1:]]]


def _coincides_with_any(cut_us: int, other_cuts_us: Sequence[int], ends_us: Ints) -> bool:
    """Whether hardly any request ended between this cut and one of the others."""
    requests_between = np.abs(np.searchsorted(ends_us, other_cuts_us) - np.searchsorted(ends_us, cut_us))
    return bool((requests_between < _MIN_REQUESTS_PER_MODEL).any())


def _find_sampled_ranges(replica_series: ReplicaSeries) -> Iterator[TimeRange]:
    """Yield the times in which samples could show an incident, even if no request ended."""
    for engine in replica_series.engines:
        yield from _split_at_silences(engine.samples)
        # If the engine's last metrics showed traffic and its process lived on, it may have frozen.
        if (engine.samples.values.get("requests_running", np.zeros(1))[-_LAST_SAMPLE_COUNT:] >= 1).any():
            last_sample_us = engine.time_range.end_us
            for process in replica_series.replica_processes:
                if process.time_range.start_us < last_sample_us < process.time_range.end_us:
                    yield TimeRange(last_sample_us, process.time_range.end_us)
    for gpu in replica_series.gpus:
        is_lost = gpu.samples.values.get("gpu_available", np.ones(len(gpu.samples))) == 0
        yield from _split_at_silences(gpu.samples, is_lost)


def _find_traffic_ranges(replica_series: ReplicaSeries) -> Iterator[TimeRange]:
    """Yield the times in which the engine's metrics show that it made tokens, with any pauses."""
    for engine in replica_series.engines:
        samples = engine.samples
        is_busy = samples.values.get("output_tokens_per_second", np.zeros(len(samples))) > 0
        yield from _split_at_silences(samples, is_busy)


def _clip_ranges(time_ranges: Iterable[TimeRange], bounds: TimeRange) -> list[TimeRange]:
    return [time_range.clip_to(bounds) for time_range in time_ranges if time_range.overlaps(bounds)]


def _split_at_silences(samples: Samples, selection: Mask | slice = slice(None)) -> Iterator[TimeRange]:
    """Yield the ranges that the selected samples cover, leaving out long silences."""
    ends_us = samples.time_unix_ms[selection] * 1000
    starts_us = ends_us - samples.interval_ms[selection] * 1000
    for part in np.split(np.arange(len(ends_us)), np.flatnonzero(np.diff(ends_us) > _MAX_SILENCE_US) + 1):
        if len(part):
            yield TimeRange(int(starts_us[part[0]]), int(ends_us[part[-1]]))


def _find_extent(
    bounds: TimeRange,
    starts_us: Ints,
    ends_us: Ints,
    sampled_ranges: Sequence[TimeRange],
    traffic_ranges: Sequence[TimeRange],
) -> TimeRange | None:
    """Return the part of `bounds` that has data: from the first traffic to the last request or sample."""
    data_ranges = []
    if len(ends_us):
        data_ranges.append(TimeRange(int(starts_us.min()), int(ends_us.max()) + 1))
        start_us = data_ranges[0].start_us
        earlier_starts_us = [traffic.start_us for traffic in _clip_ranges(traffic_ranges, bounds)]
        if min(earlier_starts_us, default=start_us) < start_us - _MIN_TIME_BEFORE_SPANS_US:
            start_us = min(earlier_starts_us)
        bounds = TimeRange(max(start_us, bounds.start_us), bounds.end_us)
    data_ranges += _clip_ranges(sampled_ranges, bounds)
    if not data_ranges:
        return None
    extent = merge_ranges(data_ranges, _MAX_SILENCE_US)[0]
    return TimeRange(max(extent.start_us, bounds.start_us), extent.end_us)


def _describe_setup(
    requests: pd.DataFrame, replica_series: ReplicaSeries, time_range: TimeRange, run: EngineRun | None
) -> ReplicaSetup:
    """Work out which model, configuration, GPUs and processes served a segment."""

    def measure_overlap_us(series: Series) -> int:
        return series.time_range.clip_to(time_range).length_us

    overlapping_engines = [engine for engine in replica_series.engines if measure_overlap_us(engine) > 0]
    engine_labels = max(overlapping_engines, key=measure_overlap_us).labels if overlapping_engines else {}

    model_shares = requests["model"].value_counts(normalize=True)
    model = None
    if len(model_shares) and model_shares.iloc[0] > _MIN_MAIN_MODEL_RATIO:
        model = str(model_shares.index[0])
    elif len(requests) and not len(model_shares):
        # The engine may spell the model's name differently, so its name is used only if the spans have none.
        model = engine_labels.get("model")

    gpu_models = sorted({gpu.labels["model"] for gpu in replica_series.gpus if "model" in gpu.labels})
    return ReplicaSetup.from_labels(engine_labels).model_copy(
        update={
            "model": model,
            "hardware": f"{len(replica_series.gpu_ids)} × {' and '.join(gpu_models)}" if gpu_models else None,
            "processes": sorted(run.process_ids)[:_MAX_PROCESS_IDS] if run else [],
        }
    )
