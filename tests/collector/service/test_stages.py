"""The spans of one request may reach different collectors, in any order, and any number of times."""

from contextlib import nullcontext
from itertools import permutations

import pytest

from tailgauge.model.times import HOUR_US, SECOND_US
from tailgauge.service import ingest
from tailgauge.service.metrics import Metrics
from tailgauge.store.stages import forget_stages
from tailgauge_agent.errors import UnavailableError
from tests.support.payloads import export, other_span, read_spans

CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", "gen_ai.usage.output_tokens": 11}
SGLANG = {"module": "sglang::request", "gen_ai.latency.time_to_first_token": 0.5}


def call(within=None, **more):
    return other_span("chat m", CHAT | more, within=within)


def wrapped():
    return [[outer := call()], [call(outer)]]


def wrapped_twice():
    return [[outer := call()], [middle := call(outer), call(middle)]]


def client_span_with_the_outer():
    return [[outer := call(), post := other_span("POST", {}, within=outer)], [call(post)]]


def client_span_with_the_inner():
    return [[outer := call()], [post := other_span("POST", {}, within=outer), call(post)]]


def together_and_apart():
    return [[outer := call(), inner := call(outer)], [outer], [inner]]


def chain():
    return [[outer := call()], [call(outer)], [call(outer)], [call(outer)]]


def chain_cut_in_two():
    return [[outer := call(), call(outer)], [call(outer)]]


def siblings():
    root = other_span("GET /", {})
    return [[root, call(root)], [call(root)]]


SHAPES = {
    wrapped: 1,
    wrapped_twice: 1,
    client_span_with_the_outer: 1,
    client_span_with_the_inner: 1,
    together_and_apart: 1,
    chain: 3,
    chain_cut_in_two: 2,
    siblings: 2,
}


@pytest.fixture
def send(database):
    """Each batch goes to a collector that has seen no other."""
    return lambda spans: ingest.Ingest(database, Metrics()).traces(export(spans))


@pytest.mark.parametrize("shape", SHAPES)
def test_no_order_of_batches_and_no_replay_changes_the_count(shape):
    for batches in permutations(shape()):
        reader = read_spans(*map(export, [*batches, *batches[::-1]]))

        assert len(reader.arrivals()) == SHAPES[shape]


def test_spans_that_are_each_others_parents_spoil_no_batch():
    inner = call(outer := call(**{"error.type": "Timeout"}))
    outer["parentSpanId"] = inner["spanId"]

    assert len(read_spans(export([outer, inner])).arrivals()) == 2


def test_collectors_agree_through_the_database(send, sql):
    counts = {}
    for shape, step in ((shape, step) for shape in SHAPES for step in (1, -1)):
        batches = shape()[::step]
        for spans in (*batches, *batches):
            send(spans)
        trace_id = batches[0][0]["traceId"]
        [(counts[shape, step],)] = sql(f"SELECT count(*) FROM requests WHERE trace_id = '{trace_id}'")

    assert counts == {(shape, step): SHAPES[shape] for shape, step in counts}


@pytest.mark.parametrize("step", [1, -1])
def test_of_a_wrapper_and_its_call_at_the_same_moment_one_is_sent_again(send, sql, monkeypatch, step):
    (slow, fast), save = wrapped()[::step], ingest.save_requests

    def overtaken(*arguments):
        monkeypatch.undo()
        send(fast)
        return save(*arguments)

    # A second ingest on this thread would lose the first one's turn, and slow every later test.
    monkeypatch.setattr(ingest, "taking_turns", nullcontext)
    monkeypatch.setattr(ingest, "save_requests", overtaken)
    with pytest.raises(UnavailableError, match="send it again"):
        send(slow)
    send(slow)

    assert sql("SELECT count(*) FROM requests") == [(1,)]


def test_a_call_is_not_stored_without_the_note_that_it_was_counted(send, sql):
    outer, inner = wrapped()
    sql("ALTER TABLE stages ADD CONSTRAINT broken CHECK (false)")
    with pytest.raises(UnavailableError):
        send(inner)
    sql("ALTER TABLE stages DROP CONSTRAINT broken")

    send(outer)
    send(inner)

    assert sql("SELECT count(*) FROM requests") == [(1,)]


def test_a_stage_waits_once_for_its_request_and_for_an_hour(send, sql, database):
    root = other_span(" Req abcdef12", SGLANG, 0, 1.5)
    waiting = other_span("prefill_waiting", {}, 0.125, 0.375, within=root)
    for spans in ([waiting], [waiting], [root]):
        send(spans)

    def kept_after(wait_us):
        with database.transaction() as connection:
            forget_stages(connection, ingest.now_us() + wait_us)
        return sql(f"SELECT count(*) FROM stages WHERE stage LIKE '[\"{waiting['spanId']}%'")[0][0]

    assert sql("SELECT queue_seconds FROM requests") == [(0.25,)]
    assert (kept_after(HOUR_US // 2), kept_after(HOUR_US + SECOND_US)) == (1, 0)
