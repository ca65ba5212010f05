"""The set-up page: a live checklist of what is connected, and the commands for each further step."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from tailgauge.charts.colors import AMBER, GRAY, GREEN, RED
from tailgauge.model.pages.setup import DeploymentChecks, SetupCheck, SetupPage, SetupProgress, SetupStep
from tailgauge_agent.shared.engines.instructions import (
    AGENT_HTTP_URL,
    TAP_ADVICE,
    TAP_COMMAND,
    SetupInstructions,
)
from tailgauge_agent.shared.engines.registry import ENGINES
from tailgauge_agent.shared.http_client import is_loopback_url
from tailgauge_dashboard.components.cards import render_name_cell
from tailgauge_dashboard.components.context import PageContext
from tailgauge_dashboard.components.forms import select_field, url_form
from tailgauge_dashboard.components.layout import REFRESH_SECONDS, PageLayout
from tailgauge_dashboard.components.markup import (
    Html,
    badge,
    draw,
    lead,
    link,
    muted,
    section,
    tag,
    text_with_code,
)
from tailgauge_dashboard.components.tables import CsvRecord, HtmlColumn, RowLimit, render_table
from tailgauge_dashboard.settings import get_settings

# By the value of the URL's parameter `engine`. Each engine declares its instructions in its module.
_INSTRUCTIONS = {
    **{engine.setup.page_key or engine.name: engine.setup for engine in ENGINES if engine.setup},
    "other": SetupInstructions(
        title="Any OpenAI-compatible endpoint",
        commands=f"{TAP_COMMAND} https://ENDPOINT/v1",
        advice=TAP_ADVICE,
    ),
    "gateway": SetupInstructions(
        title="A gateway or client with OpenTelemetry",
        commands=(
            "export OTEL_RESOURCE_ATTRIBUTES=tailgauge.deployment=chat \\\n"
            f"  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={AGENT_HTTP_URL}/v1/traces"
        ),
        advice=(
            "For LiteLLM, Envoy AI Gateway, OpenInference and OpenLLMetry. An agent off loopback refuses them"
            " without its senders' token, so in a cluster send to the collector, with an ingest token."
        ),
    ),
}
_DEFAULT_ENGINE = "vllm"
_EXAMPLE_PROMETHEUS_URL = "http://127.0.0.1:9090"
_PROMETHEUS_ADVICE = (
    "The command loads last week. With the two lines in the file of `--config`, the collector keeps reading."
    " Use the address of the Prometheus that scrapes your vLLM, SGLang or TensorRT-LLM."
)
_EXAMPLE_DEPLOYMENT = "chat"  # As the engines' instructions have it.
_NAME_ADVICE = f"In place of `{_EXAMPLE_DEPLOYMENT}`, give the name that the deployment has here."
_TOKEN_GAPS_ADVICE = (
    "The commands above for vLLM and SGLang already record every pause between two tokens."
    " For any other engine, point its clients at the tap."
)
_AGENT_ADVICE = (
    "`tailgauge up --agent` does this on the collector's own machine. For another, start the"
    " collector with `--host`, `--tls-cert` and `--tls-key`, and give that address here."
    " The agent then needs a token, which `tailgauge token create nodes --role ingest > FILE`"
    " makes, and `--ca-file` if the certificate is from a private authority."
)
_PROGRESS_BADGES = {
    SetupProgress.DONE: badge("✓ done", GREEN),
    SetupProgress.PARTLY: badge("◐ partly", AMBER),
    SetupProgress.MISSING: badge("✕ missing", RED),
    SetupProgress.UNUSED: badge("○ not set up", GRAY),
    SetupProgress.WAITING: badge("… waiting", GRAY),
}
_MAX_DEPLOYMENT_ROWS = 20


def draw_page() -> None:
    PageLayout("setup", has_range=False).draw_part(draw_setup)


def draw_setup(context: PageContext) -> None:
    """Draws the page's content. The fleet page shows it too, until the first request has arrived."""
    page = context.client.get_page(SetupPage, "setup", {})
    has_requests = bool(context.catalog.deployments)
    headline = page.headline if has_requests else "No requests have arrived yet, so nothing can be judged."
    draw(
        tag("h1", "Set-up"),
        muted(f"Each step is useful without the next. Checked every {REFRESH_SECONDS} s."),
        lead(headline),
        _render_checklist(page),
    )
    draw(*_render_instructions(context, [row.deployment for row in page.deployments]))
    if len(page.deployments) > 1:
        draw(section("By deployment"), _render_deployment_table(page, context))


def _render_instructions(context: PageContext, deployments: Sequence[str]) -> list[Html]:
    engine = context.url.get("engine") or ""
    if engine not in _INSTRUCTIONS:
        engine = _DEFAULT_ENGINE
    engine_titles = {key: instructions.title for key, instructions in _INSTRUCTIONS.items()}
    collector_arguments = _format_collector_arguments(context)
    # With another name, the commands would rename the deployment, or start a second one beside it.
    name = shlex.quote(deployments[0]) if len(deployments) == 1 else _EXAMPLE_DEPLOYMENT
    name_advice = _NAME_ADVICE if len(deployments) > 1 else ""
    return [
        section("1. Read your Prometheus"),
        tag(
            "pre",
            f"tailgauge import --prometheus {_EXAMPLE_PROMETHEUS_URL} --last 7d --url {collector_arguments}",
        ),
        tag("pre", f'[[prometheus]]\nurl = "{_EXAMPLE_PROMETHEUS_URL}"'),
        muted(text_with_code(_PROMETHEUS_ADVICE)),
        section("2. Start an agent on each engine's node"),
        tag("pre", f"pip install ./agents\ntailgauge-agent run --collector {collector_arguments}"),
        muted(text_with_code(_AGENT_ADVICE)),
        section("3. Send spans"),
        url_form(context.url, select_field("Engine", "engine", engine_titles, engine)),
        tag("pre", _INSTRUCTIONS[engine].commands.replace(_EXAMPLE_DEPLOYMENT, name)),
        muted(text_with_code(f"{_INSTRUCTIONS[engine].advice} {name_advice}")),
        section("4. Record token gaps"),
        tag("pre", f"{TAP_COMMAND} http://127.0.0.1:8000/v1".replace(_EXAMPLE_DEPLOYMENT, name)),
        muted(text_with_code(f"{_TOKEN_GAPS_ADVICE} {name_advice}")),
        section("Or load a recording"),
        tag("pre", f"tailgauge import FILE... --url {collector_arguments}"),
    ]


def _format_collector_arguments(context: PageContext) -> str:
    """Returns the collector's URL, followed by the flags that a command needs to reach it."""
    settings = get_settings()
    url = settings.collector_url or context.client.url
    if not settings.login:
        return url
    if url.startswith("http://") and not is_loopback_url(url):
        # Such a collector runs only if its operator has stated that something else encrypts the traffic.
        return f"{url} --token-file FILE --encrypted-elsewhere"
    return f"{url} --token-file FILE"


class _ChecklistRow(NamedTuple):
    step_number: int
    step: SetupStep
    check: SetupCheck


def _render_checklist(page: SetupPage) -> Html:
    def render_step(row: _ChecklistRow) -> Html | str:
        if row.check is not row.step.checks[0]:
            return ""
        return tag("div", tag("strong", f"{row.step_number}. {row.step.title}"), muted(row.step.benefit))

    def render_finding(row: _ChecklistRow) -> Html:
        # The fix for a check that waits is in the check that it waits for.
        needs_fix = row.check.progress not in (SetupProgress.DONE, SetupProgress.WAITING)
        return tag("div", row.check.finding, muted(text_with_code(row.check.fix)) if needs_fix else "")

    def to_csv_record(row: _ChecklistRow) -> CsvRecord:
        check = row.check
        record = {"title": check.title, "progress": check.progress, "finding": check.finding}
        return {**record, "mend": check.fix, "step": row.step.title}

    rows = [
        _ChecklistRow(number, step, check)
        for number, step in enumerate(page.steps, 1)
        for check in step.checks
    ]
    columns: list[HtmlColumn[_ChecklistRow]] = [
        HtmlColumn("Step, and what it adds", render_step),
        HtmlColumn("Check", lambda row: row.check.title),
        HtmlColumn("State", lambda row: _PROGRESS_BADGES[row.check.progress]),
        HtmlColumn("What was found, and what to do", render_finding),
    ]
    return render_table("checklist", rows, columns, to_csv_record)


def _render_deployment_table(page: SetupPage, context: PageContext) -> Html:
    """Returns a table with a row for each deployment and a column for each check."""

    def render_name(row: DeploymentChecks) -> Html:
        name_link = link(row.deployment, context.url.link_to("deployment", {"name": row.deployment}))
        return render_name_cell(name_link, row.simulated)

    def make_check_column(index: int, title: str) -> HtmlColumn[DeploymentChecks]:
        def render_progress(row: DeploymentChecks) -> Html:
            check = row.checks[index]
            return tag("span", _PROGRESS_BADGES[check.progress], title=check.finding)

        return HtmlColumn(title, render_progress)

    def to_csv_record(row: DeploymentChecks) -> CsvRecord:
        progress_by_check = {check.title: check.progress for check in row.checks}
        return {"deployment": row.deployment, **progress_by_check, "simulated": row.simulated}

    columns = [HtmlColumn("Deployment", render_name)]
    columns += [
        make_check_column(index, check.title) for index, check in enumerate(page.deployments[0].checks)
    ]
    limit = RowLimit(_MAX_DEPLOYMENT_ROWS, context.url)
    return render_table("set-up by deployment", page.deployments, columns, to_csv_record, limit)
