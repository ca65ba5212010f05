"""Answers about one request, and about replicas as they are now."""

from typing import NamedTuple

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.explain import Explained, explain, once_each, only_wraps
from tailgauge.analysis.health import LATELY_US, Lately, health_of
from tailgauge.model.baselines import Action, Baseline, Baselines, BaselineStatus
from tailgauge.model.explanations import Explanations, request_id_spellings, trace_id_in
from tailgauge.model.health import Health
from tailgauge.model.names import clean_name
from tailgauge.model.requests import Replica
from tailgauge.model.retention import Data, expiry_note
from tailgauge.model.times import HOUR_US, MINUTE_US, PLAUSIBLE, SECOND_US, Range, ceil_to
from tailgauge.model.views import Depth, depth_of
from tailgauge.model.windows import WINDOW_US
from tailgauge.service.dead_replicas import load_failing
from tailgauge.service.studies import Fleet
from tailgauge.store import baselines, incidents
from tailgauge.store.database import Database, lock
from tailgauge.store.expired import expired_ranges
from tailgauge.store.requests import find_requests, load_replicas
from tailgauge.store.windows import load_windows
from tailgauge_agent.errors import NotFoundError, TailgaugeError

_MAX_SPANS_FOUND = 10_000
_MAX_SPANS_EXPLAINED = 500
_MAX_REPLICA_LOADS = 50  # Each reads and analyses some minutes of one replica.
_COMPANY_US = 3 * MINUTE_US


class Lookup(NamedTuple):
    spans: pd.DataFrame  # All that have the id.
    explained: list[Explained]
    omitted_spans: int


def explain_requests(database: Database, given: str) -> Explanations:
    with database.snapshot() as connection:
        lookup = look_up_requests(connection, given)
    requests = once_each([explained.explanation for explained in lookup.explained])
    return Explanations(requests=requests, omitted_spans=lookup.omitted_spans)


def look_up_requests(
    connection: sa.Connection, given: str, with_ids: bool = False, span_key: str | None = None
) -> Lookup:
    """Explains the requests with an id. If they are too many: the span with `span_key`, and the slowest."""
    given = clean_name(given)
    spans = find_requests(connection, trace_id_in(given), request_id_spellings(given), _MAX_SPANS_FOUND)
    if spans.empty:
        note = expiry_note(Data.REQUESTS, expired_ranges(connection, Data.REQUESTS, PLAUSIBLE))
        missing = f"no stored request has the trace id or request id {given!r}"
        raise NotFoundError(f"{missing}. {note[:-1]}" if note else missing)
    ranked = spans.assign(is_asked=spans["span_key"].astype(str) == span_key)
    ranked = ranked.sort_values(["is_asked", "e2e_seconds"], ascending=False)[:_MAX_SPANS_EXPLAINED]
    grouping = ranked.groupby(["replica_id", ranked["end_unix_us"] // (10 * MINUTE_US)], sort=False)
    groups = [rows for _, rows in grouping][:_MAX_REPLICA_LOADS]
    explained: list[Explained] = []
    for rows in groups:
        longest_us = int(rows["e2e_seconds"].fillna(0).max() * SECOND_US)
        span = Range(int(rows["end_unix_us"].min()), int(rows["end_unix_us"].max())).widened(
            longest_us + _COMPANY_US
        )
        fleet = Fleet(connection, span)
        replica = fleet.replicas[rows["replica_id"].iloc[0]]
        loaded = fleet.load(connection, replica, span, with_ids)
        if not only_wraps(loaded.study):
            on_record = [
                one.incident for one in incidents.load_findings(connection, span, replica.id).values()
            ]
            explained += explain(loaded.study, loaded.peers, rows, on_record)
    return Lookup(spans, explained, len(spans) - sum(map(len, groups)))


def health(database: Database, deployment: str | None, label: str | None, now_us: int) -> Health:
    lately = Range(now_us - LATELY_US, now_us + LATELY_US)
    with database.snapshot() as connection:
        fleet = Fleet(connection, lately)
        _named(fleet.replicas, deployment, label)
        windows = load_windows(connection, lately)
        open_incidents = incidents.load_open(connection)
        failing = load_failing(connection, fleet, deployment, windows, now_us)
        replicas = [
            replica
            for replica, lifetime in fleet.lifetimes.items()
            if deployment in (None, replica.deployment)
            and (lifetime.end_us > now_us - HOUR_US or replica.id in windows["replica_id"].to_numpy())
            and fleet.is_current(replica)
            and depth_of(replica, fleet.lifetimes) is Depth.FULLY
        ]
        replicas += [replica for replica in failing if replica not in replicas]
        learned = {
            key
            for key, _, learning in baselines.latest_baselines(connection, [one.id for one in replicas])
            if not learning
        }
    states = health_of(
        [
            Lately(
                one,
                windows[windows["replica_id"] == one.id],
                open_incidents.get(one.id, []),
                one.id not in learned,
                failing.get(one),
            )
            for one in sorted(replicas, key=lambda replica: (replica.deployment, replica.label))
        ],
        now_us,
    )
    return Health(replicas=[state for state in states if label in (None, state.replica)])


def list_baselines(database: Database, deployment: str | None, label: str | None) -> Baselines:
    with database.snapshot() as connection:
        return Baselines(
            baselines=[
                BaselineStatus.of(replica, baseline, learning)
                for replica, baseline, learning in _chosen(connection, deployment, label)
            ]
        )


def change_baselines(
    database: Database, action: Action, deployment: str, label: str | None, now_us: int
) -> Baselines:
    with database.transaction() as connection:
        chosen = _chosen(connection, deployment, label)
        if action == "pin" and not (chosen := [one for one in chosen if not one[2]]):
            raise TailgaugeError(f"{deployment!r} is still learning, so there is no baseline to pin yet")
        for replica, baseline, _ in chosen:
            lock(connection, "findings", replica.id)
            if action == "reset":
                since_us = max(ceil_to(now_us, WINDOW_US), baseline.chosen_unix_us + WINDOW_US)
                baselines.save_baselines(
                    connection,
                    replica.id,
                    [Baseline(since_unix_us=since_us, chosen_unix_us=since_us, from_reset=True)],
                )
                incidents.close_open(connection, replica.id)
            else:
                baselines.set_pinned(connection, replica.id, baseline.since_unix_us, action == "pin")
    return list_baselines(database, deployment, label)


def _chosen(
    connection: sa.Connection, deployment: str | None, label: str | None
) -> list[tuple[Replica, Baseline, bool]]:
    replicas = load_replicas(connection)
    ids = _named(replicas, deployment, label)
    found = [
        (replicas[key], one, learning) for key, one, learning in baselines.latest_baselines(connection, ids)
    ]
    return sorted(found, key=lambda entry: (entry[0].deployment, entry[0].label, entry[1].since_unix_us))


def _named(replicas: dict[int, Replica], deployment: str | None, label: str | None) -> list[int]:
    """A misspelt name must not read as a fleet with nothing wrong."""
    of_deployment = {key: one for key, one in replicas.items() if deployment in (None, one.deployment)}
    ids = [key for key, one in of_deployment.items() if label in (None, one.label)]
    if deployment is not None and not of_deployment:
        raise NotFoundError(f"there is no deployment {clean_name(deployment)!r}")
    if label is not None and not ids:
        labels = ", ".join(sorted({one.label for one in of_deployment.values()})[:10])
        raise NotFoundError(f"there is no replica {clean_name(label)!r}; these are: {labels}")
    return ids
