"""llmperf's `*_individual_responses.json`: an array of requests with no times and no ids."""

from collections.abc import Iterator, Sequence
from typing import Any

from tailgauge.readers.payloads import Payload
from tailgauge.readers.results import values
from tailgauge.readers.results.placing import in_turn, place
from tailgauge.readers.results.runs import Origin, read_run
from tailgauge_agent.taps.calls import Call


def is_response(item: dict[str, Any]) -> bool:
    return "error_code" in item and ("ttft_s" in item or "end_to_end_latency_s" in item)


def read_response(response: dict[str, Any]) -> Call:
    call = Call(0, prompt_tokens=values.count(response.get("number_input_tokens")))
    if response["error_code"] is not None:  # Its other figures are zeros or junk.
        call.http_status, call.error = values.failure(response.get("error_msg"), response["error_code"])
        return call
    # Its `inter_token_latency_s` includes the wait for the first token, so TPOT comes from these.
    call.e2e_seconds = values.seconds(response.get("end_to_end_latency_s"))
    call.ttft_seconds = values.seconds(response.get("ttft_s"))
    call.output_tokens = values.count(response.get("number_output_tokens"))
    return call


def read_llmperf(calls: Sequence[Call], origin: Origin) -> Iterator[Payload]:
    words = place(calls, in_turn(calls, 1, None), origin)
    yield origin.notice(f"its requests have no times, and were laid out one after another {words}")
    yield from read_run(calls, origin.name_run(None), origin, has_times=False)
