"""Finding engines among a node's processes, and binding each span to the engine that sent it."""

import pytest

from tailgauge_agent.config import EngineRule
from tailgauge_agent.relay.stamper import SpanStamper
from tailgauge_agent.shared.otlp.messages import count_spans, read_scalar_attributes
from tests.support.agent.proc import POD_UID
from tests.support.payloads import attributes, export, span

OTHER_UID = POD_UID.replace("0f3c", "ffff")
TWO_GPUS = {"GPU-a": 101, "GPU-b": 201}  # The pid of the worker that uses each GPU.


@pytest.fixture
def stamp(proc):
    """A function that passes one span through the agent, and returns its resource attributes afterwards.

    `gpus` says which pid uses which GPU. Other keywords set fields of the span, which is vLLM's by default.
    """

    def stamp_span(resource=None, gpus=None, peer=None, **fields):
        proc.scan(gpus)
        spans = export([span(fields=fields)], resource)
        SpanStamper("gpu-07", proc.engines).stamp(spans, peer)
        return read_scalar_attributes(spans.resource_spans[0].resource.attributes)

    return stamp_span


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("python3 -u -X dev -m vllm.entrypoints.openai.api_server", "vllm"),
        ("vllm serve model", "vllm"),
        ("/opt/env/vllm/vllm-rs serve model", "vllm"),
        ("vllm-rs bench serve", None),
        ("python -m sglang.launch_server --model-path m", "sglang"),
        ("/usr/bin/python3 /usr/local/bin/trtllm-serve model", "tensorrt-llm"),
        ("/opt/tritonserver/bin/tritonserver --model-repository=/m", "triton"),
        ("/usr/bin/ollama serve", "ollama"),
        ("./llama-server -m m.gguf", "llama.cpp"),
        ("python3 /bin/vllm bench serve", None),
        ("ollama run llama3", None),
        ("bash -c vllm serve model", None),
        ("less llama-server", None),
        ("python3", None),
    ],
)
def test_only_a_server_is_an_engine(proc, command, kind):
    proc.add_process(100, "program", arguments=command.split())

    assert [engine.kind.name for engine in proc.find_engines()] == ([kind] if kind else [])


def test_ollamas_runner_is_its_worker_and_not_a_separate_engine(proc):
    proc.add_process(100, "ollama", arguments=["ollama", "serve"])
    proc.scan()
    proc.add_process(
        105, "llama-server", parent=100, arguments=["/lib/ollama/llama-server", "--port", "41234"]
    )
    proc.scan({"GPU-a": 105})

    assert [(engine.deployment, engine.pids, engine.gpus) for engine in proc.find_engines()] == [
        ("ollama", {100, 105}, {"GPU-a"})
    ]


@pytest.mark.parametrize(
    ("parent", "pids"), [(["python3", "app.py"], {50, 100, 900}), (["systemd", "--user"], {100})]
)
def test_a_worker_belongs_to_the_python_that_embeds_it_and_not_to_a_reaper(proc, parent, pids):
    proc.add_process(50, parent[0], arguments=parent)
    proc.add_process(100, "VLLM::EngineCor", parent=50)
    proc.add_process(900, "other", parent=50)

    assert [engine.pids for engine in proc.find_engines()] == [pids]


def test_an_environment_wiped_by_a_title_is_read_from_the_parent(proc):
    proc.add_process(50, "bash", arguments=["bash"], environment={"OTEL_SERVICE_NAME": "chat"})
    proc.add_process(100, "VLLM::APIServer", parent=50)

    assert proc.find_engines()[0].deployment == "chat"


def test_a_span_gets_the_node_and_the_gpus_of_its_engines_workers(proc, stamp):
    proc.add_vllm(100, "chat")
    proc.add_process(102, "VLLM::Worker_TP", parent=101)
    proc.add_process(103, "VLLM::Worker_TP", parent=101)
    proc.add_process(900, "embedder")

    assert stamp({"host.name": "pod-5d9f"}, {"GPU-b": 102, "GPU-a": 103, "GPU-c": 900}) == {
        "service.name": "chat",
        "host.name": "gpu-07",
        "tailgauge.gpus": "GPU-a GPU-b",
        "tailgauge.replica": "gpu-07/GPU-a",
    }


def test_engines_of_different_kinds_are_told_apart_by_the_shape_of_their_spans(proc, stamp):
    proc.add_vllm(100)
    proc.add_process(200, "python3", arguments=["python3", "-m", "sglang.launch_server"])
    proc.add_process(201, "sglang::schedul", parent=200)
    proc.add_process(300, "tritonserver", arguments=["tritonserver"])
    proc.add_process(400, "ollama", arguments=["ollama", "serve"])
    gpus = TWO_GPUS | {"GPU-c": 300, "GPU-d": 400}

    assert stamp({"service.name": "unknown_service"}, gpus)["tailgauge.gpus"] == "GPU-a"
    assert stamp({"service.name": "sglang"}, name=" Req 1a2b3c4d")["tailgauge.gpus"] == "GPU-b"
    assert (
        stamp({"service.name": "triton-inference-server"}, name="InferRequest")["tailgauge.gpus"] == "GPU-c"
    )
    assert "tailgauge.gpus" not in stamp({"service.name": "checkout"}, name="GET /cart")


def test_identical_sglang_servers_are_told_apart_by_the_pid_on_the_thread_span(proc, stamp):
    for pid in (100, 200):
        proc.add_process(pid, "python3", arguments=["python3", "-m", "sglang.launch_server"])
        proc.add_process(pid + 1, "sglang::schedul", parent=pid)
    thread = {"name": "Scheduler [TP 0] (host:1a2b3c4d | pid:201)", "attributes": attributes({"pid": 201})}

    assert stamp({"service.name": "sglang"}, TWO_GPUS, **thread)["tailgauge.gpus"] == "GPU-b"


def test_two_engines_are_told_apart_by_deployment(proc, stamp):
    proc.add_vllm(100, "chat")
    proc.add_vllm(200, environment={"OTEL_RESOURCE_ATTRIBUTES": "team=x,tailgauge.deployment=code%2C2"})

    assert stamp({"tailgauge.deployment": "code,2"}, TWO_GPUS)["tailgauge.gpus"] == "GPU-b"
    assert stamp()["tailgauge.gpus"] == "GPU-a"


def test_identical_engines_are_told_apart_by_the_pid_inside_their_containers(proc, stamp):
    proc.add_vllm(100, "chat", inner_pid=7)
    proc.add_vllm(200, "chat", inner_pid=100)

    assert stamp({"vllm.process_id": "100"}, TWO_GPUS)["tailgauge.gpus"] == "GPU-b"


@pytest.mark.parametrize("pod_attribute", [{"k8s.pod.name": "chat-1"}, {"k8s.pod.uid": OTHER_UID}])
def test_identical_engines_that_are_both_pid_1_are_told_apart_by_pod(proc, stamp, pod_attribute):
    for pid, name, uid in ((100, "chat-0", POD_UID), (200, "chat-1", OTHER_UID)):
        proc.add_vllm(pid, "chat", inner_pid=1)
        proc.put_in_pod(pid, name, uid)

    assert stamp({"vllm.process_id": "1"} | pod_attribute, TWO_GPUS)["tailgauge.gpus"] == "GPU-b"


def test_identical_engines_that_declare_nothing_are_told_apart_by_the_address_of_their_pod(proc, stamp):
    for pid, address in ((100, "192.0.2.10"), (200, "192.0.2.20")):
        proc.add_vllm(pid, "chat")
        proc.add_socket(pid, address, 50000, state="01", owned=False, pod_ip=address)

    assert stamp(gpus=TWO_GPUS, peer=("::ffff:192.0.2.20", 50000))["tailgauge.gpus"] == "GPU-b"


def test_identical_engines_on_one_gpu_get_names_that_do_not_depend_on_which_sends_first(proc, stamp):
    proc.add_vllm(100, "chat")
    proc.add_vllm(200, "chat", flags=["--port=8001"])

    assert [stamp({"process.pid": pid})["tailgauge.replica"] for pid in (200, 100)] == [
        "gpu-07:8001",
        "gpu-07:8000",
    ]


def test_an_ambiguous_span_is_reported_and_its_engine_is_not_guessed(proc, stamp, caplog):
    proc.add_vllm(100, "chat")
    proc.add_vllm(200, "chat")

    assert stamp(gpus=TWO_GPUS, peer=("127.0.0.1", 50000)) == {"service.name": "chat", "host.name": "gpu-07"}
    assert "2 engines fit it" in caplog.text


@pytest.mark.parametrize(
    "resource", [{"service.name": "code"}, {"k8s.node.name": "gpu-08"}, {"process.pid": 999}]
)
def test_another_programs_spans_do_not_get_the_engines_gpus(proc, stamp, resource):
    proc.add_vllm(100, "chat")

    assert "tailgauge.gpus" not in stamp(resource, {"GPU-a": 101})


def test_declared_gpus_and_replica_win_over_the_config_file_and_discovery(proc, stamp):
    proc.rules = [EngineRule(port=8000, gpus=["GPU-y"])]
    proc.add_vllm(100, "chat")

    stamped = stamp({"tailgauge.gpus": "GPU-z", "tailgauge.replica": "blue"}, {"GPU-a": 101})

    assert (stamped["tailgauge.gpus"], stamped["tailgauge.replica"]) == ("GPU-z", "blue")
    assert proc.find_engines()[0].labels == {"deployment": "chat", "replica": "blue"}


def test_the_config_file_overrides_discovery_for_spans_and_samples_alike(proc, stamp):
    proc.rules = [
        EngineRule(port=9000, deployment="other"),
        EngineRule(port=8001, deployment="code", replica="r1", gpus=["GPU-y"]),
    ]
    proc.add_vllm(100, flags=["--port", "8001"])

    for _ in range(2):
        stamped = stamp({"service.name": "unknown_service"}, {"GPU-a": 101})
        assert [stamped[f"tailgauge.{key}"] for key in ("deployment", "replica", "gpus")] == [
            "code",
            "r1",
            "GPU-y",
        ]
    assert proc.find_engines()[0].labels == {"deployment": "code", "replica": "r1"}


def test_the_config_file_can_name_a_program_that_is_not_a_known_engine(proc, stamp):
    proc.rules = [EngineRule(process="our-own-inference-server", deployment="house")]
    proc.add_process(100, "our-own-inferen", arguments=["our-own-inference-server"])

    assert stamp(gpus={"GPU-a": 100})["tailgauge.gpus"] == "GPU-a"


def test_the_replica_is_the_same_through_shutdown_and_restart(proc, stamp):
    proc.add_vllm(100, "chat")
    while_running = stamp(gpus={"GPU-a": 101})
    proc.end_processes(100, 101)
    last_flush = stamp()
    proc.add_vllm(300, "chat")
    stamp(name="Load model")  # A start-up span comes before the engine has a GPU.

    assert while_running == last_flush == stamp(gpus={"GPU-a": 301})


def test_rays_workers_belong_to_the_engine_in_their_container_and_other_processes_do_not(proc, stamp):
    proc.add_process(100, "ray::ServeRepli", arguments=["ray::ServeReplica"])
    proc.add_process(101, "VLLM::EngineCor", parent=100)
    for pid, name in ((300, "ray::RayWorkerW"), (400, "python"), (500, "ray::RayWorkerW")):
        proc.add_process(pid, name)
    for pid in (100, 300, 400):
        proc.put_in_pod(pid, "chat-0")

    assert (
        stamp({"process.pid": 100}, {"GPU-a": 300, "GPU-b": 400, "GPU-c": 500})["tailgauge.gpus"] == "GPU-a"
    )


def test_mpi_ranks_are_one_engine(proc):
    proc.add_process(100, "mpirun", arguments=["mpirun", "-n", "2", "tritonserver"])
    for pid in (101, 102):
        proc.add_process(pid, "tritonserver", parent=100, arguments=["tritonserver"])

    assert [(engine.kind.name, engine.pids) for engine in proc.find_engines()] == [
        ("triton", {100, 101, 102})
    ]


def test_identical_engines_are_told_apart_by_the_gpus_that_a_span_declares(proc, stamp):
    proc.add_vllm(100)
    proc.add_vllm(200)

    assert stamp({"tailgauge.gpus": "GPU-b"}, TWO_GPUS)["tailgauge.replica"] == "gpu-07/GPU-b"


def test_a_stray_span_does_not_name_an_engine_permanently(proc, stamp):
    proc.add_vllm(100, inner_pid=1)
    proc.add_socket(100, "192.0.2.10", 50000, state="01", pod_ip="192.0.2.10")
    stray = {"service.name": "other", "process.pid": 1}

    assert "tailgauge.gpus" not in stamp(stray, {"GPU-a": 101}, peer=("192.0.2.99", 1))
    stamp(stray, peer=("127.0.0.1", 1))  # From loopback, it passes for the engine's span.
    assert stamp(peer=("192.0.2.10", 50000))["tailgauge.gpus"] == "GPU-a"
    assert proc.find_engines()[0].deployment == "chat"


@pytest.mark.parametrize(
    ("flags", "remaining_spans"),
    [(["--enable-metrics"], 2), (["--enable-mixed-chunk"], 1), (["--enable-mixed"], 1)],
)
def test_sglangs_steps_give_no_gaps_under_mixed_chunks(proc, flags, remaining_spans):
    proc.add_process(100, "python3", arguments=["python3", "-m", "sglang.launch_server", *flags])
    proc.scan()
    spans = export([span(fields={"name": name}) for name in (" Req 1a2b", "tailgauge.token_gaps")])

    SpanStamper("gpu-07", proc.engines).stamp(spans)

    assert count_spans(spans) == remaining_spans


def test_llama_cpps_port_variable_does_not_move_another_engines_port(proc):
    environment = {"LLAMA_ARG_PORT": "9000"}
    proc.rules = [EngineRule(process="llamafile")]
    proc.add_vllm(100, environment=environment)
    proc.add_process(200, "llama-server", arguments=["llama-server"], environment=environment)
    proc.add_process(300, "llamafile", arguments=["llamafile"], environment=environment)
    proc.scan()

    ports_by_kind = {engine.kind.name: engine.ports for engine in proc.engines.list_running()}

    assert ports_by_kind == {"vllm": (8000,), "llama.cpp": (9000,), "other": (9000,)}
