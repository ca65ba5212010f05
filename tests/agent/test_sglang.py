import base64
import gzip
import random
import re
from collections import Counter
from contextlib import contextmanager

import httpx
import pytest

from tailgauge_agent import protocol
from tailgauge_agent.config import Config
from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.otlp.messages import Export, scalars, spans_of
from tailgauge_agent.otlp.over_http import PROTOBUF
from tailgauge_agent.pipeline import Pipeline
from tailgauge_agent.relay.stamp import Stamper
from tailgauge_agent.taps.gaps import GapHistogram
from tailgauge_agent.taps.sglang import DecodeFolder
from tests.support.payloads import export, span
from tests.support.receivers import receiver
from tests.support.sglang_spans import Process

GAPS_MS = [10, 11, 12, 250, 13, 14]


def spans(exports):
    return [span for one in exports for resource in one.resource_spans for span in spans_of(resource)]


def folded(exports, folder=None):
    folder, copies = folder or DecodeFolder(), [Export.FromString(one.SerializeToString()) for one in exports]
    for copy in copies:
        folder.fold(copy)
    return copies


def stored(exports):
    """The buckets' counts, of spans that the collector would not take for duplicates."""
    unique = {}
    for one in spans(exports):
        if one.name == protocol.GAPS_SPAN:
            unique.setdefault((one.end_time_unix_nano, one.trace_id, one.span_id), one)
    counts = Counter()
    for one in unique.values():
        entries = base64.b64decode(scalars(one.attributes)[protocol.GAP_HISTOGRAM_KEY])
        counts.update(dict(protocol.HISTOGRAM_ENTRY.iter_unpack(entries)))
    return counts


def histogram(gaps_ms):
    return GapHistogram(ms / 1000 for ms in gaps_ms).counts


def shuffled(processes, chance):
    """Each process's batches stay in order."""
    queues = [process.exports(chance.choice([3, 7, 64])) for process in processes]
    turns = [queue for queue in queues for _ in queue]
    chance.shuffle(turns)
    return [queue.pop(0) for queue in turns]


def server(gaps_ms=GAPS_MS, ranks=1, **options):
    tokenizer = Process(100, "Tokenizer", **options)
    schedulers = [Process(101 + rank, tp_rank=rank, **options) for rank in range(ranks)]
    root = tokenizer.request(0, 40 + sum(gaps_ms))
    for scheduler in schedulers:
        scheduler.serve(root, 0, gaps_ms)
    return tokenizer, *schedulers


def test_steps_become_one_histogram_and_only_what_is_read_stays():
    tokenizer, scheduler = server()
    sent = [*tokenizer.exports(), *scheduler.exports()]
    exports = folded(sent)

    assert stored(exports) == histogram(GAPS_MS)
    assert sorted(one.name.split("(")[0] for one in spans(exports)) == [
        *(" Req 1a2b3c4d", "Scheduler [TP 0] ", "Tokenizer", "prefill_waiting", protocol.GAPS_SPAN)
    ]
    assert next(one for one in spans(sent) if " Req " in one.name) in spans(exports)
    assert folded(exports) == exports


def test_another_programs_spans_are_left_alone():
    others = export([span(fields={"name": "tokenize"})], {"service.instance.id": "a" * 8})

    assert folded([others]) == [others]


@pytest.mark.parametrize("seed", range(8))
def test_each_step_counts_once_whatever_the_ranks_the_order_and_the_retries(seed):
    chance, tokenizer, gaps_ms = random.Random(seed), Process(100, "Tokenizer"), []
    # Data-parallel attention: the second group has no tensor-parallel rank 0.
    ranks = [Process(101 + n, skew_ns=n * 300_000, tp_rank=n, dp_rank=n // 2) for n in range(4)]
    for number in range(8):
        own_ms = [chance.randrange(5, 300) for _ in range(chance.randrange(1, 12))]
        root = tokenizer.request(number * 40, 9000)
        gaps_ms += own_ms
        for rank in ranks[number % 2 * 2 :][:2]:
            rank.serve(root, number * 40, own_ms, wait_ms=number % 3)
    exports = [one for one in shuffled([tokenizer, *ranks], chance) for _ in range(chance.choice([1, 1, 2]))]

    assert stored(folded(exports)) == histogram(gaps_ms)


@pytest.mark.parametrize("starts_ms", [(0, 0, 0), (0, 100, 200), (0, 1000, 2000)])
def test_requests_that_share_their_callers_trace_all_count(starts_ms):
    tokenizer, ranks = Process(100, "Tokenizer"), [Process(101 + n, tp_rank=n) for n in range(2)]
    caller = tokenizer.span("agent", None, 0)
    for start_ms in starts_ms:
        root = tokenizer.request(start_ms, 9000, caller)
        for rank in ranks:
            rank.serve(root, start_ms, GAPS_MS)

    assert stored(folded([*ranks[1].exports(12), *ranks[0].exports(12)])) == histogram(GAPS_MS * 3)


@pytest.mark.parametrize("size", [1, 64])
def test_a_retraction_is_a_gap_although_no_span_covers_it(size):
    root, ranks = Process(100).request(0, 9000), [Process(101 + n, tp_rank=n) for n in range(2)]
    for rank in ranks:
        thread = rank.thread(root, 0, 9000)
        rank.decode(thread, 100, [10, 11])
        rank.decode(thread, 2121, [12, 13], first_number=2)

    exports = folded([*ranks[0].exports(size), *ranks[1].exports(size)])

    assert stored(exports) == histogram([10, 11, 2000, 12, 13])


def test_steps_that_an_exporter_dropped_are_not_a_stall():
    _, scheduler = server()
    exports = [one for one in scheduler.exports(1) if scalars(spans([one])[0].attributes) != {"decode_ct": 3}]

    assert stored(folded(exports)) == histogram([10, 11, 12, 13, 14])


def test_a_retry_after_a_restart_is_a_duplicate_and_ranks_still_count_once():
    _, first, second = server([10] * 20, ranks=2)
    ours, theirs = first.exports(8), second.exports(8)
    before = folded([ours[0], theirs[0], ours[1]])
    after = folded([ours[1], theirs[1], theirs[2], ours[2], ours[3], theirs[3]])

    assert stored(before + after) == histogram([10] * 20)


@pytest.mark.parametrize(("ranks", "counts"), [({"tp_rank": 8}, 0), ({"tp_rank": 8, "dp_rank": 1}, 1)])
def test_a_second_node_stops_counting_unless_it_serves_requests_of_its_own(ranks, counts):
    tokenizer, scheduler = Process(100), Process(101, **ranks)
    for start_ms in range(0, 40_000, 5000):
        scheduler.serve(tokenizer.request(start_ms, start_ms + 100), start_ms, [10])
    scheduler.serve(tokenizer.request(50_000, 50_100), 50_000, [77])

    assert stored(folded(scheduler.exports(1)))[next(iter(histogram([77])))] == counts


def test_a_long_batch_is_split_in_time():
    _, scheduler = server([4000] * 3)

    assert [one.name for one in spans(folded(scheduler.exports()))].count(protocol.GAPS_SPAN) == 3


def test_steps_that_cannot_be_true_are_counted_and_left_out():
    scheduler, folder = Process(101), DecodeFolder()
    parent = scheduler.span("decode_forward", None, 0)
    scheduler.span("decode_loop", parent, -(10**9), 10, decode_ct=0)
    scheduler.span("decode_loop", parent, 30, 20, decode_ct=1)
    scheduler.span("decode_loop", parent, 20, 30)
    scheduler.span("decode_loop", parent, 30, 40, decode_ct="3")
    scheduler.span("decode_loop", parent, 40, 52, decode_ct=4)

    assert stored(folded(scheduler.exports(), folder)) == histogram([12])
    assert folder.steps == {"counted": 1, "repeated": 0, "unusable": 4}


@pytest.mark.parametrize("declared", [{}, {"service.instance.id": "chat-0"}])
def test_without_an_agent_gaps_and_roots_have_one_resource(declared):
    tokenizer, scheduler = server(resource=declared)
    exports = folded([*tokenizer.exports(), *scheduler.exports()])

    assert [scalars(one.resource_spans[0].resource.attributes) for one in exports] == [
        {"service.name": "sglang"} | declared
    ] * 2


def test_gaps_go_to_the_replica_of_their_servers_roots(proc):
    for pid in (100, 200):
        proc.process(pid, "python3", arguments=["python3", "-m", "sglang.launch_server"])
        proc.process(pid + 1, "sglang::schedul", parent=pid)
    proc.vllm(300)
    proc.socket(100, "127.0.0.1", 50000, state="01")
    proc.scan({"GPU-a": 101, "GPU-b": 201})
    tokenizer, scheduler = server()
    helper = Process(7777, "mooncake transfer worker 0")  # A thread's id, and no process's.
    helper.thread(None, 0, 1)
    exports = folded([*helper.exports(), *scheduler.exports(4), *tokenizer.exports()])
    for one in exports:
        Stamper("gpu-07", proc.engines).stamp(one, ("127.0.0.1", 50000))

    replicas = {scalars(one.resource_spans[0].resource.attributes)[protocol.REPLICA_KEY] for one in exports}
    assert replicas == {"gpu-07/GPU-a"}


@pytest.fixture
def agent(capsys):
    @contextmanager
    def running(sink, **settings):
        with Pipeline(Config(port=0, grpc_port=0, **settings), sink).running("testing"):
            url = re.search(r"(http://\S+)/v1/traces", capsys.readouterr().out)[1]
            with httpx.Client(base_url=url, trust_env=False, verify=False) as client:
                yield client

    return running


def test_the_agent_spools_the_fold_forwards_the_whole_and_loses_nothing_to_a_full_spool(agent):
    spooled, refusals = [], [UnavailableError("full")]

    def sink(kind, items, body):
        if kind == "traces":
            if refusals:
                raise refusals.pop()
            spooled.append(Export.FromString(body))

    _, first, second = server([10] * 30, ranks=2)
    ours, theirs = (rank.exports(10)[1].SerializeToString() for rank in (first, second))
    with receiver() as tracing, agent(sink, forward_to=tracing.url) as client:
        headers = {"content-type": PROTOBUF, "content-encoding": "gzip"}
        statuses = [
            client.post("/v1/traces", content=gzip.compress(body), headers=headers).status_code
            for body in (ours, theirs, ours)
        ]
        forwarded, metrics = tracing.wait_for(2), client.get("/metrics").text

    assert statuses == [503, 200, 200]
    assert [one.body for one in forwarded] == [ours, theirs]
    assert (len(spooled), stored(spooled)) == (1, histogram([10] * 10))
    assert 'tailgauge_agent_decode_steps_total{result="counted"} 10.0' in metrics
    assert "tailgauge_agent_spans_total 20.0" in metrics
