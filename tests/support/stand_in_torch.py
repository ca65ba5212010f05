"""Enough of PyTorch for `verify`. Each copy takes its time, and tells the NVML stand-in to show its rate."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

uint8 = "uint8"
_SHOWN = float(os.environ["STAND_IN_TORCH_SHOWN"])  # What the counters show of the true rate.
_STATE = Path(os.environ["NVML_STAND_IN_STATE"])
_COPY_SECONDS = 0.05
_busy_until = 0.0


class Tensor:
    def __init__(self, size_bytes, on_gpu):
        self.size_bytes, self.on_gpu = size_bytes, on_gpu

    def copy_(self, source, non_blocking=False):
        global _busy_until
        _busy_until = max(_busy_until, time.monotonic()) + _COPY_SECONDS
        rate = _SHOWN * self.size_bytes / _COPY_SECONDS
        if self.on_gpu and source.on_gpu:
            line = f"dram_percent {100 * 2 * rate / 3352.32e9}"
        else:
            line = f"pcie_{'rx' if self.on_gpu else 'tx'}_mib {rate / 2**20}"
        _STATE.with_suffix(".torch").write_text(line)
        _STATE.with_suffix(".torch").replace(_STATE)


def empty(size_bytes, dtype, device=None, pin_memory=False):
    return Tensor(size_bytes, device is not None)


cuda = SimpleNamespace(
    device_count=lambda: 1,
    get_device_properties=lambda _: SimpleNamespace(uuid="000000a0-0000-0000-0000-000000000000"),
    synchronize=lambda _: time.sleep(max(_busy_until - time.monotonic(), 0)),
)
