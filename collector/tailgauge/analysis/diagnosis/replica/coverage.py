"""Tells whether a reading was sound: taken on every GPU, worker or host of a replica, and often enough.

A high reading from one GPU shows a cause. To rule that cause out takes a low reading from all of them.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.node_series import is_from_prometheus
from tailgauge.model.arrays import Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.samples import Series

# A reading must cover this share of a period. One window may always lack it, as the newest often does.
_MIN_COVERED_RATIO = 0.75
# A period must be as long as this many samples. Otherwise each of them is mostly about some other time.
_MIN_SAMPLES_PER_PERIOD = 2
# The GPU sampler is down in a window if it ran for under this share of it.
_MIN_SAMPLER_UP_RATIO = 0.5


class RequiredReading(NamedTuple):
    """A metric that each of the replica's GPUs, processes or hosts must report. Any of `metrics` will do."""

    scope: Literal["gpu", "process", "host"]
    metrics: tuple[str, ...]
    # Set this if a working replica never gives exactly zero for long. Such a counter is then stuck.
    is_never_zero: bool = False


def covers_period(is_known: Mask, windows: Mask) -> bool:
    """Whether a reading that is known in some windows is known in nearly all of the marked ones."""
    window_count = int(windows.sum())
    known_count = int((is_known & windows).sum())
    return known_count > 0 and known_count >= min(_MIN_COVERED_RATIO * window_count, window_count - 1)


def mark_sampler_down(node: NodeCounters) -> Mask:
    """Mark the windows in which one node's agent said that it could not read the GPUs."""
    return node.read_min(node.hosts, "gpu_sampler_up") < _MIN_SAMPLER_UP_RATIO


def was_read_everywhere(counters: NodeCounters, reading: RequiredReading, windows: Mask) -> bool:
    """Whether every GPU, process or host of the replica gave a sound reading in nearly all of the windows."""
    if counters.unmonitored_node_count:
        return False
    for node in counters.split_by_node():
        groups = _group_by_source(node, reading.scope, windows)
        if not groups or not all(was_read(node, group, reading, windows) for group in groups):
            return False
    return True


def was_read(node: NodeCounters, group: Sequence[Series], reading: RequiredReading, windows: Mask) -> bool:
    """Whether the series of one GPU, process or host gave a sound reading in nearly all of the windows."""
    max_interval_ms = windows.sum() * WINDOW_SECONDS * 1000 / _MIN_SAMPLES_PER_PERIOD
    is_known = np.zeros(len(windows), bool)
    for series in group:
        for metric in reading.metrics:
            values = node.read(series, metric)
            if np.isnan(values[windows]).all() or (reading.is_never_zero and not (values[windows] > 0).any()):
                continue
            if series.samples.find_usual_interval_ms(metric) <= max_interval_ms:
                is_known |= ~np.isnan(values)
    # Some metrics are read every five seconds, so by chance a window can fall between two readings.
    is_known[1:-1] |= is_known[:-2] & is_known[2:]
    if reading.scope == "gpu":
        is_known &= ~mark_sampler_down(node)
    return covers_period(is_known, windows)


def _group_by_source(node: NodeCounters, scope: str, windows: Mask) -> list[list[Series]]:
    """Return the series of each thing on one node that should have reported. A silent one has none."""
    if scope == "host":
        return [node.hosts]
    if scope == "gpu":
        return [[gpu for gpu in node.gpus if gpu.key.id == gpu_id] for gpu_id in node.gpu_ids]
    series_by_process: dict[str, list[Series]] = {}
    for process in node.replica_processes:
        if process.key.gpu and is_from_prometheus(process):
            continue  # It only says which GPU the engine holds. Its container has a series of its own.
        series_by_process.setdefault(process.key.id, []).append(process)
    # A helper process that lives for only a part of the period says nothing about the workers.
    groups = [
        group
        for group in series_by_process.values()
        if any(process.key.gpu for process in group) or covers_period(node.mark_reported(group), windows)
    ]
    gpus_with_worker = {process.key.gpu for process in node.replica_processes} - {None}
    lacks_worker = gpus_with_worker and node.gpu_ids - gpus_with_worker
    return [*groups, []] if lacks_worker else groups
