"""The agent as a process, between real exporters and a real collector."""

import signal
import socket
import subprocess
import sys
import uuid

import httpx
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from tailgauge.model.times import PLAUSIBLE
from tailgauge.store.samples import load_samples
from tests.support.exporters import sdk_spans
from tests.support.nvml import BUSY, GPU_1
from tests.support.programs import ANY_PORTS, eventually, free_port, one_line_error, run, running


@pytest.fixture
def engine(tmp_path):
    """A process that was started as vLLM is."""
    (tmp_path / "vllm").write_text("import sys; sys.stdin.read()")
    name = f"chat-{uuid.uuid4().hex}"
    command = [sys.executable, tmp_path / "vllm", "serve"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env={"OTEL_SERVICE_NAME": name}) as process:
        yield process.pid, name


def agent(tmp_path, url, nvml):
    arguments = ["run", "--collector", url, "--node=gpu-07", "--state-dir", tmp_path / "state", *ANY_PORTS]
    return running(tmp_path, "tailgauge-agent", *arguments, environment=nvml.environment)


def http_exporter(program):
    return HttpExporter(program.find(r"(http://\S+/v1/traces)"))


def stored_series(database):
    with database.snapshot() as connection:
        return {
            (one.key.scope, one.labels.get("pid", one.key.id)): one
            for one in load_samples(connection, "gpu-07", PLAUSIBLE)
        }


def test_spans_and_counters_reach_the_collector_tied_to_the_same_gpu(
    tmp_path, nvml, engine, collector, database, sql
):
    pid, name = engine
    nvml.set(gpus=2, pid0=pid, pid0_gpu=1, pid0_sm_percent=70, **BUSY)

    with agent(tmp_path, collector.url, nvml) as program:
        for exporter in (GrpcExporter(program.find(r"grpc://(\S+)"), insecure=True), http_exporter(program)):
            assert exporter.export(sdk_spans(3, {"service.name": name})) is SpanExportResult.SUCCESS
        eventually(lambda: sql("SELECT count(*) FROM requests") == [(6,)])
        eventually(
            lambda: (
                sql("SELECT 1 FROM series WHERE labels ? 'replica'")
                and sql("SELECT 1 FROM series WHERE scope = 'host'")
            )
        )
        metrics = httpx.get(program.find(r"(http://\S+)/v1/traces") + "/metrics").text
        assert program.stop() == 0

    [(node, gpus, replica)] = sql("SELECT node, gpus, name FROM replicas")
    series = stored_series(database)
    assert (node, gpus) == ("gpu-07", [GPU_1])
    assert series["gpu", GPU_1].samples.values["hbm_bandwidth_ratio"][-1] == pytest.approx(0.61)
    process = series["process", str(pid)]
    assert (process.key.gpu, process.labels["deployment"], process.labels["replica"]) == (
        GPU_1,
        name,
        replica,
    )
    assert process.samples.values["sm_active_ratio"][-1] == pytest.approx(0.7)
    assert 0 <= process.samples.values["runqueue_wait_ratio"][-1] <= 1
    assert "tailgauge_agent_spans_total 6.0" in metrics


def test_without_a_gpu_it_says_so_and_reports_the_host(tmp_path, nvml, collector, database):
    nvml.set(init_error=9)

    with agent(tmp_path, collector.url, nvml) as program:
        eventually(lambda: ("host", "host") in stored_series(database))

        assert "Driver Not Loaded" in program.find(r"(No GPU to read.*host only)")
    assert not any(scope == "gpu" for scope, _ in stored_series(database))


def test_acknowledged_spans_outlive_an_outage_and_a_killed_agent(tmp_path, nvml, collector, sql):
    nvml.set()
    with agent(tmp_path, f"http://127.0.0.1:{free_port()}", nvml) as program:
        spans = sdk_spans(5, extra={"gen_ai.prompt": "a private prompt"})
        assert http_exporter(program).export(spans) is SpanExportResult.SUCCESS
        program.find("(cannot reach the collector)")
        program.stop(signal.SIGKILL)

    with agent(tmp_path, collector.url, nvml):
        eventually(lambda: sql("SELECT count(*) FROM requests") == [(5,)])


def test_a_taken_port_gets_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = [
            "--collector",
            f"http://127.0.0.1:{port}",
            "--state-dir",
            tmp_path,
            "--port=0",
            f"--grpc-port={port}",
        ]
        error = one_line_error(run("tailgauge-agent", "run", *flags))

    assert f"port {port} is already in use" in error
    assert "--grpc-port" in error


@pytest.mark.parametrize(
    "url", ["127.0.0.1:4318", "grpc://127.0.0.1:4317", "http://", "http://127.0.0.1:port"]
)
def test_a_bad_collector_url_gets_one_line(tmp_path, url):
    assert "is not a collector's URL" in one_line_error(
        run("tailgauge-agent", "run", "--collector", url, "--state-dir", tmp_path)
    )
