"""Tests what the page and the bundle show for jitter and for several causes, on incidents made by hand."""

import io
import zipfile

import pytest

from tailgauge.analysis.diagnosis.causes.culprits import POSSIBLE_CULPRITS_LEAD
from tailgauge.model.diagnosis.incidents import IncidentRevision
from tailgauge.model.telemetry.histograms import count_values
from tailgauge.model.times import PLAUSIBLE_TIMES
from tailgauge.readers.bundles import read_bundle
from tailgauge.reports import html_pages
from tailgauge.store.diagnosis.incidents import apply_revisions
from tailgauge.store.telemetry.dimensions import load_replicas
from tailgauge.store.telemetry.requests import load_gap_spans
from tailgauge.store.telemetry.rollup_queries import RequestFilter
from tailgauge_agent.shared import protocol
from tailgauge_agent.shared.token_gaps.encoding import GapHistogram
from tests.support.incidents import INDEXER, THROTTLING_HALF, make_finding, make_share, make_stalls
from tests.support.payloads import T0, at, batch, other_span, series, span
from tests.support.service.page_data import make_steady_spans

SECONDS = range(1, 721)
BURST_SECONDS = range(304, 421, 4)
BY_INDEXER = make_share("cpu_neighbor", 1, INDEXER)
JITTER = make_finding(BY_INDEXER, start=300, end=420, is_open=False, stalls=make_stalls())
REPLICA_LABELS = {"deployment": "chat"}


def encode_gaps(has_stall):
    return {protocol.GAP_HISTOGRAM_KEY: GapHistogram([0.16] * 30 + [0.41] * has_stall).to_base64()}


def make_gap_spans():
    extra = {protocol.GAP_TOKENS_KEY: 90, protocol.RANK_KEY: 0}
    return [
        other_span(protocol.GAPS_SPAN, encode_gaps(300 < end <= 420) | extra, end - 5, end)
        for end in range(7, 600, 5)
    ]


def make_samples():
    def use_cpu(second):
        return 0.25 if second in BURST_SECONDS else 0

    def count_gaps(second):
        return 15 if second in BURST_SECONDS else 20

    return batch(
        series("process", "7002:1", SECONDS, {"pid": "7002", "name": "indexer"}, cpu_cores=use_cpu),
        series("process", "900:1", SECONDS, {"pid": "900", "name": "initech"}, cpu_cores=0.1),
        series("engine", "0", SECONDS, REPLICA_LABELS, requests_decoding=3, token_gaps_per_second=count_gaps),
        series("gpu", "GPU-0", SECONDS, REPLICA_LABELS, sm_clock_mhz=1400),
    )


@pytest.fixture
def store(pages, database, monkeypatch):
    """A function that stores an incident with a node's samples and these spans, and returns the collector."""
    monkeypatch.setattr(html_pages, "render_svgs", lambda specs: ["<svg/>"] * len(specs))  # It takes seconds.

    def store_incident(finding, spans, **resource):
        harness = pages(now=T0 + 730)
        harness.send(spans, host_name="gpu-07", **resource)
        harness.ingest.accept_samples(make_samples())
        with database.transaction() as connection:
            # Beside a tap, the series of the engine make a replica of their own.
            replica_id = max(load_replicas(connection).values(), key=lambda each: bool(each.source)).id
            apply_revisions(connection, replica_id, [IncidentRevision(None, finding)], harness.now_us())
        return harness

    return store_incident


def download_bundle(harness):
    return harness.http.get("/api/v1/incidents/1/evidence").raise_for_status().content


def list_stalled_seconds(heatmap):
    """Returns the start of each column that has a gap in the top row, in seconds from T0."""
    top_row = len(heatmap["edges_seconds"]) - 2
    return [start_ms / 1000 - T0 for start_ms, row, _ in heatmap["cells"] if row == top_row]


def list_seconds_above(track, line, limit):
    """Returns the end of each step in which the line is above the limit, in seconds from T0."""
    first_second = track["start_unix_ms"] / 1000 - T0
    steps = [step for step, mean in enumerate(line["means"], 1) if (mean or 0) > limit]
    return [first_second + step * track["step_ms"] / 1000 for step in steps]


def test_jitter_shows_its_long_gaps_over_each_of_the_culprits_bursts_and_its_bundle_has_the_gaps(
    store, database
):
    harness = store(JITTER, make_steady_spans(1, 720, 5) + make_gap_spans())

    page = harness.page("incident", id=1)

    assert list_stalled_seconds(page["gap_heatmap"]) == list(range(297, 416, 5))
    processes, mean_gap, *_ = page["tracks"]
    [culprit_line] = [line for line in processes["lines"] if line["role"] == "culprit"]
    assert list_seconds_above(processes, culprit_line, 0.2) == list(BURST_SECONDS)
    assert list_seconds_above(mean_gap, mean_gap["lines"][0], 190) == list(BURST_SECONDS)

    _, requests, _ = read_bundle(download_bundle(harness))
    with database.snapshot() as connection:
        stored = load_gap_spans(connection, RequestFilter(list(requests.replicas)), PLAUSIBLE_TIMES)
    assert sorted(requests.gap_spans) == sorted(stored)
    assert {(gap_span.gap_tokens, gap_span.rank) for gap_span in stored} == {(90, 0)}


def test_the_gaps_of_a_taps_requests_are_drawn_and_bundled_too(store):
    spans = [
        span(T0 + end, encode_gaps(end == 403), {"name": protocol.CALL_SPAN}, tpot=0.16, tokens=31)
        for end in range(8, 600, 5)
    ]
    harness = store(JITTER, spans, tailgauge_source="tap")

    assert list_stalled_seconds(harness.page("incident", id=1)["gap_heatmap"]) == [400]
    _, requests, _ = read_bundle(download_bundle(harness))
    assert sum(map(count_values, requests.frame["token_gap_seconds"])) == 30 * len(spans) + 1


def test_without_gaps_the_engines_mean_gap_goes_over_the_suspect_and_the_page_says_what_is_missing(store):
    page = store(JITTER, make_steady_spans(1, 720, 5)).page("incident", id=1)

    notes = {track["title"]: track["note"] for track in page["tracks"]}
    assert page["gap_heatmap"] is None
    assert list(notes)[:2] == ["Mean token gap, by the engine's metrics", "Each process on the CPUs"]
    assert notes["Token gaps: every value"].startswith("no single token gaps")


def test_a_bundle_hides_the_possible_culprits_of_a_second_cause(store):
    summary = f"Slow: 49% of that while hot; 45% of that while {POSSIBLE_CULPRITS_LEAD}initech (pid 900)."
    causes = THROTTLING_HALF, make_share("cpu_neighbor", 0.45)
    harness = store(make_finding(*causes, start=300, end=420, summary=summary), make_steady_spans(1, 720, 5))

    with zipfile.ZipFile(io.BytesIO(download_bundle(harness))) as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}

    assert "initech" not in "".join(files.values())
    assert summary.replace("initech", "process-2") in files["index.html"]


def test_each_cause_has_its_charts_and_its_silence_and_a_second_culprit_keeps_its_name(store):
    second_cause = make_share("cpu_neighbor", 0.45, INDEXER)
    harness = store(
        make_finding(THROTTLING_HALF, second_cause, start=300, end=720), make_steady_spans(1, 720, 5)
    )

    offered_silences = []
    for _ in range(2):
        harness.run("incidents")
        page = harness.page("incident", id=1)
        offered_silences.append(page["silence_match"]["alertname"])
        harness.http.post("/api/v1/silences", json={"match": page["silence_match"], "end": at(9000)})

    assert offered_silences == ["neighbor", "hardware"]
    tracks = {track["title"]: track for track in page["tracks"] if track["lines"]}
    assert list(tracks) == ["GPU clocks", "Each process on the CPUs"]
    assert tracks["Each process on the CPUs"]["lines"][0]["label"] == "indexer (pid 7002): the culprit"
    manifest, _, node_series = read_bundle(download_bundle(harness))
    assert manifest.incident.culprits == [INDEXER]
    assert {entry.labels.get("name") for entry in node_series} == {None, "indexer", "process-1"}
