"""The fleet page: every deployment, worst first, and the incidents."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta

from tailgauge.charts import CAUSE_COLOURS
from tailgauge.model.captions import blind_spots
from tailgauge.model.incidents import Incident
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import DeploymentSummary, KnownDeployment, Summary
from tailgauge.model.units import UNKNOWN, counted, format_ratio, format_seconds
from tailgauge_dashboard.cards import (
    incident_cards,
    is_silent,
    redeploy_notes,
    simulated_badge,
    verdict_badge,
)
from tailgauge_dashboard.markup import Html, badge, muted, show, show_each, table, tag
from tailgauge_dashboard.view import View, between, deployment_link, run_page

_HEADINGS = (
    "Deployment",
    "Tail ratio",
    "P50",
    "P99",
    "Of",
    "P99 ÷ P50",
    "TTFT P99",
    "Requests",
    "Last request",
    "Incidents",
)
_VERDICT_ORDER = (Verdict.BREACHED, Verdict.TOO_LITTLE_DATA, Verdict.MET)


def fleet_page() -> None:
    run_page(_draw)


def _draw(view: View) -> None:
    if not view.catalog.deployments:
        show(*_first_steps(view))
        return
    summary = view.client.summary(view.start, view.end)
    incidents = {
        deployment.name: [
            incident for incident in summary.incidents if incident.deployment == deployment.name
        ]
        for deployment in summary.deployments
    }

    def urgency(deployment: DeploymentSummary) -> tuple[bool, int, float]:
        calm = all(incident.end for incident in incidents[deployment.name])
        return calm, _VERDICT_ORDER.index(deployment.verdict), -(deployment.jitter.p99_over_p50 or 0)

    rows = [
        _row(deployment, incidents[deployment.name], view)
        for deployment in sorted(summary.deployments, key=urgency)
    ]
    rows += [
        _row_without_data(known, view) for known in view.catalog.deployments if known.name not in incidents
    ]
    limit = summary.deployments[0].jitter.limit if summary.deployments else None
    rule = f"The rule is P99 ≤ {limit:g} × P50, judged on" if limit else "Verdicts rest on"
    show(
        view.heading("Fleet"),
        tag("p", _headline(summary, view), class_="lead"),
        table(_HEADINGS, rows, numeric=range(2, 9)),
        muted(f"{rule} token gaps where they are recorded, and otherwise on TPOT: each request's mean gap."),
        *redeploy_notes(summary.redeploys),
        *([tag("h2", "Incidents")] if summary.incidents else []),
    )
    show_each(incident_cards(summary.incidents, view))


def _headline(summary: Summary, view: View) -> str:
    if not summary.deployments:
        return "No request ended in this range, so nothing can be judged."
    verdicts = Counter(deployment.verdict for deployment in summary.deployments)
    still_open = sum(incident.end is None for incident in summary.incidents)
    silent = sum(is_silent(deployment, view) for deployment in summary.deployments)
    counts = [f"{verdicts[verdict]} {verdict.label}" for verdict in _VERDICT_ORDER if verdicts[verdict]]
    sentences = [
        f"{counted(still_open, 'incident')} open now." if still_open else "",
        f"{counted(len(summary.incidents), 'incident')} in this range." if summary.incidents else "",
        f"Tail ratio: {', '.join(counts)}.",
        f"{counted(silent, 'deployment')} fell silent." if silent else "",
    ]
    return " ".join(filter(None, sentences))


def _row(deployment: DeploymentSummary, incidents: Sequence[Incident], view: View) -> list[str]:
    tpot, ttft = deployment.jitter_values, deployment.ttft_seconds
    link = deployment_link(
        deployment.name,
        deployment.name,
        view.range_parameters or ({} if view.live else between(view.start, view.end)),
    )
    kinds = Counter((incident.cause, incident.end is None) for incident in incidents)
    found = [
        badge(cause.label + f" ×{count}" * (count > 1) + ", open" * is_open, CAUSE_COLOURS[cause])
        for (cause, is_open), count in kinds.items()
    ]
    none_found: list[str] = ["none found" if deployment.coverage.diagnosed_seconds else "unknown"]
    last = view.ago(deployment.last_request)
    return [
        tag("div", link, " ", simulated_badge(deployment.simulated)),
        verdict_badge(deployment, view),
        format_seconds(tpot.p50 if tpot else None),
        format_seconds(tpot.p99 if tpot else None),
        deployment.jitter.label,
        format_ratio(deployment.jitter.p99_over_p50, deployment.jitter.limit),
        format_seconds(ttft.p99 if ttft else None),
        tag(
            "div",
            f"{deployment.requests:,}",
            muted(f"{deployment.errors:,} failed" if deployment.errors else ""),
        ),
        tag("strong", last) if is_silent(deployment, view) else last,
        tag("div", *(found or none_found), muted("; ".join(blind_spots(deployment)))),
    ]


def _row_without_data(known: KnownDeployment, view: View) -> list[str]:
    last_hour = between(
        max(known.last_request - timedelta(hours=1), known.first_request),
        known.last_request + timedelta(seconds=2),
    )
    name = tag(
        "div", deployment_link(known.name, known.name, last_hour), " ", simulated_badge(known.simulated)
    )
    return [
        name,
        badge("? no data in this range"),
        *[UNKNOWN] * 5,
        "0",
        view.ago(known.last_request),
        "unknown",
    ]


def _first_steps(view: View) -> list[Html]:
    engine = "OTEL_SERVICE_NAME=chat OTEL_EXPORTER_OTLP_TRACES_INSECURE=true \\\n"
    engine += "  vllm serve MODEL --otlp-traces-endpoint grpc://127.0.0.1:14317"
    return [
        tag("h1", "Fleet"),
        tag("p", "No requests have arrived yet, so nothing can be judged.", class_="lead"),
        tag("p", "Start an agent on the engine's node (not needed after tailgauge up --agent):"),
        tag("pre", f"tailgauge-agent run --collector {view.client.url}"),
        tag("p", "Point vLLM at the agent, and send it a request:"),
        tag("pre", engine),
        tag("p", "Or load a recording:"),
        tag("pre", f"tailgauge import FILE... --url {view.client.url}"),
    ]
