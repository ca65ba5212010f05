"""Where one request's time went."""

from datetime import datetime

from pydantic import BaseModel

from tailgauge.model.incidents import Incident
from tailgauge.model.requests import Vantage
from tailgauge_agent.error_classes import ErrorClass


class Split(BaseModel):
    """These add up to the request's time."""

    queue_seconds: float
    own_prefill_seconds: float  # What its prompt would have taken on the replica alone.
    own_decode_seconds: float
    batch_wait_seconds: float  # What the other requests added to both.
    unexplained_seconds: float  # Negative if it was faster than expected.


class Phase(BaseModel):
    start: datetime
    seconds: float | None
    expected_seconds: float | None
    gpus: dict[str, dict[str, float]]  # Mean counters by UUID. What was not measured is left out.


class Sighting(BaseModel):
    """The same request, as a gateway or client saw it."""

    vantage: Vantage
    outcome: str
    e2e_seconds: float | None
    ttft_seconds: float | None
    tpot_seconds: float | None


class Explanation(BaseModel):
    trace_id: str
    request_id: str | None
    deployment: str
    replica: str
    node: str | None
    tenant: str | None
    outcome: str
    http_status: int | None = None  # Of a request that failed, where its span says so.
    error: ErrorClass | None = None
    start: datetime
    end: datetime
    e2e_seconds: float | None
    ttft_seconds: float | None
    tpot_seconds: float | None
    prompt_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    batch_size: float | None
    split: Split | None  # None without a baseline, or if the request failed.
    prefill: Phase
    decode: Phase
    incidents: list[Incident]
    summary: str
    simulated: bool
    vantage: Vantage
    views: list[Sighting] = []


class Explanations(BaseModel):
    requests: list[Explanation]  # One trace can hold several.
    omitted_spans: int = 0  # Of a very large trace, the fastest are not listed.


def request_id_spellings(given: str) -> list[str]:
    """vLLM's span wraps the id that the client chose or was given."""
    return [given, f"{given}-0", f"cmpl-{given}-0", f"chatcmpl-{given}", f"0_{given}", f"0_{given}-0"]


def trace_id_in(given: str) -> bytes | None:
    """From 32 hex digits, a UUID or a `traceparent` header."""
    parts = given.split("-")
    digits = parts[1] if [len(part) for part in parts] == [2, 32, 16, 2] else "".join(parts)
    try:
        trace_id = bytes.fromhex(digits)
    except ValueError:
        return None
    return trace_id if len(trace_id) == 16 else None
