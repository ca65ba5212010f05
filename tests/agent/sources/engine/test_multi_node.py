"""The agents on a replica's nodes give its processes the same labels, and no other replica gets those."""

import pytest

from tailgauge_agent.config import EngineRule
from tailgauge_agent.relay.stamper import SpanStamper
from tailgauge_agent.shared.otlp.messages import read_scalar_attributes
from tailgauge_agent.sources.engine.endpoints import EngineMetricsSampler
from tests.support.agent.proc import FakeProc
from tests.support.payloads import export, span

CHAT = {"OTEL_SERVICE_NAME": "chat"}
GROUP = CHAT | {"LWS_LEADER_ADDRESS": "chat-0.chat.prod", "LWS_GROUP_SIZE": "2"}
TWO_NODES = "vllm serve m --nnodes 2 --master-addr 192.0.2.1"
DATA_PARALLEL = "vllm serve m -dp 4 --data-parallel-size-local 2 --data-parallel-address 192.0.2.1"
SGLANG = "python3 -m sglang.launch_server --nnodes 2 --dist-init-addr 192.0.2.1:5000"


@pytest.fixture
def remote(tmp_path):
    """The processes of a second node."""
    return FakeProc(tmp_path / "remote", "gpu-08")


def launch(proc, pid, command, environment=CHAT, parent=1):
    arguments = command.split()
    proc.add_process(pid, arguments[0][:15], parent, arguments=arguments, environment=environment)


def read_replicas(proc):
    """Scan, and return the deployment and the replica of each process that has them, by pid."""
    return {
        int(reading.labels["pid"]): (reading.labels["deployment"], reading.labels.get("replica"))
        for reading in proc.scan()
        if "deployment" in reading.labels
    }


def stamp_replica(proc, gpus=None):
    """Return the replica that a request's span gets on this node."""
    proc.scan(gpus)
    spans = export([span()])
    SpanStamper(proc.node, proc.engines).stamp(spans)
    return read_scalar_attributes(spans.resource_spans[0].resource.attributes).get("tailgauge.replica")


@pytest.mark.parametrize(
    ("head_command", "worker_flags", "environment", "replica"),
    [
        (f"{TWO_NODES} --node-rank 0", "--node-rank 1 --headless", CHAT, "192.0.2.1:29501"),
        (f"{TWO_NODES} --master_port=7000", "-r 1 --headless", CHAT, "192.0.2.1:7000"),
        (DATA_PARALLEL, "--headless --data-parallel-start-rank 2", CHAT, "192.0.2.1:29550"),
        (SGLANG, "--node-rank 1", CHAT, "192.0.2.1:5000"),
        (SGLANG, "--node-rank 1 --dist-init-addr chat-0.chat:5000", GROUP, "chat-0.chat.prod:5000"),
        (TWO_NODES, "--headless", CHAT | {"OTEL_RESOURCE_ATTRIBUTES": "tailgauge.replica=blue"}, "blue"),
    ],
)
def test_a_head_and_its_worker_get_one_name(proc, remote, head_command, worker_flags, environment, replica):
    launch(proc, 100, head_command, environment)
    launch(remote, 200, f"{head_command} {worker_flags}", environment)
    remote.add_process(201, "worker", parent=200)

    assert read_replicas(proc) == {100: ("chat", replica)}
    assert read_replicas(remote) == {200: ("chat", replica), 201: ("chat", replica)}
    assert "remote_worker" not in proc.scan()[0].labels
    assert remote.scan()[0].labels["remote_worker"] == "true"


def test_a_worker_is_not_asked_for_metrics(proc):
    launch(proc, 200, f"{TWO_NODES} --headless")
    sampler = EngineMetricsSampler(proc.procfs, proc.engines, 1000, pytest.fail)

    sampler.sample(proc.find_engines())

    assert sampler.endpoints == {}


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve m -tp 8",
        "vllm serve m --nnodes 1 --master-addr 192.0.2.1",
        "vllm serve m -dp 4 --data-parallel-address 192.0.2.1",
        f"{DATA_PARALLEL} --data-parallel-hybrid-lb",
        f"{DATA_PARALLEL} --data-parallel-start-rank 2",
        f"{DATA_PARALLEL} --data-parallel-rank 1",
    ],
)
def test_a_server_that_stands_alone_keeps_the_name_of_its_node_and_gpu(proc, command):
    launch(
        proc, 100, command, GROUP | {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2"}
    )

    assert stamp_replica(proc, {"GPU-a": 100}) == "gpu-07/GPU-a"


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0", "localhost", "[::1]"])
def test_an_address_that_every_node_has_names_no_replica(proc, host):
    launch(proc, 100, f"vllm serve m --nnodes 2 --master-addr {host}")

    assert stamp_replica(proc) == "gpu-07"


def test_one_host_name_in_two_namespaces_is_two_replicas(proc, remote):
    for node in (proc, remote):
        launch(node, 100, "vllm serve m --nnodes 2 --master-addr head")
        node.put_in_pod(100, "head")
    [log_folder] = (remote.root / "pod-logs").iterdir()
    log_folder.rename(log_folder.with_name(log_folder.name.replace("prod", "staging")))

    assert [stamp_replica(proc), stamp_replica(remote)] == ["prod/head:29501", "staging/head:29501"]


def test_a_head_gets_its_spans_beside_another_replicas_worker(proc):
    launch(proc, 100, TWO_NODES)
    launch(proc, 200, "vllm serve m --nnodes 2 --master-addr 192.0.2.2 --headless")

    assert stamp_replica(proc) == "192.0.2.1:29501"
    assert read_replicas(proc)[200] == ("chat", "192.0.2.2:29501")


def start_ray(proc, environment):
    """Add Ray's daemon, two of vLLM's workers with wiped environments, and another actor."""
    launch(proc, 300, "raylet", environment)
    for pid, name in ((301, "ray::RayWorkerW"), (302, "ray::RayWorkerP"), (303, "ray::Trainer")):
        proc.add_process(pid, name, parent=300)


def test_rays_workers_in_a_leader_worker_set_get_their_leaders_name(proc, remote):
    launch(proc, 100, "vllm serve m -tp 2 -pp 2", GROUP | {"LWS_WORKER_INDEX": "0"})
    start_ray(proc, GROUP | {"LWS_WORKER_INDEX": "0"})
    start_ray(remote, GROUP | {"LWS_WORKER_INDEX": "1"})
    for pid in (100, 300, 301, 302):
        proc.put_in_pod(pid, "chat-0")

    assert read_replicas(proc) == dict.fromkeys([100, 301, 302], ("chat", "chat-0.chat.prod"))
    assert read_replicas(remote) == dict.fromkeys([301, 302], ("chat", "chat-0.chat.prod"))
    assert [len(node.find_engines()) for node in (proc, remote)] == [1, 1]


def test_rays_workers_elsewhere_belong_to_a_replica_only_if_it_is_declared(proc, remote):
    start_ray(proc, CHAT)
    start_ray(remote, {})
    remote.rules = [EngineRule(process="ray::RayWorkerWrapper", deployment="chat", replica="blue")]

    assert read_replicas(proc) == {}
    assert [worker.root_process.pid for worker in proc.engines.unassigned_workers] == [301, 302]
    assert read_replicas(remote) == {301: ("chat", "blue")}


@pytest.mark.parametrize(
    ("job", "replica"),
    [
        ({"SLURM_JOB_ID": "71", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2"}, "slurm-71.0"),
        ({"PMIX_NAMESPACE": "93", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "mpi-93"),
    ],
)
def test_tensorrt_llms_ranks_get_the_name_of_their_job(proc, remote, job, replica):
    launch(proc, 90, "trtllm-llmapi-launch trtllm-serve m", CHAT | job | {"SLURM_PROCID": "0"})
    launch(proc, 100, "trtllm-serve m", parent=90)
    launch(proc, 101, "python3 -m tensorrt_llm.llmapi.mgmn_leader_node", CHAT | job, parent=90)
    for pid in (200, 201):
        launch(remote, pid, "python3 -m tensorrt_llm.llmapi.mgmn_worker_node", CHAT | job)

    assert stamp_replica(proc, {"GPU-a": 101}) == replica
    assert [(engine.pids, engine.gpus) for engine in proc.find_engines()] == [({100, 101}, {"GPU-a"})]
    assert read_replicas(remote) == dict.fromkeys([200, 201], ("chat", replica))


@pytest.mark.parametrize(("command", "replica"), [("m", "mpi-93"), ("disaggregated_mpi_worker", None)])
def test_servers_that_mpi_starts_without_the_first_rank_are_workers(proc, command, replica):
    job = {"PMIX_NAMESPACE": "93", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    launch(proc, 90, "orted", {})
    launch(proc, 100, f"trtllm-serve {command}", job | {"OMPI_COMM_WORLD_RANK": "1"}, parent=90)

    assert [(engine.replica, engine.is_worker) for engine in proc.find_engines()] == [
        (replica, bool(replica))
    ]


def test_a_process_gets_the_rank_in_its_title_or_its_parents(proc):
    launch(proc, 100, "vllm serve m -dp 2")
    launch(proc, 101, "VLLM::EngineCore_DP0", parent=100)
    launch(proc, 102, "VLLM::EngineCore_DP1", parent=100)
    launch(proc, 103, "VLLM::Worker_TP0", parent=102)
    launch(proc, 104, "VLLM::DPCoordinator", parent=100)
    launch(proc, 200, "sglang::scheduler_DP12_TP3")

    assert [reading.labels.get("rank") for reading in proc.scan()] == [None, "0", "1", "1", None, "12"]
