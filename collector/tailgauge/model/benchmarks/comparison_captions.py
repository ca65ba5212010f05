"""The captions and table cells of a comparison, which the terminal and the dashboard share."""

from tailgauge.model.benchmarks.comparisons import MetricDifference, SideSummary
from tailgauge.model.latency.captions import format_bounds
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.units import UNKNOWN, format_count, format_seconds

_SHORT_LABELS = {
    LatencyMetric.TTFT: "TTFT",
    LatencyMetric.TPOT: "TPOT",
    LatencyMetric.TOKEN_GAP: "Gap",
    LatencyMetric.E2E: "E2E",
}


def describe_side(side: SideSummary, with_speed: bool = True) -> str:
    """Returns a caption such as "1,000 requests at the client, 412.5 tokens/s"."""
    place = "by the engine's metrics" if side.counted_from == "metrics" else f"at the {side.vantage}"
    caption = f"{format_count(side.requests, 'request')} {place}"
    if with_speed and side.output_tokens_per_second:
        caption += f", {side.output_tokens_per_second:,.1f} tokens/s"
    return caption


def format_difference_cells(difference: MetricDifference) -> list[str]:
    """Returns five cells for a table row: the metric, A's value, B's value, the change and its interval."""
    if difference.metric in _SHORT_LABELS:
        figure = f"P{difference.percentile}" if difference.percentile else "mean"
        title = f"{_SHORT_LABELS[LatencyMetric(difference.metric)]} {figure}"
        sides = ((difference.a, difference.a_bounds), (difference.b, difference.b_bounds))
        values = [format_bounds(bounds) if bounds else format_seconds(seconds) for seconds, bounds in sides]
        format_change = "{:.2f}×".format
    else:
        title = "failed"
        values = [UNKNOWN if ratio is None else f"{ratio:.1%}" for ratio in (difference.a, difference.b)]
        format_change = "{:+.1%}".format
    change = "" if difference.change is None else format_change(difference.change)
    interval = " to ".join(map(format_change, difference.interval or ()))
    return [title, *values, change, interval]
