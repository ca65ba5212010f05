"""Drops what is past its retention, and says what is kept."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import sqlalchemy as sa

from tailgauge.model.config import Config
from tailgauge.model.names import clean_name, stable_id
from tailgauge.model.retention import (
    MOST_HELD_AT_ONCE,
    Data,
    HoldReason,
    Kept,
    NewHold,
    NextDrop,
    RetentionStatus,
)
from tailgauge.model.times import (
    DAY_US,
    HOUR_US,
    MINUTE_US,
    PLAUSIBLE,
    Range,
    to_datetime,
    to_unix_us,
    without,
)
from tailgauge.store import count_queue, dropping, expired, holds, pruning, reports, tables
from tailgauge.store.database import Database
from tailgauge.store.evidence import awaits_evidence
from tailgauge.store.expired import ByOwner
from tailgauge.store.names import prune_names
from tailgauge.store.partitions import Partition
from tailgauge_agent.errors import TailgaugeError

log = logging.getLogger(__name__)

GRACE_US = 5 * MINUTE_US  # From marking rows to dropping them. Longer than any query or batch takes.


def enforce_retention(database: Database, config: Config, now_us: int) -> None:
    """Doing it on two collectors at once does no harm."""
    for kind in Data:
        days = config.retention_days[kind]
        limit_us = PLAUSIBLE.start_us if days is None else now_us - days * DAY_US
        with database.transaction() as connection:
            periods = dropping.load_periods(connection, kind)
            due = {period: own for period, own in periods.items() if period.end_us <= limit_us}
            # A limit that was raised in time saves what was only marked.
            if spared := periods.keys() - due.keys():
                expired.unmark(connection, kind, Range(min(spared).start_us, PLAUSIBLE.end_us))
        for period, partitions in due.items():
            _expire(database, kind, period, partitions, now_us)
        with database.transaction() as connection:
            if kind is not Data.REQUESTS:
                pruning.prune_series(connection, kind, limit_us)
            if kind is Data.ROLLUPS:
                pruning.prune_logs(connection, limit_us - 31 * DAY_US)  # Roll-ups go by whole months.
                prune_names(connection, [tables.requests, tables.rollups_hour], limit_us)


def _expire(
    database: Database, kind: Data, period: Range, partitions: Sequence[Partition], now_us: int
) -> None:
    with database.transaction() as connection:
        if (doomed := _doomed(connection, kind, period, partitions, now_us)) is None:
            return
    for partition in partitions:
        with database.transaction() as connection:
            if not dropping.drop_rows(connection, partition, doomed):
                log.info("%s is in use, so retention will drop it later", partition.name)
                return
    if doomed:
        log.info(
            "retention dropped the %s from %s to %s", kind.label, *(to_datetime(at).date() for at in period)
        )
    if doomed and kind is Data.REQUESTS:
        with database.transaction() as connection:
            pruning.compact_skips(connection, period)


def _doomed(
    connection: sa.Connection, kind: Data, period: Range, partitions: Sequence[Partition], now_us: int
) -> ByOwner | None:
    """What may go now, if anything. It is on record for good first, as the drops may be cut short."""
    if expired.load_marked(connection, kind, period):
        holds.lock_holds(connection)
        if not (marked := expired.load_marked(connection, kind, period, now_us - GRACE_US)):
            return None
        expired.settle(
            connection, kind, period, _less(marked, holds.load_held(connection, kind, period)), now_us
        )
    elif _is_all_held(connection, kind, period) or _waits_for(connection, period):
        return None
    elif owners := dropping.load_owners(connection, partitions):
        holds.lock_holds(connection)
        unheld = _unheld(connection, kind, period, partitions, owners)
        if (fresh := _less(unheld, expired.load_expired(connection, kind, period))) or not unheld:
            expired.mark(connection, kind, fresh, now_us)
            return None
    return _less(expired.load_dropped(connection, kind, period), holds.load_held(connection, kind, period))


def _less(ranges: ByOwner, others: Mapping[int, Sequence[Range]]) -> ByOwner:
    left = {
        key: [part for one in own for part in without(one, others.get(key, []))]
        for key, own in ranges.items()
    }
    return {key: own for key, own in left.items() if own}


def _is_all_held(connection: sa.Connection, kind: Data, period: Range) -> bool:
    return not without(period, holds.load_held(connection, kind, period).get(holds.EVERYONE, []))


def _unheld(
    connection: sa.Connection, kind: Data, period: Range, partitions: Sequence[Partition], owners: set[int]
) -> ByOwner:
    """The ranges with rows that no hold covers."""
    held, found = holds.load_held(connection, kind, period), {}
    for key in owners:
        free = without(period, [*held.get(key, []), *held.get(holds.EVERYONE, [])])
        if own := [
            one for one in free if one == period or dropping.has_rows(connection, partitions, key, one)
        ]:
            found[key] = own
    return found


def _waits_for(connection: sa.Connection, period: Range) -> str | None:
    near = period.widened(HOUR_US)  # The analysis and the evidence look around.
    if count_queue.is_behind(connection, period):
        return "counting"
    if reports.awaits_analysis(connection, near):
        return "the analysis"
    return "an incident's evidence" if awaits_evidence(connection, near) else None


def hold_imported(database: Database, wanted: Sequence[NewHold]) -> None:
    spans = [Range(to_unix_us(one.start), to_unix_us(one.end)) for one in wanted]
    if any(span.length_us <= 0 for span in spans):
        raise TailgaugeError("a hold's 'end' must be after its 'start'")
    spans = [span.outer(MINUTE_US).cut_to(PLAUSIBLE) for span in spans]
    if sum(span.outer(DAY_US).length_us for span in spans) > MOST_HELD_AT_ONCE * DAY_US:
        raise TailgaugeError(f"one request can hold {MOST_HELD_AT_ONCE:,} days in all, at most")
    with database.transaction() as connection:
        holds.add_holds(
            connection, [day for pair in zip(wanted, spans, strict=True) for day in _by_day(*pair)]
        )


def _by_day(hold: NewHold, span: Range) -> Iterator[holds.HeldDay]:
    name = clean_name(hold.name)
    for day_us in range(*span.outer(DAY_US), DAY_US) if span.length_us else ():
        part = span.cut_to(Range(day_us, day_us + DAY_US))
        yield holds.HeldDay(Data(hold.kind), stable_id(name), HoldReason.IMPORT, name, part)


def retention_status(database: Database, config: Config) -> RetentionStatus:
    kept = []
    with database.transaction() as connection:
        sizes = dropping.load_sizes(connection)
        for kind, days in config.retention_days.items():
            periods = dropping.load_periods(connection, kind)
            kept.append(
                Kept(
                    kind=kind,
                    days=days,
                    bytes=sizes[kind],
                    since=to_datetime(min(periods).start_us) if periods else None,
                    next_drop=_next_drop(connection, kind, periods, days) if days else None,
                )
            )
        return RetentionStatus(kept=kept, other_bytes=sizes[None], holds=holds.list_holds(connection))


def _next_drop(
    connection: sa.Connection, kind: Data, periods: dict[Range, list[Partition]], days: int
) -> NextDrop | None:
    for period, partitions in periods.items():
        if not _is_all_held(connection, kind, period) and _unheld(
            connection, kind, period, partitions, dropping.load_owners(connection, partitions)
        ):
            start, end, due = map(to_datetime, (*period, period.end_us + days * DAY_US))
            return NextDrop(start=start, end=end, due=due, waits_for=_waits_for(connection, period))
    return None
