"""Records how far each `[[prometheus]]` source has been read, and lets collectors take turns at it."""

from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.store.db import tables

SOURCES = tables.define_table(
    "prometheus_sources",
    ["name"],
    name=sa.Text,
    digest=sa.BigInteger,
    delay_ms=sa.Integer,
    read_from=tables.Instant,
    read_until=tables.Instant,
    next_read_at=tables.Instant,
    last_sample_at=tables.Instant,
    engines=sa.Integer,
    error=sa.Text,
    failing_since=tables.Instant,
)


class SourceProgress(NamedTuple):
    """A row of `SOURCES`."""

    name: str
    digest: int  # Of the settings that decide what is read. With other settings, reading starts anew.
    delay_ms: int  # How far reading stays behind the present.
    read_from_us: int
    read_until_us: int  # Everything between these two times is stored.
    next_read_us: int
    last_sample_us: int | None = None  # The time of the latest sample of any engine.
    engines: int = 0  # How many the latest reading found.
    error: str | None = None
    failing_since_us: int | None = None


def load_progress(connection: sa.Connection) -> dict[str, SourceProgress]:
    return {row.name: SourceProgress(*row) for row in connection.execute(sa.select(SOURCES))}


def claim_source(
    connection: sa.Connection, initial: SourceProgress, now_us: int, claimed_until_us: int
) -> SourceProgress | None:
    """Takes the next turn at reading a source, or returns None if it is not due or another collector has it.

    A new source begins as `initial`. If this collector dies, its turn ends at `claimed_until_us`.
    """
    is_source = SOURCES.c.name == initial.name
    outdated = sa.delete(SOURCES).where(is_source, SOURCES.c.digest != initial.digest)
    # New settings may be the fix for an outage that has lasted longer than `since`.
    for read_until_us in connection.scalars(outdated.returning(SOURCES.c.read_until)):
        start_us = min(initial.read_from_us, read_until_us)
        initial = initial._replace(read_from_us=start_us, read_until_us=start_us)
    connection.execute(insert(SOURCES).values(tuple(initial)).on_conflict_do_nothing())
    # A turn that ends later than this one would was given by a clock that has since been set back.
    is_due = (SOURCES.c.next_read_at <= now_us) | (SOURCES.c.next_read_at > 2 * claimed_until_us - now_us)
    claim = sa.update(SOURCES).values(next_read_at=claimed_until_us, delay_ms=initial.delay_ms)
    row = connection.execute(claim.where(is_source, is_due).returning(SOURCES)).first()
    return SourceProgress._make(row) if row else None


def save_progress(connection: sa.Connection, progress: SourceProgress) -> None:
    """Ends a turn. The samples that it has read must be committed."""
    is_source = (SOURCES.c.name == progress.name) & (SOURCES.c.digest == progress.digest)
    values = dict(zip(SOURCES.c.keys(), progress, strict=True))
    connection.execute(sa.update(SOURCES).where(is_source).values(values))


def delete_idle_sources(connection: sa.Connection, before_us: int) -> None:
    """Forgets the sources that no collector has tried to read since a time."""
    connection.execute(sa.delete(SOURCES).where(SOURCES.c.next_read_at < before_us))


def load_max_delay_us(connection: sa.Connection) -> int:
    """Returns the longest time that any source's reading stays behind the present."""
    return (connection.scalar(sa.select(sa.func.max(SOURCES.c.delay_ms))) or 0) * 1000
