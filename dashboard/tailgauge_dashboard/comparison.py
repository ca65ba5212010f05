"""Two runs or deployments side by side."""

from collections.abc import Sequence

from tailgauge.charts.colours import GREEN, RED
from tailgauge.model.comparison_captions import difference_cells, side_facts
from tailgauge.model.comparisons import Comparison, Difference, Finding
from tailgauge.model.runs import RunEntry
from tailgauge_agent.errors import BadPayloadError
from tailgauge_dashboard.parts.cards import simulated_badge
from tailgauge_dashboard.parts.controls import choice, entry, form, submit
from tailgauge_dashboard.parts.frame import sentence
from tailgauge_dashboard.parts.markup import (
    Html,
    badge,
    lead,
    listing,
    muted,
    notice,
    section,
    show,
    tag,
    unfolding,
)
from tailgauge_dashboard.parts.tables import Column, table
from tailgauge_dashboard.parts.view import View

_FINDINGS = {Finding.WORSE: badge("▲ worse", RED), Finding.BETTER: badge("▼ better", GREEN)}


def draw_comparison(runs: Sequence[RunEntry], view: View) -> None:
    address, options = view.address, {"": "Choose…"}
    for run in runs:
        options[f"run:{run.id}"] = f"Run {run.id}: {run.name}"
        parts = enumerate(run.parts if len(run.parts) > 1 else [], 1)
        options |= {f"run:{run.id}:{number}": f"Run {run.id}, only {part}" for number, part in parts}
    options |= {f"deployment:{one.name}": f"Deployment {one.name}" for one in view.catalog.deployments}
    if len(options) == 1:
        return
    fields = [
        field
        for key in "ab"
        for field in (
            choice(key.upper(), key, options, address.get(key)),
            entry("Period", f"{key}_period", address.get(f"{key}_period"), placeholder="7d", size="10"),
        )
    ]
    hint = muted("A period is for a deployment: 24h, 2026-12-21, 2026-W51 or 2026-12.")
    show(section("Compare"), form(address, *fields, submit("Compare")), hint)
    if not (address.get("a") and address.get("b")):
        return
    try:
        found = view.client.comparison(
            {key: address.get(key) or "" for key in ("a", "b", "a_period", "b_period")}
        )
    except BadPayloadError as error:
        show(notice(sentence(error)))
        return
    left_out = (
        muted(f"Not compared, as only {letter} has them: {'; '.join(names)}")
        for letter, names in (("A", found.only_in_a), ("B", found.only_in_b))
        if names
    )
    show(
        *(
            _comparison(one, place, len(found.comparisons) > 1)
            for place, one in enumerate(found.comparisons, 1)
        ),
        *left_out,
    )


def _comparison(comparison: Comparison, place: int, folded: bool) -> Html:
    def cell(at: int, title: str) -> Column[Difference]:
        return Column(title, lambda one: difference_cells(one)[at], at > 0)

    def record(one: Difference) -> dict[str, object]:
        low, high = one.interval or (None, None)
        sides = {
            "a_name": comparison.a.name,
            "b_name": comparison.b.name,
            "simulated": comparison.a.simulated or comparison.b.simulated,
        }
        return one.model_dump(exclude={"interval"}) | {"interval_low": low, "interval_high": high} | sides

    columns = [
        *(cell(at, title) for at, title in enumerate(("Figure", "A", "B", "B against A", "95% interval"))),
        Column[Difference](
            "B is", lambda one: _FINDINGS.get(one.finding) or muted(one.finding.replace("_", " "))
        ),
    ]
    rows = [one for one in comparison.differences if one.a is not None or one.b is not None]
    figures = table(f"comparison {place}", rows, columns, record)
    return tag(
        "div",
        lead(tag("strong", comparison.summary)),
        *(
            muted(f"{letter}: {side.name}, {side_facts(side)} ", simulated_badge(side.simulated))
            for letter, side in (("A", comparison.a), ("B", comparison.b))
        ),
        listing(comparison.caveats),
        unfolding("Its figures", f"figures {place}", figures) if folded else figures,
    )
