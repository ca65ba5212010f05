"""Words on a comparison that the terminal and the dashboard share."""

from tailgauge.model.comparisons import Difference, Side
from tailgauge.model.objectives import Latency
from tailgauge.model.units import UNKNOWN, counted, format_seconds

_TITLES = {Latency.TTFT: "TTFT", Latency.TPOT: "TPOT", Latency.TOKEN_GAP: "Gap", Latency.E2E: "E2E"}


def side_facts(side: Side, with_speed: bool = True) -> str:
    rate = side.output_tokens_per_second
    speed = f", {rate:,.1f} tokens/s" if rate and with_speed else ""
    return f"{counted(side.requests, 'request')} at the {side.vantage}{speed}"


def difference_cells(one: Difference) -> list[str]:
    """Its title, A, B, the change and its interval."""
    if one.percentile:
        title = f"{_TITLES[Latency(one.metric)]} P{one.percentile}"
        figures = [format_seconds(seconds) for seconds in (one.a, one.b)]
        form = "{:.2f}×"
    else:
        title, figures = "failed", [UNKNOWN if share is None else f"{share:.1%}" for share in (one.a, one.b)]
        form = "{:+.1%}"
    change = "" if one.change is None else form.format(one.change)
    return [title, *figures, change, " to ".join(map(form.format, one.interval or ()))]
