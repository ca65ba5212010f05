"""Traffic that is laid out by the minute, for tests of what a verdict may rest on."""

import itertools

import numpy as np

from tests.support.compliance import unix
from tests.support.payloads import T0, batch, export, series, span

MONDAY = unix("2026-09-14T00:00Z")  # Of week 2026-W38.
HOUR, DAY = 60, 1440  # In minutes.

CONTRACT = """
[[objective]]
name = "first-token"
kind = "latency"
metric = "ttft"
limit = "1s"
contractual = true
period = "week"
credits = [{ below_percent = 99, credit_percent = 10 }, { below_percent = 90, credit_percent = 25 }]
"""

_trace_numbers = itertools.count(2**100)


def minutes(start=0, end=DAY, every=1.0, without=()):
    """Evenly spaced times, in minutes from `MONDAY`, except in the (start, end) pairs of `without`."""
    times = np.arange(start, end, every)
    for first, last in without:
        times = times[(times < first) | (times >= last)]
    return times


def traffic(times, deployment="chat", tenant=None, source=None, fields=None, model=None, **sizes):
    """One request at each time. With a `source` such as "tap" or "canary", they are seen from the client."""
    names = {"tailgauge.tenant": tenant, "gen_ai.request.model": model}
    fields = (fields or {}) | ({"name": "tailgauge.request"} if source else {})
    resource = {"tailgauge.deployment": deployment, "tailgauge.source": source, "host.name": "gpu-07"}
    payload = export([span(MONDAY + 0.5, names, fields, **sizes)], resource)
    # Copying one span is far quicker than parsing each from JSON.
    spans = payload.resource_spans[0].scope_spans[0].spans
    template = spans.pop()
    for minute in times:
        spans.append(template)
        spans[-1].trace_id = next(_trace_numbers).to_bytes(16)
        spans[-1].start_time_unix_nano += round(60e3 * minute) * 10**6
        spans[-1].end_time_unix_nano += round(60e3 * minute) * 10**6
    return payload


def agent_samples(start, end, scope="engine", **values):
    """An agent's readings of the deployment chat, every 20 seconds."""
    seconds = range(MONDAY - T0 + 60 * start + 20, MONDAY - T0 + 60 * end + 1, 20)
    return batch(series(scope, "0", seconds, {"deployment": "chat"}, **values)) | {"interval_ms": 20_000}


def rfc3339(minute):
    return f"{np.datetime64(MONDAY + 60 * minute, 's')}Z"


def deliver(watch, *payloads):
    for payload in payloads:
        (watch.ingest.samples if isinstance(payload, dict) else watch.ingest.traces)(payload)


def get_report(watch, start=0, end=DAY, http=None, **parameters):
    wanted = {"from": rfc3339(start), "to": rfc3339(end)} | parameters
    return (http or watch.http).get("/api/v1/report", params=wanted).raise_for_status().json()


def rows_of(document, objective="first-token"):
    return [row for row in document["objectives"] if row["objective"] == objective]
