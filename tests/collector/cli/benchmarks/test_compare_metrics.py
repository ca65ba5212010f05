"""Covers `tailgauge compare` for sides that have only an engine's metrics."""

import json

import pytest

from tailgauge.cli.benchmarks.compare import run_compare
from tests.support.counted_requests import CountedEngine
from tests.support.payloads import write_lines


def write_samples(path, **fields):
    return str(write_lines(path, [CountedEngine(**fields).make_samples()]))


@pytest.mark.parametrize(
    ("last_gap_seconds", "findings", "exit_code"),
    [
        (0.02, ["no_clear_difference"] * 3, 0),
        (0.024, ["worse", "no_clear_difference", "no_clear_difference"], 0),
        (0.04, ["worse", "no_clear_difference", "no_clear_difference"], 1),
        (0.06, ["worse", "no_clear_difference", "worse"], 1),
    ],
)
def test_means_show_a_change_that_stays_within_a_bucket(
    tmp_path, capsys, last_gap_seconds, findings, exit_code
):
    a = write_samples(tmp_path / "a.jsonl")
    b = write_samples(tmp_path / "b.jsonl", last_gap_seconds=last_gap_seconds)

    assert run_compare(a, b, "", as_json=True, check=True) == exit_code

    [comparison] = json.loads(capsys.readouterr().out)["comparisons"]
    mean, p50, p99 = (row for row in comparison["differences"] if row["metric"] == "token_gap")
    assert [row["finding"] for row in (mean, p50, p99)] == findings
    assert mean["change"] == pytest.approx((0.18 + last_gap_seconds) / 0.2)
    assert (p99["a"], p99["a_bounds"]) == (None, {"lower": 0.01, "upper": 0.025})


def test_spans_are_compared_with_metrics(tmp_path, capsys):
    spans = tmp_path / "spans.pb"
    spans.write_bytes(CountedEngine().make_spans().SerializeToString())

    assert run_compare(str(spans), write_samples(tmp_path / "b.jsonl"), "", as_json=False, check=False) == 0

    output = " ".join(capsys.readouterr().out.split())
    assert "1,200 requests by the engine's metrics" in output
    assert "TTFT P99 200 ms 100 to 250 ms" in output
    assert "B lacks what A has: end-to-end time." in output
