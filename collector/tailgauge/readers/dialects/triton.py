"""Triton's `InferRequest`. It has no tokens, and its model and queue time are on the spans below it."""

from tailgauge.model.names import clean_name
from tailgauge.model.requests import Measures
from tailgauge.readers.dialects import reading
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.dialects.stages import Stage, Stages
from tailgauge.readers.fields import Fields
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Span

_ROOT_NAME = "InferRequest"


def stage_of(span: Span, fields: Fields) -> Stage | None:
    times_ns = {event.name: event.time_unix_nano for event in span.events}
    facts = (
        clean_name(fields.text("triton.model_name") or "") or None,
        clean_name(fields.text("triton.request_id") or "") or None,
        times_ns.get(protocol.QUEUE_EVENT),
        times_ns.get(protocol.COMPUTE_EVENT),
    )
    return Stage(span.span_id, span.parent_span_id, span.start_time_unix_nano, *facts) if any(facts) else None


def is_root(span: Span) -> bool:
    return span.name == _ROOT_NAME


def read(span: Span, fields: Fields, stages: Stages) -> Reading | None:
    if not is_root(span):
        return None
    known = stages.of(span.trace_id)
    own, family = [one for one in known if one.span_id == span.span_id], {span.span_id}
    # Outermost first, so an ensemble is named for itself and not for a step.
    while below := [one for one in known if one.parent_id in family and one.span_id not in family]:
        own += below
        family |= {one.span_id for one in below}
    scheduled_ns = min((one.scheduled_ns for one in own if one.scheduled_ns), default=0)
    queued_ns = max(
        (one.queued_ns for one in own if one.queued_ns and one.queued_ns <= scheduled_ns), default=0
    )
    seconds = reading.duration_of(span, fields)
    queue = (scheduled_ns - queued_ns) / 1e9 if queued_ns else None
    return Reading(
        Measures(
            seconds, seconds, queue_seconds=None if reading.difference(seconds, queue) is None else queue
        ),
        reading.outcome_of(span, fields),
        next((one.model for one in own if one.model), None),
        next((one.request_id for one in own if one.request_id), None),
        source="triton",
    )
