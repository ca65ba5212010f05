"""Checks that the GPU drill's score counts every mistake, and runs a short drill over stand-ins."""

import gzip
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from benchmarks.gpu_drill import score
from benchmarks.gpu_drill.__main__ import main
from benchmarks.gpu_drill.recorder import record_drill
from benchmarks.gpu_drill.truth import NeighborPhase, Truth
from tailgauge.model.diagnosis.causes import Cause, CauseKind
from tailgauge.model.diagnosis.incidents import CauseShare, Culprit, Incident
from tailgauge_agent.shared.errors import TailgaugeError
from tests.support.agent.cuda import install_gpu
from tests.support.agent.nvml import GPU_0
from tests.support.payloads import json_lines
from tests.support.prerequisites import ROOT
from tests.support.programs import is_alive

TRUTH = Truth(
    gpu=GPU_0,
    hardware="a GPU",
    torch_version="2",
    start_unix_seconds=0,
    end_unix_seconds=390,
    request_count=900,
    quiet_step_seconds=0.015,
    neighbors=[
        NeighborPhase("steady", "drill-steady", 7, 110, 170, [], slowdown=2),
        NeighborPhase("bursty", "drill-bursty", 8, 240, 340, [], slowdown=1.07),
    ],
)


def make_incident(start, end, *causes):
    """Return an incident's JSON. Each cause is given as its name, and its culprit's name and pid if any."""
    shares = [
        CauseShare(cause=cause, share=0.5, culprit=Culprit(name=who[0], pid=who[1]) if who else None)
        for cause, *who in causes
    ]
    incident = Incident(
        deployment="drill",
        replica="drill-node",
        node="drill-node",
        start=datetime.fromtimestamp(start, UTC),
        end=end and datetime.fromtimestamp(end, UTC),
        cause=shares[0].cause,
        causes=shares,
        slowdown=1.5,
        culprit=shares[0].culprit,
        summary="",
        simulated=False,
    )
    return incident.model_dump(mode="json")


BY_STEADY = ("gpu_neighbor", "drill-steady", "7")
BY_BURSTY = ("gpu_neighbor", "drill-bursty", "8")
STEADY = make_incident(105, 175, BY_STEADY)
BURSTY = make_incident(245, None, BY_BURSTY)
UNNAMED_STEADY = make_incident(110, 170, ("gpu_neighbor",))
UNEXPLAINED_BURSTS = make_incident(240, 340, ("unexplained",))
WHOLE_RECORDING = {
    "name": "drill",
    "requests": 900,
    "token_gaps_at": "engine",
    "coverage": {"diagnosed_seconds": 390},
}


def judge(incidents, truth=TRUTH, is_visible=True):
    """Return the verdicts on the incidents of a whole recording, and the exit code."""
    findings = score.judge(truth, {"incidents": incidents, "deployments": [WHOLE_RECORDING]}, is_visible)
    return " ".join(finding.verdict for finding in findings[1:]), score.choose_exit_code(findings)


@pytest.mark.parametrize(
    ("incidents", "expected"),
    [
        ([STEADY, BURSTY], ("ok ok ok", 0)),
        ([STEADY, BURSTY, make_incident(20, 40, ("gpu_throttling",))], ("ok ok ok note", 0)),
        ([], ("MISSED MISSED ok", 1)),
        ([STEADY, UNEXPLAINED_BURSTS], ("ok MISSED ok note", 1)),
        ([UNNAMED_STEADY, BURSTY], ("MISSED ok ok", 1)),
        ([make_incident(110, 125, BY_STEADY), BURSTY], ("MISSED ok ok", 1)),
        ([make_incident(0, None, BY_STEADY), BURSTY], ("MISSED ok FALSE", 1)),
        ([STEADY, BURSTY, make_incident(20, 60, BY_STEADY)], ("ok ok FALSE", 1)),
        ([STEADY, make_incident(240, 340, BY_STEADY)], ("ok MISSED FALSE", 1)),
        ([make_incident(110, 170, BY_STEADY, BY_BURSTY), BURSTY], ("ok ok FALSE", 1)),
        ([make_incident(110, 170, ("cpu_neighbor", "drill-steady", "7")), BURSTY], ("MISSED ok FALSE", 1)),
    ],
)
def test_a_miss_or_a_false_accusation_fails_the_drill(incidents, expected):
    assert judge(incidents) == expected


@pytest.mark.parametrize(
    ("incidents", "expected"),
    [
        ([UNNAMED_STEADY, make_incident(240, 340, ("gpu_neighbor", None, "908"))], ("ok ok ok", 0)),
        ([UNNAMED_STEADY, UNEXPLAINED_BURSTS], ("ok unsure ok note", 3)),
        ([UNNAMED_STEADY], ("ok MISSED ok", 1)),
        ([make_incident(110, 170, ("gpu_neighbor", "bash", "907")), BURSTY], ("MISSED ok FALSE", 1)),
    ],
)
def test_no_name_is_expected_where_the_processes_are_not_visible(incidents, expected):
    assert judge(incidents, is_visible=False) == expected


def test_a_harmless_neighbor_is_no_pass():
    harmless = replace(TRUTH, neighbors=[replace(TRUTH.neighbors[0], slowdown=1.004)])

    assert judge([], harmless) == ("unsure ok", 3)


@pytest.mark.parametrize(
    ("loss", "verdicts"),
    [
        ({"requests": 899}, "MISSED ok ok ok"),
        ({"token_gaps_at": None}, "MISSED ok ok ok"),
        ({"name": "another"}, "MISSED ok ok unsure"),
        ({"coverage": {"diagnosed_seconds": 0}}, "ok ok ok unsure"),
    ],
)
def test_a_recording_that_is_not_whole_or_not_diagnosed_is_no_pass(loss, verdicts):
    summary = {"incidents": [STEADY, BURSTY], "deployments": [WHOLE_RECORDING | loss]}

    assert [finding.verdict for finding in score.judge(TRUTH, summary, True)] == verdicts.split()


def test_every_cause_that_accuses_a_neighbor_is_scored():
    assert {cause for cause in Cause if cause.kind is CauseKind.NEIGHBOR} == score.NEIGHBOR_CAUSES


def test_without_the_collectors_package_it_says_how_to_score_elsewhere(tmp_path, monkeypatch, capsys):
    TRUTH.save(tmp_path)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))

    assert main(["--score", str(tmp_path)]) == 3
    assert f"python -m benchmarks.gpu_drill --score {tmp_path}" in capsys.readouterr().out


def test_it_neither_overwrites_a_folder_nor_scores_an_unfinished_drill(tmp_path):
    (tmp_path / "agent.log").touch()

    with pytest.raises(TailgaugeError, match="is not empty"):
        main(["--cpu", str(tmp_path)])
    with pytest.raises(TailgaugeError, match="holds no finished drill"):
        main(["--score", str(tmp_path)])


def test_it_imports_nothing_from_the_collectors_package_or_for_vllm():
    program = "import sys, benchmarks.gpu_drill.__main__, benchmarks.gpu_drill.engine; print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()

    assert not {"tailgauge", "numpy", "pandas", "torch", "tailgauge_agent.taps.vllm_plugin"} & set(modules)


@pytest.fixture
def stand_in_torch(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/support/agent/stand_in_torch.py", tmp_path / "torch.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))


@pytest.mark.long
@pytest.mark.usefixtures("stand_in_torch")
def test_a_short_drill_leaves_a_recording_that_is_read_whole(tmp_path, nvml, monkeypatch, capsys):
    install_gpu(tmp_path, nvml, monkeypatch)
    monkeypatch.setattr("benchmarks.gpu_drill.recorder.PHASES", ((None, 5), ("steady", 1), ("bursty", 1)))
    folder = tmp_path / "my drill"

    record_drill(folder, gpu_number=0, force=False)

    truth = Truth.load(folder)
    assert (truth.gpu, [phase.pattern for phase in truth.neighbors]) == (GPU_0, ["steady", "bursty"])
    assert not any(is_alive(phase.pid) for phase in truth.neighbors)
    all_series = [series for batch in json_lines(folder / "samples.jsonl.gz") for series in batch["series"]]
    scopes = {series["scope"] for series in all_series if series["labels"].get("deployment") == "drill"}
    assert scopes == {"engine", "latency", "process"}
    assert GPU_0.encode() in gzip.decompress((folder / "spans.otlp.pb.gz").read_bytes())
    # A few seconds give no baseline, so nothing can be found.
    assert main(["--score", str(folder)]) in (1, 3)
    count = truth.request_count
    assert f"ok       the analysis read {count} of {count} requests, with their" in capsys.readouterr().out


@pytest.mark.long
@pytest.mark.usefixtures("stand_in_torch")
def test_a_gpu_that_is_in_use_is_refused_and_a_failure_of_pytorch_is_named(tmp_path, nvml, monkeypatch):
    install_gpu(tmp_path, nvml, monkeypatch, {"pid0": 4120})
    monkeypatch.setenv("STAND_IN_TORCH_IS_FULL", "1")

    with pytest.raises(TailgaugeError, match="is in use"):
        main([str(tmp_path / "drill")])
    with pytest.raises(TailgaugeError, match=r"engine-\d+: PyTorch failed: CUDA out of memory"):
        main(["--force", str(tmp_path / "drill")])
    assert not (tmp_path / "drill").exists()
