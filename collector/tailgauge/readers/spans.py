"""OTLP exports to requests. Only the attributes named here and under `dialects` are read."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tailgauge.model.copies import drop_copies
from tailgauge.model.distribution import as_histogram, count_of
from tailgauge.model.names import MAX_NAME_CHARACTERS, clean_name
from tailgauge.model.requests import (
    FULL_COLUMNS,
    Arrivals,
    Cohort,
    Columns,
    GapSpan,
    Outcome,
    Replica,
    Requests,
    Vantage,
    frame_of,
    prompt_band,
    span_key,
    typed_columns,
)
from tailgauge.model.skips import Loss, Skip
from tailgauge.model.stages import maker_of
from tailgauge.model.times import PLAUSIBLE, Range
from tailgauge.readers.dialects import calls, dynamo, genai, sglang, triton, vllm
from tailgauge.readers.dialects.reading import MODEL_KEYS, Reading
from tailgauge.readers.dialects.stages import Stages
from tailgauge.readers.failures import failure_code
from tailgauge.readers.fields import Fields
from tailgauge.readers.late_stages import may_gain_from_stages, recall_requests, request_stage
from tailgauge.readers.losses import attribute_rejected_span, read_loss_report
from tailgauge.readers.nesting import Found, once_each
from tailgauge.readers.resources import Sender, cohort_of, name_in, sender_of
from tailgauge.readers.spans_in_bulk import read_in_bulk
from tailgauge_agent import protocol
from tailgauge_agent.loss_reports import LOST_SPAN
from tailgauge_agent.otlp.messages import Export, Span
from tailgauge_agent.taps.sglang import DecodeFolder

NOT_INFERENCE = "not an inference span"
SECOND_SPAN = "second span of one request"
FROM_CACHE = "request answered from a gateway's cache"
BAD_IDS = "unreadable span, or no valid trace and span id"
BAD_END = "span with a missing or implausible end time"
BAD_GAPS = "span of token gaps that cannot be read"

_OURS = frozenset({protocol.VLLM_REQUEST_SPAN, protocol.CALL_SPAN, protocol.GAPS_SPAN, LOST_SPAN})

LEAST_BULK_SPANS = 32  # Fewer are read sooner one by one.


class _Found(NamedTuple):
    span: Span
    fields: Fields
    reading: Reading
    sender: Sender


class SpanReader:
    """Gathers the requests of one or more exports."""

    def __init__(
        self, plausible: Range = PLAUSIBLE, stages: Stages | None = None, folder: DecodeFolder | None = None
    ) -> None:
        """Readers of one stream of exports share `stages` and `folder`."""
        self.skips: list[Skip] = []
        self.impossible_fields: Counter[str] = Counter()
        self._plausible, self._stages = plausible, stages or Stages()
        self._folder = folder or DecodeFolder()
        self._rows: list[tuple[Any, ...]] = []
        self._parts: list[Columns] = []  # What was read before those rows.
        self._gap_spans: dict[tuple[int, int, int], GapSpan] = {}
        self._replicas: dict[int, Replica] = {}
        self._cohorts: dict[int, Cohort] = {}
        self._services: set[str] = set()
        self._revised: set[int] = set()

    @property
    def request_spans(self) -> int:
        return len(self._rows) + sum(len(part["span_key"]) for part in self._parts)

    def read(self, export: Export, body: bytes = b"") -> None:
        """It is quicker with the protobuf `body` that `export` was parsed from."""
        if self._folder.fold(export):
            body = b""
        others: list[tuple[Span, Fields, Sender, str]] = []
        for span, sender, scope in self._with_ids(self._beyond_bulk(export, body)):
            fields = Fields(span.attributes)
            if span.name not in _OURS:
                others.append((span, fields, sender, scope))
            elif span.name == protocol.VLLM_REQUEST_SPAN:
                self._add(span, fields, vllm.read(span, fields), sender)
            elif span.name == protocol.CALL_SPAN:
                self._add(span, fields, calls.read(span, fields, sender.resource), sender)
            elif span.name == LOST_SPAN:
                self.skips.append(read_loss_report(span, fields, sender, self._end_us(span)))
            else:
                self._add_gaps(span, fields, sender)
        self._read_traces(others)

    def _read_traces(self, others: list[tuple[Span, Fields, Sender, str]]) -> None:
        """Reads the spans whose meaning depends on the rest of their trace."""
        self._stages.recall(
            {span.trace_id: self._end_us(span) or self._plausible.start_us for span, *_ in others}
        )
        traces_with_stages = set()
        for span, fields, *_ in others:
            if stage := sglang.stage_of(span) or triton.stage_of(span, fields):
                self._stages.add(span.trace_id, stage)
                traces_with_stages.add(span.trace_id)
        # After all their stages are known.
        found = [one for other in others if (one := self._recognised(*other))]
        parents = {(span.trace_id, span.span_id): span.parent_span_id for span, *_ in others}
        for span, sender in recall_requests(self._stages, traces_with_stages):
            self._revised.add(span_key(span.trace_id, span.span_id))
            if (span.trace_id, span.span_id) not in parents:
                parents[span.trace_id, span.span_id] = span.parent_span_id
                found += filter(None, [self._recognised(span, Fields(span.attributes), sender, "")])
        makers = [
            Found(span, reading, maker_of(sender.file(fields, reading)[0]))
            for span, fields, reading, sender in found
        ]
        counted = once_each(makers, parents, self._stages)
        for span, fields, _, sender in found:
            if not (reading := counted.get((span.trace_id, span.span_id))):
                self._skip(SECOND_SPAN, span, faulty=False)
                continue
            self._add(span, fields, reading, sender)
            if may_gain_from_stages(span, fields, reading, self._stages):
                self._stages.add(span.trace_id, request_stage(span, sender))

    def requests(self) -> Requests:
        found = self.arrivals()
        return Requests(frame_of(found.columns), found.replicas, found.cohorts, found.gap_spans)

    def arrivals(self) -> Arrivals:
        """Each request once."""
        parts = [
            *self._parts,
            *([typed_columns(self._rows, FULL_COLUMNS)] if self._rows or not self._parts else []),
        ]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in FULL_COLUMNS}
        gap_spans, services = list(self._gap_spans.values()), frozenset(self._services)
        return drop_copies(
            Arrivals(columns, self._replicas, self._cohorts, gap_spans, services, frozenset(self._revised))
        )

    def _beyond_bulk(self, export: Export, body: bytes) -> Iterable[tuple[int, Span, Sender, str]]:
        """Takes what can be read at once, and gives the other spans with their places and scopes."""
        spans: list[Span] = []
        senders: list[Sender] = []
        scopes: list[str] = []
        for resource_spans in export.resource_spans:
            sender = sender_of(resource_spans.resource)
            self._services.add(sender.resource.text("service.name") or "")
            for scoped in resource_spans.scope_spans:
                spans += scoped.spans[:]
                senders += [sender] * len(scoped.spans)
                scopes += [scoped.scope.name[:MAX_NAME_CHARACTERS]] * len(scoped.spans)
        left: Iterable[int] = range(len(spans))
        if len(spans) >= LEAST_BULK_SPANS and any(one.name == protocol.VLLM_REQUEST_SPAN for one in spans):
            columns, filed, left = read_in_bulk(spans, senders, self._plausible, body)
            self._parts += [*([typed_columns(self._rows, FULL_COLUMNS)] if self._rows else []), columns]
            self._rows = []
            for replica, cohort in filed:
                self._replicas[replica.id], self._cohorts[cohort.id] = replica, cohort
        return ((place, spans[place], senders[place], scopes[place]) for place in left)

    def _with_ids(self, spans: Iterable[tuple[int, Span, Sender, str]]) -> Iterator[tuple[Span, Sender, str]]:
        for place, span, sender, scope in spans:
            has_span_id = len(span.span_id) == 8 and any(span.span_id)
            if has_span_id and len(span.trace_id) == 16 and any(span.trace_id):
                yield span, sender, scope
            else:
                subject = None if has_span_id else f"span number {place + 1} of the batch"
                self._skip(
                    BAD_IDS, span, faulty=True, subject=subject, loss=attribute_rejected_span(span, sender)
                )

    def _recognised(self, span: Span, fields: Fields, sender: Sender, scope: str) -> _Found | None:
        reading = (
            sglang.read(span, fields, self._stages)
            if sglang.is_root(span, fields)
            else triton.read(span, fields, self._stages)
            or dynamo.read(span, fields)
            or genai.read(span, fields, f"{scope} {sender.resource.text('service.name')}")
        )
        if reading is None or fields.is_true("litellm.cache_hit"):
            self._skip(FROM_CACHE if reading else NOT_INFERENCE, span, faulty=False)
            return None
        return _Found(span, fields, reading, sender)

    def _add(self, span: Span, fields: Fields, reading: Reading, sender: Sender) -> None:
        if not (end_us := self._end_us(span)):
            return self._skip(BAD_END, span, faulty=True, loss=attribute_rejected_span(span, sender))
        self.impossible_fields.update(fields.impossible)
        replica, model, tenant = sender.file(fields, reading)
        measures = reading.measures
        failure = failure_code(span, fields, reading.outcome)
        cohort = cohort_of(
            model, tenant, prompt_band(measures.prompt_tokens), reading.outcome, replica.vantage, failure
        )
        self._replicas[replica.id], self._cohorts[cohort.id] = replica, cohort
        key = (replica.id, end_us, span_key(span.trace_id, span.span_id))
        request_id = reading.request_id and clean_name(reading.request_id)
        return self._rows.append(
            (*key, span.trace_id, cohort.id, request_id, cohort.outcome, *measures, reading.gaps)
        )

    def _add_gaps(self, span: Span, fields: Fields, sender: Sender) -> None:
        gaps, end_us, replica = fields.gaps(), self._end_us(span), sender.replica
        if gaps is None or not end_us:
            return self._skip(BAD_GAPS if end_us else BAD_END, span, faulty=True)
        model = name_in(fields, *MODEL_KEYS) or sender.model
        cohort = cohort_of(model, sender.tenant, None, Outcome.FINISHED, Vantage.ENGINE)
        self._replicas[replica.id], self._cohorts[cohort.id] = replica, cohort
        key = (replica.id, end_us, span_key(span.trace_id, span.span_id))
        tokens = max(fields.count(protocol.GAP_TOKENS_KEY) or 0, count_of(gaps))
        self._gap_spans.setdefault(key, GapSpan(*key, cohort.id, tokens, as_histogram(gaps)))
        return None

    def _end_us(self, span: Span) -> int | None:
        end_us = span.end_time_unix_nano // 1000
        return end_us if self._plausible.start_us <= end_us < self._plausible.end_us else None

    def _skip(
        self, reason: str, span: Span, faulty: bool, subject: str | None = None, loss: Loss | None = None
    ) -> None:
        subject = subject or f"span {span.span_id.hex()}"
        self.skips.append(Skip(reason, subject, self._end_us(span), faulty, loss))
