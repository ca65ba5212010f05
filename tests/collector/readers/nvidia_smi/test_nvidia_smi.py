"""Tests the reader of nvidia-smi logs: their layouts, columns and times, and real logs."""

import csv
import os
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from tailgauge.model.telemetry.skips import Skip
from tailgauge.readers.files import read_file
from tailgauge.readers.input_file import FileOptions
from tailgauge.readers.payloads import ReaderWarning, SampleBatchPayload
from tailgauge_agent.shared.errors import TailgaugeError
from tests.support.payloads import T0, read_batches
from tests.support.prerequisites import ROOT, find_outside_data

QUERY_LOG = """\
timestamp, name, uuid, utilization.gpu [%], power.draw [W], clocks.current.sm [MHz], \
clocks_throttle_reasons.active
2026/09/21 14:20:00.250, NVIDIA H100, GPU-a, 100 %, 631.95 W, 1980 MHz, 0x0000000000000004
2026/09/21 14:20:00.251, NVIDIA H100, GPU-b, [N/A], 70.10 W, 345 MHz, 0x0000000000000001
2026/09/21 14:20:02.250, NVIDIA H100, GPU-a, 40 %, N/A, [Requested functionality has been deprecated], 0x0
"""
DMON_HEADER = """\
#Date       Time         gpu    pwr     sm    mem  rxpci   dram  smocc      pcirx
#YYYYMMDD   HH:MM:SS     Idx      W      %      %   MB/s  GPM:%  GPM:%  GPM:MiB/s
"""
DMON_LOG = f"""{DMON_HEADER}\
 20260921   14:20:00       0    315     95     93     29      -      -          -
{DMON_HEADER}\
 20260921   14:20:01       0    320     96     92     30     61     18         28
"""
UTC_OPTIONS = FileOptions(node="gpu-07", zone=UTC)


def read_log_file(path, options=UTC_OPTIONS):
    """Returns a log's series by GPU id, and a list of its warnings, skipped lines and impossible metrics."""
    batches = []
    problems = []
    for payload in read_file(path, options):
        if isinstance(payload, SampleBatchPayload):
            batches.append(payload.document)
        elif isinstance(payload, ReaderWarning):
            problems.append(payload.text)
        elif isinstance(payload, Skip):
            problems.append(payload.subject)
    reader = read_batches(*batches)
    return {series.key.id: series for series in reader.build_series()}, problems + list(
        reader.impossible_fields
    )


@pytest.fixture
def read_log(tmp_path):
    """Gives a function that reads a text as a log file whose modification time is T0."""

    def save_and_read(text, options=UTC_OPTIONS):
        path = tmp_path / "log"
        path.write_text(text)
        os.utime(path, (T0, T0))
        return read_log_file(path, options)

    return save_and_read


def get_values(series):
    """Returns each metric's values, rounded, with None for unknown ones."""
    return {
        metric: [None if np.isnan(value) else round(float(value), 2) for value in values]
        for metric, values in series.samples.values.items()
    }


def get_seconds_after_t0(series):
    return (series.samples.time_unix_ms / 1000 - T0).tolist()


@pytest.mark.parametrize(
    "text",
    [
        QUERY_LOG,
        QUERY_LOG.replace(" %,", ",").replace(" W,", ",").replace(" MHz,", ","),
        "GPU log, rack 4\n\n" + QUERY_LOG.replace(", ", "\t"),
        QUERY_LOG.replace(", ", ";").replace("631.95", "631,95") + ";;;;;;\n",
        "me@gpu-07:~$ nvidia-smi -L\nGPU 0: NVIDIA H100\nme@gpu-07:~$ nvidia-smi --query-gpu=...\n"
        + QUERY_LOG,
    ],
    ids=["plain", "nounits", "title and tabs", "spreadsheet", "transcript"],
)
def test_each_layout_of_a_query_log_gives_the_same_samples(read_log, text):
    gpus, problems = read_log(text)

    assert get_values(gpus["GPU-a"]) == {
        "gpu_busy_time_ratio": [1, 0.4],
        "power_watts": [631.95, None],
        "sm_clock_mhz": [1980, None],
        "clock_event_reasons": [4, 0],
    }
    assert (get_seconds_after_t0(gpus["GPU-a"]), gpus["GPU-a"].samples.interval_ms[0]) == ([0.25, 2.25], 2000)
    assert "gpu_busy_time_ratio" not in get_values(gpus["GPU-b"])
    assert gpus["GPU-a"].key.node == "gpu-07"
    assert gpus["GPU-a"].labels["processes_visible"] == "false"
    assert problems == []


def test_dmons_busy_time_and_spot_columns_stay_apart_from_its_gpm_metrics(read_log):
    gpus, problems = read_log(DMON_LOG)

    assert (get_seconds_after_t0(gpus["index-0"]), problems) == ([0, 1], [])
    assert get_values(gpus["index-0"]) == {
        "power_watts": [315, 320],
        "gpu_busy_time_ratio": [0.95, 0.96],
        "memory_busy_time_ratio": [0.93, 0.92],
        "pcie_rx_spot_bytes_per_second": [29e6, 30e6],
        "hbm_bandwidth_ratio": [None, 0.61],
        "sm_occupancy_ratio": [None, 0.18],
        "pcie_rx_bytes_per_second": [None, 28 * 2**20],
    }


def test_the_zone_comes_from_the_flag_or_is_assumed_with_a_warning(read_log):
    gpus, _ = read_log(DMON_LOG, FileOptions(zone=ZoneInfo("Europe/Berlin")))
    _, problems = read_log(DMON_LOG, FileOptions())

    assert get_seconds_after_t0(gpus["index-0"]) == [-7200, -7199]
    assert "--zone" in problems[0]


@pytest.mark.parametrize(
    "text",
    [
        "# gpu pwr\n0 1\n1 1\n0 2\n1 2\n",
        "#Time gpu pwr\n23:59:59 0 1\n00:00:00 0 2\n",
        "time,gpu,pwr\ns,Idx,W\n7.5,0,1\n8.5,0,2\n",
    ],
)
def test_a_log_without_dates_is_placed_by_start_or_with_a_warning_by_its_modification_time(read_log, text):
    placed, _ = read_log(text, FileOptions(start=datetime.fromtimestamp(T0 + 60, UTC)))
    guessed, [warning] = read_log(text)

    assert (get_seconds_after_t0(placed["index-0"]), get_seconds_after_t0(guessed["index-0"])) == (
        [60, 61],
        [-1, 0],
    )
    assert "--start" in warning


def test_active_reasons_become_a_mask_and_throttle_counters_become_ratios(read_log):
    text = "timestamp, index, clocks_event_reasons.hw_slowdown, "
    text += "clocks_event_reasons_counters.sw_power_cap [us]\n"
    text += "2026/09/21 14:20:00, 0, Not Active, 100 us\n2026/09/21 14:20:02, 0, Active, 500100 us\n"

    assert get_values(read_log(text)[0]["index-0"]) == {
        "clock_event_reasons": [None, 8],
        "power_capped_ratio": [None, 0.25],
    }


def test_hardware_thermal_slowdown_counts_although_software_slowdown_shares_its_metric(read_log):
    header = (
        "time, index, power.draw, clocks_event_reasons_counters.sw_thermal_slowdown,"
        " clocks_event_reasons_counters.hw_thermal_slowdown"
    )

    gpus, _ = read_log(f"{header}\n1, 0, 1, 0, 0\n2, 0, 1, 0, 900000\n")

    assert get_values(gpus["index-0"])["thermal_slowdown_ratio"] == [None, 0.9]


def test_a_cut_off_row_and_a_cell_that_is_not_a_number_are_reported(read_log):
    gpus, problems = read_log(QUERY_LOG.replace("631.95 W", "lots") + "2026/09/21 14:20:03.250, NVIDIA H1")

    assert get_values(gpus["GPU-a"])["power_watts"] == [None, None]
    assert "line 5: it has 2 cells for 7 columns" in problems[0]
    assert problems[1] == "power_watts"


def test_an_ambiguous_date_is_rejected_with_its_line(read_log):
    with pytest.raises(TailgaugeError, match=r"line 2: '07/08/2026 14:20:00.250' is not a time such as"):
        read_log(QUERY_LOG.replace("2026/09/21", "07/08/2026"))


@pytest.mark.parametrize("name", ["smi_0", "smi_dom_0"])
def test_real_logs_give_memory_busy_time_and_no_bandwidth(name):
    path = find_outside_data(
        f"gpu/h100-vllm/llama-2-7b_batch32/metrics_gpu_device_nvidia_{name}_server_0.csv"
    )
    cells = [
        row.get("mem") or row["utilization.memory [%]"]
        for row in csv.DictReader(path.read_text().splitlines(), skipinitialspace=True)
    ]

    [series] = read_log_file(path)[0].values()

    assert get_values(series)["memory_busy_time_ratio"] == [
        int(cell.split()[0]) / 100 for cell in cells if cell != "%"
    ]
    assert "hbm_bandwidth_ratio" not in get_values(series)


def test_a_real_capture_under_mig_has_no_utilization():
    [series] = read_log_file(find_outside_data("gpu/nvidia-smi/h100-mig_590.48.01.txt"))[0].values()

    assert get_values(series)["sm_clock_mhz"] == [345, 1980]
    assert "gpu_busy_time_ratio" not in get_values(series)


def test_dcgmis_table_is_read_in_its_own_units_and_without_mig_instances(read_log):
    header = "#Entity   GRACT  SMACT  DRAMA  PCIRX  POWER\nID                            MB/s   W\n"
    rows = "GPU 0     0.900  0.800  0.400  2000   310.5\nGPU-I 3   0.100  0.100  N/A    N/A    N/A\n"

    gpus, _ = read_log((header + rows) * 2)

    assert list(gpus) == ["index-0"]
    assert get_values(gpus["index-0"]) == {
        "gpu_busy_time_ratio": [0.9] * 2,
        "sm_active_ratio": [0.8] * 2,
        "hbm_bandwidth_ratio": [0.4] * 2,
        "pcie_rx_bytes_per_second": [2000] * 2,
        "power_watts": [310.5] * 2,
    }


@pytest.mark.parametrize("line", ["dmon was stopped due to receiving a signal", "SW 0 LINK 1 1 1 1 1"])
def test_dcgmis_other_lines_are_no_gpu(read_log, line):
    header = "#Entity GRACT SMACT SMOCC TENSO DRAMA PCITX PCIRX\nID\n"

    gpus, _ = read_log(f"{header}GPU 0 0.9 0.8 0.3 0.1 0.4 1000 2000\n\n{line}\n")

    assert list(gpus) == ["index-0"]


def test_two_logs_of_a_real_h100_agree_with_each_other_and_with_its_load():
    (dmon_by_id, dmon_problems), (query_by_id, query_problems) = (
        read_log_file(ROOT / "tests/data/h100" / name) for name in ("dmon.txt", "query-gpu.csv")
    )
    [dmon], [query] = dmon_by_id.values(), query_by_id.values()

    assert dmon_problems == query_problems == []
    for metric in ("power_watts", "sm_clock_mhz", "gpu_memory_bytes", "gpu_busy_time_ratio"):
        medians = [np.nanmedian(log.samples.values[metric]) for log in (dmon, query)]
        assert medians[0] == pytest.approx(medians[1], rel=0.01)
    # The copies moved 55 GB/s, and the counters include the packets' headers.
    for metric in ("pcie_rx_bytes_per_second", "pcie_rx_spot_bytes_per_second"):
        assert 55e9 < np.nanmax(dmon.samples.values[metric]) < 61e9
