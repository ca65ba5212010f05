"""Loads each deployment's traffic: single requests where they are few, and otherwise roll-ups."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import pandas as pd
import sqlalchemy as sa

from tailgauge.analysis.served import Served
from tailgauge.analysis.summary import MAX_WINDOWS, window_width_us
from tailgauge.model.requests import GAPS, Outcome, Replica
from tailgauge.model.retention import Data
from tailgauge.model.rollups import Rollup
from tailgauge.model.times import HOUR_US, MINUTE_US, Range
from tailgauge.store.expired import expired_ranges
from tailgauge.store.requests import load_gap_spans, load_replicas, load_requests
from tailgauge.store.rollup_reads import Detail, Whose, load_detailed
from tailgauge.store.rollups import Activity
from tailgauge.store.terms import load_history

MAX_EXACT_REQUESTS = 50_000
JUDGED = ("tpot_seconds", GAPS)  # All that a summary needs window by window.

# Of more deployments, a range of many days is read in the coarsest stored steps.
_MOST_IN_FINE_STEPS = 5
_COARSE_STEP_US = 6 * HOUR_US
_EVERYTHING = Detail()


def by_deployment(connection: sa.Connection, replica_ids: Collection[int]) -> dict[str, list[Replica]]:
    active = (replica for key, replica in load_replicas(connection).items() if key in replica_ids)
    groups: dict[str, list[Replica]] = {}
    for replica in sorted(active, key=lambda replica: (replica.deployment, replica.label)):
        groups.setdefault(replica.deployment, []).append(replica)
    return groups


def for_summaries(groups: Mapping[str, Sequence[Replica]]) -> Detail:
    """A summary tells views and legs apart, and no other replicas."""
    firsts: dict[object, int] = {}
    stand_ins = {
        one.id: firsts.setdefault((name, one.viewpoint, one.role), one.id)
        for name, own in groups.items()
        for one in own
    }
    return Detail(JUDGED, stand_ins)


def total_of(parts: Iterable[Activity]) -> Activity:
    requests, firsts_us, lasts_us = zip(*(list(parts) or [Activity(0, 0, 0)]), strict=True)
    return Activity(sum(requests), min(firsts_us), max(lasts_us))


def load_served(
    connection: sa.Connection,
    groups: Mapping[str, Sequence[Replica]],
    activity: Mapping[int, Activity],
    span: Range,
    cohort_ids: list[int] | None = None,
    max_exact_requests: int = MAX_EXACT_REQUESTS,
    max_windows: int = MAX_WINDOWS,
    detail: Detail = _EVERYTHING,
) -> list[Served]:
    """Of those with traffic. Single requests are read at the range's ends too, so counts are exact."""
    names = {replica.id: name for name, replicas in groups.items() for replica in replicas}
    whose, whole = Whose(list(names), cohort_ids), total_of(activity[key] for key in names)
    expired = expired_ranges(connection, Data.REQUESTS, span, names)
    # Without its requests a minute cannot be split, so it counts whole.
    span = Range(
        span.outer(MINUTE_US).start_us if expired and expired[0].start_us <= span.start_us else span.start_us,
        span.outer(MINUTE_US).end_us if expired and expired[-1].end_us >= span.end_us else span.end_us,
    )
    exact = whole.requests <= max_exact_requests and not expired
    length_us = min(whole.last_end_unix_us, span.end_us) - max(whole.first_end_unix_us, span.start_us)
    grain_us = MINUTE_US if exact else window_width_us(length_us / max_windows, MINUTE_US)
    if grain_us > HOUR_US and len(groups) > _MOST_IN_FINE_STEPS:
        grain_us = window_width_us(grain_us, _COARSE_STEP_US)
    minutes = Range(span.end_us, span.end_us) if exact else span.inner(MINUTE_US)
    ends = span.around(minutes)
    requests = pd.concat([load_requests(connection, whose, end) for end in ends], ignore_index=True)
    rollups = load_detailed(connection, whose, minutes, grain_us, detail) if minutes.length_us else []
    rollups += [
        (Outcome.FINISHED, Rollup.of_gaps(one))
        for end in ends
        for one in load_gap_spans(connection, whose, end)
    ]
    rollups_of: dict[str, list[tuple[Outcome, Rollup]]] = {}
    for pair in rollups:
        rollups_of.setdefault(names[pair[1].replica_id], []).append(pair)
    rows_of, none = dict(list(requests.groupby(requests["replica_id"].map(names)))), requests[:0]
    limit = load_history(connection).terms_at(span.end_us - 1).p99_over_p50_limit
    return [
        Served(
            name, replicas, rows_of.get(name, none), rollups_of.get(name, []), grain_us, limit, detail.timed
        )
        for name, replicas in groups.items()
        if name in rows_of or name in rollups_of
    ]
