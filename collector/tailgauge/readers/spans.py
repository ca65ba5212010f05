"""OTLP exports to requests. Only the attributes named here and under `dialects` are read."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from tailgauge.model.distribution import as_histogram, count_of
from tailgauge.model.names import clean_name
from tailgauge.model.requests import (
    FULL_COLUMNS,
    KEY_COLUMNS,
    Cohort,
    GapSpan,
    Outcome,
    Replica,
    Requests,
    Vantage,
    prompt_band,
    span_key,
    typed_frame,
)
from tailgauge.model.skips import Skip
from tailgauge.model.times import PLAUSIBLE, Range
from tailgauge.readers.dialects import calls, dynamo, genai, sglang, triton, vllm
from tailgauge.readers.dialects.reading import MODEL_KEYS, Reading
from tailgauge.readers.dialects.stages import Stages
from tailgauge.readers.fields import Fields
from tailgauge.readers.nesting import Found, once_each
from tailgauge.readers.resources import engine_replica, name_in, view_of
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, Span
from tailgauge_agent.taps.sglang import DecodeFolder

NOT_INFERENCE = "not an inference span"
SECOND_SPAN = "second span of one request"
FROM_CACHE = "request answered from a gateway's cache"
BAD_IDS = "unreadable span, or no valid trace and span id"
BAD_END = "span with a missing or implausible end time"
BAD_GAPS = "span of token gaps that cannot be read"

_OURS = frozenset({protocol.VLLM_REQUEST_SPAN, protocol.CALL_SPAN, protocol.GAPS_SPAN})

_cohort = lru_cache(maxsize=4096)(Cohort)  # Spares hashing the same id for each span.


class _Sender(NamedTuple):
    resource: Fields
    replica: Replica
    tenant: str | None
    model: str | None


class _Found(NamedTuple):
    span: Span
    fields: Fields
    reading: Reading
    sender: _Sender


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
        self._gap_spans: dict[tuple[int, int, int], GapSpan] = {}
        self._replicas: dict[int, Replica] = {}
        self._cohorts: dict[int, Cohort] = {}

    @property
    def request_spans(self) -> int:
        return len(self._rows)

    def read(self, export: Export) -> None:
        self._folder.fold(export)
        others: list[tuple[Span, Fields, _Sender, str]] = []
        for span, sender, scope in self._with_ids(export):
            fields = Fields(span.attributes)
            if span.name not in _OURS:
                others.append((span, fields, sender, scope))
                if stage := sglang.stage_of(span) or triton.stage_of(span, fields):
                    self._stages.add(span.trace_id, stage)
            elif span.name == protocol.VLLM_REQUEST_SPAN:
                self._add(span, fields, vllm.read(span, fields), sender)
            elif span.name == protocol.CALL_SPAN:
                self._add(span, fields, calls.read(span, fields, sender.resource), sender)
            else:
                self._add_gaps(span, fields, sender)
        # After all their stages are known.
        found = [one for other in others if (one := self._recognised(*other))]
        parents = {(span.trace_id, span.span_id): span.parent_span_id for span, *_ in others} if found else {}
        makers = [
            Found(span, reading, (sender.replica, reading.vantage)) for span, _, reading, sender in found
        ]
        counted = once_each(makers, parents, self._stages)
        for span, fields, _, sender in found:
            if reading := counted.get((span.trace_id, span.span_id)):
                self._add(span, fields, reading, sender)
            else:
                self._skip(SECOND_SPAN, span, faulty=False)

    def requests(self) -> Requests:
        frame = typed_frame(self._rows, FULL_COLUMNS).drop_duplicates(list(KEY_COLUMNS), ignore_index=True)
        return Requests(frame, self._replicas, self._cohorts, list(self._gap_spans.values()))

    def _with_ids(self, export: Export) -> Iterator[tuple[Span, _Sender, str]]:
        position = 0
        for resource_spans in export.resource_spans:
            resource = Fields(resource_spans.resource.attributes)
            names = (name_in(resource, key) for key in (protocol.TENANT_KEY, protocol.MODEL_KEY))
            sender = _Sender(resource, engine_replica(resource), *names)
            for scoped in resource_spans.scope_spans:
                scope = scoped.scope.name
                for span in scoped.spans:
                    position += 1
                    has_span_id = len(span.span_id) == 8 and any(span.span_id)
                    if has_span_id and len(span.trace_id) == 16 and any(span.trace_id):
                        yield span, sender, scope
                    else:
                        subject = None if has_span_id else f"span number {position} of the batch"
                        self._skip(BAD_IDS, span, faulty=True, subject=subject)

    def _recognised(self, span: Span, fields: Fields, sender: _Sender, scope: str) -> _Found | None:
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

    def _add(self, span: Span, fields: Fields, reading: Reading, sender: _Sender) -> None:
        if not (end_us := self._end_us(span)):
            return self._skip(BAD_END, span, faulty=True)
        self.impossible_fields.update(fields.impossible)
        model = clean_name(reading.model) if reading.model else sender.model
        replica = (
            view_of(sender.replica, sender.resource, reading, model) if reading.source else sender.replica
        )
        tenant = name_in(fields, protocol.TENANT_KEY) or sender.tenant
        measures = reading.measures
        cohort = _cohort(model, tenant, prompt_band(measures.prompt_tokens), reading.outcome, replica.vantage)
        self._replicas[replica.id], self._cohorts[cohort.id] = replica, cohort
        key = (replica.id, end_us, span_key(span.trace_id, span.span_id))
        request_id = reading.request_id and clean_name(reading.request_id)
        return self._rows.append(
            (*key, span.trace_id, cohort.id, request_id, cohort.outcome, *measures, reading.gaps)
        )

    def _add_gaps(self, span: Span, fields: Fields, sender: _Sender) -> None:
        gaps, end_us, replica = fields.gaps(), self._end_us(span), sender.replica
        if gaps is None or not end_us:
            return self._skip(BAD_GAPS if end_us else BAD_END, span, faulty=True)
        model = name_in(fields, *MODEL_KEYS) or sender.model
        cohort = _cohort(model, sender.tenant, None, Outcome.FINISHED, Vantage.ENGINE)
        self._replicas[replica.id], self._cohorts[cohort.id] = replica, cohort
        key = (replica.id, end_us, span_key(span.trace_id, span.span_id))
        tokens = max(fields.count(protocol.GAP_TOKENS_KEY) or 0, count_of(gaps))
        self._gap_spans.setdefault(key, GapSpan(*key, cohort.id, tokens, as_histogram(gaps)))
        return None

    def _end_us(self, span: Span) -> int | None:
        end_us = span.end_time_unix_nano // 1000
        return end_us if self._plausible.start_us <= end_us < self._plausible.end_us else None

    def _skip(self, reason: str, span: Span, faulty: bool, subject: str | None = None) -> None:
        self.skips.append(Skip(reason, subject or f"span {span.span_id.hex()}", self._end_us(span), faulty))
