import json
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailgauge_agent.taps import events, streams
from tailgauge_agent.taps.streams import CUT_OFF, NO_REPLY, STREAM_ERROR, UNREADABLE, StreamTimer

SSE, NDJSON, JSON = "text/event-stream", "application/x-ndjson", "application/json"
DONE = b"data: [DONE]\n\n"


def sse(**event):
    return b"data: %b\n\n" % json.dumps(event, ensure_ascii=False).encode()


def delta(index=0, finish_reason=None, **fields):
    choice = {"index": index, "delta": fields, "finish_reason": finish_reason}
    return sse(id="chatcmpl-abcdef", model="m", choices=[choice])


def line(**event):
    return json.dumps(event).encode() + b"\n"


def timed(*reads, content_type=SSE, status=200):
    """The reads come at 1 s, 2 s and so on."""
    timer = StreamTimer(0, 5, content_type)
    for second, data in enumerate(reads, 1):
        timer.feed(data, second)
    return timer.finish(len(reads) + 1, status)


WORD = delta(content="é\u2028")
NEARLY_WORDS = [
    delta(content=""),
    delta(1, content="a"),
    delta(0, "stop", content="a"),
    delta(content="a", b="c"),
]
USAGE = {"prompt_tokens": 9, "completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 4}}
CHAT = [
    delta(role="assistant", content=""),
    WORD,
    b": ping\n\n",
    WORD,
    WORD,
    sse(choices=[], usage=USAGE),
    DONE,
]


def test_a_chat_stream_is_timed_by_its_chunks_with_content():
    call = timed(*CHAT)

    assert (call.ttft_seconds, call.gaps_seconds, call.decode_seconds, call.e2e_seconds) == (2, [2, 1], 3, 8)
    assert (call.prompt_tokens, call.output_tokens, call.cached_tokens) == (9, 6, 4)
    assert (call.model, call.request_id, call.error) == ("m", "chatcmpl-abcdef", None)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 200), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.sampled_from([SSE, "text/plain"]))
def test_where_the_network_cuts_makes_no_difference(size, ending, content_type):
    body = b"\xef\xbb\xbf" + b"".join(CHAT).replace(b"\n", ending)
    call = timed(*(body[at : at + size] for at in range(0, len(body), size)), content_type=content_type)

    assert (len(call.gaps_seconds), call.output_tokens, call.error) == (2, 6, None)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from([WORD, WORD * 2, WORD[:70], WORD[70:], *NEARLY_WORDS]), max_size=8))
def test_recognising_a_chunk_by_its_shape_agrees_with_parsing_it(reads):
    with mock.patch.object(events.Shape, "fits", return_value=False):
        expected = timed(WORD, *reads)

    assert timed(WORD, *reads) == expected


def test_chunks_of_one_shape_are_not_parsed_again():
    with mock.patch.object(events, "parsed", wraps=events.parsed) as parse:
        call = timed(WORD, delta(content='"a\\'), delta(content="b"))

    assert (parse.call_count, call.gaps_seconds) == (1, [1, 1])


def test_an_event_may_take_several_lines():
    event = [b'data: {"choices":\r', b'\ndata: [{"text": "a"}]}\r\n\r\n']

    assert timed(b"data: not JSON\n\n", *event, DONE).ttft_seconds == 3


@pytest.mark.parametrize(
    "chunk",
    [
        delta(reasoning="a"),
        delta(reasoning_content="a", content=None),
        delta(tool_calls=[{"function": {"name": "f"}}]),
        sse(choices=[{"text": "a"}]),
        sse(type="response.reasoning_text.delta", delta="a"),
        sse(content="a", stop=False),
        line(response="", thinking="a", done=False),
        line(message={"content": "", "thinking": "a"}, done=False),
        line(message={"tool_calls": [{}]}, done=False),
    ],
)
def test_reasoning_and_tool_calls_are_tokens(chunk):
    assert timed(delta(content="", tool_calls=[]), chunk).ttft_seconds == 2


def test_without_usage_the_tokens_are_unknown():
    timer = StreamTimer(0, 0, SSE)
    timer.feed(WORD * 3 + DONE, 1)

    assert (timer.finish(2, 200).output_tokens, timer.chunks) == (None, 3)


def test_ollama_gives_its_own_counts_and_its_colliding_ids_are_dropped():
    word, end = (
        line(response="a", done=False),
        line(response="", done=True, prompt_eval_count=7, eval_count=2),
    )
    call = timed(word, word, end.rstrip(), content_type=NDJSON)

    assert (call.gaps_seconds, call.prompt_tokens, call.output_tokens, call.error) == ([1], 7, 2, None)
    assert timed(sse(id="chatcmpl-42", choices=[]), DONE).request_id is None


def test_llama_cpps_prompt_count_gets_its_cached_tokens_back():
    call = timed(WORD, sse(choices=[], timings={"cache_n": 30, "prompt_n": 2, "predicted_n": 5}), DONE)

    assert (call.prompt_tokens, call.cached_tokens, call.output_tokens) == (32, 30, 5)


def test_the_responses_api_is_read():
    response = {
        "id": "resp_a1",
        "model": "m",
        "error": None,
        "usage": {"input_tokens": 3, "output_tokens": 2},
    }
    word = b"event: response.output_text.delta\n" + sse(type="response.output_text.delta", delta="a")
    call = timed(sse(type="response.created"), word, word, sse(type="response.completed", response=response))

    assert (call.ttft_seconds, call.output_tokens, call.request_id, call.error) == (2, 2, "resp_a1", None)


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"text": "a"}], "usage": USAGE},
        {"response": "a", "done": True, "eval_count": 6},
        {"object": "response", "usage": {"output_tokens": 6}},
    ],
)
def test_a_whole_body_has_tokens_but_no_first_token(reply):
    body = json.dumps(reply, indent=1).encode()
    call = timed(body[:9], body[9:], content_type=JSON)

    assert (call.output_tokens, call.e2e_seconds, call.error) == (6, 3, None)
    assert (call.ttft_seconds, call.gaps_seconds) == (None, [])


def test_choices_have_their_own_gaps_and_no_pooled_count():
    both = delta(0, content="a") + delta(1, content="b")
    call = timed(both, both, delta(0, "stop") + sse(choices=[], usage=USAGE))

    assert (call.gaps_seconds, call.output_tokens, call.error) == ([1, 1], None, CUT_OFF)


@pytest.mark.parametrize(
    ("body", "content_type", "status", "error"),
    [
        (WORD + delta(finish_reason="stop"), SSE, 200, None),
        (WORD, SSE, 200, CUT_OFF),
        (b"", SSE, 200, CUT_OFF),
        (WORD + sse(error={"message": "secret"}) + DONE, SSE, 200, STREAM_ERROR),
        (WORD + b"event: error\ndata: secret\n\n" + DONE, SSE, 200, STREAM_ERROR),
        (WORD + delta(finish_reason="abort") + DONE, SSE, 200, STREAM_ERROR),
        (sse(type="response.failed", response={}), SSE, 200, STREAM_ERROR),
        (line(error="secret"), NDJSON, 200, STREAM_ERROR),
        (b"<html>secret</html>", "text/html", 200, UNREADABLE),
        (line(status="ok"), JSON, 200, UNREADABLE),
        (line(error="secret"), JSON, 429, "429"),
        (b"", "", None, NO_REPLY),
    ],
)
def test_failures_get_a_kind_and_never_the_servers_words(body, content_type, status, error):
    call = timed(body, content_type=content_type, status=status)

    assert call.error == error
    assert "secret" not in repr(call)


def test_memory_is_bounded_and_an_overlong_event_costs_only_itself(monkeypatch):
    monkeypatch.setattr(events, "MOST_EVENT_BYTES", 10_000)
    monkeypatch.setattr(streams, "MOST_GAPS", 3)
    reads = [WORD, b"data: ", *[b"x" * 5000] * 400, b"\n\n", WORD * 9, DONE]
    tracemalloc.start()
    call = timed(*reads)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak_bytes < 500_000
    assert (len(call.gaps_seconds), call.error) == (2, None)


KEYS = "choices delta index text done message type response usage timings model id stop finish_reason"
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1.5, 10**30, float("nan"), "a", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(st.binary() | VALUES.map(lambda value: b"data: %b\n\n" % json.dumps(value).encode()), max_size=4)
)
def test_no_bytes_make_it_raise(reads):
    call = timed(b"data: " + b"[" * 5000 + b"\n\n", *reads)

    assert call.model in (None, "a")
    assert call.output_tokens in (None, 0)
