"""Which benchmark wrote a JSON object, told from its keys."""

from collections.abc import Iterator
from typing import Any

from tailgauge.model.certificates import CERTIFICATE_KEY
from tailgauge.model.skips import Skip
from tailgauge.readers.payloads import SUMMARY_ONLY, Payload
from tailgauge.readers.results import aiperf, llmperf
from tailgauge.readers.results.certificate import read_certificate
from tailgauge.readers.results.guidellm import read_guidellm
from tailgauge.readers.results.runs import Origin, read_run
from tailgauge.readers.results.values import inside, listed
from tailgauge.readers.results.vllm_bench import VllmRuns
from tailgauge_agent import protocol
from tailgauge_agent.errors import BadPayloadError
from tailgauge_agent.otlp.messages import Export, set_attribute
from tailgauge_agent.taps.calls import Call

AIPERF_SUMMARY = "is AIPerf's summary, without single requests; give the profile_export.jsonl beside it"


class Results:
    """The benchmark results in one file."""

    def __init__(self, origin: Origin) -> None:
        self.origin, self._vllm = origin, VllmRuns(origin)
        self._aiperf_calls: list[Call] = []
        self._llmperf_calls: list[Call] = []

    def read(self, item: dict[str, Any], where: str) -> Iterator[Payload]:
        """Raises if no benchmark wrote it. An object that is one request waits for `finish`."""
        if CERTIFICATE_KEY in item:
            yield from self._read_certificate(item, where)
        elif "ttfts" in item:
            yield from self._vllm.read(item, where)
        elif any(inside(level, "requests") is not None for level in listed(item.get("benchmarks"))):
            yield from read_guidellm(item, where, self.origin)
        elif aiperf.is_record(item):
            if isinstance(read := aiperf.read_record(item, where), Skip):
                yield read
            else:
                self._aiperf_calls.append(read)
        elif llmperf.is_response(item):
            self._llmperf_calls.append(llmperf.read_response(item))
        elif words := _as_summary(item):
            yield Skip(SUMMARY_ONLY, f"{where} {words}")
        else:
            raise BadPayloadError("it is JSON of no kind that is known")

    def _read_certificate(self, item: dict[str, Any], where: str) -> Iterator[Payload]:
        for payload in read_certificate(item, where):
            if isinstance(payload, Export) and (deployment := self.origin.facts.deployment):
                self.origin.runs[where] += 1
                for resource_spans in payload.resource_spans:
                    set_attribute(resource_spans.resource, protocol.DEPLOYMENT_KEY, deployment)
            yield payload

    def finish(self) -> Iterator[Payload]:
        origin = self.origin
        if self._aiperf_calls:
            yield from read_run(self._aiperf_calls, origin.name_run(None), origin)
        if self._llmperf_calls:
            yield from llmperf.read_llmperf(self._llmperf_calls, origin)
        if origin.facts.deployment and origin.runs.total() > 1:
            yield origin.notice(
                f"--deployment pools its {origin.runs.total()} runs; without it they stay apart"
            )


def _as_summary(item: dict[str, Any]) -> str | None:
    if {"completed", "duration", "request_throughput"} <= item.keys():
        return "is vLLM's summary, without single requests; run `vllm bench serve` with --save-detailed too"
    if any(key.startswith("results_ttft_s") or key == "results_number_errors" for key in item):
        return "is llmperf's summary, without single requests; give the *_individual_responses.json beside it"
    metrics = ("request_latency", "request_count", "error_request_count")
    if any(inside(holder, name, "unit") for holder in (item, item.get("records")) for name in metrics):
        return AIPERF_SUMMARY
    return None
