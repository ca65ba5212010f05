"""Brings tallies, meters and GPUs' flags up to date with the stored requests and samples."""

import time

import numpy as np
import sqlalchemy as sa

from tailgauge.analysis.gpu_flags import flags_in
from tailgauge.analysis.owners import possible_nodes
from tailgauge.analysis.sla.counting import tally_minutes
from tailgauge.analysis.sla.metering import Spans, meter_minutes
from tailgauge.model.requests import Replica
from tailgauge.model.times import MINUTE_US, PLAUSIBLE, Range, floor_to
from tailgauge.service.helper import Helper
from tailgauge.store import count_queue, rollups, tallies
from tailgauge.store.database import Database, lock
from tailgauge.store.gpu_flags import save_flags
from tailgauge.store.requests import load_replicas
from tailgauge.store.samples import load_samples, sightings
from tailgauge.store.terms import load_history
from tailgauge_agent.errors import UnavailableError

_PATIENCE_SECONDS = 40  # Clients wait for a minute.
_STEP_SECONDS = 1
# A fold rewrites each row that it touches, so it is done seldom. But no backlog may keep new requests out.
_REFOLD_US = MINUTE_US


class Rounds:
    """Counting in the background, in steps that leave the helper and the cores to others in between."""

    def __init__(self, helper: Helper) -> None:
        self.counted_until_us = 0  # What had arrived by then is counted.
        self._helper = helper
        self._folded_us: int | None = None  # In this round.

    def step(self, now_us: int, span: Range = PLAUSIBLE) -> bool:
        """Whether it ended a round."""
        if self._folded_us is None or now_us >= self._folded_us + _REFOLD_US:
            self._folded_us = now_us if self._helper.call(fold_all) else None
        if not self._helper.call(count, span, now_us, _STEP_SECONDS, fold=False) or self._folded_us is None:
            return False
        self.counted_until_us, self._folded_us = self._folded_us, None
        return True


def fold_all(database: Database) -> bool:
    """False if the time ran out."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while rollups.fold_pending(database):
        if time.monotonic() > deadline:
            return False
    return True


def count(database: Database, span: Range, now_us: int, seconds: float, fold: bool = True) -> bool:
    """The newest first. False if the time ran out. Doing it in two places at once does no harm."""
    deadline = time.monotonic() + seconds
    if fold and not fold_all(database):
        return False
    # A minute is metered once it is over.
    past = span.cut_to(Range(span.start_us, floor_to(now_us, MINUTE_US)))
    tallied = _work_off(database, "replica_id", span, deadline)
    return _work_off(database, "node", past, max(deadline, time.monotonic() + seconds / 4)) and tallied


def catch_up(database: Database, span: Range, now_us: int, fold: bool = True) -> None:
    """No verdict may rest on half of the counts."""
    if not count(database, span, now_us, _PATIENCE_SECONDS, fold):
        raise UnavailableError(
            "is still counting stored requests against the objectives; try again in a minute"
        )


def _work_off(database: Database, column: count_queue.Column, span: Range, deadline: float) -> bool:
    while True:
        with database.snapshot() as connection:
            jobs = count_queue.jobs(connection, column, span)
            replicas = load_replicas(connection) if jobs else {}
        for job in jobs:
            if time.monotonic() > deadline:
                return False
            (tallies.prepare_meters if column == "node" else tallies.prepare_tallies)(database, job.span)
            with database.transaction() as connection:
                lock(connection, "count", job.owner)
                if not count_queue.take(connection, job):
                    continue
                if isinstance(job.owner, str):
                    _meter(connection, job.owner, job.span, replicas)
                else:
                    _tally(connection, replicas[job.owner], job.span)
        if sum(len(job.ids) for job in jobs) < count_queue.TAKE_ROWS:
            return True


def _tally(connection: sa.Connection, replica: Replica, span: Range) -> None:
    if objectives := load_history(connection).to_count(span):
        minutes = tally_minutes(objectives, replica, *tallies.load_for_counting(connection, replica.id, span))
        tallies.save_tallies(connection, replica.id, span, list(minutes))
    # A meter holds the spans beside the engine's count.
    count_queue.enqueue(connection, "node", [(node, span) for node in _nodes(connection, replica, span)])


def _meter(connection: sa.Connection, node: str, span: Range, replicas: dict[int, Replica]) -> None:
    # A sample covers the time before it, so the next minute's first ones count too.
    series = load_samples(connection, node, Range(span.start_us, span.end_us + MINUTE_US))
    if not series:
        return
    save_flags(connection, span, list(flags_in(one.within(span.widened(1)) for one in series)))
    near = [key for key, replica in replicas.items() if replica.node in (None, node)]
    by_replica: dict[Replica, Spans] = {}
    for key, start_us, requests, tokens in rollups.load_served(connection, near, span):
        spans = by_replica.setdefault(replicas[key], Spans._make(np.zeros((2, span.length_us // MINUTE_US))))
        minute = (start_us - span.start_us) // MINUTE_US
        spans.requests[minute] += requests
        spans.output_tokens[minute] += tokens
    served = {
        replica: Spans._make(column / len(nodes) for column in spans)
        for replica, spans in by_replica.items()
        if node in (nodes := _nodes(connection, replica, span))
    }
    tallies.save_meters(connection, node, span, meter_minutes(span, series, served))


def _nodes(connection: sa.Connection, replica: Replica, span: Range) -> set[str]:
    return possible_nodes(replica, [] if replica.node else sightings(connection, replica, span))
