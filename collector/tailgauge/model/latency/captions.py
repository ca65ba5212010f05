"""Writes latencies that are known only within bounds, such as "100 to 250 ms"."""

from typing import Literal

from tailgauge.model.latency.buckets import BoundedPercentiles, Bounds
from tailgauge.model.latency.summary import Jitter, Latency
from tailgauge.model.units import UNKNOWN, format_ratio, format_seconds

PercentileName = Literal["p50", "p90", "p95", "p99"]
PERCENTILE_NAMES: tuple[PercentileName, ...] = ("p50", "p90", "p95", "p99")


def format_bounds(bounds: Bounds) -> str:
    """Formats bounds in seconds, such as "100 to 250 ms", "up to 10 ms" or "over 80 s"."""
    if bounds.upper is None:
        return f"over {_format_edge(bounds.lower)}" if bounds.lower else UNKNOWN
    if format_seconds(bounds.lower) == format_seconds(bounds.upper):
        return format_seconds(bounds.upper)
    if not bounds.lower:
        return f"up to {_format_edge(bounds.upper)}"
    lower, upper = _format_edge(bounds.lower), _format_edge(bounds.upper)
    return f"{lower.removesuffix(upper[upper.index(' ') :])} to {upper}"


def _format_edge(seconds: float) -> str:
    """Formats an edge as a round number, such as "25 ms" and not "25.0 ms"."""
    number, unit = format_seconds(seconds).split()
    return f"{number.rstrip('0').rstrip('.') if '.' in number else number} {unit}"


def format_percentile(latency: Latency | None, name: PercentileName) -> str:
    """Formats one percentile, as a number or as its bounds."""
    if isinstance(latency, BoundedPercentiles):
        return format_bounds(getattr(latency, name))
    return format_seconds(getattr(latency, name, None))


def format_mean(latency: Latency | None) -> str:
    """Formats the mean that an engine's histogram gives. It is empty for a latency from spans."""
    return format_seconds(latency.mean) if isinstance(latency, BoundedPercentiles) else ""


def format_ratio_bounds(bounds: Bounds, limit: float) -> str:
    """Formats bounds on a tail ratio, such as "2.00 to 7.50" or "at least 4.00". No ratio is below 1."""
    lower = format_ratio(bounds.lower, limit)
    if bounds.upper is None:
        return f"at least {lower}" if bounds.lower > 1 else UNKNOWN
    upper = format_ratio(bounds.upper, limit)
    return upper if lower == upper else f"{lower} to {upper}"


def format_tail_ratio(jitter: Jitter) -> str:
    """Formats P99 divided by P50, as a number or as its bounds."""
    if jitter.p99_over_p50_bounds:
        return format_ratio_bounds(jitter.p99_over_p50_bounds, jitter.limit)
    return format_ratio(jitter.p99_over_p50, jitter.limit)
