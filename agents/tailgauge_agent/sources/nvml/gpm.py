"""GPM, on Hopper and later: means between two samples of a whole GPU or of one MIG instance."""

import time
from typing import Any

import pynvml as nvml

_PERCENT = 0.01
_MIB = 2**20
_METRICS = {
    2: ("sm_active_ratio", _PERCENT),
    3: ("sm_occupancy_ratio", _PERCENT),
    5: ("tensor_active_ratio", _PERCENT),
    10: ("hbm_bandwidth_ratio", _PERCENT),
    20: ("pcie_tx_bytes_per_second", _MIB),
    21: ("pcie_rx_bytes_per_second", _MIB),
    60: ("nvlink_rx_bytes_per_second", _MIB),
    61: ("nvlink_tx_bytes_per_second", _MIB),
}
_SHORTEST_SECONDS = 0.11  # The driver refreshes every 100 ms; a shorter pair of samples means nothing.
_LONGEST_INTERVALS = 8
_UNTOUCHED = 999  # So that a slot the driver did not fill cannot read as success.


class Gpm:
    """Support is found by sampling: the driver's own claim is wrong in some virtual machines."""

    def __init__(
        self, handle: Any, problems: dict[str, str], interval_ms: int, instance_id: int | None = None
    ) -> None:
        self.elapsed_seconds = 0.0  # What the last values cover.
        self.gave_nothing = False  # The call worked, and every metric failed.
        self._handle, self._problems, self._instance_id = handle, problems, instance_id
        self._longest_seconds = _LONGEST_INTERVALS * interval_ms / 1000
        self._samples: list[Any] = []
        self._sampled_at: float | None = None
        # The request is 19 kB, so it is made once.
        self._request = nvml.c_nvmlGpmMetricsGet_t(version=1, numMetrics=len(_METRICS))
        self._slots = list(zip(self._request.metrics[: len(_METRICS)], _METRICS.values(), strict=True))
        for (slot, _), metric_id in zip(self._slots, _METRICS, strict=True):
            slot.metricId = metric_id

    def read(self) -> dict[str, float]:
        while len(self._samples) < 2:
            self._samples.append(nvml.nvmlGpmSampleAlloc())
        now, before = time.monotonic(), self._sampled_at
        if before is not None and now - before < _SHORTEST_SECONDS:
            return {}
        self._sampled_at = None  # After an error, start again from a fresh pair.
        older, newer = self._samples
        if self._instance_id is None:
            nvml.nvmlGpmSampleGet(self._handle, newer)
        else:
            nvml.nvmlGpmMigSampleGet(self._handle, self._instance_id, newer)
        now = time.monotonic()  # The call may have been slow, and the next pair counts from its end.
        values = {}
        if before is not None and now - before <= self._longest_seconds:
            self.elapsed_seconds, values = now - before, self._between(older, newer)
            self.gave_nothing = not values
        self._samples.reverse()
        self._sampled_at = now
        return values

    def close(self) -> None:
        while self._samples:
            nvml.nvmlGpmSampleFree(self._samples.pop())

    def _between(self, older: Any, newer: Any) -> dict[str, float]:
        self._request.sample1, self._request.sample2 = older, newer
        for slot, _ in self._slots:
            slot.nvmlReturn = _UNTOUCHED
        nvml.nvmlGpmMetricsGet(self._request)
        values = {}
        for slot, (name, scale) in self._slots:
            if status := slot.nvmlReturn:
                self._problems[name] = (
                    "the driver left it out" if status == _UNTOUCHED else str(nvml.NVMLError(status))
                )
            else:
                values[name] = slot.value * scale
        return values
