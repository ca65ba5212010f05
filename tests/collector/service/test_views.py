"""Views and legs of the same requests, and token gaps: the same from files and from the collector."""

from types import SimpleNamespace

import pytest

from tailgauge.analysis.joins import joined
from tailgauge.analysis.recording import analyze, explain_recorded
from tailgauge.analysis.sla.recorded import judge_recorded
from tailgauge.config.loading import load_config
from tailgauge.model.times import PLAUSIBLE
from tailgauge.readers.bundles import read_bundle
from tailgauge.service import lookups, queries
from tailgauge.service.evidence import evidence_bundle
from tailgauge.service.standings import standings
from tailgauge_agent.taps.calls import Call, export_of
from tailgauge_agent.taps.gaps import GapHistogram
from tests.support.compliance import FIRST_TOKEN, write_config
from tests.support.payloads import T0, export, other_span, read_batches, read_spans, span
from tests.support.scenes import scene

CONFIG = (
    FIRST_TOKEN
    + '[[objective]]\nname = "up"\nkind = "availability"\ndeployment = "chat"\ntarget_percent = 99'
)
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", "gen_ai.usage.output_tokens": 11}


@pytest.fixture(params=["files", "collector"])
def seen(request, tmp_path, start):
    """Each export arrives alone, and all of them twice."""

    def from_files(*exports):
        requests = joined(read_spans(*exports, *exports).requests())
        terms = load_config(write_config(tmp_path, CONFIG)).terms
        return (
            analyze(requests, [], []),
            judge_recorded(terms, requests, []),
            lambda given: explain_recorded(given, requests, []),
        )

    def from_collector(*exports):
        watch = start(CONFIG, T0 + 900)
        for one in exports:
            watch.ingest.traces(one)
            watch.analyse()
            watch.run("counting")
        for one in exports:
            watch.ingest.traces(one)
        watch.analyse()
        assert watch.metrics.registry.get_sample_value("tailgauge_analyses_total", {"result": "failed"}) == 0
        database = watch.database
        summary, rolled_up = (queries.summary(database, PLAUSIBLE, None, most) for most in (10**6, 0))
        assert [(one.requests, one.errors, one.jitter.verdict) for one in rolled_up.deployments] == [
            (one.requests, one.errors, one.jitter.verdict) for one in summary.deployments
        ]
        return (
            summary,
            standings(database, watch.now_us()).objectives,
            lambda given: lookups.explain_requests(database, given),
        )

    def see(*exports):
        summary, judged, explain = (from_files if request.param == "files" else from_collector)(*exports)
        return SimpleNamespace(
            deployments={one.name: one for one in summary.deployments},
            incidents=summary.incidents,
            standing=lambda name: next(
                one for one in judged if (one.objective, one.deployment) == (name, "chat")
            ),
            explain=lambda given: explain(given).requests,
        )

    return see


def engine_spans(count=120, **sizes):
    """Each lasts 0.4 s by default."""
    return [span(T0 + n + 0.5, **sizes) for n in range(count)]


def around(spans, ttft, pairs=CHAT, name="chat m"):
    timed = pairs | {"gen_ai.response.time_to_first_chunk": ttft}
    return [other_span(name, timed, n, n + 0.6, within=one) for n, one in enumerate(spans)]


@pytest.mark.parametrize("engine_first", [True, False])
def test_three_views_are_one_deployment_counted_once_with_the_gateways_refusals(seen, engine_first):
    inner = engine_spans()
    refused = [
        other_span("chat m", CHAT | {"error.type": "429"}, 60 + n / 10, 60.1 + n / 10) for n in range(40)
    ]
    exports = [
        export(inner),
        export(around(inner, 0.3) + refused, {"service.name": "litellm"}),
        export(around(inner[:110], 0.35), {"service.name": "app"}),
    ]

    found = seen(*(exports if engine_first else exports[::-1]))

    [(name, chat)] = found.deployments.items()
    assert (name, chat.vantage, chat.requests, chat.errors, chat.ttft_seconds.p99) == (
        "chat",
        "gateway",
        160,
        40,
        0.3,
    )
    assert [(one.vantage, one.requests, one.ttft_seconds.p99) for one in chat.views] == [
        ("engine", 120, 0.2),
        ("client", 110, 0.35),
    ]
    assert (found.standing("up").verdict, found.standing("up").total) == ("breached", 160)
    assert [one.cause for one in found.incidents] == ["rate_limited"]
    [explained] = found.explain(inner[5]["traceId"])
    assert [(one.vantage, one.ttft_seconds) for one in (explained, *explained.views)] == [
        ("engine", 0.2),
        ("gateway", 0.3),
        ("client", 0.35),
    ]


def test_a_gateway_can_show_availability_and_one_without_ttft_leaves_that_to_the_engine(seen):
    inner = engine_spans()

    found = seen(export(inner), export(around(inner, None), {"service.name": "litellm"}))

    assert [(one.verdict, one.measured_at) for one in map(found.standing, ("up", "first-token"))] == [
        ("met", "gateway"),
        ("met", "engine"),
    ]


def test_a_model_that_leads_to_two_deployments_or_to_none_stays_apart(seen):
    inner = engine_spans()
    hosted = around(inner, 0.3, CHAT | {"gen_ai.request.model": "hosted", "gen_ai.usage.output_tokens": 99})

    found = seen(
        export(around(inner, 0.3), {"service.name": "litellm"}),
        export(hosted, {"service.name": "app"}),
        export(inner[::2]),
        export(inner[1::2], {"service.name": "code"}),
    )

    assert {name: one.requests for name, one in found.deployments.items()} == {
        "app": 120,
        "chat": 60,
        "code": 60,
        "litellm": 120,
    }


def test_a_wrapper_around_the_engine_and_a_second_instrumentation_count_nothing(seen):
    inner = engine_spans()
    worker = around(inner, None, {"output_tokens": 11, "ttft_ms": "210"}, "engine.generate")
    second = around(inner, None, {"openinference.span.kind": "LLM", "llm.model_name": "m"})

    found = seen(export(worker), export(inner), export(around(inner, 0.3) + second, {"service.name": "app"}))

    [chat] = found.deployments.values()
    assert (chat.requests, chat.vantage, chat.ttft_seconds.p50) == (120, "client", 0.3)
    assert [(one.source, one.requests) for one in chat.views] == [
        (None, 120),
        ("dynamo", 120),
        ("openinference", 120),
    ]
    assert len(found.explain(inner[0]["traceId"])) == 1


@pytest.mark.parametrize("pairs", [CHAT, {"http.route": "/v1/chat/completions"}], ids=["named", "nameless"])
def test_no_view_hides_the_refusals_that_another_saw(seen, pairs):
    inner = engine_spans()
    refusal = pairs | {"http.response.status_code": 429}
    refused = [other_span("Received Proxy Server Request", refusal, n, n + 0.1) for n in range(30)]

    found = seen(
        export(around(inner, None) + refused, {"service.name": "litellm"}),
        export(around(inner, 0.3), {"service.name": "app"}),
        export(inner),
    )

    [chat] = found.deployments.values()
    assert (chat.vantage, chat.requests, chat.errors) == ("client", 150, 30)
    assert [(one.verdict, one.total) for one in map(found.standing, ("up", "first-token"))] == [
        ("breached", 150)
    ] * 2


def test_a_classifier_before_the_model_is_no_prefill_leg(seen):
    guards = [span(T0 + 3 * n + 1.2, ttft=1.2, tokens=1) for n in range(120)]
    chats = [span(T0 + 3 * n + 1.7, fields={"traceId": one["traceId"]}) for n, one in enumerate(guards)]

    found = seen(export(guards, {"service.name": "guard"}), export(chats))

    assert [(one.requests, one.ttft_seconds.p50) for one in found.deployments.values()] == [
        (120, 0.2),
        (120, 1.2),
    ]


@pytest.mark.parametrize("by", ["trace", "request id"])
def test_prefill_and_decode_legs_are_one_request_with_the_users_ttft(seen, by):
    ids = [{"gen_ai.request.id": f"cmpl-{n:016}-0"} if by == "request id" else None for n in range(120)]
    prefills = [span(T0 + 3 * n + 1.2, ids[n], ttft=1.2, tokens=1) for n in range(120)]
    traces = [{"traceId": one["traceId"]} if by == "trace" else None for one in prefills]
    decodes = [span(T0 + 3 * n + 1.5, ids[n], traces[n], ttft=0.05) for n in range(120)]

    found = seen(export(decodes, {"host.name": "d"}), export(prefills[:-1], {"host.name": "p"}))

    chat, standing = found.deployments["chat"], found.standing("first-token")
    assert (chat.requests, chat.ttft_seconds.count, chat.tpot_seconds.count) == (120, 120, 120)
    assert (chat.ttft_seconds.p50, chat.e2e_seconds.p99) == pytest.approx((1.3, 1.5))
    assert (standing.verdict, standing.total, standing.unmeasured) == ("breached", 120, 0)


def test_legs_with_the_same_resource_are_told_apart_in_a_file():
    prefill = span(T0 + 1, ttft=1.0, tokens=1)
    decode = span(T0 + 1.25, fields={"traceId": prefill["traceId"]}, ttft=0.05)

    [chat] = analyze(joined(read_spans(export([decode, prefill])).requests()), [], []).deployments

    assert (chat.requests, chat.ttft_seconds.p50) == (1, pytest.approx(1.05))


def gap_spans(gaps, each):
    pairs = {"tailgauge.token_gap_histogram": GapHistogram(gaps * each).encoded()}
    return [other_span("tailgauge.token_gaps", pairs, n * 12, n * 12 + 12) for n in range(10)]


@pytest.mark.parametrize(
    ("gaps", "each", "ratio", "verdict"),
    [([0.02], 120, 1, "met"), ([0.01] * 9 + [0.11], 12, 11, "breached"), ([0.02], 60, 1, "too_little_data")],
)
def test_an_engines_gaps_decide_what_tpot_hides_if_they_cover_its_tokens(seen, gaps, each, ratio, verdict):
    found = seen(export(gap_spans(gaps, each)), export(engine_spans()))

    chat, standing = found.deployments["chat"], found.standing("tail-ratio")
    assert (chat.requests, chat.errors, chat.token_gap_seconds.count) == (120, None, len(gaps) * each * 10)
    assert (chat.jitter.basis, chat.jitter.p99_over_p50) == (
        "token_gap" if each != 60 else "tpot",
        pytest.approx(ratio, rel=0.01),
    )
    assert (standing.basis, standing.verdict) == ("token_gap", verdict)


def calls(count, source, **more):
    made = [Call((T0 + n) * 10**9, 0.6, 0.2, **more) for n in range(count)]
    return export_of(
        made, {"tailgauge.deployment": "chat", "tailgauge.vantage": "client", "tailgauge.source": source}
    )


def test_chunks_of_several_tokens_keep_their_gaps_and_say_so(seen):
    found = seen(calls(120, "tap", gaps_seconds=[0.04] * 10, output_tokens=41))

    chat = found.deployments["chat"]
    assert (chat.token_gap_seconds.p50, chat.tpot_seconds.p50) == pytest.approx((0.04, 0.01), rel=0.005)
    assert chat.tokens_per_chunk == 4
    assert "A chunk held 4.0 tokens" in found.standing("tail-ratio").reason


def test_a_healthy_canary_does_not_speak_for_the_real_traffic(seen):
    found = seen(export(engine_spans(100, ttft=3.0)), calls(400, "canary", gaps_seconds=[0.04] * 10))

    assert (found.deployments["chat"].vantage, found.deployments["chat"].jitter.basis) == ("engine", "tpot")
    assert (found.standing("first-token").verdict, found.standing("first-token").measured_at) == (
        "breached",
        "engine",
    )
    assert found.standing("tail-ratio").verdict == "too_little_data"
    assert found.standing("up").verdict == "too_little_data"


def test_a_view_from_outside_neither_doubles_nor_hides_a_neighbor():
    spans, samples = scene(gpu_share_lost=0.35)
    rows = read_spans(spans).requests().frame
    outer = [
        Call(
            int((row.end_unix_us - row.e2e_seconds * 1e6 + 5000) * 1000),
            row.e2e_seconds,
            row.ttft_seconds,
            output_tokens=int(row.output_tokens),
            trace_id=row.trace_id,
        )
        for row in rows.itertuples()
    ]
    requests = joined(read_spans(spans, export_of(outer, {"service.name": "tap"})).requests())

    summary = analyze(requests, read_batches(samples).series(), [])

    assert [(one.cause, one.replica) for one in summary.incidents] == [("gpu_neighbor", "gpu-07")]


def test_the_evidence_of_a_providers_refusals_recomputes(start):
    watch = start("", T0 + 900)
    made = [
        Call((T0 + n) * 10**9, 0.6, 0.2, output_tokens=9, model="m", error="429" if 100 < n < 140 else None)
        for n in range(200)
    ]
    watch.ingest.traces(export_of(made, {"service.name": "hosted"}))
    watch.analyse()
    [incident] = queries.summary(watch.database, PLAUSIBLE).incidents

    manifest, requests, series = read_bundle(
        evidence_bundle(watch.database, incident.id, True, watch.now_us())
    )

    assert [(one.cause, one.replica) for one in analyze(requests, series, [], manifest).incidents] == [
        ("rate_limited", "tap/m")
    ]


def test_sglangs_steps_are_folded_where_no_agent_did(seen):
    pairs = {
        "module": "sglang::request",
        "gen_ai.latency.time_to_first_token": 0.2,
        "gen_ai.usage.completion_tokens": 121,
    }
    root = other_span(" Req abcdef12", pairs, 0, 2.6)
    ranks = [
        other_span(f"Scheduler [TP {rank}] (host:a | pid:7)", {}, 0, 2.6, within=root) for rank in (0, 1)
    ]
    steps = [
        [
            other_span("decode_loop", {"decode_ct": n}, 0.2 + n * 0.02, 0.22 + n * 0.02, within=rank)
            for n in range(120)
        ]
        for rank in ranks
    ]

    chat = seen(*map(export, steps), export([root])).deployments["chat"]

    assert (chat.requests, chat.token_gap_seconds.count, chat.jitter.verdict) == (1, 120, "met")
