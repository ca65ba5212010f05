"""Reads one GPU through the agent's own NVML sampler, and finds out whether anybody is using it."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tailgauge_agent.shared.daemon import run_in_background
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_agent.shared.protocol import Reading
from tailgauge_agent.sources.gpu.nvml_supervisor import NvmlSupervisor

_INTERVAL_MS = 250
_MAX_NVML_WAIT_SECONDS = 35
_MIN_IN_USE_RATIO = 0.05  # A GPU that is at least this busy is serving somebody.
_MIN_IN_USE_BYTES = 256 * 2**20  # An unused GPU holds a few MiB, and one with a model holds far more.
# The second is what a GPU without GPM has instead of the first.
ACTIVITY_METRICS = ("sm_active_ratio", "gpu_busy_time_ratio")


class Observation(NamedTuple):
    """What the agent read from one GPU over some seconds."""

    medians: dict[str, float]  # By metric.
    # The mean activity of each process that NVML listed, or None if it gave none.
    activity_by_pid: dict[int, float | None]
    problems: dict[str, str]  # Why each missing reading is missing.
    hidden_reason: str | None  # Why the agent would not see a neighbor, if it would not.


@contextmanager
def sample_gpus(can_see_host_pids: bool) -> Iterator[tuple[NvmlSupervisor, list[Reading]]]:
    """Sample the node's GPUs during the block, into the list. Raises if none can be read."""
    readings: list[Reading] = []
    supervisor = NvmlSupervisor(_INTERVAL_MS, can_see_host_pids, readings.append)
    with run_in_background("gpus", supervisor.run):
        supervisor.first_report_received.wait(_MAX_NVML_WAIT_SECONDS)
        if not supervisor.devices:
            raise TailgaugeError(f"this needs a GPU: {'; '.join(supervisor.problems)}")
        yield supervisor, readings


class GpuObserver:
    """Follows the GPU or MIG instance that has `cuda_uuid`. CUDA and NVML may number it differently."""

    def __init__(self, supervisor: NvmlSupervisor, readings: list[Reading], cuda_uuid: str) -> None:
        self._supervisor = supervisor
        self._readings = readings
        devices = supervisor.devices
        device = next((device for device in devices if device["id"].endswith(cuda_uuid)), None)
        if device is None:
            seen = "; ".join([", ".join(device["id"] for device in devices), *supervisor.problems])
            raise TailgaugeError(f"NVML does not list CUDA's GPU {cuda_uuid}; it lists {seen}")
        self.uuid: str = device["id"]
        self.labels: dict[str, str] = device["labels"]

    def describe(self) -> str:
        model = self.labels.get("model", "unknown model")
        index = f", number {self.labels['index']} in nvidia-smi" if "index" in self.labels else ""
        return f"{self.uuid} ({model}{index}, driver {self.labels.get('driver', 'unknown')})"

    def require_idle(self) -> None:
        """Raise unless the GPU is seen to be unused.

        An engine does nothing between two requests, so it is enough that a process or memory is on the GPU.
        The MIG instances of a GPU share its PCIe link and its power, so all of them must be unused.
        """
        self._wait_for_report()  # The first report has no rates yet.
        whole_gpu = self.labels.get("mig_parent", self.uuid)
        devices = [
            device
            for device in self._supervisor.devices
            if whole_gpu in (device["id"], device["labels"].get("mig_parent"))
        ]
        uuids = {device["id"] for device in devices}
        samples = [reading.values for reading in self._readings if reading.id in uuids]
        busy_ratio = max((values.get(name, 0) for values in samples for name in ACTIVITY_METRICS), default=0)
        used_bytes = max(
            (values["gpu_memory_bytes"] for values in samples if "gpu_memory_bytes" in values), default=None
        )

        signs = []
        if busy_ratio >= _MIN_IN_USE_RATIO:
            signs.append(f"it is {busy_ratio:.0%} busy")
        if pids := sorted({pid for device in devices for pid, _ in device["uses"]}):
            signs.append(f"pid {', '.join(map(str, pids))} has it open")
        if used_bytes is not None and used_bytes >= _MIN_IN_USE_BYTES:
            signs.append(f"{used_bytes / 2**30:.1f} GiB of its memory are taken")
        advice = "and a load would slow whatever it serves; choose another with --gpu, or add --force"
        if signs:
            raise TailgaugeError(f"{self.uuid} is in use ({'; '.join(signs)}), {advice}")
        if used_bytes is None and any("processes" in device["problems"] for device in devices):
            raise TailgaugeError(
                f"{self.uuid} may be in use (neither its processes nor its memory can be read), {advice}"
            )

    def observe(self, skipped_reports: int, report_count: int) -> Observation:
        """Wait for some of the sampler's reports, which come once a second, and summarize those after."""
        for _ in range(skipped_reports):
            self._wait_for_report()
        first_position = len(self._readings)
        reports = [self._wait_for_report() for _ in range(report_count)]

        values_by_metric: dict[str, list[float]] = {}
        for reading in self._readings[first_position:]:
            if reading.id == self.uuid:
                for metric, value in reading.values.items():
                    values_by_metric.setdefault(metric, []).append(value)
        ratios_by_pid: dict[int, list[float]] = {}
        for pid, values in (use for report in reports for use in report["uses"]):
            ratios = ratios_by_pid.setdefault(pid, [])
            if "sm_active_ratio" in values:
                ratios.append(values["sm_active_ratio"])
        problems = {name: reason for report in reports for name, reason in report["problems"].items()}
        return Observation(
            medians={metric: statistics.median(values) for metric, values in values_by_metric.items()},
            activity_by_pid={
                pid: statistics.fmean(ratios) if ratios else None for pid, ratios in ratios_by_pid.items()
            },
            problems=problems,
            hidden_reason=problems.get("processes", "").removeprefix("not visible: ") or None,
        )

    def _wait_for_report(self) -> dict[str, Any]:
        self._supervisor.wait_for_fresh_report()
        for device in self._supervisor.devices:
            if device["id"] == self.uuid:
                return device
        raise TailgaugeError(f"NVML stopped reporting {self.uuid}: {'; '.join(self._supervisor.problems)}")
