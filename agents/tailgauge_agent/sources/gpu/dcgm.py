"""Converts dcgm-exporter's metrics page into GPU readings.

The exporter refreshes its values on a schedule, every 30 s by default, and repeats them in between without a
timestamp. So a reading is made only when the page changes, and the time between changes is its interval.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence

from tailgauge_agent.shared import dcgm
from tailgauge_agent.shared.counters import CounterTracker
from tailgauge_agent.shared.engines.series import ScrapedSample
from tailgauge_agent.shared.protocol import INCREMENT_METRICS, Reading, drop_out_of_range

DCGM_METRIC_NAMES = [dcgm.FIELD_PREFIX + field for field in (*dcgm.GAUGE_FIELDS, *dcgm.COUNTER_FIELDS)]

_REMEMBERED_REFRESHES = 5  # The refresh interval is the median of this many.


class DcgmReader:
    """Turns successive scrapes of one dcgm-exporter into readings."""

    def __init__(self) -> None:
        self.refresh_ms = dcgm.DEFAULT_REFRESH_MS  # It is measured once the page has changed twice.
        self.problems: dict[str, str] = {}
        self._last_page: list[tuple[bytes, str]] | None = None
        self._page_seen_at = 0.0  # When the last page was first scraped.
        self._distinct_page_count = 0
        self._recent_refreshes_ms: deque[int] = deque(maxlen=_REMEMBERED_REFRESHES)
        self._counters: CounterTracker[tuple[str, str]] = CounterTracker()
        self._last_xid_by_gpu: dict[str, float] = {}
        self._is_utilization_in_percent: bool | None = None

    def read(self, samples: Sequence[ScrapedSample], now: float) -> list[Reading]:
        """Return a reading for each GPU and MIG instance, or nothing if the page has not changed.

        `now` is on the monotonic clock.
        """
        page = [(sample.key, repr(sample.value)) for sample in samples]  # As text, so that NaN equals NaN.
        elapsed_seconds = now - self._page_seen_at
        if page == self._last_page:
            if elapsed_seconds * 1000 > dcgm.MAX_UNCHANGED_REFRESHES * max(
                self.refresh_ms, dcgm.DEFAULT_REFRESH_MS
            ):
                self.problems["refresh"] = "its values have stopped changing, so none is sent"
            return []
        # The first page was of unknown age when we saw it, so timing starts with the second.
        if self._distinct_page_count >= 2:
            self._recent_refreshes_ms.append(max(round(elapsed_seconds), 1) * 1000)
            self.refresh_ms = statistics.median_low(self._recent_refreshes_ms)
        self._distinct_page_count += 1
        self._last_page = page
        self._page_seen_at = now
        self.problems = {}
        return self._build_readings(_group_by_gpu(samples), elapsed_seconds)

    def _build_readings(
        self, samples_by_gpu: Mapping[str, Sequence[ScrapedSample]], elapsed_seconds: float
    ) -> list[Reading]:
        """Make each GPU's reading from a new page, which came `elapsed_seconds` after the previous one."""
        totals = {
            (gpu, name): total
            for gpu, samples in samples_by_gpu.items()
            for name, total in self._convert_fields(samples, dcgm.COUNTER_FIELDS).items()
        }
        increases = self._counters.compute_increases(totals)
        readings = []
        for gpu, samples in samples_by_gpu.items():
            values = {
                name: increase if name in INCREMENT_METRICS else increase / elapsed_seconds
                for (counter_gpu, name), increase in increases.items()
                if counter_gpu == gpu
            }
            values |= self._convert_fields(samples, dcgm.GAUGE_FIELDS)
            self._keep_only_new_xid(gpu, values)
            self._drop_stuck_profiling_metrics(values)
            if "graphics_active_ratio" in values:
                # Both are the share of time with any work running. A MIG instance has only this one.
                values.setdefault("gpu_busy_time_ratio", values["graphics_active_ratio"])
            values = drop_out_of_range(values, self.problems)
            time_unix_ms = time.time_ns() // 10**6
            readings.append(
                Reading("gpu", gpu, _build_labels(samples), time_unix_ms, self.refresh_ms, values)
            )
        return readings

    def _convert_fields(
        self, samples: Sequence[ScrapedSample], fields: Mapping[str, tuple[str, float]]
    ) -> dict[str, float]:
        """Convert those of one GPU's samples that are in `fields` to our metrics, with one value for each."""
        gpu_values: dict[str, float] = {}
        distinct_pod_values: dict[str, set[float]] = {}  # A set, so that copies of one value count once.
        for sample in samples:
            field = sample.name.removeprefix(dcgm.FIELD_PREFIX)
            if field not in fields:
                continue
            name, factor = fields[field]
            value = (
                self._convert_utilization(sample.value)
                if field == dcgm.AMBIGUOUS_UNIT_FIELD
                else sample.value
            )
            if _is_sentinel(sample.value):
                self.problems[name] = "the exporter has no value for it"
            elif value is None:
                continue
            elif _read_pod(sample):
                distinct_pod_values.setdefault(name, set()).add(value * factor)
            else:
                gpu_values[name] = value * factor
        combined_pod_values = {
            name: sum(values) if name in dcgm.METRICS_SPLIT_AMONG_PODS else max(values)
            for name, values in distinct_pod_values.items()
        }
        return combined_pod_values | gpu_values

    def _convert_utilization(self, value: float) -> float | None:
        """Convert a value of `dcgm.AMBIGUOUS_UNIT_FIELD` to a ratio, learning its unit from the values seen.

        Return None for a value of 1 while the unit is unknown, as that could mean 1% or 100%.
        """
        if 1 < value <= 100:
            self._is_utilization_in_percent = True
        elif 0 < value < 1:
            self._is_utilization_in_percent = False
        if value == 1 and self._is_utilization_in_percent is None:
            return None
        return value / 100 if self._is_utilization_in_percent else value

    def _keep_only_new_xid(self, gpu: str, values: dict[str, float]) -> None:
        """Report an XID error only when its code changes, as the exporter shows the last code forever."""
        code = values.pop("xid_code", None)
        last_code = self._last_xid_by_gpu.setdefault(gpu, code or 0)
        if code is None or code == last_code:
            return
        self._last_xid_by_gpu[gpu] = code
        if code:
            values["xid_code"] = code
            values["xid_errors"] = 1

    def _drop_stuck_profiling_metrics(self, values: dict[str, float]) -> None:
        """Remove the profiling metrics if they are all zero on a busy GPU, which is a known fault of DCGM."""
        names = [name for name in dcgm.PROFILING_METRICS if name in values]
        is_busy = values.get("gpu_busy_time_ratio", 0) >= dcgm.MIN_BUSY_RATIO
        if is_busy and not any(values[name] for name in names):
            for name in names:
                del values[name]
                self.problems[name] = "it is stuck at zero on a busy GPU; restart dcgm-exporter"


def _group_by_gpu(samples: Sequence[ScrapedSample]) -> dict[str, list[ScrapedSample]]:
    samples_by_gpu: dict[str, list[ScrapedSample]] = {}
    for sample in samples:
        if gpu := dcgm.read_gpu_id(sample.labels):
            samples_by_gpu.setdefault(gpu, []).append(sample)
    return samples_by_gpu


def _is_sentinel(value: float) -> bool:
    """Return whether the value is one of DCGM's markers for "no value", or is not finite."""
    return not math.isfinite(value) or any(start <= value < end for start, end in dcgm.SENTINEL_RANGES)


def _read_pod(sample: ScrapedSample) -> str | None:
    """Return the pod that a sample belongs to as "namespace/pod", or just "pod", if it has one."""
    # If the page has passed through Prometheus, `pod` is the exporter's pod and ours is `exported_pod`.
    prefix = "exported_" if "exported_pod" in sample.labels else ""
    pod = sample.labels.get(f"{prefix}pod")
    namespace = sample.labels.get(f"{prefix}namespace")
    return f"{namespace}/{pod}" if pod and namespace else pod


def _build_labels(samples: Sequence[ScrapedSample]) -> dict[str, str]:
    """Build our labels for one GPU from its samples."""
    labels = dcgm.build_gpu_labels(samples[0].labels)
    if pods := {pod for sample in samples if (pod := _read_pod(sample))}:
        labels["pods"] = " ".join(sorted(pods))
    return labels
