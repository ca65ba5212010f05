"""The fleet page: what is wrong now, and then every deployment, worst first."""

from datetime import timedelta

from tailgauge.charts.latency import sparkline
from tailgauge.model.captions import blind_spots
from tailgauge.model.pages.fleet import FleetPage, FleetRow
from tailgauge.model.sla_captions import staleness_sentence
from tailgauge.model.standings import Standing
from tailgauge.model.summary import DeploymentSummary
from tailgauge.model.units import UNKNOWN, counted, format_ratio, format_seconds
from tailgauge_dashboard import setup
from tailgauge_dashboard.parts import cards
from tailgauge_dashboard.parts.controls import entry, form, submit
from tailgauge_dashboard.parts.figures import sparkline_image
from tailgauge_dashboard.parts.frame import Frame, heading
from tailgauge_dashboard.parts.markup import Html, badge, lead, link, muted, notice, section, show, tag
from tailgauge_dashboard.parts.standings import budget_link
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import NO_RANGE, View, between

_MOST_CARDS = 5
_SEARCHED_FROM = 10


def page() -> None:
    frame = Frame("")
    frame.part(_draw, refresh=not frame.address.get("to"))


def load_fleet(view: View) -> FleetPage:
    """An old hour that stands in for this one is judged as of now, or it could look well."""
    until_now = {"to": None} if view.is_old else {}
    return view.ask(FleetPage, "fleet", {"search": view.address.get("search")} | until_now)


def _draw(view: View) -> None:
    if not view.catalog.deployments:
        setup.draw(view)
        return
    fleet = load_fleet(view)
    urgent = [cards.incident_card(one, view) for one in fleet.open_incidents]
    urgent += [cards.alert_card(one, view) for one in fleet.other_alerts]
    everything = link("Show the whole fleet now", view.address.to("", NO_RANGE))
    more = [
        link("All incidents", view.address.to("incident")),
        " and ",
        link("all alerts", view.address.to("sla")),
        f": {len(urgent) - _MOST_CARDS:,} more.",
    ]
    show(
        heading(view, "Fleet"),
        lead(tag("strong", fleet.headline), " ", fleet.details) if fleet.rows else "",
        notice(f"Open now, outside this view: {counted(fleet.open_elsewhere, 'incident')}. ", everything)
        if fleet.open_elsewhere
        else "",
        *urgent[:_MOST_CARDS],
        tag("p", *more) if urgent[_MOST_CARDS:] else "",
        *cards.redeploy_notes(fleet.regressions, view),
    )
    draw_deployments(fleet, view)
    if past := fleet.past_incidents:
        latest = cards.latest_of(past, fleet.past_count)
        show(section("Incidents that have ended", latest), cards.incident_table(past, view))


def draw_deployments(fleet: FleetPage, view: View) -> None:
    search = view.address.get("search")
    is_large = search or len(view.catalog.deployments) >= _SEARCHED_FROM
    # Apart from the table, so that a refresh leaves what is being typed.
    show(
        form(view.address, entry("Name contains", "search", search, type="search"), submit("Filter"))
        if is_large
        else ""
    )
    columns: list[Column[FleetRow]] = [
        Column("Deployment", lambda row: _name(row, view)),
        Column("Tail ratio", lambda row: _verdict(row)),
        Column("P50", lambda row: format_seconds(_percentile(row, "p50")), True),
        Column("P99", lambda row: format_seconds(_percentile(row, "p99")), True),
        Column("P99 ÷ P50", lambda row: _ratio(row.summary), True),
        Column("P50 to P99 over time", lambda row: _sparkline(row.summary, view)),
        Column("Budget", lambda row: _budget(row, view)),
        Column("Incidents", lambda row: _incidents(row, view)),
        Column("Last request", lambda row: _freshness(row, view)),
    ]
    as_of = f"as of {view.time(fleet.budgets_as_of)}" if fleet.budgets_as_of else "still being worked out"
    staleness = staleness_sentence(fleet.budgets_as_of, view.catalog.now) if fleet.budgets_as_of else ""
    show(
        notice(staleness) if staleness else "",
        table("deployments", fleet.rows, columns, _record)
        if fleet.rows
        else tag("p", "No deployment's name has that."),
        muted(
            "Where token gaps are not recorded, the figures are of TPOT, each request's mean gap. It can"
            " breach a rule on token gaps, but never meet it. Percentiles are within 0.5%."
            f" Budgets are over their objectives' own periods, and {as_of}."
        ),
    )


def _name(row: FleetRow, view: View) -> Html:
    known, moment = row.known, {}
    if not row.summary:
        start = max(known.last_request - timedelta(hours=1), known.first_request)
        moment = between(start, known.last_request + timedelta(seconds=2))
    size = counted(row.summary.requests, "request") if row.summary else ""
    failed = f", {row.summary.errors:,} failed" if row.summary and row.summary.errors else ""
    name = link(known.name, view.address.to("deployment", {"name": known.name} | moment))
    return tag("div", name, " ", cards.simulated_badge(known.simulated), muted(size + failed))


def _verdict(row: FleetRow) -> Html:
    if not row.summary:
        return badge("? no data in this range")
    has_incident = bool(row.open_incidents or row.past_incidents)
    return tag(
        "div",
        cards.tail_badge(row.summary, row.silent, has_incident),
        muted(f"on {row.summary.jitter.label}"),
        _over_period(row.tail_standing, row.summary),
    )


def _over_period(standing: Standing | None, summary: DeploymentSummary) -> str:
    """The SLA page's verdict, where the objective's whole period went otherwise than this range."""
    if not (standing and standing.budget) or standing.verdict is summary.verdict:
        return ""
    return muted(f"in this range; {standing.verdict_label} over the {standing.budget.period}")


def _percentile(row: FleetRow, name: str) -> float | None:
    return getattr(row.summary.jitter_values, name, None) if row.summary else None


def _ratio(summary: DeploymentSummary | None) -> str:
    if not summary:
        return UNKNOWN
    jitter = summary.jitter
    return tag("div", format_ratio(jitter.p99_over_p50, jitter.limit), muted(f"limit {jitter.limit:g}"))


def _sparkline(summary: DeploymentSummary | None, view: View) -> str:
    if not summary or not summary.jitter_values:
        return ""
    peak = format_seconds(max(one.p99 or 0 for one in summary.windows))
    return sparkline_image(sparkline(summary.windows, view.axis()), f"P99 peaked at {peak}")


def _budget(row: FleetRow, view: View) -> Html:
    if not (standing := row.tightest) or not standing.budget:
        return tag("div", "unknown")
    return tag(
        "div", budget_link(standing, view), muted(standing.objective + ", shared" * (not standing.deployment))
    )


def _incidents(row: FleetRow, view: View) -> Html:
    found = [
        cards.incident_link(cards.cause_badge(one.cause, ", open"), one, view)
        for one in row.open_incidents[:3]
    ]
    more = len(row.open_incidents) - len(found)
    past = ", ".join(cause.label + f" ×{count}" * (count > 1) for cause, count in row.past_incidents.items())
    is_diagnosed = row.summary and row.summary.coverage.diagnosed_seconds
    none = ("none open" if past else "none found") if is_diagnosed else "unknown"
    limits = blind_spots(row.summary) if row.summary else []
    if row.failing_ratio:
        found.insert(0, tag("strong", f"{row.failing_ratio:.0%} failing lately "))
    details = [f"{more} more open"] * bool(more) + [f"ended: {past}"] * bool(past) + limits
    return tag("div", *found, "" if found else none, muted("; ".join(details)))


def _freshness(row: FleetRow, view: View) -> Html:
    # A clock that runs ahead must not pass for fresh data.
    is_ahead = row.known.last_request > view.catalog.now
    last = view.ago((row.summary if row.summary and is_ahead and view.live else row.known).last_request)
    counters = f"counters {view.ago(row.last_sample)}" if row.last_sample and view.live else ""
    if row.quiet_node and row.last_sample:
        counters = tag("strong", f"{row.quiet_node} silent since {view.time(row.last_sample)}")
    return tag("div", tag("strong", f"{last}: silent") if row.silent else last, muted(counters))


def _record(row: FleetRow) -> dict[str, object]:
    summary, budget = row.summary, row.tightest and row.tightest.budget
    return {
        "deployment": row.known.name,
        "verdict": summary.verdict if summary else "no_data",
        "basis": summary and summary.jitter.basis,
        "p50_seconds": _percentile(row, "p50"),
        "p99_seconds": _percentile(row, "p99"),
        "p99_over_p50": summary and summary.jitter.p99_over_p50,
        "limit": summary and summary.jitter.limit,
        "requests": summary.requests if summary else 0,
        "errors": summary and summary.errors,
        "objective": row.tightest and row.tightest.objective,
        "budget_left_ratio": budget and budget.left_ratio,
        "open_incidents": len(row.open_incidents),
        "ended_incidents": sum(row.past_incidents.values()),
        "last_request": row.known.last_request,
        "silent": row.silent,
        "simulated": row.known.simulated,
    }
