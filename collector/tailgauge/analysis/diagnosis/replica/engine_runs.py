"""Finds the restarts of a replica's engine, by working out each run of it from the node's samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries, is_from_prometheus
from tailgauge.model.arrays import Ints
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import SECOND_US, TimeRange

# At a restart, the old and the new processes may be alive together for up to this long.
MAX_HANDOVER_US = 15 * SECOND_US
# Processes that start, or end, within this time of each other are taken to do so together.
_SIMULTANEOUS_US = 3 * SECOND_US
# The engine was down if its samples pause for this much longer than two sampling intervals.
_MIN_DOWNTIME_US = 5 * SECOND_US
# The agent saw the engine start if it was already reporting at some moment up to this long before.
_AGENT_LOOKBACK_US = 12 * SECOND_US


@dataclass
class EngineRun:
    """The life of the engine from one start to the next restart."""

    time_range: TimeRange
    process_ids: set[str]  # Empty if the restart was inferred from downtime.


def find_engine_runs(
    replica_series: ReplicaSeries, request_starts_us: Ints, request_ends_us: Ints
) -> list[EngineRun]:
    """Return the engine's runs in order: from its processes, or else from the series of its metrics."""
    if replica_series.replica_processes:
        return _group_into_runs(replica_series.replica_processes)
    runs = _group_into_runs(replica_series.engines)
    if len(replica_series.engines) == 1:
        return _split_at_downtime(runs[0], replica_series, request_starts_us, request_ends_us)
    return runs


def was_start_observed(run: EngineRun, runs: Sequence[EngineRun], replica_series: ReplicaSeries) -> bool:
    """Whether the engine really started when the run begins. To a new agent, an old engine looks new too."""
    if run is not runs[0]:
        return True
    # Each exporter is scraped at its own times, so a host's samples can begin a scrape or two earlier anyway.
    scraped = filter(
        is_from_prometheus,
        (*replica_series.engines, *replica_series.replica_processes, *replica_series.hosts),
    )
    scrape_ms = max(
        (int(np.median(series.samples.interval_ms)) for series in scraped if len(series.samples)), default=0
    )
    start_us = run.time_range.start_us - 2 * scrape_ms * 1000
    just_before = TimeRange(start_us - _AGENT_LOOKBACK_US, start_us - _SIMULTANEOUS_US)
    return any(len(host.clip_to(just_before).samples) for host in replica_series.hosts)


def _group_into_runs(processes: Sequence[Series]) -> list[EngineRun]:
    """Group processes into runs.

    A run ends when all its processes have, and one that joins it is a worker.
    """
    runs: list[EngineRun] = []
    for process in sorted(processes, key=lambda series: series.time_range):
        lifetime = process.time_range
        if runs and _belongs_to(process, runs[-1]):
            run = runs[-1]
            run.time_range = TimeRange(run.time_range.start_us, max(run.time_range.end_us, lifetime.end_us))
            run.process_ids.add(process.key.id)
        else:
            runs.append(EngineRun(lifetime, {process.key.id}))
    return runs


def _belongs_to(process: Series, run: EngineRun) -> bool:
    """Whether a process that started no earlier than the run is part of it, and not its replacement."""
    lifetime = process.time_range
    overlaps_beyond_handover = lifetime.start_us + MAX_HANDOVER_US < run.time_range.end_us
    ends_with_run = lifetime.end_us <= run.time_range.end_us + _SIMULTANEOUS_US
    starts_with_run = lifetime.start_us - run.time_range.start_us < _SIMULTANEOUS_US
    return process.key.id in run.process_ids or overlaps_beyond_handover or ends_with_run or starts_with_run


def _split_at_counter_resets(run: EngineRun, engine: Series) -> list[EngineRun]:
    """Split a run wherever the counts of a scraped engine break off. A missed scrape leaves no such break."""
    samples = engine.samples
    is_counted = ~np.isnan(samples.values.get("output_tokens_per_second", np.zeros(len(samples))))
    ends_us = samples.time_unix_ms[is_counted] * 1000
    starts_us = ends_us - samples.interval_ms[is_counted] * 1000
    breaks = np.flatnonzero(starts_us[1:] - ends_us[:-1] >= _MIN_DOWNTIME_US)
    if not len(breaks):
        return [run]
    run_starts_us = [run.time_range.start_us, *starts_us[breaks + 1].tolist()]
    run_ends_us = [*ends_us[breaks].tolist(), run.time_range.end_us]
    return [EngineRun(TimeRange(*bounds), set()) for bounds in zip(run_starts_us, run_ends_us, strict=True)]


def _split_at_downtime(
    run: EngineRun, replica_series: ReplicaSeries, request_starts_us: Ints, request_ends_us: Ints
) -> list[EngineRun]:
    """Split a run wherever the node reported, the engine did not, and no request lived through the gap.

    If no processes are reported and the engine's series keeps its id, that is the only sign of a restart.
    """
    engine = replica_series.engines[0]
    if is_from_prometheus(engine):
        return _split_at_counter_resets(run, engine)
    samples = engine.samples
    times_us = samples.time_unix_ms * 1000
    intervals_us = samples.interval_ms * 1000
    node_series = (*replica_series.hosts, *replica_series.gpus)
    runs = []
    run_start_us = run.time_range.start_us
    for index in np.flatnonzero(np.diff(times_us) >= 2 * intervals_us[1:] + _MIN_DOWNTIME_US):
        gap_start_us = int(times_us[index] + intervals_us[index])
        gap_end_us = int(times_us[index + 1] - intervals_us[index + 1])
        middle_us = (gap_start_us + gap_end_us) // 2
        middle = TimeRange(middle_us, middle_us + 1)
        did_node_report = any(len(series.clip_to(middle).samples) for series in node_series)
        did_request_survive = ((request_starts_us < gap_start_us) & (request_ends_us > middle_us)).any()
        if did_node_report and not did_request_survive:
            runs.append(EngineRun(TimeRange(run_start_us, int(times_us[index])), set()))
            run_start_us = gap_end_us
    if not runs:
        return [run]
    return [*runs, EngineRun(TimeRange(run_start_us, run.time_range.end_us), set())]
