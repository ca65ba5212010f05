"""The set-up page: a live checklist, and the commands for each engine."""

from typing import NamedTuple

from tailgauge.charts.colours import AMBER, GREEN, GREY, RED
from tailgauge.model.pages.setup import Check, Checked, Progress, SetupPage
from tailgauge_agent.protocol import AGENT_GRPC_PORT, AGENT_HTTP_PORT
from tailgauge_agent.urls import is_loopback
from tailgauge_dashboard.login.visitors import settings
from tailgauge_dashboard.parts.cards import simulated_badge
from tailgauge_dashboard.parts.controls import choice, form
from tailgauge_dashboard.parts.frame import REFRESH_SECONDS, Frame
from tailgauge_dashboard.parts.markup import Html, badge, lead, link, muted, section, show, tag, with_code
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import View


class Engine(NamedTuple):
    title: str
    commands: str
    advice: str


_GRPC, _HTTP = f"127.0.0.1:{AGENT_GRPC_PORT}", f"http://127.0.0.1:{AGENT_HTTP_PORT}"
_NAMED = "OTEL_SERVICE_NAME=chat OTEL_TRACES_SAMPLER=always_on"
_TAP = "tailgauge-agent tap --deployment chat --upstream"
_TO_THE_TAP = "Point your clients at the tap, on port 14319. It also records token gaps and failures."
_ENGINES = {
    "vllm": Engine(
        "vLLM",
        "pip install opentelemetry-sdk opentelemetry-exporter-otlp opentelemetry-semantic-conventions-ai\n"
        "pip install --no-deps ./agents\n"
        f"{_NAMED} \\\n  OTEL_EXPORTER_OTLP_TRACES_INSECURE=true TAILGAUGE_TOKEN_GAPS=1 \\\n"
        f"  vllm serve MODEL --otlp-traces-endpoint grpc://{_GRPC} \\\n"
        "  --middleware tailgauge_agent.taps.vllm_plugin.Attach",
        "Run these in vLLM's own environment, from a checkout of tailgauge. The second line installs the"
        " plugin for token gaps, which takes vLLM 0.11 or later.",
    ),
    "sglang": Engine(
        "SGLang",
        f"{_NAMED} SGLANG_OTLP_EXPORTER_MAX_EXPORT_BATCH_SIZE=512 \\\n"
        "  python -m sglang.launch_server --model-path MODEL --enable-metrics \\\n"
        f"  --enable-trace --otlp-traces-endpoint {_GRPC}",
        "Its step spans give token gaps.",
    ),
    "tensorrt-llm": Engine(
        "TensorRT-LLM",
        "echo 'return_perf_metrics: true' > tailgauge.yaml\n"
        f"{_NAMED} \\\n  trtllm-serve MODEL --extra_llm_api_options tailgauge.yaml \\\n"
        f"  --otlp_traces_endpoint http://{_GRPC}",
        f"For token gaps, add the tap: `{_TAP} http://127.0.0.1:8000`.",
    ),
    "triton": Engine(
        "Triton",
        "tritonserver --model-repository MODELS \\\n"
        "  --trace-config mode=opentelemetry --trace-config level=TIMESTAMPS --trace-config rate=1 \\\n"
        f"  --trace-config opentelemetry,url={_HTTP}/v1/traces \\\n"
        "  --trace-config opentelemetry,resource=service.name=chat",
        "Its spans have only queue and end-to-end time. For tokens, put the tap before its OpenAI frontend.",
    ),
    "dynamo": Engine(
        "Dynamo",
        f"export {_NAMED} \\\n  OTEL_EXPORT_ENABLED=true DYN_LOGGING_JSONL=true \\\n"
        f"  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=http://{_GRPC}",
        "Set these for the frontend and for each worker. An agent off loopback does not know the frontend:"
        " send its spans to the collector, with an ingest token.",
    ),
    "ollama": Engine("Ollama", f"{_TAP} http://127.0.0.1:11434", _TO_THE_TAP),
    "llama-server": Engine(
        "llama.cpp", f"llama-server --model MODEL.gguf --metrics &\n{_TAP} http://127.0.0.1:8080", _TO_THE_TAP
    ),
    "other": Engine("Any OpenAI-compatible endpoint", f"{_TAP} https://ENDPOINT/v1", _TO_THE_TAP),
    "gateway": Engine(
        "A gateway or client with OpenTelemetry",
        f"export OTEL_RESOURCE_ATTRIBUTES=tailgauge.deployment=chat \\\n"
        f"  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={_HTTP}/v1/traces",
        "For LiteLLM, Envoy AI Gateway, OpenInference and OpenLLMetry. An agent off loopback refuses them"
        " without its senders' token, so in a cluster send to the collector, with an ingest token.",
    ),
}
_BADGES = {
    Progress.DONE: badge("✓ done", GREEN),
    Progress.PARTLY: badge("◐ partly", AMBER),
    Progress.MISSING: badge("✕ missing", RED),
    Progress.WAITING: badge("… waiting", GREY),
}
_MOST_DEPLOYMENTS = 20


def page() -> None:
    Frame("setup", ranged=False).part(draw)


def draw(view: View) -> None:
    found = view.client.page(SetupPage, "setup", {})
    told = (
        found.headline
        if view.catalog.deployments
        else "No requests have arrived yet, so nothing can be judged."
    )
    engine = _ENGINES.get(view.address.get("engine") or "", _ENGINES["vllm"])
    engines = choice(
        "Engine",
        "engine",
        {key: one.title for key, one in _ENGINES.items()},
        next(key for key, one in _ENGINES.items() if one is engine),
    )
    url, token = settings().collector_url or view.client.url, " --token-file FILE" * settings().login
    if token and url.startswith("http://") and not is_loopback(url):
        token += " --encrypted-elsewhere"  # Such a collector runs only where its operator has stated this.
    show(tag("h1", "Set-up"), muted(f"Checked every {REFRESH_SECONDS} s."), lead(told), _checklist(found))
    show(
        section("1. Start an agent on the engine's node"),
        tag("pre", f"pip install ./agents\ntailgauge-agent run --collector {url}{token}"),
        muted(
            with_code(
                "`tailgauge up --agent` does this on the collector's own machine. For another, start the"
                " collector with `--host`, `--tls-cert` and `--tls-key`, and give that address here."
                " The agent then needs a token, which `tailgauge token create nodes --role ingest > FILE`"
                " makes, and `--ca-file` if the certificate is from a private authority."
            )
        ),
        section("2. Connect the engine"),
        form(view.address, engines),
        tag("pre", engine.commands),
        muted(with_code(engine.advice)),
        section("Or load a recording"),
        tag("pre", f"tailgauge import FILE... --url {url}{token}"),
    )
    if len(found.deployments) > 1:
        show(section("By deployment"), _deployments(found, view))


def _checklist(found: SetupPage) -> Html:
    def finding(one: Check) -> Html:
        return tag("div", one.finding, "" if one.progress is Progress.DONE else muted(with_code(one.mend)))

    columns: list[Column[Check]] = [
        Column("Step", lambda one: tag("strong", one.title)),
        Column("State", lambda one: _BADGES[one.progress]),
        Column("What was found, and how to mend it", finding),
    ]
    return table("checklist", found.checks, columns, Check.model_dump)


def _deployments(found: SetupPage, view: View) -> Html:
    def name(one: Checked) -> Html:
        title = link(one.deployment, view.address.to("deployment", {"name": one.deployment}))
        return tag("div", title, " ", simulated_badge(one.simulated))

    def column(at: int, check: Check) -> Column[Checked]:
        return Column(
            check.title,
            lambda one: tag("span", _BADGES[one.checks[at].progress], title=one.checks[at].finding),
        )

    def record(one: Checked) -> dict[str, object]:
        return {
            "deployment": one.deployment,
            **{each.title: each.progress for each in one.checks},
            "simulated": one.simulated,
        }

    columns = [
        Column("Deployment", name),
        *(column(*pair) for pair in enumerate(found.deployments[0].checks)),
    ]
    return table(
        "set-up by deployment", found.deployments, columns, record, (_MOST_DEPLOYMENTS, view.address)
    )
