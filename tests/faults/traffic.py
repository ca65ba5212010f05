"""What is sent: last week's requests, and two nodes that each had a neighbor a few minutes ago."""

import json
import time
from typing import NamedTuple

from tailgauge.simulator.fleet import TENANTS
from tests.support.payloads import T0, read_spans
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


def _spans_of(export):
    return [one for part in export.resource_spans for scope in part.scope_spans for one in scope.spans]


def of_spans(export):
    keys = tuple((one.trace_id, one.end_time_unix_nano // 1000) for one in _spans_of(export))
    return Batch("/v1/traces", export.SerializeToString(), spans=keys)


def of_samples(document):
    keys = tuple(
        (document["node"], one["scope"], str(one["id"]), one["labels"].get("gpu"), time_ms)
        for one in document["series"]
        for time_ms in one["time_unix_ms"]
    )
    return Batch("/v1/samples", json.dumps(document).encode(), samples=keys)


def _node(place, seed=0, **trouble):
    """Its replica is in this place's share when two collectors divide the work."""
    spec = {"node": INCIDENTS[place][0], "tenants": TENANTS}
    for number in range(20):
        options = {"name": f"chat-{place}-{number}", "spec": spec, **trouble}
        [replica_id] = read_spans(troubled_node(**options).advance(T0 + 20)[0]).arrivals().replicas
        if abs(replica_id) % 2 == place:
            return troubled_node(seed, **options)
    raise AssertionError("no name gives such an id")


def _advance(node, second, origin):
    """The simulator draws by its start, so it always starts at T0, and the times are moved."""
    export, document = node.advance(T0 + second)
    for span in _spans_of(export):
        span.start_time_unix_nano += (origin - T0) * 10**9
        span.end_time_unix_nano += (origin - T0) * 10**9
    for series in document["series"]:
        series["time_unix_ms"] = [one + (origin - T0) * 1000 for one in series["time_unix_ms"]]
    return of_samples(document), of_spans(export)


def lately(batch_seconds=10):
    """In order. It ends in a minute that is over, as only those are metered."""
    origin = int(time.time()) // 60 * 60 - 60 - _SECONDS
    nodes = [_node(place, **trouble) for place, trouble in enumerate(_TROUBLES)]
    seconds = range(batch_seconds, _SECONDS + 1, batch_seconds)
    return [batch for second in seconds for node in nodes for batch in _advance(node, second, origin)]


def last_week(seed=0):
    """One batch, so that the schedule cannot issue a report on half of it."""
    origin = int(time.time()) // 60 * 60 - _WEEK_SECONDS - 3600 - seed * 600
    return _advance(_node(0, seed), 120, origin)[1]


def muddled(batches, draw):
    """Each comes up to 24 places late. Only one in four is replayed, as a replay would hide a loss."""
    places = [(place + draw.uniform(0, 24), batch) for place, batch in enumerate(batches)]
    places += [(place + draw.uniform(0, 24), batch) for place, batch in draw.sample(places, len(places) // 4)]
    return [batch for _, batch in sorted(places)]
