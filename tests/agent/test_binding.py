import pytest

from tailgauge_agent.otlp.messages import scalars
from tailgauge_agent.relay.stamp import Stamper
from tailgauge_agent.sources.engines import Engines
from tailgauge_agent.sources.gpus import GpuUse
from tests.support.payloads import export, span


@pytest.fixture
def engines(proc):
    return Engines(proc.procfs, "gpu-07")


@pytest.fixture
def stamp(proc, engines):
    def stamped(resource=None, gpus=None):
        uses = [GpuUse(gpu, pid, {}) for gpu, pid in (gpus or {}).items()]
        engines.refresh(proc.procfs.processes(), uses)
        spans = export([span()], resource)
        Stamper("gpu-07", engines).stamp(spans)
        return scalars(spans.resource_spans[0].resource.attributes)

    return stamped


def test_a_span_gets_the_node_and_the_gpus_of_its_engines_workers(proc, stamp):
    proc.vllm(100, "chat")
    proc.process(102, "VLLM::Worker_TP", parent=101)
    proc.process(103, "VLLM::Worker_TP", parent=101)
    proc.process(900, "embedder")

    assert stamp({"host.name": "pod-5d9f"}, {"GPU-b": 102, "GPU-a": 103, "GPU-c": 900}) == {
        "service.name": "chat",
        "host.name": "gpu-07",
        "tailgauge.gpus": "GPU-a GPU-b",
        "tailgauge.replica": "gpu-07/GPU-a",
    }


def test_two_engines_are_told_apart_by_deployment(proc, stamp):
    proc.vllm(100, "chat")
    proc.vllm(200, environment={"OTEL_RESOURCE_ATTRIBUTES": "team=x,tailgauge.deployment=code%2C2"})

    assert (
        stamp({"tailgauge.deployment": "code,2"}, {"GPU-a": 101, "GPU-b": 201})["tailgauge.gpus"] == "GPU-b"
    )
    assert stamp()["tailgauge.gpus"] == "GPU-a"


def test_twins_are_told_apart_by_the_pid_inside_their_containers(proc, stamp):
    proc.vllm(100, "chat", inner_pid=7)
    proc.vllm(200, "chat", inner_pid=8)

    assert stamp({"vllm.process_id": "8"}, {"GPU-a": 101, "GPU-b": 201})["tailgauge.gpus"] == "GPU-b"


def test_twins_on_one_gpu_get_different_replicas(proc, stamp):
    proc.vllm(100, "chat")
    proc.vllm(200, "chat")

    assert (
        stamp({"process.pid": 100})["tailgauge.replica"] != stamp({"process.pid": 200})["tailgauge.replica"]
    )


def test_an_ambiguous_span_is_reported_not_guessed(proc, stamp, caplog):
    proc.vllm(100, "chat")
    proc.vllm(200, "chat")

    assert stamp(gpus={"GPU-a": 101, "GPU-b": 201}) == {"service.name": "chat", "host.name": "gpu-07"}
    assert "2 engines fit it" in caplog.text


def test_another_programs_spans_do_not_get_the_engines_gpus(proc, stamp):
    proc.vllm(100, "code")

    assert "tailgauge.gpus" not in stamp(gpus={"GPU-a": 101})


def test_declared_gpus_and_replica_win(proc, engines, stamp):
    proc.vllm(100, "chat")

    stamped = stamp({"tailgauge.gpus": "GPU-z", "tailgauge.replica": "blue"}, {"GPU-a": 101})

    assert (stamped["tailgauge.gpus"], stamped["tailgauge.replica"]) == ("GPU-z", "blue")
    assert engines.refresh(proc.procfs.processes(), [])[0].labels == {"deployment": "chat", "replica": "blue"}


def test_the_replica_is_the_same_through_shutdown_and_restart(proc, stamp):
    proc.vllm(100, "chat")
    running = stamp(gpus={"GPU-a": 101})
    proc.end(100, 101)
    last_flush = stamp()
    proc.vllm(300, "chat")

    assert running == last_flush == stamp(gpus={"GPU-a": 301})


@pytest.mark.parametrize(
    ("arguments", "is_engine"),
    [
        (["python3", "-u", "-m", "vllm.entrypoints.openai.api_server"], True),
        (["vllm", "serve", "model"], True),
        (["python3", "/bin/vllm", "bench", "serve"], False),
        (["bash", "-c", "vllm serve model"], False),
        (["less", "vllm", "serve"], False),
    ],
)
def test_only_a_server_is_an_engine(proc, engines, arguments, is_engine):
    proc.process(100, arguments[0], arguments=arguments)

    assert bool(engines.refresh(proc.procfs.processes(), [])) is is_engine


@pytest.mark.parametrize(
    ("parent", "pids"), [(["python3", "app.py"], {50, 100, 900}), (["systemd", "--user"], {100})]
)
def test_a_worker_belongs_to_the_python_that_embeds_it_and_not_to_a_reaper(proc, engines, parent, pids):
    proc.process(50, parent[0], arguments=parent)
    proc.process(100, "VLLM::EngineCor", parent=50)
    proc.process(900, "other", parent=50)

    assert [engine.pids for engine in engines.refresh(proc.procfs.processes(), [])] == [pids]
