"""`tailgauge-agent verify`: moves known amounts of data on a GPU, and compares what the agent reads."""

import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.protocol import Reading
from tailgauge_agent.serving import background
from tailgauge_agent.sources.gpus import Gpus

_INTERVAL_MS = 250
_BUFFER_BYTES = 512 * 2**20  # Ten times an H100's L2 cache, so that a copy has to go through HBM.
_TOLERANCE = 0.25  # PCIe's counters include its packets' headers.
_IN_USE_RATIO = 0.05
_START_SECONDS = 35


class Check(NamedTuple):
    what: str
    metric: str
    expected: float
    read: float | None

    @property
    def passed(self) -> bool:
        return self.read is not None and abs(self.read / self.expected - 1) <= _TOLERANCE

    def __str__(self) -> str:
        read = "nothing" if self.read is None else f"{self.read / 1e9:,.1f} GB/s"
        verdict = "ok" if self.passed else "missing" if self.read is None else "WRONG"
        return (
            f"{verdict:<8} {self.what}: moved {self.expected / 1e9:,.1f} GB/s, and {self.metric} read {read}"
        )


def verify(device_number: int, seconds: float, force: bool) -> list[Check]:
    readings: list[Reading] = []
    gpus = Gpus(_INTERVAL_MS, host_pids=True, emit=readings.append)
    with background("gpus", gpus.run):
        gpus.answered.wait(_START_SECONDS)
        if not gpus.devices:
            raise TailgaugeError(f"verify needs a GPU: {'; '.join(gpus.problems)}")
        torch = _torch(device_number)
        # CUDA and NVML number GPUs differently.
        uuid = str(torch.cuda.get_device_properties(device_number).uuid).removeprefix("GPU-")

        def values(metric: str, start_ms: float, end_ms: float) -> list[float]:
            own = (
                reading
                for reading in list(readings)
                if reading.id.endswith(uuid) and metric in reading.values
            )
            return [
                r.values[metric]
                for r in own
                if start_ms <= r.time_unix_ms - r.interval_ms and r.time_unix_ms <= end_ms
            ]

        time.sleep(1.3)  # For the child's next report.
        now_ms = time.time() * 1000
        busy = max(
            (
                value
                for name in ("sm_active_ratio", "gpu_busy_time_ratio")
                for value in values(name, 0, now_ms)
            ),
            default=0,
        )
        if busy >= _IN_USE_RATIO and not force:
            raise TailgaugeError(
                f"GPU {device_number} is in use ({busy:.0%} busy), and this would slow it;"
                " choose another or add --force"
            )
        try:
            first, second = (
                torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=f"cuda:{device_number}")
                for _ in range(2)
            )
            on_host = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=True)
            loads = [
                # A copy within HBM reads each byte and writes it.
                ("memory copy", "hbm_bytes_per_second", 2, lambda: second.copy_(first)),
                (
                    "host to GPU",
                    "pcie_rx_bytes_per_second",
                    1,
                    lambda: first.copy_(on_host, non_blocking=True),
                ),
                (
                    "GPU to host",
                    "pcie_tx_bytes_per_second",
                    1,
                    lambda: on_host.copy_(first, non_blocking=True),
                ),
            ]
            runs = [
                _repeat(copy, lambda: torch.cuda.synchronize(device_number), seconds) for *_, copy in loads
            ]
        except RuntimeError as error:
            raise TailgaugeError(f"PyTorch could not run the copies: {str(error).splitlines()[0]}") from None
        time.sleep(1.3)
    return [
        Check(
            what,
            metric,
            passes * _BUFFER_BYTES * per_second,
            statistics.median(read) if (read := values(metric, start_ms, end_ms)) else None,
        )
        for (what, metric, passes, _), (start_ms, end_ms, per_second) in zip(loads, runs, strict=True)
    ]


def _torch(device_number: int) -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise TailgaugeError(
            "verify needs PyTorch; install the agent in an environment that has it"
        ) from None
    if not 0 <= device_number < (count := torch.cuda.device_count()):
        raise TailgaugeError(
            f"PyTorch sees {count} GPUs, so it has no GPU {device_number}; is it a CUDA build?"
        )
    return torch


def _repeat(
    copy: Callable[[], object], wait: Callable[[], object], seconds: float
) -> tuple[float, float, float]:
    """When the copies began and ended, in Unix milliseconds, and how many were made a second."""
    copy()
    wait()
    began, copies = time.time(), 0
    while time.time() - began < seconds:
        for _ in range(4):
            copy()
        wait()
        copies += 4
    ended = time.time()
    return began * 1000, ended * 1000, copies / (ended - began)
