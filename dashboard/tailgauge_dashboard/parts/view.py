"""What the address asks for: the time range, the zone and the filters. Nothing else holds a page's state."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TypeVar
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from tailgauge.charts.time_axis import UTC_ZONE, TimeAxis
from tailgauge.client import Client
from tailgauge.model.calendars import zone_named
from tailgauge.model.incidents import Mark
from tailgauge.model.names import clean_name
from tailgauge.model.summary import Catalog
from tailgauge.model.times import PLAUSIBLE, parse_rfc3339, rfc3339, to_datetime
from tailgauge.model.units import format_duration
from tailgauge_agent.errors import TailgaugeError

RANGES = {
    "15m": timedelta(minutes=15),
    "1h": timedelta(hours=1),
    "6h": timedelta(hours=6),
    "24h": timedelta(hours=24),
    "7d": timedelta(days=7),
}
RANGE_KEYS = ("last", "from", "to")
NO_RANGE: dict[str, str | None] = dict.fromkeys(RANGE_KEYS)

_DEFAULT_LENGTH = RANGES["1h"]
_ANALYSIS_LATE_AFTER = timedelta(minutes=2)

Reply = TypeVar("Reply", bound=BaseModel)


@dataclass(frozen=True)
class Address:
    page: str  # Empty for the fleet.
    parameters: Mapping[str, str]

    def get(self, name: str) -> str | None:
        return self.parameters.get(name) or None

    def here(self, changes: Mapping[str, str | None]) -> str:
        return _written(self.page, {**self.parameters, **changes})

    def to(self, page: str, parameters: Mapping[str, str | None] | None = None) -> str:
        """With this range and zone, unless the parameters give others."""
        given = parameters or {}
        kept = ["zone", *(RANGE_KEYS if given.keys().isdisjoint(RANGE_KEYS) else ())]
        return _written(page, {**given, **{key: self.get(key) for key in kept}})


@dataclass(frozen=True)
class View:
    client: Client
    catalog: Catalog
    address: Address
    zone: ZoneInfo
    start: datetime
    end: datetime
    live: bool  # The range ends now.
    chosen: bool = True  # False if the address has no range that can be used.
    notices: list[str] = field(default_factory=list)

    @property
    def is_old(self) -> bool:
        """Nobody asked for the past, but there is nothing newer."""
        return not (self.live or self.chosen)

    def ask(self, shape: type[Reply], page: str, parameters: Mapping[str, str | None]) -> Reply:
        """A range that ends now goes to the end of its minute, which roll-ups can answer alone."""
        end = self.end.replace(second=0, microsecond=0) + timedelta(minutes=1) if self.live else self.end
        return self.client.page(shape, page, {"from": rfc3339(self.start), "to": rfc3339(end), **parameters})

    def axis(self, marks: Sequence[Mark] = ()) -> TimeAxis:
        return TimeAxis(self.start, self.end, marks, self.zone)

    def time(self, moment: datetime) -> str:
        """With its day, unless that is today."""
        local, today = moment.astimezone(self.zone), self.catalog.now.astimezone(self.zone)
        day = "" if local.date() == today.date() else "%b %d, " if local.year == today.year else "%Y-%m-%d "
        return local.strftime(f"{day}%H:%M:%S %Z")

    def ago(self, moment: datetime) -> str:
        seconds = (self.catalog.now - moment).total_seconds()
        return f"{format_duration(abs(seconds))} {'ago' if seconds > -2 else 'from now'}"


def between(start: datetime, end: datetime | None) -> dict[str, str | None]:
    ends = {"from": start, "to": end}
    return NO_RANGE | {key: rfc3339(at.replace(microsecond=0)) for key, at in ends.items() if at}


def view_of(client: Client, address: Address, deployment: str | None) -> View:
    catalog, notices, zone = client.catalog(), [], UTC_ZONE
    now = catalog.now
    if now - catalog.analysed_until > _ANALYSIS_LATE_AFTER:
        behind = format_duration((now - catalog.analysed_until).total_seconds())
        notices.append(f"The analysis is {behind} behind, so recent incidents may be missing.")
    try:
        zone = zone_named(address.get("zone") or "UTC")
    except TailgaugeError as error:
        notices.append(f"The zone in this link was ignored: {error}.")
    try:
        if ends := _range(address, zone, now):
            return View(client, catalog, address, zone, *ends, live=not address.get("to"), notices=notices)
    except TailgaugeError as error:
        notices.append(f"The time range in this link was ignored: {error}.")
    # The last hour, narrowed to its data. If it has none, the latest hour that has.
    known = [one for one in catalog.deployments if deployment in (None, one.name)]
    live = not known or any(
        one.first_request < now and one.last_request > now - _DEFAULT_LENGTH for one in known
    )
    end = now if live else max(one.last_request for one in known) + timedelta(seconds=1)
    first = min((one.first_request for one in known), default=end - _DEFAULT_LENGTH)
    start = max(end - _DEFAULT_LENGTH, first - timedelta(seconds=30)).replace(second=0, microsecond=0)
    return View(client, catalog, address, zone, start, end, live, chosen=False, notices=notices)


def moment_in(address: Address, name: str, zone: ZoneInfo) -> datetime:
    """A time without an offset is on the zone's clock."""
    text = address.get(name) or ""
    with suppress(ValueError, OverflowError):
        if (naive := datetime.fromisoformat(text)).tzinfo is None:
            text = naive.replace(tzinfo=zone).astimezone(UTC).isoformat()
    earliest, latest = map(to_datetime, PLAUSIBLE)
    return min(max(parse_rfc3339(text, name), earliest), latest)


def _range(address: Address, zone: ZoneInfo, now: datetime) -> tuple[datetime, datetime] | None:
    if address.get("from") or address.get("to"):
        end = moment_in(address, "to", zone) if address.get("to") else now
        start = moment_in(address, "from", zone) if address.get("from") else end - _DEFAULT_LENGTH
        if end - start < timedelta(seconds=1):
            raise TailgaugeError("'from' must be earlier than 'to'")
        return start, end
    if (last := address.get("last")) and last not in RANGES:
        raise TailgaugeError(f"'last' is one of {', '.join(RANGES)}, not {last[:60]!r}")
    return ((now - RANGES[last]).replace(second=0, microsecond=0), now) if last else None


def address_of(page: str, parameters: Mapping[str, str]) -> Address:
    return Address(page, {clean_name(key): clean_name(value) for key, value in parameters.items()})


def _written(page: str, parameters: Mapping[str, str | None]) -> str:
    query = urlencode({key: value for key, value in parameters.items() if value}, safe=":/")
    return f"./{page}{'?' * bool(query)}{query}"
