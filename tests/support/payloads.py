"""Spans and batches as senders write them."""

import gzip
import itertools
import json
from datetime import UTC, datetime

from tailgauge.readers.batches import BatchReader
from tailgauge.readers.spans import SpanReader
from tailgauge_agent.otlp.from_json import export_from_json
from tests.support.needs import ROOT

T0 = 1_790_000_400  # On a whole ten minutes.
CAPTURE_SPANS = ROOT / "examples/vllm-cpu/spans.otlp.jsonl.gz"
CAPTURE_SAMPLES = ROOT / "examples/vllm-cpu/samples.jsonl.gz"
CAPTURE_START = 1798173471.157

_numbers = itertools.count(1)
_KINDS = {bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}


def attributes(pairs):
    return [
        {"key": key, "value": {_KINDS[type(value)]: str(value) if type(value) is int else value}}
        for key, value in pairs.items()
        if value is not None
    ]


def vllm_attributes(ttft=0.2, tpot=0.02, tokens=11, prompt=100):
    decode = tpot * (tokens - 1)
    return {
        "gen_ai.latency.time_to_first_token": ttft,
        "gen_ai.latency.e2e": ttft + decode,
        "gen_ai.latency.time_in_queue": 0.0,
        "gen_ai.latency.time_in_model_prefill": ttft,
        "gen_ai.latency.time_in_model_decode": decode,
        "gen_ai.usage.prompt_tokens": prompt,
        "gen_ai.usage.completion_tokens": tokens,
    }


def span(end=T0, extra=None, fields=None, **sizes):
    pairs, number = vllm_attributes(**sizes), next(_numbers)
    end_ns = round(end * 1e6) * 1000
    return {
        "traceId": f"{number:032x}",
        "spanId": f"{number:016x}",
        "name": "llm_request",
        "kind": 2,
        "startTimeUnixNano": str(end_ns - round(pairs["gen_ai.latency.e2e"] * 1e9)),
        "endTimeUnixNano": str(end_ns),
        "attributes": attributes(pairs | (extra or {})),
    } | (fields or {})


def other_span(name, pairs, start=0, end=1, within=None, **fields):
    """Any sender's. Times count from T0, and `within` is its parent."""
    number = next(_numbers)
    return {
        "traceId": within["traceId"] if within else f"{number:032x}",
        "spanId": f"{number:016x}",
        "parentSpanId": within["spanId"] if within else "",
        "name": name,
        "startTimeUnixNano": str(round((T0 + start) * 1e6) * 1000),
        "endTimeUnixNano": str(round((T0 + end) * 1e6) * 1000),
        "attributes": attributes(pairs),
    } | fields


def document(spans, resource=None):
    declared = attributes({"service.name": "chat"} | (resource or {}))
    return {"resourceSpans": [{"resource": {"attributes": declared}, "scopeSpans": [{"spans": list(spans)}]}]}


def export(spans, resource=None):
    return export_from_json(document(spans, resource))


def batch(*series, node="gpu-07"):
    return {"version": 1, "node": node, "interval_ms": 1000, "series": list(series)}


def series(scope, source_id, seconds, labels=None, **values):
    """`seconds` count from T0. A value is a list, a constant, or a function of those seconds."""
    columns = {
        name: value if isinstance(value, list) else [value(s) if callable(value) else value for s in seconds]
        for name, value in values.items()
    }
    times = [round((T0 + second) * 1000) for second in seconds]
    return {"scope": scope, "id": source_id, "labels": labels or {}, "time_unix_ms": times, "values": columns}


def read_spans(*exports):
    reader = SpanReader()
    for one in exports:
        reader.read(one)
    return reader


def read_batches(*batches):
    reader = BatchReader()
    for one in batches:
        reader.read(one)
    return reader


def json_lines(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        return [json.loads(line) for line in lines]


def write_lines(path, documents):
    path.write_text("".join(json.dumps(one) + "\n" for one in documents))
    return path


def at(second):
    """So long after T0, in RFC 3339."""
    return datetime.fromtimestamp(T0 + second, UTC).isoformat().replace("+00:00", "Z")
