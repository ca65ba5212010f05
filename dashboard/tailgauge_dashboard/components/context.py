"""Works out what a page should show from its URL: the time range, the time zone and the filters.

The URL holds all of a page's state, so that any view can be shared, reloaded or linked to from an alert.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, TypeVar
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from tailgauge.charts.time_axis import UTC_ZONE, TimeAxis
from tailgauge.client import CollectorClient
from tailgauge.model.calendars import parse_zone
from tailgauge.model.diagnosis.incidents import IncidentMarker
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.latency.summary import DeploymentCatalog
from tailgauge.model.names import clean_name
from tailgauge.model.times import PLAUSIBLE_TIMES, format_rfc3339, parse_rfc3339, to_datetime
from tailgauge.model.units import format_duration
from tailgauge_agent.shared.errors import TailgaugeError

# The values of the parameter `last`.
PRESET_RANGES = {
    "15m": timedelta(minutes=15),
    "1h": timedelta(hours=1),
    "6h": timedelta(hours=6),
    "24h": timedelta(hours=24),
    "7d": timedelta(days=7),
}
RANGE_PARAMETERS = ("last", "from", "to")
# Add this to a link's parameters to leave the present time range behind.
NO_RANGE: dict[str, str | None] = dict.fromkeys(RANGE_PARAMETERS)

_DEFAULT_RANGE_LENGTH = PRESET_RANGES["1h"]
# If the data begins within the default range, the range starts at least this long before it.
_FIRST_REQUEST_MARGIN = timedelta(seconds=30)
# A page warns if the analysis lags the present by more than this.
_MAX_ANALYSIS_LAG = timedelta(minutes=2)
# A moment less than this far in the future is put down to clock skew, and reads as "ago".
_MAX_CLOCK_SKEW_SECONDS = 2
_MAX_QUOTED_CHARACTERS = 60  # Of a bad parameter, in an error message.

PageModel = TypeVar("PageModel", bound=BaseModel)


@dataclass(frozen=True)
class PageUrl:
    """The URL of the page that is being drawn, from which the URLs of its links are made."""

    page: str  # The path without its slash, which is empty for the fleet page.
    parameters: Mapping[str, str]

    @classmethod
    def from_query(cls, page: str, query: Mapping[str, str]) -> "PageUrl":
        """Cleans the query's names and values, which can hold anything."""
        return cls(page, {clean_name(name): clean_name(value) for name, value in query.items()})

    def get(self, name: str) -> str | None:
        """Returns a parameter, or None if it is missing or empty."""
        return self.parameters.get(name) or None

    def select(self, *names: str) -> dict[str, str | None]:
        """Returns these parameters by name, to pass them on."""
        return {name: self.get(name) for name in names}

    def link_here(self, changes: Mapping[str, str | None]) -> str:
        """Returns this page's URL with some parameters changed. None removes a parameter."""
        return _format_url(self.page, {**self.parameters, **changes})

    def link_to(self, page: str, parameters: Mapping[str, str | None] | None = None) -> str:
        """Returns another page's URL. It keeps the zone, and the range unless `parameters` set one."""
        parameters = parameters or {}
        carried_parameters = self.select("zone")
        if parameters.keys().isdisjoint(RANGE_PARAMETERS):
            carried_parameters |= self.select(*RANGE_PARAMETERS)
        return _format_url(page, {**parameters, **carried_parameters})


def _format_url(page: str, parameters: Mapping[str, str | None]) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value}, safe=":/")
    return f"./{page}?{query}" if query else f"./{page}"


@dataclass(frozen=True)
class PageContext:
    """What a page needs to draw itself: a client, its URL, and the time range and zone that it shows."""

    client: CollectorClient
    catalog: DeploymentCatalog  # The known deployments, and the time on the collector's clock.
    url: PageUrl
    zone: ZoneInfo
    start: datetime
    end: datetime
    is_live: bool  # The range ends now.
    is_range_from_url: bool  # If False, the URL has no usable range, and this one is the default.
    notices: list[str]  # Warnings for the top of the page.

    @property
    def is_showing_old_data(self) -> bool:
        """Whether the range is in the past only because there is no newer data."""
        return not (self.is_live or self.is_range_from_url)

    def fetch_for_range(
        self, model: type[PageModel], page: str, parameters: Mapping[str, str | None]
    ) -> PageModel:
        """Gets a page's data for this time range from the collector."""
        end = self.end
        if self.is_live:  # A range of whole minutes can be read from roll-ups alone, which is faster.
            end = _floor_to_minute(end) + timedelta(minutes=1)
        time_range = {"from": format_rfc3339(self.start), "to": format_rfc3339(end)}
        return self.client.get_page(model, page, {**time_range, **parameters})

    def make_axis(
        self, incidents: Sequence[IncidentMarker] = (), rollouts: Sequence[Rollout] = ()
    ) -> TimeAxis:
        return TimeAxis(self.start, self.end, incidents, self.zone, rollouts)

    def format_time(self, moment: datetime) -> str:
        """Formats a moment in the page's zone, with its date unless that is today."""
        local = moment.astimezone(self.zone)
        today = self.catalog.now.astimezone(self.zone)
        if local.date() == today.date():
            return f"{local:%H:%M:%S %Z}"
        if local.year == today.year:
            return f"{local:%b %d, %H:%M:%S %Z}"
        return f"{local:%Y-%m-%d %H:%M:%S %Z}"

    def format_age(self, moment: datetime) -> str:
        """Returns a phrase such as "5 min ago"."""
        age_seconds = (self.catalog.now - moment).total_seconds()
        direction = "ago" if age_seconds > -_MAX_CLOCK_SKEW_SECONDS else "from now"
        return f"{format_duration(abs(age_seconds))} {direction}"


class _PageRange(NamedTuple):
    start: datetime
    end: datetime
    is_live: bool


def load_context(client: CollectorClient, url: PageUrl, deployment: str | None) -> PageContext:
    """Builds a page's context. A zone or a range that cannot be used is ignored, with a notice.

    If the page is about one deployment, its default range follows that deployment's data.
    """
    catalog = client.get_catalog()
    notices = []
    analysis_lag = catalog.now - catalog.analysed_until
    if analysis_lag > _MAX_ANALYSIS_LAG:
        lag = format_duration(analysis_lag.total_seconds())
        notices.append(f"The analysis is {lag} behind, so recent incidents may be missing.")
    try:
        zone = parse_zone(url.get("zone") or "UTC")
    except TailgaugeError as error:
        zone = UTC_ZONE
        notices.append(f"The zone in this link was ignored: {error}.")
    try:
        url_range = _parse_range(url, zone, catalog.now)
    except TailgaugeError as error:
        url_range = None
        notices.append(f"The time range in this link was ignored: {error}.")
    start, end, is_live = url_range or _choose_default_range(catalog, deployment)
    return PageContext(
        client, catalog, url, zone, start, end, is_live, is_range_from_url=bool(url_range), notices=notices
    )


def _parse_range(url: PageUrl, zone: ZoneInfo, now: datetime) -> _PageRange | None:
    """Returns the URL's range, or None if it has none. `from` and `to` take precedence over `last`."""
    if url.get("from") or url.get("to"):
        end = parse_moment(url, "to", zone) if url.get("to") else now
        start = parse_moment(url, "from", zone) if url.get("from") else end - _DEFAULT_RANGE_LENGTH
        if end - start < timedelta(seconds=1):
            raise TailgaugeError("'from' must be earlier than 'to'")
        return _PageRange(start, end, is_live=not url.get("to"))
    preset = url.get("last")
    if not preset:
        return None
    if preset not in PRESET_RANGES:
        presets = ", ".join(PRESET_RANGES)
        raise TailgaugeError(f"'last' is one of {presets}, not {preset[:_MAX_QUOTED_CHARACTERS]!r}")
    return _PageRange(_floor_to_minute(now - PRESET_RANGES[preset]), now, is_live=True)


def _choose_default_range(catalog: DeploymentCatalog, deployment: str | None) -> _PageRange:
    """Returns the last hour, or the latest hour that has data. It starts no earlier than the data does."""
    now = catalog.now
    deployments = [known for known in catalog.deployments if deployment in (None, known.name)]
    has_recent_data = any(
        known.first_request < now and known.last_request > now - _DEFAULT_RANGE_LENGTH
        for known in deployments
    )
    is_live = has_recent_data or not deployments
    end = now if is_live else max(known.last_request for known in deployments) + timedelta(seconds=1)
    start = end - _DEFAULT_RANGE_LENGTH
    if deployments:
        first_request = min(known.first_request for known in deployments)
        start = max(start, first_request - _FIRST_REQUEST_MARGIN)
    return _PageRange(_floor_to_minute(start), end, is_live)


def parse_moment(url: PageUrl, name: str, zone: ZoneInfo) -> datetime:
    """Parses a parameter as a time, and clamps it to plausible years. Without an offset, it is in `zone`."""
    text = url.get(name) or ""
    with suppress(ValueError, OverflowError):  # `parse_rfc3339` then explains what is wrong with it.
        moment = datetime.fromisoformat(text)
        if moment.tzinfo is None:
            text = moment.replace(tzinfo=zone).astimezone(UTC).isoformat()
    earliest, latest = map(to_datetime, PLAUSIBLE_TIMES)
    return min(max(parse_rfc3339(text, name), earliest), latest)


def format_range_parameters(start: datetime, end: datetime | None) -> dict[str, str | None]:
    """Returns the parameters that give a link this range, in whole seconds. Without an end, it is live."""
    return NO_RANGE | {
        "from": format_rfc3339(start.replace(microsecond=0)),
        "to": format_rfc3339(end.replace(microsecond=0)) if end else None,
    }


def _floor_to_minute(moment: datetime) -> datetime:
    return moment.replace(second=0, microsecond=0)
