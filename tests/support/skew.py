"""Spans and samples as they would be from a machine whose clock is off."""

import copy

from tailgauge_agent.otlp.messages import Export, scalars, set_attribute, spans_of
from tailgauge_agent.taps.calls import Call, export_of


def skewed_spans(export, seconds):
    export = copy.deepcopy(export)
    for resource_spans in export.resource_spans:
        for span in spans_of(resource_spans):
            span.start_time_unix_nano += round(seconds * 1e9)
            span.end_time_unix_nano += round(seconds * 1e9)
    return export


def skewed_samples(batch, seconds):
    """With the offset that the node's agent would report."""
    batch = copy.deepcopy(batch)
    for series in batch["series"]:
        series["time_unix_ms"] = [time_ms + round(seconds * 1000) for time_ms in series["time_unix_ms"]]
        if series["scope"] == "host":
            series["values"]["clock_offset_seconds"] = [seconds] * len(series["time_unix_ms"])
    return batch


def as_gateway(export, host="gateway-1"):
    """An engine's requests as a gateway with the GenAI conventions tells of them."""
    gateway = Export()
    for resource_spans in export.resource_spans:
        added = gateway.resource_spans.add()
        set_attribute(added.resource, "service.name", "chat")
        set_attribute(added.resource, "host.name", host)
        spans = added.scope_spans.add().spans
        for span in spans_of(resource_spans):
            figures = scalars(span.attributes)
            call = spans.add(
                name="chat",
                kind=span.SPAN_KIND_SERVER,
                trace_id=span.trace_id,
                span_id=span.span_id,
                start_time_unix_nano=span.end_time_unix_nano - round(figures["gen_ai.latency.e2e"] * 1e9),
                end_time_unix_nano=span.end_time_unix_nano,
            )
            call.attributes.add(key="gen_ai.operation.name").value.string_value = "chat"
            first_chunk = call.attributes.add(key="gen_ai.response.time_to_first_chunk")
            first_chunk.value.double_value = figures["gen_ai.latency.time_to_first_token"]
            for ours, theirs in (("input", "prompt"), ("output", "completion")):
                tokens = call.attributes.add(key=f"gen_ai.usage.{ours}_tokens")
                tokens.value.int_value = figures[f"gen_ai.usage.{theirs}_tokens"]
    return gateway


def as_tap(export):
    """An engine's requests as a tap on its node tells of them."""
    calls = []
    for span in (span for resource_spans in export.resource_spans for span in spans_of(resource_spans)):
        figures = scalars(span.attributes)
        e2e, ttft = figures["gen_ai.latency.e2e"], figures["gen_ai.latency.time_to_first_token"]
        prompt, output = (figures[f"gen_ai.usage.{name}_tokens"] for name in ("prompt", "completion"))
        start_ns = span.end_time_unix_nano - round(e2e * 1e9)
        calls.append(Call(start_ns, e2e, ttft, e2e - ttft, prompt_tokens=prompt, output_tokens=output))
    return export_of(calls, {"service.name": "chat", "host.name": "gpu-07"}, "tap")
