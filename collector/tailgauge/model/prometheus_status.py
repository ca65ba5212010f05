"""How far the collector has read each Prometheus that it follows. This is the JSON of /api/v1/prometheus."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

SourceState = Literal["starting", "catching_up", "following", "failing"]


class SourceStatus(BaseModel):
    """The state of one `[[prometheus]]` of the config file."""

    name: str
    url: str  # Without a user, a password or a query.
    state: SourceState
    # All that the server had between these two times is stored. They are None before the first reading.
    read_from: datetime | None = None
    read_until: datetime | None = None
    engines: int = 0  # How many had samples at the end of that time.
    error: str | None = None  # Why the latest reading failed. Finding no engine is a failure too.
    failing_since: datetime | None = None


class SourceStatuses(BaseModel):
    """The state of each `[[prometheus]]`, in the order of the config file."""

    sources: list[SourceStatus]
