"""Tells which of the batches that a full spool turned away are lost, as their senders gave up."""

import hashlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tailgauge_agent import protocol
from tailgauge_agent.loss_reports import LossKey, count_requests
from tailgauge_agent.otlp.messages import Export, scalars, spans_of

# The SDKs' exporters give up after 10 s, and an OpenTelemetry Collector waits up to 45 s between tries.
GIVEN_UP_SECONDS = 60
_MAX_BATCHES = 10_000


class _Batch(NamedTuple):
    last_try_seconds: float
    requests: Mapping[LossKey, int]


class TurnedAway:
    """Threads may share it."""

    def __init__(self, record_losses: Callable[[Mapping[LossKey, int]], None]) -> None:
        self._record_losses = record_losses
        self._lock = threading.Lock()
        self._batches: dict[bytes, _Batch] = {}  # In the order of their last tries.

    def note_refused(self, export: Export) -> None:
        if _is_from_tap(export):  # It keeps its spans until they are taken, and reports its own losses.
            return
        digest, batch = _digest(export), _Batch(time.monotonic(), count_requests(export))
        with self._lock:
            self._batches.pop(digest, None)
            self._batches[digest] = batch
        self.record_given_up()

    def note_taken(self, export: Export) -> None:
        if self._batches:
            digest = _digest(export)
            with self._lock:
                self._batches.pop(digest, None)

    def record_given_up(self, stopping: bool = False) -> None:
        """Records as lost the batches that were not sent again in time, or all when the agent stops."""
        losses: dict[LossKey, int] = {}
        with self._lock:
            while self._batches:
                digest, batch = next(iter(self._batches.items()))
                is_given_up = time.monotonic() - batch.last_try_seconds >= GIVEN_UP_SECONDS
                if not (is_given_up or stopping or len(self._batches) > _MAX_BATCHES):
                    break
                del self._batches[digest]
                for key, count in batch.requests.items():
                    losses[key] = losses.get(key, 0) + count
        if losses:
            self._record_losses(losses)


def _digest(export: Export) -> bytes:
    """Goes by the spans' ids, as the agent's stamps may differ between two tries."""
    ids = (span.trace_id + span.span_id for group in export.resource_spans for span in spans_of(group))
    return hashlib.blake2b(b"".join(ids), digest_size=16).digest()


def _is_from_tap(export: Export) -> bool:
    resources = (scalars(group.resource.attributes) for group in export.resource_spans)
    return all(resource.get(protocol.SOURCE_KEY) == protocol.TAP_SOURCE for resource in resources)
