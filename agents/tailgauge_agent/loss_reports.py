"""Spans that tell the collector of requests whose own spans were lost, to be counted against coverage."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, Span, set_attribute, spans_of

LOST_SPAN = "tailgauge.lost_requests"
LOST_COUNT_KEY = "tailgauge.lost_request_count"

_MINUTE_NS = 60 * 10**9
_REQUEST_SPANS = frozenset({protocol.VLLM_REQUEST_SPAN, protocol.CALL_SPAN, "InferRequest"})
_REQUEST_KEY_PREFIXES = ("gen_ai.", "llm.", "model", "module", "ttft_ms", "output_tokens")


class LossKey(NamedTuple):
    """Losses are added up for each sender and minute."""

    resource: bytes  # The sender's serialized `Resource`.
    minute: int  # Since 1970.

    @classmethod
    def at(cls, resource: bytes, end_unix_ns: int) -> "LossKey":
        return cls(resource, end_unix_ns // _MINUTE_NS)


def count_requests(export: Export) -> dict[LossKey, int]:
    """Counts the spans that may be requests. Only the collector can tell for sure, so this errs upwards."""
    counts: dict[LossKey, int] = {}
    for resource_spans in export.resource_spans:
        resource = resource_spans.resource.SerializeToString()
        for span in filter(_may_be_request, spans_of(resource_spans)):
            key = LossKey.at(resource, span.end_time_unix_nano)
            counts[key] = counts.get(key, 0) + 1
    return counts


def build_loss_report(losses: Mapping[LossKey, int]) -> Export:
    """Makes one span for each sender and minute. Its ids are new, so keep the report for any retry."""
    export = Export()
    for key, count in losses.items():
        resource_spans = export.resource_spans.add()
        resource_spans.resource.MergeFromString(key.resource)
        span = resource_spans.scope_spans.add().spans.add(
            name=LOST_SPAN,
            trace_id=os.urandom(16),
            span_id=os.urandom(8),
            start_time_unix_nano=key.minute * _MINUTE_NS,
            end_time_unix_nano=key.minute * _MINUTE_NS,
        )
        set_attribute(span, LOST_COUNT_KEY, count)
    return export


def _may_be_request(span: Span) -> bool:
    if span.name in (protocol.GAPS_SPAN, LOST_SPAN):
        return False
    return span.name in _REQUEST_SPANS or any(
        pair.key.startswith(_REQUEST_KEY_PREFIXES) for pair in span.attributes
    )
