"""Turning calls into spans with the OpenTelemetry SDK, away from the loop that forwards."""

import logging
import math
import os
import queue
import socket
import threading
import time
from collections.abc import Sequence

import requests
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from tailgauge_agent import protocol
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.proxy.watch import Trace, Watch
from tailgauge_agent.urls import is_loopback

log = logging.getLogger(__name__)

MOST_WAITING_SPANS = 16_384
_BATCH_SPANS = 512
_BATCH_DELAY_MS = 2000
_FLUSH_SECONDS = 8
_BETWEEN_WARNINGS_SECONDS = 60


class _ChosenIds(IdGenerator):
    """The upstream was told the span's ids long before the span is made."""

    chosen: Trace

    def generate_span_id(self) -> int:
        return self.chosen.span_id

    def generate_trace_id(self) -> int:
        return self.chosen.trace_id


class Recorder(SpanExporter):
    """It stands between the SDK's batches and its exporter, to count what arrives."""

    def __init__(self, settings: Settings) -> None:
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            raise TailgaugeError("OTEL_SDK_DISABLED is set, so the tap would record nothing; unset it")
        self.recorded = self.delivered = self.lost = 0
        self._lock = threading.Lock()
        self._warned_seconds = -math.inf
        self._calls: queue.SimpleQueue[tuple[Call, Trace] | None] = queue.SimpleQueue()
        self._ids = _ChosenIds()
        session = requests.Session()
        session.trust_env = not is_loopback(settings.traces_url)
        try:
            self._exporter = OTLPSpanExporter(settings.traces_url, session=session)
            # The environment must not sample spans away or cut a histogram short.
            unset = SpanLimits.UNSET
            limits = SpanLimits(max_span_attributes=unset, max_span_attribute_length=unset)
            self._provider = TracerProvider(
                ALWAYS_ON, _resource(settings), False, id_generator=self._ids, span_limits=limits
            )
        except ValueError as error:
            raise TailgaugeError(f"an OTEL_ variable cannot be used: {error}") from None
        batches = BatchSpanProcessor(self, MOST_WAITING_SPANS, _BATCH_DELAY_MS, _BATCH_SPANS)
        self._provider.add_span_processor(batches)
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def record(self, watch: Watch) -> None:
        if (call := watch.call()) is None:
            return
        is_full = self.recorded - self.delivered - self.lost >= MOST_WAITING_SPANS
        self.recorded += 1
        if is_full:
            self._lose(1, "too many are waiting for --otlp-endpoint")
        else:
            self._calls.put((call, watch.trace))

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join(_FLUSH_SECONDS)
        if missing := self.recorded - self.delivered:
            log.warning("%d of %d requests' spans were lost", missing, self.recorded)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        try:
            result = self._exporter.export(spans)
        except Exception:
            result = SpanExportResult.FAILURE
        if result is SpanExportResult.SUCCESS:
            self.delivered += len(spans)
        else:
            self._lose(len(spans), "--otlp-endpoint did not take them; is the agent or collector running?")
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _work(self) -> None:
        tracer = self._provider.get_tracer("tailgauge.tap")
        while item := self._calls.get():
            try:
                self._make_span(tracer, *item)
            except Exception as error:
                self._lose(1, f"making one raised {type(error).__name__}")
        self._provider.shutdown()

    def _make_span(self, tracer: trace.Tracer, call: Call, ids: Trace) -> None:
        self._ids.chosen = ids
        context = Context()
        if ids.parent_id:
            parent = trace.SpanContext(ids.trace_id, ids.parent_id, is_remote=True)
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        span = tracer.start_span(
            protocol.CALL_SPAN,
            context,
            trace.SpanKind.CLIENT,
            call.attributes(),
            start_time=call.start_unix_ns,
        )
        span.set_status(trace.StatusCode.ERROR if call.error else trace.StatusCode.OK)
        span.end(call.end_unix_ns)

    def _lose(self, count: int, reason: str) -> None:
        with self._lock:
            self.lost += count
        if time.monotonic() - self._warned_seconds > _BETWEEN_WARNINGS_SECONDS:
            self._warned_seconds = time.monotonic()
            log.warning("spans are being lost, %d so far: %s", self.lost, reason)


def _resource(settings: Settings) -> Resource:
    defaults = {"service.name": settings.authority.decode(), "host.name": socket.gethostname()}
    ours = {protocol.VANTAGE_KEY: settings.vantage.value, protocol.SOURCE_KEY: protocol.TAP_SOURCE}
    if settings.deployment:
        ours[protocol.DEPLOYMENT_KEY] = ours["service.name"] = settings.deployment
    return Resource(defaults).merge(OTELResourceDetector().detect()).merge(Resource(ours))
