"""A click opens the request that was clicked, and the slowest include those that did not succeed."""

import pytest

from tailgauge_agent.taps.calls import Call, export_of
from tests.support.payloads import T0, span
from tests.support.scenes import troubled_node

TRACE_ID = "ab" * 16


def tap_calls(*calls):
    return export_of(calls, {"service.name": "chat", "tailgauge.source": "tap"}, "tap")


def call(second, e2e_seconds, error, ttft_seconds=None):
    return Call(round((T0 + second) * 1e9), e2e_seconds, ttft_seconds, error=error)


def opened(watch, row):
    return watch.page("request", id=row["trace_id"], span=row["span_key"])


def send_trace(watch, calls):
    """Its second call is the slow one."""
    fields = {"traceId": TRACE_ID}
    watch.send(
        [span(T0 + 20 + place, None, fields, ttft=9.0 if place == 1 else 0.1) for place in range(calls)]
    )


def test_a_click_on_the_slow_call_of_a_long_trace_opens_it(pages):
    watch = pages(now=T0 + 600)
    send_trace(watch, 25)
    slowest, *_, fastest = watch.page("slowest", 0, 600)["requests"]

    page = opened(watch, slowest)

    assert (page["request"]["ttft_seconds"], len(page["same_id"])) == (9.0, 24)
    assert opened(watch, fastest)["request"]["end"] == fastest["end"]
    listed = watch.http.get("/api/v1/requests", params={"id": TRACE_ID}).json()["requests"]
    assert [request["ttft_seconds"] for request in listed] == [9.0] + [0.1] * 24


def test_a_trace_beyond_the_limit_keeps_the_slowest_and_the_one_asked_for(pages, monkeypatch):
    monkeypatch.setattr("tailgauge.service.lookups._MAX_SPANS_EXPLAINED", 3)
    watch = pages(now=T0 + 600)
    send_trace(watch, 8)

    reply = watch.http.get("/api/v1/requests", params={"id": TRACE_ID}).json()

    assert (reply["requests"][0]["ttft_seconds"], reply["omitted_spans"]) == (9.0, 5)
    for row in watch.page("slowest", 0, 600)["requests"]:
        assert opened(watch, row)["request"]["end"] == row["end"]


def test_a_link_to_a_span_that_is_not_stored_opens_no_other(pages):
    watch = pages(now=T0 + 600)
    send_trace(watch, 2)

    assert (
        watch.http.get("/api/internal/pages/request", params={"id": TRACE_ID, "span": "7"}).status_code == 404
    )


@pytest.mark.parametrize("metric", ["e2e", "ttft"])
def test_the_slowest_include_failures_that_only_the_tap_saw(pages, metric):
    watch = pages(now=T0 + 600)
    watch.send([span(T0 + second) for second in range(30, 200)])
    watch.ingest.traces(tap_calls(call(100, 20, "aborted"), call(110, 12, "502"), call(120, 0.01, "429")))

    aborted, failed, third, *_ = watch.page("slowest", 0, 600, metric=metric)["requests"]

    assert [row["outcome"] for row in (aborted, failed, third)] == ["aborted", "error", "finished"]
    assert opened(watch, aborted)["request"]["summary"] == "It was aborted by its client after 20.0 s."
    request = opened(watch, failed)["request"]
    assert (request["http_status"], request["e2e_seconds"]) == (502, 12)
    assert request["summary"] == "It failed with HTTP 502 after 12.0 s."


def test_a_slow_call_that_failed_is_not_taken_for_a_view_of_a_fast_one_beside_it(pages):
    watch, in_trace = pages(now=T0 + 600), {"traceId": TRACE_ID}
    watch.send([span(T0 + 105, None, in_trace)])
    seen_at_tap = tap_calls(call(104.59, 0.42, None, 0.21), call(100, 20, "aborted"))
    for tap_span in seen_at_tap.resource_spans[0].scope_spans[0].spans:
        tap_span.trace_id = bytes.fromhex(TRACE_ID)
    watch.ingest.traces(seen_at_tap)

    aborted, fast = watch.http.get("/api/v1/requests", params={"id": TRACE_ID}).json()["requests"]

    assert (aborted["outcome"], [view["outcome"] for view in fast["views"]]) == ("aborted", ["ok"])


def test_an_incidents_worst_requests_begin_with_one_that_was_aborted(pages):
    watch = pages()
    watch.play([troubled_node(gpu_share_lost=0.35)], 600)
    watch.ingest.traces(tap_calls(call(340, 20, "aborted")))

    worst = watch.page("incident", id=1)["worst"]

    assert [(row["outcome"], row["e2e_seconds"]) for row in worst[:1]] == [("aborted", 20)]
    assert len(worst) == 10
