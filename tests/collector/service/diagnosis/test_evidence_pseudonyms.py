"""Tests that a default evidence bundle names the replica, its machine and the culprit, and nothing else."""

import io
import json
import zipfile

import pytest
from typer.testing import CliRunner

from tailgauge.analysis.recording import analyze_recording
from tailgauge.cli.main import app
from tailgauge.readers.bundles import read_bundle
from tailgauge.simulator.spec import ScrapeSpec
from tests.support.payloads import T0, batch, series
from tests.support.scene_edits import select_series, set_values
from tests.support.scenes import make_faulty_node

EVIDENCE_ROUTE = "/api/v1/incidents/1/evidence"
FINDING_FIELDS = {"cause", "start", "end", "slowdown", "culprit", "responsible", "requests", "summary"}
OTHER_CUSTOMER = {
    "deployment": "initech-chat",
    "replica": "initech-replica",
    "pod": "initech-pod",
    "pod_uid": "initech-uid",
    "namespace": "initech-namespace",
}
HISTOGRAM = {"metric": "e2e", "edges_seconds": "1 4242"}
PRIVATE_SETUP = {"image": "registry.initech.example/vllm:1", "settings": '{"--model":"initech-finetune"}'}
OTHER_PROCESS = {"pid": "900", "name": "initech-server", "container": "initech-container"} | OTHER_CUSTOMER


def make_other_customers_samples():
    seconds = range(1, 600)
    engine = OTHER_CUSTOMER | {"kind": "vllm", "model": "initech/model", "config": "initech-config"}
    gpu = {"model": "H100", "pods": "initech-namespace/initech-pod initech-job", "deployment": "initech-chat"}
    return batch(
        series("engine", "initech-engine", seconds, engine, requests_running=3),
        series("latency", "initech-engine/e2e/0", seconds, engine | HISTOGRAM, sum_seconds=3, bucket_0=4),
        series("process", "initech-process", seconds, OTHER_PROCESS | {"gpu": "GPU-other"}, cpu_cores=0.2),
        series("gpu", "GPU-other", seconds, gpu, power_watts=200),
    )


def read_all_text(bundle):
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return "".join(archive.read(name).decode() for name in archive.namelist())


def recompute_finding(bundle):
    """Return the finding that a bundle states, and the one that its rows give."""
    manifest, requests, node_series = read_bundle(bundle)
    [recomputed] = analyze_recording(requests, node_series, [], manifest).incidents
    return manifest.incident.model_dump(include=FINDING_FIELDS), recomputed.model_dump(include=FINDING_FIELDS)


def test_a_saved_bundle_names_no_other_customer_or_sibling(service, collector, live, sql):
    node = make_faulty_node(
        spec={
            "instance": "i-0abc123",
            "tenants": ("initech",),
            "config_labels": PRIVATE_SETUP,
            "engine_histograms": True,
        },
        gpu_share_lost=0.35,
    )
    sibling = make_faulty_node(
        seed=1,
        spec={
            "node": "initech-node",
            "config": "initech-tuning",
            "config_labels": PRIVATE_SETUP | {"version": "1+initech"},
        },
    )
    service.ingest.accept_samples(make_other_customers_samples())
    live([node, sibling], 600)
    live(None, 1000)
    [([replica_gpu],), ([sibling_gpu],)] = sql("SELECT gpus FROM replicas WHERE gpus <> '{}' ORDER BY node")
    sql("TRUNCATE requests, sample_chunks, series, replica_windows, baselines CASCADE")

    bundle = collector.http.get(EVIDENCE_ROUTE).raise_for_status().content

    text = read_all_text(bundle)
    assert ("initech" in text, sibling_gpu in text) == (False, False)
    assert [
        name for name in ("i-0abc123", replica_gpu, "embedder", "gpu-07", "chat") if name not in text
    ] == []
    manifest, _, node_series = read_bundle(bundle)
    assert len(manifest.siblings) == 1
    latencies = [member.labels["metric"] for member in node_series if member.key.scope == "latency"]
    assert sorted(latencies) == ["e2e", "token_gap", "tpot", "ttft"]
    stated, recomputed = recompute_finding(bundle)
    assert recomputed == stated
    assert stated["culprit"]["name"] == "embedder"


@pytest.mark.long
def test_possible_culprits_other_victims_and_adapters_are_not_named(service, collector, live, on_record):
    rival = series("process", "900:1", range(300, 421), OTHER_PROCESS, cpu_cores=20)
    service.ingest.accept_samples(batch(rival))
    for name in ("chat", "initech-victim"):
        spans, samples = make_faulty_node(name=name, cpu_share_lost=0.35).advance(T0 + 600)
        for number, span in enumerate(spans.resource_spans[0].scope_spans[0].spans):
            span.attributes.add(key="gen_ai.response.model").value.string_value = f"initech-lora-{number % 2}"
        for entry in samples["series"]:  # The two engines are different processes.
            if name != "chat" and entry["id"] == "4100:1":
                entry["id"] = "4200:1"
                entry["labels"]["pid"] = "4200"
        service.ingest.accept_samples(samples)
        service.ingest.accept_traces(spans)
    live(None, 600)
    [incident] = [incident for incident in on_record() if incident.deployment == "chat"]
    assert "initech-server" in incident.summary
    assert incident.also_hurt == ["initech-victim on gpu-07"]

    bundle = collector.http.get(f"/api/v1/incidents/{incident.id}/evidence").raise_for_status().content

    assert "initech" not in read_all_text(bundle)
    stated, recomputed = recompute_finding(bundle)
    assert recomputed == stated
    assert "(pid 900, pod pod-1, deployment deployment-" in stated["summary"]
    assert len(read_bundle(bundle)[0].incident.also_hurt) == 1


@pytest.mark.long
def test_the_suspects_on_a_busy_host_are_not_named(service, collector, live, on_record):
    spans, samples = make_faulty_node(unseen_slowdown=1.9).advance(T0 + 600)
    set_values(select_series(samples, "process"), range(600), cpu_cores=1.6)
    samples["series"].append(series("process", "900:1", range(301, 421), OTHER_PROCESS, cpu_cores=8))
    service.ingest.accept_samples(samples)
    service.ingest.accept_traces(spans)
    live(None, 600)
    [incident] = on_record()
    assert incident.cause == "hidden_contention"
    assert any("initech-server" in figure.what for figure in incident.evidence)

    bundle = collector.http.get(EVIDENCE_ROUTE).raise_for_status().content

    assert "initech" not in read_all_text(bundle)
    stated, recomputed = recompute_finding(bundle)
    assert recomputed == stated


@pytest.mark.long
def test_the_bundle_with_real_names_has_a_different_file_name_and_is_private(
    service, collector, live, tmp_path, monkeypatch
):
    service.ingest.accept_samples(make_other_customers_samples())
    live(make_faulty_node(gpu_share_lost=0.35), 600)
    monkeypatch.chdir(tmp_path)

    headers = [collector.http.get(EVIDENCE_ROUTE + query).headers for query in ("", "?pseudonyms=false")]
    assert [json.loads(header["content-disposition"].partition("=")[2]) for header in headers] == [
        "incident-1.zip",
        "incident-1-real-names.zip",
    ]
    for flags in ([], ["--real-names"]):
        CliRunner().invoke(app, ["evidence", "1", f"--url={collector.url}", *flags], catch_exceptions=False)

    assert "initech" not in read_all_text((tmp_path / "incident-1.zip").read_bytes())
    real_names_path = tmp_path / "incident-1-real-names.zip"
    assert [
        name for name in OTHER_PROCESS.values() if name not in read_all_text(real_names_path.read_bytes())
    ] == []
    assert real_names_path.stat().st_mode & 0o777 == 0o600


@pytest.mark.long
def test_suspected_pods_from_a_prometheus_are_not_named(service, collector, live, on_record):
    spec = {"prometheus": ScrapeSpec(15), "cpu_neighbor": "initech-job"}
    live(make_faulty_node(start=900, end=1080, spec=spec, cpu_share_lost=0.55), 1500)
    [incident] = on_record()
    assert incident.culprit is None
    assert "initech-job (pod initech-job-0)" in incident.summary

    bundle = collector.http.get(f"/api/v1/incidents/{incident.id}/evidence").raise_for_status().content

    assert "initech" not in read_all_text(bundle)
    stated, recomputed = recompute_finding(bundle)
    assert recomputed == stated
