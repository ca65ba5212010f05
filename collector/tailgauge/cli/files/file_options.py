"""Parses --node, --deployment, --zone, --start and --column, which supply what a file does not say."""

from collections.abc import Sequence
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from tailgauge.model.times import parse_rfc3339
from tailgauge.readers.input_file import FileOptions
from tailgauge.readers.request_tables.choices import parse_column_choice
from tailgauge_agent.shared.errors import TailgaugeError


def parse_file_options(
    node: str | None = None,
    deployment: str | None = None,
    zone_name: str | None = None,
    start_text: str | None = None,
    column_texts: Sequence[str] | None = None,
) -> FileOptions:
    """Returns the flags' values for the readers. Raises TailgaugeError for one that is malformed."""
    try:
        zone = ZoneInfo(zone_name) if zone_name else None
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise TailgaugeError(
            f"--zone must be a name such as UTC or Europe/Berlin, not {zone_name!r}"
        ) from None
    start = parse_rfc3339(start_text, "--start") if start_text else None
    columns = tuple(dict.fromkeys(map(parse_column_choice, column_texts or ())))
    return FileOptions(node, deployment, zone, start, columns)


def require_input(paths: Sequence[Path] | None, has_prometheus: bool) -> None:
    """Raises TailgaugeError if a command was given nothing to read."""
    if not paths and not has_prometheus:
        raise TailgaugeError("give the files to read, or a Prometheus with --prometheus URL --last 7d")
