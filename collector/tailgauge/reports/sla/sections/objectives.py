"""Builds the parts on objectives: the overview on the first page, and the section with their details."""

from collections import Counter

from tailgauge.charts.colors import VERDICT_COLORS
from tailgauge.model.sla import Attainment, ReportedObjective, SlaReport
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.status import Verdict, format_attainment_or_bounds, format_count_bounds
from tailgauge.model.units import format_count, format_percent
from tailgauge.reports.sla.blocks import (
    Block,
    CardBlock,
    HeadingBlock,
    LabeledCell,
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
from tailgauge.reports.sla.sections.charts import build_attainment_chart
from tailgauge.reports.sla.wording import UNKNOWN, ReportWording, format_day, spell_out_unknown

# These keep the report of a large fleet readable. The spreadsheet formats always have every row.
_MAX_CARDS = 6
_MAX_OBJECTIVE_ROWS = 120
# A card has room for this many days. For a longer range it only counts them by verdict.
_MAX_DAYS_ON_CARD = 8

_METRIC_LABELS = {metric.value: metric.label for metric in LatencyMetric}
_NO_OBJECTIVES_TEXT = "No objective was judged in this period."


def rank_objectives(report: SlaReport) -> list[tuple[int, ReportedObjective]]:
    """Numbers the objectives from 1: contractual ones first, and among those the worst first.

    All tables and charts use these numbers, and a list that is cut short loses what matters least.
    """

    def get_sort_key(objective: ReportedObjective) -> tuple[bool, int, float]:
        budget_use = 0.0
        if objective.verdict is Verdict.BREACHED:
            budget_use = (1 - (objective.max_attainment_ratio or 0)) / max(1 - objective.target_ratio, 1e-12)
        return not objective.contractual, objective.verdict.sort_order, -budget_use

    return list(enumerate(sorted(report.objectives, key=get_sort_key), 1))


def build_overview_blocks(report: SlaReport, wording: ReportWording, max_rows: int) -> list[Block]:
    """Builds the first page's table of objectives. If some do not fit, a note counts all by verdict."""
    if not report.objectives:
        return [ParagraphBlock(_NO_OBJECTIVES_TEXT)]
    columns = [
        TableColumn("Objective", 4.4),
        TableColumn("Verdict", 1.85),
        make_numeric_column("Attained", 1.15),
        make_numeric_column("Target", 1.15),
        make_numeric_column(wording.previous_period, 1.15),
        make_numeric_column("Error budget", 1.4),
    ]
    rows = [
        make_row(
            _make_name_cell(f"{number}. {objective.objective}", objective, report, wording),
            _make_verdict_cell(objective),
            TextCell(_format_attainment(objective, objective), is_bold=True),
            format_percent(objective.target_ratio),
            _format_attainment(objective.previous, objective),
            _make_budget_cell(objective),
        )
        for number, objective in rank_objectives(report)[:max_rows]
    ]
    blocks: list[Block] = [TableBlock(columns, rows, may_split=True)]
    if len(rows) < len(report.objectives):
        note = (
            f"The first {len(rows)} of {len(report.objectives):,}, contractual and worst first."
            f" In all: {_count_objectives_by_verdict(report)}."
        )
        blocks.append(ParagraphBlock(note, is_muted=True))
    return blocks


def build_attainment_chart_blocks(report: SlaReport, wording: ReportWording) -> list[Block]:
    """Returns the chart of the objectives that get a card, or no block if they have no data."""
    chart = build_attainment_chart(rank_objectives(report)[:_MAX_CARDS], wording.days)
    return [chart] if chart else []


def build_attainment_section(
    report: SlaReport, wording: ReportWording, chart_blocks: list[Block]
) -> ReportSection:
    """Shows a card for each of the first objectives, then the chart, and then a table if there are more."""
    title = "Attainment and error budgets"
    ranked = rank_objectives(report)
    if not ranked:
        return ReportSection(title, [ParagraphBlock(_NO_OBJECTIVES_TEXT)])
    cards = [_build_card(number, objective, report, wording) for number, objective in ranked[:_MAX_CARDS]]
    if len(ranked) <= _MAX_CARDS:
        return ReportSection(title, [*cards, *chart_blocks])

    listed = ranked[:_MAX_OBJECTIVE_ROWS]
    blocks = [
        make_introduction(
            f"The first {len(cards)} in detail, contractual and worst first. A table of all follows."
        ),
        *cards,
        *chart_blocks,
        HeadingBlock("All objectives"),
        _build_full_table(listed, report, wording),
        *make_truncation_note(len(listed), len(ranked), "objectives, contractual and worst first"),
    ]
    return ReportSection(title, blocks)


def _build_card(
    number: int, objective: ReportedObjective, report: SlaReport, wording: ReportWording
) -> CardBlock:
    lines = [f"{_describe_promise(objective, report, wording)}.", objective.reason]
    day_cells = []
    if objective.days and len(wording.days) <= _MAX_DAYS_ON_CARD:
        day_cells = _list_day_cells(objective, report, wording)
    elif objective.days:
        lines.append(f"By day: {_count_days_by_verdict(objective)}.")
    return CardBlock(
        title=f"{number}. {objective.objective}",
        subtitle=f"{_describe_subject(objective, report, wording)} · version {objective.version}",
        verdict=_make_verdict_cell(objective),
        lines=lines,
        facts=_list_card_facts(objective, wording),
        days=day_cells,
    )


def _list_card_facts(objective: ReportedObjective, wording: ReportWording) -> list[LabeledCell]:
    """Returns the labeled figures on an objective's card, in the order in which they are shown."""
    count_notes = []
    if objective.errors:
        count_notes.append(f"{objective.errors:,} failed")
    if objective.unmeasured:
        count_notes.append(f"{objective.unmeasured:,} not measured")

    budget_cell = _make_budget_cell(objective)
    if budget := objective.budget:
        bad = format_count_bounds(budget.bad, budget.undecided)
        spent_notes = [f"{bad} bad, {int(budget.allowed):,} allowed"] if budget.total else []
        budget_cell.notes = [*spent_notes, budget.period]

    target_note = f"target {format_percent(objective.target_ratio)}"
    facts = [
        LabeledCell(
            "Attained", TextCell(_format_attainment(objective, objective), [target_note], is_bold=True)
        ),
        LabeledCell("95% interval", TextCell(_format_interval(objective))),
        LabeledCell(f"Good {objective.counted}", _make_good_cell(objective, ", ".join(count_notes))),
        LabeledCell(wording.previous_period, _make_previous_cell(objective)),
        LabeledCell("Error budget", budget_cell),
        LabeledCell("Basis", TextCell(_format_basis(objective), [objective.source_label])),
        LabeledCell("Coverage", TextCell(objective.coverage.label)),
    ]
    if objective.unit:
        observed = spell_out_unknown(objective.observed_label)
        limit_notes = [] if objective.limit is None else [f"limit {objective.format_amount(objective.limit)}"]
        facts.append(LabeledCell("Observed", TextCell(observed, limit_notes)))
    return facts


def _list_day_cells(
    objective: ReportedObjective, report: SlaReport, wording: ReportWording
) -> list[LabeledCell]:
    attainments = {attainment.day: attainment for attainment in objective.days}
    cells = []
    for day in wording.days:
        attainment = attainments.get(day)
        if day > report.made_at.date():
            cell = TextCell("to come")
        elif attainment is None:
            cell = TextCell("not in force")
        elif attainment.attainment_ratio is None and not attainment.attainment_bounds:
            cell = TextCell(UNKNOWN if attainment.total else "no data")
        else:
            verdict = attainment.verdict
            cell = TextCell(
                _format_attainment(attainment, objective), [verdict.label], VERDICT_COLORS[verdict]
            )
        cells.append(LabeledCell(format_day(day), cell))
    return cells


def _build_full_table(
    numbered_objectives: list[tuple[int, ReportedObjective]], report: SlaReport, wording: ReportWording
) -> TableBlock:
    """Builds the table of all objectives, which holds a card's main figures in each row."""
    columns = [
        TableColumn("Objective", 3.6),
        TableColumn("Verdict", 1.7),
        make_numeric_column("Attained, with\n95% interval", 1.75),
        make_numeric_column("Good", 1.6),
        make_numeric_column(wording.previous_period, 1.15),
        make_numeric_column("Error budget", 1.35),
        TableColumn("Basis", 1.8),
    ]
    rows = []
    for number, objective in numbered_objectives:
        name = f"{number}. {objective.objective}"
        if objective.version > 1:
            name += f", version {objective.version}"
        verdict_cell = _make_verdict_cell(objective)
        if breached_days := sum(day.verdict is Verdict.BREACHED for day in objective.days):
            verdict_cell.notes = [f"{format_count(breached_days, 'day')} breached"]
        attainment_notes = [_format_interval(objective)]
        if objective.observed is not None or objective.observed_bounds:
            attainment_notes.append(spell_out_unknown(objective.observed_label))
        basis_notes = [objective.source_label, f"coverage {objective.coverage.label}"]
        rows.append(
            make_row(
                _make_name_cell(name, objective, report, wording),
                verdict_cell,
                TextCell(_format_attainment(objective, objective), attainment_notes, is_bold=True),
                _make_good_cell(objective, "" if objective.counted == "requests" else objective.counted),
                _format_attainment(objective.previous, objective),
                _make_budget_cell(objective),
                TextCell(_format_basis(objective), basis_notes),
            )
        )
    return TableBlock(columns, rows)


def _describe_subject(objective: ReportedObjective, report: SlaReport, wording: ReportWording) -> str:
    subject = objective.subject
    if subject.tenant == report.tenant:  # A tenant's report already has that name at the top of each page.
        subject = subject._replace(tenant=None)
    label = wording.mark_simulated(subject.label, objective.simulated)
    return f"{label} · {'contractual' if objective.contractual else 'not contractual'}"


def _describe_promise(objective: ReportedObjective, report: SlaReport, wording: ReportWording) -> str:
    """Returns the objective's description, and when it was in force if that was not the whole range."""
    if objective.start <= report.start and objective.end >= min(report.end, report.made_at):
        return objective.description
    return f"{objective.description}, in force {wording.format_range(objective.start, objective.end)}"


def _make_name_cell(
    name: str, objective: ReportedObjective, report: SlaReport, wording: ReportWording
) -> TextCell:
    notes = [_describe_subject(objective, report, wording), _describe_promise(objective, report, wording)]
    return TextCell(name, notes, is_bold=True)


def _make_verdict_cell(objective: ReportedObjective) -> TextCell:
    return TextCell(objective.verdict_label, color=VERDICT_COLORS[objective.verdict], is_bold=True)


def _make_good_cell(objective: ReportedObjective, note: str) -> TextCell:
    notes = [note] if note else []
    if not objective.total:
        return TextCell("none counted", notes)
    if objective.max_attainment_ratio is None:  # "2,000 of 2,000" would read as a promise that was kept.
        return TextCell(UNKNOWN, [f"{objective.total:,} seen", *notes])
    return TextCell(
        format_count_bounds(objective.good, objective.undecided), [f"of {objective.total:,}", *notes]
    )


def _make_previous_cell(objective: ReportedObjective) -> TextCell:
    previous = objective.previous
    if previous is None:
        return TextCell(UNKNOWN, ["not judged then"])
    note = previous.verdict.label
    if previous.observed is not None or previous.observed_bounds:
        observed = objective.format_amount_or_bounds(previous.observed, previous.observed_bounds)
        note += f", {spell_out_unknown(observed)}"
    return TextCell(_format_attainment(previous, objective), [note])


def _make_budget_cell(objective: ReportedObjective) -> TextCell:
    budget = objective.budget
    if budget is None:
        return TextCell(UNKNOWN)
    if budget.left_ratio is None or budget.is_upper_bound:  # A bar would make a bound look certain.
        return TextCell(budget.label)
    return TextCell(budget.label, bar_ratio=max(budget.left_ratio, 0))


def _format_attainment(
    attainment: Attainment | ReportedObjective | None, objective: ReportedObjective
) -> str:
    """Formats an attainment with as many digits as the objective's target calls for."""
    if attainment is None:
        return UNKNOWN
    ratio, bounds = attainment.attainment_ratio, attainment.attainment_bounds
    return spell_out_unknown(format_attainment_or_bounds(ratio, bounds, objective.target_ratio))


def _format_interval(objective: ReportedObjective) -> str:
    interval = objective.attainment_interval
    return spell_out_unknown(format_attainment_or_bounds(None, interval, objective.target_ratio))


def _format_basis(objective: ReportedObjective) -> str:
    return " and ".join(_METRIC_LABELS.get(name, name) for name in objective.basis.split("+"))


def _count_days_by_verdict(objective: ReportedObjective) -> str:
    """Returns a text such as "breached on 2 days, met on 28 days"."""
    verdicts = sorted((day.verdict for day in objective.days), key=lambda verdict: verdict.sort_order)
    return ", ".join(
        f"{verdict.label} on {format_count(days, 'day')}" for verdict, days in Counter(verdicts).items()
    )


def _count_objectives_by_verdict(report: SlaReport) -> str:
    """Returns a text such as "3 breached, 1 with too little data, 96 met"."""
    worst_first = sorted(report.objectives, key=lambda objective: objective.verdict.sort_order)
    parts = []
    for label, count in Counter(objective.verdict_label for objective in worst_first).items():
        phrase = f"with {label}" if label == Verdict.TOO_LITTLE_DATA.label else label
        parts.append(f"{count:,} {phrase}")
    return ", ".join(parts)
