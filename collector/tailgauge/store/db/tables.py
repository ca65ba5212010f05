"""The tables, as SQLAlchemy needs them to build queries. docs/internals/storage.md says what each holds.

The migrations are what create the tables, with their indexes and partitioning, and a test checks that the
two agree. A few tables are defined with `define_table` in the only module that uses them. Some code reads
and writes rows by position, so the order of the columns matters.
"""

from datetime import datetime
from enum import StrEnum
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, INT8MULTIRANGE, JSONB

from tailgauge.model.diagnosis.windows import CHARTED_COLUMNS, COVERAGE_COLUMNS, WINDOW_COLUMNS
from tailgauge.model.latency.engine_rollups import COUNT_FIELDS
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.slo.sli import DeploymentUsage, SliCounts
from tailgauge.model.telemetry.replicas import ReplicaRole, Vantage
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, to_datetime, to_unix_us

# 2000-01-01 in Unix microseconds. Postgres's binary format counts times from then.
POSTGRES_EPOCH_US = 946_684_800 * SECOND_US

metadata = sa.MetaData()


class Instant(sa.TypeDecorator[int]):
    """A column type that is a `timestamptz` in Postgres and Unix microseconds in Python."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: int | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else to_datetime(value)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else to_unix_us(value)


def define_table(name: str, primary_key: list[str], /, **column_types: Any) -> sa.Table:
    """Declares a table from its name, the names of its key columns, and each column's type."""
    columns = (
        sa.Column(column_name, column_type, primary_key=column_name in primary_key)
        for column_name, column_type in column_types.items()
    )
    return sa.Table(name, metadata, *columns)


def _define_text_enum(enum_class: type[StrEnum]) -> sa.Enum:
    """Returns a column type that stores an enum's values as text."""
    values = [member.value for member in enum_class]
    return sa.Enum(enum_class, native_enum=False, length=None, values_callable=lambda _: values)


# Requests, and the replicas and cohorts that they refer to.

# All the requests of a replica or cohort ended between these two times.
_USED_TIME_COLUMNS = {"first_time": Instant, "last_time": Instant}

replicas = define_table(
    "replicas",
    ["replica_id"],
    replica_id=sa.BigInteger,
    deployment=sa.Text,
    node=sa.Text,
    gpus=ARRAY(sa.Text, as_tuple=True),
    name=sa.Text,
    instance=sa.Text,
    simulated=sa.Boolean,
    pod=sa.Text,
    pod_uid=sa.Text,
    namespace=sa.Text,
    vantage=_define_text_enum(Vantage),
    source=sa.Text,
    model=sa.Text,
    provisional_name=sa.Text,
    role=_define_text_enum(ReplicaRole),
    follows=sa.Boolean,
    view=sa.Text,
    **_USED_TIME_COLUMNS,
)
cohorts = define_table(
    "cohorts",
    ["cohort_id"],
    cohort_id=sa.BigInteger,
    model=sa.Text,
    tenant=sa.Text,
    prompt_band_tokens=sa.Integer,
    outcome=sa.Text,
    vantage=sa.Text,
    failure=sa.Text,
    **_USED_TIME_COLUMNS,
)
requests = define_table(
    "requests",
    ["replica_id", "end_time", "span_key"],
    replica_id=sa.BigInteger,
    end_time=Instant,
    span_key=sa.BigInteger,
    trace_id=sa.Uuid,
    cohort_id=sa.BigInteger,
    e2e_seconds=sa.Double,
    ttft_seconds=sa.Double,
    tpot_seconds=sa.Double,
    duration_seconds=sa.REAL,
    queue_seconds=sa.REAL,
    prefill_seconds=sa.REAL,
    decode_seconds=sa.REAL,
    prompt_tokens=sa.Integer,
    output_tokens=sa.Integer,
    cached_tokens=sa.Integer,
    request_id=sa.Text,  # Shortened. See `store.telemetry.request_ids`.
    token_gap_seconds=sa.LargeBinary,  # A histogram.
)
# The columns are in the order of the fields of `GapSpan`.
gap_spans = define_table(
    "gap_spans",
    ["replica_id", "end_time", "span_key"],
    replica_id=sa.BigInteger,
    end_time=Instant,
    span_key=sa.BigInteger,
    cohort_id=sa.BigInteger,
    gap_tokens=sa.BigInteger,
    token_gap_seconds=sa.LargeBinary,
    rank=sa.Integer,
)
# Spans that are waiting for the rest of their request.
stages = define_table(
    "stages",
    ["trace_id", "digest"],
    trace_id=sa.Uuid,
    digest=sa.BigInteger,
    arrived_at=Instant,
    stage=sa.Text,
)
skipped_spans = define_table(
    "skipped_spans", ["digest"], digest=sa.BigInteger, end_time=Instant, reason=sa.Text, spans=sa.Integer
)

# Roll-ups of requests.

# The columns are in the order of the fields of `Rollup`.
ROLLUP_COLUMNS = {
    "replica_id": sa.BigInteger,
    "start_time": Instant,
    "cohort_id": sa.BigInteger,
    "requests": sa.BigInteger,
    "first_end_time": Instant,
    "last_end_time": Instant,
    "prompt_tokens": sa.BigInteger,
    "output_tokens": sa.BigInteger,
    "ttft_seconds": sa.LargeBinary,
    "tpot_seconds": sa.LargeBinary,
    "e2e_seconds": sa.LargeBinary,
    "token_gap_seconds": sa.LargeBinary,
    "gap_tokens": sa.BigInteger,
}


def _define_rollup_table(name: str) -> sa.Table:
    return define_table(name, ["replica_id", "start_time", "cohort_id"], **ROLLUP_COLUMNS)


rollups_pending = define_table("rollups_pending", ["replica_id", "id"], **ROLLUP_COLUMNS, id=sa.BigInteger)
rollups_pending.c.id.autoincrement = True
rollups_minute = _define_rollup_table("rollups_minute")
rollups_hour = _define_rollup_table("rollups_hour")
# These two map the length of a time step in microseconds to its table, from the shortest step to the longest.
ROLLUPS_BY_STEP = {MINUTE_US: rollups_minute, HOUR_US: rollups_hour}
# Totals are roll-ups by `Cohort.totals_cohort`, so they have far fewer rows.
TOTALS_BY_STEP = {
    MINUTE_US: _define_rollup_table("totals_minute"),
    5 * MINUTE_US: _define_rollup_table("totals_5_minute"),
    HOUR_US: _define_rollup_table("totals_hour"),
    6 * HOUR_US: _define_rollup_table("totals_6_hour"),
}

# Samples.

series = define_table(
    "series",
    ["series_id"],
    series_id=sa.BigInteger,
    node=sa.Text,
    scope=sa.Text,
    source_id=sa.Text,
    gpu=sa.Text,
    labels=JSONB,
    first_time=Instant,
    last_time=Instant,
    sampled_unix_ms=INT8MULTIRANGE,  # Only for GPUs and hosts. See `store.telemetry.series`.
)
sample_chunks = define_table(
    "sample_chunks",
    ["node_id", "start_time", "series_id"],
    node_id=sa.BigInteger,
    start_time=Instant,
    series_id=sa.BigInteger,
    samples=sa.LargeBinary,
)
gpu_flags_hour = define_table(
    "gpu_flags_hour",
    ["node_id", "start_time", "series_id", "xid_code", "kind"],
    node_id=sa.BigInteger,
    start_time=Instant,
    series_id=sa.BigInteger,
    first_time=Instant,
    last_time=Instant,
    xid_code=sa.Integer,
    kind=sa.Text,
    periods_unix_ms=INT8MULTIRANGE,  # NULL in rows from older releases, which have only the two times.
)

# Roll-ups of engines' metrics.

# The columns are in the order of the fields of `EngineRollup`, but that each histogram takes two.
ENGINE_ROLLUP_COLUMNS = {
    "replica_id": sa.BigInteger,
    "start_time": Instant,
    "is_traced": sa.Boolean,
    "kind": sa.Text,
    "model": sa.Text,  # Empty if it is unknown.
    "first_end_time": Instant,
    "last_end_time": Instant,
    "sampled_seconds": sa.Double,
    "last_traffic_time": Instant,
    **dict.fromkeys(COUNT_FIELDS, sa.BigInteger),
    "pod_uid": sa.Text,
    **{f"{metric}_buckets": sa.LargeBinary for metric in LatencyMetric},
    **{f"{metric}_sum_seconds": sa.Double for metric in LatencyMetric},
}
# These describe a whole minute, and are the same in its traced and its untraced row. See `MinuteState`.
ENGINE_MINUTE_COLUMNS = {
    "earlier_requests": sa.Double,
    "untraced_ratio": sa.Double,
    "untraced_gap_ratio": sa.Double,
}


def _define_engine_rollup_table(name: str, **extra_columns: Any) -> sa.Table:
    key = ["node_id", "start_time", "replica_id", "is_traced", "model"]
    # Retention takes the first two columns of the key for the owner and the time.
    columns = {"node_id": sa.BigInteger, "start_time": Instant} | ENGINE_ROLLUP_COLUMNS | extra_columns
    return define_table(name, key, **columns)


engine_rollups_minute = _define_engine_rollup_table("engine_rollups_minute", **ENGINE_MINUTE_COLUMNS)
engine_rollups_hour = _define_engine_rollup_table("engine_rollups_hour")

# Diagnosis.


def _define_queue_table(name: str) -> sa.Table:
    """Declares a queue of time ranges in which a replica's or a node's data has changed."""
    return define_table(
        name,
        ["id"],
        id=sa.BigInteger,
        replica_id=sa.BigInteger,
        node=sa.Text,
        start_time=Instant,
        end_time=Instant,
    )


analysis_queue = _define_queue_table("analysis_queue")
replica_windows = define_table(
    "replica_windows",
    ["replica_id", "start_time"],
    replica_id=sa.BigInteger,
    start_time=Instant,
    **dict.fromkeys(WINDOW_COLUMNS, sa.REAL),
)
# Those windows, rolled up by ten minutes.
replica_steps = define_table(
    "replica_steps",
    ["replica_id", "start_time"],
    replica_id=sa.BigInteger,
    start_time=Instant,
    decoded_tokens=sa.REAL,
    **{f"{prefix}{name}": sa.REAL for name in CHARTED_COLUMNS for prefix in ("", "peak_")},
    **dict.fromkeys(COVERAGE_COLUMNS, sa.SmallInteger),
)
baselines = define_table(
    "baselines",
    ["replica_id", "since"],
    replica_id=sa.BigInteger,
    since=Instant,
    chosen_at=Instant,
    pinned=sa.Boolean,
    learning=sa.Boolean,
    facts=JSONB,
    curves=JSONB,
    redeploy=JSONB(none_as_null=True),
)
incidents = define_table(
    "incidents",
    ["id"],
    id=sa.BigInteger,
    replica_id=sa.BigInteger,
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
evidence = define_table("evidence", ["incident_id"], incident_id=sa.BigInteger, bundle=sa.LargeBinary)
notes = define_table(
    "notes",
    ["id"],
    id=sa.BigInteger,
    replica_id=sa.BigInteger,
    start_time=Instant,
    end_time=Instant,
    written_at=Instant,
    text=sa.Text,
)

# SLOs and SLA reports. These tables have older names than the code: "terms" are versions of the SLO policy,
# "audiences" are SLI labels, "tallies" are SLI counts, and "meters" are usage.

terms = define_table("terms", ["id"], id=sa.BigInteger, since=Instant, document=sa.Text)
audiences = define_table(
    "audiences", ["audience_id"], audience_id=sa.BigInteger, model=sa.Text, tenant=sa.Text, vantage=sa.Text
)


def _define_sli_count_table(name: str) -> sa.Table:
    return define_table(
        name,
        ["replica_id", "start_time", "rule_id", "audience_id"],
        replica_id=sa.BigInteger,
        start_time=Instant,
        rule_id=sa.BigInteger,
        audience_id=sa.BigInteger,
        **dict.fromkeys(SliCounts._fields, sa.Integer),
    )


def _define_usage_table(name: str) -> sa.Table:
    return define_table(
        name,
        ["node_id", "start_time", "deployment"],
        node_id=sa.BigInteger,
        start_time=Instant,
        deployment=sa.Text,
        **dict.fromkeys(DeploymentUsage._fields, sa.Double),
    )


tallies_minute = _define_sli_count_table("tallies_minute")
tallies_hour = _define_sli_count_table("tallies_hour")
meters_minute = _define_usage_table("meters_minute")
meters_hour = _define_usage_table("meters_hour")
count_queue = _define_queue_table("count_queue")
reports = define_table(
    "reports",
    ["week", "tenant", "revision"],
    week=sa.Text,
    tenant=sa.Text,
    revision=sa.Integer,
    terms_id=sa.BigInteger,
    fingerprint=sa.BigInteger,
    entry=sa.Text,
    document=sa.Text,
)

# Alerting.

alerts = define_table(
    "alerts",
    ["id"],
    id=sa.Text,
    key=sa.Text,
    name=sa.Text,
    started_at=Instant,
    resolved_at=Instant,
    state=sa.Text,
)
silences = define_table(
    "silences", ["id"], id=sa.BigInteger, start_time=Instant, end_time=Instant, match=JSONB, comment=sa.Text
)
# When each agent and deployment was last seen.
watched = define_table(
    "watched", ["kind", "name"], kind=sa.Text, name=sa.Text, last_time=Instant, simulated=sa.Boolean
)
# The outbox of notifications, which is also their log.
deliveries = define_table(
    "deliveries",
    ["id"],
    id=sa.BigInteger,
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

# Uploaded benchmark runs.
runs = define_table("runs", ["id"], id=sa.BigInteger, digest=sa.Text, entry=sa.Text, document=sa.Text)

# The benchmark runs and GPU logs that `tailgauge import` has sent. The columns are the fields of `RunRecord`.
imported_runs = define_table(
    "imported_runs",
    ["kind", "scope", "digest"],
    kind=sa.Text,
    scope=sa.Text,
    digest=sa.Text,
    exact_digest=sa.Text,
    beginning=sa.Text,
    length=sa.Integer,
    name=sa.Text,
    start_unix_ns=sa.BigInteger,
)

# The collectors that are running on this database.
collectors = define_table(
    "collectors",
    ["id"],
    id=sa.Text,
    joined_at=Instant,
    seen_at=Instant,
    analysed_until=Instant,
    stored_at=Instant,
)
