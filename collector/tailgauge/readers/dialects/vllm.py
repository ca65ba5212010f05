"""The `llm_request` span of vLLM's V0 and V1 engines and of TensorRT-LLM, whose keys others use too."""

from tailgauge.model.requests import Measures, Role
from tailgauge.readers.dialects import reading
from tailgauge.readers.dialects.reading import Reading, difference
from tailgauge.readers.fields import Fields
from tailgauge_agent.otlp.messages import Span

E2E_KEY = "gen_ai.latency.e2e"
TTFT_KEY = "gen_ai.latency.time_to_first_token"
QUEUE_KEY = "gen_ai.latency.time_in_queue"
PREFILL_KEY = "gen_ai.latency.time_in_model_prefill"
DECODE_KEY = "gen_ai.latency.time_in_model_decode"
PROMPT_KEYS = ("gen_ai.usage.prompt_tokens", "gen_ai.usage.input_tokens")
OUTPUT_KEYS = ("gen_ai.usage.completion_tokens", "gen_ai.usage.output_tokens")
CACHED_KEYS = ("gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cached_tokens")
SEQUENCES_KEY = "gen_ai.usage.num_sequences"
REQUEST_ID_KEY = "gen_ai.request.id"


def read(span: Span, fields: Fields) -> Reading:
    is_leg = reading.FINISH_KEY in fields and "not_finished" in fields.words(reading.FINISH_KEY)
    role = Role.PREFILL if is_leg else None
    return Reading(
        measure(fields, reading.duration_of(span, fields)),
        reading.outcome_of(span, fields),
        fields.text(*reading.MODEL_KEYS),
        fields.text(REQUEST_ID_KEY),
        source=role and role.value,
        role=role,
    )


def measure(fields: Fields, duration_seconds: float | None) -> Measures:
    e2e = fields.seconds(E2E_KEY) if E2E_KEY in fields else duration_seconds
    # A request that was never scheduled reports the host's uptime as its prefill.
    longest = reading.longest_phase(max(e2e or 0, duration_seconds or 0))
    ttft = fields.seconds(TTFT_KEY, longest)
    queue = fields.seconds(QUEUE_KEY, longest)
    # V0 has no phases, and counts its queue time from arrival.
    prefill = fields.seconds(PREFILL_KEY, longest) if PREFILL_KEY in fields else difference(ttft, queue)
    decode = fields.seconds(DECODE_KEY, longest)
    if decode is None:
        decode = difference(e2e, ttft)
    output_tokens = fields.count(*OUTPUT_KEYS)
    # V0 sends one span for n > 1, with the tokens of all its sequences added up.
    sequences = fields.count(SEQUENCES_KEY) or 1
    return Measures(
        duration_seconds=duration_seconds,
        e2e_seconds=e2e,
        ttft_seconds=ttft,
        tpot_seconds=reading.tpot_of(decode, (output_tokens or 0) / sequences),
        queue_seconds=queue,
        prefill_seconds=prefill,
        decode_seconds=decode,
        prompt_tokens=fields.count(*PROMPT_KEYS),
        output_tokens=output_tokens,
        cached_tokens=fields.count(*CACHED_KEYS),
    )
