"""Asks the collector to keep what an import sends, whatever its retention."""

import time
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from tailgauge.client import Client
from tailgauge.model.arrays import Ints
from tailgauge.model.requests import Requests
from tailgauge.model.retention import MOST_HELD_AT_ONCE, HoldsTaken, NewHold, NewHolds
from tailgauge.model.times import DAY_US, MINUTE_US, Range, plausible_at, to_datetime
from tailgauge.readers.batches import BatchReader


class Holder:
    """Call it before sending, so that an import that is cut short leaves nothing unheld."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._held: dict[tuple[str, str, int], Range] = {}  # By kind, name and day.

    def hold_requests(self, requests: Requests) -> None:
        ends_us = {key: own.to_numpy() for key, own in requests.frame.groupby("replica_id")["end_unix_us"]}
        parts = [(one.deployment, ends_us[key]) for key, one in requests.replicas.items() if key in ends_us]
        parts += [
            (requests.replicas[one.replica_id].deployment, np.array([one.end_unix_us]))
            for one in requests.gap_spans
        ]
        self._hold("requests", parts)

    def hold_samples(self, batch: dict[str, Any]) -> None:
        reader = BatchReader(plausible_at(time.time_ns() // 1000))
        reader.read(batch)
        self._hold("samples", [(one.key.node, one.samples.time_unix_ms * 1000) for one in reader.series()])

    def _hold(self, kind: Literal["requests", "samples"], parts: Iterable[tuple[str, Ints]]) -> None:
        grown = {}
        for name, times_us in parts:
            for day in np.unique(times_us // DAY_US).tolist():
                own, key = times_us[times_us // DAY_US == day], (kind, name, day)
                span = Range(int(own.min()), int(own.max()) + 1).outer(MINUTE_US)
                if (before := self._held.get(key)) is None or span.cut_to(before) != span:
                    ends_us = [*span, *(before or ())]
                    grown[key] = self._held[key] = Range(min(ends_us), max(ends_us))
        holds = [
            NewHold(kind=kind, name=name, start=to_datetime(span.start_us), end=to_datetime(span.end_us))
            for (_, name, _), span in grown.items()
        ]
        for first in range(0, len(holds), MOST_HELD_AT_ONCE):
            self._client.ask(
                HoldsTaken, "/api/v1/holds", NewHolds(holds=holds[first : first + MOST_HELD_AT_ONCE])
            )
