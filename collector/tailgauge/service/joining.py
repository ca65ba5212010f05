"""Applies the joins to stored requests: files views under their deployments, and puts legs together."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.joins import SAMPLE_ROWS, followed, inferred, may_join
from tailgauge.analysis.legs import LONGEST_HANDOVER_US, id_spellings, joined_legs, leg_pairs
from tailgauge.analysis.pooling import SAMPLE_REQUESTS, pool_views
from tailgauge.model.requests import FULL_COLUMNS, Replica, Requests, Role, Vantage, successful
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, Range
from tailgauge.store import analysis_queue, count_queue, rollups, tallies, views, windows
from tailgauge.store.arrivals import save_requests
from tailgauge.store.cohorts import load_cohorts
from tailgauge.store.database import Database, lock
from tailgauge.store.requests import load_replicas
from tailgauge.store.withdrawing import delete_requests, prepare_withdrawal, subtract_from_sums

_LAG_US = MINUTE_US  # Each sender exports in its own time.
_PATIENCE_US = 30 * SECOND_US  # For a decode leg's prefill leg.
_LONGEST_REQUEST_US = HOUR_US
DECODE_PATIENCE_US = _LONGEST_REQUEST_US + LONGEST_HANDOVER_US  # For a prefill leg's decode leg.


def join(database: Database, changed: list[Range], now_us: int) -> None:
    """`changed` is where requests have arrived. Each range is an hour at most."""
    for span in changed:
        span = Range(span.start_us - _LAG_US, span.end_us)
        with database.transaction() as connection:
            lock(connection, "joins")
            # In this order, as a new replica may arrive between the two.
            served, replicas = rollups.load_reply_lengths(connection, span), load_replicas(connection)
            _place(connection, replicas, served if len(replicas) > 1 else {}, span)
        for key in (key for key in served if replicas[key].role):
            _put_together(database, replicas, key, span, now_us)
        _pool(database, replicas, {replicas[key].deployment for key in served})


def count_lone_prefills(database: Database, time_range: Range, now_us: int) -> None:
    """Counts the prefill legs in the range for which no decode leg has come, however long it ran."""
    with database.snapshot() as connection:
        replicas = load_replicas(connection)
        prefills = {key for key, replica in replicas.items() if replica.role is Role.PREFILL}
        active = prefills and prefills & rollups.load_activity(connection, time_range).keys()
    for key in active:
        _put_together(database, replicas, key, time_range, now_us)


def _pool(database: Database, replicas: Mapping[int, Replica], deployments: set[str]) -> None:
    """Adds up the senders of these deployments that see different requests."""
    # A deployment with nothing but its engines' own spans has nothing to decide.
    deployments &= {replica.deployment for replica in replicas.values() if replica.source}
    if not deployments:
        return
    with database.transaction() as connection:
        lock(connection, "joins")
        current = [
            replica for replica in load_replicas(connection).values() if replica.deployment in deployments
        ]
        for replica in pool_views(current, views.StoredRequests(connection, SAMPLE_REQUESTS)):
            views.save_placed(connection, replica)


def _place(
    connection: sa.Connection, replicas: dict[int, Replica], served: Mapping[int, float], span: Range
) -> None:
    candidates = [replicas[key] for key, tokens in served.items() if may_join(replicas[key], tokens == 1)]
    candidates += [one for one in replicas.values() if one.follows and one.id not in served]
    for candidate in sorted(candidates, key=lambda one: (one.follows, one.vantage.nearness)):
        sample = views.load_first(connection, candidate.id, span, SAMPLE_ROWS)
        mates = _mates(connection, sample, span.widened(_LONGEST_REQUEST_US))
        mates = mates[mates["replica_id"].isin(replicas)]
        changed = inferred(replicas[candidate.id], sample, mates, replicas)
        if (
            candidate.provisional_name
            and successful(sample).empty
            and not rollups.has_succeeded(connection, candidate.id)
        ):
            changed = followed(replicas[candidate.id], replicas.values())
        for replica in changed:
            replicas[replica.id] = replica
            views.save_placed(connection, replica)
            # Objectives and the diagnosis go by deployment, and its earlier legs have yet to be joined.
            if replica.vantage is not Vantage.ENGINE:
                windows.forget_windows(connection, replica.id)
            tallies.forget_tallies(connection, replica.id)
            hours = [(replica.id, one) for one in rollups.load_hours(connection, replica.id)]
            count_queue.enqueue(connection, "replica_id", hours)
            analysis_queue.enqueue(connection, "replica_id", hours)


def _put_together(
    database: Database, replicas: dict[int, Replica], key: int, span: Range, now_us: int
) -> None:
    with database.snapshot() as connection:
        waiting = views.load_first(connection, key, span, None, unjoined=True)
        if replicas[key].role is Role.PREFILL:
            may_go_on = waiting.index.isin(successful(waiting).index) & ~(waiting["output_tokens"] > 1)
            waiting = waiting[~may_go_on | (waiting["end_unix_us"] < now_us - DECODE_PATIENCE_US)]
        if waiting.empty:
            return
        related = _mates(connection, waiting, span.widened(DECODE_PATIENCE_US))
        other = Role.DECODE if replicas[key].role is Role.PREFILL else Role.PREFILL
        mates = related[
            related["replica_id"].isin([one.id for one in replicas.values() if one.role is other])
        ]
        frame = pd.concat([waiting, mates], ignore_index=True)[list(FULL_COLUMNS)]
        cohorts = load_cohorts(connection, frame["cohort_id"].unique().tolist())
    whole = joined_legs(Requests(frame, replicas, cohorts), now_us - _PATIENCE_US)
    # A pair has its decode leg's key, and is stored in that leg's turn.
    whole = replace(whole, frame=whole.frame[whole.frame["span_key"].isin(waiting["span_key"])])
    superseded = _find_superseded(waiting, mates, related) if other is Role.PREFILL else related[:0]
    prepare_withdrawal(database, superseded["end_unix_us"].tolist())
    save_requests(database, whole, None if superseded.empty else partial(_withdraw, superseded))
    unsettled = waiting["end_unix_us"][~waiting["span_key"].isin(whole.frame["span_key"])]
    if len(unsettled := unsettled[unsettled.between(now_us - _PATIENCE_US, now_us + _PATIENCE_US)]):
        with database.transaction() as connection:
            again = Range(int(unsettled.min()), int(unsettled.max()) + 1)
            analysis_queue.enqueue(connection, "replica_id", [(key, again)])


def _find_superseded(decodes: pd.DataFrame, prefills: pd.DataFrame, related: pd.DataFrame) -> pd.DataFrame:
    """The prefill legs among `related` that were counted alone, and whose decode leg has come after all."""
    is_copy = related["span_key"].isin(prefills["span_key"]) & ~related.index.isin(prefills.index)
    if not is_copy.any():
        return related[:0]
    paired_keys = leg_pairs(prefills[~(prefills["output_tokens"] > 1)], decodes)["span_key_prefill"]
    return related[is_copy & related["span_key"].isin(paired_keys)]


def _withdraw(requests: pd.DataFrame, connection: sa.Connection) -> None:
    subtract_from_sums(connection, delete_requests(connection, requests))


def _mates(connection: sa.Connection, rows: pd.DataFrame, span: Range) -> pd.DataFrame:
    ids = {spelling for one in rows["request_id"].dropna() for spelling in id_spellings(one)}
    return views.load_mates(connection, set(rows["trace_id"]), ids, span)
