"""Asks the collector to keep imported data, even if it is older than the retention period.

A hold names a deployment or a node and a time range. Without one, old data could be dropped right after its
import.
"""

import time
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from tailgauge.client import CollectorClient
from tailgauge.model.arrays import Ints
from tailgauge.model.retention import MAX_HOLD_DAYS_PER_REQUEST, HoldsReply, NewHold, NewHolds
from tailgauge.model.telemetry.renames import is_from_prometheus
from tailgauge.model.telemetry.requests import RequestSet
from tailgauge.model.times import DAY_US, MINUTE_US, TimeRange, get_plausible_times, to_datetime
from tailgauge.readers.sample_batches import SampleBatchReader
from tailgauge.store.telemetry.sample_chunks import SCRAPED_CHUNK_MS

_HeldKind = Literal["requests", "samples"]
_DayKey = tuple[_HeldKind, str, int]  # The kind of data, its deployment or node, and the day since 1970.


class ImportHolds:
    """Places the holds for one import, and remembers them so that it requests only what is new.

    Call it before sending the data, so that an interrupted import leaves no data without a hold.
    """

    def __init__(self, client: CollectorClient) -> None:
        self._client = client
        self._held_ranges: dict[_DayKey, TimeRange] = {}

    def hold_requests(self, requests: RequestSet) -> None:
        """Holds each deployment over the time of these requests and token gaps."""
        end_times_by_replica = {
            replica_id: end_times_us.to_numpy()
            for replica_id, end_times_us in requests.frame.groupby("replica_id")["end_unix_us"]
        }
        times_by_deployment = [
            (replica.deployment, end_times_by_replica[replica_id])
            for replica_id, replica in requests.replicas.items()
            if replica_id in end_times_by_replica
        ]
        for gap_span in requests.gap_spans:
            deployment = requests.replicas[gap_span.replica_id].deployment
            times_by_deployment.append((deployment, np.array([gap_span.end_unix_us])))
        self._hold("requests", times_by_deployment)

    def hold_samples(self, batch: dict[str, Any]) -> None:
        """Holds the batch's node over the time of its samples."""
        reader = SampleBatchReader(get_plausible_times(time.time_ns() // 1000))
        reader.read(batch)
        times_by_node = []
        for series in reader.build_series():
            times_ms = series.samples.time_unix_ms
            times_by_node.append((series.key.node, times_ms * 1000))
            if is_from_prometheus(series):  # A hold keeps a chunk only if it covers the chunk's start.
                times_by_node.append((series.key.node, (times_ms - times_ms % SCRAPED_CHUNK_MS) * 1000))
        self._hold("samples", times_by_node)

    def _hold(self, kind: _HeldKind, times_by_name: Iterable[tuple[str, Ints]]) -> None:
        """Places a hold for each name and day whose times are not covered yet."""
        grown_ranges: dict[_DayKey, TimeRange] = {}
        for name, times_us in times_by_name:
            days = times_us // DAY_US
            for day in np.unique(days).tolist():
                key = (kind, name, day)
                if self._extend_held_range(key, times_us[days == day]):
                    grown_ranges[key] = self._held_ranges[key]

        holds = [
            NewHold(
                kind=kind,
                name=name,
                start=to_datetime(time_range.start_us),
                end=to_datetime(time_range.end_us),
            )
            for (_, name, _), time_range in grown_ranges.items()
        ]
        for start in range(0, len(holds), MAX_HOLD_DAYS_PER_REQUEST):
            request = NewHolds(holds=holds[start : start + MAX_HOLD_DAYS_PER_REQUEST])
            self._client.post(HoldsReply, "/api/v1/holds", request)

    def _extend_held_range(self, key: _DayKey, times_us: Ints) -> bool:
        """Widens a day's range to whole minutes that cover these times. Returns whether it had to."""
        needed = TimeRange(int(times_us.min()), int(times_us.max()) + 1).align_outward(MINUTE_US)
        previous = self._held_ranges.get(key)
        if previous is not None:
            needed = TimeRange(min(needed.start_us, previous.start_us), max(needed.end_us, previous.end_us))
        self._held_ranges[key] = needed
        return needed != previous
