"""The flags that say what an nvidia-smi log or a benchmark's results do not."""

from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from tailgauge.model.times import parse_rfc3339
from tailgauge.readers.smi_times import LogFacts
from tailgauge_agent.errors import TailgaugeError


def log_facts(node: str | None, deployment: str | None, zone: str | None, start: str | None) -> LogFacts:
    try:
        known_zone = ZoneInfo(zone) if zone else None
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise TailgaugeError(f"--zone must be a name such as UTC or Europe/Berlin, not {zone!r}") from None
    return LogFacts(node, deployment, known_zone, parse_rfc3339(start, "--start") if start else None)
