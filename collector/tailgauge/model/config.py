"""A config file once it is read and checked, less its `[server]` table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from pydantic import SecretStr

from tailgauge.model.alerts import AlertName, Severity
from tailgauge.model.names import clean_name
from tailgauge.model.objectives import Terms
from tailgauge.model.retention import Data
from tailgauge_agent.errors import NotFoundError, TailgaugeError

# None is off.
DEFAULT_SEVERITIES: Mapping[AlertName, Severity | None] = {
    AlertName.FAST_BURN: Severity.CRITICAL,
    AlertName.SLOW_BURN: Severity.WARNING,
    AlertName.TAIL_RATIO: Severity.NOTICE,
    AlertName.NEIGHBOR: Severity.CRITICAL,
    AlertName.SUSPECTED_CONTENTION: Severity.WARNING,
    AlertName.HARDWARE: Severity.CRITICAL,
    AlertName.ENGINE_STALL: Severity.CRITICAL,
    AlertName.REQUEST_FAILURES: Severity.CRITICAL,
    AlertName.OTHER_INCIDENT: None,
    AlertName.SILENT_AGENT: Severity.WARNING,
    AlertName.SILENT_DEPLOYMENT: Severity.CRITICAL,
    AlertName.CONFIG_ERROR: Severity.WARNING,
}

# A calendar month's report can be asked for again, under new terms, with every request at hand.
DEFAULT_RETENTION_DAYS = {Data.REQUESTS: 35, Data.SAMPLES: 14, Data.ROLLUPS: 400}


class DestinationKind(StrEnum):
    WEBHOOK = "webhook"
    SLACK = "slack"
    PAGERDUTY = "pagerduty"
    ALERTMANAGER = "alertmanager"

    @property
    def takes_groups(self) -> bool:
        """The others keep each alert's state and do their own grouping, and have no use for reports."""
        return self in (DestinationKind.WEBHOOK, DestinationKind.SLACK)


@dataclass(frozen=True)
class Destination:
    name: str
    kind: DestinationKind
    url: SecretStr  # Any URL may hold a credential. Alertmanager's is its base.
    # A webhook's `whsec_` secrets, separated by spaces; PagerDuty's routing key; Alertmanager's bearer token.
    secret: SecretStr | None = None


@dataclass(frozen=True)
class Route:
    to: tuple[str, ...]
    match: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Each label has one of its values.
    group_by: tuple[str, ...] = ("alertname",)
    group_wait_seconds: float = 0


@dataclass(frozen=True)
class AlertPolicy:
    severities: Mapping[AlertName, Severity | None] = field(default_factory=lambda: DEFAULT_SEVERITIES)
    # In a burn rate's long window.
    min_requests: int = 20
    min_bad_requests: int = 5
    resolve_after_seconds: float = 30
    agent_silent_after_seconds: float = 120
    deployment_silent_after_seconds: float = 600


@dataclass(frozen=True)
class Heartbeat:
    url: SecretStr
    interval_seconds: float = 60
    stalled_after_seconds: float = 300
    needs_data: bool = True


@dataclass(frozen=True)
class ReportSchedule:
    weekly: bool = True
    delay_seconds: float = 3600  # After the week's end, for late data.
    tenants: tuple[str, ...] = ()  # Who gets one of their own. It may hold `EACH`.


@dataclass(frozen=True)
class Config:
    terms: Terms = field(default_factory=Terms)
    policy: AlertPolicy = field(default_factory=AlertPolicy)
    destinations: tuple[Destination, ...] = ()
    # Each that matches applies. With none, all goes everywhere, but PagerDuty gets only what is critical.
    routes: tuple[Route, ...] = ()
    heartbeat: Heartbeat | None = None
    schedule: ReportSchedule = ReportSchedule()
    # None is for ever.
    retention_days: Mapping[Data, int | None] = field(default_factory=lambda: DEFAULT_RETENTION_DAYS)

    def chosen_destinations(self, name: str | None) -> list[Destination]:
        """None is all."""
        if not self.destinations:
            raise TailgaugeError("no destination is configured; add a [[destination]] to the config file")
        if chosen := [one for one in self.destinations if name in (None, one.name)]:
            return chosen
        known = ", ".join(one.name for one in self.destinations)
        raise NotFoundError(f"there is no destination {clean_name(name or '')!r}; these are: {known}")
