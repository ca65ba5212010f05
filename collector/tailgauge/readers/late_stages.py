"""Keeps an engine's request that lacks its stages, so that it can be read again when they arrive."""

import base64
from collections.abc import Iterable, Iterator

from tailgauge.readers.dialects import sglang, triton
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.dialects.stages import Stage, Stages
from tailgauge.readers.fields import Fields
from tailgauge.readers.resources import Sender, sender_of
from tailgauge_agent.otlp.messages import Export, Resource, Span
from tailgauge_agent.relay.scrub import scrub


def may_gain_from_stages(span: Span, fields: Fields, reading: Reading, stages: Stages) -> bool:
    """Whether the request lacks something that a stage brings, and is not waiting for it already."""
    lacks_queue = reading.measures.queue_seconds is None
    if not (lacks_queue and sglang.is_root(span, fields)) and not (
        (lacks_queue or not reading.model) and triton.is_root(span)
    ):
        return False
    return not any(
        stage.waiting_request and stage.span_id == span.span_id for stage in stages.of(span.trace_id)
    )


def request_stage(span: Span, sender: Sender) -> Stage:
    """The span as it is kept. It is scrubbed, because this is stored and the span may hold a prompt."""
    export = Export()
    export.resource_spans.add(resource=Resource.FromString(sender.encoded_resource)).scope_spans.add(
        spans=[span]
    )
    scrub(export)
    encoded = base64.b64encode(export.SerializeToString()).decode()
    return Stage(span.span_id, span.parent_span_id, span.start_time_unix_nano, waiting_request=encoded)


def recall_requests(stages: Stages, trace_ids: Iterable[bytes]) -> Iterator[tuple[Span, Sender]]:
    """Yields the requests of these traces that were kept for their stages."""
    for trace_id in trace_ids:
        for stage in stages.of(trace_id):
            if stage.waiting_request:
                [resource_spans] = Export.FromString(base64.b64decode(stage.waiting_request)).resource_spans
                yield resource_spans.scope_spans[0].spans[0], sender_of(resource_spans.resource)
