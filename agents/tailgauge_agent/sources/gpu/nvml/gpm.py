"""Reads GPM, NVML's GPU performance monitoring: HBM bandwidth, SM activity, and PCIe and NVLink rates.

GPM exists on Hopper (H100) and later GPUs. It works on pairs of opaque samples, from which the driver
computes each metric's mean over the time between them, for a whole GPU or for one MIG instance.
"""

import time
from typing import Any

from tailgauge_agent.sources.gpu.nvml.timing import nvml

_PERCENT = 0.01
_MIB = 2**20
# For each NVML_GPM_METRIC id, our metric and the factor that converts to its unit.
_METRICS_BY_ID = {
    1: ("graphics_active_ratio", _PERCENT),
    2: ("sm_active_ratio", _PERCENT),
    3: ("sm_occupancy_ratio", _PERCENT),
    5: ("tensor_active_ratio", _PERCENT),
    10: ("hbm_bandwidth_ratio", _PERCENT),
    20: ("pcie_tx_bytes_per_second", _MIB),
    21: ("pcie_rx_bytes_per_second", _MIB),
    60: ("nvlink_rx_bytes_per_second", _MIB),
    61: ("nvlink_tx_bytes_per_second", _MIB),
}
_MIN_PAIR_SECONDS = 0.11  # The driver refreshes its counters every 100 ms, so a closer pair is meaningless.
_MAX_PAIR_INTERVALS = 8  # Samples that are more sampling intervals apart than this are not paired.
# Each result's status is set to this before the call, so that one the driver skips cannot look like success.
_STATUS_NOT_FILLED = 999


class GpmReader:
    """Reads the GPM metrics of one GPU, or of its MIG instance `instance_id`.

    The reason for each metric that fails goes in `problems`. There is no check for GPM support other than
    sampling, because the driver's claim of support is wrong in some virtual machines.
    """

    def __init__(
        self, handle: Any, problems: dict[str, str], interval_ms: int, instance_id: int | None = None
    ) -> None:
        self.elapsed_seconds = 0.0  # The time that the latest values cover.
        self.sampled_unix_ms = 0  # When that time ended.
        self.all_metrics_failed = False  # Whether the latest call succeeded and yet gave no metric.
        self._handle = handle
        self._problems = problems
        self._instance_id = instance_id
        self._max_pair_seconds = _MAX_PAIR_INTERVALS * interval_ms / 1000
        self._sample_buffers: list[Any] = []  # The older and the newer one. They swap after each read.
        self._sampled_at: float | None = None
        # The request is a struct of 19 kB, so it is built once and reused.
        self._request = nvml.c_nvmlGpmMetricsGet_t(version=1, numMetrics=len(_METRICS_BY_ID))
        self._slots = []  # Each metric's place in the request, with its name and factor.
        for slot, (metric_id, (name, factor)) in zip(
            self._request.metrics, _METRICS_BY_ID.items(), strict=False
        ):
            slot.metricId = metric_id
            self._slots.append((slot, name, factor))

    def read(self) -> dict[str, float]:
        """Take a sample, and return the means since the previous one, or nothing without a usable pair."""
        while len(self._sample_buffers) < 2:
            self._sample_buffers.append(nvml.nvmlGpmSampleAlloc())
        previous_at = self._sampled_at
        if previous_at is not None and time.monotonic() - previous_at < _MIN_PAIR_SECONDS:
            return {}

        self._sampled_at = None  # If anything below raises, the next call starts a new pair.
        older, newer = self._sample_buffers
        if self._instance_id is None:
            nvml.nvmlGpmSampleGet(self._handle, newer)
        else:
            nvml.nvmlGpmMigSampleGet(self._handle, self._instance_id, newer)
        now = time.monotonic()  # The call may have been slow, and the next pair counts from its end.
        self.sampled_unix_ms = time.time_ns() // 10**6

        values = {}
        if previous_at is not None and now - previous_at <= self._max_pair_seconds:
            values = self._compute_means(older, newer)
            self.elapsed_seconds = now - previous_at
            self.all_metrics_failed = not values
        self._sample_buffers.reverse()
        self._sampled_at = now
        return values

    def close(self) -> None:
        """Free the sample buffers, which are C allocations that Python never frees."""
        while self._sample_buffers:
            nvml.nvmlGpmSampleFree(self._sample_buffers.pop())

    def _compute_means(self, older: Any, newer: Any) -> dict[str, float]:
        self._request.sample1 = older
        self._request.sample2 = newer
        for slot, _, _ in self._slots:
            slot.nvmlReturn = _STATUS_NOT_FILLED
        nvml.nvmlGpmMetricsGet(self._request)
        values = {}
        for slot, name, factor in self._slots:
            status = slot.nvmlReturn
            if status == nvml.NVML_SUCCESS:
                values[name] = slot.value * factor
            elif status == _STATUS_NOT_FILLED:
                self._problems[name] = "the driver left it out"
            else:
                self._problems[name] = str(nvml.NVMLError(status))
        return values
