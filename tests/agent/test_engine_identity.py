import re
import shlex
from types import SimpleNamespace

import pytest
from starlette.responses import PlainTextResponse

from tailgauge_agent.config import EngineRule
from tailgauge_agent.sources import engine_endpoints
from tailgauge_agent.sources.engine_endpoints import Endpoint
from tailgauge_agent.sources.engine_identity import CACHE_INFO, identity_labels
from tailgauge_agent.sources.prometheus import Filter
from tests.support.programs import serving_app

RUNNING = 'vllm:num_requests_running{model_name="%s"} 1\n'
TRANSFER = """--kv-transfer-config '{"kv_role": "kv_both", "kv_buffer_size": 1}'"""
USUAL = f"/models/llama --max-num-seqs 16 --enforce-eager -tp 2 {TRANSFER}"


def labels(command_line, page="", version="0.11.0"):
    samples = Filter(["vllm:num_requests_running", CACHE_INFO]).samples(page.encode())
    return identity_labels("vllm", shlex.split(command_line), samples, version)


@pytest.mark.parametrize(
    "command_line",
    [
        f"/models/llama {TRANSFER} --tensor-parallel-size=2 --enforce-eager --max_num_seqs=16",
        USUAL.replace("/models/llama", "--model /mnt/node-7/llama/"),
        USUAL.replace('"kv_role": "kv_both", "kv_buffer_size": 1', '"kv_buffer_size":1,"kv_role":"kv_both"'),
        USUAL.replace('"kv_role"', '"kv_port": 14579, "kv_ip": "192.0.2.7", "engine_id": "b", "kv_role"'),
        f"{USUAL} --host 192.0.2.7 --port=8001 --data-parallel-rpc-port 9 --dist-init-addr 192.0.2.1:5",
        f"{USUAL} --api-key one two --hf-token=hf_x --ssl-keyfile /etc/key.pem",
        f"{USUAL} --otlp-traces-endpoint grpc://192.0.2.7:14317 --disable-log-requests --log-level debug",
        f"{USUAL} --base-gpu-id 4 --node-rank 1 --data-parallel-rank 3 --seed -1",
    ],
    ids=["spelling", "path", "json order", "json address", "address", "secrets", "telemetry", "placement"],
)
def test_an_identical_replica_has_the_same_config(command_line):
    assert labels(command_line)["config"] == labels(USUAL)["config"]


def test_each_change_that_can_alter_speed_is_another_config():
    changed = [
        USUAL,
        *(
            USUAL.replace(old, new)
            for old, new in (("llama", "qwen"), ("16", "32"), ("--enforce-eager", ""), ("both", "producer"))
        ),
        *(
            f"{USUAL} {more}"
            for more in (
                *("--max-num-batched-tokens 512", "--max-lora-rank 64", "--tokenizer-mode slow"),
                *("--max-logprobs 5", "--max-model-len -1", "-O3", "--dtype a --dtype b"),
                "--dtype b --dtype a",
            )
        ),
    ]
    digests = [labels(one)["config"] for one in changed] + [labels(USUAL, version="0.12.0")["config"]]

    assert len(set(digests)) == len(digests)


def test_a_model_after_the_flags_is_the_same_config():
    page = RUNNING % "org/llama"

    assert labels("--port 1 org/llama -tp 2", page) == labels("org/llama -tp 2 --port 2", page)


def test_the_caches_settings_count_and_its_measured_size_does_not():
    first, restarted, changed = (
        labels(USUAL, f'{CACHE_INFO}{{cache_dtype="{dtype}",num_gpu_blocks="{blocks}"}} 1')["config"]
        for dtype, blocks in (("auto", 364), ("auto", 361), ("fp8", 364))
    )

    assert first == restarted != changed


@pytest.mark.parametrize(
    ("command_line", "exported", "model"),
    [
        ("/models/llama", ["chat"], "chat"),
        ("", ["/home/ann/models/llama/"], "llama"),
        ("", ["meta-llama/Llama-3.1-8B"], "meta-llama/Llama-3.1-8B"),
        ("./llama", ["undefined"], "llama"),
        ("llama", ["one", "another"], "llama"),
        ("/models/llama --served-model-name chat other", [], "chat"),
        ("--model-path=s3://me:hunter2@bucket/llama?signature=a/b", [], "llama"),
        ("https://me:hunter2@store", [], "store"),
        ("-m private/smol.gguf", [], "smol.gguf"),
        ("--api-key hunter2 hunter3", [], None),
    ],
)
def test_the_models_name_has_no_path_and_no_secret(command_line, exported, model):
    assert labels(command_line, "".join(RUNNING % name for name in exported)).get("model") == model


@pytest.fixture
def server(proc):
    served = SimpleNamespace(asked=[], pages={"/metrics": (RUNNING % "llama", 200)})

    async def answer(scope, receive, send):
        served.asked.append(scope["path"])
        await PlainTextResponse(*served.pages.get(scope["path"], ("", 404)))(scope, receive, send)

    with serving_app(answer) as url:
        proc.rules = [EngineRule(port=8000, metrics_url=f"{url}/metrics")]
        yield served


def endpoint_of(proc):
    return Endpoint(proc.found()[0], proc.procfs)


def test_the_labels_hold_for_a_processs_life_and_carry_no_arguments(proc, server):
    server.pages["/version"] = ('{"version": "0.11.0"}', 200)
    proc.vllm(100, flags=["--api-key", "hunter2", "--dtype", "bfloat16"])
    endpoint = endpoint_of(proc)
    first = endpoint.read(1000).labels
    server.pages["/metrics"] = (RUNNING % "adapter", 200)
    proc.write("100/cmdline", "VLLM::APIServer")
    proc.scan()

    assert endpoint.read(1000).labels == first
    assert first["config"] == labels("model --dtype bfloat16", RUNNING % "llama")["config"]
    assert re.fullmatch("[0-9a-f]{12}", first["config"])
    assert not re.search("hunter2|bfloat16", str(first))
    assert server.asked.count("/version") == 1


@pytest.mark.parametrize("page", [("", 404), ("<html>", 200), ("[]", 200)])
def test_a_server_without_a_version_still_has_a_config(proc, server, page):
    server.pages["/version"] = page
    proc.vllm(100)

    assert endpoint_of(proc).read(1000).labels["config"] == labels("model", RUNNING % "llama", "")["config"]


def test_the_config_waits_for_a_version_that_failed_to_come(proc, server, monkeypatch):
    monkeypatch.setattr(engine_endpoints, "_VERSION_RETRY_SECONDS", 0)
    server.pages["/version"] = ("", 503)
    proc.vllm(100)
    endpoint = endpoint_of(proc)
    early = endpoint.read(1000).labels
    assert (early["model"], "config" in early) == ("llama", False)
    assert "/version" in endpoint.problems["config"]

    server.pages["/version"] = ('{"version": "0.11.0"}', 200)

    assert endpoint.read(1000).labels["config"] == labels("model", RUNNING % "llama")["config"]
    assert endpoint.problems == {}


@pytest.mark.parametrize("arguments", [["VLLM::APIServer", "", ""], ["python3", "app.py", "--fast"], []])
def test_flags_that_cannot_be_read_are_no_config(proc, server, arguments):
    proc.process(100, "python3" if "app.py" in arguments else "VLLM::APIServer", arguments=arguments)
    proc.process(101, "VLLM::EngineCor", parent=100)
    endpoint = endpoint_of(proc)

    found = endpoint.read(1000).labels
    assert (found["model"], "config" in found) == ("llama", False)
    assert "command line" in endpoint.problems["config"]


def test_an_mpi_launchers_own_flags_are_not_the_engines(proc):
    engine = ["trtllm-serve", "llama", "--tp_size", "2", ""]
    proc.process(100, "mpirun", arguments=["mpirun", "-H", "gpu-07", *engine])
    proc.process(101, "trtllm-serve", parent=100, arguments=engine)

    assert proc.found()[0].arguments == ["llama", "--tp_size", "2"]
