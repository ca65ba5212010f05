"""Turns calls into spans, keeps them in a spool, and sends them until the endpoint takes them."""

import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from tailgauge_agent import protocol, serving
from tailgauge_agent.errors import TailgaugeError, UnavailableError
from tailgauge_agent.loss_reports import LossKey, count_requests
from tailgauge_agent.otlp.messages import Export, Resource, Span, Status, count_spans, set_attribute
from tailgauge_agent.otlp.variables import parse_pairs
from tailgauge_agent.relay.scrub import scrub
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool, packed
from tailgauge_agent.sampler import repeating
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.proxy.losses import Losses
from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.proxy.watch import Trace
from tailgauge_agent.urls import collector_session, require_encryption

_BATCH_SPANS = 512
_BATCH_SECONDS = 1
_SEND_TIMEOUT_SECONDS = 10
_HEADER = re.compile(r"[\w!#$%&'*+.^`|~-]+:[ -~]*", re.ASCII)


class Recorder:
    def __init__(
        self,
        settings: Settings,
        folder: Path,
        on_spooled: Callable[[int], None] = lambda count: None,
        on_delivered: Callable[[int], None] = lambda count: None,
    ) -> None:
        """`on_spooled` hears how many more calls are safe on disk, or are counted there as lost."""
        self.losses = Losses()
        self._on_spooled = on_spooled
        self._resource = Resource()
        for key, text in settings.resource_attributes(os.environ).items():
            set_attribute(self._resource, key, _encodable(text))
        self._lock = threading.RLock()
        self._start_batch()
        with ExitStack() as stack:
            session = stack.enter_context(
                collector_session(settings.otlp_endpoint.strip(), _SEND_TIMEOUT_SECONDS, settings.credentials)
            )
            session.headers.update(_exporter_headers(settings))
            self._spool = stack.enter_context(
                closing(Spool(folder / "spool.sqlite", settings.spool_mib * 2**20))
            )
            self.inherited_spans = self._spool.count_spans()
            sender = Sender(self._spool, session, on_delivered, compress=False)
            stack.enter_context(serving.background("sender", sender.run_and_drain))
            stack.callback(sender.stop_waiting)
            stack.callback(self._spool_batch)
            stack.enter_context(repeating("batches", self._spool_batch, _BATCH_SECONDS))
            self._running = stack.pop_all()

    def record(self, call: Call, ids: Trace) -> None:
        with self._lock:
            span = self._spans.add(
                name=protocol.CALL_SPAN,
                kind=Span.SPAN_KIND_CLIENT,
                trace_id=ids.trace_id.to_bytes(16),
                span_id=ids.span_id.to_bytes(8),
                parent_span_id=ids.parent_id.to_bytes(8) if ids.parent_id else b"",
                start_time_unix_nano=call.start_unix_ns,
                end_time_unix_nano=call.end_unix_ns,
            )
            span.status.code = Status.STATUS_CODE_ERROR if call.error else Status.STATUS_CODE_OK
            for key, value in call.attributes().items():
                set_attribute(span, key, _encodable(value) if isinstance(value, str) else value)
            if len(self._spans) >= _BATCH_SPANS:
                self._spool_batch()

    def record_losses(self, counts_by_end_ns: Mapping[int, int]) -> None:
        """Notes calls that never reached this process."""
        export = Export()
        export.resource_spans.add(resource=self._resource)
        scrub(export)
        resource = export.resource_spans[0].resource.SerializeToString()
        losses: Counter[LossKey] = Counter()
        for end_ns, count in counts_by_end_ns.items():
            losses[LossKey.at(resource, end_ns)] += count
        self._spool.record_losses(losses)

    def close(self) -> None:
        """Spools the last calls, and sends what waits for as long as the endpoint takes it."""
        self._running.close()

    def _start_batch(self) -> None:
        self._batch = Export()
        self._spans = self._batch.resource_spans.add(resource=self._resource).scope_spans.add().spans

    def _spool_batch(self) -> None:
        with self._lock:
            batch = self._batch
            if not (count := count_spans(batch)):
                return
            self._start_batch()
            scrub(batch)
            try:
                self._spool.put("traces", count, packed(batch.SerializeToString()))
            except UnavailableError as error:
                self._spool.record_losses(count_requests(batch))
                self.losses.add(count, str(error))
            self._on_spooled(count)


def _encodable(text: str) -> str:
    """JSON and the environment can hold half of a surrogate pair, which protobuf refuses."""
    return text.encode(errors="replace").decode()


def _exporter_headers(settings: Settings) -> dict[str, str]:
    variable = "OTEL_EXPORTER_OTLP_TRACES_HEADERS"
    variable = variable if variable in os.environ else "OTEL_EXPORTER_OTLP_HEADERS"
    headers = parse_pairs(os.environ.get(variable, ""))
    if not all(_HEADER.fullmatch(f"{name}:{value}") for name, value in headers.items()):
        raise TailgaugeError(f"{variable} holds something that cannot be a header")
    if headers:  # They are there to carry keys.
        require_encryption(settings.otlp_endpoint, settings.credentials.encrypted_elsewhere)
    return headers
