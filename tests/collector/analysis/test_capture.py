"""Real vLLM, with a hog from 90 s to 135 s, a burst from 195 s and long prompts from 290 s."""

from dataclasses import replace

import pytest

from tailgauge.analysis.recording import analyze
from tailgauge.cli.analyze import read_recording
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.otlp.from_json import export_from_json
from tests.support.needs import ROOT
from tests.support.payloads import (
    CAPTURE_SAMPLES,
    CAPTURE_SPANS,
    CAPTURE_START,
    json_lines,
    read_batches,
    read_spans,
)
from tests.support.scenes import seconds_of


@pytest.fixture(scope="module")
def cropped():
    requests = read_spans(*map(export_from_json, json_lines(CAPTURE_SPANS))).requests()
    all_series = read_batches(*json_lines(CAPTURE_SAMPLES)).series()

    def crop(start, end, samples=True):
        def inside(unix_seconds):
            return (unix_seconds >= CAPTURE_START + start) & (unix_seconds < CAPTURE_START + end)

        series = [
            replace(one, samples=one.samples[inside(one.samples.time_unix_ms / 1e3)]) for one in all_series
        ]
        frame = requests.frame[inside(requests.frame["end_unix_us"] / 1e6)]
        return analyze(
            replace(requests, frame=frame), [one for one in series if samples and len(one.samples)], []
        )

    return crop


def neighbors(summary):
    return [incident for incident in summary.incidents if incident.cause.endswith("_neighbor")]


@pytest.mark.parametrize("crop", [(0, 400), (0, 180), (0, 160), (30, 200), (75, 400)])
def test_the_hog_is_the_only_neighbor(cropped, crop):
    [incident] = neighbors(cropped(*crop))

    assert seconds_of(incident, CAPTURE_START) == pytest.approx((90, 135), abs=4)
    assert (incident.cause, incident.node, incident.culprit.pid) == ("cpu_neighbor", "cpu-node", "202")
    assert 2 < incident.slowdown < 2.8


def test_the_burst_and_the_long_prompts_are_own_causes(cropped):
    found = [(one.cause, seconds_of(one, CAPTURE_START)) for one in cropped(0, 400).incidents[1:]]

    assert found == [
        ("own_load", pytest.approx((195, 225), abs=6)),
        ("long_prefill", pytest.approx((290, 314), abs=6)),
    ]


def test_the_tail_is_put_down_to_the_hog_only_where_it_ran(cropped):
    with_hog, without = (cropped(*crop).deployments[0].jitter.tail for crop in ((0, 400), (140, 400)))

    assert with_hog.outside_ratio > 0.5
    assert (without.outside_ratio, without.own_load_ratio) == (0, pytest.approx(1, abs=0.2))


def test_data_that_ends_during_the_hog_leaves_the_incident_open(cropped):
    [incident] = cropped(0, 120).incidents

    assert (incident.cause, incident.end) == ("cpu_neighbor", None)


@pytest.mark.parametrize("crop", [(80, 140), (92, 133)])
def test_the_hog_is_not_learned_as_normal(cropped, crop):
    summary = cropped(*crop)

    assert summary.deployments[0].coverage.diagnosed_seconds == 0
    assert summary.incidents == []


@pytest.mark.parametrize("crop", [(0, 88), (140, 400), (180, 240), (260, 330)])
def test_no_neighbor_is_accused_elsewhere(cropped, crop):
    assert neighbors(cropped(*crop)) == []


def test_without_samples_the_same_slowdown_is_unexplained(cropped):
    incident = cropped(0, 400, samples=False).incidents[0]

    assert (incident.cause, incident.culprit, incident.node) == ("unexplained", None, None)
    assert any(text.startswith("GPU and host counters") for text in incident.unseen)


def test_a_second_capture_with_a_weak_hog_in_pulses_a_bystander_and_a_stall():
    paths = sorted((ROOT / "examples/vllm-cpu-pulsed").glob("*.gz"))
    requests, series, skips, _ = read_recording(paths, LogFacts())

    incidents = analyze(requests, series, skips).incidents

    assert [(one.cause, seconds_of(one, 1798191299.1)) for one in incidents] == [
        ("own_load", pytest.approx((116, 151), abs=6)),
        ("cpu_neighbor", pytest.approx((204, 298), abs=6)),
        ("long_prefill", pytest.approx((374, 398), abs=6)),
        ("engine_stall", pytest.approx((548, 570), abs=3)),
    ]
    assert incidents[1].culprit.name == "weak-hog"
