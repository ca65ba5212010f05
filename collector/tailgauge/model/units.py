"""Formats numbers with their units, for the terminal, the dashboard, alerts and reports."""

import math
from collections.abc import Sequence
from typing import Literal

UNKNOWN = "n/a"  # Shown for a value that was not measured.

Unit = Literal[
    "ratio", "times", "seconds", "count", "per_second", "bytes_per_second", "mhz", "celsius", "watts"
]
_UNIT_SUFFIXES = {"count": "", "per_second": "/s", "mhz": " MHz", "celsius": " °C", "watts": " W"}
_DURATION_UNITS = ((86400, "days"), (3600, "h"), (60, "min"))  # Each unit's length in seconds, and its name.
# Closer than this to its limit, a ratio with two decimals could look equal to the limit.
_NEAR_LIMIT_DISTANCE = 0.005


def format_amount(value: float, unit: Unit) -> str:
    """Formats a value in its unit, such as "46%", "1.43×" or "1,980 MHz"."""
    match unit:
        case "ratio":
            return f"{value:.0%}"
        case "times":
            return f"{value:.2f}×"
        case "seconds":
            return format_seconds(value)
        case "bytes_per_second":
            return f"{value / 1e9:,.1f} GB/s" if value >= 1e9 else f"{value / 1e6:.0f} MB/s"
    if 0.005 <= value < 0.2:  # One decimal would lose most of such a small value.
        decimals = 2
    elif value < 100:
        decimals = 1
    else:
        decimals = 0
    return f"{value:,.{decimals}f}".removesuffix(".0") + _UNIT_SUFFIXES[unit]


def format_seconds(seconds: float | None) -> str:
    """Formats a latency with about three significant digits, such as "8.25 ms", "144 ms" or "20.0 s"."""
    if seconds is None:
        return UNKNOWN
    # Each bound is where rounding would add a digit, so that 0.9996 reads "1.00 s" and not "1000 ms".
    if seconds < 0.009995:
        return f"{seconds * 1000:.2f} ms"
    if seconds < 0.09995:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.995:
        return f"{seconds:,.2f} s"
    return f"{seconds:,.1f} s"


def format_duration(seconds: float) -> str:
    """Formats a length of time in the largest unit that fits it at least twice, such as "90 s" or "3 h"."""
    for unit_seconds, unit in _DURATION_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_ratio(value: float | None, limit: float) -> str:
    """Formats a ratio with two decimals, or with four if it is very near its limit.

    A breach must not read as 1.15 against a limit of 1.15.
    """
    if value is None:
        return UNKNOWN
    decimals = 4 if abs(value - limit) < _NEAR_LIMIT_DISTANCE else 2
    return f"{value:.{decimals}f}"


def format_count(count: int, noun: str) -> str:
    """Formats a count with its noun, such as "1 request" or "1,200 requests"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_words(words: Sequence[str]) -> str:
    """Joins one or more words as in a sentence, such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def format_number(value: float) -> str:
    """Formats a configured number as it was written, without floating-point noise."""
    return f"{value:,.10g}"


def format_percent(ratio: float) -> str:
    """Formats a configured ratio as a percentage, without rounding it: 0.999 reads "99.9%"."""
    return f"{format_number(ratio * 100)}%"


def format_attainment(ratio: float | None, target_ratio: float) -> str:
    """Formats the share that an objective attained, with at least one more decimal than its target has.

    It is rounded down, so that a miss never reads as its target, nor a single failure as 100%.
    """
    if ratio is None:
        return UNKNOWN
    target_decimals = len(format_number(target_ratio * 100).partition(".")[2])
    decimals = max(2, target_decimals + 1)
    # Rounding first removes floating-point noise, which could take an exact value down by a whole digit.
    percent = math.floor(round(ratio * 10 ** (decimals + 2), 6)) / 10**decimals
    return "100%" if percent == 100 else f"{percent:.{decimals}f}%"
