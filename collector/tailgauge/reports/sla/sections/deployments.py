"""Builds the sections on deployments: their latency by day, their coverage, and their energy and cost."""

from collections.abc import Sequence

from tailgauge.model.latency.captions import PercentileName, format_percentile
from tailgauge.model.latency.summary import Latency
from tailgauge.model.sla import ReportedDeployment, SlaReport, TrafficSummary
from tailgauge.model.slo.status import format_whole_percent
from tailgauge.reports.sla.blocks import (
    Block,
    HeadingBlock,
    ParagraphBlock,
    ReportSection,
    TableBlock,
    TableColumn,
    TextCell,
    make_introduction,
    make_numeric_column,
    make_row,
    make_truncation_note,
)
from tailgauge.reports.sla.sections.charts import LATENCY_LABELS, build_latency_chart
from tailgauge.reports.sla.sections.objectives import rank_objectives
from tailgauge.reports.sla.wording import UNKNOWN, ReportWording, format_day, format_figure, spell_out_unknown

# These keep the report of a large fleet readable. The spreadsheet formats always have every row.
_MAX_DEPLOYMENT_ROWS = 50
_MAX_DETAILED_DEPLOYMENTS = 4  # These get a chart and a table of their days.
_MAX_DAY_ROWS = 130  # Over all detailed deployments. With more, only their totals are listed.

_WORST_FIRST_DESCRIPTION = "deployments, those with the worst objectives first"
_NO_REQUESTS_TEXT = "No request was recorded in this period."


def build_latency_section(report: SlaReport, wording: ReportWording) -> ReportSection:
    """Shows the worst deployments day by day, and then all of them in one table if there are more."""
    title = "Latency by day"
    deployments = _sort_worst_first(report)
    if not deployments:
        return ReportSection(title, [ParagraphBlock(_NO_REQUESTS_TEXT)])

    note = "Latencies are those of successful requests. Requests during maintenance are included here."
    if any(deployment.traffic.untraced_requests for deployment in deployments):
        note += (
            " Two figures are the bounds that an engine's histogram gives, which may hold failed requests."
        )
    blocks: list[Block] = [make_introduction(note)]
    detailed = deployments[:_MAX_DETAILED_DEPLOYMENTS]
    lists_days = len(detailed) * len(wording.days) <= _MAX_DAY_ROWS
    for deployment in detailed:
        blocks += _build_deployment_details(deployment, wording, lists_days)
    if not lists_days:
        blocks.append(
            ParagraphBlock("The figures of each day are in the XLSX, CSV and JSON files.", is_muted=True)
        )
    if len(detailed) < len(deployments):
        blocks += make_truncation_note(len(detailed), len(deployments), _WORST_FIRST_DESCRIPTION)
        blocks += _build_all_deployments_table(deployments, report, wording)
    return ReportSection(title, blocks)


def build_coverage_section(report: SlaReport, wording: ReportWording) -> ReportSection:
    """Shows how much of each deployment's traffic and time was recorded, the least covered first."""
    title = "Coverage"
    if not report.deployments:
        return ReportSection(title, [ParagraphBlock(_NO_REQUESTS_TEXT)])
    shows_counts = report.tenant is None  # The counts include every tenant's requests.
    headings = ["Coverage"]
    has_metrics = any(deployment.traffic.untraced_requests for deployment in report.deployments)
    if has_metrics:
        headings.append("From\nmetrics")
    if shows_counts:
        headings += ["Spans\nreceived", "Engine's\ncount", "Rejected\nor lost", "Without\na tenant"]
    headings += ["Spans\nchecked", "Time\nmonitored"]
    columns = [
        TableColumn("Deployment", 2.2),
        TableColumn("Measured at"),
        *map(make_numeric_column, headings),
    ]

    deployments = sorted(report.deployments, key=lambda deployment: deployment.coverage.ratio or 0)
    rows = []
    for deployment in deployments[:_MAX_DEPLOYMENT_ROWS]:
        coverage = deployment.coverage
        counts = [coverage.spans, coverage.finished, coverage.lost, deployment.requests_without_tenant]
        rows.append(
            make_row(
                _format_name(deployment, wording),
                UNKNOWN if deployment.measured_at is None else deployment.measured_at.value,
                TextCell(coverage.label, is_bold=True),
                *([format_figure(coverage.untraced)] if has_metrics else ()),
                *(map(format_figure, counts) if shows_counts else ()),
                _format_share(coverage.checked_ratio),
                coverage.monitored_label,
            )
        )
    note = (
        "Coverage is the spans received, over the engine's own count of finished requests. Spans are checked"
        " in the minutes that have such a count. Rejected and lost spans count against it too."
    )
    if has_metrics:
        note += " Requests that the engine's metrics report in time without spans count as covered."
    truncation_note = make_truncation_note(len(rows), len(deployments), "deployments, the least covered")
    return ReportSection(title, [make_introduction(note), TableBlock(columns, rows), *truncation_note])


def build_consumption_section(report: SlaReport, wording: ReportWording) -> ReportSection:
    """Shows each deployment's GPU hours and energy, and its cost if the report has prices."""
    title = "Energy and cost"
    amounts = [
        amount
        for deployment in report.deployments
        for amount in deployment.consumption.model_dump(exclude={"metered_ratio"}).values()
    ]
    if all(amount is None for amount in amounts):
        return ReportSection(
            title, [ParagraphBlock("No figures of energy or cost are available for this report.")]
        )

    note = "For the minutes in which the GPUs were read, idle ones too. Tokens are output tokens."
    headings = ["Tokens metered", "GPU hours", "Energy, kWh", "kWh per million tokens"]
    if report.currency:
        headings += [f"Cost, {report.currency}", f"{report.currency} per million tokens"]
    else:
        note += " No prices apply to this report, so it shows no cost."

    deployments = sorted(report.deployments, key=lambda deployment: -(deployment.consumption.gpu_hours or 0))
    rows = []
    for deployment in deployments[:_MAX_DEPLOYMENT_ROWS]:
        consumption = deployment.consumption
        texts = [
            _format_name(deployment, wording),
            _format_share(consumption.metered_ratio),
            format_figure(consumption.gpu_hours, 1),
            format_figure(consumption.energy_kwh, 1),
            format_figure(consumption.kwh_per_million_tokens, 2),
        ]
        if report.currency:
            texts += [
                format_figure(consumption.cost, 2),
                format_figure(consumption.cost_per_million_tokens, 2),
            ]
        rows.append(make_row(*texts))
    table = TableBlock([TableColumn("Deployment", 2.2), *map(make_numeric_column, headings)], rows)
    truncation_note = make_truncation_note(
        len(rows), len(deployments), "deployments, those with the most GPU hours"
    )
    return ReportSection(title, [make_introduction(note), table, *truncation_note])


def _sort_worst_first(report: SlaReport) -> list[ReportedDeployment]:
    """Sorts the deployments by the rank of their worst objective, and then the busiest first."""
    ranks: dict[str | None, int] = {}
    for rank, objective in rank_objectives(report):
        ranks.setdefault(objective.deployment, rank)
    last_rank = len(report.objectives) + 1
    return sorted(
        report.deployments,
        key=lambda deployment: (ranks.get(deployment.name, last_rank), -deployment.traffic.requests),
    )


def _build_deployment_details(
    deployment: ReportedDeployment, wording: ReportWording, lists_days: bool
) -> list[Block]:
    blocks: list[Block] = [HeadingBlock(_format_name(deployment, wording))]
    if chart := build_latency_chart(deployment, wording.days, wording.previous_period):
        blocks.append(chart)
    rows = [_make_traffic_row(format_day(day.day), day) for day in deployment.days] if lists_days else []
    rows.append(_make_traffic_row(wording.this_period, deployment.traffic, is_bold=True))
    rows.append(_make_traffic_row(wording.previous_period, deployment.previous))
    blocks.append(TableBlock(_list_traffic_columns("Day", 1.5), rows, is_matrix=True))
    return blocks


def _build_all_deployments_table(
    deployments: Sequence[ReportedDeployment], report: SlaReport, wording: ReportWording
) -> list[Block]:
    """Lists each deployment's totals, with those of the range before in small print below them."""
    rows = []
    for deployment in deployments[:_MAX_DEPLOYMENT_ROWS]:
        texts = zip(_format_traffic(deployment.traffic), _format_traffic(deployment.previous), strict=True)
        cells = [TextCell(text, [previous_text] if previous_text else []) for text, previous_text in texts]
        rows.append(make_row(_format_name(deployment, wording), *cells))
    article = "" if report.week else "the "
    note = f"{wording.this_period}, with {article}{wording.previous_period.lower()} in grey below."
    return [
        HeadingBlock("All deployments"),
        make_introduction(note),
        TableBlock(_list_traffic_columns("Deployment", 2.7), rows, is_matrix=True),
        *make_truncation_note(len(rows), len(deployments), _WORST_FIRST_DESCRIPTION),
    ]


def _list_traffic_columns(first_heading: str, first_width: float) -> list[TableColumn]:
    latency_headings = [f"{label}\n{name}" for label in LATENCY_LABELS.values() for name in ("P50", "P99")]
    return [
        TableColumn(first_heading, first_width),
        make_numeric_column("Requests", 1.25),
        *(make_numeric_column(heading, 1.05) for heading in ("Errors", *latency_headings)),
    ]


def _make_traffic_row(label: str, traffic: TrafficSummary | None, is_bold: bool = False) -> list[TextCell]:
    return [TextCell(text, is_bold=is_bold) for text in (label, *_format_traffic(traffic))]


def _format_traffic(traffic: TrafficSummary | None) -> list[str]:
    """Returns the texts for all of `_list_traffic_columns` but the first."""
    if traffic is None or not traffic.requests:
        return ["no data", ""] + ["", ""] * len(LATENCY_LABELS)
    texts = [format_figure(traffic.requests), format_figure(traffic.errors)]
    for metric in LATENCY_LABELS:
        latency = traffic.get_latency(metric)
        texts += [_format_percentile(latency, "p50"), _format_percentile(latency, "p99")]
    return texts


def _format_percentile(latency: Latency | None, name: PercentileName) -> str:
    """Formats a percentile. Bounds get two lines, so that they stay apart from those in the next column."""
    return spell_out_unknown(format_percentile(latency, name)).replace("to ", "to\n")


def _format_name(deployment: ReportedDeployment, wording: ReportWording) -> str:
    return wording.mark_simulated(deployment.name, deployment.simulated)


def _format_share(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else format_whole_percent(ratio)
