"""The fleet page: what is wrong now, and then a table of every deployment, the worst first."""

from datetime import timedelta

from tailgauge.charts.latency import find_sparkline_top_seconds, make_sparkline_url
from tailgauge.model.captions import describe_request_count, list_blind_spots
from tailgauge.model.latency.captions import PercentileName, format_mean, format_percentile, format_tail_ratio
from tailgauge.model.latency.summary import Latency
from tailgauge.model.pages.fleet import FleetPage, FleetRow
from tailgauge.model.slo.captions import describe_staleness
from tailgauge.model.units import UNKNOWN, format_count, format_seconds
from tailgauge_dashboard.components import cards
from tailgauge_dashboard.components.context import NO_RANGE, PageContext, format_range_parameters
from tailgauge_dashboard.components.figures import render_sparkline
from tailgauge_dashboard.components.forms import input_field, submit_button, url_form
from tailgauge_dashboard.components.latency_records import build_latency_record
from tailgauge_dashboard.components.layout import PageLayout, render_heading
from tailgauge_dashboard.components.markup import Html, badge, draw, lead, link, muted, notice, section, tag
from tailgauge_dashboard.components.slo_tables import render_budget_link
from tailgauge_dashboard.components.tables import CsvRecord, HtmlColumn, render_table
from tailgauge_dashboard.screens import setup

_MAX_CARDS = 5  # For open incidents and firing alerts together.
_MAX_INCIDENT_BADGES = 3  # In one deployment's row.
_MIN_DEPLOYMENTS_FOR_SEARCH = 10


def draw_page() -> None:
    layout = PageLayout("")
    layout.draw_part(_draw_fleet, refresh=not layout.url.get("to"))


def fetch_fleet(context: PageContext) -> FleetPage:
    parameters = context.url.select("search")
    if context.is_showing_old_data:
        # As of the old range's end, a deployment that has been silent ever since would look healthy.
        parameters["to"] = None
    return context.fetch_for_range(FleetPage, "fleet", parameters)


def _draw_fleet(context: PageContext) -> None:
    if not context.catalog.deployments:
        setup.draw_setup(context)
        return
    fleet = fetch_fleet(context)
    draw(
        render_heading(context, "Fleet"),
        lead(tag("strong", fleet.headline), " ", fleet.details) if fleet.rows else "",
        *_render_open_problems(fleet, context),
        *cards.render_rollout_notes(fleet.regressions, context),
    )
    draw_deployment_table(fleet, context)
    if fleet.ended_incidents:
        note = cards.render_truncation_note(len(fleet.ended_incidents), fleet.ended_count)
        draw(
            section("Incidents that have ended", note),
            cards.render_incident_table(fleet.ended_incidents, context),
        )


def _render_open_problems(fleet: FleetPage, context: PageContext) -> list[Html]:
    """Returns cards for the open incidents and firing alerts, and links to those that are not shown."""
    url = context.url
    parts = []
    if fleet.open_elsewhere_count:
        incidents = format_count(fleet.open_elsewhere_count, "incident")
        fleet_link = link("Show the whole fleet now", url.link_to("", NO_RANGE))
        parts.append(notice(f"Open now, outside this view: {incidents}. ", fleet_link))
    problem_cards = [cards.render_incident_card(incident, context) for incident in fleet.open_incidents]
    problem_cards += [cards.render_alert_card(alert, context) for alert in fleet.other_alerts]
    parts += problem_cards[:_MAX_CARDS]
    if len(problem_cards) > _MAX_CARDS:
        incidents_link = link("All incidents", url.link_to("incident"))
        alerts_link = link("all alerts", url.link_to("sla"))
        parts.append(
            tag("p", incidents_link, " and ", alerts_link, f": {len(problem_cards) - _MAX_CARDS:,} more.")
        )
    return parts


def draw_deployment_table(fleet: FleetPage, context: PageContext) -> None:
    """Draws the table of deployments, below a search form if the fleet is large."""
    search = context.url.get("search")
    search_form = ""
    if search or len(context.catalog.deployments) >= _MIN_DEPLOYMENTS_FOR_SEARCH:
        search_field = input_field("Name contains", "search", search, type="search")
        search_form = url_form(context.url, search_field, submit_button("Filter"))
    # The form is an element apart from the table, so that a refresh keeps what is being typed.
    draw(search_form)

    columns: list[HtmlColumn[FleetRow]] = [
        HtmlColumn("Deployment", lambda row: _render_name(row, context)),
        HtmlColumn("Tail ratio", _render_verdict),
        HtmlColumn("P50", lambda row: _render_percentile(row, "p50"), is_numeric=True),
        HtmlColumn("P99", lambda row: _render_percentile(row, "p99"), is_numeric=True),
        HtmlColumn("P99 ÷ P50", _render_ratio, is_numeric=True),
        HtmlColumn("P50 to P99 over time", lambda row: _render_trend(row, context)),
        HtmlColumn("Budget", lambda row: _render_budget(row, context)),
        HtmlColumn("Incidents", lambda row: _render_incidents(row, context)),
        HtmlColumn("Last request", lambda row: _render_freshness(row, context)),
    ]
    if fleet.rows:
        table = render_table("deployments", fleet.rows, columns, _to_csv_record)
    else:
        table = tag("p", "No deployment's name has that.")
    if fleet.budgets_as_of:
        budget_state = f"as of {context.format_time(fleet.budgets_as_of)}"
        staleness = describe_staleness(fleet.budgets_as_of, context.catalog.now)
    else:
        budget_state = "still being worked out"
        staleness = ""
    has_bounds = any(format_mean(_get_deciding_latency(row)) for row in fleet.rows)
    bounds_note = " A range is the bucket of an engine's histogram in which one lies." if has_bounds else ""
    footnote = muted(
        "Where token gaps are not recorded, the figures are of TPOT, each request's mean gap. It can"
        " breach a rule on token gaps, but never meet it. Percentiles are within 0.5%."
        f"{bounds_note} Budgets are over their objectives' own periods, and {budget_state}."
    )
    draw(notice(staleness) if staleness else "", table, footnote)


def _render_name(row: FleetRow, context: PageContext) -> Html:
    deployment = row.deployment
    parameters: dict[str, str | None] = {"name": deployment.name}
    traffic = ""
    if row.summary:
        traffic = describe_request_count(row.summary)
        if row.summary.errors:
            traffic += f", {row.summary.errors:,} failed"
        if row.summary.counted_from != "spans":
            traffic += ", from metrics" if row.summary.counted_from == "metrics" else ", partly from metrics"
    else:  # It has no data in this range, so the link leads to its last hour with data.
        start = max(deployment.last_request - timedelta(hours=1), deployment.first_request)
        parameters |= format_range_parameters(start, deployment.last_request + timedelta(seconds=2))
    name_link = link(deployment.name, context.url.link_to("deployment", parameters))
    return tag("div", name_link, " ", cards.render_simulated_badge(deployment.simulated), muted(traffic))


def _render_verdict(row: FleetRow) -> Html:
    """Returns the verdict for this range, and the objective's verdict over its period if that differs."""
    if not row.summary:
        return badge("? no data in this range")
    has_incident = bool(row.open_incidents or row.ended_incident_counts)
    parts = [
        cards.render_tail_ratio_badge(row.summary, row.is_silent, has_incident),
        muted(f"on {row.summary.deciding_jitter.label}"),
    ]
    slo = row.tail_ratio_slo
    if slo and slo.budget and slo.verdict is not row.summary.verdict:
        parts.append(muted(f"in this range; {slo.verdict_label} over the {slo.budget.period}"))
    return tag("div", *parts)


def _render_percentile(row: FleetRow, name: PercentileName) -> Html:
    """Returns a percentile of the latency that the tail ratio is evaluated on, and below P50 any mean."""
    latency = _get_deciding_latency(row)
    mean = format_mean(latency) if name == "p50" else ""
    return tag("div", format_percentile(latency, name), muted(f"mean {mean}") if mean else "")


def _get_deciding_latency(row: FleetRow) -> Latency | None:
    return (row.summary.breaching_engine_gaps or row.summary.jitter_latency) if row.summary else None


def _render_ratio(row: FleetRow) -> str:
    if not row.summary:
        return UNKNOWN
    jitter = row.summary.deciding_jitter
    return tag("div", format_tail_ratio(jitter), muted(f"limit {jitter.limit:g}"))


def _render_trend(row: FleetRow, context: PageContext) -> str:
    if not row.summary or not row.summary.jitter_latency:
        return ""
    windows = row.summary.windows
    peak = format_seconds(find_sparkline_top_seconds(windows))
    description = (
        f"On a scale up to {peak}" if row.summary.jitter.p99_over_p50_bounds else f"P99 peaked at {peak}"
    )
    if row.summary.breaching_engine_gaps:
        description = f"TPOT: {description}"
    return render_sparkline(make_sparkline_url(windows, context.make_axis()), description)


def _render_budget(row: FleetRow, context: PageContext) -> Html:
    slo = row.tightest_slo
    if not slo or not slo.budget:
        return tag("div", "unknown")
    name = slo.objective if slo.deployment else f"{slo.objective}, shared"
    return tag("div", render_budget_link(slo, context), muted(name))


def _render_incidents(row: FleetRow, context: PageContext) -> Html:
    """Returns what is open now, or that nothing is. Below that are ended incidents and blind spots."""
    current_problems: list[str] = []
    if row.failing_ratio:
        current_problems.append(tag("strong", f"{row.failing_ratio:.0%} failing lately "))
    current_problems += [
        cards.render_incident_link(cards.render_cause_badges(incident, ", open"), incident, context)
        for incident in row.open_incidents[:_MAX_INCIDENT_BADGES]
    ]

    details = []
    if len(row.open_incidents) > _MAX_INCIDENT_BADGES:
        details.append(f"{len(row.open_incidents) - _MAX_INCIDENT_BADGES} more open")
    if row.ended_incident_counts:
        causes = [
            f"{cause.label} ×{count}" if count > 1 else cause.label
            for cause, count in row.ended_incident_counts.items()
        ]
        details.append(f"ended: {', '.join(causes)}")
    if row.summary:
        details += list_blind_spots(row.summary)
    return tag("div", *(current_problems or [_describe_no_open_incident(row)]), muted("; ".join(details)))


def _describe_no_open_incident(row: FleetRow) -> str:
    if not row.summary or not row.summary.coverage.diagnosed_seconds:
        return "unknown"  # Nothing was diagnosed, so finding no incident means nothing.
    return "none open" if row.ended_incident_counts else "none found"


def _render_freshness(row: FleetRow, context: PageContext) -> Html:
    """Says how long ago the deployment's last request and its nodes' last samples arrived."""
    last_request = row.deployment.last_request
    # A request from a clock that runs ahead must not make a silent deployment look fresh.
    if row.summary and context.is_live and last_request > context.catalog.now:
        last_request = row.summary.last_request
    age = context.format_age(last_request)

    counters = ""
    if row.last_sample and row.silent_node:
        counters = tag("strong", f"{row.silent_node} silent since {context.format_time(row.last_sample)}")
    elif row.last_sample and context.is_live:
        counters = f"counters {context.format_age(row.last_sample)}"
    return tag("div", tag("strong", f"{age}: silent") if row.is_silent else age, muted(counters))


def _to_csv_record(row: FleetRow) -> CsvRecord:
    summary = row.summary
    slo = row.tightest_slo
    latency = build_latency_record(_get_deciding_latency(row), ("p50", "p99"))
    return {
        "deployment": row.deployment.name,
        "verdict": summary.verdict if summary else "no_data",
        "basis": summary.deciding_jitter.basis if summary else None,
        "p50_seconds": latency["p50_seconds"],
        "p99_seconds": latency["p99_seconds"],
        "p99_over_p50": summary.deciding_jitter.p99_over_p50 if summary else None,
        "limit": summary.jitter.limit if summary else None,
        "requests": summary.requests if summary else 0,
        "errors": summary.errors if summary else None,
        "objective": slo.objective if slo else None,
        "budget_left_ratio": slo.budget.left_ratio if slo and slo.budget else None,
        "open_incidents": len(row.open_incidents),
        "ended_incidents": sum(row.ended_incident_counts.values()),
        "last_request": row.deployment.last_request,
        "silent": row.is_silent,
        "simulated": row.deployment.simulated,
        **latency,
    }
