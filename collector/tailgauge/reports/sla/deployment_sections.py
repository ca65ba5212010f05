"""What each deployment served, how much of it was seen, and what it took."""

from tailgauge.model.sla_report import Report, ReportedDeployment, Traffic
from tailgauge.model.units import format_seconds
from tailgauge.reports.sla import figures
from tailgauge.reports.sla.blocks import Block, Cell, Column, Grid, Heading, Paragraph, Section, cut_note, row
from tailgauge.reports.sla.objective_sections import ranked
from tailgauge.reports.sla.wording import UNKNOWN, Wording, day_label, number, share, vantage

MAX_DEPLOYMENTS = 50
MAX_DEPLOYMENTS_BY_DAY = 4
MAX_DAY_ROWS = 130  # Of all deployments together.
_WHICH = "deployments, those with the worst objectives first"
_NONE = "No request was recorded in this period."


def percentiles_section(report: Report, wording: Wording) -> Section:
    title, deployments = "Latency by day", _worst_first(report)
    if not deployments:
        return Section(title, [Paragraph(_NONE)])
    note = "Latencies are those of successful requests. Requests during maintenance are included here."
    blocks: list[Block] = [Paragraph(note, muted=True, leads=True)]
    detailed = deployments[:MAX_DEPLOYMENTS_BY_DAY]
    lists_days = len(detailed) * len(wording.days) <= MAX_DAY_ROWS
    for each in detailed:
        days = [_traffic(Cell(day_label(day.day)), day) for day in each.days] if lists_days else []
        totals = [
            _traffic(Cell(wording.this, strong=True), each.traffic),
            _traffic(Cell(wording.previous), each.previous),
        ]
        blocks += [Heading(_name(each, wording))]
        blocks += filter(None, [figures.percentiles_by_day(each, wording.days, wording.previous)])
        blocks += [Grid(_columns("Day", 1.5), days + totals, is_matrix=True)]
    if not lists_days:
        blocks.append(Paragraph("The figures of each day are in the XLSX, CSV and JSON files.", muted=True))
    if len(detailed) < len(deployments):
        blocks += cut_note(len(detailed), len(deployments), _WHICH)
        rows = [_beside_previous(each, wording) for each in deployments[:MAX_DEPLOYMENTS]]
        note = (
            f"{wording.this}, with {'' if report.week else 'the '}{wording.previous.lower()} in grey below."
        )
        blocks += [Heading("All deployments"), Paragraph(note, muted=True, leads=True)]
        blocks += [Grid(_columns("Deployment", 2.7), rows, is_matrix=True)]
        blocks += cut_note(len(rows), len(deployments), _WHICH)
    return Section(title, blocks)


def coverage_section(report: Report, wording: Wording) -> Section:
    if not report.deployments:
        return Section("Coverage", [Paragraph(_NONE)])
    counts = (
        ("Spans\nreceived", "Engine's\ncount", "Rejected\nor lost", "Without\na tenant")
        if report.tenant is None
        else ()
    )
    headings = ("Coverage", *counts, "Spans\nchecked", "Time\nmonitored")
    columns = [
        Column("Deployment", 2.2),
        Column("Measured at"),
        *(Column(each, 1, True) for each in headings),
    ]
    least_first = sorted(report.deployments, key=lambda each: each.coverage.ratio or 0)
    rows = [
        row(
            _name(each, wording),
            vantage(each.measured_at),
            Cell(each.coverage.label, strong=True),
            *(map(number, _span_counts(each)) if counts else ()),
            share(each.coverage.checked_ratio),
            each.coverage.watched_label,
        )
        for each in least_first[:MAX_DEPLOYMENTS]
    ]
    note = (
        "Coverage is the spans received, over the engine's own count of finished requests. Spans are checked"
        " in the minutes that have such a count. Rejected and lost spans count against it too."
    )
    cut = cut_note(len(rows), len(least_first), "deployments, the least covered")
    return Section("Coverage", [Paragraph(note, muted=True, leads=True), Grid(columns, rows), *cut])


def consumption_section(report: Report, wording: Wording) -> Section:
    title = "Energy and cost"
    amounts = [each.consumption.model_dump(exclude={"metered_ratio"}) for each in report.deployments]
    if all(amount is None for each in amounts for amount in each.values()):
        return Section(title, [Paragraph("No figures of energy or cost are available for this report.")])
    costs = (f"Cost, {report.currency}", f"{report.currency} per million tokens") if report.currency else ()
    headings = ("Tokens metered", "GPU hours", "Energy, kWh", "kWh per million tokens", *costs)
    largest_first = sorted(report.deployments, key=lambda each: -(each.consumption.gpu_hours or 0))
    rows = []
    for each in largest_first[:MAX_DEPLOYMENTS]:
        used = each.consumption
        energy = (
            number(used.gpu_hours, 1),
            number(used.energy_kwh, 1),
            number(used.kwh_per_million_tokens, 2),
        )
        money = (number(used.cost, 2), number(used.cost_per_million_tokens, 2)) if costs else ()
        rows.append(row(_name(each, wording), share(used.metered_ratio), *energy, *money))
    note = "For the minutes in which the GPUs were read, idle ones too. Tokens are output tokens."
    note += "" if costs else " No prices apply to this report, so it shows no cost."
    grid = Grid([Column("Deployment", 2.2), *(Column(heading, 1, True) for heading in headings)], rows)
    cut = cut_note(len(rows), len(largest_first), "deployments, those with the most GPU hours")
    return Section(title, [Paragraph(note, muted=True, leads=True), grid, *cut])


def _span_counts(deployment: ReportedDeployment) -> list[int | None]:
    coverage = deployment.coverage
    return [coverage.spans, coverage.finished, coverage.lost, deployment.requests_without_tenant]


def _worst_first(report: Report) -> list[ReportedDeployment]:
    places = {each.deployment: position for position, each in reversed(ranked(report))}
    last = len(report.objectives) + 1
    return sorted(report.deployments, key=lambda each: (places.get(each.name, last), -each.traffic.requests))


def _name(deployment: ReportedDeployment, wording: Wording) -> str:
    return wording.marked(deployment.name, deployment.simulated)


def _columns(first: str, width: float) -> list[Column]:
    latencies = [f"{label}\n{name}" for label in figures.LATENCY_LABELS.values() for name in ("P50", "P99")]
    return [
        Column(first, width),
        Column("Requests", 1.25, True),
        *(Column(heading, 1.05, True) for heading in ("Errors", *latencies)),
    ]


def _figures(traffic: Traffic | None) -> list[str]:
    if traffic is None or not traffic.requests:
        return ["no data"] + [""] * (1 + 2 * len(figures.LATENCY_LABELS))
    texts = [number(traffic.requests), number(traffic.errors)]
    for latency in figures.LATENCY_LABELS:
        spread = getattr(traffic, latency.column)
        texts += [format_seconds(spread.p50), format_seconds(spread.p99)] if spread else [UNKNOWN] * 2
    return texts


def _traffic(label: Cell, traffic: Traffic | None) -> list[Cell]:
    return [label, *(Cell(text, strong=label.strong) for text in _figures(traffic))]


def _beside_previous(each: ReportedDeployment, wording: Wording) -> list[Cell]:
    pairs = zip(_figures(each.traffic), _figures(each.previous), strict=True)
    return [Cell(_name(each, wording)), *(Cell(now, [before] if before else []) for now, before in pairs)]
