"""Requests and samples written back in the formats that they arrived in."""

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tailgauge.model.failures import Failure
from tailgauge.model.requests import Outcome, Replica, span_key
from tailgauge.model.samples import Series
from tailgauge_agent import protocol

_SPANS_PER_LINE = 200
_SECONDS = {
    "e2e_seconds": "gen_ai.latency.e2e",
    "ttft_seconds": "gen_ai.latency.time_to_first_token",
    "queue_seconds": "gen_ai.latency.time_in_queue",
    "prefill_seconds": "gen_ai.latency.time_in_model_prefill",
    "decode_seconds": "gen_ai.latency.time_in_model_decode",
}
_COUNTS = {
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "output_tokens": "gen_ai.usage.completion_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
}
_TEXTS = {"request_id": "gen_ai.request.id", "model": "gen_ai.response.model", "tenant": protocol.TENANT_KEY}
_STATUS_CODES = {
    Outcome.FINISHED: 0,
    Outcome.OK: 1,
    Outcome.ERROR: 2,
    Outcome.RATE_LIMITED: 2,
    Outcome.ABORTED: 2,
}


def span_lines(replica: Replica, requests: pd.DataFrame) -> bytes:
    declared = {
        protocol.DEPLOYMENT_KEY: replica.deployment,
        protocol.NODE_KEYS[-1]: replica.node,
        protocol.GPUS_KEY: " ".join(replica.gpus) or None,
        protocol.REPLICA_KEY: replica.name,
        protocol.INSTANCE_KEY: replica.instance,
        protocol.SIMULATED_KEY: "true" if replica.simulated else None,
        protocol.POD_KEY: replica.pod,
        protocol.POD_UID_KEY: replica.pod_uid,
        protocol.NAMESPACE_KEY: replica.namespace,
        protocol.SOURCE_KEY: replica.source,
        protocol.VANTAGE_KEY: replica.source and replica.vantage.value,
    }
    name = protocol.CALL_SPAN if replica.source else protocol.VLLM_REQUEST_SPAN
    spans = [_span(name, row) for row in requests.sort_values("end_unix_us").to_dict("records")]
    resource = {"attributes": _attributes(declared)}
    return _lines(
        {
            "resourceSpans": [
                {"resource": resource, "scopeSpans": [{"spans": spans[first : first + _SPANS_PER_LINE]}]}
            ]
        }
        for first in range(0, len(spans), _SPANS_PER_LINE)
    )


def sample_lines(all_series: Sequence[Series]) -> bytes:
    return _lines(
        batch for series in sorted(all_series, key=lambda one: one.key[:3]) for batch in _batches(series)
    )


def _span(span_name: str, row: Mapping[Hashable, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {key: float(row[name]) for name, key in _SECONDS.items() if pd.notna(row[name])}
    values |= {key: int(row[name]) for name, key in _COUNTS.items() if pd.notna(row[name])}
    values |= {key: row[name] for name, key in _TEXTS.items() if pd.notna(row[name])}
    if row["outcome"] == Outcome.RATE_LIMITED:
        values["http.response.status_code"] = 429
    if row["outcome"] == Outcome.ABORTED:
        values["error.type"] = protocol.ABORTED
    if pd.notna(row["failure"]):
        failure = Failure.from_code(row["failure"])
        values["http.response.status_code"] = failure.http_status
        values["error.type"] = failure.error and failure.error.value
    if (
        row["tpot_seconds"] > 0 and row["decode_seconds"] > 0 and row["output_tokens"] > 0
    ):  # One span can stand for several sequences.
        sequences = round(row["output_tokens"] / (row["decode_seconds"] / row["tpot_seconds"] + 1))
        values |= {"gen_ai.usage.num_sequences": sequences} if sequences > 1 else {}
    end_ns = int(row["end_unix_us"]) * 1000
    length_seconds = np.nan_to_num(np.fmax(row["duration_seconds"], row["e2e_seconds"]))
    return {
        "traceId": row["trace_id"].hex(),
        "spanId": span_key(row["trace_id"], int(row["span_key"]).to_bytes(8, signed=True))
        .to_bytes(8, signed=True)
        .hex(),
        "name": span_name,
        "startTimeUnixNano": str(end_ns - round(length_seconds * 1e9)),
        "endTimeUnixNano": str(end_ns),
        "attributes": _attributes(values),
        "status": {"code": _STATUS_CODES[row["outcome"]]},
    }


def _attributes(values: Mapping[str, str | float | None]) -> list[dict[str, Any]]:
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue"}
    return [
        {"key": key, "value": {kinds[type(value)]: value}}
        for key, value in values.items()
        if value is not None
    ]


def _batches(series: Series) -> Iterator[dict[str, Any]]:
    for interval_ms in np.unique(series.samples.interval_ms).tolist():
        samples = series.samples[series.samples.interval_ms == interval_ms]
        # Going through text gives the shortest decimal that reads back as the same float32.
        values = {
            name: [None if text == "nan" else float(text) for text in column.astype(str)]
            for name, column in sorted(samples.values.items())
        }
        identity = {"scope": series.key.scope, "id": series.key.id, "labels": dict(series.labels)}
        entry = identity | {"time_unix_ms": samples.time_unix_ms.tolist(), "values": values}
        yield {
            "version": protocol.BATCH_VERSION,
            "node": series.key.node,
            "interval_ms": interval_ms,
            "series": [entry],
        }


def _lines(documents: Iterator[dict[str, Any]]) -> bytes:
    return "".join(
        json.dumps(document, separators=(",", ":"), sort_keys=True) + "\n" for document in documents
    ).encode()
