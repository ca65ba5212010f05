"""How many nodes and series there may be, and how many chunks one batch may write."""

import math
import threading
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
import sqlalchemy as sa

from tailgauge.model.names import stable_id
from tailgauge.model.samples import Series, SeriesKey
from tailgauge.model.skips import Skip
from tailgauge.store import tables
from tailgauge.store.chunks import CHUNK_MS
from tailgauge.store.database import Database
from tailgauge.store.names import IN_USE_US
from tailgauge_agent.otlp.limits import too_many

MOST_NODES = 100_000
MOST_SERIES_OF_A_NODE = 200_000  # Each process that was sampled is one. Like names, only those in use count.
MOST_SERIES = 10_000_000
MOST_CHUNKS_IN_A_BATCH = 100_000

_MAX_PROCESS_RATIO = 0.9  # Of each limit, so that short-lived processes leave room for GPUs and engines.
_MOST_REMEMBERED = 200_000
_RECOUNT_SECONDS = 300


def check_chunk_count(node_series: Sequence[Series]) -> None:
    if sum(len(one.samples) for one in node_series) <= MOST_CHUNKS_IN_A_BATCH:
        return
    chunks = sum(len(np.unique(one.samples.time_unix_ms // CHUNK_MS)) for one in node_series)
    if chunks > MOST_CHUNKS_IN_A_BATCH:
        raise too_many(f"stretches of {CHUNK_MS // 1000} s in all its series", MOST_CHUNKS_IN_A_BATCH)


class SeriesRoom:
    """Known series cost no query. What other collectors add, or retention removes, shows at a recount."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._known: set[int] = set()  # Hashes, as keys take ten times the memory.
        self._by_node: Counter[str] = Counter()
        self._total, self._counted_at = 0, -math.inf

    def admit(self, node_series: list[Series]) -> tuple[list[Series], list[Skip]]:
        """Those that are stored already or have room, and the samples of the others as skips."""
        unknown = [one.key for one in node_series if hash(one.key) not in self._known]
        if not unknown:
            return node_series, []
        since_us = max(series.lifetime.end_us for series in node_series) - IN_USE_US
        if not (refused := self._refused(unknown, since_us)):
            return node_series, []
        skips: list[Skip] = []
        for one in node_series:
            if reason := refused.get(one.key):
                skips += [Skip(reason, f"{one.key.scope} {one.key.id} of {one.key.node}")] * len(one.samples)
        return [one for one in node_series if one.key not in refused], skips

    def _refused(self, keys: list[SeriesKey], since_us: int) -> dict[SeriesKey, str]:
        table, ids = tables.series.c, {stable_id(*key): key for key in keys}
        with self._database.transaction() as connection:
            stored = set(
                connection.scalars(sa.select(table.series_id).where(tables.among(table.series_id, list(ids))))
            )
            if len(stored) < len(ids) and time.monotonic() > self._counted_at + _RECOUNT_SECONDS:
                in_use = sa.select(table.node, sa.func.count()).where(table.last_time > since_us)
                counts = connection.execute(in_use.group_by(table.node)).all()
                with self._lock:
                    self._by_node = Counter(dict(counts))
                    self._total, self._counted_at = self._by_node.total(), time.monotonic()
        refused = {}
        with self._lock:
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            for series_id, key in ids.items():
                if series_id not in stored and (limit := self._take_room(key)):
                    refused[key] = f"sample of a new series, past the limit of {limit}"
                else:
                    self._known.add(hash(key))
        return refused

    def _take_room(self, key: SeriesKey) -> str | None:
        """Gives the limit that is in the way, if one is."""
        node, room_ratio = key.node, _MAX_PROCESS_RATIO if key.scope == "process" else 1
        if node not in self._by_node and len(self._by_node) >= MOST_NODES:
            return f"{MOST_NODES:,} nodes"
        if self._by_node[node] >= room_ratio * MOST_SERIES_OF_A_NODE:
            return f"{MOST_SERIES_OF_A_NODE:,} series on one node"
        if self._total >= room_ratio * MOST_SERIES:
            return f"{MOST_SERIES:,} series"
        self._by_node[node] += 1
        self._total += 1
        return None
