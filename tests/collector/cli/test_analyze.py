import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tailgauge_agent.serving import background
from tests.support.needs import outside_data
from tests.support.payloads import CAPTURE_SAMPLES, CAPTURE_SPANS, T0, document, json_lines, span, write_lines
from tests.support.programs import command_line, free_port, one_line_error, run


def analyze_json(*paths):
    result = run("tailgauge", "analyze", "--json", *paths)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_the_capture_in_words():
    result = run("tailgauge", "analyze", CAPTURE_SPANS, CAPTURE_SAMPLES)

    text = " ".join(result.stdout.split())
    assert result.returncode == 0
    assert "487 requests, errors unknown" in text
    assert "Tail ratio breached" in text
    assert "cpu_neighbor on cpu-node" in text
    assert "python (pid 202)" in text


def test_real_gpu_spans_give_exact_percentiles_a_breach_and_no_neighbor():
    path = outside_data("public/otlp/vllm-0.11-codellama34b-sweep.jsonl")
    spans = [
        {pair["key"].rpartition(".")[2]: next(iter(pair["value"].values())) for pair in one["attributes"]}
        for line in json_lines(path)
        for resource in line["resourceSpans"]
        for one in resource["scopeSpans"][0]["spans"]
    ]
    expected = {
        "ttft_seconds": [one["time_to_first_token"] for one in spans],
        "e2e_seconds": [one["e2e"] for one in spans],
        "tpot_seconds": [
            one["time_in_model_decode"] / gaps for one in spans if (gaps := int(one["completion_tokens"]) - 1)
        ],
    }

    summary = analyze_json(path)

    [deployment] = summary["deployments"]
    assert (deployment["requests"], deployment["jitter"]["verdict"]) == (197, "breached")
    for name, values in expected.items():
        percentiles = {f"p{percent}": np.percentile(values, percent) for percent in (50, 90, 95, 99)}
        assert deployment[name] == pytest.approx({"count": len(values)} | percentiles, rel=1e-9)
    assert {incident["cause"] for incident in summary["incidents"]} == {"own_load"}


@pytest.mark.parametrize(
    ("deployments", "status"),
    [([[0.02] * 100], 0), ([[0.02, 0.05] * 50, [0.02]], 1), ([[0.02] * 100, [0.02]], 3), ([[]], 3)],
)
def test_check_exits_by_the_worst_verdict(tmp_path, deployments, status):
    documents = [
        document([span(T0 + n, tpot=tpot) for n, tpot in enumerate(tpots)], {"service.name": f"d{number}"})
        for number, tpots in enumerate(deployments)
    ]

    assert (
        run("tailgauge", "analyze", "--check", write_lines(tmp_path / "spans", documents)).returncode
        == status
    )


def test_a_name_is_printed_as_text(tmp_path):
    path = write_lines(tmp_path / "spans", [document([span()], {"service.name": "[/bold]:smile:\x1b[2J"})])

    assert "[/bold]:smile:\ufffd[2J: 1 request" in run("tailgauge", "analyze", path).stdout


def test_a_damaged_line_is_counted_and_named(tmp_path):
    path = write_lines(tmp_path / "spans", [document([span()]), "junk"])

    result = run("tailgauge", "analyze", "--json", path)

    assert json.loads(result.stdout)["skipped"] == {"unreadable line or record": 1}
    assert f"{path} line 2" in result.stderr


@pytest.mark.parametrize(("name", "words"), [("absent", "No such file"), (".", "Is a directory")])
def test_an_unreadable_file_gets_one_line(tmp_path, name, words):
    assert words in one_line_error(run("tailgauge", "analyze", CAPTURE_SPANS, tmp_path / name))


@pytest.mark.long
def test_import_gives_what_analyze_does_and_twice_changes_nothing(service, collector):
    for _ in range(2):
        with background("worker", service.worker.run):
            result = run("tailgauge", "import", CAPTURE_SPANS, CAPTURE_SAMPLES, "--url", collector.url)
        assert (result.returncode, result.stderr) == (0, "")
        assert "487 requests" in result.stdout
        collector.work()

    assert collector.summary() == analyze_json(CAPTURE_SPANS, CAPTURE_SAMPLES)


def test_import_sends_nothing_if_a_file_is_unreadable(collector, tmp_path):
    one_line_error(run("tailgauge", "import", CAPTURE_SPANS, tmp_path / "absent", "--url", collector.url))

    assert collector.summary()["deployments"] == []


def test_import_without_a_collector_gets_one_line():
    url = f"http://127.0.0.1:{free_port()}"

    assert f"cannot reach the collector at {url}" in one_line_error(
        run("tailgauge", "import", CAPTURE_SPANS, "--url", url)
    )


def test_a_full_disk_is_not_taken_for_a_breach():
    with Path("/dev/full").open("w") as full:
        command = command_line("tailgauge", "analyze", "--json", CAPTURE_SPANS)
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)

    assert "No space left" in one_line_error(result)
