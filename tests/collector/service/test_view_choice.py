"""Which views are added up, and which are set aside: the same from files and from the collector."""

import numpy as np
import pytest

from tailgauge.model.captions import verdict_sentence
from tailgauge_agent import protocol
from tests.collector.service.test_views import CHAT, seen  # noqa: F401
from tests.support.compliance import FIRST_TOKEN
from tests.support.payloads import T0, batch, export, other_span, series, span

GATEWAY = {"tailgauge.deployment": "chat", "tailgauge.vantage": "gateway"}
CLIENT = {"tailgauge.deployment": "chat", "tailgauge.vantage": "client"}
AT_CLIENT = FIRST_TOKEN + 'measured_at = "client"\n'
PER_TENANT = FIRST_TOKEN + 'tenant = "acme"\n'


def requests(count, ttft=0.2, start=0.0, step=1.0, tokens=11):
    """Each is its start, its TTFT and its tokens."""
    return [(start + n * step, ttft, tokens) for n in range(count)]


def varied(count, seed, ttft=0.2):
    rng = np.random.default_rng(seed)
    starts, ttfts = np.sort(rng.uniform(0, 300, count)), ttft * rng.lognormal(0, 0.3, count)
    return list(zip(starts.tolist(), ttfts.tolist(), rng.integers(5, 400, count).tolist(), strict=True))


def at_engine(served, **extra):
    return [
        span(T0 + start + ttft + 0.02 * (tokens - 1), extra, ttft=ttft, tokens=tokens)
        for start, ttft, tokens in served
    ]


def outside(served, dialect="genai", inner=None, ttft_shift=0.01, **extra):
    """The spans of a gateway or a client. They share their traces with `inner`, if it is given."""
    spans = []
    for number, (start, ttft, tokens) in enumerate(served):
        seconds = ttft + 0.02 * (tokens - 1) + 0.02
        pairs = CHAT | {"gen_ai.usage.output_tokens": tokens} | extra
        if dialect == "tap":
            pairs |= {"gen_ai.latency.time_to_first_token": ttft + ttft_shift, "gen_ai.latency.e2e": seconds}
        else:
            pairs |= {"gen_ai.response.time_to_first_chunk": ttft + ttft_shift}
            pairs |= {"openinference.span.kind": "LLM"} if dialect == "openinference" else {}
        name = protocol.CALL_SPAN if dialect == "tap" else "chat m"
        trace = {"traceId": inner[number]["traceId"]} if inner else {}
        spans.append(other_span(name, pairs, start - 0.01, start - 0.01 + seconds, **trace))
    return spans


@pytest.mark.parametrize(
    ("vantage", "dialects", "with_engine"),
    [
        pytest.param(GATEWAY, ("genai", "tap"), False, marks=pytest.mark.long),
        (GATEWAY, ("genai", "tap"), True),
        pytest.param(CLIENT, ("genai", "openinference"), False, marks=pytest.mark.long),
    ],
)
def test_sources_that_each_see_half_of_the_traffic_are_added(seen, vantage, dialects, with_engine):  # noqa: F811
    fast, slow = requests(110, step=2), requests(100, ttft=1.5, start=1, step=2)
    exports = [export(outside(*pair), vantage) for pair in zip((fast, slow), dialects, strict=True)]

    result = seen(*exports, *[export(at_engine(fast + slow))] * with_engine)

    chat, standing = result.deployments["chat"], result.standing("first-token")
    assert (chat.requests, chat.source) == (210, " and ".join(dialects))
    assert (standing.verdict, standing.total, standing.good) == ("breached", 210, 110)
    assert standing.measured_at == vantage["tailgauge.vantage"]


@pytest.mark.long
@pytest.mark.parametrize("traced", [80, 120, 170])
def test_halves_are_added_also_where_the_engines_traces_are_sampled(seen, traced):  # noqa: F811
    served = varied(240, seed=3)
    sample = [served[place] for place in np.random.default_rng(0).choice(240, traced, replace=False)]

    result = seen(
        export(outside(served[::2]), GATEWAY),
        export(outside(served[1::2], "tap"), GATEWAY),
        export(at_engine(sample)),
    )

    assert (result.deployments["chat"].requests, result.standing("first-token").total) == (240, 240)


@pytest.mark.long
def test_a_tap_with_another_clock_is_not_added_to_the_gateway_in_front_of_it(seen):  # noqa: F811
    served = varied(240, seed=3)
    late = [(start + 20, *rest) for start, *rest in served]

    result = seen(
        export(outside(served), GATEWAY), export(outside(late, "tap"), GATEWAY), export(at_engine(served))
    )

    assert result.deployments["chat"].requests == 240


@pytest.mark.long
def test_two_kinds_of_engine_in_one_deployment_are_added(seen):  # noqa: F811
    workers = [
        other_span("engine.generate", {"output_tokens": 11, "ttft_ms": "1500"}, n + 0.5, n + 2.2)
        for n in range(100)
    ]

    result = seen(export(at_engine(requests(110))), export(workers))

    assert (result.deployments["chat"].requests, result.standing("first-token").verdict) == (210, "breached")


@pytest.mark.parametrize("evidence", ["trace", "sizes", "times", "engine's count"])
@pytest.mark.long
def test_a_tap_behind_a_gateway_is_not_added_to_it(seen, evidence):  # noqa: F811
    served = varied(120, seed=1) if evidence == "sizes" else requests(120)
    gateway = outside(served)
    # Only the times of "times" agree closely enough to show that the requests are the same.
    skewed = [(start + 0.5 * (evidence != "times"), *rest) for start, *rest in served]
    tap = outside(skewed, "tap", gateway if evidence == "trace" else None)
    engine = [export(at_engine(served))] * (evidence == "engine's count")

    result = seen(export(gateway, GATEWAY), export(tap, GATEWAY), *engine)

    assert (result.deployments["chat"].requests, result.standing("first-token").total) == (120, 120)


@pytest.mark.long
def test_gateways_side_by_side_are_added_and_one_in_front_of_them_is_not(seen):  # noqa: F811
    served = varied(160, seed=2)
    engine = at_engine(served)

    result = seen(
        export(engine),
        export(outside(served[::2], inner=engine[::2]), {"service.name": "gateway-a"}),
        export(outside(served[1::2], "openinference", engine[1::2]), {"service.name": "gateway-b"}),
        export(outside(served, inner=engine), {"service.name": "gateway-edge"}),
    )

    chat = result.deployments["chat"]
    assert [view.requests for view in (chat, *chat.views)] == [160] * 3
    assert result.standing("first-token").total == 160


@pytest.mark.parametrize("resource", [CLIENT, pytest.param(GATEWAY, marks=pytest.mark.long)])
def test_a_view_that_is_faster_than_its_engine_decides_nothing(seen, resource):  # noqa: F811
    result = seen(
        export(at_engine(requests(200, ttft=3.0))),
        export(outside(requests(900, ttft=0.05, step=0.2)), resource),
    )

    chat, standing = result.deployments["chat"], result.standing("first-token")
    assert (chat.vantage, chat.requests, chat.ttft_seconds.p50) == ("engine", 200, 3.0)
    assert (standing.verdict, standing.measured_at, standing.total) == ("breached", "engine", 200)
    assert result.standing("up").verdict == "too_little_data"
    assert len(chat.set_aside) == 1
    for text in (standing.reason, verdict_sentence(chat)):
        assert "was set aside: by TTFT it is faster than the engine behind it." in text


def test_good_requests_that_only_a_view_saw_do_not_dilute_slow_ones(seen):  # noqa: F811
    served = requests(190) + requests(10, ttft=3.0, start=190)
    padding = requests(1000, step=0.2)

    result = seen(export(at_engine(served)), export(outside(served + padding), CLIENT))

    standing = result.standing("first-token")
    assert (standing.verdict, standing.measured_at, standing.total) == ("breached", "engine", 200)


def test_good_requests_that_only_a_view_saw_do_not_dilute_failures(seen):  # noqa: F811
    served = requests(100)
    failures = outside(requests(8, start=100), **{"error.type": "500"})

    result = seen(
        export(at_engine(served)),
        export(outside(served) + failures, GATEWAY),
        export(outside(requests(900, step=0.1)), CLIENT),
    )

    standing = result.standing("up")
    assert (standing.verdict, standing.measured_at, standing.total) == ("breached", "gateway", 108)
    assert "adds successful requests that no other view saw" in standing.reason


@pytest.mark.parametrize("case", ["first chunk", "sampled engine", "timeouts"])
@pytest.mark.long
def test_an_honest_gateway_keeps_leading(seen, case):  # noqa: F811
    served = varied(400, seed=3, ttft=0.3)
    engine, gateway = served, outside(served)
    if case == "first chunk":
        gateway = outside(served, ttft_shift=-0.06)
    elif case == "sampled engine":
        engine = served[::5]
    else:
        engine = served + requests(30, ttft=20.0)
        gateway += outside(requests(30, ttft=10.0), **{"error.type": "timeout"})

    result = seen(export(at_engine(engine)), export(gateway, GATEWAY))

    assert (result.deployments["chat"].vantage, result.deployments["chat"].set_aside) == ("gateway", [])
    for standing in map(result.standing, ("first-token", "up")):
        assert (standing.measured_at, "set aside" in standing.reason) == ("gateway", False)


@pytest.mark.parametrize("config", [AT_CLIENT, PER_TENANT], ids=["measured at", "tenant"])
@pytest.mark.parametrize(("client_ttft", "verdict"), [(0.05, "too_little_data"), (3.0, "breached")])
def test_a_contradicted_view_cannot_meet_an_objective_that_only_it_sees(start, config, client_ttft, verdict):
    watch = start(config, T0 + 900)
    watch.ingest.traces(export(at_engine(requests(200, ttft=3.0))))
    watch.ingest.traces(export(outside(requests(200, client_ttft), **{"tailgauge.tenant": "acme"}), CLIENT))
    watch.analyse()

    [standing] = watch.standings("first-token")

    assert (standing.verdict, "set aside" in standing.reason) == (verdict, verdict != "breached")


def test_a_client_of_only_the_short_prompts_is_no_contradiction(start):
    watch, short = start(AT_CLIENT, T0 + 900), requests(120)
    watch.ingest.traces(export(at_engine(short + requests(300, ttft=3.0))))
    watch.ingest.traces(export(outside(short), CLIENT))
    watch.analyse()

    assert [standing.verdict for standing in watch.standings("first-token")] == ["met"]


@pytest.mark.parametrize(
    ("slow_seen", "finished", "verdict"),
    [(6, 1206, "met"), (0, 1206, "breached"), (6, 126, "breached")],
    ids=["honest", "hides the slow ones", "more than the engine counted"],
)
def test_the_engines_count_confirms_a_view_if_its_traces_favor_slow_requests(
    start, slow_seen, finished, verdict
):
    watch, fast, slow = start(FIRST_TOKEN, T0 + 330), requests(1200, step=0.245), requests(6, 3.0, step=40)
    counter = series(
        "engine", "e", list(range(300)), {"deployment": "chat"}, requests_finished_per_second=finished / 300
    )
    watch.ingest.samples(batch(counter))
    watch.ingest.traces(export(at_engine(fast[::10] + slow)))
    watch.ingest.traces(export(outside(fast + slow[:slow_seen]), GATEWAY))
    watch.analyse()
    watch.run("counting")

    [standing] = watch.standings("first-token")

    assert (standing.verdict, "set aside" in standing.reason) == (verdict, verdict == "breached")


def test_a_report_takes_no_figure_from_a_contradicted_view(start):
    watch = start(FIRST_TOKEN, T0 + 900)
    watch.ingest.traces(export(at_engine(requests(200, ttft=3.0))))
    watch.ingest.traces(export(outside(requests(900, ttft=0.05, step=0.2)), CLIENT))
    watch.analyse()

    report = watch.report(week="2026-W39")

    [chat] = report.deployments
    assert (chat.measured_at, chat.traffic.requests) == ("engine", 200)
    assert chat.traffic.ttft_seconds.p50 == pytest.approx(3.0, rel=0.01)
    assert "breached" in [row.verdict for row in report.objectives if row.objective == "first-token"]
