"""The collector's config after it has been read and validated. The package `config` builds it from TOML.

The `[server]` table is not here, because it is read once at start-up and merged with flags.
docs/reference/config.md describes what each setting does.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from pydantic import SecretStr

from tailgauge.model.alerting.alerts import AlertName, Severity
from tailgauge.model.names import clean_name, make_stable_id
from tailgauge.model.prometheus import PrometheusSource
from tailgauge.model.retention import DataKind
from tailgauge.model.slo.objectives import SloPolicy
from tailgauge.model.times import SECOND_US
from tailgauge_agent.shared.errors import NotFoundError, TailgaugeError

# None means that the alert is turned off.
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
    AlertName.PROMETHEUS_ERROR: Severity.WARNING,
    AlertName.CONFIG_ERROR: Severity.WARNING,
}

# Requests outlast a calendar month, so that its report can be made again under changed objectives.
DEFAULT_RETENTION_DAYS = {DataKind.REQUESTS: 35, DataKind.SAMPLES: 14, DataKind.ROLLUPS: 400}

FOLLOW_INTERVAL_US = 30 * SECOND_US  # The time between two readings of a Prometheus that is followed.


@dataclass(frozen=True)
class DestinationTraits:
    """How routing and delivery treat a kind of destination. Each kind declares these in its module."""

    # One message may hold up to 10 alerts, following a route's `group_by` and `group_wait`. Otherwise each
    # alert is sent at once in a separate message.
    groups_alerts: bool = False
    # It also receives the announcements of weekly reports.
    accepts_reports: bool = False
    # If the config has no routes, it receives only critical alerts, because each one wakes somebody.
    critical_only_by_default: bool = False
    # It may forget its alerts, so all that are firing are sent again every minute, in one message.
    needs_repeats: bool = False
    # It accepts about one message a second, so the sender pauses after each.
    is_rate_limited: bool = False


@dataclass(frozen=True)
class Destination:
    """One `[[destination]]`: a place to which messages are sent."""

    name: str
    kind: str  # A key of `destinations.registry.DESTINATION_KINDS`.
    traits: DestinationTraits
    url: SecretStr  # Any URL may hold a credential.
    secret: SecretStr | None = None  # Such as a signing secret, a routing key or a bearer token.
    options: Mapping[str, str] = field(default_factory=dict)  # The values of the kind's other keys.


@dataclass(frozen=True)
class AlertRoute:
    """One `[[route]]`: which alerts go to which destinations."""

    to: tuple[str, ...]
    # An alert matches if each of these labels has one of the listed values.
    match: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    group_by: tuple[str, ...] = ("alertname",)
    group_wait_seconds: float = 0


@dataclass(frozen=True)
class AlertPolicy:
    """The `[alerts]` table: which alerts are raised, how severe they are, and how long they wait."""

    severities: Mapping[AlertName, Severity | None] = field(default_factory=lambda: DEFAULT_SEVERITIES)
    # A burn rate alert needs at least this many requests, and this many bad ones, in its long window.
    min_requests: int = 20
    min_bad_requests: int = 5
    resolve_after_seconds: float = 30
    agent_silent_after_seconds: float = 120
    deployment_silent_after_seconds: float = 600


@dataclass(frozen=True)
class HeartbeatConfig:
    """The `[heartbeat]` table: an outside URL that the collector calls for as long as it is working."""

    url: SecretStr
    interval_seconds: float = 60
    stalled_after_seconds: float = 300
    needs_data: bool = True  # Whether receiving no data counts as a stall.


@dataclass(frozen=True)
class ReportSchedule:
    """The `[reports]` table: whether weekly SLA reports are issued, when, and for whom."""

    weekly: bool = True
    delay_seconds: float = 3600  # The wait for late data after the week ends.
    tenants: tuple[str, ...] = ()  # The tenants that get a separate report. `WILDCARD` stands for each.


@dataclass(frozen=True)
class FollowedPrometheus:
    """One `[[prometheus]]`: a server that the collector keeps reading."""

    name: str
    source: PrometheusSource
    since_seconds: float = 3600  # That is enough to learn a baseline from.
    delay_seconds: float = 60  # cAdvisor dates its samples up to 30 s before they are scraped.

    @property
    def delay_us(self) -> int:
        return round(self.delay_seconds * SECOND_US)

    @property
    def safe_url(self) -> str:
        """The URL without any user, password or query, which is safe to show."""
        parts = urlsplit(self.source.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def digest(self) -> int:
        """A hash of the settings that choose what is read. When it changes, reading starts from `since`."""
        return make_stable_id(self.safe_url, self.source.selector, self.source.deployment, self.since_seconds)


@dataclass(frozen=True)
class CollectorConfig:
    """Everything in the config file that can change while the collector runs."""

    slo_policy: SloPolicy = field(default_factory=SloPolicy)
    alert_policy: AlertPolicy = field(default_factory=AlertPolicy)
    destinations: tuple[Destination, ...] = ()
    routes: tuple[AlertRoute, ...] = ()  # If there are none, `alerts.routing` supplies default routes.
    prometheus_servers: tuple[FollowedPrometheus, ...] = ()
    heartbeat: HeartbeatConfig | None = None
    report_schedule: ReportSchedule = ReportSchedule()
    max_metric_tenants: int = 50  # How many pairs of deployment and tenant the request metrics name.
    # None means forever.
    retention_days: Mapping[DataKind, int | None] = field(default_factory=lambda: DEFAULT_RETENTION_DAYS)

    @property
    def destination_names(self) -> list[str]:
        return [destination.name for destination in self.destinations]

    def find_destination(self, name: str) -> Destination | None:
        return next((destination for destination in self.destinations if destination.name == name), None)

    def select_destinations(self, name: str | None) -> list[Destination]:
        """Returns the destination with this name, or all of them for None. Raises if that leaves none."""
        if not self.destinations:
            raise TailgaugeError("no destination is configured; add a [[destination]] to the config file")
        if name is None:
            return list(self.destinations)
        destination = self.find_destination(name)
        if destination is None:
            known_names = ", ".join(self.destination_names)
            raise NotFoundError(f"there is no destination {clean_name(name)!r}; these are: {known_names}")
        return [destination]
