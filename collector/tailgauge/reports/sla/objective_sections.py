"""Attainment and budget, at a glance and in full."""

from tailgauge.charts.colours import VERDICT_COLOURS
from tailgauge.model.objectives import Latency
from tailgauge.model.sla_report import Attainment, Report, ReportedObjective
from tailgauge.model.standings import Verdict
from tailgauge.model.units import counted, format_attainment, format_percent
from tailgauge.reports.sla import figures
from tailgauge.reports.sla.blocks import (
    Block,
    Card,
    Cell,
    Column,
    Fact,
    Grid,
    Heading,
    Paragraph,
    Section,
    cut_note,
    row,
)
from tailgauge.reports.sla.wording import TO_COME, UNKNOWN, Wording, day_label, known, number

MAX_CARDS = 6
MAX_OBJECTIVE_ROWS = 120
_MAX_DAYS_ON_CARD = 8
_URGENCY = (Verdict.BREACHED, Verdict.TOO_LITTLE_DATA, Verdict.MET)
_BASES = {latency.value: latency.label for latency in Latency}


def ranked(report: Report) -> list[tuple[int, ReportedObjective]]:
    """Contractual ones first, and the worst of those first, so that a cut list loses what matters least."""

    def rank(each: ReportedObjective) -> tuple[bool, int, float]:
        overspent = (1 - (each.attainment_ratio or 0)) / max(1 - each.target_ratio, 1e-12)
        return (
            not each.contractual,
            _URGENCY.index(each.verdict),
            -overspent * (each.verdict is Verdict.BREACHED),
        )

    return list(enumerate(sorted(report.objectives, key=rank), 1))


def at_a_glance(report: Report, wording: Wording, max_rows: int) -> list[Block]:
    if not report.objectives:
        return [Paragraph("No objective was judged in this period.")]
    columns = [
        Column("Objective", 4.4),
        Column("Verdict", 1.85),
        *(Column(heading, 1.15, True) for heading in ("Attained", "Target", wording.previous)),
        Column("Error budget", 1.4, True),
    ]
    rows = [
        row(
            Cell(
                f"{position}. {each.objective}",
                [_about(each, report, wording), _promise(each, report, wording)],
                strong=True,
            ),
            _verdict(each),
            Cell(_attained(each, each), strong=True),
            format_percent(each.target_ratio),
            _attained(each.previous, each),
            _budget(each),
        )
        for position, each in ranked(report)[:max_rows]
    ]
    blocks: list[Block] = [Grid(columns, rows, splits=True)]
    if len(rows) < len(report.objectives):
        note = f"The first {len(rows)} of {len(report.objectives):,}, contractual and worst first."
        blocks.append(Paragraph(f"{note} In all: {_tally(report)}.", muted=True))
    return blocks


def attainment_chart(report: Report, wording: Wording) -> list[Block]:
    chart = figures.attainment_by_day(ranked(report)[:MAX_CARDS], wording.days)
    return [chart] if chart else []


def attainment_section(report: Report, wording: Wording, chart: list[Block]) -> Section:
    title, objectives = "Attainment and error budgets", ranked(report)
    if not objectives:
        return Section(title, [Paragraph("No objective was judged in this period.")])
    first, blocks = objectives[:MAX_CARDS], list[Block]()
    if len(first) < len(objectives):
        note = f"The first {len(first)} in detail, contractual and worst first. A table of all follows."
        blocks.append(Paragraph(note, muted=True, leads=True))
    blocks += [_card(position, each, report, wording) for position, each in first]
    blocks += chart
    if len(first) < len(objectives):
        shown = objectives[:MAX_OBJECTIVE_ROWS]
        blocks += [Heading("All objectives"), _table(shown, report, wording)]
        blocks += cut_note(len(shown), len(objectives), "objectives, contractual and worst first")
    return Section(title, blocks)


def _card(position: int, each: ReportedObjective, report: Report, wording: Wording) -> Card:
    aside = [f"{each.errors:,} failed"] * bool(each.errors)
    aside += [f"{each.unmeasured:,} not measured"] * bool(each.unmeasured)
    facts = [
        Fact(
            "Attained",
            Cell(_attained(each, each), [f"target {format_percent(each.target_ratio)}"], strong=True),
        ),
        Fact("95% interval", Cell(_interval(each))),
        Fact(
            f"Good {each.counted}",
            _good(each, ", ".join(aside)),
        ),
        Fact(wording.previous, _previous(each)),
    ]
    budget = _budget(each)
    if each.budget:
        spent = f"{each.budget.bad:,} bad, {int(each.budget.allowed):,} allowed"
        budget.notes = [spent] * bool(each.budget.total) + [each.budget.period]
    facts += [
        Fact("Error budget", budget),
        Fact("Basis", Cell(_basis(each), [_where(each)])),
        Fact("Coverage", Cell(each.coverage.label)),
    ]
    if each.unit:
        limit = [] if each.limit is None else [f"limit {each.amount(each.limit)}"]
        facts.append(Fact("Observed", Cell(known(each.amount(each.observed)), limit)))
    lines = [f"{_promise(each, report, wording)}.", each.reason]
    days = []
    if len(wording.days) <= _MAX_DAYS_ON_CARD:
        by_day = {day.day: day for day in each.days}
        days = (
            [
                Fact(
                    day_label(day),
                    _day(by_day.get(day), each) if day <= report.made_at.date() else Cell(TO_COME),
                )
                for day in wording.days
            ]
            if by_day
            else []
        )
    elif each.days:
        lines.append(f"By day: {_days_tally(each)}.")
    subtitle = f"{_about(each, report, wording)} · version {each.version}"
    return Card(f"{position}. {each.objective}", subtitle, _verdict(each), lines, facts, days)


def _table(objectives: list[tuple[int, ReportedObjective]], report: Report, wording: Wording) -> Grid:
    columns = [
        Column("Objective", 3.6),
        Column("Verdict", 1.7),
        Column("Attained, with\n95% interval", 1.75, True),
        Column("Good", 1.6, True),
        Column(wording.previous, 1.15, True),
        Column("Error budget", 1.35, True),
        Column("Basis", 1.8),
    ]
    rows = []
    for position, each in objectives:
        promise = _promise(each, report, wording)
        version = f", version {each.version}" if each.version > 1 else ""
        verdict, breached = _verdict(each), sum(day.verdict is Verdict.BREACHED for day in each.days)
        verdict.notes = [f"{counted(breached, 'day')} breached"] if breached else []
        observed = [] if each.observed is None else [each.amount(each.observed)]
        rows.append(
            row(
                Cell(
                    f"{position}. {each.objective}{version}",
                    [_about(each, report, wording), promise],
                    strong=True,
                ),
                verdict,
                Cell(_attained(each, each), [_interval(each), *observed], strong=True),
                _good(each, "" if each.counted == "requests" else each.counted),
                _attained(each.previous, each),
                _budget(each),
                Cell(_basis(each), [_where(each), f"coverage {each.coverage.label}"]),
            )
        )
    return Grid(columns, rows)


def _about(each: ReportedObjective, report: Report, wording: Wording) -> str:
    # A tenant's report has their name at the top of each page.
    whose = each.subject._replace(tenant=None) if each.tenant == report.tenant else each.subject
    subject = wording.marked(whose.label, each.simulated)
    return f"{subject} · {'contractual' if each.contractual else 'not contractual'}"


def _promise(each: ReportedObjective, report: Report, wording: Wording) -> str:
    whole = each.start <= report.start and each.end >= min(report.end, report.made_at)
    return each.description + ("" if whole else f", in force {wording.between(each.start, each.end)}")


def _verdict(each: ReportedObjective) -> Cell:
    return Cell(each.verdict_label, colour=VERDICT_COLOURS[each.verdict], strong=True)


def _attained(attainment: Attainment | ReportedObjective | None, each: ReportedObjective) -> str:
    return known(format_attainment(attainment.attainment_ratio if attainment else None, each.target_ratio))


def _good(each: ReportedObjective, note: str) -> Cell:
    notes = [note] if note else []
    if each.total and each.attainment_ratio is None:  # "All of them" would read as a promise kept.
        return Cell(UNKNOWN, [f"{each.total:,} seen", *notes])
    return (
        Cell(number(each.good), [f"of {each.total:,}", *notes]) if each.total else Cell("none counted", notes)
    )


def _interval(each: ReportedObjective) -> str:
    ends = [format_attainment(end, each.target_ratio) for end in each.attainment_interval or ()]
    return " to ".join(ends).replace("% to", " to") or UNKNOWN


def _previous(each: ReportedObjective) -> Cell:
    if each.previous is None:
        return Cell(UNKNOWN, ["not judged then"])
    observed = [] if each.previous.observed is None else [each.amount(each.previous.observed)]
    return Cell(_attained(each.previous, each), [", ".join([each.previous.verdict.label, *observed])])


def _budget(each: ReportedObjective) -> Cell:
    if each.budget is None or each.budget.left_ratio is None:
        return Cell(UNKNOWN)
    bar_ratio = None if each.budget.is_upper_bound else max(each.budget.left_ratio, 0)
    return Cell(each.budget.label, bar_ratio=bar_ratio)


def _basis(each: ReportedObjective) -> str:
    return " and ".join(_BASES.get(part, part) for part in each.basis.split("+"))


def _where(each: ReportedObjective) -> str:
    return "not measured" if each.measured_at is None else f"at the {each.measured_at}"


def _day(day: Attainment | None, each: ReportedObjective) -> Cell:
    if day is None:
        return Cell("not in force")
    if day.attainment_ratio is None:
        return Cell(UNKNOWN if day.total else "no data")
    return Cell(_attained(day, each), [day.verdict.label], VERDICT_COLOURS[day.verdict])


def _days_tally(each: ReportedObjective) -> str:
    counts = {verdict: sum(day.verdict is verdict for day in each.days) for verdict in _URGENCY}
    return ", ".join(
        f"{verdict.label} on {counted(count, 'day')}" for verdict, count in counts.items() if count
    )


def _tally(report: Report) -> str:
    labels = [
        each.verdict_label
        for each in sorted(report.objectives, key=lambda each: _URGENCY.index(each.verdict))
    ]
    return ", ".join(f"{labels.count(label):,} {label}" for label in dict.fromkeys(labels)).replace(
        " too little", " with too little"
    )
