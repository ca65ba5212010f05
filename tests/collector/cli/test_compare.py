import json

import numpy as np
import pytest

from tailgauge.analysis.comparing import compare
from tailgauge.analysis.served import served_in
from tailgauge.analysis.sides import evidence_of
from tailgauge.cli.comparing import run_compare
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.taps.calls import Call, export_of
from tests.support.needs import outside_data
from tests.support.payloads import T0, read_spans


def run_of(seed, name="m", slower=1.0, count=300, failing=0.0, start=T0, moods=0.0):
    """`moods` makes each ten requests in a row faster or slower together."""
    rng = np.random.default_rng(seed)
    ttfts = (
        rng.lognormal(-1, 0.3, count)
        * np.repeat(rng.lognormal(0, moods, count // 10 + 1), 10)[:count]
        * slower
    )
    calls = [
        Call(
            (start + n) * 10**9,
            ttft + 0.1,
            ttft,
            None,
            [0.02] * 5,
            9,
            6,
            error="429" if rng.random() < failing else None,
        )
        for n, ttft in enumerate(ttfts.tolist())
    ]
    return export_of(calls, {"service.name": name, "tailgauge.source": "benchmark"}, str(seed))


def compared(*exports):
    found = compare(*(evidence_of(next(served_in(read_spans(one).requests()))) for one in exports))
    return found, {(one.metric, one.percentile): one for one in found.differences}


def saved(folder, name, *exports):
    bodies = [one.SerializeToString() for one in exports]
    (folder / name).write_bytes(b"".join(len(body).to_bytes(4) + body for body in bodies))
    return str(folder / name)


def test_a_slower_first_token_is_found_and_equal_gaps_are_not_told_apart():
    found, rows = compared(run_of(1), run_of(2, slower=1.3))

    low, high = rows["ttft", 50].interval
    assert 1.15 < low < 1.3 < high < 1.45
    assert (rows["token_gap", 99].finding, rows["errors", None].finding) == ("no_clear_difference",) * 2
    assert (found.summary, found.caveats) == ("B is worse in TTFT, end-to-end time.", [])


@pytest.mark.long
def test_intervals_hold_when_slow_requests_come_in_runs():
    findings = [
        compared(run_of(n, moods=0.4), run_of(n + 50, moods=0.4))[1]["ttft", 50].finding for n in range(8)
    ]

    assert findings.count("no_clear_difference") >= 7


def test_a_percentile_needs_enough_values():
    _, rows = compared(run_of(1, count=40), run_of(2, count=40, slower=3))

    assert [rows["ttft", percent].finding for percent in (50, 99)] == ["worse", "too_little_data"]


def test_a_side_that_is_fast_by_refusing_is_worse(tmp_path, capsys):
    files = saved(tmp_path, "a", run_of(1)), saved(tmp_path, "b", run_of(2, slower=0.5, failing=0.5))

    assert run_compare(*files, "", as_json=False, check=True) == 1
    assert "B is worse in errors; and better in TTFT" in capsys.readouterr().out


def test_sweeps_are_paired_by_level_or_chosen_by_name(tmp_path, capsys):
    a, b = (
        saved(tmp_path, model, *(run_of(n, f"{model}@{n}rps", count=50) for n in levels))
        for model, levels in (("fp8", (1, 2, 4)), ("bf16", (2, 4, 8)))
    )

    assert run_compare(a, b, "", as_json=True, check=True) == 3
    printed = json.loads(capsys.readouterr().out)
    found = printed["comparisons"]
    assert (printed["only_in_a"], printed["only_in_b"]) == (["fp8@1rps"], ["bf16@8rps"])
    assert [(one["a"]["name"], one["b"]["name"]) for one in found] == [
        ("fp8@2rps", "bf16@2rps"),
        ("fp8@4rps", "bf16@4rps"),
    ]
    with pytest.raises(TailgaugeError, match="has no '3rps', only: fp8@1rps"):
        run_compare(f"{a}#3rps", b, "", as_json=True, check=False)


def test_two_periods_of_a_deployment(collector, service, capsys):
    service.ingest.traces(run_of(1, "chat"))
    service.ingest.traces(run_of(2, "chat", slower=2, start=T0 + 7 * 86400))

    assert run_compare("chat#2026-09-21", "chat#2026-W40", collector.url, as_json=False, check=True) == 1
    assert "B: chat, 2026-W40, 300 requests at the client" in capsys.readouterr().out
    for operand, words in (
        ("caht#2026-09", "these have some: chat"),
        ("chat#yesterday", "a period is written like"),
    ):
        with pytest.raises(TailgaugeError, match=words):
            run_compare(operand, "chat#2026-09", collector.url, as_json=False, check=False)


def test_the_provider_that_refuses_most_requests_is_worse(capsys):
    files = [
        str(outside_data(f"public/llmperf/{name}_70b.individual.json")) for name in ("anyscale", "lepton")
    ]

    assert run_compare(*files, "", as_json=False, check=True) == 1
    assert "86.7% of B's requests failed" in capsys.readouterr().out
