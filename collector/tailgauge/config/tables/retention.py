"""The `[retention]` table: how long each kind of data is kept."""

import math
from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from tailgauge.config.table import ConfigTable
from tailgauge.config.values import DAY_SECONDS, ValueFormat, parse_duration_seconds
from tailgauge.model.config import DEFAULT_RETENTION_DAYS
from tailgauge.model.config_errors import InvalidValueError
from tailgauge.model.retention import DataKind
from tailgauge.model.slo.objectives import MAX_ROLLING_DAYS

_FOREVER = math.inf
_MAX_DAYS = 36_500
_MIN_DAYS = {
    # Ingest accepts yesterday's data without checking what has expired.
    DataKind.REQUESTS: 2,
    DataKind.SAMPLES: 2,
    # Error budgets are added up from roll-ups, so these must outlast an objective's longest period.
    DataKind.ROLLUPS: MAX_ROLLING_DAYS + 8,
}


def _whole_days(kind: DataKind) -> ValueFormat:
    """The format of a retention limit, which is held as a number of days, or as infinity for "forever"."""
    bounds = f"from {_MIN_DAYS[kind]}d to {_MAX_DAYS}d"
    fix = f'Write whole days, such as "{DEFAULT_RETENTION_DAYS[kind]}d", or "forever"'

    def parse(value: object) -> float:
        if value == "forever":
            return _FOREVER
        seconds = parse_duration_seconds(value)
        if seconds is None or seconds % DAY_SECONDS:
            raise InvalidValueError("is not a number of days", fix)
        days = seconds // DAY_SECONDS
        if not _MIN_DAYS[kind] <= days <= _MAX_DAYS:
            raise InvalidValueError(f"must be {bounds}", fix)
        return days

    return ValueFormat(f'whole days {bounds}, or `"forever"`', parse, unparse=lambda days: f"{days}d")


class RetentionTable(ConfigTable):
    """How long data is kept. [Retention](../guides/retention.md) says what each limit covers."""

    requests: Annotated[float, _whole_days(DataKind.REQUESTS)] = Field(
        default=DEFAULT_RETENTION_DAYS[DataKind.REQUESTS],
        description="How long single requests and their token gaps are kept.",
    )
    samples: Annotated[float, _whole_days(DataKind.SAMPLES)] = Field(
        default=DEFAULT_RETENTION_DAYS[DataKind.SAMPLES],
        description="How long GPU, process, host and engine samples are kept.",
    )
    rollups: Annotated[float, _whole_days(DataKind.ROLLUPS)] = Field(
        default=DEFAULT_RETENTION_DAYS[DataKind.ROLLUPS],
        description="How long counts and histograms are kept. It may not be shorter than the other two"
        " limits. If it is not set, it grows with them.",
    )

    @field_validator("rollups")
    @classmethod
    def _check_outlasts_raw_data(cls, days: float, info: ValidationInfo) -> float:
        if days < max(info.data.get("requests", 0), info.data.get("samples", 0)):
            raise InvalidValueError(
                "is shorter than that of requests or samples", "Keep roll-ups at least as long"
            )
        return days

    def to_days(self) -> dict[DataKind, int | None]:
        """Returns each limit in days, with None for forever."""
        limits = {
            DataKind.REQUESTS: self.requests,
            DataKind.SAMPLES: self.samples,
            DataKind.ROLLUPS: max(self.rollups, self.requests, self.samples),
        }
        return {kind: None if days == _FOREVER else int(days) for kind, days in limits.items()}
