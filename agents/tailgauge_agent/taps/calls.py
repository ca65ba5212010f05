"""One request as the tap, `certify` or a benchmark saw it, and the span that carries it."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, Span, Status, set_attribute
from tailgauge_agent.taps.gaps import GapHistogram, encoded_list


@dataclass
class Call:
    """None is unknown."""

    start_unix_ns: int
    e2e_seconds: float | None = None
    ttft_seconds: float | None = None
    decode_seconds: float | None = None  # From the first token to the last. By default, e2e less TTFT.
    gaps_seconds: Sequence[float] = ()  # Between chunks with content, however many tokens each holds.
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    model: str | None = None
    tenant: str | None = None
    request_id: str | None = None
    http_status: int | None = None
    error: str | None = None  # A short kind, such as `protocol.ABORTED`. Never a server's message.
    outcome_known: bool = True  # False where the source cannot show failures.
    trace_id: bytes | None = None
    paced_by_client: bool = False  # It read so slowly that only the time to the first token is the server's.

    @property
    def end_unix_ns(self) -> int:
        return self.start_unix_ns + round((self.e2e_seconds or 0) * 1e9)

    def attributes(self, exact: bool = False) -> dict[str, str | int | float]:
        gaps = () if self.paced_by_client else self.gaps_seconds
        known = {
            "gen_ai.latency.e2e": None if self.paced_by_client else self.e2e_seconds,
            "gen_ai.latency.time_to_first_token": self.ttft_seconds,
            "gen_ai.latency.time_in_model_decode": None if self.paced_by_client else self.decode_seconds,
            "gen_ai.usage.input_tokens": self.prompt_tokens,
            "gen_ai.usage.output_tokens": self.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": self.cached_tokens,
            "gen_ai.request.model": self.model,
            "gen_ai.response.id": self.request_id,
            "http.response.status_code": self.http_status,
            "error.type": self.error,
            protocol.TENANT_KEY: self.tenant,
            protocol.GAP_LIST_KEY: encoded_list(gaps) if gaps and exact else None,
            protocol.GAP_HISTOGRAM_KEY: GapHistogram(gaps).encoded() if gaps and not exact else None,
        }
        return {key: value for key, value in known.items() if value is not None}


def export_of(calls: Iterable[Call], resource: Mapping[str, str], seed: str = "") -> Export:
    """With exact gaps. Ids come from `seed`, position and content, so that a replay changes nothing."""
    export = Export()
    resource_spans = export.resource_spans.add()
    for key, text in resource.items():
        set_attribute(resource_spans.resource, key, text)
    spans = resource_spans.scope_spans.add().spans
    for position, call in enumerate(calls):
        attributes = call.attributes(exact=True)
        digest = hashlib.blake2b(ascii((seed, position, attributes)).encode(), digest_size=24).digest()
        span = spans.add(
            name=protocol.CALL_SPAN,
            kind=Span.SPAN_KIND_CLIENT,
            trace_id=call.trace_id or digest[:16],
            span_id=digest[16:],
            start_time_unix_nano=call.start_unix_ns,
            end_time_unix_nano=call.end_unix_ns,
        )
        if call.error or call.outcome_known:
            span.status.code = Status.STATUS_CODE_ERROR if call.error else Status.STATUS_CODE_OK
        for key, value in attributes.items():
            set_attribute(span, key, value)
    return export
