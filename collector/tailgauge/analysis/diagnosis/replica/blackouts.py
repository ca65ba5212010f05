"""Finds GPU blackouts: times when none of a node's GPUs could be read, while its other readings went on."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.diagnosis.detection.runs import find_unbroken_runs
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.coverage import covers_period, mark_sampler_down
from tailgauge.model.arrays import Mask
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS
from tailgauge.model.telemetry.samples import Series

# A GPU that does not answer still has these, which come from the agent and not from the GPU.
_STATUS_METRICS = ("gpu_available", "xid_errors", "xid_code")
# A GPU is lost in a window if it answered for under this share of it.
MIN_AVAILABLE_RATIO = 0.5
# A blackout lasts at least this many windows, and this many of the usual pauses between two samples. Two or
# three samples in a row get lost by chance.
_MIN_BLACKOUT_WINDOWS = 2
_MIN_BLACKOUT_SPACINGS = 4
# One hung GPU silences the others too, for under this many windows, until the agent has left it out. Within
# this many more, the agent has tested that GPU alone, and reports it as lost.
_MAX_ISOLATION_WINDOWS = 6
_MAX_TEST_WINDOWS = 3


class GpuBlackout(NamedTuple):
    """A run of windows in which all GPUs of one node, which were read just before, gave no reading."""

    node: str
    run: slice
    gpu_count: int  # Zero if the node has no GPU series, and only its agent's status shows the blackout.
    is_undecided: bool  # Whether the data ends before the agent can tell it from a hang of one GPU.


def find_gpu_blackouts(counters: NodeCounters) -> list[GpuBlackout]:
    """Return the blackouts of the replica's nodes.

    One that began before the data does is left out, and so is one that a single hung GPU caused.
    """
    blackouts = []
    for node in counters.split_by_node():
        gpus = [*node.gpus, *node.foreign_gpus]
        is_down = mark_sampler_down(node)
        is_read = ~is_down
        is_answering = np.array([_mark_answering(node, gpu) for gpu in gpus])  # A row for each GPU.
        if gpus:
            is_read &= is_answering.any(axis=0)
        # If these stop too, it is the agent that is down.
        is_witnessed = node.mark_reported(node.hosts or node.replica_processes or counters.engines)
        is_lost = node.read_min(gpus, "gpu_available") < MIN_AVAILABLE_RATIO
        for run in find_unbroken_runs(~is_read):
            is_long = is_witnessed[run].sum() >= max(_MIN_BLACKOUT_WINDOWS, (run.stop - run.start) / 2)
            # GPUs that are reported as lost were only blocked if they come back. Lost ones need a reset.
            stays_lost = is_lost[run].any() and run.stop == node.grid.size
            is_certain = is_down[run].any() or _is_beyond_spacing(run, gpus)
            if not (run.start > 0 and is_long and is_certain and not stays_lost):
                continue
            is_undecided = False
            if len(gpus) > 1 and run.stop - run.start < _MAX_ISOLATION_WINDOWS:
                tested = slice(run.stop, run.stop + _MAX_TEST_WINDOWS)
                is_missing = is_answering[:, run.start - 1] & ~is_answering[:, run.stop : run.stop + 1].any(1)
                missing_gpus = compress(gpus, is_missing)
                if (node.read_min(missing_gpus, "gpu_available")[tested] < MIN_AVAILABLE_RATIO).any():
                    continue
                is_undecided = any(is_missing) and node.sampled_until_seconds < tested.stop * WINDOW_SECONDS
            gpu_count = len({gpu.key.id for gpu in gpus})
            blackouts.append(GpuBlackout(node.nodes[0], run, gpu_count, is_undecided))
    return blackouts


def did_gpus_answer(counters: NodeCounters, windows: Mask) -> bool | None:
    """Whether the replica's GPUs surely answered in nearly all windows, or None if none was ever read."""
    if counters.has_only_prometheus:
        return False  # An exporter goes on serving its last readings while the driver is blocked.
    is_down = np.any([mark_sampler_down(node) for node in counters.split_by_node()], axis=0)
    if not counters.gpus:
        return False if (is_down & windows).any() else None
    if counters.unmonitored_node_count or len(counters.gpus) < len(counters.gpu_ids):
        return False
    return all(covers_period(_mark_answering(counters, gpu) & ~is_down, windows) for gpu in counters.gpus)


def find_start_of_silence(counters: NodeCounters, gpu: Series, lost_window: int) -> int:
    """Return the window since which a GPU gave no reading. A hung one is reported as lost only later."""
    earliest = max(lost_window - _MAX_ISOLATION_WINDOWS - _MAX_TEST_WINDOWS, 0)
    answered = np.flatnonzero(_mark_answering(counters, gpu)[earliest:lost_window])
    return earliest + int(answered[-1]) + 1 if len(answered) else lost_window


def _mark_answering(counters: NodeCounters, gpu: Series) -> Mask:
    """Mark the windows in which the GPU gave any reading."""
    samples = gpu.samples
    has_reading = np.zeros(len(samples), bool)
    for metric, values in samples.values.items():
        if metric not in _STATUS_METRICS:
            has_reading |= ~np.isnan(values)
            if has_reading.all():
                break
    is_answering = counters.mark_reported([gpu])
    if not has_reading.all():
        is_answering = counters.grid.mark_sampled(samples[has_reading])
    return is_answering & ~(counters.read(gpu, "gpu_available") < MIN_AVAILABLE_RATIO)


def _is_beyond_spacing(run: slice, gpus: list[Series]) -> bool:
    """Whether the run is more than a few lost samples of GPUs that are seldom read."""
    spacings_ms = [np.median(np.diff(gpu.samples.time_unix_ms)) for gpu in gpus if len(gpu.samples) > 1]
    length_ms = (run.stop - run.start) * WINDOW_SECONDS * 1000
    return bool(length_ms >= _MIN_BLACKOUT_SPACINGS * min(spacings_ms, default=0))
