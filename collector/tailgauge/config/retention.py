"""`[retention]`."""

from tailgauge.config import values
from tailgauge.config.mistakes import UnfitError
from tailgauge.config.table import Reader, Table
from tailgauge.model.config import DEFAULT_RETENTION_DAYS
from tailgauge.model.objectives import MAX_ROLLING_DAYS
from tailgauge.model.retention import Data

_FOREVER = 10**6  # In days, so that it can be compared.
_MOST_DAYS = 36_500
# Ingest takes yesterday's data without asking what has expired, and budgets are added up from roll-ups.
_LEAST_DAYS = {Data.REQUESTS: 2, Data.SAMPLES: 2, Data.ROLLUPS: MAX_ROLLING_DAYS + 8}


def read_retention(top: Table) -> dict[Data, int | None]:
    table = top.table("retention")
    table.allow(list(map(str, Data)))
    days = {kind: table.get(kind, _days(kind)) for kind in Data}
    raw = {kind: days[kind] or DEFAULT_RETENTION_DAYS[kind] for kind in (Data.REQUESTS, Data.SAMPLES)}
    rollups = days[Data.ROLLUPS] or max(DEFAULT_RETENTION_DAYS[Data.ROLLUPS], *raw.values())
    if rollups < max(raw.values()):
        table.fault(
            "rollups", "is shorter than that of requests or samples", "Keep roll-ups at least as long"
        )
    return {kind: None if one == _FOREVER else one for kind, one in (raw | {Data.ROLLUPS: rollups}).items()}


def _days(kind: Data) -> Reader[int]:
    mend = f'Write whole days, such as "{DEFAULT_RETENTION_DAYS[kind]}d", or "forever"'

    def read(value: object) -> int:
        if value == "forever":
            return _FOREVER
        if (seconds := values.seconds(value)) is None or seconds % 86400:
            raise UnfitError("is not a number of days", mend)
        if not _LEAST_DAYS[kind] <= seconds // 86400 <= _MOST_DAYS:
            raise UnfitError(f"must be from {_LEAST_DAYS[kind]}d to {_MOST_DAYS}d", mend)
        return int(seconds // 86400)

    return read
