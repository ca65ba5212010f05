"""Spans that wait for the rest of their request, which may reach another collector."""

import json
from collections.abc import Callable, Collection, Sequence
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.names import stable_id
from tailgauge.model.stages import Call, Stage
from tailgauge.model.times import HOUR_US
from tailgauge.store import tables
from tailgauge.store.database import Database, lock
from tailgauge_agent.errors import UnavailableError

Traced = tuple[bytes, Stage]  # With its trace's id.

_TABLE = tables.stages
_KEPT_US = HOUR_US
_LOCKS = 64  # Postgres has room for a few thousand, and a batch may have any number of makers.
_SAVE = """INSERT INTO stages (trace_id, digest, arrived_at, stage)
    SELECT trace_id, digest, to_timestamp(%s), stage FROM unnest(%b::uuid[], %b::int8[], %b::text[])
        AS given (trace_id, digest, stage)
    ORDER BY 1, 2 ON CONFLICT DO NOTHING"""


def save_stages(
    connection: sa.Connection, stages: Sequence[Traced], holds: Callable[[list[Traced]], bool], now_us: int
) -> None:
    """Last in the transaction of their requests. `holds` gets what is stored of their traces by now."""
    if calls := [(trace_id, one.call) for trace_id, one in stages if one.call]:
        # A wrapper and its call may be on their way through two collectors, and neither has seen the other.
        for number in sorted({call.maker % _LOCKS for _, call in calls}):
            lock(connection, "calls", number)
        if not holds(_load(connection, {trace_id for trace_id, _ in calls})):
            raise UnavailableError(
                "another part of a trace in this batch came at the same time; send it again"
            )
    if stages:
        texts = [json.dumps([one.span_id.hex(), one.parent_id.hex(), *one[2:]]) for _, one in stages]
        traces = [UUID(bytes=trace_id) for trace_id, _ in stages]
        connection.exec_driver_sql(_SAVE, (now_us / 1e6, traces, list(map(stable_id, texts)), texts))


def load_stages(database: Database, trace_ids: Collection[bytes]) -> list[Traced]:
    with database.transaction() as connection:
        return _load(connection, trace_ids)


def forget_stages(connection: sa.Connection, now_us: int) -> None:
    connection.execute(sa.delete(_TABLE).where(_TABLE.c.arrived_at < now_us - _KEPT_US))


def _load(connection: sa.Connection, trace_ids: Collection[bytes]) -> list[Traced]:
    traces = sa.literal([UUID(bytes=one) for one in trace_ids], ARRAY(sa.Uuid))
    rows = connection.execute(
        sa.select(_TABLE.c.trace_id, _TABLE.c.stage).where(_TABLE.c.trace_id == sa.any_(traces))
    ).all()
    return sorted(
        ((trace_id.bytes, _stage(text)) for trace_id, text in rows), key=lambda one: one[1].start_ns
    )


def _stage(text: str) -> Stage:
    span_id, parent_id, *facts, call = json.loads(text)
    if call:
        call = Call(*call)
        call = call._replace(inner_ids=tuple(call.inner_ids))
    return Stage._make((bytes.fromhex(span_id), bytes.fromhex(parent_id), *facts, call))
