"""Turning calls into spans with the OpenTelemetry SDK."""

import os
import socket
from collections.abc import Callable, Sequence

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
from tailgauge_agent.credentials import HOW_TO_GIVE
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.proxy.losses import MOST_WAITING_SPANS, Losses
from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.proxy.watch import Trace
from tailgauge_agent.urls import is_loopback

_BATCH_SPANS = 512
_BATCH_DELAY_MS = 2000


class _ChosenIds(IdGenerator):
    """The upstream was told the span's ids long before the span is made."""

    chosen: Trace

    def generate_span_id(self) -> int:
        return self.chosen.span_id

    def generate_trace_id(self) -> int:
        return self.chosen.trace_id


class Recorder(SpanExporter):
    """It stands between the SDK's batches and its exporter, to count what arrives."""

    def __init__(self, settings: Settings, on_delivered: Callable[[int], None]) -> None:
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            raise TailgaugeError("OTEL_SDK_DISABLED is set, so the tap would record nothing; unset it")
        self.losses = Losses()
        self._recorded = self._delivered = 0
        self._on_delivered = on_delivered
        self._ids = _ChosenIds()
        session = requests.Session()
        session.trust_env = not is_loopback(settings.traces_url)
        self._credentials, self._status = settings.credentials, 0
        if self._credentials.current_token():
            session.auth = self._with_token
        session.hooks["response"].append(self._note_status)
        ca_file = str(self._credentials.ca_file) if self._credentials.trust() else None
        if ca_file:  # In `requests`, this variable wins over a session's own setting.
            os.environ["REQUESTS_CA_BUNDLE"] = ca_file
        try:
            self._exporter = OTLPSpanExporter(settings.traces_url, ca_file, session=session)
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
        self._tracer = self._provider.get_tracer("tailgauge.tap")

    def record(self, call: Call, ids: Trace) -> None:
        is_full = self._recorded - self._delivered - self.losses.count >= MOST_WAITING_SPANS
        self._recorded += 1
        if is_full:  # The SDK would drop one without counting it.
            self.losses.add(1, "too many are waiting for --otlp-endpoint")
        else:
            self._make_span(call, ids)

    def close(self) -> None:
        self._provider.shutdown()

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self._status = 0
        try:
            result = self._exporter.export(spans)
        except Exception:
            result = SpanExportResult.FAILURE
        if result is SpanExportResult.SUCCESS:
            self._delivered += len(spans)
            self._on_delivered(len(spans))
        elif self._status in (401, 403):
            self.losses.add(len(spans), f"--otlp-endpoint refused with HTTP {self._status}; {HOW_TO_GIVE}")
        else:
            self.losses.add(len(spans), "--otlp-endpoint did not take them; is the agent running?")
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _with_token(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {self._credentials.current_token()}"
        return request

    def _note_status(self, response: requests.Response, **_: object) -> None:
        self._status = response.status_code

    def _make_span(self, call: Call, ids: Trace) -> None:
        self._ids.chosen = ids
        context = Context()
        if ids.parent_id:
            parent = trace.SpanContext(ids.trace_id, ids.parent_id, is_remote=True)
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        span = self._tracer.start_span(
            protocol.CALL_SPAN,
            context,
            trace.SpanKind.CLIENT,
            call.attributes(),
            start_time=call.start_unix_ns,
        )
        span.set_status(trace.StatusCode.ERROR if call.error else trace.StatusCode.OK)
        span.end(call.end_unix_ns)


def _resource(settings: Settings) -> Resource:
    defaults = {"service.name": settings.authority.decode(), "host.name": socket.gethostname()}
    ours = {protocol.VANTAGE_KEY: settings.vantage.value, protocol.SOURCE_KEY: protocol.TAP_SOURCE}
    if settings.deployment:
        ours[protocol.DEPLOYMENT_KEY] = ours["service.name"] = settings.deployment
    return Resource(defaults).merge(OTELResourceDetector().detect()).merge(Resource(ours))
