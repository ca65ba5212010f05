"""SGLang's root span, with the queue time of its `prefill_waiting` stage."""

import re

from tailgauge.model.requests import Measures, Outcome, Role
from tailgauge.readers.dialects import reading, vllm
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.dialects.stages import Stage, Stages
from tailgauge.readers.fields import Fields
from tailgauge_agent.otlp.messages import Span
from tailgauge_agent.taps.sglang import THREAD_MARK

_ROOT_NAME = re.compile(r"(prefill|decode|null)? ?Req \S{1,8}")


def stage_of(span: Span) -> Stage | None:
    if "Scheduler" in span.name and THREAD_MARK in span.name:
        return Stage(span.span_id, span.parent_span_id, span.start_time_unix_nano)
    if span.name != "prefill_waiting":
        return None
    start_ns, end_ns = span.start_time_unix_nano, span.end_time_unix_nano
    return Stage(span.span_id, span.parent_span_id, start_ns, queued_ns=start_ns, scheduled_ns=end_ns)


def is_root(span: Span, fields: Fields) -> bool:
    return fields.text("module") == "sglang::request" or bool(_ROOT_NAME.fullmatch(span.name))


def read(span: Span, fields: Fields, stages: Stages) -> Reading | None:
    measures = vllm.measure(fields, reading.duration_of(span, fields))
    queue = _queue_seconds(span, measures.ttft_seconds, stages)
    outcome = reading.outcome_of(span, fields)
    served = measures.ttft_seconds or measures.prompt_tokens or reading.FINISH_KEY in fields
    if vllm.E2E_KEY in fields and not served and not outcome.failed:
        # It was aborted while it waited, or it only fanned out into n > 1 and never reached a scheduler.
        waited = any(
            one.parent_id == span.span_id and not (one.call or one.waiting_request)
            for one in stages.of(span.trace_id)
        )
        outcome, measures = Outcome.ABORTED if waited else outcome, Measures(measures.duration_seconds)
    if measures.output_tokens == 0 and "length" in fields.words(reading.FINISH_KEY):
        return None  # It warms the prefix of n > 1.
    room = fields.text("bootstrap_room")
    role = Role.PREFILL if span.name.startswith("prefill ") else None
    # Its own prefill time includes the queue.
    prefill = reading.difference(measures.prefill_seconds or measures.ttft_seconds, queue)
    return Reading(
        measures._replace(queue_seconds=queue, prefill_seconds=prefill),
        outcome,
        fields.text(*reading.MODEL_KEYS),
        f"bootstrap-room-{room}"
        if room
        else fields.text("gen_ai.request.id", "rid"),  # The legs share only that.
        source=role and role.value,
        role=role,
    )


def _queue_seconds(span: Span, ttft_seconds: float | None, stages: Stages) -> float | None:
    """A trace can hold other requests, and each rank's copy. The first wait after its arrival is its own."""
    first_token_ns = span.start_time_unix_nano + (ttft_seconds or 0) * 1e9
    waits = [
        (one.start_ns, one.scheduled_ns)
        for one in stages.of(span.trace_id)
        if one.scheduled_ns
        and span.start_time_unix_nano <= one.start_ns <= one.scheduled_ns <= first_token_ns
    ]
    return (min(waits)[1] - min(waits)[0]) / 1e9 if waits else None
