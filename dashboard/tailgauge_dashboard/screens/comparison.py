"""The part of the runs page that compares two runs or deployments, A and B."""

from collections.abc import Sequence

from tailgauge.charts.colors import GREEN, RED
from tailgauge.model.benchmarks.comparison_captions import describe_side, format_difference_cells
from tailgauge.model.benchmarks.comparisons import (
    DifferenceFinding,
    MetricDifference,
    SideComparison,
    SideSummary,
)
from tailgauge.model.benchmarks.runs import RunEntry
from tailgauge_agent.shared.errors import BadPayloadError
from tailgauge_dashboard.components.cards import render_simulated_badge
from tailgauge_dashboard.components.context import PageContext
from tailgauge_dashboard.components.forms import input_field, select_field, submit_button, url_form
from tailgauge_dashboard.components.markup import (
    Html,
    badge,
    bullet_list,
    collapsible,
    draw,
    format_error,
    lead,
    muted,
    notice,
    section,
    tag,
)
from tailgauge_dashboard.components.tables import CsvRecord, HtmlColumn, render_table

_FINDING_BADGES = {
    DifferenceFinding.WORSE: badge("▲ worse", RED),
    DifferenceFinding.BETTER: badge("▼ better", GREEN),
}
# The titles of the cells that `format_difference_cells` returns.
_CELL_TITLES = ("Figure", "A", "B", "B against A", "95% interval")


def draw_comparison(runs: Sequence[RunEntry], context: PageContext) -> None:
    """Draws the form that chooses A and B, and their comparison once both are chosen."""
    url = context.url
    operands = _list_operands(runs, context)
    if not operands:
        return
    fields = []
    for side in ("a", "b"):
        fields.append(select_field(side.upper(), side, {"": "Choose…"} | operands, url.get(side)))
        period = f"{side}_period"
        fields.append(input_field("Period", period, url.get(period), placeholder="7d", size="10"))
    hint = muted("A period is for a deployment: 24h, 2026-12-21, 2026-W51 or 2026-12.")
    draw(section("Compare"), url_form(url, *fields, submit_button("Compare")), hint)
    if not (url.get("a") and url.get("b")):
        return

    parameters = {name: url.get(name) or "" for name in ("a", "b", "a_period", "b_period")}
    try:
        result = context.client.get_comparison(parameters)
    except BadPayloadError as error:
        draw(notice(format_error(error)))
        return
    # Runs with several load levels give a comparison for each level that they share.
    is_collapsed = len(result.comparisons) > 1
    parts = [
        _render_comparison(comparison, number, is_collapsed)
        for number, comparison in enumerate(result.comparisons, 1)
    ]
    for letter, unmatched_names in (("A", result.only_in_a), ("B", result.only_in_b)):
        if unmatched_names:
            parts.append(muted(f"Not compared, as only {letter} has them: {'; '.join(unmatched_names)}"))
    draw(*parts)


def _list_operands(runs: Sequence[RunEntry], context: PageContext) -> dict[str, str]:
    """Returns the label of everything that can be compared, by its value in the URL."""
    operands = {}
    for run in runs:
        operands[f"run:{run.id}"] = f"Run {run.id}: {run.name}"
        if len(run.parts) > 1:
            for number, part in enumerate(run.parts, 1):
                operands[f"run:{run.id}:{number}"] = f"Run {run.id}, only {part}"
    for deployment in context.catalog.deployments:
        operands[f"deployment:{deployment.name}"] = f"Deployment {deployment.name}"
    return operands


def _render_comparison(comparison: SideComparison, number: int, is_collapsed: bool) -> Html:
    table = _render_difference_table(comparison, number)
    return tag(
        "div",
        lead(tag("strong", comparison.summary)),
        _render_side("A", comparison.a),
        _render_side("B", comparison.b),
        bullet_list(comparison.caveats),
        collapsible("Its figures", f"figures {number}", table) if is_collapsed else table,
    )


def _render_side(letter: str, side: SideSummary) -> Html:
    return muted(f"{letter}: {side.name}, {describe_side(side)} ", render_simulated_badge(side.simulated))


def _render_difference_table(comparison: SideComparison, number: int) -> Html:
    """Returns a table with a row for each figure that at least one side has."""

    def make_column(index: int, title: str) -> HtmlColumn[MetricDifference]:
        return HtmlColumn(title, lambda difference: format_difference_cells(difference)[index], index > 0)

    def to_csv_record(difference: MetricDifference) -> CsvRecord:
        interval_low, interval_high = difference.interval or (None, None)
        return difference.model_dump(exclude={"interval", "a_bounds", "b_bounds"}) | {
            "interval_low": interval_low,
            "interval_high": interval_high,
            "a_name": comparison.a.name,
            "b_name": comparison.b.name,
            "simulated": comparison.a.simulated or comparison.b.simulated,
            **{
                f"{letter}_{side}": getattr(bounds, side, None)
                for letter, bounds in (("a", difference.a_bounds), ("b", difference.b_bounds))
                for side in ("lower", "upper")
            },
        }

    columns = [make_column(index, title) for index, title in enumerate(_CELL_TITLES)]
    columns.append(HtmlColumn("B is", _render_finding))
    differences = [
        difference for difference in comparison.differences if difference.has_a or difference.has_b
    ]
    return render_table(f"comparison {number}", differences, columns, to_csv_record)


def _render_finding(difference: MetricDifference) -> Html:
    return _FINDING_BADGES.get(difference.finding) or muted(difference.finding.replace("_", " "))
