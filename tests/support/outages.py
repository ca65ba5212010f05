"""Requests as a tap, a gateway or an engine reports them during an outage."""

import itertools

from tests.support.payloads import T0, other_span, span

UNREACHABLE = {"http.response.status_code": 502, "error.type": "upstream_unreachable"}
TAP = {"tailgauge.source": "tap", "tailgauge.vantage": "gateway", "tailgauge.deployment": "chat"}
GATEWAY = {"service.name": "gateway", "tailgauge.deployment": "chat"}

_STATUS_OK, _STATUS_ERROR = {"code": 1}, {"code": 2}


def seconds(start, end, per_second=1.0):
    """When requests end, counting from T0."""
    return [start + number / per_second for number in range(round((end - start) * per_second))]


def tap_span(second, failure=None, ttft=0.2, **extra):
    pairs = {"gen_ai.request.model": "llama"} | extra
    if failure is not None:
        pairs |= {"gen_ai.latency.e2e": 0.002} | failure
        return other_span("tailgauge.request", pairs, second - 0.002, second, status=_STATUS_ERROR)
    pairs |= {"http.response.status_code": 200}
    return span(T0 + second, pairs, {"name": "tailgauge.request", "status": _STATUS_OK}, ttft=ttft)


def gateway_span(second, failure=None, **extra):
    pairs = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "llama"} | extra | (failure or {})
    status = _STATUS_OK if failure is None else _STATUS_ERROR
    return other_span(
        "chat llama", pairs, second - (0.4 if failure is None else 0.004), second, kind=2, status=status
    )


def engine_span(second, failure=None):
    return span(T0 + second, failure, {} if failure is None else {"status": _STATUS_ERROR})


def traffic(times, start, end, failure=UNREACHABLE, every=1, make=tap_span, **extra):
    """Spans in which, from `start` to `end`, one of `every` requests fails."""
    turns = itertools.count()
    return [
        make(second, failure if start <= second < end and next(turns) % every == 0 else None, **extra)
        for second in times
    ]
