import io
import json
import subprocess
import zipfile

import pytest

from tailgauge.analysis.recording import analyze
from tailgauge.readers.bundles import read_bundle
from tailgauge_agent.errors import TailgaugeError
from tests.support.programs import run
from tests.support.scenes import troubled_node

ODD_NAME = "<script>alert(1)</script>"
WATCHED = {
    "tenants": ("acme-corp", "globex-inc"),
    "request_ids": True,
    "instance": "i-0abc123",
    "driver": "570.86.15",
    "clock_offset_seconds": -0.25,
    "gpu_neighbor": ODD_NAME,
}


@pytest.fixture
def download(collector, live):
    node = troubled_node(spec=WATCHED, gpu_share_lost=0.35)
    live(node, 600)
    return lambda query="": (
        collector.http.get(f"/api/v1/incidents/1/evidence{query}").raise_for_status().content
    )


def files_in(bundle):
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def recomputed(bundle):
    manifest, requests, series = read_bundle(bundle)
    [incident] = analyze(requests, series, [], manifest).incidents
    return incident


def test_a_bundle_names_the_machine_hides_the_customers_and_gives_the_finding_again(download, on_record, sql):
    bundle, [stated] = download(), on_record()
    files, [(gpus,)] = files_in(bundle), sql("SELECT gpus FROM replicas")
    [(trace_id, request_id)] = sql(
        "SELECT trace_id, replace(request_id, chr(1), 'chatcmpl-') FROM requests LIMIT 1"
    )
    private = ["acme-corp", "globex-inc", trace_id.hex, request_id]

    named = [
        "i-0abc123",
        gpus[0],
        "570.86.15",
        "2026-09-21 14:25:00 UTC",
        "behind",
        "Simulated data",
        "&lt;script&gt;",
    ]
    assert [text for text in named if text not in files["index.html"]] == []
    assert "<script" not in files["index.html"]
    assert [text for text in private if text in "".join(files.values())] == []
    real = files_in(download("?pseudonyms=false"))["spans.otlp.jsonl"]
    assert all(text in real for text in private)
    same = {"cause", "start", "end", "slowdown", "slowdown_interval", "culprit", "requests", "summary"}
    again = recomputed(bundle)
    assert again.model_dump(include=same) == stated.model_dump(include=same)
    assert again.tenants == ["tenant-1", "tenant-2"]


@pytest.mark.long
def test_a_bundle_outlives_the_rows_that_it_came_from(download, live, sql):
    before = files_in(download())
    live(None, 1000)

    sql("TRUNCATE requests, sample_chunks, series, replica_windows, baselines")

    after = files_in(download())
    assert after["samples.jsonl"] == before["samples.jsonl"]
    assert after["spans.otlp.jsonl"].count("traceId") == before["spans.otlp.jsonl"].count("traceId")
    assert "gives the same finding" in after["index.html"] and "acme-corp" not in "".join(after.values())


@pytest.mark.long
def test_a_provider_can_check_it_with_and_without_our_baseline(download, collector, tmp_path):
    path, folder = tmp_path / "for provider.zip", tmp_path / "unpacked"
    save = ["tailgauge", "evidence", "1", "--output", path, "--url", collector.url]
    assert run(*save).returncode == 0
    assert "exists already" in run(*save).stderr
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)

    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=folder, check=True)
    assert (
        "The checksums match. Recomputed from its rows, the bundle gives the same finding"
        in run("tailgauge", "analyze", path).stdout
    )
    alone = run("tailgauge", "analyze", "--json", folder / "spans.otlp.jsonl", folder / "samples.jsonl")
    assert [one["culprit"]["name"] for one in json.loads(alone.stdout)["incidents"]] == [ODD_NAME]

    (folder / "samples.jsonl").write_text((folder / "samples.jsonl").read_text().replace("7001", "7002"))
    with pytest.raises(TailgaugeError, match=r"samples\.jsonl does not match its checksum"):
        read_bundle(folder)
    with pytest.raises(TailgaugeError, match="damaged or cut short"):
        read_bundle(path.read_bytes()[:5000])
