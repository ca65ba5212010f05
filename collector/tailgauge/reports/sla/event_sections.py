"""Incidents, exclusions, unmonitored periods and credits."""

from collections.abc import Sequence

from tailgauge.model.captions import RESPONSIBLE
from tailgauge.model.sla_report import Exclusion, IncidentTotal, Report, ReportedIncident
from tailgauge.model.standings import Credit
from tailgauge.model.units import counted, format_percent
from tailgauge.reports.sla.blocks import Block, Cell, Column, Grid, Heading, Paragraph, Section, cut_note, row
from tailgauge.reports.sla.wording import UNKNOWN, Wording, lasting, number, seconds_between

MAX_INCIDENTS = 40
MAX_EXCLUSIONS = 40
MAX_UNMONITORED_PERIODS = 60
MAX_CREDITS = 60
_CREDIT_ORDER = ("due", "provisional", "withheld", "none")


def incidents_section(report: Report, wording: Wording) -> Section:
    blocks: list[Block] = []
    if not report.incidents:
        blocks.append(Paragraph("No incident was recorded in this period."))
    elif len(report.incidents) > 1:
        note = f"{len(report.incidents):,} incidents. Where some overlap, their time is counted once."
        blocks.append(Paragraph(note, muted=True, leads=True))
    groups = (("cause", report.incidents_by_cause), ("who is responsible", report.incidents_by_responsible))
    for key, totals in groups:
        # A row without an incident now still says that there were some before.
        if shown := [total for total in totals if total.incidents or total.previous_incidents]:
            blocks += [Heading(f"By {key}"), _totals(key.split()[-1].capitalize(), shown, wording)]
    if report.incidents:
        longest = sorted(report.incidents, key=_seconds, reverse=True)[:MAX_INCIDENTS]
        title = "Each incident" if len(longest) == len(report.incidents) else "The longest incidents"
        blocks += [Heading(title), _incidents(sorted(longest, key=lambda each: each.start), report, wording)]
        blocks += cut_note(len(longest), len(report.incidents), "incidents, the longest")
    return Section("Incidents", blocks)


def exclusions_section(report: Report, wording: Wording) -> Section:
    if not report.exclusions:
        return Section("Exclusions", [Paragraph("Nothing was excluded from the objectives in this period.")])
    shown = sorted(report.exclusions, key=lambda each: (not each.declared_afterwards, -each.requests))
    columns = [
        Column("Start", 1.3),
        Column("Duration", 1, True),
        Column("Deployment", 2),
        Column("Reason", 3),
    ]
    rows = [
        row(
            Cell(wording.day_of(each.start), [wording.clock(each.start)]),
            lasting(_seconds(each)),
            "all" if each.deployment is None else each.deployment,
            Cell(each.reason, ["declared afterwards"] * each.declared_afterwards),
            number(each.requests),
        )
        for each in sorted(shown[:MAX_EXCLUSIONS], key=lambda each: each.start)
    ]
    note = Paragraph("Requests in these times do not count for or against an objective.", True, leads=True)
    cut = cut_note(len(rows), len(shown), "exclusions: those declared afterwards, then the largest")
    return Section("Exclusions", [note, Grid([*columns, Column("Requests", 1, True)], rows), *cut])


def unmonitored_section(report: Report, wording: Wording) -> Section:
    title = "Unmonitored periods"
    if report.unmonitored is None:
        return Section(
            title, [Paragraph("This revision was issued without a check for unmonitored periods.")]
        )
    if not report.unmonitored:
        return Section(title, [Paragraph("No unmonitored period was found.")])
    longest = sorted(report.unmonitored, key=lambda period: -period.seconds)[:MAX_UNMONITORED_PERIODS]
    columns = [
        Column("Start", 1.3),
        Column("End", 1.3),
        Column("Duration", 1.2, True),
        Column("Deployment", 3.5),
    ]
    rows = [
        row(
            Cell(wording.day_of(period.start), [wording.clock(period.start)]),
            Cell(wording.day_of(period.end), [wording.clock(period.end)]),
            lasting(period.seconds),
            Cell(period.deployment, ["before monitoring began"] * period.before_monitoring),
        )
        for period in sorted(longest, key=lambda period: period.start)
    ]
    note = (
        "No request was recorded in these periods, and nothing showed that the service was idle."
        " Each may have been an outage."
    )
    cut = cut_note(len(rows), len(report.unmonitored), "periods, the longest")
    return Section(title, [Paragraph(note, muted=True, leads=True), Grid(columns, rows), *cut])


def credits_section(report: Report) -> Section:
    if not report.credits:
        return Section("Service credits", [Paragraph("No objective in this report carries service credits.")])
    credits = _most_owed_first(report.credits)
    columns = [Column("Objective", 2.8), Column("State"), Column("Of the fee", 1, True), Column("Why", 4)]
    rows = [
        row(
            Cell(each.objective, [f"{each.subject} · version {each.version}"], strong=True),
            each.state,
            Cell(UNKNOWN if each.credit_ratio is None else format_percent(each.credit_ratio), strong=True),
            each.reason,
        )
        for each in credits[: max(MAX_CREDITS, sum(credit.is_owed for credit in credits))]
    ]
    cut = cut_note(len(rows), len(credits), "credits, the largest first")
    return Section("Service credits", [Grid(columns, rows), *cut])


def credit_lines(report: Report) -> list[str]:
    """For the first page. Credits are not added up: how they combine is the contract's to say."""
    lines = []
    for each in _most_owed_first(report.credits):
        whose = f"{each.objective}, {each.subject}"
        if each.state == "withheld" or each.credit_ratio is None:
            lines.append(f"The credit is withheld for {whose}.")
        elif each.state != "none":
            lines.append(f"{format_percent(each.credit_ratio)} of the fee is {each.state} for {whose}.")
    return lines


def _most_owed_first(credits: Sequence[Credit]) -> list[Credit]:
    return sorted(credits, key=lambda each: (_CREDIT_ORDER.index(each.state), -(each.credit_ratio or 0)))


def _seconds(event: ReportedIncident | Exclusion) -> float:
    return seconds_between(event.start, event.end)


def _totals(heading: str, totals: Sequence[IncidentTotal], wording: Wording) -> Grid:
    most_seconds = max(total.seconds for total in totals) or 1
    counts = [Column("Incidents", 1, True), Column(wording.previous, 1.2, True)]
    rows = [
        row(
            total.label[:1].upper() + total.label[1:],
            number(total.incidents),
            number(total.previous_incidents),
            lasting(total.seconds),
            Cell("", bar_ratio=total.seconds / most_seconds),
        )
        for total in sorted(totals, key=lambda total: -total.seconds)
    ]
    return Grid(
        [Column(heading, 2.6), *counts, Column("Time", 1.4, True), Column("", 2.8)], rows, is_matrix=True
    )


def _incidents(incidents: Sequence[ReportedIncident], report: Report, wording: Wording) -> Grid:
    labels = {key.value: label for key, label in RESPONSIBLE.items()}
    labels |= {total.key: total.label for total in report.incidents_by_responsible}
    columns = [
        Column("Start", 1.35),
        Column("Duration", 1.15, True),
        Column("Deployment", 2.2),
        Column("Cause", 3.6 if any(each.summary for each in incidents) else 2.7),
        Column("Responsible", 1.7),
        Column("Slowdown", 1.4, True),
    ]
    rows = [
        row(
            Cell(wording.day_of(each.start), [wording.clock(each.start)]),
            lasting(_seconds(each)),
            Cell(
                wording.marked(each.deployment, each.simulated),
                [each.replica] if each.replica and each.replica != each.deployment else [],
            ),
            Cell(
                each.cause.label + ", during maintenance" * each.in_maintenance,
                [f"No. {each.id}" + (f". {each.summary}" if each.summary else "")],
            ),
            labels[each.responsible][:1].upper() + labels[each.responsible][1:],
            Cell(
                UNKNOWN if each.slowdown is None else f"{each.slowdown:.2f}×",
                [] if each.requests is None else [counted(each.requests, "request")],
            ),
        )
        for each in incidents
    ]
    return Grid(columns, rows)
