"""Failures and a run's warnings decide `compare` and `--check`, wherever in a run they lie."""

import json
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

from tailgauge.cli.main import app
from tailgauge.client import Client
from tailgauge.service.traffic import load_served
from tailgauge.store import rollups
from tailgauge_agent.taps.calls import Call, export_of
from tests.support.payloads import T0, document, export, span, write_lines
from tests.support.scripted_server import Script, ScriptedServer

DAY_START = T0 // 86400 * 86400


def run_of(failed, seed=0, start=T0, every_seconds=1, gaps=5):
    """A request for each of `failed`, which says whether it gets a 502."""
    ttfts = np.random.default_rng(seed).lognormal(-1, 0.1, len(failed)).tolist()
    calls = [
        Call(
            round((start + place * every_seconds) * 1e9),
            ttft + 0.02 * gaps,
            ttft,
            None,
            [0.02] * gaps,
            9,
            gaps + 1,
        )
        for place, ttft in enumerate(ttfts)
    ]
    for place in np.flatnonzero(failed):
        calls[place] = Call(calls[place].start_unix_ns, 0.01, error="502")
    return export_of(calls, {"service.name": "chat", "tailgauge.source": "benchmark"}, str(seed))


def outage(count, first, last):
    return [first <= place < last for place in range(count)]


@pytest.fixture
def save(tmp_path):
    def saved(name, failed, **options):
        (tmp_path / name).write_bytes(run_of(failed, seed=sum(name.encode()), **options).SerializeToString())
        return tmp_path / name

    return saved


def tailgauge(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def checked(a, b, *flags):
    """The exit code of `compare --check`, and its comparison."""
    done = tailgauge("compare", a, b, "--check", "--json", *flags)
    [comparison] = json.loads(done.stdout)["comparisons"]
    return done.exit_code, comparison


@pytest.mark.parametrize(("first", "last"), [(0, 130), (10, 140), (20, 150), (0, 15), (70, 85), (135, 150)])
def test_failures_in_one_run_are_worse_and_the_latencies_are_still_compared(save, first, last):
    sound, failing = save("a", outage(150, 0, 0)), save("b", outage(150, first, last))

    code, comparison = checked(sound, failing)

    assert (code, comparison["differences"][-1]["finding"]) == (1, "worse")
    assert comparison["differences"][0]["interval"]
    assert checked(failing, sound)[1]["differences"][-1]["finding"] == "better"


@pytest.mark.long
def test_an_outage_stands_out_from_scattered_failures(save):
    scattered = np.random.default_rng(0).random((2, 2000)) < 0.02

    assert checked(save("a", scattered[0]), save("b", scattered[1]))[0] == 0
    assert checked(save("a", scattered[0]), save("b", scattered[1] | outage(2000, 900, 1000)))[0] == 1


def test_a_finding_that_rests_on_one_burst_says_so(save):
    sound = save("a", outage(600, 0, 0))
    burst, steady = save("b", outage(600, 100, 120)), save("c", np.arange(600) % 30 == 0)

    for failing, is_burst in ((burst, True), (steady, False)):
        code, comparison = checked(sound, failing)
        assert (code, any("few bursts" in caveat for caveat in comparison["caveats"])) == (1, is_burst)


def test_a_side_in_which_everything_failed_never_passes(save):
    sound, dead = save("a", [False] * 150), save("b", [True] * 150)

    assert [checked(*pair)[0] for pair in ((sound, dead), (dead, sound), (dead, dead))] == [1, 3, 3]
    assert checked(dead, dead)[1]["summary"].startswith(
        "There is too little data to compare. Every request of A"
    )


def test_a_dozen_requests_do_not_pass(save):
    code, comparison = checked(save("a", [False] * 300), save("b", [False] * 12))

    assert code == 3
    assert "B has 12 requests, and a verdict needs 100." in comparison["summary"]


def test_failures_do_not_pass_because_the_other_side_cannot_show_any(tmp_path):
    sound = [span(T0 + second) for second in range(200)]
    failed = [span(T0 + 200 + second, fields={"status": {"code": 2}}) for second in range(200)]
    a, b = (
        write_lines(tmp_path / name, [document(spans)])
        for name, spans in (("a", sound), ("b", sound + failed))
    )

    code, comparison = checked(a, b)

    assert code == 3
    assert "50.0% of B's requests failed" in comparison["summary"]


@pytest.mark.long
def test_alike_runs_with_bursts_of_failures_are_rarely_called_different(save):
    runs = np.repeat(np.random.default_rng(1).random((30, 2, 30)) < 0.2, 10, axis=2)

    findings = [checked(save("a", a), save("b", b))[1]["differences"][-1]["finding"] for a, b in runs]

    assert findings.count("no_clear_difference") >= 27


@pytest.mark.parametrize("from_rollups", [False, True])
def test_a_day_with_a_twelve_hour_outage_fails_the_check(
    collector, service, database, monkeypatch, from_rollups
):
    for day, failed in enumerate((outage(720, 0, 0), outage(720, 180, 540))):
        service.ingest.traces(run_of(failed, day, DAY_START + day * 86400, every_seconds=120))
    if from_rollups:
        rollups.fold_pending(database)
        monkeypatch.setattr(
            "tailgauge.service.queries.load_served", partial(load_served, max_exact_requests=0)
        )

    code, comparison = checked("chat#2026-09-21", "chat#2026-09-22", "--url", collector.url)

    assert (code, comparison["summary"]) == (1, "B is worse in errors.")


def day_of(day, silent_hours):
    """The ends of a request every two minutes, except in these hours."""
    seconds = (second for second in range(30, 86400, 120) if second // 3600 not in silent_hours)
    return [DAY_START + day * 86400 + second for second in seconds]


@pytest.mark.parametrize("silent_hours", [range(12), range(6, 18), range(12, 24), range(9, 10)], ids=str)
@pytest.mark.long
def test_a_day_with_hours_of_silence_passes_no_check(collector, service, silent_hours):
    service.ingest.traces(export(map(span, day_of(0, ()) + day_of(1, silent_hours) + day_of(2, ()))))
    whole, silent = "chat#2026-09-21", "chat#2026-09-22"

    code, comparison = checked(whole, silent, "--url", collector.url)

    assert code == 3
    assert f"B has no requests for {len(silent_hours) / 24:.0%} of its time" in comparison["summary"]
    assert checked(silent, whole, "--url", collector.url)[0] == 0


def test_silence_in_a_file_is_a_doubt_unless_the_other_has_as_much(tmp_path):
    whole, silent, also_silent = (
        write_lines(tmp_path / str(day), [document(map(span, day_of(day, hours)))])
        for day, hours in enumerate([(), range(6, 18), range(7, 18)])
    )

    code, comparison = checked(whole, silent)

    assert (code, checked(also_silent, silent)[0]) == (3, 0)
    assert comparison["caveats"][-1].endswith("from 2026-09-22 05:59 to 2026-09-22 18:00 UTC.")


def test_a_stored_run_with_all_failures_in_its_last_block_is_worse(collector, sql):
    """Schema 0010 holds runs whose blocks were cut by their successes alone."""
    client = Client(collector.url)
    a, b = (
        client.store_run("run", run_of(outage(150, first, 150)).SerializeToString()).id for first in (150, 20)
    )
    figures = client.run(b).figures.model_dump(mode="json")
    [part] = figures["parts"]
    blocks = [block | {"requests": 1, "errors": 0} for block in part["blocks"][:20]]
    blocks[-1] |= {"requests": 131, "errors": 130}
    figures["parts"] = [{"side": part["side"], "blocks": blocks}]
    sql(f"UPDATE runs SET document = '{json.dumps(figures)}' WHERE id = {b}")

    [comparison] = client.comparison({"a": f"run:{a}", "b": f"run:{b}"}).comparisons

    assert comparison.differences[-1].finding == "worse"


def test_a_files_warning_is_among_the_caveats(collector, tmp_path):
    path = tmp_path / "undated.csv"
    path.write_text("ttft_ms,status\n" + "".join(f"{40 + row % 7},200\n" for row in range(120)))
    client = Client(collector.url)
    run = client.run(client.store_run(path.name, path.read_bytes()).id)

    [stored] = client.comparison({"a": f"run:{run.entry.id}", "b": f"run:{run.entry.id}"}).comparisons

    assert f"Warning for B: {run.figures.warnings[0]}" in stored.caveats
    assert any(caveat.startswith("Warning for B: ") for caveat in checked(path, path)[1]["caveats"])


@pytest.mark.long
def test_a_level_that_was_cut_off_passes_no_check(collector, tmp_path, monkeypatch):
    monkeypatch.setattr("tailgauge.reports.certificate.to_svgs", lambda specs: ["<svg/>"] * len(specs))
    config, whole, cut = tmp_path / "sla.toml", tmp_path / "whole.json", tmp_path / "cut.json"
    config.write_text(
        '[[objective]]\nname = "up"\nkind = "availability"\ntarget_percent = 90\ncontractual = true'
    )
    with ScriptedServer(Script(ttft_seconds=0.005, gap_seconds=0.002)) as server:
        flags = "--concurrency 8 --requests 120 --prompt-tokens 64 --output-tokens 3 --tolerance 20s"
        tailgauge("certify", server.url, *flags.split(), "--config", config, "--output", tmp_path / "whole")
    certificate = json.loads(whole.read_text())
    certificate["levels"][0]["client"]["kept_up"] = True  # Whatever the test machine's load.
    whole.write_text(json.dumps(certificate))
    certificate["levels"][0] |= {"cut_off": True, "unfinished": 8, "warnings": ["It was ended early."]}
    cut.write_text(json.dumps(certificate))
    client = Client(collector.url)
    a, b = (client.store_run(path.name, path.read_bytes()).id for path in (whole, cut))

    [stored] = client.comparison({"a": f"run:{a}", "b": f"run:{b}"}).comparisons

    assert [checked(whole, path)[0] for path in (whole, cut)] == [0, 3]
    assert [tailgauge("analyze", path, "--config", config, "--check").exit_code for path in (whole, cut)] == [
        0,
        3,
    ]
    assert "Warning for B: It was ended early." in stored.caveats
    assert "B's run was cut off" in stored.summary


def test_analyze_does_not_pass_a_few_even_streams_among_failures(save):
    """Ten requests have enough token gaps for the tail ratio."""
    sound, failing = save("a", [False] * 10, gaps=20), save("b", outage(50, 10, 50), gaps=20)

    assert [tailgauge("analyze", path, "--check").exit_code for path in (sound, failing)] == [0, 3]
