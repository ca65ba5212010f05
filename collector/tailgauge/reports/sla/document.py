"""The report as people read it: worded and rounded once, for both the PDF and the HTML page."""

import dataclasses
import re
from typing import Any

from tailgauge.charts.colours import VERDICT_COLOURS
from tailgauge.model.sla_report import CREDIT_OPENING, Report
from tailgauge.reports.sla import deployment_sections, event_sections, figures, objective_sections
from tailgauge.reports.sla.blocks import (
    Block,
    Bullets,
    Cell,
    Column,
    Fact,
    Figure,
    Grid,
    Heading,
    Paragraph,
    Section,
    cut_note,
    row,
)
from tailgauge.reports.sla.wording import Wording
from tailgauge.reports.svg import to_svgs

MAX_FINDINGS = 60
# What fits on the first page: lines of findings, and with none of those, rows of objectives.
_LINE_CHARACTERS = 105
_LINES_OF_EACH_LIST = 6
_GLANCE_ROWS = 14
_LINES_IN_A_ROW = 2.6
_CHART_ROWS = 3
_MIN_GLANCE_ROWS = 3
_HEADER_CHARACTERS = 48
# These would be unseen, or turn the text after them around.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_RIGHT_TO_LEFT = re.compile(
    "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]+(?:[ _-][\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]+)*"
)


def document_of(report: Report) -> dict[str, Any]:
    """Plain data, with the charts drawn."""
    wording = Wording(report)
    overview, is_cut, spare_rows = _overview(report, wording)
    chart = objective_sections.attainment_chart(report, wording)
    if spare_rows >= _CHART_ROWS * figures.rows_of_panels(len(report.objectives), len(wording.days)) + 1:
        overview, chart = overview + chart, []
    sections = [
        *([_findings(report)] if is_cut else []),
        objective_sections.attainment_section(report, wording, chart),
        deployment_sections.percentiles_section(report, wording),
        event_sections.incidents_section(report, wording),
        event_sections.exclusions_section(report, wording),
        deployment_sections.coverage_section(report, wording),
        event_sections.unmonitored_section(report, wording),
        event_sections.credits_section(report),
        deployment_sections.consumption_section(report, wording),
        _definitions(report),
    ]
    blocks = [*overview, *(block for section in sections for block in section.blocks)]
    drawn = [block for block in blocks if isinstance(block, Figure)]
    for figure, svg in zip(drawn, to_svgs([figure.spec for figure in drawn]), strict=True):
        figure.svg, figure.spec = svg, {}
    scope = wording.scope
    short_scope = scope if len(scope) <= _HEADER_CHARACTERS else f"{scope[: _HEADER_CHARACTERS - 1]}…"
    document: dict[str, Any] = _plain(
        {
            "title": wording.title,
            "issuer": report.issuer,
            "scope": scope,
            "header": f"SLA report · {short_scope}",
            "period": wording.period,
            "footer": f"{wording.edition} · made {wording.moment(report.made_at)} with tailgauge",
            "simulated": wording.simulated,
            "facts": _facts(report, wording),
            "revision_note": report.revision_note,
            "verdict": Cell(report.verdict.label, colour=VERDICT_COLOURS[report.verdict]),
            "headline": report.headline,
            "overview": overview,
            "sections": sections,
        }
    )
    return document


def _facts(report: Report, wording: Wording) -> list[Fact]:
    state = "may still change" if report.revision is None else f"issued {wording.moment(report.made_at)}"
    return [
        Fact("Period", Cell(wording.dates, [wording.period] if report.week else [])),
        Fact("Time zone", Cell(report.zone)),
        Fact("Edition", Cell(wording.edition, [state])),
    ]


def _overview(report: Report, wording: Wording) -> tuple[list[Block], bool, int]:
    """The first page under its verdict, whether it leaves out a finding, and the rows left free on it."""
    credits = event_sections.credit_lines(report) or ["None is due."] * bool(report.credits)
    lists = (
        ("Why", [one for one in report.reasons if not one.startswith(CREDIT_OPENING)], "Findings"),
        ("Caveats", report.caveats, "Findings"),
        ("Service credits", credits, "Service credits"),
    )
    blocks: list[Block] = []
    lines, is_cut = _lines([report.headline, *filter(None, [report.revision_note])]), False
    for title, items, elsewhere in lists:
        if not items:
            continue
        shown = list(items)
        while len(shown) > 1 and _lines(shown) + (len(shown) < len(items)) > _LINES_OF_EACH_LIST:
            shown = shown[: min(len(shown) - 1, _LINES_OF_EACH_LIST)]
        if more := len(items) - len(shown):
            shown.append(f"And {more:,} more, under “{elsewhere}”.")
            is_cut |= elsewhere == "Findings"
        blocks += [Heading(title), Bullets(shown)]
        lines += _lines(shown) + 2
    rows = max(_GLANCE_ROWS - round(lines / _LINES_IN_A_ROW), _MIN_GLANCE_ROWS)
    blocks += [Heading("Objectives at a glance"), *objective_sections.at_a_glance(report, wording, rows)]
    return blocks, is_cut, rows - len(report.objectives)


def _lines(items: list[str]) -> int:
    return sum(len(item) // _LINE_CHARACTERS + 1 for item in items)


def _findings(report: Report) -> Section:
    blocks: list[Block] = []
    for title, what, items in (("Why", "reasons", report.reasons), ("Caveats", "caveats", report.caveats)):
        if items:
            blocks += [
                Heading(title),
                Bullets(items[:MAX_FINDINGS]),
                *cut_note(MAX_FINDINGS, len(items), what),
            ]
    return Section("Findings", blocks)


def _definitions(report: Report) -> Section:
    rows = [row(Cell(each.term, strong=True), each.meaning) for each in report.definitions]
    grid = Grid([Column("Term"), Column("Meaning", 4)], rows)
    return Section("Definitions", [grid if rows else Paragraph("This report defines no terms.")])


def _plain(value: Any) -> Any:
    match value:
        case str():
            visible = _CONTROLS.sub(lambda found: f"[U+{ord(found[0]):04X}]", value)
            # The mark keeps the figures after an Arabic or Hebrew name from jumping in front of it.
            return _RIGHT_TO_LEFT.sub("\\g<0>\u200e", visible)
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
    return _plain(vars(value)) if dataclasses.is_dataclass(value) else value
