"""The slowest requests of a range. Histograms show where they are, so few rows are read."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import pandas as pd
import sqlalchemy as sa

from tailgauge.model.distribution import highest_bucket
from tailgauge.model.requests import SUCCESSES, Outcome
from tailgauge.model.retention import Data
from tailgauge.model.times import MINUTE_US, Range, without
from tailgauge.store import tables
from tailgauge.store.expired import load_expired
from tailgauge.store.requests import load_highest
from tailgauge.store.rollup_reads import Whose, load_rollups

MOST_ROWS_READ = 150_000
FAILURES = tuple(outcome for outcome in Outcome if outcome not in SUCCESSES)


class _Place(NamedTuple):
    bucket: int  # Of its slowest request.
    replica_id: int
    span: Range
    requests: int


def load_slowest_requests(
    connection: sa.Connection,
    whose: Whose,
    span: Range,
    latency: str,
    limit: int,
    outcomes: Collection[Outcome] = tuple(Outcome),
) -> pd.DataFrame:
    """Loads the slowest with their ids and names. Of those within 1% of the last, any may be given."""
    minutes = span.inner(MINUTE_US)
    steps_us = sorted(
        (one for one in whose.ladder if one == MINUTE_US or 4 * one <= minutes.length_us), reverse=True
    )
    places = sorted(_places(connection, whose, minutes, steps_us[0], latency, outcomes), reverse=True)[:limit]
    if steps_us[1:] and sum(one.requests for one in places) > MOST_ROWS_READ:
        finer = (
            _places(
                connection,
                whose._replace(replica_ids=[one.replica_id]),
                one.span,
                MINUTE_US,
                latency,
                outcomes,
            )
            for one in places
        )
        places = sorted((place for own in finer for place in own), reverse=True)[:limit]
    table = tables.requests
    parts = [(whose, end) for end in span.around(minutes) if end.length_us]
    parts += [(whose._replace(replica_ids=[one.replica_id]), one.span) for one in places]
    tests: Sequence[sa.ColumnElement[bool]] = [
        own.rows_of(table) & tables.within(table.c.end_time, part) & tables.cohorts.c.outcome.in_(outcomes)
        for own, part in parts
    ]
    return load_highest(connection, tests, latency, limit)


def _places(
    connection: sa.Connection,
    whose: Whose,
    span: Range,
    step_us: int,
    latency: str,
    outcomes: Collection[Outcome],
) -> Iterator[_Place]:
    found: dict[tuple[int, int], _Place] = {}
    rows_read: Counter[tuple[int, int]] = Counter()
    expired = load_expired(connection, Data.REQUESTS, span, whose.replica_ids)
    for outcome, one in load_rollups(connection, whose, span, step_us, [latency]) if span.length_us else ():
        # The rows of every outcome are read, so they all count.
        rows_read[one[:2]] += one.requests
        if outcome in outcomes and (histogram := getattr(one, latency)):
            part = Range(one.start_unix_us, one.start_unix_us + step_us).cut_to(span)
            if not without(part, expired.get(one.replica_id, [])):
                continue
            place = _Place(highest_bucket(histogram), one.replica_id, part, one.requests)
            found[one[:2]] = max(place, found.get(one[:2], place))
    yield from (place._replace(requests=rows_read[key]) for key, place in found.items())
