import csv
import os
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from tailgauge.model.skips import Skip
from tailgauge.readers.files import read_file
from tailgauge.readers.payloads import Batch, Notice
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.errors import TailgaugeError
from tests.support.needs import outside_data
from tests.support.payloads import T0, read_batches

QUERY = """\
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
DMON = f"""{DMON_HEADER}\
 20260921   14:20:00       0    315     95     93     29      -      -          -
{DMON_HEADER}\
 20260921   14:20:01       0    320     96     92     30     61     18         28
"""
IN_UTC = LogFacts(node="gpu-07", zone=UTC)


def read(path, facts=IN_UTC):
    payloads = list(read_file(path, facts))
    reader = read_batches(*(one.document for one in payloads if isinstance(one, Batch)))
    remarks = [
        one.text if isinstance(one, Notice) else one.subject
        for one in payloads
        if isinstance(one, Notice | Skip)
    ]
    return {one.key.id: one for one in reader.series()}, remarks + list(reader.impossible_fields)


@pytest.fixture
def log(tmp_path):
    def read_text(text, facts=IN_UTC):
        (tmp_path / "log").write_text(text)
        os.utime(tmp_path / "log", (T0, T0))
        return read(tmp_path / "log", facts)

    return read_text


def columns(series):
    return {
        name: [None if np.isnan(v) else round(float(v), 2) for v in column]
        for name, column in series.samples.values.items()
    }


def seconds(series):
    return (series.samples.time_unix_ms / 1000 - T0).tolist()


@pytest.mark.parametrize(
    "text",
    [
        QUERY,
        QUERY.replace(" %,", ",").replace(" W,", ",").replace(" MHz,", ","),
        "GPU log, rack 4\n\n" + QUERY.replace(", ", "\t"),
        QUERY.replace(", ", ";").replace("631.95", "631,95") + ";;;;;;\n",
        f"me@gpu-07:~$ nvidia-smi -L\nGPU 0: NVIDIA H100\nme@gpu-07:~$ nvidia-smi --query-gpu=...\n{QUERY}",
    ],
    ids=["plain", "nounits", "title and tabs", "spreadsheet", "transcript"],
)
def test_query_csv(log, text):
    gpus, remarks = log(text)

    assert columns(gpus["GPU-a"]) == {
        "gpu_busy_time_ratio": [1, 0.4],
        "power_watts": [631.95, None],
        "sm_clock_mhz": [1980, None],
        "clock_event_reasons": [4, 0],
    }
    assert (seconds(gpus["GPU-a"]), gpus["GPU-a"].samples.interval_ms[0]) == ([0.25, 2.25], 2000)
    assert "gpu_busy_time_ratio" not in columns(gpus["GPU-b"])
    assert (gpus["GPU-a"].key.node, gpus["GPU-a"].labels["processes_visible"], remarks) == (
        "gpu-07",
        "false",
        [],
    )


def test_dmon_keeps_its_time_based_columns_apart_from_gpm(log):
    gpus, remarks = log(DMON)

    assert (seconds(gpus["index-0"]), remarks) == ([0, 1], [])
    assert columns(gpus["index-0"]) == {
        "power_watts": [315, 320],
        "gpu_busy_time_ratio": [0.95, 0.96],
        "memory_busy_time_ratio": [0.93, 0.92],
        "pcie_rx_spot_bytes_per_second": [29e6, 30e6],
        "hbm_bandwidth_ratio": [None, 0.61],
        "sm_occupancy_ratio": [None, 0.18],
        "pcie_rx_bytes_per_second": [None, 28 * 2**20],
    }


def test_the_zone_is_given_or_its_guess_is_said(log):
    assert seconds(log(DMON, LogFacts(zone=ZoneInfo("Europe/Berlin")))[0]["index-0"]) == [-7200, -7199]
    assert "--zone" in log(DMON, LogFacts())[1][0]


@pytest.mark.parametrize(
    "text",
    [
        "# gpu pwr\n0 1\n1 1\n0 2\n1 2\n",
        "#Time gpu pwr\n23:59:59 0 1\n00:00:00 0 2\n",
        "time,gpu,pwr\ns,Idx,W\n7.5,0,1\n8.5,0,2\n",
    ],
)
def test_a_log_without_dates_is_placed_by_start_or_else_by_its_file_and_says_so(log, text):
    placed, _ = log(text, LogFacts(start=datetime.fromtimestamp(T0 + 60, UTC)))
    guessed, [remark] = log(text)

    assert (seconds(placed["index-0"]), seconds(guessed["index-0"])) == ([60, 61], [-1, 0])
    assert "--start" in remark


def test_flags_make_a_mask_only_when_one_is_on_and_counters_become_shares(log):
    text = "timestamp, index, clocks_event_reasons.hw_slowdown, "
    text += "clocks_event_reasons_counters.sw_power_cap [us]\n"
    text += "2026/09/21 14:20:00, 0, Not Active, 100 us\n2026/09/21 14:20:02, 0, Active, 500100 us\n"

    assert columns(log(text)[0]["index-0"]) == {
        "clock_event_reasons": [None, 8],
        "power_capped_ratio": [None, 0.25],
    }


def test_either_kind_of_thermal_slowdown_counts(log):
    text = "time, index, power.draw, " + ", ".join(
        f"clocks_event_reasons_counters.{kind}w_thermal_slowdown" for kind in "sh"
    )

    assert columns(log(f"{text}\n1, 0, 1, 0, 0\n2, 0, 1, 0, 900000\n")[0]["index-0"])[
        "thermal_slowdown_ratio"
    ] == [None, 0.9]


def test_a_cut_row_or_a_cell_that_is_no_number_is_named(log):
    gpus, remarks = log(QUERY.replace("631.95 W", "lots") + "2026/09/21 14:20:03.250, NVIDIA H1")

    assert columns(gpus["GPU-a"])["power_watts"] == [None, None]
    assert "line 5: it has 2 cells for 7 columns" in remarks[0]
    assert remarks[1] == "power_watts"


def test_an_ambiguous_date_is_refused_by_name(log):
    with pytest.raises(TailgaugeError, match=r"line 2: '07/08/2026 14:20:00.250' is not a time such as"):
        log(QUERY.replace("2026/09/21", "07/08/2026"))


@pytest.mark.parametrize("name", ["smi_0", "smi_dom_0"])
def test_real_logs_give_what_their_columns_hold(name):
    path = outside_data(f"gpu/h100-vllm/llama-2-7b_batch32/metrics_gpu_device_nvidia_{name}_server_0.csv")
    cells = [
        row.get("mem") or row["utilization.memory [%]"]
        for row in csv.DictReader(path.read_text().splitlines(), skipinitialspace=True)
    ]

    [series] = read(path)[0].values()

    assert columns(series)["memory_busy_time_ratio"] == [
        int(cell.split()[0]) / 100 for cell in cells if cell != "%"
    ]
    assert "hbm_bandwidth_ratio" not in columns(series)


def test_a_real_capture_under_mig_has_no_utilisation():
    [series] = read(outside_data("gpu/nvidia-smi/h100-mig_590.48.01.txt"))[0].values()

    assert columns(series)["sm_clock_mhz"] == [345, 1980]
    assert "gpu_busy_time_ratio" not in columns(series)
