"""What is sent: last week's requests, and two nodes that each had a neighbor a few minutes ago."""

import json
import time
from typing import NamedTuple

from tailgauge.simulator.fleet import TENANTS
from tests.support.payloads import read_spans
from tests.support.scenes import troubled_node

INCIDENTS = [("gpu-01", "gpu_neighbor"), ("gpu-02", "cpu_neighbor")]

_TROUBLES = [{"gpu_share_lost": 0.4}, {"cpu_share_lost": 0.6}]
_SECONDS = 480
_WEEK_SECONDS = 7 * 86400


class Batch(NamedTuple):
    path: str
    body: bytes
    spans: tuple = ()  # Each one's trace id and end.
    samples: tuple = ()  # Each one's node, scope, id, GPU and time.


def of_spans(export):
    spans = [one for part in export.resource_spans for scope in part.scope_spans for one in scope.spans]
    keys = tuple((one.trace_id, one.end_time_unix_nano // 1000) for one in spans)
    return Batch("/v1/traces", export.SerializeToString(), spans=keys)


def of_samples(document):
    keys = tuple(
        (document["node"], one["scope"], str(one["id"]), one["labels"].get("gpu"), time_ms)
        for one in document["series"]
        for time_ms in one["time_unix_ms"]
    )
    return Batch("/v1/samples", json.dumps(document).encode(), samples=keys)


def _node(place, origin, seed=0, **trouble):
    """Its replica is in this place's share when two collectors divide the work."""
    spec = {"node": INCIDENTS[place][0], "tenants": TENANTS}
    for number in range(20):
        options = {"origin": origin, "name": f"chat-{place}-{number}", "spec": spec, **trouble}
        [replica_id] = read_spans(troubled_node(**options).advance(origin + 20)[0]).arrivals().replicas
        if abs(replica_id) % 2 == place:
            return troubled_node(seed, **options)
    raise AssertionError("no name gives such an id")


def lately(batch_seconds=10):
    """In order. It ends in a minute that is over, as only those are metered."""
    origin = int(time.time()) // 60 * 60 - 60 - _SECONDS
    nodes = [_node(place, origin, **trouble) for place, trouble in enumerate(_TROUBLES)]
    batches = []
    for second in range(batch_seconds, _SECONDS + 1, batch_seconds):
        for spans, samples in (node.advance(origin + second) for node in nodes):
            batches += [of_samples(samples), of_spans(spans)]
    return batches


def last_week(seed=0):
    """One batch, so that the schedule cannot issue a report on half of it."""
    origin = int(time.time()) - _WEEK_SECONDS - 3600 - seed * 600
    return of_spans(_node(0, origin, seed).advance(origin + 120)[0])


def muddled(batches, draw):
    """Each comes up to 24 places late. Only one in four is replayed, as a replay would hide a loss."""
    places = [(place + draw.uniform(0, 24), batch) for place, batch in enumerate(batches)]
    places += [(place + draw.uniform(0, 24), batch) for place, batch in draw.sample(places, len(places) // 4)]
    return [batch for _, batch in sorted(places)]
