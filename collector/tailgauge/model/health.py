"""A replica's state now, for a router."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from tailgauge.model.causes import Cause

State = Literal["healthy", "degraded", "learning", "idle", "unknown"]


class ReplicaHealth(BaseModel):
    deployment: str
    replica: str
    node: str | None
    state: State
    slowdown: float | None
    headroom_ratio: float | None
    drain: bool
    reason: str
    cause: Cause | None
    incident: int | None
    as_of: datetime | None
    simulated: bool


class Health(BaseModel):
    replicas: list[ReplicaHealth]
