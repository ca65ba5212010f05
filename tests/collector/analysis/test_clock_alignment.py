"""Spans on another clock than their node's samples."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tailgauge.analysis.recording import analyze
from tailgauge.cli.main import app
from tailgauge.readers.files import read_file
from tailgauge.readers.recordings import gathered
from tests.support.payloads import CAPTURE_SAMPLES, CAPTURE_SPANS, CAPTURE_START, at, write_lines
from tests.support.scenes import incidents_of, scene, seconds_of
from tests.support.skew import as_gateway, as_tap, skewed_samples, skewed_spans


def with_only(samples, keep):
    return samples | {"series": [series for series in samples["series"] if keep(series)]}


def without_marks_of_requests(samples):
    """The neighbor stays in plain view, but nothing shows when single requests ran."""
    samples = with_only(samples, lambda series: series["scope"] != "engine")
    for series in samples["series"]:
        if series["scope"] == "gpu" or "deployment" in series["labels"]:
            for name in {"sm_active_ratio", "tensor_active_ratio", "cpu_cores"} & series["values"].keys():
                series["values"][name] = [0.5] * len(series["time_unix_ms"])
    return samples


@pytest.mark.parametrize("offset", [90, -90, 20, 400])
def test_the_real_captures_hog_is_found_at_its_time_from_spans_on_another_clock(offset):
    spans = (skewed_spans(export, offset) for export in read_file(Path(CAPTURE_SPANS)))
    requests, series, skips, _ = gathered([*spans, *read_file(Path(CAPTURE_SAMPLES))])

    [accusation] = [incident for incident in analyze(requests, series, skips).incidents if incident.culprit]

    assert accusation.cause == "cpu_neighbor"
    assert seconds_of(accusation, CAPTURE_START) == pytest.approx((90, 135), abs=3)


@pytest.mark.parametrize("has_engine_series", [True, False])
@pytest.mark.parametrize("offset", [0, 90, -90])
def test_a_gateways_spans_are_aligned_with_the_nodes_samples(offset, has_engine_series):
    spans, samples = scene(gpu_share_lost=0.35)
    samples = with_only(samples, lambda series: has_engine_series or series["scope"] != "engine")

    [incident] = incidents_of(as_gateway(skewed_spans(spans, offset)), samples)

    assert (incident.cause, incident.culprit.name) == ("gpu_neighbor", "embedder")
    assert seconds_of(incident) == pytest.approx((300, 420), abs=5)
    moved = [figure.value for figure in incident.evidence if figure.what.startswith("Clock of its spans")]
    assert moved == ([abs(offset)] if offset else [])


def test_nobody_is_accused_where_the_two_clocks_cannot_be_aligned():
    """The gateway is 120 s ahead, so a slowdown of another cause seems to fall in the neighbor's time."""
    spans, _ = scene(start=180, end=300, gpu_share_lost=0.35)
    _, samples = scene(gpu_share_lost=0.35)

    [incident] = incidents_of(as_gateway(skewed_spans(spans, 120)), without_marks_of_requests(samples))

    assert (incident.cause, incident.culprit) == ("unexplained", None)
    assert "could not be aligned" in incident.unseen[-1] and "NTP" in incident.next_step
    assert not any("neighbor" in ruled_out or "GPU" in ruled_out for ruled_out in incident.ruled_out)


def test_nobody_is_accused_where_an_engines_spans_fit_its_samples_at_no_lag():
    spans, _ = scene(seed=1, gpu_share_lost=0.35)
    _, samples = scene(gpu_share_lost=0.35)

    assert {incident.culprit for incident in incidents_of(spans, samples)} == {None}


def test_an_engines_own_spans_need_no_proof_that_they_share_its_nodes_clock():
    spans, samples = scene(gpu_share_lost=0.35)

    [incident] = incidents_of(spans, without_marks_of_requests(samples))

    assert incident.cause == "gpu_neighbor"


@pytest.mark.parametrize("sender", ["engine", "tap", "gateway"])
def test_files_are_corrected_by_the_offset_in_their_samples(tmp_path, sender):
    spans, samples = scene(gpu_share_lost=0.35)
    spans = as_gateway(spans) if sender == "gateway" else skewed_spans(spans, 1200)
    if sender == "tap":
        spans = as_tap(spans)
    (tmp_path / "spans.pb").write_bytes(spans.SerializeToString())
    write_lines(tmp_path / "samples.jsonl", [skewed_samples(samples, 1200)])

    result = CliRunner().invoke(app, ["analyze", "--json", *map(str, tmp_path.iterdir())])

    [incident] = json.loads(result.stdout)["incidents"]
    assert (incident["cause"], incident["start"]) == ("gpu_neighbor", at(300))
