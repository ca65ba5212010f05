"""A request counts once, by whichever routes and in whichever order its spans arrive."""

from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from threading import Barrier

import pytest

from tailgauge.model.times import HOUR_US, PLAUSIBLE
from tailgauge.service import ingest, queries
from tailgauge.service.metrics import Metrics
from tailgauge.store.stages import forget_stages
from tailgauge_agent import protocol
from tests.collector.service.test_stages import CHAT, SGLANG
from tests.collector.service.test_views import gap_spans, seen  # noqa: F401
from tests.support.compliance import FIRST_TOKEN
from tests.support.payloads import T0, attributes, batch, export, other_span, read_spans, series, span

STAMPED = {"host.name": "gpu-07", "tailgauge.replica": "gpu-07:8000", "tailgauge.gpus": "GPU-a"}
COUNT = "SELECT count(*) FROM requests"


def shifted(spans, seconds):
    times = ("startTimeUnixNano", "endTimeUnixNano")
    return [sent | {key: str(int(sent[key]) + seconds * 10**9) for key in times} for sent in spans]


def merged(*exports):
    whole = export([])
    for part in exports:
        whole.MergeFrom(part)
    return whole


@pytest.fixture
def send(database):
    """Each batch goes to a collector that has seen no other."""
    return lambda spans, resource=None: ingest.Ingest(database, Metrics()).traces(export(spans, resource))


@pytest.mark.parametrize(
    "routes",
    [
        "agent last",
        "two agents",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("agent first", "one batch", "renamed by its agent")
        ),
    ],
)
def test_a_span_that_arrives_by_two_routes_counts_once(seen, routes):  # noqa: F811
    spans = [span(T0 + n + 0.5) for n in range(120)] + gap_spans([0.02], 120)
    stamped, direct = export(spans, STAMPED), export(spans)
    exports = {
        "agent first": [stamped, direct],
        "agent last": [direct, stamped],
        "one batch": [merged(direct, stamped)],
        "two agents": [stamped, export(spans, {"host.name": "gpu-08"})],
        "renamed by its agent": [
            export(spans, {"service.name": "vllm"}),
            export(spans, STAMPED | {"service.name": "vllm", "tailgauge.deployment": "chat"}),
        ],
    }

    result = seen(*exports[routes])

    [chat] = result.deployments.values()
    assert (chat.requests, chat.token_gap_seconds.count, result.standing("first-token").total) == (
        120,
        1200,
        120,
    )


def test_of_two_copies_in_a_file_the_one_that_names_its_gpus_is_kept():
    spans = [span()]

    [replica] = read_spans(export(spans), export(spans, STAMPED)).requests().replicas.values()

    assert replica.gpus == ("GPU-a",)


def test_the_copy_that_names_its_gpus_replaces_one_that_came_first(send, sql):
    spans = [span(T0), gap_spans([0.02], 1)[0]]

    for resource in (None, STAMPED, None):
        send(spans, resource)

    for table in ("requests", "gap_spans"):
        assert sql(f"SELECT gpus FROM {table} JOIN replicas USING (replica_id)") == [(["GPU-a"],)]


def test_engines_that_draw_the_same_ids_keep_their_own_requests(send, sql):
    first = span(T0)
    second = span(T0, fields={key: first[key] for key in ("traceId", "spanId")}, ttft=0.3)

    send([first], STAMPED)
    send([second], {"host.name": "gpu-08"})

    assert sql(COUNT) == [(2,)]


@pytest.mark.parametrize("step", [1, -1])
def test_a_span_counts_once_if_only_one_route_corrects_its_clock(database, sql, step):
    collector, spans = ingest.Ingest(database, Metrics()), [span(T0 + 605), gap_spans([0.02], 1)[0]]
    collector.samples(batch(series("host", "host", [-60, 600], clock_offset_seconds=600.0)))

    for resource in [STAMPED, {"host.name": "a-pod"}][::step]:
        collector.traces(export(spans, resource))

    assert sql("SELECT count(*), min(extract(epoch FROM end_time)) FROM requests") == [(1, T0 + 5)]
    assert sql("SELECT count(*) FROM gap_spans") == [(1,)]


@pytest.mark.parametrize(("seconds", "name"), [(300, "chat"), (300, "other"), (0, "other")])
def test_spans_that_repeat_ids_at_another_time_or_under_another_name_are_kept(send, sql, seconds, name):
    spans = [span(T0), gap_spans([0.02], 1)[0]]
    batches = [(spans, None), (shifted(spans, seconds), {"service.name": name})]

    for sent in batches * 2:
        send(*sent)

    assert sql(COUNT) == sql("SELECT count(*) FROM gap_spans") == [(2,)]
    from_files = read_spans(*(export(*sent) for sent in batches * 2)).arrivals()
    assert (len(from_files), len(from_files.gap_spans)) == (2, 2)


def test_a_taps_span_that_was_stored_with_a_password_in_its_model_is_not_stored_again(send, sql):
    call = other_span(protocol.CALL_SPAN, {"gen_ai.request.model": "m", "gen_ai.latency.e2e": 1.0})
    send([call])
    # The model is part of a tap's replica, so the same span has another replica once it is cleaned.
    url = attributes({"gen_ai.request.model": "https://llm.example/m", "gen_ai.latency.e2e": 1.0})

    send([call | {"attributes": url}])

    assert sql(COUNT) == [(1,)]


@pytest.mark.parametrize("sizes", [(5, 5), (100, 100), (100, 5)])
def test_two_collectors_that_get_a_span_at_the_same_moment_store_it_once(send, sql, sizes):
    rounds, together = [[span(T0 + n) for n in range(sizes[0])] for _ in range(6)], Barrier(2, timeout=60)

    def send_all(size, resource):
        for spans in rounds:
            together.wait()
            send(spans[:size], resource)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(send_all, sizes, [STAMPED, None]))

    assert sql(COUNT) == [(6 * sizes[0],)]


def wrapper_and_call(is_root):
    parent = None if is_root else other_span("GET /", {})
    wrapper = other_span("chat m", CHAT, 0, 1, within=parent)
    between = other_span("POST", {}, 0.01, 0.99, within=wrapper)
    return wrapper, between, other_span("chat m", CHAT, 0.02, 0.98, within=between)


@pytest.mark.parametrize("is_root", [True, False])
def test_a_wrapper_and_its_call_count_once_without_the_span_between_them(send, sql, is_root):
    for order in permutations(range(3)):
        spans = wrapper_and_call(is_root)
        for place in (*order, *order):
            send([spans[place]])
        assert len(read_spans(*(export([spans[place]]) for place in order)).arrivals()) == 1

    assert sql(COUNT) == [(6,)]


def test_a_wrapper_and_its_call_count_once_by_two_routes(send, sql):
    wrapper, between, call = wrapper_and_call(is_root=False)

    send([wrapper], {"host.name": "gpu-07"})
    send([between, call], {"host.name": "gpu-08"})

    assert sql(COUNT) == [(1,)]


@pytest.mark.parametrize("is_root", [True, False])
@pytest.mark.parametrize("step", [1, -1])
def test_a_wrapper_and_its_call_count_once_hours_apart(send, sql, database, is_root, step):
    wrapper, *inner = wrapper_and_call(is_root)

    for spans in [[wrapper], inner][::step] * 2:
        send(spans)
        with database.transaction() as connection:
            forget_stages(connection, ingest.now_us() + 2 * HOUR_US)

    assert sql(COUNT) == [(1,)]


@pytest.mark.parametrize(
    ("differences", "seconds"),
    [({"gen_ai.usage.output_tokens": 12}, 0.9), ({"gen_ai.response.id": "another"}, 0.9), ({}, 0.5)],
)
def test_calls_that_ran_side_by_side_in_one_trace_are_not_taken_for_one(send, sql, differences, seconds):
    root = other_span("GET /", {})
    steps = [other_span("step", {}, within=root) for _ in range(2)]
    with_id = {"gen_ai.response.id": "first"} if "gen_ai.response.id" in differences else {}

    send([other_span("chat m", CHAT | with_id, 0, 1, within=steps[0])])
    send([other_span("chat m", CHAT | differences, 0, seconds, within=steps[1])])

    assert sql(COUNT) == [(2,)]


def test_sglangs_queue_time_is_added_when_its_stage_arrives_late(send, sql):
    root = other_span(" Req abcdef12", SGLANG | {"gen_ai.prompt": "the launch code"}, 0, 1.5)
    batches = [[root], [other_span("prefill_waiting", {}, 0.125, 0.375, within=root)]]

    for spans in batches * 2:
        send(spans)

    assert sql("SELECT queue_seconds, prefill_seconds FROM requests") == [(0.25, 0.25)]
    assert sql("SELECT sum(requests) FROM rollups_pending") == [(1,)]
    assert read_spans(*map(export, batches * 2)).requests().frame["queue_seconds"].tolist() == [0.25]
    for (kept,) in sql("SELECT decode(stage::json->>8, 'base64') FROM stages WHERE stage::json->>8 <> ''"):
        assert b"launch code" not in kept


def test_tritons_model_is_added_when_its_stage_arrives_late(start, sql):
    watch = start(FIRST_TOKEN.replace("ttft", "e2e").replace("1s", "2s") + 'model = "*"\n', T0 + 900)
    roots = [other_span("InferRequest", {}, n, n + 1) for n in range(120)]
    models = [other_span("llm", {"triton.model_name": "llm"}, within=root) for root in roots[:100]]

    for spans in (roots, models, roots, models):
        watch.send(spans)
        watch.analyse()
        watch.run("counting")

    by_model = "JOIN cohorts USING (cohort_id) GROUP BY model ORDER BY model"
    for sums in (
        "count(*) FROM requests",
        "sum(requests) FROM rollups_minute",
        "sum(requests) FROM rollups_hour",
    ):
        assert sql(f"SELECT model, {sums} {by_model}") == [("llm", 100), (None, 20)]
    assert sql("SELECT sum(good) FROM tallies_hour") == [(120,)]
    assert [(standing.model, standing.total) for standing in watch.standings("first-token")] == [("llm", 100)]
    [chat] = queries.summary(watch.database, PLAUSIBLE, None, 0).deployments
    assert (chat.requests, chat.e2e_seconds.count) == (120, 120)
    requests = read_spans(export(roots), export(models)).requests().named()
    assert (len(requests), (requests["model"] == "llm").sum()) == (120, 100)


def test_a_prefill_leg_counts_alone_after_an_hour_until_its_decode_leg_comes(start):
    watch = start(FIRST_TOKEN, T0 + 60)
    leg = {"gen_ai.response.finish_reasons": '["not_finished"]'}
    prefills = [span(T0 + 3 * n + 1.2, leg, ttft=1.2, tokens=1) for n in range(10)]
    decodes = [
        span(T0 + 3 * n + 1.5, fields={"traceId": prefill["traceId"]}, ttft=0.05)
        for n, prefill in enumerate(prefills)
    ]

    def counted():
        watch.analyse()
        [chat] = queries.summary(watch.database, PLAUSIBLE, None, 0).deployments
        [standing] = watch.standings("first-token")
        return chat.requests, chat.tpot_seconds.count, standing.total

    watch.send(prefills, host_name="p")
    watch.send(decodes[:7], host_name="d")
    assert counted() == (7, 7, 7)
    watch.now = T0 + 2 * 3600
    assert counted() == (10, 7, 10)
    watch.send(decodes[7:9], host_name="d")
    assert counted() == (10, 9, 10)
