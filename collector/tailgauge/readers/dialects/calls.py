"""Our own span, from the tap, `certify` and benchmark files."""

from tailgauge.model.requests import Role, Vantage
from tailgauge.readers.dialects import reading, vllm
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.fields import Fields
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Span


def read(span: Span, fields: Fields, resource: Fields) -> Reading:
    # A call's length is its e2e, so without one it has none.
    duration_seconds = reading.duration_of(span, fields) if vllm.E2E_KEY in fields else None
    source = resource.text(protocol.SOURCE_KEY) or protocol.TAP_SOURCE
    measures = vllm.measure(fields, duration_seconds)
    return Reading(
        measures._replace(tpot_seconds=measures.tpot_seconds or fields.seconds(protocol.TPOT_KEY) or None),
        reading.outcome_of(span, fields),
        fields.text(*reading.MODEL_KEYS),
        fields.text("gen_ai.response.id", "gen_ai.request.id"),
        Vantage.CLIENT,
        source,
        Role.PREFILL if source == Role.PREFILL else None,
        fields.gaps(),
    )
