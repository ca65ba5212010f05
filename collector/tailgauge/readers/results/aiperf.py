"""AIPerf's `profile_export.jsonl`: a request a line, with today's field names or those of October 2025."""

from typing import Any

from tailgauge.model.skips import Skip
from tailgauge.readers.payloads import BAD_LINE
from tailgauge.readers.results import values
from tailgauge.readers.results.placing import plausible_ns
from tailgauge.readers.results.runs import WARM_UP
from tailgauge.readers.results.values import inside
from tailgauge_agent import protocol
from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.taps.calls import Call


def is_record(item: dict[str, Any]) -> bool:
    metadata = item.get("metadata")
    stamps = ("request_start_ns", "timestamp_ns")
    return "metrics" in item and isinstance(metadata, dict) and any(key in metadata for key in stamps)


def read_record(record: dict[str, Any], where: str) -> Call | Skip:
    metadata, metrics = record["metadata"], record["metrics"]
    if (metadata.get("benchmark_phase") or metadata.get("credit_phase") or "profiling") != "profiling":
        return Skip(WARM_UP, where, faulty=False)
    stamp = metadata.get("request_start_ns") or metadata.get("timestamp_ns")
    if not (start_ns := plausible_ns(values.number(stamp))):
        return Skip(BAD_LINE, f"{where}: its start is not a time in nanoseconds since 1970")
    # Reasoning tokens are in this count, as they are in the gaps. They are not in `output_token_count`.
    tokens = values.count(inside(metrics, "output_sequence_length", "value"))
    tpot = values.seconds(*_timed(metrics, "inter_token_latency"))
    call = Call(
        start_ns,
        e2e_seconds=values.seconds(*_timed(metrics, "request_latency")),
        ttft_seconds=values.seconds(*_timed(metrics, "time_to_first_token", "ttft")),
        decode_seconds=tpot * (tokens - 1) if tpot and tokens else None,
        gaps_seconds=values.gaps_seconds(*_timed(metrics, "inter_chunk_latency")),
        prompt_tokens=values.count(inside(metrics, "input_sequence_length", "value")),
        output_tokens=tokens,
        request_id=values.text(metadata.get("x_request_id")),
    )
    if error := record.get("error"):
        call.http_status, call.error = values.failure(inside(error, "type"), inside(error, "code"))
    if metadata.get("was_cancelled") is True:
        call.error = protocol.ABORTED
    if call.error and not call.e2e_seconds and (end_ns := values.number(metadata.get("request_end_ns"))):
        call.e2e_seconds = values.seconds(end_ns - start_ns, values.UNIT_SECONDS["ns"])
    return call


def _timed(metrics: object, *names: str) -> tuple[object, float]:
    """A metric's value, and its unit in seconds."""
    for name in names:
        if (value := inside(metrics, name, "value")) is not None:
            unit = str(inside(metrics, name, "unit")).replace("sec", "s")
            if unit not in values.UNIT_SECONDS:
                raise BadPayloadError(f"its {name} has no unit of time")
            return value, values.UNIT_SECONDS[unit]
    return None, 1.0
