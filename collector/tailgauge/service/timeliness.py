"""Leaves out what belongs to days that take no new rows."""

from dataclasses import replace

import numpy as np

from tailgauge.model.names import stable_id
from tailgauge.model.requests import Arrivals
from tailgauge.model.samples import Series
from tailgauge.model.skips import Skip
from tailgauge.model.times import DAY_US, floor_to
from tailgauge.store import tables
from tailgauge.store.database import Database
from tailgauge.store.days import refused_days


def timely_requests(database: Database, requests: Arrivals, now_us: int) -> tuple[Arrivals, list[Skip]]:
    replica_ids, ends_us = (requests.columns[name] for name in ("replica_id", "end_unix_us"))
    days_us = ends_us // DAY_US * DAY_US
    firsts = np.flatnonzero(np.diff(replica_ids, prepend=0) | np.diff(days_us, prepend=0))
    days = set(zip(replica_ids[firsts].tolist(), days_us[firsts].tolist(), strict=True))
    days |= {(one.replica_id, floor_to(one.end_unix_us, DAY_US)) for one in requests.gap_spans}
    if not days or not (refused := refused_days(database, tables.requests, days, now_us)):
        return requests, []
    return requests.without(lambda replica_id, _, end_us: refused.get((replica_id, floor_to(end_us, DAY_US))))


def timely_series(
    database: Database, node_series: list[Series], now_us: int
) -> tuple[list[Series], list[Skip]]:
    if not node_series:
        return [], []
    node = node_series[0].key.node
    times_us = [one.samples.time_unix_ms * 1000 for one in node_series]
    node_id, days_us = stable_id(node), np.unique(np.concatenate(times_us) // DAY_US) * DAY_US
    refused = refused_days(
        database, tables.sample_chunks, {(node_id, one) for one in days_us.tolist()}, now_us
    )
    if not refused:
        return node_series, []
    kept, skips = [], []
    for series, own_us in zip(node_series, times_us, strict=True):
        reasons = [refused.get((node_id, floor_to(at_us, DAY_US))) for at_us in own_us.tolist()]
        skips += [Skip(reason, f"a sample of {node}") for reason in reasons if reason]
        if not all(reasons):
            kept.append(replace(series, samples=series.samples[np.array([not one for one in reasons])]))
    return kept, skips
