"""Tests the diagnosis on real captures without their spans. Their READMEs say what was done when."""

from dataclasses import replace

import numpy as np
import pytest

from tailgauge.analysis.recording import analyze_recording
from tailgauge.cli.files.analyze import read_recording
from tailgauge.model.prometheus import PrometheusSource
from tailgauge.model.telemetry.samples import merge_series
from tailgauge.model.times import SECOND_US, TimeRange
from tailgauge.readers.input_file import FileOptions
from tailgauge.service.prometheus.client import PrometheusClient
from tailgauge.service.prometheus.history import HistoryReader
from tests.support.cluster import EVENTS, START_SECONDS, Cluster
from tests.support.payloads import CAPTURE_START, read_spans
from tests.support.prerequisites import ROOT
from tests.support.prometheus import format_reply, load_reply, running_prometheus
from tests.support.scenes import get_incident_seconds

JITTER_START = 1798688700.8


def find_incidents_in_file(path):
    requests, series, *_ = read_recording([path], FileOptions())
    return analyze_recording(requests, series, []).incidents


def find_incidents_in_reply(raw_series, folder):
    (folder / "reply.json").write_bytes(format_reply(raw_series))
    return find_incidents_in_file(folder / "reply.json")


@pytest.mark.parametrize(
    ("capture", "origin", "neighbors", "bursts"),
    [
        ("vllm-cpu", CAPTURE_START, {"python": (90, 135)}, [(195, 225)]),
        ("vllm-cpu-pulsed", 1798191299.1, {"weak-hog": (204, 298)}, [(116, 151)]),
        ("vllm-cpu-jitter", JITTER_START, {"indexer": (230, 340), "compactor": (710, 830)}, [(520, 629)]),
        ("vllm-cpu-bursts", 1798717224, {"thumbnailer": (190, 280), "snapshotter": (440, 555)}, []),
    ],
)
def test_the_samples_alone_name_each_neighbor_and_show_each_burst(capture, origin, neighbors, bursts):
    incidents = find_incidents_in_file(ROOT / "examples" / capture / "samples.jsonl.gz")

    assert [
        (part.cause, part.culprit and part.culprit.name, get_incident_seconds(incident, origin))
        for incident in incidents
        for part in incident.causes
        if part.cause.kind == "neighbor" or part.culprit
    ] == [("cpu_neighbor", name, pytest.approx(seconds, abs=8)) for name, seconds in neighbors.items()]
    assert [
        get_incident_seconds(incident, origin) for incident in incidents if incident.cause == "own_load"
    ] == [pytest.approx(seconds, abs=8) for seconds in bursts]


def test_a_real_prometheus_tells_the_neighbor_from_the_burst(tmp_path):
    time_range = TimeRange(1_798_688_640 * SECOND_US, 1_798_689_660 * SECOND_US)
    with running_prometheus(tmp_path, load_reply()) as url, PrometheusClient(PrometheusSource(url)) as client:
        series = merge_series(
            series for page in HistoryReader(client).read(time_range) for series in page.series
        )

    burst, neighbor = analyze_recording(read_spans().to_requests(), series, []).incidents

    assert (burst.cause, get_incident_seconds(burst, JITTER_START)) == (
        "own_load",
        pytest.approx((520, 629), abs=15),
    )
    assert (neighbor.cause, neighbor.culprit) == ("unexplained", None)
    assert get_incident_seconds(neighbor, JITTER_START) == pytest.approx((710, 830), abs=15)
    assert neighbor.slowdown_interval[0] < 300 / 161 < neighbor.slowdown_interval[1]
    assert (
        "slower than its own load explains, while the node's CPU pressure rose from 3% to" in neighbor.summary
    )
    assert "more traffic than usual" in neighbor.ruled_out
    assert "the engine's wait for a CPU" in neighbor.unseen


def test_the_real_engines_steps_give_the_batch_that_its_gaps_do(tmp_path):
    (tmp_path / "reply.json").write_bytes(format_reply(load_reply()))
    _, all_series, *_ = read_recording([tmp_path / "reply.json"], FileOptions())

    [values] = [series.samples.values for series in all_series if series.key.scope == "engine"]
    is_busy = values["requests_decoding"] > 2
    batch_sizes = values["token_gaps_per_second"][is_busy] / values["steps_per_second"][is_busy]

    assert np.median(batch_sizes / values["requests_decoding"][is_busy]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("step", "first"), [(2, 0), (2, 1), (4, 0), (4, 2), (4, 3)])
def test_rarer_scrapes_still_show_the_neighbor_and_no_other_fault(step, first, tmp_path):
    thinned = [
        replace(series, time_unix_ms=series.time_unix_ms[first::step], values=series.values[first::step])
        for series in load_reply()
        if not series.name.endswith("_bucket")
    ]

    [fault] = [incident for incident in find_incidents_in_reply(thinned, tmp_path) if not incident.is_own]

    assert fault.cause == "unexplained"
    assert get_incident_seconds(fault, JITTER_START) == pytest.approx((710, 830), abs=15 * step)


@pytest.mark.long
def test_a_clusters_exporters_give_each_cause(tmp_path):
    incidents = find_incidents_in_reply(Cluster(seconds=4500, events=EVENTS[:6]).build_series(), tmp_path)

    assert [
        (
            incident.cause,
            incident.culprit and incident.culprit.name,
            get_incident_seconds(incident, START_SECONDS),
        )
        for incident in incidents
    ] == [
        ("cpu_neighbor", "reindex", pytest.approx((1800, 2280), abs=30)),
        ("own_load", None, pytest.approx((2520, 2880), abs=30)),
        ("gpu_neighbor", "embedder", pytest.approx((2700, 3300), abs=30)),
        ("cpu_quota", None, pytest.approx((3480, 3840), abs=30)),
        ("gpu_throttling", None, pytest.approx((3720, 4200), abs=30)),
    ]
    assert "at a temperature of" in incidents[-1].summary
    assert {"a CPU neighbor", "its own CPU quota"} <= set(incidents[-1].ruled_out)
