"""What a file can hold."""

from dataclasses import dataclass
from typing import Any

from tailgauge.model.skips import Skip
from tailgauge_agent.otlp.messages import Export

BAD_LINE = "unreadable line or record"
SUMMARY_ONLY = "summary without single requests"


@dataclass(frozen=True)
class Batch:
    """An agent's batch of samples."""

    document: dict[str, Any]


@dataclass(frozen=True)
class Notice:
    """Something that had to be assumed, and that the user should hear of."""

    text: str
    unsound_deployment: str | None = None  # Set if the figures of that deployment must not pass a check.


Payload = Export | Batch | Skip | Notice
