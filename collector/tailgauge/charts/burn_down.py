"""What was left of an error budget over its period."""

from itertools import pairwise

import altair as alt

from tailgauge.charts.colours import BLUE, RED
from tailgauge.charts.figures import Figure, Key, of, template, y_up_to_top
from tailgauge.charts.time_axis import TimeAxis, tip_layer, to_ms, x
from tailgauge.model.pages.sla import BurnDown


@template
def _burn() -> list[alt.Chart]:
    return [
        of("zero").mark_rule(color=RED, strokeDash=[5, 3]).encode(y=y_up_to_top("left")),
        of("left")
        .mark_rule(color=BLUE, strokeWidth=2.2, strokeCap="round")
        .encode(x=x("start"), x2="end", y=y_up_to_top("before"), y2="left"),
        tip_layer(),
    ]


def burn_down_figure(burn: BurnDown, axis: TimeAxis) -> Figure:
    title = f"Error budget of {burn.standing.objective}, {burn.standing.subject.label}"
    title += " (simulated)" * burn.standing.simulated
    steps, tips, before = [], [], 100.0
    for (start, _), (end, ratio) in pairwise(burn.points):
        if ratio is not None:
            steps.append({"start": to_ms(start), "end": to_ms(end), "before": before, "left": 100 * ratio})
            tips.append(
                axis.tips(to_ms(start), to_ms(end), [f"From {before:,.1f}% to {100 * ratio:,.1f}% left"])
            )
            before = 100 * ratio
    if not steps:
        return Figure(title, None)
    rows = {"zero": [{"left": 0}], "left": steps, "tips": tips}
    spec = _burn(200, rows, **axis.values, unit="% left", bottom=min(before * 1.08, -5), top=105)
    return Figure(title, spec, [Key("left", BLUE), Key("all spent", RED, dash=1)])
