"""Spans that wait for the rest of their request, which may reach another collector."""

import json
from collections.abc import Collection, Sequence
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.names import stable_id
from tailgauge.model.stages import Stage
from tailgauge.model.times import HOUR_US
from tailgauge.store import tables
from tailgauge.store.database import Database

_TABLE = tables.stages
_KEPT_US = HOUR_US
_SAVE = """INSERT INTO stages (trace_id, digest, arrived_at, stage)
    SELECT trace_id, digest, to_timestamp(%s), stage FROM unnest(%b::uuid[], %b::int8[], %b::text[])
        AS given (trace_id, digest, stage)
    ORDER BY 1, 2 ON CONFLICT DO NOTHING"""


def save_stages(database: Database, stages: Sequence[tuple[bytes, Stage]], now_us: int) -> None:
    if stages:
        texts = [json.dumps([one.span_id.hex(), one.parent_id.hex(), *one[2:]]) for _, one in stages]
        traces = [UUID(bytes=trace_id) for trace_id, _ in stages]
        with database.transaction() as connection:
            connection.exec_driver_sql(_SAVE, (now_us / 1e6, traces, list(map(stable_id, texts)), texts))


def load_stages(database: Database, trace_ids: Collection[bytes]) -> list[tuple[bytes, Stage]]:
    traces = sa.literal([UUID(bytes=one) for one in trace_ids], ARRAY(sa.Uuid))
    with database.transaction() as connection:
        rows = connection.execute(
            sa.select(_TABLE.c.trace_id, _TABLE.c.stage).where(_TABLE.c.trace_id == sa.any_(traces))
        ).all()
    return sorted(
        ((trace_id.bytes, _stage(text)) for trace_id, text in rows), key=lambda one: one[1].start_ns
    )


def forget_stages(connection: sa.Connection, now_us: int) -> None:
    connection.execute(sa.delete(_TABLE).where(_TABLE.c.arrived_at < now_us - _KEPT_US))


def _stage(text: str) -> Stage:
    span_id, parent_id, *facts, call = json.loads(text)
    return Stage._make((bytes.fromhex(span_id), bytes.fromhex(parent_id), *facts, call and tuple(call)))
