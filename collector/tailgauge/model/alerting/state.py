"""The working state of alerting: what the rules find in each check, and what is stored between checks."""

import json
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tailgauge.model.alerting.alerts import Alert, AlertContent, AlertName

AlertLabels = dict[str, str]


class AlertCause(NamedTuple):
    """What an incident's alert attributes the incident to."""

    cause: str  # The value of a `Cause`.
    culprit: str | None  # The name of the process, if one was identified.

    def corrects(self, earlier: "AlertCause") -> bool:
        """Whether this contradicts what was sent earlier. Naming a culprit for the first time does not."""
        if earlier.culprit:
            return self.culprit != earlier.culprit
        return self.cause != earlier.cause


@dataclass(frozen=True)
class AlertCondition:
    """A problem that an alert rule has found in this check, or has found to be over.

    Rules only report conditions. `alerts.lifecycle` decides whether one starts, updates or ends an alert.
    """

    key: str  # Identifies the same problem from one check to the next. See `build_alert_key`.
    name: AlertName
    scopes: list[AlertLabels]  # The labels of each thing that is affected. The alert shows the first.
    content: AlertContent
    began_us: int
    attribution: AlertCause | None = None  # Only for incidents.
    resolution: str | None = None  # Why it is over, or None while it continues.
    notify_if_over: bool = False  # Raise an alert although it is over, if there has been none for it.
    # The deployments whose outages account for the problem, each with the time of its last failure, in µs.
    outages: dict[str, int] = field(default_factory=dict)
    is_minor: bool = False  # The harm is too small to wake somebody, so the alert is a warning at most.

    @property
    def is_active(self) -> bool:
        return self.resolution is None

    @property
    def runbook(self) -> str:
        return self.attribution.cause if self.attribution else self.name.value


class TrackedAlert(BaseModel):
    """An alert with what the collector must remember about it. It is stored as JSON.

    The aliases are the keys in the stored JSON, and must not change.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    key: str
    alert: Alert
    scopes: list[AlertLabels]
    attribution: AlertCause | None = Field(
        default=None, validation_alias="blame", serialization_alias="blame"
    )
    outages: dict[str, int] = {}
    # The destinations for which a firing message was queued. Corrections and the resolve go to these.
    notified: list[str] = Field(default=[], validation_alias="told", serialization_alias="told")
    # The destinations that were skipped because another alert has notified them of the same outage.
    inhibited: list[str] = []
    clear_since_us: int | None = None  # Since when the problem has been gone, while it waits to resolve.

    @model_validator(mode="after")
    def _fill_in_runbook(self) -> Self:
        """Points an incident's alert to its cause's runbook, if an earlier version stored it with none."""
        if self.attribution and "runbook" not in self.alert.model_fields_set:
            self.alert.runbook = self.attribution.cause
        return self


class LastSeen(NamedTuple):
    """When data last arrived from a sender."""

    # "deployment" stands for a deployment's spans, and "metrics" for its engines' metrics. For
    # "newest_metrics", `at_us` is the time of the newest of those samples, and not that of their arrival.
    # A "lagging_replica" is one whose clock is behind. Its `name` is the replica's id.
    kind: Literal["agent", "deployment", "metrics", "newest_metrics", "lagging_replica"]
    name: str
    at_us: int  # By the collector's clock.
    simulated: bool


def build_alert_key(*parts: object) -> str:
    """Joins the values that identify a problem into one key. Keys are stored, so the format is fixed."""
    return json.dumps(parts)


def build_labels(**values: str | None) -> AlertLabels:
    """Returns the labels that have a value."""
    return {label: value for label, value in values.items() if value}
