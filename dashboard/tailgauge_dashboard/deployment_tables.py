"""The deployment page's tables."""

from tailgauge.charts.latency import sparkline
from tailgauge.model.pages.deployment import Latencies, ReplicaRow
from tailgauge.model.summary import DeploymentSummary, Percentiles
from tailgauge.model.summary import View as Seen
from tailgauge.model.units import UNKNOWN, counted, format_seconds
from tailgauge_dashboard.parts.figures import sparkline_image
from tailgauge_dashboard.parts.markup import Html, link, muted, tag
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import View

_MOST_REPLICAS = 16
_PERCENTILES = ("p50", "p90", "p95", "p99")

Named = tuple[str, Percentiles | None]


def replica_table(replicas: list[ReplicaRow], figures: Latencies, view: View) -> Html:
    top_seconds = max((one.p99 or 0 for row in replicas for one in row.windows), default=0)

    def name(row: ReplicaRow) -> Html:
        node = muted(link("its GPUs", view.address.to("gpus", {"node": row.node}))) if row.node else ""
        return tag("div", link(row.replica, view.address.here({"replica": row.replica})), node)

    def trend(row: ReplicaRow) -> Html:
        words = f"P50 to P99, on a scale up to {format_seconds(top_seconds)} for all"
        return sparkline_image(sparkline(row.windows, view.axis(), top_seconds), words)

    def record(row: ReplicaRow) -> dict[str, object]:
        latencies = {
            f"{figures.metric}_{key}_seconds": getattr(row.seconds, key, None) for key in _PERCENTILES
        }
        plain = row.model_dump(exclude={"seconds", "ttft_seconds", "windows"})
        ttft = {"ttft_p99_seconds": getattr(row.ttft_seconds, "p99", None)}
        return plain | latencies | ttft | {"simulated": figures.summary.simulated}

    columns: list[Column[ReplicaRow]] = [
        Column("Replica", name),
        Column("Requests", lambda row: f"{row.requests:,}", True),
        Column("P50", lambda row: format_seconds(row.seconds.p50 if row.seconds else None), True),
        Column("P99", lambda row: format_seconds(row.seconds.p99 if row.seconds else None), True),
        Column("P50 to P99, on one scale", trend),
        Column(
            "TTFT P99", lambda row: format_seconds(row.ttft_seconds.p99 if row.ttft_seconds else None), True
        ),
        Column(
            "Mean batch", lambda row: UNKNOWN if row.batch_size is None else f"{row.batch_size:.1f}", True
        ),
        Column(
            "Observed ÷ expected",
            lambda row: UNKNOWN if row.slowdown is None else f"{row.slowdown:.2f}×",
            True,
        ),
        Column(
            "Incidents", lambda row: f"{row.incidents:,}" if row.incidents or row.slowdown else UNKNOWN, True
        ),
    ]
    return table("replicas", replicas, columns, record, (_MOST_REPLICAS, view.address))


def percentile_table(summary: DeploymentSummary) -> list[Html]:
    def percentile(key: str) -> Column[Named]:
        return Column(key.upper(), lambda row: format_seconds(getattr(row[1], key, None)), True)

    def record(row: Named) -> dict[str, object]:
        figures = {f"{key}_seconds": getattr(row[1], key, None) for key in _PERCENTILES}
        return {
            "latency": row[0],
            "count": row[1].count if row[1] else 0,
            **figures,
            "simulated": summary.simulated,
        }

    columns: list[Column[Named]] = [
        Column("Latency", lambda row: row[0]),
        Column("Count", lambda row: f"{row[1].count:,}" if row[1] else "no data", True),
        *map(percentile, _PERCENTILES),
    ]
    errors = (
        "Failures are unknown: an engine sends no span for them"
        if summary.errors is None
        else f"{summary.errors:,} failed"
    )
    method = "exact" if summary.exact and not summary.token_gaps_at else "within 0.5%"
    seen = f"{counted(summary.requests, 'request')} at the {summary.vantage}"
    return [
        table("percentiles", list(summary.latencies().items()), columns, record),
        muted(f"{seen}. {errors}. Percentiles are {method}."),
        *map(_other_view, summary.views),
    ]


def _other_view(view: Seen) -> Html:
    ttft, e2e = (format_seconds(one.p99 if one else None) for one in (view.ttft_seconds, view.e2e_seconds))
    seen = f"Also seen at the {view.vantage}, and not counted again: {counted(view.requests, 'request')}"
    return muted(f"{seen}, with P99 of {ttft} to the first token and {e2e} in all.")
