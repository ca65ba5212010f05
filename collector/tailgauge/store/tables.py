"""The tables as queries see them. The migrations define them, and a test keeps the two alike."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, INT8MULTIRANGE, JSONB

from tailgauge.model.ledger import Counts, Meter
from tailgauge.model.requests import Role, Vantage
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, Range, to_datetime, to_unix_us
from tailgauge.model.windows import COVERAGE_COLUMNS, LEVEL_COLUMNS, WINDOW_COLUMNS


class Instant(sa.TypeDecorator[int]):
    """A `timestamptz` in Postgres and Unix microseconds in Python."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else to_datetime(value)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else to_unix_us(value)


def within(column: sa.ColumnElement[int], span: Range) -> sa.ColumnElement[bool]:
    return (column >= span.start_us) & (column < span.end_us)


def among(column: sa.ColumnElement[int], ids: list[int]) -> sa.ColumnElement[bool]:
    """`IN` with one parameter, as Postgres takes no more than 65,535."""
    return column == sa.any_(sa.literal(ids, ARRAY(sa.BigInteger)))


def total(column: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
    return sa.cast(sa.func.sum(column), sa.BigInteger)


def unix_us(column: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
    """Making a datetime per row would cost more than the rest of a query."""
    # Unlike a time's, an interval's seconds are immutable, which Citus needs of RETURNING.
    since = column.op("-")(sa.literal_column("timestamptz 'epoch'")).self_group()
    return sa.cast(sa.extract("epoch", since) * 1_000_000, sa.BigInteger)


def binned(column: sa.ColumnElement[Any], step_us: int) -> sa.ColumnElement[Any]:
    step: Any = sa.literal_column(f"interval '{step_us // SECOND_US:d} seconds'")
    return sa.func.date_bin(step, column, sa.literal_column("timestamptz 'epoch'"))


def step_of(column: sa.ColumnElement[Any], step_us: int) -> sa.ColumnElement[int]:
    """Its start. It holds no parameter, so it can be grouped by."""
    seconds = sa.func.date_part(sa.literal_column("'epoch'"), binned(column, step_us))
    return sa.cast(seconds, sa.BigInteger) * sa.literal_column(str(SECOND_US))


def joined_bytes(column: sa.ColumnElement[Any]) -> sa.ColumnElement[bytes]:
    return sa.func.string_agg(column, sa.literal_column("''::bytea"), type_=sa.LargeBinary)


def array_of(numbers: Iterable[int]) -> str:
    """Arrays as text are the quickest to send."""
    return "{" + ",".join(map(str, numbers)) + "}"


def unnested(names: Sequence[str], rows: Sequence[Sequence[int]]) -> sa.TableValuedAlias:
    """Rows of whole numbers as a table."""
    arrays = (sa.cast(array_of(cells), sa.Text) for cells in zip(*rows, strict=True))
    table = sa.func.unnest(*(sa.cast(one, ARRAY(sa.BigInteger)) for one in arrays))
    return table.table_valued(*names).render_derived()


POSTGRES_EPOCH_US = 946_684_800 * 10**6
metadata = sa.MetaData()


def _values(kind: type[StrEnum]) -> list[str]:
    return [member.value for member in kind]


def table(name: str, key: list[str], /, **columns: Any) -> sa.Table:
    definitions = (sa.Column(column, kind, primary_key=column in key) for column, kind in columns.items())
    return sa.Table(name, metadata, *definitions)


_Int = sa.BigInteger
_ROLLUP_KEY = ["replica_id", "start_time", "cohort_id"]
# In the order of `model.rollups.Rollup`.
ROLLUP_COLUMNS = {
    "replica_id": _Int,
    "start_time": Instant,
    "cohort_id": _Int,
    "requests": _Int,
    "first_end_time": Instant,
    "last_end_time": Instant,
    "prompt_tokens": _Int,
    "output_tokens": _Int,
    **dict.fromkeys(["ttft_seconds", "tpot_seconds", "e2e_seconds", "token_gap_seconds"], sa.LargeBinary),
    "gap_tokens": _Int,
}
_USED_TIMES = {"first_time": Instant, "last_time": Instant}  # All of its requests ended between these.

replicas = table(
    "replicas",
    ["replica_id"],
    replica_id=_Int,
    deployment=sa.Text,
    node=sa.Text,
    gpus=ARRAY(sa.Text, as_tuple=True),
    name=sa.Text,
    instance=sa.Text,
    simulated=sa.Boolean,
    pod=sa.Text,
    pod_uid=sa.Text,
    namespace=sa.Text,
    vantage=sa.Enum(Vantage, native_enum=False, length=None, values_callable=_values),
    source=sa.Text,
    model=sa.Text,
    provisional_name=sa.Text,
    role=sa.Enum(Role, native_enum=False, length=None, values_callable=_values),
    follows=sa.Boolean,
    view=sa.Text,
    **_USED_TIMES,
)
gap_spans = table(
    "gap_spans",
    ["replica_id", "end_time", "span_key"],
    replica_id=_Int,
    end_time=Instant,
    span_key=_Int,
    cohort_id=_Int,
    gap_tokens=_Int,
    token_gap_seconds=sa.LargeBinary,
)
cohorts = table(
    "cohorts",
    ["cohort_id"],
    cohort_id=_Int,
    model=sa.Text,
    tenant=sa.Text,
    prompt_band_tokens=sa.Integer,
    outcome=sa.Text,
    vantage=sa.Text,
    failure=sa.Text,
    **_USED_TIMES,
)
requests = table(
    "requests",
    ["replica_id", "end_time", "span_key"],
    replica_id=_Int,
    end_time=Instant,
    span_key=_Int,
    trace_id=sa.Uuid,
    cohort_id=_Int,
    **dict.fromkeys(["e2e_seconds", "ttft_seconds", "tpot_seconds"], sa.Double),
    **dict.fromkeys(["duration_seconds", "queue_seconds", "prefill_seconds", "decode_seconds"], sa.REAL),
    **dict.fromkeys(["prompt_tokens", "output_tokens", "cached_tokens"], sa.Integer),
    request_id=sa.Text,
    token_gap_seconds=sa.LargeBinary,
)
rollups_pending = table("rollups_pending", ["replica_id", "id"], **ROLLUP_COLUMNS, id=_Int)
rollups_minute = table("rollups_minute", _ROLLUP_KEY, **ROLLUP_COLUMNS)
rollups_hour = table("rollups_hour", _ROLLUP_KEY, **ROLLUP_COLUMNS)
ROLLUPS = {MINUTE_US: rollups_minute, HOUR_US: rollups_hour}
# The same by pooled cohort, in more steps.
TOTALS = {
    minutes * MINUTE_US: table(f"totals_{name}", _ROLLUP_KEY, **ROLLUP_COLUMNS)
    for minutes, name in ((1, "minute"), (5, "5_minute"), (60, "hour"), (360, "6_hour"))
}
skipped_spans = table(
    "skipped_spans", ["digest"], digest=_Int, end_time=Instant, reason=sa.Text, spans=sa.Integer
)
series = table(
    "series",
    ["series_id"],
    series_id=_Int,
    node=sa.Text,
    scope=sa.Text,
    source_id=sa.Text,
    gpu=sa.Text,
    labels=JSONB,
    first_time=Instant,
    last_time=Instant,
    sampled_unix_ms=INT8MULTIRANGE,  # Only of GPUs and hosts. See `store.series`.
)
sample_chunks = table(
    "sample_chunks",
    ["node_id", "start_time", "series_id"],
    node_id=_Int,
    start_time=Instant,
    series_id=_Int,
    samples=sa.LargeBinary,
)
analysis_queue = table(
    "analysis_queue", ["id"], id=_Int, replica_id=_Int, node=sa.Text, start_time=Instant, end_time=Instant
)
replica_windows = table(
    "replica_windows",
    ["replica_id", "start_time"],
    replica_id=_Int,
    start_time=Instant,
    **dict.fromkeys(WINDOW_COLUMNS, sa.REAL),
)
replica_steps = table(
    "replica_steps",
    ["replica_id", "start_time"],
    replica_id=_Int,
    start_time=Instant,
    decoded_tokens=sa.REAL,
    **{f"{prefix}{name}": sa.REAL for name in LEVEL_COLUMNS for prefix in ("", "peak_")},
    **dict.fromkeys(COVERAGE_COLUMNS, sa.SmallInteger),
)
gpu_flags_hour = table(
    "gpu_flags_hour",
    ["node_id", "start_time", "series_id", "xid_code", "kind"],
    node_id=_Int,
    start_time=Instant,
    series_id=_Int,
    first_time=Instant,
    last_time=Instant,
    xid_code=sa.Integer,
    kind=sa.Text,
    periods_unix_ms=INT8MULTIRANGE,  # Null in a row that knows only its first and last time.
)
incidents = table(
    "incidents",
    ["id"],
    id=_Int,
    replica_id=_Int,
    node=sa.Text,
    start_time=Instant,
    seen_until=Instant,
    is_open=sa.Boolean,
    cause=sa.Text,
    slowdown=sa.Double,
    culprit=JSONB(none_as_null=True),
    summary=sa.Text,
    updated_at=Instant,
    details=JSONB,
    evidence_due=sa.Boolean,
)
evidence = table("evidence", ["incident_id"], incident_id=_Int, bundle=sa.LargeBinary)
notes = table(
    "notes",
    ["id"],
    id=_Int,
    replica_id=_Int,
    start_time=Instant,
    end_time=Instant,
    written_at=Instant,
    text=sa.Text,
)
runs = table("runs", ["id"], id=_Int, digest=sa.Text, entry=sa.Text, document=sa.Text)
baselines = table(
    "baselines",
    ["replica_id", "since"],
    replica_id=_Int,
    since=Instant,
    chosen_at=Instant,
    pinned=sa.Boolean,
    learning=sa.Boolean,
    facts=JSONB,
    curves=JSONB,
    redeploy=JSONB(none_as_null=True),
)
terms = table("terms", ["id"], id=_Int, since=Instant, document=sa.Text)
audiences = table(
    "audiences", ["audience_id"], audience_id=_Int, model=sa.Text, tenant=sa.Text, vantage=sa.Text
)
_TALLY_KEY = {"replica_id": _Int, "start_time": Instant, "rule_id": _Int, "audience_id": _Int}
tallies_minute, tallies_hour = (
    table(f"tallies_{step}", [*_TALLY_KEY], **_TALLY_KEY, **dict.fromkeys(Counts._fields, sa.Integer))
    for step in ("minute", "hour")
)
_METER_KEY = {"node_id": _Int, "start_time": Instant, "deployment": sa.Text}
meters_minute, meters_hour = (
    table(f"meters_{step}", [*_METER_KEY], **_METER_KEY, **dict.fromkeys(Meter._fields, sa.Double))
    for step in ("minute", "hour")
)
count_queue = table(
    "count_queue", ["id"], id=_Int, replica_id=_Int, node=sa.Text, start_time=Instant, end_time=Instant
)
alerts = table(
    "alerts",
    ["id"],
    id=sa.Text,
    key=sa.Text,
    name=sa.Text,
    started_at=Instant,
    resolved_at=Instant,
    state=sa.Text,
)
silences = table(
    "silences", ["id"], id=_Int, start_time=Instant, end_time=Instant, match=JSONB, comment=sa.Text
)
watched = table(
    "watched", ["kind", "name"], kind=sa.Text, name=sa.Text, last_time=Instant, simulated=sa.Boolean
)
deliveries = table(
    "deliveries",
    ["id"],
    id=_Int,
    destination=sa.Text,
    group_key=sa.Text,
    alert_ids=ARRAY(sa.Text),
    message=sa.Text,
    state=sa.Text,
    attempts=sa.Integer,
    detail=sa.Text,
    created_at=Instant,
    last_attempt_at=Instant,
    next_attempt_at=Instant,
)
reports = table(
    "reports",
    ["week", "tenant", "revision"],
    week=sa.Text,
    tenant=sa.Text,
    revision=sa.Integer,
    terms_id=_Int,
    fingerprint=_Int,
    entry=sa.Text,
    document=sa.Text,
)
collectors = table(
    "collectors",
    ["id"],
    id=sa.Text,
    **dict.fromkeys(["joined_at", "seen_at", "analysed_until", "stored_at"], Instant),
)
stages = table(
    "stages", ["trace_id", "digest"], trace_id=sa.Uuid, digest=_Int, arrived_at=Instant, stage=sa.Text
)
rollups_pending.c.id.autoincrement = True
