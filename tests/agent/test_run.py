"""The agent as a process, between real exporters and a real collector."""

import signal
import socket
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest
from opentelemetry.sdk.trace.export import SpanExportResult
from starlette.applications import Starlette
from starlette.routing import Route

from tailgauge.model.times import PLAUSIBLE
from tailgauge.store.samples import load_samples
from tailgauge_agent.otlp.messages import ExportReply
from tailgauge_agent.otlp.over_http import PROTOBUF, traces_endpoint
from tests.support.exporters import http_exporter, sdk_spans
from tests.support.nvml import BUSY, GPU_0, GPU_1
from tests.support.payloads import export, span
from tests.support.programs import (
    ANY_PORTS,
    alive,
    eventually,
    free_port,
    one_line_error,
    run,
    running,
    serving_app,
    stand_in_engine,
)


def agent(tmp_path, url, nvml, *flags):
    arguments = [
        "run",
        "--collector",
        url,
        "--node=gpu-07",
        "--state-dir",
        tmp_path / "state",
        *ANY_PORTS,
        *flags,
    ]
    return running(tmp_path, "tailgauge-agent", *arguments, environment=nvml.environment)


def agent_url(program):
    return program.find(r"(http://\S+)/v1/traces")


def stored_series(database):
    with database.snapshot() as connection:
        found = load_samples(connection, "gpu-07", PLAUSIBLE)
    return {(one.key.scope, one.key.id.partition(":")[0]): one for one in found}


def test_twins_with_no_configuration_get_their_own_gpus_in_spans_and_samples(
    tmp_path, nvml, collector, database, sql
):
    with stand_in_engine(tmp_path) as first, stand_in_engine(tmp_path) as second:
        nvml.set(gpus=2, pid0=first.worker, pid1=second.worker, pid1_gpu=1, pid1_sm_percent=70, **BUSY)
        with agent(tmp_path, collector.url, nvml) as program:
            first.send_span(program.find(r"(grpc://\S+)"))
            second.send_span(f"{agent_url(program)}/v1/traces")
            eventually(
                lambda: (
                    sql("SELECT count(*) FROM series WHERE scope = 'engine' AND labels ? 'replica'") == [(2,)]
                )
            )
            eventually(
                lambda: (
                    "tailgauge_engine_output_tokens_per_second{"
                    in httpx.get(f"{agent_url(program)}/metrics").text
                )
            )
            metrics = httpx.get(f"{agent_url(program)}/metrics").text
            series = eventually(
                lambda: (
                    "output_tokens_per_second"
                    in (all_series := stored_series(database))["engine", str(second.pid)].samples.values
                    and all_series
                )
            )
            children = program.descendants()
            assert program.stop() == 0

    bound = sql(
        "SELECT request_id::int, gpus, name FROM requests JOIN replicas USING (replica_id) ORDER BY gpus"
    )
    assert [row[:2] for row in bound] == [(first.pid, [GPU_0]), (second.pid, [GPU_1])]
    worker, engine = series["process", str(second.worker)], series["engine", str(second.pid)]
    assert (worker.key.gpu, worker.labels["replica"], engine.labels["replica"]) == (
        GPU_1,
        bound[1][2],
        bound[1][2],
    )
    assert worker.samples.values["sm_active_ratio"][-1] == pytest.approx(0.7)
    assert 0 <= worker.samples.values["runqueue_wait_ratio"][-1] <= 1
    assert engine.samples.values["prefix_cache_hit_ratio"][-1] == pytest.approx(0.25)
    assert engine.labels["model"] == "stand-in"
    assert engine.labels["config"] == series["engine", str(first.pid)].labels["config"]
    assert series["gpu", GPU_1].samples.values["hbm_bandwidth_ratio"][-1] == pytest.approx(0.61)
    assert abs(series["host", "host"].samples.values["clock_offset_seconds"][-1]) < 1
    assert "tailgauge_agent_spans_total 2.0" in metrics
    assert f'tailgauge_gpu_hbm_bandwidth_ratio{{gpu="{GPU_1}",model="NVIDIA H100 80GB HBM3"}} 0.61' in metrics
    assert len(children) == 1
    assert not any(map(alive, children))
    assert nvml.take_shutdown_note() == "0 samples left"


@pytest.mark.long
def test_spans_and_the_host_go_on_while_the_driver_hangs(tmp_path, nvml, collector, database, sql):
    nvml.set(**BUSY)
    with agent(tmp_path, collector.url, nvml) as program:
        exporter = http_exporter(program)
        nvml.set(hang_on_gpu=0)

        eventually(
            lambda: (
                (host := stored_series(database).get(("host", "host")))
                and 0 in host.samples.values["gpu_sampler_up"]
            )
        )
        assert exporter.export(sdk_spans(1)) is SpanExportResult.SUCCESS
        eventually(lambda: sql("SELECT 1 FROM requests"))
        program.find("(the driver hung on GPU 0)")


def test_without_a_gpu_it_says_so_and_reports_the_host(tmp_path, nvml, collector, database):
    nvml.set(init_error=9)

    with agent(tmp_path, collector.url, nvml) as program:
        eventually(lambda: ("host", "host") in stored_series(database))

        assert "Driver Not Loaded" in program.find(r"(No GPU to read.*host only)")
    assert not any(scope == "gpu" for scope, _ in stored_series(database))


def test_every_acknowledged_span_arrives_once_after_an_outage_and_kills_under_load(
    tmp_path, nvml, collector, sql
):
    nvml.set(**BUSY)
    bodies = [
        export([span(extra={"gen_ai.request.id": str(number)})]).SerializeToString() for number in range(600)
    ]
    acknowledged = []

    def send(url):
        """As an exporter does, it starts with the span that got no answer."""
        with httpx.Client(headers={"Content-Type": PROTOBUF}) as http, suppress(httpx.TransportError):
            for body in bodies[len(acknowledged) :]:
                acknowledged.append(http.post(f"{url}/v1/traces", content=body).raise_for_status())

    down = f"http://127.0.0.1:{free_port()}"
    for url in (down, down, collector.url):
        with agent(tmp_path, url, nvml) as program:
            enough = min(len(acknowledged) + 30, len(bodies))
            sender = threading.Thread(target=send, args=[agent_url(program)])
            sender.start()
            eventually(lambda enough=enough: len(acknowledged) >= enough)
            children = program.descendants()
            program.stop(signal.SIGKILL)
            sender.join()
            eventually(lambda children=children: not any(map(alive, children)))

    with agent(tmp_path, collector.url, nvml):
        query = f"SELECT request_id::int FROM requests WHERE request_id::int < {len(acknowledged)} ORDER BY 1"
        eventually(lambda: len(set(sql(query))) == len(acknowledged))
    assert sql(query) == [(number,) for number in range(len(acknowledged))]


def test_the_other_endpoint_gets_the_untouched_span_and_its_failure_harms_nothing(
    tmp_path, nvml, collector, sql
):
    nvml.set()
    copies = []
    endpoint = traces_endpoint(lambda delivery: copies.append(delivery.body) or ExportReply())

    with ExitStack() as other:
        url = other.enter_context(
            serving_app(Starlette(routes=[Route("/v1/traces", endpoint, methods=["POST"])]))
        )
        with agent(tmp_path, collector.url, nvml, "--forward-to", url) as program:
            http_exporter(program).export(sdk_spans(1, extra={"gen_ai.prompt": "a private prompt"}))
            eventually(lambda: copies)
            other.close()

            assert http_exporter(program).export(sdk_spans(1)) is SpanExportResult.SUCCESS
            eventually(lambda: sql("SELECT count(*) FROM requests") == [(2,)])

    assert b"a private prompt" in copies[0]
    assert b"gpu-07" not in copies[0]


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
    "url",
    ["127.0.0.1:4318", "grpc://127.0.0.1:4317", "http://", "http://127.0.0.1:port", "http://127.0.0..1:4318"],
)
def test_a_bad_collector_url_gets_one_line(tmp_path, url):
    assert "--collector must be a URL such as" in one_line_error(
        run("tailgauge-agent", "run", "--collector", url, "--state-dir", tmp_path)
    )


def test_a_bad_config_gets_one_line(tmp_path):
    (tmp_path / "agent.toml").write_text("[[engine]]\nprot = 8000\n")

    assert "engine 1: prot is not a setting" in one_line_error(
        run("tailgauge-agent", "run", "--config", tmp_path / "agent.toml")
    )
