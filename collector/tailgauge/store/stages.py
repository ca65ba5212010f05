"""Spans that wait for the rest of their request, which may reach another collector."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from uuid import UUID

import numpy as np
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.names import stable_id
from tailgauge.model.requests import Vantage, span_key
from tailgauge.model.stages import UNKNOWN_PARENT, Call, Stage, maker_of
from tailgauge.model.times import HOUR_US
from tailgauge.store import tables
from tailgauge.store.by_id import REQUEST_ID
from tailgauge.store.cohorts import load_cohorts
from tailgauge.store.copies import load_replicas_by_id, near_in_traces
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


def load_stages(database: Database, ends_us: Mapping[bytes, int]) -> list[Traced]:
    """What is known of these traces. Each comes with the time at which one of its spans ended."""
    with database.transaction() as connection:
        stages = _load(connection, ends_us)
        noted = {(trace_id, stage.span_id) for trace_id, stage in stages if stage.call}
        counted = _load_counted_calls(connection, ends_us)
        return stages + [
            (trace_id, call) for trace_id, call in counted if (trace_id, call.span_id) not in noted
        ]


def _load_counted_calls(connection: sa.Connection, ends_us: Mapping[bytes, int]) -> Iterator[Traced]:
    """A call's note is kept for an hour. After that its stored request says that it was counted."""
    table = tables.requests.c
    # Joined with the replicas, the planner would read each one's whole hour instead of looking the traces up.
    query = sa.select(
        *(table.replica_id, table.cohort_id, table.trace_id, table.span_key),
        *(tables.unix_us(table.end_time), table.duration_seconds, table.output_tokens, REQUEST_ID),
    ).where(sa.text(near_in_traces(ends_us, np.array(list(ends_us.values())))))
    if not (rows := connection.execute(query).all()):
        return
    replicas = load_replicas_by_id(connection, {row.replica_id for row in rows})
    rows = [row for row in rows if replicas[row.replica_id].vantage is not Vantage.ENGINE]
    cohorts = load_cohorts(connection, list({row.cohort_id for row in rows})) if rows else {}
    for replica_id, cohort_id, trace, key, end_us, seconds, tokens, request_id in rows:
        span_id = span_key(trace.bytes, key.to_bytes(8, signed=True)).to_bytes(8, signed=True)
        call = Call(
            maker_of(replicas[replica_id]),
            cohorts[cohort_id].outcome.failed,
            model=cohorts[cohort_id].model,
            end_ns=end_us * 1000,
            output_tokens=tokens,
            response_id=request_id,
        )
        yield (
            trace.bytes,
            Stage(span_id, UNKNOWN_PARENT, call.end_ns - round((seconds or 0) * 1e9), call=call),
        )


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
    span_id, parent_id, *facts = json.loads(text)
    stage = Stage(bytes.fromhex(span_id), bytes.fromhex(parent_id), *facts)
    if not stage.call:
        return stage
    call = Call(*stage.call)
    return stage._replace(
        call=call._replace(inner_ids=tuple(call.inner_ids), outer_ids=tuple(call.outer_ids))
    )
