"""Correlates the stored requests as new ones arrive.

It applies `analysis.correlation` in the same three steps as for files: it files gateways and clients under
their deployments, puts prefill and decode legs together, and pools the senders at each vantage.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.correlation.joins import (
    JOIN_SAMPLE_REQUESTS,
    assign_failures_only_view,
    infer_joins,
    may_join,
)
from tailgauge.analysis.correlation.legs import (
    MAX_HANDOVER_US,
    join_legs,
    list_id_spellings,
    may_be_prefill_leg,
    pair_legs,
)
from tailgauge.analysis.correlation.pooling import POOLING_SAMPLE_REQUESTS, pool_views
from tailgauge.model.telemetry.replicas import Replica, ReplicaRole, Vantage
from tailgauge.model.telemetry.requests import REQUEST_COLUMNS, RequestSet, select_successes
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, TimeRange
from tailgauge.store.correlation import joins
from tailgauge.store.db.database import Database, take_lock
from tailgauge.store.diagnosis import analysis_queue, windows
from tailgauge.store.slo import count_queue, sli_counts
from tailgauge.store.telemetry import rollups
from tailgauge.store.telemetry.dimensions import load_cohorts, load_replicas
from tailgauge.store.telemetry.request_withdrawal import (
    delete_requests,
    prepare_withdrawal,
    subtract_from_sums,
)
from tailgauge.store.telemetry.request_writer import NewSpansListener, save_requests

# Each sender exports on its own schedule, so a new request's counterpart may have ended this much earlier.
_MAX_EXPORT_LAG_US = MINUTE_US
_MAX_REQUEST_US = HOUR_US  # Counterparts are sought this far from a request's end.
# How long a leg waits for its partner before it counts as a request by itself. A prefill leg that succeeded
# waits much longer, because its decode leg is reported only when the whole response is done.
_MAX_LEG_WAIT_US = 30 * SECOND_US
MAX_DECODE_WAIT_US = _MAX_REQUEST_US + MAX_HANDOVER_US

_LOCK_NAME = "joins"  # Only one collector at a time may change how replicas are filed.


def correlate_stored_requests(
    database: Database, changed: list[TimeRange], now_us: int, on_joined: NewSpansListener = None
) -> None:
    """Correlates the requests in the ranges where new ones have arrived. No range may exceed an hour."""
    for changed_range in changed:
        time_range = TimeRange(changed_range.start_us - _MAX_EXPORT_LAG_US, changed_range.end_us)
        with database.transaction() as connection:
            take_lock(connection, _LOCK_NAME)
            # The replicas are loaded second, so that they include any that arrives between the two queries.
            mean_tokens = rollups.load_mean_output_tokens(connection, time_range)
            replicas = load_replicas(connection)
            _join_replicas(connection, replicas, mean_tokens if len(replicas) > 1 else {}, time_range)
        active_replicas = [replicas[replica_id] for replica_id in mean_tokens]
        for replica in active_replicas:
            if replica.role:
                _join_stored_legs(database, replica, replicas, time_range, now_us, on_joined)
        _pool_senders(database, replicas, {replica.deployment for replica in active_replicas})


def count_lone_prefills(database: Database, time_range: TimeRange, now_us: int) -> None:
    """Counts the prefill legs in the range as whole requests, if no decode leg has come in time."""
    with database.snapshot() as connection:
        replicas = load_replicas(connection)
        prefill_ids = {replica.id for replica in replicas.values() if replica.role is ReplicaRole.PREFILL}
        if not prefill_ids:
            return
        active_ids = prefill_ids & rollups.load_activity(connection, time_range).keys()
    for replica_id in active_ids:
        _join_stored_legs(database, replicas[replica_id], replicas, time_range, now_us)


def _join_replicas(
    connection: sa.Connection,
    replicas: dict[int, Replica],
    mean_tokens: Mapping[int, float],
    time_range: TimeRange,
) -> None:
    """Files gateways and clients under their deployments, and finds prefill and decode servers.

    `mean_tokens` has the mean output tokens of each replica that was active in the range. Changes are saved,
    and are also made in `replicas`.
    """
    candidates = [
        replicas[replica_id]
        for replica_id, tokens in mean_tokens.items()
        if may_join(replicas[replica_id], tokens == 1)
    ]
    # A replica that follows its sender's other models may have to move even while it is idle.
    candidates += [
        replica for replica in replicas.values() if replica.follows and replica.id not in mean_tokens
    ]
    # Inner views go first and followers last, because each depends on how the earlier ones are filed.
    candidates.sort(key=lambda replica: (replica.follows, replica.vantage.nearness_to_user))
    for candidate in candidates:
        sample = joins.load_replica_requests(connection, candidate.id, time_range, JOIN_SAMPLE_REQUESTS)
        has_only_failures = (
            candidate.provisional_name
            and select_successes(sample).empty
            and not rollups.has_succeeded(connection, candidate.id)
        )
        if has_only_failures:
            changed = assign_failures_only_view(replicas[candidate.id], replicas.values())
        else:
            counterparts = _load_counterparts(connection, sample, time_range.widen(_MAX_REQUEST_US))
            counterparts = counterparts[counterparts["replica_id"].isin(replicas)]
            changed = infer_joins(replicas[candidate.id], sample, counterparts, replicas)
        for replica in changed:
            replicas[replica.id] = replica
            _save_joined_replica(connection, replica)


def _save_joined_replica(connection: sa.Connection, replica: Replica) -> None:
    """Saves a replica's new deployment or role, and queues its whole history to be processed again.

    Objectives and the diagnosis go by deployment, and a server's earlier legs have yet to be put together.
    """
    joins.save_replica_assignment(connection, replica)
    if replica.vantage is not Vantage.ENGINE:
        windows.delete_windows(connection, replica.id)
    sli_counts.delete_other_deployments_counts(connection, replica.id)
    active_hours = [(replica.id, hour) for hour in rollups.load_active_hours(connection, replica.id)]
    count_queue.enqueue(connection, "replica_id", active_hours)
    analysis_queue.enqueue_changes(connection, "replica_id", active_hours)


def _join_stored_legs(
    database: Database,
    server: Replica,
    replicas: dict[int, Replica],
    time_range: TimeRange,
    now_us: int,
    on_joined: NewSpansListener = None,
) -> None:
    """Saves the whole requests that a prefill or decode server's legs in the range make up."""
    is_prefill_server = server.role is ReplicaRole.PREFILL
    partner_role = ReplicaRole.DECODE if is_prefill_server else ReplicaRole.PREFILL
    partner_ids = [replica.id for replica in replicas.values() if replica.role is partner_role]
    with database.snapshot() as connection:
        legs = joins.load_unjoined_legs(connection, server.id, time_range)
        if is_prefill_server:
            legs = _drop_prefills_awaiting_decode(legs, now_us)
        if legs.empty:
            return
        counterparts = _load_counterparts(connection, legs, time_range.widen(MAX_DECODE_WAIT_US))
        partner_legs = counterparts[counterparts["replica_id"].isin(partner_ids)]
        frame = pd.concat([legs, partner_legs], ignore_index=True)[list(REQUEST_COLUMNS)]
        cohorts = load_cohorts(connection, frame["cohort_id"].unique().tolist())

    joined = join_legs(RequestSet(frame, replicas, cohorts), now_us - _MAX_LEG_WAIT_US)
    # A pair has the span key of its decode leg, so it is saved only when that leg's server is processed.
    joined = replace(joined, frame=joined.frame[joined.frame["span_key"].isin(legs["span_key"])])
    superseded = counterparts[:0] if is_prefill_server else _find_superseded(legs, partner_legs, counterparts)
    prepare_withdrawal(database, superseded["end_unix_us"].tolist())
    withdrawal = None if superseded.empty else partial(_withdraw_requests, superseded)
    save_requests(database, joined, withdrawal, on_joined)
    _requeue_waiting_legs(database, server, legs[~legs["span_key"].isin(joined.frame["span_key"])], now_us)


def _drop_prefills_awaiting_decode(prefills: pd.DataFrame, now_us: int) -> pd.DataFrame:
    has_succeeded = prefills.index.isin(select_successes(prefills).index)
    is_recent = prefills["end_unix_us"] >= now_us - MAX_DECODE_WAIT_US
    return prefills[~(may_be_prefill_leg(prefills) & has_succeeded & is_recent)]


def _find_superseded(
    decodes: pd.DataFrame, prefills: pd.DataFrame, counterparts: pd.DataFrame
) -> pd.DataFrame:
    """Returns the whole requests that were made of a lone prefill leg whose decode leg has come after all.

    Such a request is among the counterparts, as a second row with the prefill leg's span key.
    """
    has_prefill_key = counterparts["span_key"].isin(prefills["span_key"])
    is_counted_alone = has_prefill_key & ~counterparts.index.isin(prefills.index)
    if not is_counted_alone.any():
        return counterparts[:0]
    paired_keys = pair_legs(prefills[may_be_prefill_leg(prefills)], decodes)["span_key_prefill"]
    return counterparts[is_counted_alone & counterparts["span_key"].isin(paired_keys)]


def _withdraw_requests(requests: pd.DataFrame, connection: sa.Connection) -> None:
    subtract_from_sums(connection, delete_requests(connection, requests))


def _requeue_waiting_legs(database: Database, server: Replica, legs: pd.DataFrame, now_us: int) -> None:
    """Queues the legs that still wait for a partner, so that they are looked at again even if none comes."""
    ends_us = legs["end_unix_us"]
    ends_us = ends_us[ends_us.between(now_us - _MAX_LEG_WAIT_US, now_us + _MAX_LEG_WAIT_US)]
    if ends_us.empty:
        return
    time_range = TimeRange(int(ends_us.min()), int(ends_us.max()) + 1)
    with database.transaction() as connection:
        analysis_queue.enqueue_changes(connection, "replica_id", [(server.id, time_range)])


def _pool_senders(database: Database, replicas: Mapping[int, Replica], deployments: set[str]) -> None:
    """Decides again which senders of these deployments are added up into one view."""
    # A deployment that has nothing but its engines' own spans has nothing to decide.
    deployments = deployments & {replica.deployment for replica in replicas.values() if replica.source}
    if not deployments:
        return
    with database.transaction() as connection:
        take_lock(connection, _LOCK_NAME)
        current_replicas = [
            replica for replica in load_replicas(connection).values() if replica.deployment in deployments
        ]
        source = joins.StoredPoolingSource(connection, POOLING_SAMPLE_REQUESTS)
        for replica in pool_views(current_replicas, source):
            joins.save_replica_assignment(connection, replica)


def _load_counterparts(
    connection: sa.Connection, requests: pd.DataFrame, time_range: TimeRange
) -> pd.DataFrame:
    """Returns the stored requests that share a trace id or a request id with these, including themselves."""
    request_ids = {
        spelling
        for request_id in requests["request_id"].dropna()
        for spelling in list_id_spellings(request_id)
    }
    return joins.load_requests_sharing_ids(connection, set(requests["trace_id"]), request_ids, time_range)
