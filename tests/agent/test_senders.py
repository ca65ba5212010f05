"""Who may send spans to an agent off loopback, with real processes, exporters and network namespaces."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, nullcontext
from types import SimpleNamespace

import grpc
import httpx
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from tailgauge_agent.credentials import DeniedError
from tailgauge_agent.otlp.messages import Export, scalars
from tailgauge_agent.otlp.over_grpc import SERVICE
from tailgauge_agent.relay.access import SenderGate
from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.sources.connections import ConnectionOwners
from tests.support.exporters import sdk_spans
from tests.support.needs import ROOT, need
from tests.support.payloads import document, export, read_spans, span
from tests.support.programs import (
    ANY_PORTS,
    Program,
    command_line,
    eventually,
    free_port,
    one_line_error,
    run,
    running,
)
from tests.support.receivers import receiver

TOKEN = "the-token-of-the-senders"
NODE_IP = "192.0.2.1"  # Only inside the test's own namespaces.


def recorded_exports(folder):
    path = folder / "spans.otlp.pb.gz"
    data, exports = gzip.decompress(path.read_bytes()) if path.exists() else b"", []
    while data:
        size = int.from_bytes(data[:4])
        exports.append(Export.FromString(data[4 : 4 + size]))
        data = data[4 + size :]
    return exports


def recorded_replicas(folder, deployment):
    replicas = read_spans(*recorded_exports(folder)).requests().replicas.values()
    return [replica for replica in replicas if replica.deployment == deployment]


@contextmanager
def sending_process(folder, service, name="vllm", prefix=()):
    """Yields a function that has the process export a span. Only as `vllm` does it look like an engine."""
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(ROOT / "tests/support/stand_in_engine.py")
    command = [*prefix, sys.executable, folder / name, "serve", f"--port={free_port()}", "--workers=0"]
    environment = {"PYTHONPATH": str(ROOT)} | ({"OTEL_SERVICE_NAME": service} if service else {})
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
        process.stdout.readline()

        def send(url, claims=None):
            print(url, json.dumps(claims or {}), file=process.stdin, flush=True)
            return "SUCCESS" in process.stdout.readline()

        yield send


def endpoints(program):
    """An agent on all addresses is called on loopback, as a pod with the host's network would."""
    urls = program.find(r"(grpc://\S+)"), program.find(r"(http://\S+/v1/traces)\n")
    return [url.replace("0.0.0.0", "127.0.0.1") for url in urls]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exposed")
    (folder / "token").write_text(TOKEN)
    with receiver() as copies:
        flags = ["--host=0.0.0.0", "--node=gpu-07", "--output", folder, "--forward-to", copies.url]
        flags += ["--sender-token-file", folder / "token", "--encrypted-elsewhere"]
        with running(folder, "tailgauge-agent", "record", *ANY_PORTS, *flags) as program:
            grpc_url, http_url = endpoints(program)
            yield SimpleNamespace(program=program, folder=folder, copies=copies, grpc=grpc_url, http=http_url)


def refusals(agent, reason):
    page = httpx.get(agent.http.replace("/v1/traces", "/metrics")).text
    return float(page.partition(f'tailgauge_agent_refused_batches_total{{reason="{reason}"}} ')[2].split()[0])


def test_a_stranger_is_told_what_to_do_and_nothing_of_its_spans_is_kept_or_forwarded(agent):
    reply = httpx.post(agent.http, json=document([span()], {"service.name": "forged"}))
    body = export([span()], {"service.name": "forged"}).SerializeToString()
    channel = grpc.insecure_channel(agent.grpc.removeprefix("grpc://"))
    with channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(f"/{SERVICE}/Export")(body, metadata=[("authorization", "Bearer guess")])
    headers = {"authorization": f"Bearer {TOKEN}"}
    httpx.post(agent.http, json=document([span()], {"service.name": "later"}), headers=headers)
    eventually(lambda: any(b"later" in copy.body for copy in agent.copies.requests))

    assert (reply.status_code, raised.value.code()) == (401, grpc.StatusCode.UNAUTHENTICATED)
    assert all("--sender-token-file" in text for text in (reply.json()["message"], raised.value.details()))
    assert recorded_replicas(agent.folder, "forged") == []
    assert not any(b"forged" in copy.body for copy in agent.copies.requests)
    assert (refusals(agent, "unknown_sender"), refusals(agent, "wrong_token")) == (1, 1)
    assert "Spans were refused. The sender at 127.0.0.1 is no engine or tap" in agent.program.output
    assert "guess" not in agent.program.output


def test_any_program_may_send_with_the_token(agent):
    headers = {"authorization": f"Bearer {TOKEN}"}
    exporters = {
        "over-http": HttpExporter(agent.http, headers=headers),
        "over-grpc": GrpcExporter(agent.grpc.removeprefix("grpc://"), insecure=True, headers=headers),
    }

    for name, exporter in exporters.items():
        assert exporter.export(sdk_spans(1, {"service.name": name})) is SpanExportResult.SUCCESS
        assert len(recorded_replicas(agent.folder, name)) == 1
        exporter.shutdown()


def test_an_engine_that_has_just_started_speaks_only_for_itself(agent, tmp_path):
    place = {"tailgauge.replica": "elsewhere", "k8s.node.name": "gpu-08", "tailgauge.gpus": "GPU-other"}
    with sending_process(tmp_path, "own") as send:
        for url in (agent.grpc, agent.http):
            assert send(url)
            assert not send(url, {"service.name": "victim"})
            assert not send(url, {"tailgauge.deployment": "victim"})
            assert not send(url, {"tailgauge.vantage": "client"})
            assert not send(url, {"tailgauge.source": "canary"})
            assert send(url, place)

    [replica] = recorded_replicas(agent.folder, "own")
    assert (replica.node, replica.name, replica.gpus) == ("gpu-07", "gpu-07", ())
    assert recorded_replicas(agent.folder, "victim") == []
    assert not any(b"victim" in copy.body for copy in agent.copies.requests)
    assert "belongs to the deployment 'own'" in agent.program.output


@pytest.mark.long
@pytest.mark.parametrize("first", ["first", "unknown_service:python"])
def test_an_engine_without_a_name_keeps_its_first_and_cannot_take_anothers(agent, tmp_path, first):
    with sending_process(tmp_path, "named"), sending_process(tmp_path, None) as send:
        names = ("named", first, "second", first)

        assert [send(agent.http, {"service.name": name}) for name in names] == [False, True, False, True]
    assert recorded_replicas(agent.folder, first)


def test_a_tap_on_the_node_needs_no_token_for_its_own_spans(agent, tmp_path):
    own = {"service.name": "tapped", "tailgauge.deployment": "tapped"}
    own |= {"tailgauge.vantage": "client", "tailgauge.source": "tap"}
    call = span(fields={"name": "tailgauge.request"})
    with closing(Spool(tmp_path / "spool.sqlite", 10**6)) as spool:  # The tap sends whatever it finds there.
        for forged in (export([call], own | {"tailgauge.deployment": "victim"}), export([span()], own)):
            spool.put("traces", 1, gzip.compress(forged.SerializeToString()))
    flags = [f"--upstream=http://127.0.0.1:{free_port()}", "--port=0", "--otlp-endpoint", agent.http]
    flags += ["--state-dir", tmp_path]
    with running(
        tmp_path, "tailgauge-agent", "tap", *flags, "--deployment=tapped", "--vantage=client"
    ) as tap:
        httpx.post(tap.find(r"Tap +(\S+) ") + "/v1/completions", json={"model": "m"})
        [replica] = eventually(lambda: recorded_replicas(agent.folder, "tapped"))

    assert (replica.vantage, replica.source) == ("client", "tap")
    assert recorded_replicas(agent.folder, "victim") == []
    assert "is not the one that it was started with" in tap.output


@pytest.mark.parametrize(
    ("address", "agent_port", "namespaces", "refusal"),
    [
        ("192.0.2.10", 0, ["prod"], None),
        ("192.0.2.10", 0, ["staging"], "--sender-namespace"),
        ("192.0.2.10", 14317, [], "no engine or tap"),
        ("127.0.0.1", 0, [], "no engine or tap"),
    ],
    ids=["trusted namespace", "other namespace", "connected to another port", "the pod's own loopback"],
)
def test_a_connection_is_an_engines_only_if_all_of_it_fits(proc, address, agent_port, namespaces, refusal):
    proc.vllm(100, "chat")
    proc.in_pod(100, "chat-0")
    proc.socket(100, address, 50000, state="01", pod_ip="192.0.2.10")  # Its remote port is 0.
    [engine] = proc.found()
    gate = SenderGate(
        ConnectionOwners(proc.procfs, proc.engines.running), proc.engines, lambda: True, None, namespaces
    )

    with pytest.raises(DeniedError, match=refusal) if refusal else nullcontext():
        assert gate.identify("", (address, 50000), agent_port) is engine


@pytest.mark.long
def test_an_engine_outside_the_trusted_namespaces_is_refused(tmp_path):
    flags = ["--host=0.0.0.0", "--output", tmp_path, "--sender-namespace=inference", *ANY_PORTS]
    with (
        running(tmp_path, "tailgauge-agent", "record", *flags) as program,
        sending_process(tmp_path, "a") as send,
    ):
        assert not send(endpoints(program)[1])
        assert "--sender-namespace" in program.output


def test_a_senders_token_is_not_taken_in_clear_text(tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    flags = ["--host=0.0.0.0", "--output", tmp_path, "--sender-token-file", tmp_path / "token", *ANY_PORTS]

    assert "--encrypted-elsewhere" in one_line_error(run("tailgauge-agent", "record", *flags))


@pytest.fixture
def cluster():
    """The commands that enter a node's network namespace and those of its two pods."""
    program = shutil.which("ip")
    names = {role: f"tailgauge-{os.getpid()}-{role}" for role in ("node", "engine", "other")}
    with ExitStack() as stack:
        for name in names.values():
            if not program or subprocess.run([program, "netns", "add", name], capture_output=True).returncode:
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(subprocess.run, [program, "netns", "delete", name], check=True)

        def ip(role, *commands):
            subprocess.run(
                [program, "-n", names[role], "-batch", "-"], input="\n".join(commands), text=True, check=True
            )

        ip("node", "link set lo up", f"address add {NODE_IP}/32 dev lo")
        for role, address in (("engine", "192.0.2.10"), ("other", "192.0.2.20")):
            veth = f"link add {role} type veth peer name eth0 netns {names[role]}"
            ip("node", veth, f"link set {role} up", f"route add {address}/32 dev {role}")
            ip(role, "link set lo up", "link set eth0 up", f"address add {address}/24 dev eth0")
        yield {role: [program, "netns", "exec", name] for role, name in names.items()}


@pytest.mark.long
@pytest.mark.parametrize("may_trace", [True, False])
def test_an_engines_pod_sends_to_its_node_and_no_other_pod_can(cluster, tmp_path, may_trace):
    flags = [f"--host={NODE_IP}", "--node=gpu-07", "--output", tmp_path, *ANY_PORTS]
    limits = [] if may_trace else [need(shutil.which("setpriv"), "setpriv"), "--bounding-set=-sys_ptrace"]
    with ExitStack() as stack:
        output = stack.enter_context((tmp_path / "log").open("w"))
        command = [*cluster["node"], *limits, *command_line("tailgauge-agent", "record", *flags)]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        program = Program(process, tmp_path / "log")
        stack.callback(program.stop)
        urls = endpoints(program)
        engine = stack.enter_context(sending_process(tmp_path, "in-pod", prefix=cluster["engine"]))
        # Without that capability, the agent cannot tell the processes of one pod apart.
        places = ("other", "node", "engine") if may_trace else ("other", "node")
        strangers = [
            stack.enter_context(sending_process(tmp_path, "in-pod", "app", cluster[at])) for at in places
        ]

        assert [engine(url) for url in urls] == [True, True]
        assert [send(url) for send in strangers for url in urls] == [False] * 2 * len(places)

    resources = [scalars(one.resource_spans[0].resource.attributes) for one in recorded_exports(tmp_path)]
    assert [resource["tailgauge.replica"].startswith("gpu-07") for resource in resources] == [True, True]
