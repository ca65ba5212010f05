"""What is kept for how long, and what is held beyond that."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from tailgauge.model.times import Range, to_datetime

MOST_HELD_AT_ONCE = 10_000  # Days, of all the deployments and nodes in one request.
SAMPLES_EXPIRED = "the samples of this time have expired"


class Data(StrEnum):
    REQUESTS = "requests"
    SAMPLES = "samples"
    ROLLUPS = "rollups"

    @property
    def label(self) -> str:
        return "roll-ups" if self is Data.ROLLUPS else self.value


def expiry_note(kind: Data, expired: Sequence[Range]) -> str:
    """A sentence, or nothing."""
    if not expired:
        return ""
    return f"{kind.label.capitalize()} from before {to_datetime(expired[-1].end_us):%F %R} UTC have expired."


class HoldReason(StrEnum):
    UPGRADE = "upgrade"
    IMPORT = "import"
    LATE = "late"

    @property
    def label(self) -> str:
        return {"upgrade": "stored before retention", "import": "imported", "late": "arrived old"}[self]


class NewHold(BaseModel):
    kind: Literal["requests", "samples"]
    name: str = Field(min_length=1)  # The deployment of requests, or the node of samples.
    start: AwareDatetime
    end: AwareDatetime


class NewHolds(BaseModel):
    holds: list[NewHold] = Field(max_length=MOST_HELD_AT_ONCE)


class HoldsTaken(BaseModel):
    """A sender may not read, so this says nothing of what is stored."""

    taken: int


class Hold(BaseModel):
    id: str
    kind: Data
    name: str | None  # None is every deployment or node.
    start: datetime
    end: datetime
    reasons: list[HoldReason]


class Release(BaseModel):
    ids: list[str] = Field(min_length=1)


class Holds(BaseModel):
    holds: list[Hold]


class NextDrop(BaseModel):
    start: datetime
    end: datetime
    due: datetime
    waits_for: str | None


class Kept(BaseModel):
    kind: Data
    days: int | None  # None is for ever.
    bytes: int
    since: datetime | None  # The start of its oldest partition.
    next_drop: NextDrop | None


class RetentionStatus(BaseModel):
    kept: list[Kept]
    other_bytes: int
    holds: list[Hold]
