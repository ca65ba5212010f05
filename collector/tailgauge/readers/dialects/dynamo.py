"""Dynamo's front end and workers. Their times are milliseconds, often as strings."""

from tailgauge.model.requests import Measures, Outcome, Role, Vantage
from tailgauge.readers.dialects import reading
from tailgauge.readers.dialects.reading import Reading
from tailgauge.readers.fields import Fields
from tailgauge_agent.otlp.messages import Span

_WORKER = "engine.generate"
_FRONT_END = ("http-request", "generate")
_FIGURES = ("ttft_ms", "avg_itl_ms", "input_tokens", "output_tokens")


def read(span: Span, fields: Fields) -> Reading | None:
    at_worker = span.name == _WORKER
    if not (at_worker or span.name in _FRONT_END):
        return None
    outcome = reading.outcome_of(span, fields, Outcome.FINISHED if at_worker else Outcome.OK)
    if fields.is_true("cancelled") or fields.text("finish_reason") == "cancelled":
        outcome = Outcome.ABORTED
    elif fields.text("error_kind") or fields.text("finish_reason") == "error":
        outcome = Outcome.ERROR
    # The front end has this span for its other routes too.
    if not (any(key in fields for key in _FIGURES) or (outcome.failed and "model" in fields)):
        return None
    e2e = reading.duration_of(span, fields)
    ttft, pace = (fields.milliseconds(key, reading.longest_phase(e2e)) for key in ("ttft_ms", "avg_itl_ms"))
    tokens = fields.count("output_tokens")
    decode = pace * (tokens - 1) if pace and tokens else reading.difference(e2e, ttft)
    measures = Measures(
        duration_seconds=e2e,
        e2e_seconds=e2e,
        ttft_seconds=ttft,
        tpot_seconds=reading.tpot_of(decode, tokens) if tokens is not None else pace or None,
        decode_seconds=decode,
        prompt_tokens=fields.count("input_tokens"),
        output_tokens=tokens,
    )
    role = Role.PREFILL if at_worker and fields.text("disagg_role") == "prefill" else None
    return Reading(
        measures,
        outcome,
        fields.text("model"),
        fields.text("x_request_id", "request_id"),
        Vantage.ENGINE if at_worker else Vantage.GATEWAY,
        "dynamo prefill" if role else "dynamo",
        role,
    )
