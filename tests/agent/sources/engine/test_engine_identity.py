"""An engine's `model` and `config` labels change with a redeploy, and with nothing else."""

import json
import re
import shlex
from types import SimpleNamespace

import pytest
from starlette.responses import PlainTextResponse

from tailgauge_agent.config import EngineRule
from tailgauge_agent.shared.engines.identity import (
    build_exported_identity,
    build_identity_labels,
    derive_deployment_name,
)
from tailgauge_agent.shared.engines.vllm import CACHE_INFO_SERIES
from tailgauge_agent.sources.engine import endpoints
from tailgauge_agent.sources.engine.endpoints import EngineEndpoint
from tailgauge_agent.sources.prometheus import MetricsPageParser
from tests.support.programs import serving_app

PAGE_WITH_MODEL = 'vllm:num_requests_running{model_name="%s"} 1\n'
JSON_FLAG = """--kv-transfer-config '{"kv_role": "kv_both", "kv_buffer_size": 1}'"""
ARGS = f"/models/llama --max-num-seqs 16 --enforce-eager -tp 2 {JSON_FLAG}"


def build_labels(command_line, page="", version="0.11.0"):
    """Returns the labels of a vLLM with these arguments after `serve`, and this page of metrics."""
    samples = MetricsPageParser(["vllm:num_requests_running", CACHE_INFO_SERIES]).parse(page.encode())
    return build_identity_labels("vllm", shlex.split(command_line), samples, version)


@pytest.mark.parametrize(
    "command_line",
    [
        f"/models/llama {JSON_FLAG} --tensor-parallel-size=2 --enforce-eager --max_num_seqs=16",
        ARGS.replace("/models/llama", "--model /mnt/node-7/llama/"),
        ARGS.replace('"kv_role": "kv_both", "kv_buffer_size": 1', '"kv_buffer_size":1,"kv_role":"kv_both"'),
        ARGS.replace('"kv_role"', '"kv_port": 14579, "kv_ip": "192.0.2.7", "engine_id": "b", "kv_role"'),
        f"{ARGS} --host 192.0.2.7 --port=8001 --data-parallel-rpc-port 9 --dist-init-addr 192.0.2.1:5",
        f"{ARGS} --api-key one two --hf-token=hf_x --ssl-keyfile /etc/key.pem",
        f"{ARGS} --otlp-traces-endpoint grpc://192.0.2.7:14317 --disable-log-requests --log-level debug",
        f"{ARGS} --base-gpu-id 4 --node-rank 1 --data-parallel-rank 3 --seed -1",
    ],
    ids=["spelling", "path", "json order", "json address", "address", "secrets", "telemetry", "placement"],
)
def test_an_identical_replica_has_the_same_config(command_line):
    assert build_labels(command_line)["config"] == build_labels(ARGS)["config"]


def test_each_change_that_can_alter_speed_is_another_config():
    replacements = [("llama", "qwen"), ("16", "32"), ("--enforce-eager", ""), ("both", "producer")]
    added_flags = [
        "--max-num-batched-tokens 512",
        "--max-lora-rank 64",
        "--tokenizer-mode slow",
        "--max-logprobs 5",
        "--max-model-len -1",
        "-O3",
        "--dtype a --dtype b",
        "--dtype b --dtype a",
    ]
    command_lines = [ARGS]
    command_lines += [ARGS.replace(old, new) for old, new in replacements]
    command_lines += [f"{ARGS} {flags}" for flags in added_flags]

    digests = [build_labels(command_line)["config"] for command_line in command_lines]
    digests.append(build_labels(ARGS, version="0.12.0")["config"])

    assert len(set(digests)) == len(digests)


def test_a_model_after_the_flags_is_the_same_config():
    page = PAGE_WITH_MODEL % "org/llama"

    assert build_labels("--port 1 org/llama -tp 2", page) == build_labels("org/llama -tp 2 --port 2", page)


def test_the_caches_settings_count_and_its_measured_size_does_not():
    def build_config(dtype, blocks):
        page = f'{CACHE_INFO_SERIES}{{cache_dtype="{dtype}",num_gpu_blocks="{blocks}"}} 1'
        return build_labels(ARGS, page)["config"]

    assert build_config("auto", 361) == build_config("auto", 364)
    assert build_config("auto", 361) != build_config("fp8", 364)


@pytest.mark.parametrize(
    ("command_line", "exported_models", "model"),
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
def test_the_models_name_has_no_path_and_no_secret(command_line, exported_models, model):
    assert (
        build_labels(command_line, "".join(PAGE_WITH_MODEL % name for name in exported_models)).get("model")
        == model
    )


@pytest.fixture
def server(proc):
    """Serves the pages of the engine on port 8000. `pages` maps a path to its body and status."""
    served = SimpleNamespace(requested_paths=[], pages={"/metrics": (PAGE_WITH_MODEL % "llama", 200)})

    async def respond(scope, receive, send):
        served.requested_paths.append(scope["path"])
        await PlainTextResponse(*served.pages.get(scope["path"], ("", 404)))(scope, receive, send)

    with serving_app(respond) as url:
        proc.rules = [EngineRule(port=8000, metrics_url=f"{url}/metrics")]
        yield served


def find_endpoint(proc):
    return EngineEndpoint(proc.find_engines()[0], proc.procfs)


def test_the_labels_never_change_while_a_process_lives_and_show_no_secret(proc, server):
    server.pages["/version"] = ('{"version": "0.11.0"}', 200)
    proc.add_vllm(100, flags=["--api-key", "hunter2", "--dtype", "bfloat16"])
    endpoint = find_endpoint(proc)
    first = endpoint.read(1000)[0].labels
    server.pages["/metrics"] = (PAGE_WITH_MODEL % "adapter", 200)
    proc.write("100/cmdline", "VLLM::APIServer")
    proc.scan()

    assert endpoint.read(1000)[0].labels == first
    assert first["config"] == build_labels("model --dtype bfloat16", PAGE_WITH_MODEL % "llama")["config"]
    assert re.fullmatch("[0-9a-f]{12}", first["config"])
    assert not re.search("hunter2", str(first))
    assert server.requested_paths.count("/version") == 1


@pytest.mark.parametrize("page", [("", 404), ("<html>", 200), ("[]", 200)])
def test_a_server_without_a_version_still_has_a_config(proc, server, page):
    server.pages["/version"] = page
    proc.add_vllm(100)

    assert (
        find_endpoint(proc).read(1000)[0].labels["config"]
        == build_labels("model", PAGE_WITH_MODEL % "llama", "")["config"]
    )


def test_the_config_waits_for_the_version_if_the_request_for_it_fails(proc, server, monkeypatch):
    monkeypatch.setattr(endpoints, "_VERSION_RETRY_SECONDS", 0)
    server.pages["/version"] = ("", 503)
    proc.add_vllm(100)
    endpoint = find_endpoint(proc)
    early = endpoint.read(1000)[0].labels
    assert (early["model"], "config" in early) == ("llama", False)
    assert "/version" in endpoint.problems["config"]

    server.pages["/version"] = ('{"version": "0.11.0"}', 200)

    assert (
        endpoint.read(1000)[0].labels["config"] == build_labels("model", PAGE_WITH_MODEL % "llama")["config"]
    )
    assert endpoint.problems == {}


@pytest.mark.parametrize("arguments", [["VLLM::APIServer", "", ""], ["python3", "app.py", "--fast"], []])
def test_an_engine_whose_flags_cannot_be_read_has_no_config(proc, server, arguments):
    proc.add_process(100, "python3" if "app.py" in arguments else "VLLM::APIServer", arguments=arguments)
    proc.add_process(101, "VLLM::EngineCor", parent=100)
    endpoint = find_endpoint(proc)

    labels = endpoint.read(1000)[0].labels
    assert (labels["model"], "config" in labels) == ("llama", False)
    assert "command line" in endpoint.problems["config"]


def test_an_mpi_launchers_flags_are_not_taken_for_the_engines(proc):
    engine_command = ["trtllm-serve", "llama", "--tp_size", "2", ""]
    proc.add_process(100, "mpirun", arguments=["mpirun", "-H", "gpu-07", *engine_command])
    proc.add_process(101, "trtllm-serve", parent=100, arguments=engine_command)

    assert proc.find_engines()[0].arguments == ["llama", "--tp_size", "2"]


@pytest.mark.parametrize(
    ("flags", "series", "label"),
    [
        ([], "", "false"),
        (["--speculative_config", "{}"], "", "true"),
        (["--config", "vllm.yaml"], "", None),
        (["--config", "vllm.yaml"], "vllm:spec_decode_num_drafts_total 0", "true"),
    ],
)
def test_speculation_is_labeled_only_where_it_is_known(proc, server, flags, series, label):
    server.pages["/metrics"] = (PAGE_WITH_MODEL % "llama" + series, 200)
    proc.add_vllm(100, flags=flags)

    assert find_endpoint(proc).read(1000)[0].labels.get("speculative") == label


@pytest.mark.parametrize(
    ("kind", "version", "config"),
    [
        ("vllm", "0.11.0", "85403702862f"),
        ("sglang", "1.0.1", "863d490da739"),
        ("sglang", None, "863d490da739"),
    ],
)
def test_the_digest_is_that_of_the_first_release(kind, version, config):
    assert build_identity_labels(kind, shlex.split(ARGS), [], version)["config"] == config


def test_the_settings_show_what_can_alter_speed():
    flags = """ --dtype=bfloat16 --max-model-len 32k -O3 --port 8001 --chat-template /etc/chat.jinja
        --speculative-config '{"model": "/models/draft", "num_speculative_tokens": 3}' -- --seed 1"""
    page = f'{CACHE_INFO_SERIES}{{block_size="16",cache_dtype="fp8",num_gpu_blocks="9"}} 1'

    labels = build_labels(ARGS + flags, page)

    assert labels["version"] == "0.11.0"
    assert json.loads(labels["settings"]) == {
        "--model": "llama",
        "--max-num-seqs": "16",
        "--enforce-eager": "",
        "--tensor-parallel-size": "2",
        "--kv-transfer-config.kv_role": "kv_both",
        "--kv-transfer-config.kv_buffer_size": "1",
        "--dtype": "bfloat16",
        "--max-model-len": "32k",
        "-O3": "",
        "--chat-template": "(hidden)",
        "--speculative-config.model": "draft",
        "--speculative-config.num_speculative_tokens": "3",
        "block_size": "16",
        "cache_dtype": "fp8",
    }


@pytest.mark.parametrize(
    "flags",
    [
        "--api-key hunter2",
        "--api-key --hunter2",
        "--admin-api-key 4242",
        "--new-flag hunter2",
        "--new-flag=1 hunter2",
        "--new-flag 4242424242424242",
        "--new-flag '-hunter2 and more'",
        "--new-flag.hunter2 1",
        "--vault-pin 4242",
        "--redis-pw 4242",
        "--api-tokens 4242",
        "--auth-method hunter2",
        "--credentials-backend hunter2",
        "--session-token 4242",
        """--new-flag '{"hunter2": 1}'""",
        """--model-loader-extra-config '{"method": "hunter2"}'""",
        """--kv-transfer-config '{"kv_connector_extra_config": {"hunter2": 1}, "sk-hunter2": 1}'""",
        """--kv-transfer-config '{"login": "hunter2", "auth": 4242}'""",
        "--kv-transfer-config.login hunter2",
        "--attention-backend redis://:hunter2@cache:6379",
        "--speculative-draft-model-path https://example.com/hunter2",
        "--model 's3://bucket/llama?signature=hunter2'",
        "--lora-modules hunter2=/adapters/a",
    ],
)
def test_no_secret_is_among_the_settings(flags):
    labels = build_labels(f"{ARGS} {flags}", PAGE_WITH_MODEL % "llama")

    assert json.loads(labels["settings"])["--max-num-seqs"] == "16"
    assert not re.search("hunter2|4242", str(labels))


def test_a_prometheus_tells_a_rollout_by_its_image_or_its_cache():
    cache = {"block_size": "16", "num_gpu_blocks": "900", "pod": "chat-0"}
    labels = build_exported_identity("vllm", "/models/llama", "vllm/vllm-openai:v1", cache)

    def find_config(image, **cache_changes):
        return build_exported_identity("vllm", "llama", image, cache | cache_changes).get("config")

    assert (labels["model"], labels["settings"]) == ("llama", '{"block_size":"16"}')
    assert find_config("vllm/vllm-openai:v1", num_gpu_blocks="901", pod="chat-1") == labels["config"]
    assert find_config("vllm/vllm-openai:v2") != labels["config"]
    assert find_config("vllm/vllm-openai:v1", block_size="32") != labels["config"]
    assert find_config(None) is None


@pytest.mark.parametrize(
    ("pod", "namespace", "name"),
    [
        (None, None, "meta-llama/Llama-3.1-8B"),
        ("chat-7d9f8b6c5-x2k4p", "default", "chat"),
        ("llama-3-8b-7d9f8b6c5d-x2k4p", "prod", "prod/llama-3-8b"),
        ("llama-3-0", "prod", "prod/llama-3"),
        ("chat-x2k4p", None, "chat"),
        ("vllm-serve", None, "vllm-serve"),
        (f"{'a' * 52}-7d9f8x2k4p", None, "a" * 52),
    ],
)
def test_a_derived_name_is_the_same_for_all_pods_of_a_workload(pod, namespace, name):
    assert derive_deployment_name("vllm", "meta-llama/Llama-3.1-8B", pod, namespace) == name
