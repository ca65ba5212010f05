"""Finished requests as the spans that vLLM writes."""

import random

from tailgauge.simulator.arrivals import Request
from tailgauge.simulator.hardware import Model
from tailgauge.simulator.spec import NodeSpec
from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, ScopeSpans, Span, Status, set_attribute

_REJECTION_SECONDS = 0.002


class SpanWriter:
    def __init__(self, spec: NodeSpec, seed: str) -> None:
        self._spec = spec
        self._random = random.Random(f"spans:{seed}")
        self._tenant_weights = [1 / rank for rank in range(1, len(spec.tenants) + 1)]
        self._gpus = " ".join(map(spec.gpu_uuid, range(spec.hardware.local_gpus)))

    def open(self, export: Export, model: Model) -> ScopeSpans:
        """Adds the resource of one engine process."""
        resource_spans = export.resource_spans.add()
        declared = {
            "service.name": self._spec.deployment,
            "host.name": self._spec.node,
            protocol.GPUS_KEY: self._gpus,
            protocol.REPLICA_KEY: self._spec.node,
            protocol.MODEL_KEY: model.name,
            protocol.SIMULATED_KEY: "true",
        }
        for key, value in declared.items():
            set_attribute(resource_spans.resource, key, value)
        return resource_spans.scope_spans.add()

    def write(self, scope: ScopeSpans, request: Request) -> None:
        spec, draw = self._spec, self._random
        if request.aborted or draw.random() >= spec.trace_sampling_ratio:
            return
        span = scope.spans.add()
        span.trace_id, span.span_id = draw.randbytes(16), draw.randbytes(8)
        span.name, span.kind = protocol.VLLM_REQUEST_SPAN, Span.SPAN_KIND_SERVER
        end = request.arrival + _REJECTION_SECONDS if request.rejected else request.end
        span.start_time_unix_nano, span.end_time_unix_nano = int(request.arrival * 1e9), int(end * 1e9)
        if request.rejected:
            span.status.code = Status.STATUS_CODE_ERROR
            set_attribute(span, "error.type", str(spec.rejection_http_status))
            set_attribute(span, "http.response.status_code", spec.rejection_http_status)
        else:
            self._measure(span, request)
        if spec.tenants:
            set_attribute(span, protocol.TENANT_KEY, draw.choices(spec.tenants, self._tenant_weights)[0])
        if spec.request_ids:
            set_attribute(span, "gen_ai.request.id", f"chatcmpl-{draw.randbytes(16).hex()}")

    def _measure(self, span: Span, request: Request) -> None:
        latencies = {
            "e2e": request.end - request.arrival,
            "time_to_first_token": request.first_token - request.arrival,
            "time_in_queue": request.scheduled - request.arrival,
            "time_in_model_prefill": request.first_token - request.scheduled,
            "time_in_model_decode": request.end - request.first_token,
        }
        for name, seconds in latencies.items():
            span.attributes.add(key=f"gen_ai.latency.{name}").value.double_value = seconds
        span.attributes.add(key="gen_ai.usage.prompt_tokens").value.int_value = request.prompt_tokens
        span.attributes.add(key="gen_ai.usage.completion_tokens").value.int_value = request.output_tokens
        if self._spec.cached_tokens_on_spans:
            set_attribute(span, "gen_ai.usage.cache_read.input_tokens", request.cached_tokens)
