"""Converts one GPU's series from dcgm-exporter, or from AMD's device-metrics-exporter, to our metrics."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.readers.prometheus.exporters.columns import (
    combine_times,
    compute_increases,
    divide,
    read_at,
    subtract_previous,
)
from tailgauge.readers.prometheus.exporters.labels import Labels, PodName, read_pod
from tailgauge.readers.prometheus.raw_series import RawSeries
from tailgauge_agent.shared import dcgm
from tailgauge_agent.shared.protocol import INCREMENT_METRICS

_AMD_TICKS = "violation_ticks"  # What AMD's times at a limit are counted in. It is no metric of ours.
_AMD_CLOCK = "gpu_clock"
# As for DCGM, from a field to our metric and a factor. A user chooses a prefix for all of these names.
_AMD_GAUGES = {
    "gpu_gfx_activity": ("gpu_busy_time_ratio", 0.01),
    "gpu_umc_activity": ("memory_busy_time_ratio", 0.01),
    "gpu_package_power": ("power_watts", 1),
    "gpu_average_package_power": ("power_watts", 1),
    "gpu_junction_temperature": ("temperature_celsius", 1),
    "gpu_edge_temperature": ("temperature_celsius", 1),
    "gpu_used_vram": ("gpu_memory_bytes", 2**20),
    _AMD_CLOCK: ("sm_clock_mhz", 1),
}
_AMD_COUNTERS = {
    "pcie_replay_count": ("pcie_replays", 1),
    "gpu_ecc_correct_total": ("ecc_corrected_errors", 1),
    "gpu_ecc_uncorrect_total": ("ecc_uncorrected_errors", 1),
    "gpu_violation_ppt_residency_accumulated": ("power_capped_ratio", 1),
    "gpu_violation_socket_thermal_residency_accumulated": ("thermal_slowdown_ratio", 1),
    "gpu_violation_current_accumulated_counter": (_AMD_TICKS, 1),
}
AMD_FIELDS = (*_AMD_GAUGES, *_AMD_COUNTERS)
# AMD's exporter gives 0 for the sensors that a model or a partition does not have.
_AMD_NEVER_ZERO_METRICS = ("power_watts", "temperature_celsius", "sm_clock_mhz")
# On a partitioned GPU, these are the whole GPU's or 0.
_AMD_WHOLE_GPU_METRICS = ("gpu_busy_time_ratio", "memory_busy_time_ratio")

DCGM_NAMES = [dcgm.FIELD_PREFIX + name for name in (*dcgm.GAUGE_FIELDS, *dcgm.COUNTER_FIELDS)]
# The pods of the exporters themselves, whose names Prometheus puts on a GPU that no pod holds.
_EXPORTER_POD_WORDS = ("dcgm", "metrics-exporter")


class Field(NamedTuple):
    """One of an exporter's metrics, and the factor that converts it to one of ours."""

    name: str
    metric: str
    factor: float
    is_counter: bool


class GpuColumns(NamedTuple):
    """A GPU's values at each time when its exporter had refreshed them."""

    times_ms: Ints
    intervals_ms: Floats
    values: dict[str, Floats]
    is_held_by_pod: dict[PodName, Mask]
    memory_bytes_by_pod: dict[PodName, Floats]  # Known only while a pod is alone, or has its own figure.


def _index_fields(
    gauges: Mapping[str, tuple[str, float]], counters: Mapping[str, tuple[str, float]]
) -> dict[str, Field]:
    return {name: Field(name, *meaning, name in counters) for name, meaning in {**gauges, **counters}.items()}


_DCGM_FIELDS_BY_NAME = _index_fields(dcgm.GAUGE_FIELDS, dcgm.COUNTER_FIELDS)
_AMD_FIELDS_BY_NAME = _index_fields(_AMD_GAUGES, _AMD_COUNTERS)


def is_amd(labels: Labels) -> bool:
    return "gpu_id" in labels and ("card_model" in labels or "serial_number" in labels)


def find_field(series: RawSeries) -> Field | None:
    """Return what a series measures, if it is one of a GPU exporter's that we use."""
    if series.name.startswith(dcgm.FIELD_PREFIX):
        return _DCGM_FIELDS_BY_NAME.get(series.name.removeprefix(dcgm.FIELD_PREFIX))
    if not is_amd(series.labels):
        return None
    field = next((field for name, field in _AMD_FIELDS_BY_NAME.items() if series.name.endswith(name)), None)
    is_other_clock = not series.labels.get("clock_type", "system").lower().endswith("system")
    return None if is_other_clock else field


def read_holder(labels: Labels) -> PodName | None:
    """Return the pod to which a series' GPU is allocated."""
    pod = read_pod(labels)
    is_exporter = (
        pod and "exported_pod" not in labels and any(word in pod.name for word in _EXPORTER_POD_WORDS)
    )
    return None if is_exporter else pod


def convert_gpu(series: Sequence[RawSeries]) -> GpuColumns:
    """Convert all the series of one GPU."""
    scrapes_ms = combine_times(series)
    rows = np.array([read_at(member, scrapes_ms) for member in series])
    is_refresh, intervals_ms = _find_refreshes(scrapes_ms, rows)
    times_ms = scrapes_ms[is_refresh]
    rows = rows[:, is_refresh]

    holders = [read_holder(member.labels) for member in series]
    is_held_by_pod = {
        pod: ~np.isnan(rows[[holder == pod for holder in holders]]).all(axis=0) for pod in holders if pod
    }
    rows_by_metric: dict[tuple[str, bool], list[tuple[PodName | None, Floats]]] = {}
    for member, holder, row in zip(series, holders, rows, strict=True):
        if field := find_field(member):
            rows_by_metric.setdefault((field.metric, field.is_counter), []).append(
                (holder, _convert(field, row))
            )

    values = {}
    elapsed_seconds = subtract_previous(times_ms) / 1000
    # Where a metric has both a counter and a gauge, the gauge comes last and wins.
    for (metric, is_counter), metric_rows in sorted(rows_by_metric.items(), key=lambda item: not item[0][1]):
        values[metric] = _combine_pods(metric, metric_rows)
        if is_counter:
            increases = compute_increases(values[metric])
            values[metric] = increases if metric in INCREMENT_METRICS else increases / elapsed_seconds
    if is_amd(series[0].labels):
        _correct_amd(values, series[0].labels)
    else:
        _correct_dcgm(values)
    memory_bytes_by_pod = _split_memory(rows_by_metric.get(("gpu_memory_bytes", False), []))
    return GpuColumns(times_ms, intervals_ms, values, is_held_by_pod, memory_bytes_by_pod)


def _find_refreshes(scrapes_ms: Ints, rows: Floats) -> tuple[Mask, Floats]:
    """Mark the scrapes that found new values, and return the time that each of those covers."""
    is_repeat = (rows[:, 1:] == rows[:, :-1]) | (np.isnan(rows[:, 1:]) & np.isnan(rows[:, :-1]))
    is_refresh = np.append(True, ~is_repeat.all(axis=0))
    elapsed_ms = subtract_previous(scrapes_ms[is_refresh])
    is_continuous = elapsed_ms <= dcgm.MAX_UNCHANGED_REFRESHES * dcgm.DEFAULT_REFRESH_MS
    return is_refresh, np.where(is_continuous, elapsed_ms, dcgm.DEFAULT_REFRESH_MS)


def _convert(field: Field, row: Floats) -> Floats:
    is_missing: Mask = ~np.isfinite(row)
    for start, end in dcgm.SENTINEL_RANGES:
        is_missing |= (row >= start) & (row < end)
    row = np.where(is_missing, np.nan, row)
    if field.name == dcgm.AMBIGUOUS_UNIT_FIELD:
        if (row > 1).any():
            return row / 100
        if not ((row > 0) & (row < 1)).any():
            return np.where(row == 1, np.nan, row)  # It could mean 1% or 100%.
    return row * field.factor


def _combine_pods(metric: str, rows: Sequence[tuple[PodName | None, Floats]]) -> Floats:
    """Return the whole GPU's value. A shared GPU has a series for each pod, which is usually only a copy."""
    if len(rows) == 1:
        return rows[0][1]
    unknown = np.full(len(rows[0][1]), np.nan)
    whole: Floats = np.fmax.reduce([unknown, *(row for pod, row in rows if not pod)])
    by_pod = np.sort([unknown, *(row for pod, row in rows if pod)], axis=0)
    combined = np.fmax.reduce(by_pod)
    if metric in dcgm.METRICS_SPLIT_AMONG_PODS:
        is_copy = np.diff(by_pod, axis=0, prepend=np.nan) == 0
        combined = np.where(np.isnan(combined), np.nan, np.nansum(np.where(is_copy, 0, by_pod), axis=0))
    return np.asarray(np.where(np.isnan(whole), combined, whole))


def _split_memory(rows: Sequence[tuple[PodName | None, Floats]]) -> dict[PodName, Floats]:
    pods = dict.fromkeys(pod for pod, _ in rows if pod)
    by_pod = {pod: np.fmax.reduce([row for holder, row in rows if holder == pod]) for pod in pods}
    return {
        pod: np.where(sum(other == row for other in by_pod.values()) == 1, row, np.nan)
        for pod, row in by_pod.items()
    }


def _correct_dcgm(values: dict[str, Floats]) -> None:
    """Apply the rules by which the agent reads the same fields."""
    if "xid_code" in values:
        # The exporter shows the last code forever, so only a change of it is an error.
        codes = values["xid_code"]
        last_known = np.maximum.accumulate(np.where(np.isnan(codes), 0, np.arange(len(codes))))
        held_codes = np.nan_to_num(codes[last_known])
        is_new = (np.diff(held_codes, prepend=held_codes[0]) != 0) & (held_codes > 0)
        values["xid_code"] = np.where(is_new, codes, np.nan)
        values["xid_errors"] = np.where(is_new, 1, np.nan)
    profiling = [metric for metric in dcgm.PROFILING_METRICS if metric in values]
    if profiling and "gpu_busy_time_ratio" in values:
        is_stuck = values["gpu_busy_time_ratio"] >= dcgm.MIN_BUSY_RATIO
        is_stuck &= ~np.nan_to_num([values[metric] for metric in profiling]).any(axis=0)
        for metric in profiling:
            values[metric] = np.where(is_stuck, np.nan, values[metric])
    if "graphics_active_ratio" in values:
        values.setdefault("gpu_busy_time_ratio", values["graphics_active_ratio"])


def _correct_amd(values: dict[str, Floats], labels: Labels) -> None:
    ticks_per_second = values.pop(_AMD_TICKS, None)
    for metric in ("power_capped_ratio", "thermal_slowdown_ratio"):
        violations_per_second = values.pop(metric, None)
        if violations_per_second is not None and ticks_per_second is not None:
            values[metric] = np.minimum(divide(violations_per_second, ticks_per_second), 1)
    for metric in values.keys() & _AMD_NEVER_ZERO_METRICS:
        values[metric] = np.where(values[metric] > 0, values[metric], np.nan)
    if labels.get("gpu_compute_partition_type", "").lower() in ("dpx", "tpx", "qpx", "cpx"):
        for metric in _AMD_WHOLE_GPU_METRICS:
            values.pop(metric, None)
