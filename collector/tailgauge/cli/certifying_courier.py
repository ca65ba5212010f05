"""A canary's spans on their way to a collector."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tailgauge.cli.certifying_printout import warn
from tailgauge.client import Client
from tailgauge.model.units import counted
from tailgauge_agent.errors import BadPayloadError, TailgaugeError
from tailgauge_agent.otlp.messages import Export
from tailgauge_agent.serving import background
from tailgauge_agent.taps.calls import Call, export_of

_MOST_WAITING = 10_000
_BATCH_SPANS = 200
_SEND_EVERY_SECONDS = 2


class Courier:
    """Takes spans to the collector, and keeps the latest of them while it is away."""

    def __init__(self, client: Client, resource: Mapping[str, str]) -> None:
        self._client, self._resource = client, resource
        self._waiting: deque[Export] = deque(maxlen=_MOST_WAITING)
        self._batch: list[Export] = []
        self._is_away = False
        self._dropped = self._refused = 0

    @contextmanager
    def running(self) -> Iterator[Callable[[Call], None]]:
        try:
            with background("canary spans", self._run):
                yield self.add
        finally:
            if left := len(self._batch) + len(self._waiting) + self._dropped + self._refused:
                warn(f"{counted(left, 'span')} did not reach the collector")

    def add(self, call: Call) -> None:
        self._dropped += len(self._waiting) == self._waiting.maxlen
        self._waiting.append(
            export_of([call], self._resource)
        )  # Its id is fixed now, so a retry is harmless.

    def deliver(self) -> None:
        while self._batch or self._waiting:
            while self._waiting and len(self._batch) < _BATCH_SPANS:
                self._batch.append(self._waiting.popleft())
            try:
                self._client.send_spans(Export(resource_spans=[one.resource_spans[0] for one in self._batch]))
            except BadPayloadError:
                if not self._refused:
                    warn(f"{self._client.url} refuses the spans; is it a tailgauge collector?")
                self._refused += len(self._batch)
            except TailgaugeError as error:
                if not self._is_away:
                    warn(f"keeping the latest {_MOST_WAITING:,} spans: {error}")
                self._is_away = True
                return
            if self._is_away:
                lost = f"; {counted(self._dropped, 'older span')} had to be dropped" if self._dropped else ""
                warn(f"the collector is back{lost}")
            self._batch, self._is_away, self._dropped = [], False, 0

    def _run(self, stop: threading.Event) -> None:
        while not stop.wait(_SEND_EVERY_SECONDS):
            self.deliver()
        self.deliver()
