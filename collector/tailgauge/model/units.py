"""Figures as people read them."""

import math
from typing import Literal

UNKNOWN = "n/a"

Unit = Literal[
    "ratio", "times", "seconds", "count", "per_second", "bytes_per_second", "mhz", "celsius", "watts"
]
_SUFFIXES = {"count": "", "per_second": "/s", "mhz": " MHz", "celsius": " °C", "watts": " W"}


def format_amount(value: float, unit: Unit) -> str:
    match unit:
        case "ratio":
            return f"{value:.0%}"
        case "times":
            return f"{value:.2f}×"
        case "seconds":
            return format_seconds(value)
        case "bytes_per_second":
            return f"{value / 1e9:,.1f} GB/s" if value >= 1e9 else f"{value / 1e6:.0f} MB/s"
    digits = 2 if 0.005 <= value < 0.2 else 1 if value < 100 else 0
    return f"{value:,.{digits}f}".removesuffix(".0") + _SUFFIXES[unit]


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds < 0.9995:
        return f"{seconds * 1000:.{2 if seconds < 0.009995 else 1 if seconds < 0.09995 else 0}f} ms"
    return f"{seconds:,.{2 if seconds < 9.995 else 1}f} s"


def format_duration(seconds: float) -> str:
    for unit_seconds, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_ratio(value: float | None, limit: float) -> str:
    if value is None:
        return UNKNOWN
    # A breach must not read as 1.15 against a limit of 1.15.
    return f"{value:.{4 if abs(value - limit) < 0.005 else 2}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_number(value: float) -> str:
    """As it was written, without a float's noise."""
    return f"{value:,.10g}"


def format_percent(ratio: float) -> str:
    return f"{format_number(ratio * 100)}%"


def format_attainment(ratio: float | None, target_ratio: float) -> str:
    """Rounded down, so that a miss never reads as its target, nor a failure as 100%."""
    if ratio is None:
        return UNKNOWN
    digits = max(2, len(format_number(target_ratio * 100).partition(".")[2]) + 1)
    return f"{math.floor(round(ratio * 10 ** (digits + 2), 6)) / 10**digits:.{digits}f}%".replace(
        f"100.{'0' * digits}", "100"
    )
