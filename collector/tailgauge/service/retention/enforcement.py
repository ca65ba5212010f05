"""Drops the data that is past its retention limit, reports what is stored, and puts imported data on hold.

Data is dropped by period: a day of requests or samples, or a month of roll-ups. That takes two runs. The
first marks the period as expired, so that queries and ingest stop relying on its rows. The next one, at least
`GRACE_US` later, drops them. `store.retention.expiry` keeps the record.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence

import sqlalchemy as sa

from tailgauge.model.config import CollectorConfig
from tailgauge.model.names import clean_name, make_stable_id
from tailgauge.model.retention import (
    MAX_HOLD_DAYS_PER_REQUEST,
    DataKind,
    DataKindStatus,
    HoldReason,
    NewHold,
    NextDrop,
    RetentionStatus,
)
from tailgauge.model.times import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    PLAUSIBLE_TIMES,
    TimeRange,
    subtract_ranges,
    to_datetime,
    to_unix_us,
)
from tailgauge.store.db import tables
from tailgauge.store.db.database import Database
from tailgauge.store.db.partitions import Partition
from tailgauge.store.diagnosis.evidence import is_evidence_due
from tailgauge.store.retention import expiry, holds, partition_drop, row_cleanup
from tailgauge.store.retention.expiry import RangesByOwner
from tailgauge.store.sla import reports
from tailgauge.store.slo import count_queue
from tailgauge.store.telemetry.name_limits import prune_names
from tailgauge_agent.shared.errors import TailgaugeError

log = logging.getLogger(__name__)

# The time from marking rows to dropping them. It is longer than any query or batch takes.
GRACE_US = 5 * MINUTE_US

# Roll-ups are dropped by whole months, so some outlive their limit by this much. Logs stay equally long.
_MAX_MONTH_US = 31 * DAY_US
# The analysis and an incident's evidence also read data this far outside the time that they are about.
_ANALYSIS_MARGIN_US = HOUR_US


def enforce_retention(database: Database, config: CollectorConfig, now_us: int) -> None:
    """Marks or drops each period that is past its limit. Two collectors can safely run this at once."""
    for kind in DataKind:
        days = config.retention_days[kind]
        cutoff_us = PLAUSIBLE_TIMES.start_us if days is None else now_us - days * DAY_US
        with database.transaction() as connection:
            periods = partition_drop.load_periods(connection, kind)
            periods_to_keep = [period for period in periods if period.end_us > cutoff_us]
            if periods_to_keep:
                # If the limit has been raised since the last run, this saves what was only marked.
                keep_from_us = min(periods_to_keep).start_us
                expiry.unmark(connection, kind, TimeRange(keep_from_us, PLAUSIBLE_TIMES.end_us))
        for period, partitions in periods.items():
            if period.end_us <= cutoff_us:
                _expire_period(database, kind, period, partitions, now_us)
        with database.transaction() as connection:
            _prune_unpartitioned_tables(connection, kind, cutoff_us)


def _prune_unpartitioned_tables(connection: sa.Connection, kind: DataKind, cutoff_us: int) -> None:
    """Deletes the rows of the small tables whose lifetime follows this kind of data."""
    if kind is not DataKind.REQUESTS:
        row_cleanup.prune_series(connection, kind, cutoff_us)
    if kind is DataKind.ROLLUPS:
        row_cleanup.prune_logs(connection, cutoff_us - _MAX_MONTH_US)
        row_cleanup.prune_imported_runs(connection, cutoff_us - _MAX_MONTH_US)
        prune_names(connection, [tables.requests, tables.rollups_hour, tables.engine_rollups_hour], cutoff_us)


def _expire_period(
    database: Database, kind: DataKind, period: TimeRange, partitions: Sequence[Partition], now_us: int
) -> None:
    """Takes a period that is past its limit one step further: it marks it, or drops what was marked."""
    # The decision is committed before anything is dropped, because the drops may be interrupted.
    with database.transaction() as connection:
        if not _advance_marks(connection, kind, period, partitions, now_us):
            return
        dropped_ranges = expiry.load_dropped(connection, kind, period)
        ranges_to_drop = _subtract_by_owner(dropped_ranges, holds.load_held_ranges(connection, kind, period))

    for partition in partitions:
        with database.transaction() as connection:
            if not partition_drop.drop_rows(connection, partition, ranges_to_drop):
                log.info("%s is in use, so retention will drop it later", partition.name)
                return
    if not ranges_to_drop:  # The partitions were empty.
        return
    start, end = map(to_datetime, period)
    log.info("retention dropped the %s from %s to %s", kind.label, start.date(), end.date())
    if kind is DataKind.REQUESTS:
        with database.transaction() as connection:
            row_cleanup.compact_skips(connection, period)


def _advance_marks(
    connection: sa.Connection, kind: DataKind, period: TimeRange, partitions: Sequence[Partition], now_us: int
) -> bool:
    """Marks a period's rows, or finalizes its marks. Returns whether its partitions can be dropped now."""
    if expiry.load_marked(connection, kind, period):
        holds.lock_holds(connection)
        marked_ranges = expiry.load_marked(connection, kind, period, until_us=now_us - GRACE_US)
        if not marked_ranges:
            return False
        # A hold that was taken after the marking still wins.
        unheld_ranges = _subtract_by_owner(marked_ranges, holds.load_held_ranges(connection, kind, period))
        expiry.finalize_marks(connection, kind, period, unheld_ranges, now_us)
        return True

    if _is_held_for_all_owners(connection, kind, period) or _find_pending_work(connection, period):
        return False
    owner_ids = partition_drop.load_owners(connection, partitions)
    if not owner_ids:
        return True  # Empty partitions need no mark.

    holds.lock_holds(connection)
    unheld_ranges = _find_unheld_ranges(connection, kind, period, partitions, owner_ids)
    unmarked_ranges = _subtract_by_owner(
        unheld_ranges, expiry.load_expired_by_owner(connection, kind, period)
    )
    if unmarked_ranges:
        expiry.mark_expired(connection, kind, unmarked_ranges, now_us)
        return False
    # Any rows that remain unheld are recorded as dropped already, so an earlier drop was interrupted.
    return bool(unheld_ranges)


def _find_pending_work(connection: sa.Connection, period: TimeRange) -> str | None:
    """Names the background work that still needs a period's rows, if there is any."""
    nearby_range = period.widen(_ANALYSIS_MARGIN_US)
    if count_queue.is_behind(connection, period):
        return "counting"
    if reports.is_awaiting_analysis(connection, nearby_range):
        return "the analysis"
    if is_evidence_due(connection, nearby_range):
        return "an incident's evidence"
    return None


def _is_held_for_all_owners(connection: sa.Connection, kind: DataKind, period: TimeRange) -> bool:
    held_for_all = holds.load_held_ranges(connection, kind, period).get(holds.ALL_OWNERS, [])
    return not subtract_ranges(period, held_for_all)


def _find_unheld_ranges(
    connection: sa.Connection,
    kind: DataKind,
    period: TimeRange,
    partitions: Sequence[Partition],
    owner_ids: set[int],
) -> RangesByOwner:
    """Returns each owner's parts of the period that have rows and that no hold covers.

    Every one of the owners must have rows somewhere in the period.
    """
    held_by_owner = holds.load_held_ranges(connection, kind, period)
    held_for_all = held_by_owner.get(holds.ALL_OWNERS, [])
    ranges_by_owner = {}
    for owner_id in owner_ids:
        unheld_ranges = subtract_ranges(period, [*held_by_owner.get(owner_id, []), *held_for_all])
        ranges_with_rows = [
            time_range
            for time_range in unheld_ranges
            if time_range == period or partition_drop.has_rows(connection, partitions, owner_id, time_range)
        ]
        if ranges_with_rows:
            ranges_by_owner[owner_id] = ranges_with_rows
    return ranges_by_owner


def _subtract_by_owner(ranges: RangesByOwner, excluded: Mapping[int, Sequence[TimeRange]]) -> RangesByOwner:
    """Subtracts each owner's excluded ranges from its ranges, and leaves out the owners with nothing left."""
    remaining: RangesByOwner = {}
    for owner_id, owner_ranges in ranges.items():
        for time_range in owner_ranges:
            for part in subtract_ranges(time_range, excluded.get(owner_id, [])):
                remaining.setdefault(owner_id, []).append(part)
    return remaining


def load_retention_status(database: Database, config: CollectorConfig) -> RetentionStatus:
    """Reports each kind of data's size, its limit and its next drop, and lists the holds."""
    statuses = []
    with database.transaction() as connection:
        bytes_by_kind = partition_drop.load_sizes(connection)
        for kind, days in config.retention_days.items():
            periods = partition_drop.load_periods(connection, kind)
            statuses.append(
                DataKindStatus(
                    kind=kind,
                    days=days,
                    bytes=bytes_by_kind[kind],
                    since=to_datetime(min(periods).start_us) if periods else None,
                    next_drop=_find_next_drop(connection, kind, periods, days) if days else None,
                )
            )
        return RetentionStatus(
            kept=statuses, other_bytes=bytes_by_kind[None], holds=holds.list_holds(connection)
        )


def _find_next_drop(
    connection: sa.Connection, kind: DataKind, periods: dict[TimeRange, list[Partition]], days: int
) -> NextDrop | None:
    """Finds the oldest period that has rows which are not on hold."""
    for period, partitions in periods.items():
        if _is_held_for_all_owners(connection, kind, period):
            continue
        owner_ids = partition_drop.load_owners(connection, partitions)
        if _find_unheld_ranges(connection, kind, period, partitions, owner_ids):
            return NextDrop(
                start=to_datetime(period.start_us),
                end=to_datetime(period.end_us),
                due=to_datetime(period.end_us + days * DAY_US),
                waits_for=_find_pending_work(connection, period),
            )
    return None


def add_import_holds(database: Database, new_holds: Sequence[NewHold]) -> None:
    """Puts the requested data on hold, in whole minutes. If any of the holds is invalid, it takes none."""
    requested_ranges = [TimeRange(to_unix_us(hold.start), to_unix_us(hold.end)) for hold in new_holds]
    if any(requested.length_us <= 0 for requested in requested_ranges):
        raise TailgaugeError("a hold's 'end' must be after its 'start'")
    time_ranges = [
        requested.align_outward(MINUTE_US).clip_to(PLAUSIBLE_TIMES) for requested in requested_ranges
    ]
    day_count = sum(time_range.align_outward(DAY_US).length_us for time_range in time_ranges) // DAY_US
    if day_count > MAX_HOLD_DAYS_PER_REQUEST:
        raise TailgaugeError(
            f"one request can put at most {MAX_HOLD_DAYS_PER_REQUEST:,} days on hold; send fewer at a time"
        )
    held_days = [
        held_day
        for hold, time_range in zip(new_holds, time_ranges, strict=True)
        for held_day in _split_into_days(hold, time_range)
    ]
    with database.transaction() as connection:
        holds.add_holds(connection, held_days)


def _split_into_days(hold: NewHold, time_range: TimeRange) -> Iterator[holds.HeldDay]:
    if not time_range.length_us:  # The hold lies outside the plausible times.
        return
    name = clean_name(hold.name)
    for day_start_us in range(*time_range.align_outward(DAY_US), DAY_US):
        part_of_day = time_range.clip_to(TimeRange(day_start_us, day_start_us + DAY_US))
        yield holds.HeldDay(DataKind(hold.kind), make_stable_id(name), HoldReason.IMPORT, name, part_of_day)
