"""The real pynvml over the stand-in library, in a process of its own: the binding never unloads one."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.nvml import BUSY, GPU_0, GPU_1, StandIn
from tests.support.programs import run

PROBE = """
import json, sys, time
from tailgauge_agent.sources.gpus import Gpus

gpus = Gpus(250, host_pids=sys.argv[1] == "True")
gpus.open()
ticks = []
for pause_seconds in json.loads(sys.argv[2]):
    time.sleep(pause_seconds)
    uses = [vars(use) for gpu in gpus.devices for use in gpu.read_processes()]
    ticks.append([vars(gpu.read()) for gpu in gpus.devices])
problems = [gpu.problems for gpu in gpus.devices]
gpus.close()
print(json.dumps({"ticks": ticks, "uses": uses, "problems": problems, "node_problems": gpus.problems}))
"""


def probe(nvml, host_pids=True, pauses=(0, 0.15), **state):
    nvml.set(**state)
    command = [sys.executable, "-c", PROBE, str(host_pids), json.dumps(pauses)]
    return json.loads(
        subprocess.run(command, env=os.environ | nvml.environment, capture_output=True, check=True).stdout
    )


def test_gpm_metrics_come_in_the_protocols_units(nvml):
    first, second, third = probe(nvml, pauses=(0, 0.15, 0.15), clock_reasons=4, **BUSY)["ticks"]

    assert first[0]["values"] == {"sm_clock_mhz": 1980, "clock_event_reasons": 4}  # GPM needs two samples.
    assert second[0]["id"] == GPU_0
    assert second[0]["labels"] == {"model": "NVIDIA H100 80GB HBM3", "processes_visible": "true"}
    assert (
        second[0]["values"]
        == third[0]["values"]
        == {
            "hbm_bandwidth_ratio": 0.61,
            "sm_active_ratio": 0.835,
            "sm_occupancy_ratio": 0.18,
            "tensor_active_ratio": 0.07,
            "pcie_rx_bytes_per_second": 29 * 2**20,
            "pcie_tx_bytes_per_second": 5 * 2**20,
            "nvlink_rx_bytes_per_second": 300 * 2**20,
            "nvlink_tx_bytes_per_second": 400 * 2**20,
            "sm_clock_mhz": 1980,
            "clock_event_reasons": 4,
        }
    )


def test_samples_under_100_ms_apart_are_never_paired(nvml):
    result = probe(nvml, pauses=(0, 0, 0), **BUSY)

    assert result["problems"] == [{}]  # The stand-in refuses such a pair.


@pytest.mark.parametrize(
    ("dram_percent", "reason"),
    [(-1, "Not Supported"), (-2, "Unknown"), ("nan", "impossible"), (250, "impossible")],
)
def test_a_failed_metric_is_missing_not_zero_and_the_rest_still_come(nvml, dram_percent, reason):
    result = probe(nvml, **BUSY | {"dram_percent": dram_percent})

    values = result["ticks"][-1][0]["values"]
    assert "hbm_bandwidth_ratio" not in values
    assert values["sm_occupancy_ratio"] == 0.18
    assert reason in result["problems"][0]["hbm_bandwidth_ratio"]


def test_an_old_driver_without_gpm_still_gives_clocks(tmp_path):
    result = probe(StandIn(tmp_path, "-DOLD_DRIVER"), clock_reasons=0x20)

    assert result["ticks"][-1][0]["values"] == {"sm_clock_mhz": 1980, "clock_event_reasons": 0x20}
    assert "Function Not Found" in result["problems"][0]["gpm"]


def test_a_lost_gpu_does_not_cost_the_others(nvml):
    result = probe(nvml, gpus=2, gpu0_error=15, **BUSY)

    assert [reading["id"] for reading in result["ticks"][-1]] == [GPU_1]
    assert result["node_problems"] == ["GPU 0 cannot be opened: GPU is lost"]


def test_processes_come_with_their_gpu_memory_and_activity(nvml):
    state = {"gpus": 2, "pid0": 41, "pid0_bytes": 2**36, "pid0_sm_percent": 70, "pid1": 42, "pid1_gpu": 1}
    result = probe(nvml, pid2=43, pid2_sm_percent=4000, **state)

    assert result["uses"] == [
        {"gpu": GPU_0, "pid": 41, "values": {"gpu_memory_bytes": 2**36, "sm_active_ratio": 0.7}},
        {"gpu": GPU_0, "pid": 43, "values": {}},
        {"gpu": GPU_1, "pid": 42, "values": {"sm_active_ratio": 0}},
    ]


@pytest.mark.parametrize(
    ("state", "values"), [({"nobody_ran_code": 0}, {"sm_active_ratio": 0}), ({"activity_error": 3}, {})]
)
def test_idle_is_told_from_unknown(nvml, state, values):
    assert probe(nvml, pid0=41, **state)["uses"][0]["values"] == values


@pytest.mark.parametrize("state", [{"host_pids": False}, {"mig": 1}, {"processes_error": 4}])
def test_hidden_processes_are_declared(nvml, state):
    assert probe(nvml, **state)["ticks"][-1][0]["labels"]["processes_visible"] == "false"


def test_doctor_names_what_is_missing_and_why(nvml):
    nvml.set(gpm_error=3)

    report = json.loads(run("tailgauge-agent", "doctor", "--json", environment=nvml.environment).stdout)

    assert report["gpus"][0]["measured"]["sm_clock_mhz"] == 1980
    assert "GPM needs an H100" in report["gpus"][0]["missing"]["HBM bandwidth, SM and PCIe"]


def test_doctor_without_a_driver_says_so_and_reports_the_host(nvml):
    nvml.set(init_error=9)

    result = run("tailgauge-agent", "doctor", environment=nvml.environment)

    assert result.returncode == 0
    assert "No GPU to read" in result.stdout
    assert "Driver Not Loaded" in result.stdout
    assert "ok       cpu_busy_ratio" in result.stdout
