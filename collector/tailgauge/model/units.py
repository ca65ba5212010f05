"""Figures as people read them."""

UNKNOWN = "n/a"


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
