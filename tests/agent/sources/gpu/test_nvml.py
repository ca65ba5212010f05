"""The NVML readers, through the real pynvml and the stand-in library.

Each case runs in a new process, because pynvml never unloads a library.
"""

import gzip
import json
import subprocess
import sys

import pytest

from tailgauge_agent.sources.gpu.nvml.processes import limit_activity
from tests.support.agent.nvml import BUSY_GPU_STATE, GPU_0, GPU_1, NvmlStandIn, sample_gpu, sample_node
from tests.support.prerequisites import ROOT

GPM_READING = "HBM bandwidth, SM occupancy and PCIe rates (GPM)"


def test_readings_come_in_the_protocols_units(nvml):
    device = sample_gpu(nvml, clock_reasons=4, **BUSY_GPU_STATE)

    assert (device["id"], device["problems"]) == (GPU_0, {})
    assert "hbm_bandwidth_ratio" not in device["values"][0]  # GPM needs two samples.
    assert device["values"][1] == {
        "hbm_bandwidth_ratio": 0.61,
        "hbm_bytes_per_second": pytest.approx(0.61 * 3352.32e9),
        "graphics_active_ratio": 0.96,
        "sm_active_ratio": 0.835,
        "sm_occupancy_ratio": 0.18,
        "tensor_active_ratio": 0.07,
        "pcie_rx_bytes_per_second": 29 * 2**20,
        "pcie_tx_bytes_per_second": 5 * 2**20,
        "nvlink_rx_bytes_per_second": 300 * 2**20,
        "nvlink_tx_bytes_per_second": 400 * 2**20,
        "sm_clock_mhz": 1980,
        "clock_event_reasons": 4,
        "power_watts": 315.5,
        "temperature_celsius": 55,
    }
    assert device["labels"] == {
        "model": "NVIDIA H100 80GB HBM3",
        "index": "0",
        "driver": "590.48.01",
        "pcie_switch": "0",
        "pcie_max_link": "gen5 x16",
        "hbm_peak_bytes_per_second": "3352320000000",
        "processes_visible": "true",
    }


def test_the_hbm_peak_is_computed_and_not_taken_from_the_name(nvml):
    labels = sample_gpu(nvml, bus_bits=6016, memory_clock_mhz=3201)["labels"]

    assert int(labels["hbm_peak_bytes_per_second"]) == pytest.approx(4814e9, rel=1e-3)


def test_samples_under_100_ms_apart_are_never_paired(nvml):
    device = sample_gpu(nvml, steps=(0, 0, 0), **BUSY_GPU_STATE)

    assert device["problems"] == {}  # The stand-in would reject such a pair.


def test_a_late_sample_says_what_it_covers_and_a_very_late_one_starts_a_new_pair(nvml):
    _, late, very_late, after = sample_gpu(nvml, steps=(0, 0.6, 2.1, 0.12), **BUSY_GPU_STATE)["rows"]

    assert late[1] >= 600
    assert ["sm_active_ratio" in row[2] for row in (very_late, after)] == [False, True]


def test_gpm_starts_a_new_pair_after_an_error(nvml):
    values = sample_gpu(
        nvml,
        steps=(0, BUSY_GPU_STATE | {"gpm_error": 999}, 0.12, BUSY_GPU_STATE, 0.12, 0.12),
        **BUSY_GPU_STATE,
    )["values"]

    assert ["sm_active_ratio" in sample for sample in values] == [False, False, False, True]


def test_every_gpm_sample_is_freed_before_shutdown(nvml):
    sample_node(nvml, gpus=2, mig=1, slot0_instance=1, **BUSY_GPU_STATE)

    assert nvml.take_shutdown_note() == "0 samples left"


@pytest.mark.parametrize(
    ("state", "metric", "reason"),
    [
        ({"dram_percent": -1}, "hbm_bandwidth_ratio", "Not Supported"),
        ({"dram_percent": -2}, "hbm_bandwidth_ratio", "left it out"),
        ({"dram_percent": "nan"}, "hbm_bandwidth_ratio", "impossible"),
        ({"dram_percent": 250}, "hbm_bandwidth_ratio", "impossible"),
        ({"milliwatts": 4e9}, "power_watts", "impossible"),
        ({"celsius": 511}, "temperature_celsius", "impossible"),
        ({"power_error": 4}, "power_watts", "Insufficient Permissions"),
        ({"clock_error": 999}, "sm_clock_mhz", "lost its devices"),
        ({"bus_error": 3}, "hbm_bytes_per_second", "Not Supported"),
        ({"field74_error": 3}, "power_capped_ratio", "Not Supported"),
        ({"events_error": 3}, "xid_errors", "Not Supported"),
        ({"wait_error": 999}, "xid_errors", "Unknown Error"),
    ],
)
def test_a_failed_or_absurd_reading_is_missing_with_a_reason(nvml, state, metric, reason):
    device = sample_gpu(nvml, **BUSY_GPU_STATE | state)

    assert not any(metric in values for values in device["values"])
    assert device["values"][-1]["sm_occupancy_ratio"] == 0.18
    assert reason in device["problems"][metric]


@pytest.mark.parametrize(("code", "is_retried"), [(3, False), (4, False), (25, False), (999, True)])
def test_only_a_temporary_error_is_tried_again(nvml, code, is_retried):
    assert ("power_watts" in sample_gpu(nvml, steps=(0, {}, 0), power_error=code)["values"][-1]) is is_retried


def test_totals_are_sent_as_increases(nvml):
    device = sample_gpu(nvml, millijoules_per_second=300_000, corrected_per_second=100, link_width=8)
    first, _, later = device["values"]

    assert "pcie_replays" not in first
    assert (later["pcie_replays"], later["ecc_uncorrected_errors"]) == (0, 0)  # Both totals stand at 9.
    assert later["energy_joules"] / later["ecc_corrected_errors"] == pytest.approx(3, rel=0.1)
    assert (later["pcie_link_generation"], later["pcie_link_width"]) == (5, 8)
    assert later["gpu_memory_bytes"] == 2**36


def test_a_total_that_was_reset_gives_no_increase(nvml):
    device = sample_gpu(nvml, steps=(0, 0, {"totals_start": 0}, 0), totals_start=1e6)

    assert "energy_joules" not in device["values"][-1]


@pytest.mark.parametrize(("driver", "ratio"), [(570.10, None), (575.51, 0.2), (580.65, 0.6)])
def test_thermal_counters_are_read_under_each_drivers_field_ids(nvml, driver, ratio):
    state = {"field74_per_second": 5e8, "field251_per_second": 2e8, "field270_per_second": 6e8}

    values = sample_gpu(nvml, driver=driver, **state)["values"][-1]

    assert values.get("thermal_slowdown_ratio") == (ratio and pytest.approx(ratio, rel=0.3))
    assert values["power_capped_ratio"] == pytest.approx(0.5, rel=0.3)


def test_without_gpm_the_coarser_readings_come_under_different_names(nvml):
    device = sample_gpu(nvml, steps=(0, *[0.05] * 20), gpm_error=3, field138_per_second=1e6)

    latest_values = {name: value for values in device["values"] for name, value in values.items()}
    assert (latest_values["gpu_busy_time_ratio"], latest_values["memory_busy_time_ratio"]) == (0.7, 0.19)
    assert latest_values["pcie_rx_spot_bytes_per_second"] == 29e6
    assert latest_values["pcie_tx_spot_bytes_per_second"] == 12e6
    # This is the total of all links, not just the first.
    assert latest_values["nvlink_tx_bytes_per_second"] == pytest.approx(1024e6, rel=0.2)
    assert not latest_values.keys() & {"hbm_bandwidth_ratio", "sm_active_ratio", "pcie_rx_bytes_per_second"}
    assert "Not Supported" in device["problems"][GPM_READING]


def test_the_blocking_pcie_call_is_made_for_one_gpu_a_tick(nvml):
    devices = sample_node(nvml, steps=(0,) * 9, gpus=8, gpm_error=3)["devices"]

    was_called = [
        ["pcie_rx_spot_bytes_per_second" in row[2] for row in device["rows"][1:]] for device in devices
    ]
    calls_per_tick = [sum(tick) for tick in zip(*was_called, strict=True)]
    calls_per_gpu = [sum(ticks) for ticks in was_called]
    assert calls_per_tick == calls_per_gpu == [1] * 8


def test_pcie_throughput_of_the_driver_that_rescaled_it_is_not_trusted(nvml):
    device = sample_gpu(nvml, steps=(0,) * 5, gpm_error=3, driver=565.57)

    assert not any("pcie_rx_spot_bytes_per_second" in values for values in device["values"])
    assert "565" in device["problems"]["pcie_rx_spot_bytes_per_second"]


def test_an_old_driver_is_read_through_its_old_functions(tmp_path):
    device = sample_gpu(NvmlStandIn(tmp_path, "-DOLD_DRIVER"), clock_reasons=0x20)

    latest = device["values"][-1]
    assert (latest["clock_event_reasons"], latest["temperature_celsius"]) == (0x20, 55)
    assert "Function Not Found" in device["problems"][GPM_READING]


def test_gpus_behind_one_switch_share_a_label(nvml):
    devices = sample_node(nvml, gpus=4)["devices"]

    assert [device["labels"]["pcie_switch"] for device in devices] == ["0", "0", "2", "2"]
    assert "pcie_switch" not in sample_gpu(nvml, gpus=2, topology_error=3)["labels"]


def test_a_gpu_that_cannot_be_opened_does_not_cost_the_others(nvml):
    report = sample_node(nvml, gpus=2, lost_gpu=0)

    assert [device["id"] for device in report["devices"]] == [GPU_1]
    assert report["problems"] == ["GPU 0 cannot be opened: GPU is lost"]


def test_a_gpu_that_falls_off_the_bus_is_reported_with_its_xid(nvml):
    fallen_state = {"gpus": 2, "lost_gpu": 1, "xid_gpu": 1, "xid0": 79, "xid1": 154}

    report = sample_node(nvml, steps=(0, fallen_state, 0.12), gpus=2)

    good, lost = (device["rows"][-1][2] for device in report["devices"])
    assert lost == {"gpu_available": 0, "xid_errors": 2, "xid_code": 79}
    assert good["sm_clock_mhz"] == 1980
    assert "xid_code" not in good
    assert report["problems"] == ["GPU 1 is down: GPU is lost"]


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"every_error": 18}, "version mismatch"),
        ({"every_error": 1}, "Uninitialized"),
        ({"mig": 1}, "MIG"),
        ({"gpus": 2}, "number"),
    ],
)
def test_a_new_driver_or_layout_ends_the_process(nvml, change, expected_text):
    assert expected_text in sample_node(nvml, steps=(0, change, *[0] * 20))["ended"]


def test_mig_instances_have_separate_series_and_processes(nvml):
    state = {
        "mig": 1,
        "slot0_instance": 1,
        "slot3_instance": 5,
        "instance5_scale": 0.5,
        "pid0": 41,
        "pid0_gpu": 103,
    }

    parent, first, second = sample_node(nvml, pid0_sm_percent=50, **state, **BUSY_GPU_STATE)["devices"]

    assert [(instance["id"], instance["labels"]["mig_parent"]) for instance in (first, second)] == [
        ("MIG-0-0", GPU_0),
        ("MIG-3-0", GPU_0),
    ]
    assert [instance["rows"][-1][2]["hbm_bandwidth_ratio"] for instance in (first, second)] == [0.61, 0.305]
    assert (first["uses"], second["uses"]) == ([], [[41, {}]])  # Its activity is unknown, not zero.
    assert "not visible" in parent["problems"]["processes"]


def test_processes_come_with_their_memory_and_activity(nvml):
    state = {
        "pid0": 41,
        "pid0_bytes": 2**36,
        "pid0_sm_percent": 70,
        "pid1": 42,
        "pid2": 43,
        "pid2_sm_percent": 4000,
    }
    state |= {"pid3": 0, "pid3_sm_percent": 9, "pid4": 44, "pid4_listed": 0, "pid4_sm_percent": 30}

    assert sample_gpu(nvml, list_grows=1, **state)["uses"] == {
        41: {"gpu_memory_bytes": 2**36, "sm_active_ratio": 0.7},
        42: {"sm_active_ratio": 0},
        43: {},
        44: {"sm_active_ratio": 0.3},
    }


@pytest.mark.parametrize(
    ("state", "values"),
    [
        ({"nobody_ran_code": 0}, {"sm_active_ratio": 0}),
        ({"activity_error": 3, "newer_activity_error": 3}, {}),
        ({"activity_error": 3, "pid0_sm_percent": 20}, {"sm_active_ratio": 0.2}),
    ],
)
def test_an_idle_process_is_distinguished_from_one_of_unknown_activity(nvml, state, values):
    assert sample_gpu(nvml, pid0=41, busy_percent=0, **state)["uses"] == {41: values}


ALL_IDLE = {"pid0": 41, "pid1": 42}
TWO_REPORTS = (0, 0.12, "report", 0.12)


@pytest.mark.parametrize(
    "state",
    [
        BUSY_GPU_STATE | ALL_IDLE,
        BUSY_GPU_STATE | ALL_IDLE | {"pid0_sm_percent": 0.1},  # The driver lists a sample, of 0%.
        ALL_IDLE | {"gpm_error": 3},
        BUSY_GPU_STATE,
    ],
    ids=["no samples", "samples of zero", "without GPM", "no process at all"],
)
def test_on_a_busy_gpu_whose_processes_all_read_zero_they_are_not_visible(nvml, state):
    device = sample_gpu(nvml, steps=TWO_REPORTS, **state)

    assert not any(device["uses"].values())
    assert device["labels"]["processes_visible"] == "false"
    assert device["problems"]["processes"].startswith("not visible: the GPU was busy")


@pytest.mark.parametrize(
    ("steps", "is_visible", "values"),
    [
        ((0, 0.12), "true", {}),
        ((*TWO_REPORTS, "report", ALL_IDLE | {"sm_percent": 0}, 0.12), "false", {}),
        ((*TWO_REPORTS, "report", ALL_IDLE | {"pid1_sm_percent": 80}, 0.12), "true", {"sm_active_ratio": 0}),
    ],
    ids=["one such second", "the GPU then rests", "a process then shows activity"],
)
def test_zeros_are_distrusted_from_the_second_time_until_there_is_activity(nvml, steps, is_visible, values):
    device = sample_gpu(nvml, steps=steps, **BUSY_GPU_STATE, **ALL_IDLE)

    assert (device["labels"]["processes_visible"], device["uses"][41]) == (is_visible, values)


@pytest.mark.parametrize(
    ("gpu_state", "activity_ratio"),
    [
        ({"kernel_percent": 0.01, "sm_percent": 0}, 0),  # As read on an H100 while pid 42 only copied.
        ({"kernel_percent": 30, "sm_percent": 30}, 0.3),
        ({"kernel_percent": 80, "sm_percent": 80}, 0.99),  # GPM and the processes cover slightly other times.
        ({"kernel_percent": 100, "sm_percent": 1}, 0.99),  # A kernel on one SM still has the GPU to itself.
        ({"gpm_error": 3}, 0.99),
    ],
)
def test_a_process_is_not_credited_with_time_in_which_no_kernel_ran(nvml, gpu_state, activity_ratio):
    state = BUSY_GPU_STATE | ALL_IDLE | {"pid0_sm_percent": 99} | gpu_state

    uses = sample_gpu(nvml, steps=TWO_REPORTS, **state)["uses"]

    assert uses == {
        41: {"sm_active_ratio": pytest.approx(activity_ratio, abs=1e-3)},
        42: {"sm_active_ratio": 0},
    }


def test_on_a_real_h100_only_the_copies_are_taken_from_the_processes():
    with gzip.open(ROOT / "tests/data/h100/nvml.jsonl.gz", "rt") as lines:
        rows = list(map(json.loads, lines))
    copies_alone_from = [row["t"] for row in rows if row.get("load") == "host to GPU"][-1]
    samples = [row for row in rows if "gpm" in row]
    during_copies = []

    for position, sample in enumerate(samples):
        if isinstance(sample.get("p1000"), list):
            read = [{"sm_active_ratio": percent / 100} for _, _, percent, _ in sample["p1000"]]
            limited = [dict(values) for values in read]
            limit_activity(
                limited, sum(row["gpm"]["1"] for row in samples[position - 3 : position + 1]) / 400
            )
            if sample["t"] < copies_alone_from:
                assert limited == read
            elif read[0]["sm_active_ratio"] > 0.5:
                during_copies.append(limited[0]["sm_active_ratio"])

    assert during_copies == pytest.approx([0, 0, 0], abs=1e-3)


def test_a_burst_in_one_of_several_samples_is_averaged_over_all_of_them(nvml):
    state = {f"pid{number}": 41 for number in range(4)} | {
        f"pid{number}_sm_percent": 70 for number in range(4)
    }

    uses = sample_gpu(nvml, pid4=42, pid4_sm_percent=20, **state)["uses"]

    assert uses == {41: {"sm_active_ratio": 0.7}, 42: {"sm_active_ratio": 0.05}}


def test_in_a_namespace_a_listed_process_is_not_idle_while_unknown_pids_are_active(nvml):
    assert sample_gpu(nvml, host_pids=False, pid0=57, pid1=91234, pid1_listed=0, pid1_sm_percent=90)[
        "uses"
    ] == {57: {}}


def test_gpm_that_responds_with_no_metric_falls_back_too(nvml):
    assert sample_gpu(nvml)["values"][-1]["gpu_busy_time_ratio"] == 0.7


def test_mps_clients_are_listed_and_not_called_idle(nvml):
    device = sample_gpu(nvml, pid0=40, pid0_sm_percent=90, pid1=41, pid1_mps=1, pid1_listed=0)

    assert device["uses"] == {40: {"sm_active_ratio": 0.9}, 41: {}}
    assert "MPS" in device["problems"]["processes"]


def test_a_driver_that_garbles_its_list_is_believed_for_one_entry(nvml):
    assert list(sample_gpu(nvml, driver=535.54, pid0=41, pid1=42)["uses"]) == [41]


@pytest.mark.parametrize(
    "state",
    [
        {"host_pids": False},
        {"mig": 1},
        {"processes_error": 4},
        {"activity_error": 3, "newer_activity_error": 3},
        {"driver": 535.86},
        {"pid0": 9, "pid0_mps": 1},
    ],
)
def test_hidden_processes_are_not_visible_rather_than_none(nvml, state):
    device = sample_gpu(nvml, **state)

    assert device["labels"]["processes_visible"] == "false"
    assert device["problems"]["processes"].startswith("not visible")


def test_the_child_imports_only_pynvml_and_the_standard_library():
    script = "import sys; before = set(sys.modules); import tailgauge_agent.sources.gpu.nvml.__main__"
    script += "; print(*set(sys.modules) - before)"

    loaded_packages = {
        name.partition(".")[0]
        for name in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    }

    assert loaded_packages - sys.stdlib_module_names == {"pynvml", "tailgauge_agent"}
