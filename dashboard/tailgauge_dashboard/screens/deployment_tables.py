"""The deployment page's tables: its replicas side by side, and the percentiles of each latency."""

from typing import NamedTuple

from tailgauge.charts.latency import find_sparkline_top_seconds, make_sparkline_url
from tailgauge.model.captions import describe_latency_source, describe_request_count
from tailgauge.model.latency.captions import PERCENTILE_NAMES, PercentileName, format_mean, format_percentile
from tailgauge.model.latency.summary import DeploymentSummary, Latency, ViewSummary
from tailgauge.model.pages.deployment import DeploymentLatencies, ReplicaRow
from tailgauge.model.units import UNKNOWN, format_count, format_seconds
from tailgauge_dashboard.components.context import PageContext
from tailgauge_dashboard.components.figures import render_sparkline
from tailgauge_dashboard.components.latency_records import build_latency_record
from tailgauge_dashboard.components.markup import Html, capitalize, link, muted, tag
from tailgauge_dashboard.components.tables import (
    CsvRecord,
    HtmlColumn,
    RowLimit,
    format_optional,
    render_table,
)

_MAX_REPLICA_ROWS = 16


class _LatencyRow(NamedTuple):
    label: str
    percentiles: Latency | None


def render_replica_table(
    rows: list[ReplicaRow], latencies: DeploymentLatencies, context: PageContext
) -> Html:
    """Returns a table with a row for each replica, whose name filters the page to that replica."""
    url = context.url
    # All the sparklines share one scale, so that the replicas can be compared at a glance.
    top_seconds = find_sparkline_top_seconds(window for row in rows for window in row.windows)

    def render_name(row: ReplicaRow) -> Html:
        gpus_link = muted(link("its GPUs", url.link_to("gpus", {"node": row.node}))) if row.node else ""
        return tag("div", link(row.replica, url.link_here({"replica": row.replica})), gpus_link)

    def render_trend(row: ReplicaRow) -> Html:
        description = f"P50 to P99, on a scale up to {format_seconds(top_seconds)} for all"
        return render_sparkline(
            make_sparkline_url(row.windows, context.make_axis(), top_seconds), description
        )

    def to_csv_record(row: ReplicaRow) -> CsvRecord:
        record = row.model_dump(exclude={"seconds", "ttft_seconds", "windows"})
        latency = build_latency_record(row.seconds, prefix=f"{latencies.metric}_")
        latency |= build_latency_record(row.ttft_seconds, ["p99"], "ttft_")
        for name in (*(f"{latencies.metric}_{name}" for name in PERCENTILE_NAMES), "ttft_p99"):
            record[f"{name}_seconds"] = latency[f"{name}_seconds"]
        return record | {"simulated": latencies.summary.simulated} | latency

    columns: list[HtmlColumn[ReplicaRow]] = [
        HtmlColumn("Replica", render_name),
        HtmlColumn("Requests", lambda row: f"{row.requests:,}", is_numeric=True),
        HtmlColumn("P50", lambda row: format_percentile(row.seconds, "p50"), is_numeric=True),
        HtmlColumn("P99", lambda row: format_percentile(row.seconds, "p99"), is_numeric=True),
        HtmlColumn("P50 to P99, on one scale", render_trend),
        HtmlColumn("TTFT P99", lambda row: format_percentile(row.ttft_seconds, "p99"), is_numeric=True),
        HtmlColumn("Mean batch", lambda row: format_optional(row.batch_size, "{:.1f}"), is_numeric=True),
        HtmlColumn(
            "Observed ÷ expected", lambda row: format_optional(row.slowdown, "{:.2f}×"), is_numeric=True
        ),
        HtmlColumn("Incidents", _format_incident_count, is_numeric=True),
    ]
    if any(format_mean(row.seconds) for row in rows):
        columns.insert(2, HtmlColumn("Mean", lambda row: format_mean(row.seconds), is_numeric=True))
    return render_table("replicas", rows, columns, to_csv_record, RowLimit(_MAX_REPLICA_ROWS, url))


def _format_incident_count(row: ReplicaRow) -> str:
    # A replica without a slowdown has no baseline, and then finding no incident means nothing.
    return f"{row.incidents:,}" if row.incidents or row.slowdown else UNKNOWN


def render_percentile_table(summary: DeploymentSummary) -> list[Html]:
    """Returns the table, a note on what it is based on, and a line for each other view of the requests."""

    def make_percentile_column(name: PercentileName) -> HtmlColumn[_LatencyRow]:
        return HtmlColumn(name.upper(), lambda row: format_percentile(row.percentiles, name), is_numeric=True)

    def to_csv_record(row: _LatencyRow) -> CsvRecord:
        latency = build_latency_record(row.percentiles)
        return {
            "latency": row.label,
            "count": row.percentiles.count if row.percentiles else 0,
            **{f"{name}_seconds": latency[f"{name}_seconds"] for name in PERCENTILE_NAMES},
            "simulated": summary.simulated,
            **latency,
        }

    rows = [
        _LatencyRow(label, percentiles) for label, percentiles in summary.get_latencies_by_label().items()
    ]
    columns: list[HtmlColumn[_LatencyRow]] = [
        HtmlColumn("Latency", lambda row: row.label),
        HtmlColumn(
            "Count",
            lambda row: f"{row.percentiles.count:,}" if row.percentiles else "no data",
            is_numeric=True,
        ),
        *(make_percentile_column(name) for name in PERCENTILE_NAMES),
    ]
    if any(format_mean(row.percentiles) for row in rows):
        columns.insert(2, HtmlColumn("Mean", lambda row: format_mean(row.percentiles), is_numeric=True))
    return [
        render_table("percentiles", rows, columns, to_csv_record),
        muted(_describe_basis(summary)),
        *(muted(_describe_other_view(view)) for view in summary.views),
    ]


def _describe_basis(summary: DeploymentSummary) -> str:
    requests = capitalize(describe_request_count(summary))
    source = describe_latency_source(summary)
    if summary.counted_from != "spans":
        failures = "Its engines count no failures" if summary.errors is None else f"{summary.errors:,} failed"
        return f"{requests}. {failures}. {source}"
    if summary.errors is None:
        failures = "Failures are unknown: an engine sends no span for them"
    else:
        failures = f"{summary.errors:,} failed"
    # Token gaps always come as histograms, so their percentiles are never exact.
    precision = "exact" if summary.exact and not summary.token_gaps_at else "within 0.5%"
    return f"{requests} at the {summary.vantage}. {failures}. Percentiles are {precision}. {source}".strip()


def _describe_other_view(view: ViewSummary) -> str:
    ttft = format_percentile(view.ttft_seconds, "p99")
    e2e = format_percentile(view.e2e_seconds, "p99")
    return (
        f"Also seen at the {view.vantage}, and not counted again: {format_count(view.requests, 'request')},"
        f" with P99 of {ttft} to the first token and {e2e} in all."
    )
