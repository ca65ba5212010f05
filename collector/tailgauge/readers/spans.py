"""OTLP exports to requests. Only the attributes named here and in the engines' modules are read."""

import re
from collections import Counter
from functools import lru_cache
from typing import Any

from tailgauge.model.names import clean_name
from tailgauge.model.requests import (
    FULL_COLUMNS,
    KEY_COLUMNS,
    Cohort,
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
from tailgauge.readers import vllm
from tailgauge.readers.fields import MAX_SECONDS, Fields
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, Span, Status, spans_of

NOT_INFERENCE = "not an inference span"
UNSUPPORTED_SOURCE = "inference span that is not vLLM's"
BAD_IDS = "unreadable span, or no valid trace and span id"
BAD_END = "span with a missing or implausible end time"

_STATUS_KEYS = ("http.response.status_code", "http.status_code")
_RATE_LIMIT_ERROR = re.compile(r"^429$|rate_?limit", re.IGNORECASE)

_cohort = lru_cache(maxsize=4096)(Cohort)  # Spares hashing the same id for each span.


class SpanReader:
    """Gathers the requests of one or more exports, judging each span alone."""

    def __init__(self, plausible: Range = PLAUSIBLE) -> None:
        self.skips: list[Skip] = []
        self.impossible_fields: Counter[str] = Counter()
        self._plausible = plausible
        self._rows: list[tuple[Any, ...]] = []
        self._replicas: dict[int, Replica] = {}
        self._cohorts: dict[int, Cohort] = {}

    @property
    def request_spans(self) -> int:
        return len(self._rows)

    def read(self, export: Export) -> None:
        position = 0
        for resource_spans in export.resource_spans:
            resource = Fields(resource_spans.resource.attributes)
            replica = _replica(resource)
            for span in spans_of(resource_spans):
                position += 1
                if skip := self._reason_to_skip(span, position):
                    self.skips.append(skip)
                else:
                    self._add(span, resource, replica)

    def requests(self) -> Requests:
        frame = typed_frame(self._rows, FULL_COLUMNS).drop_duplicates(list(KEY_COLUMNS), ignore_index=True)
        return Requests(frame, self._replicas, self._cohorts)

    def _reason_to_skip(self, span: Span, position: int) -> Skip | None:
        end_us = span.end_time_unix_nano // 1000
        known_end_us = end_us if self._plausible.start_us <= end_us < self._plausible.end_us else None
        has_span_id = len(span.span_id) == 8 and any(span.span_id)
        if not (has_span_id and len(span.trace_id) == 16 and any(span.trace_id)):
            reason, faulty = BAD_IDS, True
        elif span.name != protocol.VLLM_REQUEST_SPAN:
            inference = Fields(span.attributes).any_key_starts_with("gen_ai.latency.", "gen_ai.usage.")
            reason, faulty = UNSUPPORTED_SOURCE if inference else NOT_INFERENCE, False
        elif known_end_us is None:
            reason, faulty = BAD_END, True
        else:
            return None
        subject = f"span {span.span_id.hex()}" if has_span_id else f"span number {position} of the batch"
        return Skip(reason, subject, known_end_us, faulty)

    def _add(self, span: Span, resource: Fields, replica: Replica) -> None:
        fields = Fields(span.attributes)
        duration_seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
        possible = 0 <= duration_seconds <= MAX_SECONDS
        if not possible:
            fields.impossible.append("start time")
        measures = vllm.measure(fields, duration_seconds if possible else None)
        self.impossible_fields.update(fields.impossible)
        model = _name(fields, "gen_ai.response.model", "gen_ai.request.model") or _name(
            resource, protocol.MODEL_KEY
        )
        tenant = _name(fields, protocol.TENANT_KEY) or _name(resource, protocol.TENANT_KEY)
        cohort = _cohort(
            model, tenant, prompt_band(measures.prompt_tokens), _outcome(span, fields), Vantage.ENGINE
        )
        self._replicas[replica.id], self._cohorts[cohort.id] = replica, cohort
        key = (replica.id, span.end_time_unix_nano // 1000, span_key(span.trace_id, span.span_id))
        self._rows.append(
            (*key, span.trace_id, cohort.id, _name(fields, "gen_ai.request.id"), cohort.outcome, *measures)
        )


def _name(fields: Fields, *keys: str) -> str | None:
    text = fields.text(*keys)
    return None if text is None else clean_name(text)


def _replica(resource: Fields) -> Replica:
    node, name = _name(resource, *protocol.NODE_KEYS), _name(resource, protocol.REPLICA_KEY)
    gpus = tuple(sorted({clean_name(gpu) for gpu in (resource.text(protocol.GPUS_KEY) or "").split()}))
    pod_keys = (protocol.POD_KEY, protocol.POD_UID_KEY, protocol.NAMESPACE_KEY)
    pod, pod_uid, namespace = (_name(resource, key) for key in pod_keys)
    return Replica(
        deployment=_name(resource, *protocol.DEPLOYMENT_KEYS) or protocol.DEFAULT_DEPLOYMENT,
        node=None if node == pod else node,  # In a pod, the SDK takes its name for the host's.
        gpus=gpus,
        name=name,
        # The SDK draws a new one at each start, so it is a last resort.
        instance=None if name or node or gpus or pod or pod_uid else _name(resource, protocol.INSTANCE_KEY),
        simulated=(resource.text(protocol.SIMULATED_KEY) or "").lower() == "true",
        pod=pod,
        pod_uid=pod_uid,
        namespace=namespace if pod else None,
    )


def _outcome(span: Span, fields: Fields) -> Outcome:
    error = fields.text("error.type")
    if fields.text(*_STATUS_KEYS) == "429" or (error and _RATE_LIMIT_ERROR.search(error)):
        return Outcome.RATE_LIMITED
    if span.status.code == Status.STATUS_CODE_ERROR or error:
        return Outcome.ERROR
    return Outcome.OK if span.status.code == Status.STATUS_CODE_OK else Outcome.FINISHED
