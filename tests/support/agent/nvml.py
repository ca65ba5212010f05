"""Builds and controls nvml_stand_in.c, a stand-in for NVIDIA's library that the real pynvml can load."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.prerequisites import require

GPU_0 = "GPU-000000a0-0000-0000-0000-000000000000"
GPU_1 = "GPU-000000a1-0000-0000-0000-000000000000"
BUSY_GPU_STATE = {
    "kernel_percent": 96,
    "sm_percent": 83.5,
    "occupancy_percent": 18,
    "tensor_percent": 7,
    "dram_percent": 61,
    "pcie_tx_mib": 5,
    "pcie_rx_mib": 29,
    "nvlink_rx_mib": 300,
    "nvlink_tx_mib": 400,
}


class NvmlStandIn:
    """The compiled stand-in. A process that is started with `environment` loads it as NVML."""

    def __init__(self, folder, *defines):
        compiler = require(sys.platform == "linux" and shutil.which("cc"), "Linux and a C compiler")
        header = next(file for file in importlib.metadata.files("nvidia-nvml-dev") if file.name == "nvml.h")
        command = [compiler, "-shared", "-fPIC", "-Wall", "-Werror", "-I", header.locate().parent, *defines]
        source = Path(__file__).with_name("nvml_stand_in.c")
        subprocess.run([*command, source, "-o", folder / "libnvidia-ml.so.1"], check=True)
        self._state = folder / "state"
        self.environment = {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN_STATE": str(self._state)}

    def take_shutdown_note(self):
        """Return and delete what nvmlShutdown wrote about unfreed GPM samples, or None if it did not run."""
        note = self._state.with_suffix(".shutdown")
        text = note.read_text() if note.exists() else None
        note.unlink(missing_ok=True)
        return text

    def set(self, **state):
        """Replace the stand-in's whole state. nvml_stand_in.c says what each name means."""
        self.take_shutdown_note()
        new_state = self._state.with_suffix(".new")
        new_state.write_text("".join(f"{name} {value}\n" for name, value in state.items()))
        new_state.replace(self._state)


# Samples as the child process does, but by a list of steps instead of a schedule, and prints the report.
SAMPLING_SCRIPT = """
import json, os, sys, time
from tailgauge_agent.sources.gpu.nvml.calls import RestartNeededError
from tailgauge_agent.sources.gpu.nvml.node import NodeGpus
from tailgauge_agent.sources.gpu.nvml.selection import GpuSelection
from tailgauge_agent.sources.gpu.nvml.watchdog import DriverWatchdog

host_pids, steps = json.loads(sys.argv[1])
node = NodeGpus(250, host_pids, DriverWatchdog(print))
node.open(GpuSelection())
try:
    for step in steps:
        if isinstance(step, dict):
            with open(os.environ["NVML_STAND_IN_STATE"], "w") as state:
                state.writelines(f"{name} {value}\\n" for name, value in step.items())
            time.sleep(0.02)
        elif step == "report":
            node.build_report()
        else:
            time.sleep(step)
            node.sample()
    print(json.dumps(node.build_report()))
except RestartNeededError as error:
    print(json.dumps({"ended": str(error)}))
node.close()
"""
DEFAULT_STEPS = (0, 0.12, 0.12)  # Three samples, just far enough apart for GPM.


def sample_node(nvml, host_pids=True, steps=DEFAULT_STEPS, **state):
    """Put the stand-in in `state`, sample it, and return the report.

    A step is the seconds to pause before taking a sample, a dict with the stand-in's next state, or "report"
    for an earlier report.
    """
    nvml.set(**state)
    command = [sys.executable, "-c", SAMPLING_SCRIPT, json.dumps([host_pids, steps])]
    return json.loads(subprocess.check_output(command, env=os.environ | nvml.environment))


def sample_gpu(nvml, **options):
    """Return the first device in the report, with the values of each of its samples under "values"."""
    device = sample_node(nvml, **options)["devices"][0]
    return device | {"values": [values for _, _, values in device["rows"]], "uses": dict(device["uses"])}
