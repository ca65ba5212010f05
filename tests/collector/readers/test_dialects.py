"""Each sender's spans, read directly and after the agent has scrubbed them."""

import base64

import pandas as pd
import pytest

from tailgauge.model.distribution import Distribution
from tailgauge_agent.relay.scrub import scrub
from tailgauge_agent.taps.gaps import GapHistogram, encoded_list
from tests.support.payloads import T0, export, other_span, read_spans, span

SECRET = "my prompt: the launch code"
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", "gen_ai.usage.output_tokens": 11}
SGLANG = {"module": "sglang::request", "rid": "abcdef12345", "gen_ai.response.model": "m"}
SGLANG_DONE = SGLANG | {
    "gen_ai.latency.time_to_first_token": 0.5,
    "gen_ai.latency.time_in_model_prefill": 0.49,
    "gen_ai.usage.completion_tokens": 11,
    "gen_ai.response.finish_reasons": '["stop"]',
}


def read(*spans, resource=None):
    """The requests as dicts. Scrubbing must change none of them, and leave no text."""
    plain, scrubbed = export(spans, resource), export(spans, resource)
    scrub(scrubbed)
    found = []
    for requests in (read_spans(one).requests() for one in (plain, scrubbed)):
        rows = requests.named().drop(columns="token_gap_seconds").to_dict("records")
        rows = [row | vars(requests.replicas[row["replica_id"]]) | {"model": row["model"]} for row in rows]
        found.append(
            [{key: None if pd.isna(value) is True else value for key, value in row.items()} for row in rows]
        )
    assert found[0] == found[1]
    assert SECRET.encode() not in scrubbed.SerializeToString()
    return found[0]


def event(name, second):
    text = [{"key": "content", "value": {"stringValue": SECRET}}]
    return {"name": name, "timeUnixNano": str(round((T0 + second) * 1e6) * 1000), "attributes": text}


def figures(row, *names):
    return [row[f"{name}_seconds"] and round(row[f"{name}_seconds"], 6) for name in names]


def test_tensorrts_minus_one_is_unknown():
    unknown = {f"gen_ai.latency.{name}": -1 for name in ("time_to_first_token", "time_in_queue")}

    [row] = read(other_span("llm_request", unknown | {"gen_ai.latency.e2e": 1.0, "gen_ai.request.id": 7}))

    assert (figures(row, "ttft", "queue", "tpot", "e2e"), row["request_id"]) == ([None, None, None, 1], "7")


@pytest.mark.parametrize(
    ("reason", "outcome", "role"),
    [
        ("length", "finished", None),
        ("timeout", "error", None),
        ("cancelled", "aborted", None),
        ("not_finished", "finished", "prefill"),
    ],
)
def test_finish_reasons(reason, outcome, role):
    [row] = read(span(extra={"gen_ai.response.finish_reasons": f'["{reason}"]'}))

    assert (row["outcome"], row["role"]) == (outcome, role)


def test_an_sglang_root_without_e2e_lasts_from_start_to_end_and_its_queue_is_no_prefill():
    root = other_span(" Req abcdef12", SGLANG_DONE, 0, 1.5)
    waiting = other_span("prefill_waiting", {}, 0.01, 0.31, within=root)

    [row] = read(root, waiting, other_span("prefill_forward", {}, 0.31, 0.5, within=root))

    assert figures(row, "e2e", "ttft", "tpot", "queue", "prefill") == [1.5, 0.5, 0.1, 0.3, 0.19]
    assert (row["vantage"], row["source"], row["model"]) == ("engine", None, "m")


@pytest.mark.parametrize(
    ("pairs", "outcome"),
    [
        (SGLANG | {"gen_ai.latency.e2e": 1.0}, "finished"),
        (SGLANG_DONE | {"gen_ai.response.finish_reasons": '["abort"]'}, "aborted"),
        ({"rid": "abcdef12345"}, "finished"),
    ],
)
def test_sglangs_aborts_and_its_oldest_roots(pairs, outcome):
    assert read(other_span(" Req abcdef12", pairs))[0]["outcome"] == outcome


def test_sglangs_bare_root_is_an_abort_only_if_it_reached_a_scheduler():
    waited, fanned_out = (other_span(" Req abcdef12", SGLANG | {"gen_ai.latency.e2e": 1.0}) for _ in range(2))
    thread = other_span("Scheduler [TP 0] (host:a | pid:7)", {}, within=waited)
    warm_up = other_span(
        " Req abcdef13",
        SGLANG_DONE | {"gen_ai.usage.completion_tokens": 0, "gen_ai.response.finish_reasons": '["length"]'},
    )

    rows = read(waited, fanned_out, thread, warm_up)

    assert [(row["outcome"], row["e2e_seconds"]) for row in rows] == [("aborted", None), ("finished", None)]


def test_a_retry_is_one_request_with_the_outer_time_and_a_chain_is_its_calls():
    timed = CHAT | {"gen_ai.response.time_to_first_chunk": 0.1}
    outer, chain = other_span("chat m", CHAT), other_span("chat m", CHAT, 2, 5)
    between = other_span("POST", {}, within=outer)
    tries = [
        other_span("chat m", CHAT | {"error.type": "429"}, 0, 0.1, between),
        other_span("chat m", timed, 0.5, 1, between),
    ]

    rows = read(
        outer, between, *tries, chain, *(other_span("chat m", timed, n, n + 1, chain) for n in (2, 3))
    )

    assert [(row["outcome"], *figures(row, "ttft", "e2e")) for row in rows] == [
        ("ok", 0.6, 1),
        *[("ok", 0.1, 1)] * 2,
    ]


def test_a_wrapper_in_a_later_batch_counts_only_for_a_failure_of_its_own():
    outers = [other_span("chat m", CHAT), other_span("chat m", CHAT | {"error.type": "Timeout"})]
    inners = [other_span("chat m", CHAT, within=one) for one in outers]

    frame = read_spans(export(inners), export(outers), export(outers)).requests().frame

    assert frame["outcome"].tolist() == ["ok", "ok", "error"]


def test_tritons_tree_is_one_request_named_for_its_ensemble():
    root = other_span("InferRequest", {}, 0, 2)
    ensemble = other_span("e", {"triton.model_name": "ensemble"}, 0, 2, within=root)
    model = other_span(
        "m", {"triton.model_name": "llm"}, 0, 2, within=ensemble, events=[event("QUEUE_START", 0.1)]
    )
    compute = other_span("compute", {}, 0.4, 2, within=model, events=[event("COMPUTE_START", 0.4)])

    [row] = read(compute, root, model, ensemble)

    assert (row["model"], figures(row, "e2e", "queue", "ttft", "tpot")) == ("ensemble", [2, 0.3, None, None])


def test_dynamos_strings_are_milliseconds():
    pairs = {
        "model": "m",
        "ttft_ms": "41.27",
        "avg_itl_ms": "9.5",
        "input_tokens": "12",
        "output_tokens": "30",
    }

    [row] = read(other_span("http-request", pairs), other_span("http-request", {"request_id": "health"}))

    assert (row["ttft_seconds"], row["tpot_seconds"], row["output_tokens"]) == (
        0.04127,
        pytest.approx(0.0095),
        30,
    )
    assert row["vantage"] == "gateway"


@pytest.mark.parametrize(
    ("pairs", "outcome"),
    [({"cancelled": "true"}, "aborted"), ({"error_kind": "Backend"}, "error"), ({}, "finished")],
)
def test_a_dynamo_workers_outcome(pairs, outcome):
    assert read(other_span("engine.generate", {"output_tokens": 5} | pairs))[0]["outcome"] == outcome


@pytest.mark.parametrize(
    ("name", "pairs", "more", "vantage"),
    [
        ("chat m", CHAT | {"gen_ai.response.time_to_first_chunk": 0.25}, {}, "client"),
        (
            "openai.chat",
            {
                "llm.request.type": "chat",
                "gen_ai.usage.completion_tokens": 11,
                "gen_ai.prompt.0.content": SECRET,
            },
            {"events": [event("llm.content.completion.chunk", second) for second in (0.25, 0.5)]},
            "client",
        ),
        (
            "ChatCompletion",
            {"openinference.span.kind": "LLM", "llm.token_count.completion": 11, "input.value": SECRET},
            {"events": [event("First Token Stream Event", 0.25)]},
            "client",
        ),
        (
            "litellm_request",
            {"gen_ai.usage.output_tokens": "11", "gen_ai.response.time_to_first_chunk": "0.25"},
            {},
            "gateway",
        ),
    ],
)
def test_clients_and_gateways(name, pairs, more, vantage):
    [row] = read(other_span(name, pairs, **more), resource={"host.name": "laptop"})

    assert figures(row, "ttft", "tpot", "e2e") == [0.25, 0.075, 1]
    assert (row["vantage"], row["outcome"], row["node"]) == (vantage, "ok", None)


def test_a_gateway_is_known_by_its_name_unless_it_says_otherwise():
    resources = [
        {"service.name": "ai-gateway"},
        {"service.name": "ai-gateway", "tailgauge.vantage": "client"},
    ]

    assert [read(other_span("chat m", CHAT), resource=one)[0]["vantage"] for one in resources] == [
        "gateway",
        "client",
    ]


@pytest.mark.parametrize(
    ("pairs", "more", "ttft"),
    [
        ({"gen_ai.response.time_to_first_chunk": 1.0, "gen_ai.usage.output_tokens": 30}, {}, 1),
        ({"gen_ai.response.time_to_first_chunk": 0.9998, "gen_ai.usage.output_tokens": 30}, {}, 0.9998),
        ({"gen_ai.response.time_to_first_chunk": 0.9, "gen_ai.request.stream": False}, {}, None),
        ({}, {"events": [event("gen_ai.content.completion.chunk", 0.5)], "droppedEventsCount": 40}, None),
    ],
)
def test_a_reply_whose_pace_was_not_seen_has_no_tpot(pairs, more, ttft):
    assert figures(read(other_span("chat m", CHAT | pairs, **more))[0], "ttft", "tpot") == [ttft, None]


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("redis get", {"gen_ai.request.model": "m"}),
        ("invoke_agent", CHAT | {"gen_ai.operation.name": "invoke_agent"}),
        ("chain", {"openinference.span.kind": "CHAIN", "llm.token_count.completion": 11}),
        ("raw_gen_ai_request", CHAT),
        ("litellm_request", CHAT | {"litellm.cache_hit": True}),
    ],
)
def test_what_used_no_model_is_no_request(name, pairs):
    assert read(other_span(name, pairs, 0, 0.002)) == []


def test_a_proxys_span_around_its_call_counts_only_where_it_stands_alone():
    refusal = {"gen_ai.request.model": "m", "error.type": "RateLimitError"}
    around = other_span("Received Proxy Server Request", refusal)
    inner = other_span("litellm_request", refusal | {"gen_ai.usage.input_tokens": 9}, within=around)

    rows = read(around, inner, other_span("Received Proxy Server Request", refusal))

    assert [(row["outcome"], row["prompt_tokens"]) for row in rows] == [
        ("rate_limited", 9),
        ("rate_limited", None),
    ]


def test_gaps_arrive_exact_or_within_half_a_percent():
    gaps = [0.0, 0.011, 0.013, 2.5]
    encodings = {
        "tailgauge.token_gap_seconds": encoded_list(gaps),
        "tailgauge.token_gap_histogram": GapHistogram(gaps).encoded(),
    }
    sent = export([other_span("tailgauge.request", {key: text}) for key, text in encodings.items()])
    scrub(sent)

    exact, histogram = read_spans(sent).requests().frame["token_gap_seconds"]

    assert exact.tolist() == gaps
    assert Distribution.of([histogram]).values == pytest.approx(gaps, rel=0.005)


@pytest.mark.parametrize("raw", [b"", b"12345", b"\xff\x7f\x01\x00\x00\x00", b"\x00" * 6])
def test_a_damaged_histogram_costs_only_the_gaps(raw):
    pairs = {"tailgauge.token_gap_histogram": base64.b64encode(raw).decode()}

    reader = read_spans(
        export([other_span("tailgauge.request", pairs), other_span("tailgauge.token_gaps", pairs)])
    )

    assert reader.requests().frame["token_gap_seconds"].tolist() == [None]
    assert [skip.faulty for skip in reader.skips] == [True]
