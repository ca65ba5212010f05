import gzip
import json
import os
import random
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from tailgauge.readers.payloads import SUMMARY_ONLY
from tailgauge.readers.results.runs import CUT_OFF, WARM_UP
from tailgauge.readers.results.values import failure
from tailgauge_agent.errors import TailgaugeError
from tests.support.results import read, saved

START = datetime(2026, 12, 21, 14, tzinfo=UTC)
T0 = START.timestamp()
SECRET = "a private prompt"

# Each tool's record of the same two requests: one of 3 tokens with gaps of 20 and 40 ms, and a refusal.
VLLM = {
    "date": "20261221-140010",
    "model_id": "llama",
    "request_rate": 2.0,
    "duration": 10.0,
    "completed": 1,
    "input_lens": [10, 20],
    "output_lens": [3, 0],
    "ttfts": [0.1, 0.0],
    "itls": [[0.02, 0.04], []],
    "generated_texts": [SECRET, ""],
    "errors": ["", "Too Many Requests"],
}
VLLM_SUMMARY = {"date": "20261221-140010", "completed": 1, "duration": 10.0, "request_throughput": 0.1}
REFUSAL = f"Client error '429 Too Many Requests' for url 'http://engine.invalid'\n{SECRET}"
FIGURES = {"prompt_tokens": 10, "output_tokens": 3, "request_latency": 0.16, "output": SECRET}
FIGURES |= {"time_to_first_token_ms": 100, "inter_token_latency_ms": 30, "time_per_output_token_ms": 53.3}
GOOD = FIGURES | {"request_start_time": T0, "request_end_time": T0 + 0.16, "response_id": "cmpl-1"}
LEVEL = {
    "config": {"strategy": {"type_": "concurrent", "streams": 8}, "backend": {"model": "llama"}},
    "requests": {"successful": [GOOD], "errored": [{"request_end_time": T0 + 1, "info": {"error": REFUSAL}}]},
}
OLD_LEVEL = {
    "args": {"strategy": {"type_": "poisson", "rate": 2.5}},
    "worker": {"backend_model": "llama"},
    "requests": {
        "successful": [FIGURES | {"start_time": T0, "end_time": T0 + 0.16}],
        "errored": [{"start_time": T0 + 1, "end_time": T0 + 1.01, "error": REFUSAL}],
    },
}
LLMPERF = [
    {"error_code": None, "ttft_s": 0.1, "end_to_end_latency_s": 0.16, "inter_token_latency_s": 0.053}
    | {"number_input_tokens": 10, "number_output_tokens": 3},
    {
        "error_code": 429,
        "error_msg": SECRET,
        "ttft_s": 0,
        "end_to_end_latency_s": 0,
        "number_output_tokens": 1,
    },
]


def aiperf(start="request_start_ns", ttft="time_to_first_token", **metadata):
    timed = {ttft: 100, "request_latency": 160, "inter_token_latency": 30, "inter_chunk_latency": [20, 40]}
    counted = {"input_sequence_length": 10, "output_sequence_length": 3, "output_token_count": 1}
    metrics = {name: {"value": value, "unit": "ms"} for name, value in timed.items()}
    metrics |= {name: {"value": value, "unit": "tokens"} for name, value in counted.items()}
    metadata[start] = int(T0) * 10**9
    refusal = {"code": 429, "type": "Too Many Requests", "message": SECRET}
    return [
        {"metadata": metadata, "metrics": metrics},
        {"metadata": metadata, "metrics": {}, "error": refusal},
    ]


def lines(*documents):
    return "".join(json.dumps(one) + "\n" for one in documents)


FILES = {
    "vllm": (lines(VLLM), "llama@2rps"),
    "guidellm": (lines({"benchmarks": [LEVEL]}), "llama@8-at-a-time"),
    "older guidellm": (json.dumps({"benchmarks": [OLD_LEVEL]}, indent=2), "llama@2.5rps"),
    "aiperf": (lines(*aiperf()), "run"),
    "early aiperf": (lines(*aiperf("timestamp_ns", "ttft")), "run"),
    "llmperf": (json.dumps(LLMPERF, indent=4), "run"),
}


@pytest.mark.parametrize("tool", FILES)
def test_every_tools_record_of_the_same_requests_gives_the_same_figures(tmp_path, tool):
    text, name = FILES[tool]
    result = read(saved(tmp_path, text))
    [summary] = result.deployments.values()

    assert (summary.name, summary.requests, summary.errors, result.skips) == (name, 2, 1, [])
    medians = [one.p50 for one in (summary.ttft_seconds, summary.tpot_seconds, summary.e2e_seconds)]
    assert medians == pytest.approx([0.1, 0.03, 0.16])
    gaps = summary.token_gap_seconds
    assert (gaps and gaps.count) == (2 if tool in ("vllm", "aiperf", "early aiperf") else None)
    assert result.attribute("http.response.status_code") == [None, 429]
    assert not any(b"private" in export.SerializeToString() for export in result.exports)


@pytest.mark.parametrize("tool", FILES)
def test_a_gzipped_copy_adds_nothing(tmp_path, tool):
    text = FILES[tool][0]
    copy = saved(tmp_path, gzip.compress(text.encode()), "run.txt.gz")
    os.utime(copy, (T0, T0))

    facts = {"start": START} if tool == "llmperf" else {}
    assert len(read(saved(tmp_path, text), copy, **facts).requests.frame) == 2


def test_two_files_that_begin_alike_do_not_collide(tmp_path):
    first = saved(tmp_path, json.dumps(LLMPERF), "a.json")
    second = saved(tmp_path, json.dumps([*LLMPERF, LLMPERF[0]]), "b.json")

    assert read(first, second, start=START, deployment="chat").deployments["chat"].requests == 5


def test_each_appended_run_has_a_name_that_stays_as_the_file_grows(tmp_path):
    later = VLLM | {"date": "20261221-140510"}
    grown = saved(tmp_path, lines(VLLM, VLLM_SUMMARY, later, later | {"request_rate": "inf"}), "b.json")
    result = read(saved(tmp_path, lines(VLLM)), grown, start=START)

    counts = {name: one.requests for name, one in result.deployments.items()}
    assert counts == {"llama@2rps": 2, "llama@2rps-run2": 2, "llama@all-at-once": 2}
    assert result.starts[2:6] == [T0, T0 + 0.5, T0 + 300, T0 + 300.5]
    assert [skip.reason for skip in result.skips] == [SUMMARY_ONLY]


def test_the_deployment_flag_names_every_level_and_says_that_it_pools_them(tmp_path):
    result = read(saved(tmp_path, lines({"benchmarks": [LEVEL, OLD_LEVEL]})), deployment="chat")

    assert {name: one.requests for name, one in result.deployments.items()} == {"chat": 4}
    assert "pools its 2 runs" in result.notices


def test_a_vllm_run_ends_at_its_date_in_the_given_zone(tmp_path):
    path = saved(tmp_path, lines(VLLM | {"start_times": [5003.0, 5000.0], "latencies": [0.2, 0.0]}))
    result = read(path, zone=ZoneInfo("Europe/Berlin"))

    assert result.starts == [T0 - 3600 + 9.8, T0 - 3600 + 6.8]
    assert (result.column("e2e_seconds"), result.column("tpot_seconds")) == ([0.2, None], [0.03, None])
    assert result.notices == ""
    assert "--zone" in read(path).notices


def test_a_file_with_no_clock_ends_at_its_own_time_and_says_so(tmp_path):
    path = saved(tmp_path, json.dumps(LLMPERF))
    os.utime(path, (T0, T0))

    assert read(path).starts == [T0 - 0.16, T0]
    assert "file's own time, 2026-12-21T14:00:00Z; --start" in read(path).notices
    os.utime(path, (0, 0))
    with pytest.raises(TailgaugeError, match="--start"):
        read(path)


@pytest.mark.parametrize(("completed", "errors"), [(2, 0), (1, 1)])
def test_an_empty_reply_has_no_latencies_and_fails_only_if_vllm_did_not_count_it(tmp_path, completed, errors):
    result = read(saved(tmp_path, lines(VLLM | {"errors": ["", ""], "completed": completed})))
    summary = result.deployments["llama@2rps"]

    assert (summary.requests, summary.errors, summary.ttft_seconds.count) == (2, errors, 1)
    assert ("1 reply has no token" in result.notices) == (not errors)


def test_a_ttft_that_old_vllm_wrote_among_the_gaps_is_no_gap(tmp_path):
    old = read(saved(tmp_path, lines(VLLM | {"itls": [[0.09999, 0.02, 0.04], []]})))
    alike = read(saved(tmp_path, lines(VLLM | {"itls": [[0.1, 0.04], []]})))

    assert (old.column("tpot_seconds")[0], alike.column("tpot_seconds")[0]) == (0.03, 0.07)
    assert "wrote each TTFT as a gap" in old.notices


def test_warm_up_and_the_end_of_a_run_are_nobodys_failures(tmp_path):
    early = GOOD | {"request_start_time": T0 - 9, "request_end_time": T0 - 8}
    level = LEVEL | {"scheduler_metrics": {"measure_start_time": T0 - 1, "measure_end_time": T0 + 5}}
    level["requests"] = {"successful": [early, GOOD], "incomplete": [GOOD]}
    text = lines({"benchmarks": [level]}, aiperf(benchmark_phase="warmup")[0], aiperf(was_cancelled=True)[0])
    result = read(saved(tmp_path, text))

    assert [(one.reason, one.faulty) for one in result.skips] == [
        (why, False) for why in (WARM_UP, CUT_OFF, WARM_UP)
    ]
    assert result.attribute("error.type") == [None, "aborted"]


def test_a_sample_of_guidellms_requests_is_said_to_be_one(tmp_path):
    level = OLD_LEVEL | {"request_totals": {"successful": 499, "errored": 1}}

    assert "only 2 of its 500 requests" in read(saved(tmp_path, lines({"benchmarks": [level]}))).notices


def test_a_cut_off_last_line_costs_only_itself_and_the_whole_file_adds_only_that_line(tmp_path):
    text = lines(*aiperf())
    cut, whole = saved(tmp_path, text[:-30]), saved(tmp_path, text, "run.jsonl")

    assert len(read(cut).spans) == 1
    assert "line 2: not valid JSON: it is cut off" in read(cut).skips[0].subject
    assert len(read(cut, whole).requests.frame) == 2


@pytest.mark.parametrize("tool", ["vllm", "older guidellm", "llmperf"])
def test_a_document_is_said_to_be_cut_off_wherever_it_is_cut(tmp_path, tool):
    text = FILES[tool][0].strip()
    for length in range(1, len(text), 3):
        with pytest.raises(TailgaugeError, match=r"cut off before its end$"):
            read(saved(tmp_path, text[:length]))


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (VLLM_SUMMARY, "with --save-detailed too$"),
        ({"results_ttft_s_mean": 0.2}, "_individual_responses.json"),
        ({"request_latency": {"unit": "ms", "p50": 1}}, "profile_export.jsonl"),
        ({"benchmarks": [{"requests": {"successful": []}}]}, "lists no requests"),
        (VLLM | {"errors": [""]}, "arrays differ in length"),
        (aiperf(credit_phase="warmup")[0], "only requests of a warm-up"),
        ({"tailgauge_certificate": 99}, "certificate of a version"),
        ({"ttft": 3}, "no kind that is known; expected"),
    ],
)
def test_a_file_without_requests_says_what_to_give(tmp_path, document, words):
    with pytest.raises(TailgaugeError, match=words):
        read(saved(tmp_path, lines(document)))


def test_a_certificate_is_read_and_takes_the_deployment_flag(tmp_path):
    level = {"name": "1 stream", "cut_off": False, "unfinished": 0, "client": {"kept_up": True}}
    level["calls"] = [{"start_unix_ns": int(T0) * 10**9, "e2e_seconds": 1, "ttft_seconds": 0.25}]
    settings = {"model": "llama", "deployment": "llama"}
    path = saved(tmp_path, lines({"tailgauge_certificate": 1, "settings": settings, "levels": [level]}))

    assert read(path, deployment="chat").deployments["chat"].ttft_seconds.p50 == 0.25


@pytest.mark.parametrize(
    ("message", "code", "expected"),
    [
        ("Service Unavailable", None, (503, "503")),
        ("Error 500: the prompt has 429 tokens", None, (500, "500")),
        ("the prompt has 429 tokens", -1, (None, "failed")),
        ("Traceback (most recent call last):\n  line 429\nasyncio.TimeoutError\n", None, (None, "timeout")),
        ("RequestCancellationError", 499, (499, "aborted")),
        ("CancelledError", None, (None, "aborted")),
        ("Connection aborted by the server", None, (None, "failed")),
    ],
)
def test_a_failure_keeps_only_its_status_and_kind(message, code, expected):
    assert failure(message, code) == expected


def spoiled(value, chance):
    if chance.random() < 0.06:
        return chance.choice([None, -1, 1e300, 10**40, float("nan"), "x\ud800", "7", True, [], [None], {}])
    if isinstance(value, dict):
        return {key: spoiled(one, chance) for key, one in value.items()}
    return [spoiled(one, chance) for one in value] if isinstance(value, list) else value


def test_odd_values_never_crash_a_reader(tmp_path):
    chance, readable = random.Random(6), 0
    timed = VLLM | {"start_times": [1.0, 2.0], "max_concurrency": 2}
    for document in [timed, {"benchmarks": [LEVEL, OLD_LEVEL]}, aiperf(), LLMPERF] * 100:
        try:
            readable += bool(read(saved(tmp_path, lines(spoiled(document, chance)))).exports)
        except TailgaugeError as error:
            assert "run.txt" in str(error)

    assert readable > 250
