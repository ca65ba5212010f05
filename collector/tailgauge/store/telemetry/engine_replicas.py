"""Records under which replica each engine's series is filed, and when those replicas had samples.

That is the replica of the engine's spans, if it has ever sent any, and otherwise one that its series make.
`service.telemetry.engine_filing` decides it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from tailgauge.model.names import make_stable_id
from tailgauge.model.telemetry.renames import SeriesOutline
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.telemetry.samples import Series, SeriesKey
from tailgauge.model.times import PLAUSIBLE_TIMES, TimeRange
from tailgauge.store.db import sql, tables
from tailgauge.store.db.database import upsert
from tailgauge.store.telemetry.dimensions import REPLICA_COLUMNS
from tailgauge_agent.shared.protocol import ORIGIN_LABEL

ENGINE_SERIES = tables.define_table(
    "engine_series",
    ["series_id"],
    series_id=sa.BigInteger,
    replica_id=sa.BigInteger,
    engine_id=sa.BigInteger,  # The id of the replica that the series' labels made when it was filed.
    interval_ms=sa.Integer,  # How often the engine is scraped.
)

_SERIES = tables.series.c
_OUTLINE_COLUMNS = (
    *_SERIES["node", "scope", "source_id", "gpu", "labels"],
    sql.to_unix_us(_SERIES.first_time),
    sql.to_unix_us(_SERIES.last_time),
)
_IS_FILING_OF_SERIES = ENGINE_SERIES.c.series_id == _SERIES.series_id
_IS_REPLICA_OF_FILING = tables.replicas.c.replica_id == ENGINE_SERIES.c.replica_id


class Filing(NamedTuple):
    """A row of `ENGINE_SERIES`, without the id of its series."""

    replica_id: int
    engine_id: int
    interval_ms: int


class FiledEngine(NamedTuple):
    """An engine's series, and how it is filed."""

    outline: SeriesOutline
    filing: Filing


def load_engine_replicas(connection: sa.Connection, node: str) -> dict[SeriesKey, Replica]:
    """Returns the replica of each engine series on a node."""
    query = (
        sa.select(_SERIES.source_id, *REPLICA_COLUMNS)
        .select_from(ENGINE_SERIES.join(tables.series, _IS_FILING_OF_SERIES))
        .join(tables.replicas, _IS_REPLICA_OF_FILING)
        .where(_SERIES.node == node)
    )
    return {
        SeriesKey(node, "engine", source_id, None): Replica(*values)
        for source_id, *values in connection.execute(query)
    }


def find_engine_replica(series: Series, replicas: Mapping[SeriesKey, Replica]) -> Replica | None:
    """Returns the replica of a series of an engine or of its latencies, given `load_engine_replicas`."""
    # The id of a histogram's series is that of its engine's, followed by further parts.
    engine_id = series.key.id
    while engine_id:
        if replica := replicas.get(SeriesKey(series.key.node, "engine", engine_id, None)):
            return replica
        engine_id = engine_id.rpartition("/")[0]
    return None


def load_filed_engines(connection: sa.Connection, time_range: TimeRange) -> list[FiledEngine]:
    """Returns the engine series whose time from first sample to last touches the range."""
    query = (
        sa.select(*_OUTLINE_COLUMNS, *ENGINE_SERIES.c[Filing._fields])
        .select_from(ENGINE_SERIES.join(tables.series, _IS_FILING_OF_SERIES))
        .where(_SERIES.first_time < time_range.end_us, _SERIES.last_time >= time_range.start_us)
    )
    size = len(_OUTLINE_COLUMNS)
    return [FiledEngine(_to_outline(row[:size]), Filing(*row[size:])) for row in connection.execute(query)]


def load_outlines(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> list[SeriesOutline]:
    """Returns the series that meet a condition on the table `series`."""
    return list(map(_to_outline, connection.execute(sa.select(*_OUTLINE_COLUMNS).where(condition))))


def load_related_outlines(
    connection: sa.Connection, nodes: Iterable[str], deployments: Iterable[str]
) -> list[SeriesOutline]:
    """Returns the engines and GPUs on these nodes or in these deployments, and their namesakes elsewhere.

    A namesake is a series of the same pod or GPU, whose origin may have another name for the node. Outside
    pods, it is any engine of the same model, if both Prometheus and agents report that model.
    """
    is_engine = _SERIES.scope == "engine"
    is_gpu = sa.text("scope = 'gpu'")  # Written exactly as in the index on GPUs.
    is_asked_for = _SERIES.node.in_(nodes) | get_label_column("deployment").in_(deployments)
    outlines = load_outlines(connection, is_asked_for & sa.or_(is_engine, is_gpu))
    pods = {outline.labels["pod"] for outline in outlines if "pod" in outline.labels}
    gpu_ids = {outline.key.id for outline in outlines if outline.key.scope == "gpu"}
    is_namesake = (is_engine & get_label_column("pod").in_(pods)) | sa.and_(
        is_gpu, _SERIES.source_id.in_(gpu_ids)
    )
    namesakes = load_outlines(connection, is_namesake)
    if models := {outline.labels.get("model") for outline in outlines if "pod" not in outline.labels} - {
        None
    }:
        is_of_model = is_engine & get_label_column("pod").is_(None) & get_label_column("model").in_(models)
        origins = sa.select(get_label_column(ORIGIN_LABEL)).select_from(tables.series).where(is_of_model)
        if len(connection.execute(origins.distinct()).all()) > 1:
            namesakes += load_outlines(connection, is_of_model)
    return list({outline.key: outline for outline in (*outlines, *namesakes)}.values())


def load_filings(
    connection: sa.Connection, keys: Iterable[SeriesKey]
) -> dict[SeriesKey, tuple[Filing, TimeRange]]:
    """Returns how each of these series is filed, with the time in which its replica has been in use."""
    keys_by_id = {make_stable_id(*key): key for key in keys}
    used_times = (sql.to_unix_us(tables.replicas.c.first_time), sql.to_unix_us(tables.replicas.c.last_time))
    query = (
        sa.select(ENGINE_SERIES, *used_times)
        .join(tables.replicas, _IS_REPLICA_OF_FILING)
        .where(sql.is_among(ENGINE_SERIES.c.series_id, list(keys_by_id)))
    )
    return {
        keys_by_id[series_id]: (Filing(*values), TimeRange(first_us, last_us))
        for series_id, *values, first_us, last_us in connection.execute(query)
    }


def save_filings(connection: sa.Connection, filings: Mapping[SeriesKey, Filing]) -> None:
    rows = [{"series_id": make_stable_id(*key), **filing._asdict()} for key, filing in filings.items()]
    upsert(connection, ENGINE_SERIES, rows)


def save_interval(connection: sa.Connection, key: SeriesKey, interval_ms: int) -> None:
    is_this_series = ENGINE_SERIES.c.series_id == make_stable_id(*key)
    connection.execute(sa.update(ENGINE_SERIES).where(is_this_series).values(interval_ms=interval_ms))


def load_pod_nodes(connection: sa.Connection, replicas: Sequence[Replica]) -> set[str]:
    """Returns the nodes that have had an engine in one of these replicas' pods."""
    is_in_pod = get_label_column("pod").in_({replica.pod for replica in replicas} - {None})
    has_uid = get_label_column("pod_uid").in_({replica.pod_uid for replica in replicas} - {None})
    query = sa.select(_SERIES.node).distinct().where(_SERIES.scope == "engine", is_in_pod | has_uid)
    return set(connection.scalars(query))


def load_span_lifetimes(
    connection: sa.Connection, engines: Sequence[SeriesOutline]
) -> dict[Replica, TimeRange]:
    """Returns the time from first request to last of each replica with spans that may be an engine's."""
    replicas = tables.replicas.c
    has_same_label = sa.or_(
        *(
            replicas[label].in_({engine.labels[label] for engine in engines if label in engine.labels})
            for label in ("deployment", "pod", "pod_uid")
        )
    )
    is_on_node = replicas.node.in_({engine.key.node for engine in engines})
    replica_query = sa.select(*REPLICA_COLUMNS).where(is_on_node | (replicas.node.is_(None) & has_same_label))
    candidates = {(replica := Replica(*row)).id: replica for row in connection.execute(replica_query)}
    rows = _select_span_totals().c
    query = (
        sa.select(rows.replica_id, sa.func.min(rows.first_end_time), sa.func.max(rows.last_end_time))
        .where(sql.is_among(rows.replica_id, list(candidates)))
        .group_by(rows.replica_id)
    )
    return {
        candidates[replica_id]: TimeRange(first_us, last_us + 1)
        for replica_id, first_us, last_us in connection.execute(query)
    }


def find_engine_deployment(connection: sa.Connection, replica: Replica, until_us: int) -> str | None:
    """Returns the deployment of the latest engine that was in a replica's place by a time.

    It returns None if that is in doubt, or if the replica already has spans under its own name.
    """
    if replica.pod:
        is_in_place = get_label_column("pod") == replica.pod
        if replica.namespace:
            is_in_place &= get_label_column("namespace") == replica.namespace
    elif replica.node and replica.name:
        is_in_place = (_SERIES.node == replica.node) & (get_label_column("replica") == replica.name)
    elif replica.node:
        is_in_place = _SERIES.node == replica.node
    else:
        return None
    engines = load_outlines(
        connection, is_in_place & (_SERIES.scope == "engine") & (_SERIES.first_time <= until_us)
    )
    if not engines:
        return None
    latest = max(engines, key=lambda engine: engine.time_range.end_us)
    names = {
        engine.labels.get("deployment")
        for engine in engines
        if engine.time_range.widen(1).overlaps(latest.time_range.widen(1))
    }
    deployment = names.pop() if len(names) == 1 else None
    return None if deployment == replica.deployment or _has_spans(connection, [replica.id]) else deployment


def is_known(connection: sa.Connection, deployment: str) -> bool:
    """Whether a deployment has any replica."""
    return bool(connection.scalar(sa.select(sa.exists().where(tables.replicas.c.deployment == deployment))))


def has_spans(connection: sa.Connection, deployment: str) -> bool:
    """Whether any source has sent spans of a deployment."""
    replicas = tables.replicas.c
    replica_ids = connection.scalars(sa.select(replicas.replica_id).where(replicas.deployment == deployment))
    return _has_spans(connection, list(replica_ids))


def is_in_use(connection: sa.Connection, replica_id: int) -> bool:
    """Whether a replica has spans, or any series that is filed under it."""
    has_series = sa.exists().where(ENGINE_SERIES.c.replica_id == replica_id)
    return bool(connection.scalar(sa.select(has_series))) or _has_spans(connection, [replica_id])


def _has_spans(connection: sa.Connection, replica_ids: list[int]) -> bool:
    id_column = _select_span_totals().c.replica_id
    query = sa.select(id_column).where(sql.is_among(id_column, replica_ids)).limit(1)
    return bool(replica_ids) and connection.scalar(query) is not None


def _select_span_totals() -> sa.Subquery:
    totals = tables.TOTALS_BY_STEP[max(tables.TOTALS_BY_STEP)]
    pieces = [(totals, PLAUSIBLE_TIMES), (tables.rollups_pending, PLAUSIBLE_TIMES)]
    return sql.union_time_ranges(pieces, tables.ROLLUP_COLUMNS)


def get_label_column(name: str) -> sa.ColumnElement[str]:
    """Returns a label of a series, written exactly as in the indexes on `series`."""
    return sa.literal_column(f"labels ->> '{name}'", sa.Text)


def _to_outline(row: Sequence[Any]) -> SeriesOutline:
    node, scope, source_id, gpu, labels, first_us, last_us = row
    return SeriesOutline(SeriesKey(node, scope, source_id, gpu), labels, TimeRange(first_us, last_us))
