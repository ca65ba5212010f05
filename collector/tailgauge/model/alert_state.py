"""What calls for an alert now, and what is remembered of each alert between checks."""

import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import BaseModel

from tailgauge.model.alerts import Alert, AlertName, Story

Labels = dict[str, str]


class Blame(NamedTuple):
    cause: str
    culprit: str | None

    def corrects(self, told: "Blame") -> bool:
        """A name found later only adds to what was told."""
        return self.culprit != told.culprit if told.culprit else self.cause != told.cause


@dataclass(frozen=True)
class Condition:
    key: str
    name: AlertName
    scopes: list[Labels]  # One for each thing that it hurts.
    story: Story
    began_us: int
    blame: Blame | None = None
    resolution: str | None = None  # Set once it is over.
    worth_telling: bool = False  # Although it is over, if nobody has heard of it.
    # The deployments whose outages account for it, each with the time of its last failure.
    outages: dict[str, int] = field(default_factory=dict)


class Tracked(BaseModel):
    key: str
    alert: Alert
    scopes: list[Labels]
    blame: Blame | None = None
    outages: dict[str, int] = {}
    told: list[str] = []  # Destinations.
    inhibited: list[str] = []  # Destinations that another alert has notified of the same outage.
    clear_since_us: int | None = None


class Heard(NamedTuple):
    kind: Literal["agent", "deployment", "lagging_replica"]  # The last is named by its id.
    name: str
    at_us: int
    simulated: bool


def alert_key(*parts: object) -> str:
    return json.dumps(parts)


def labels_of(**names: str | None) -> Labels:
    return {label: name for label, name in names.items() if name}
