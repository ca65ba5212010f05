"""Tests the diagnosis on a recording of a real H100. Its README says what was done when."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu_drill.score import Verdict, judge
from benchmarks.gpu_drill.truth import Truth
from tailgauge.analysis.gpu_flags import find_gpu_flags
from tailgauge.analysis.recording import analyze_recording
from tailgauge.cli.files.analyze import read_recording
from tailgauge.model.times import SECOND_US, TimeRange
from tailgauge.readers.input_file import FileOptions
from tests.support.prerequisites import ROOT

DRILL = ROOT / "examples" / "h100-drill"
TRUTH = Truth.load(DRILL)
STEADY, BURSTY = TRUTH.neighbors


@pytest.fixture(scope="module")
def drill():
    """The requests and the series."""
    return read_recording(sorted(DRILL.glob("*.gz")), FileOptions())[:2]


@pytest.fixture(scope="module")
def summary(drill):
    return analyze_recording(*drill, [])


def list_findings(requests, series):
    return [
        (incident.cause, incident.symptom, incident.culprit and incident.culprit.name, incident.slowdown)
        for incident in analyze_recording(requests, series, []).incidents
    ]


def about(neighbor):
    return pytest.approx(neighbor.slowdown, rel=0.03)


def change_values(series, **changes):
    """Returns a series in which each named metric is replaced by a function of its values."""
    values = series.samples.values
    values = {**values, **{name: change(values[name]) for name, change in changes.items()}}
    return replace(series, samples=replace(series.samples, values=values))


def test_both_neighbors_are_named_with_their_cost_and_nothing_else_is_found(summary):
    findings = judge(TRUTH, json.loads(summary.model_dump_json()), were_processes_visible=True)

    assert [finding.verdict for finding in findings] == [Verdict.OK] * 4
    assert [(incident.symptom, incident.slowdown) for incident in summary.incidents] == [
        ("slowdown", about(STEADY)),
        ("jitter", about(BURSTY)),
    ]


def test_time_sliced_bursts_are_described_as_they_happened(summary):
    incident = summary.incidents[1]
    starts, ends = np.transpose(BURSTY.bursts_unix_seconds)
    added_seconds = (STEADY.slowdown - 1) * TRUTH.quiet_step_seconds

    assert incident.stalls.mean_seconds == pytest.approx(added_seconds, rel=0.1)
    assert incident.stalls.burst_seconds == pytest.approx(np.mean(ends - starts), rel=0.25)
    assert incident.stalls.burst_every_seconds == pytest.approx(np.mean(np.diff(starts)), rel=0.25)
    assert incident.summary.startswith("For about 0.4 s every 3.")


def test_an_engine_that_never_waited_on_an_idle_host_had_no_cpu_neighbor(summary):
    assert ["a CPU neighbor" in incident.ruled_out for incident in summary.incidents] == [True, True]


def test_the_power_cap_of_a_healthy_gpu_is_routine(drill, summary):
    assert {(flag.kind, flag.kind.is_routine) for flag in find_gpu_flags(drill[1])} == {("power_cap", True)}
    assert "GPU throttling" in summary.incidents[0].ruled_out


def test_with_hidden_processes_the_steady_neighbor_is_inferred_and_nobody_is_named(drill):
    requests, series = drill
    visible = [
        replace(each, labels={**each.labels, "processes_visible": "false"})
        for each in series
        if each.key.scope != "process" or "deployment" in each.labels
    ]

    assert list_findings(requests, visible) == [
        ("gpu_neighbor", "slowdown", None, about(STEADY)),
        ("unexplained", "jitter", None, about(BURSTY)),
    ]


def test_samples_alone_name_both_neighbors():
    requests, series, _, _ = read_recording([DRILL / "samples.jsonl.gz"], FileOptions())

    assert list_findings(requests, series) == [
        ("gpu_neighbor", "slowdown", "drill-steady", about(STEADY)),
        ("gpu_neighbor", "jitter", "drill-bursty", about(BURSTY)),
    ]


@pytest.mark.parametrize("seconds", [(0, 108), (173, 238), (341, 391)])
def test_the_engine_by_itself_has_no_incident(drill, seconds):
    requests, series = drill
    time_range = TimeRange(*(int(TRUTH.start_unix_seconds + second) * SECOND_US for second in seconds))
    start_us, end_us = time_range.start_us, time_range.end_us
    frame = requests.frame
    requests = replace(
        requests,
        frame=frame[frame["end_unix_us"].between(start_us, end_us)].reset_index(drop=True),
        gap_spans=[span for span in requests.gap_spans if start_us < span.end_unix_us < end_us],
    )

    assert len(requests.frame) > 100
    assert list_findings(requests, [each.clip_to(time_range) for each in series]) == []


def test_a_clock_that_is_held_down_by_the_power_cap_is_throttling(drill):
    # The steady neighbor's minute is made to look like one in which the power limit was lowered.
    requests, series = drill
    [gpu] = (each for each in series if each.key.scope == "gpu")
    seconds = gpu.samples.time_unix_ms / 1000
    is_capped = (seconds > STEADY.start_unix_seconds) & (seconds < STEADY.end_unix_seconds)
    capped_gpu = change_values(
        gpu,
        sm_clock_mhz=lambda mhz: np.where(is_capped, 0.4 * mhz, mhz),
        power_watts=lambda watts: np.where(is_capped, np.minimum(watts, 300), watts),
    )
    others = [each for each in series if each is not gpu and each.labels.get("name") != "drill-steady"]

    assert list_findings(requests, [capped_gpu, *others])[0] == (
        "gpu_throttling",
        "slowdown",
        None,
        about(STEADY),
    )
