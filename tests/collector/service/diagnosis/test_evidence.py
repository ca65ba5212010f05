"""Tests that an evidence bundle identifies the machine, outlives the raw data, and can be recomputed."""

import io
import json
import subprocess
import zipfile

import pytest

from tailgauge.analysis.recording import analyze_recording
from tailgauge.readers.bundles import read_bundle
from tailgauge_agent.shared.errors import TailgaugeError
from tests.support.programs import run
from tests.support.scenes import make_faulty_node

MARKUP_NAME = "<script>alert(1)</script>"
NODE_SPEC = {
    "tenants": ("acme-corp", "globex-inc"),
    "request_ids": True,
    "instance": "i-0abc123",
    "driver": "570.86.15",
    "clock_offset_seconds": -0.25,
    "gpu_neighbor": MARKUP_NAME,
}


@pytest.fixture
def download(collector, live):
    """A function that downloads the bundle of an incident with a GPU neighbor."""
    node = make_faulty_node(spec=NODE_SPEC, gpu_share_lost=0.35)
    live(node, 600)
    return lambda query="": (
        collector.http.get(f"/api/v1/incidents/1/evidence{query}").raise_for_status().content
    )


def read_files(bundle):
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def recompute_incident(bundle):
    manifest, requests, series = read_bundle(bundle)
    [incident] = analyze_recording(requests, series, [], manifest).incidents
    return incident


def test_a_bundle_names_the_machine_hides_the_customers_and_gives_the_finding_again(download, on_record, sql):
    bundle = download()
    [stated] = on_record()
    files = read_files(bundle)
    [(gpus,)] = sql("SELECT gpus FROM replicas")
    [(trace_id, request_id)] = sql(
        "SELECT trace_id, replace(request_id, chr(1), 'chatcmpl-') FROM requests LIMIT 1"
    )
    private = ["acme-corp", "globex-inc", trace_id.hex, request_id]

    public = [
        "i-0abc123",
        gpus[0],
        "570.86.15",
        "2026-09-21 14:25:00 UTC",
        "behind",
        "Simulated data",
        "&lt;script&gt;",
    ]
    assert [text for text in public if text not in files["index.html"]] == []
    assert "<script" not in files["index.html"]
    assert [text for text in private if text in "".join(files.values())] == []
    real_spans = read_files(download("?pseudonyms=false"))["spans.otlp.jsonl"]
    assert all(text in real_spans for text in private)
    fields = {"cause", "start", "end", "slowdown", "slowdown_interval", "culprit", "requests", "summary"}
    recomputed = recompute_incident(bundle)
    assert recomputed.model_dump(include=fields) == stated.model_dump(include=fields)
    assert recomputed.tenants == ["tenant-1", "tenant-2"]


@pytest.mark.long
def test_a_bundle_outlives_the_rows_that_it_came_from(download, live, sql):
    before = read_files(download())
    live(None, 1000)

    sql("TRUNCATE requests, sample_chunks, series, replica_windows, baselines CASCADE")

    after = read_files(download())
    assert after["samples.jsonl"] == before["samples.jsonl"]
    assert after["spans.otlp.jsonl"].count("traceId") == before["spans.otlp.jsonl"].count("traceId")
    assert "gives the same finding" in after["index.html"] and "acme-corp" not in "".join(after.values())


@pytest.mark.long
def test_a_provider_can_check_a_bundle_with_and_without_our_baseline(download, collector, tmp_path):
    path = tmp_path / "for provider.zip"
    folder = tmp_path / "unpacked"
    save_command = ["tailgauge", "evidence", "1", "--output", path, "--url", collector.url]
    assert run(*save_command).returncode == 0
    assert "exists already" in run(*save_command).stderr
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)

    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=folder, check=True)
    assert (
        "The checksums match. Recomputed from its rows, the bundle gives the same finding"
        in run("tailgauge", "analyze", path).stdout
    )
    from_raw_rows = run(
        "tailgauge", "analyze", "--json", folder / "spans.otlp.jsonl", folder / "samples.jsonl"
    )
    assert [incident["culprit"]["name"] for incident in json.loads(from_raw_rows.stdout)["incidents"]] == [
        MARKUP_NAME
    ]

    (folder / "samples.jsonl").write_text((folder / "samples.jsonl").read_text().replace("7001", "7002"))
    with pytest.raises(TailgaugeError, match=r"samples\.jsonl does not match its checksum"):
        read_bundle(folder)
    with pytest.raises(TailgaugeError, match="damaged or cut short"):
        read_bundle(path.read_bytes()[:5000])
