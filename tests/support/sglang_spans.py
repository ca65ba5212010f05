"""Spans in the shape that SGLang's source gives, made by the real SDK with one provider for each process."""

import uuid
from itertools import accumulate

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import set_span_in_context

START_NS = 1_790_000_000 * 10**9
MS = 10**6


class Process:
    def __init__(self, pid, label="Scheduler", skew_ns=0, resource=None, **ranks):
        self._pid, self._label, self._skew_ns, self._ranks = pid, label, skew_ns, ranks
        self._memory = InMemorySpanExporter()
        attributes = {"service.name": "sglang", "service.instance.id": str(uuid.uuid4())} | (resource or {})
        provider = TracerProvider(resource=Resource(attributes), shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._memory))
        self._tracer = provider.get_tracer("sglang server")

    def span(self, name, parent, start_ms, end_ms=None, **attributes):
        context = set_span_in_context(parent) if parent else None
        span = self._tracer.start_span(name, context, start_time=self._ns(start_ms), attributes=attributes)
        if end_ms is not None:
            span.end(self._ns(end_ms))
        return span

    def thread(self, root, start_ms, end_ms=None):
        ranks = "".join(f" [{key[:2].upper()} {rank}] " for key, rank in self._ranks.items())
        name = f"{self._label}{ranks}(host:1a2b3c4d | pid:{self._pid})"
        return self.span(name, root, start_ms, end_ms, pid=self._pid, thread_label=self._label, **self._ranks)

    def request(self, start_ms, end_ms, caller=None):
        """The tokenizer's part."""
        figures = {
            "gen_ai.latency.time_to_first_token": 0.03,
            "gen_ai.latency.e2e": (end_ms - start_ms) / 1000,
            "gen_ai.usage.completion_tokens": 5,
        }
        root = self.span(" Req 1a2b3c4d", caller, start_ms, end_ms, module="sglang::request", **figures)
        self.span("tokenize", self.thread(root, start_ms, end_ms), start_ms, start_ms + 1)
        return root

    def serve(self, root, start_ms, gaps_ms, wait_ms=0):
        """A scheduler's part. The first token comes 30 ms after the start."""
        end_ms = start_ms + 30 + sum(gaps_ms)
        thread = self.thread(root, start_ms + 2, end_ms + 0.2)
        self.span("request_process", thread, start_ms + 2, start_ms + 3)
        self.span("prefill_waiting", thread, start_ms + 3, start_ms + 10)
        self.span("prefill_forward", thread, start_ms + 10, start_ms + 30)
        if wait_ms:
            self.span("decode_waiting", thread, start_ms + 30, start_ms + 30 + wait_ms)
        self.decode(thread, start_ms + 30 + wait_ms, [gaps_ms[0] - wait_ms, *gaps_ms[1:]])
        return thread

    def decode(self, thread, start_ms, gaps_ms, first_number=0):
        times_ms = list(accumulate(gaps_ms, initial=start_ms))
        forward = self.span("decode_forward", thread, start_ms, times_ms[-1] + 0.1)
        for at in range(len(gaps_ms)):
            self.span("decode_loop", forward, times_ms[at], times_ms[at + 1], decode_ct=first_number + at)

    def exports(self, size=64):
        """In the order that the spans ended."""
        spans = sorted(self._memory.get_finished_spans(), key=lambda span: span.end_time)
        return [encode_spans(spans[at : at + size]) for at in range(0, len(spans), size)]

    def _ns(self, ms):
        return START_NS + round(ms * MS) + self._skew_ns
