"""Engine roll-ups: what one replica's engine counted, and its histograms, over one minute or longer.

They stand in for the roll-ups of requests wherever there are no spans. What spans have reported too is kept
in a separate roll-up, which is marked as traced and must never be added to figures from spans.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tailgauge.model.latency.buckets import BucketHistogram
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import MINUTE_US, floor_to

# The fields of an `EngineRollup` that are whole numbers which add up. The last three may be None.
COUNT_FIELDS = (
    "finished_requests",
    "unchecked_requests",
    "prompt_tokens",
    "output_tokens",
    "failed_requests",
    "refused_requests",
    "aborted_requests",
)
HISTOGRAM_FIELDS = tuple(metric.column for metric in LatencyMetric)


class EngineRollup(NamedTuple):
    """The samples of one replica's engine that ended in one time step, or a share of them."""

    replica_id: int  # Of the replica that `make_engine_replica` gives.
    start_unix_us: int
    is_traced: bool  # Spans have reported the same requests.
    kind: str | None  # Such as "vllm".
    model: str | None
    first_end_unix_us: int  # When the first of the samples ended.
    last_end_unix_us: int
    sampled_seconds: float  # The time that the samples cover.
    last_traffic_unix_us: int = 0  # When the last sample of its last minute with traffic ended. 0 if idle.
    finished_requests: int = 0  # However they ended. A refused request never began, and is not among them.
    unchecked_requests: int = 0  # Those of them that ended while the engine counted no failures.
    prompt_tokens: int = 0
    output_tokens: int = 0
    failed_requests: int | None = None  # Each of these three is None if the engine does not count it.
    refused_requests: int | None = None
    aborted_requests: int | None = None
    pod_uid: str | None = None  # A replica keeps its id when its pod is replaced by one of the same name.
    ttft_seconds: BucketHistogram = BucketHistogram()
    tpot_seconds: BucketHistogram = BucketHistogram()
    token_gap_seconds: BucketHistogram = BucketHistogram()
    e2e_seconds: BucketHistogram = BucketHistogram()

    @property
    def requests(self) -> int:
        return self.finished_requests + (self.refused_requests or 0)

    @property
    def errors(self) -> int | None:
        """The requests that failed or were refused, or None if that is unknown.

        Aborts are left out, since an engine cannot tell a client that gave up from one that had read enough.
        """
        if self.failed_requests is None and not self.refused_requests:
            return None
        return (self.failed_requests or 0) + (self.refused_requests or 0)

    def get_histogram(self, metric: LatencyMetric) -> BucketHistogram:
        histogram: BucketHistogram = getattr(self, metric.column)
        return histogram

    def split(self, untraced_ratio: float, untraced_gap_ratio: float) -> list["EngineRollup"]:
        """Divides a whole roll-up into an untraced and a traced one, and leaves out either if it is empty.

        The token gaps have a share of their own, because they can come in spans of their own.
        """
        if not untraced_ratio or untraced_ratio == untraced_gap_ratio == 1:
            return [self._replace(is_traced=not untraced_ratio)]
        untraced = self._replace(is_traced=False)._asdict()
        traced = self._replace(is_traced=True)._asdict()
        untraced["sampled_seconds"] *= untraced_ratio
        traced["sampled_seconds"] -= untraced["sampled_seconds"]
        for name in COUNT_FIELDS:
            if untraced[name] is not None:
                untraced[name] = round(untraced[name] * untraced_ratio)
                traced[name] -= untraced[name]
        for metric in LatencyMetric:
            ratio = untraced_gap_ratio if metric is LatencyMetric.TOKEN_GAP else untraced_ratio
            untraced[metric.column], traced[metric.column] = self.get_histogram(metric).split(ratio)
        return [EngineRollup(**untraced), EngineRollup(**traced)]


class EngineTraffic(NamedTuple):
    """Some replicas that an engine's series make, with their roll-ups."""

    replicas: Sequence[Replica] = ()
    rollups: Sequence[EngineRollup] = ()
    step_us: int = MINUTE_US  # The length of the roll-ups' time steps.

    @property
    def untraced(self) -> list[EngineRollup]:
        """The roll-ups that count, because no spans report what they hold."""
        return [rollup for rollup in self.rollups if not rollup.is_traced]


NO_ENGINES = EngineTraffic()


def add_engine_rollups(rollups: Sequence[EngineRollup]) -> EngineRollup:
    """Adds up one or more roll-ups. The sum has the ids, the start and the names of the first."""
    if len(rollups) == 1:
        return rollups[0]
    columns = dict(zip(EngineRollup._fields, zip(*rollups, strict=True), strict=True))
    sums = rollups[0]._asdict()
    for name in ("sampled_seconds", *COUNT_FIELDS):
        known_values = [value for value in columns[name] if value is not None]
        sums[name] = sum(known_values) if known_values else None
    for name in HISTOGRAM_FIELDS:
        sums[name] = BucketHistogram.add_up(columns[name])
    sums["first_end_unix_us"] = min(columns["first_end_unix_us"])
    for name in ("last_end_unix_us", "last_traffic_unix_us"):
        sums[name] = max(columns[name])
    return EngineRollup(**sums)


def merge_engine_rollups(rollups: Iterable[EngineRollup], step_us: int) -> list[EngineRollup]:
    """Adds roll-ups up into one for each replica, model and time step, with the traced ones apart."""
    groups: dict[Hashable, list[EngineRollup]] = {}
    for rollup in rollups:
        start_us = floor_to(rollup.start_unix_us, step_us)
        key = (rollup.replica_id, start_us, rollup.is_traced, rollup.model)
        groups.setdefault(key, []).append(rollup._replace(start_unix_us=start_us))
    return [add_engine_rollups(group) for group in groups.values()]
