"""Tests the diagnosis on a recording of a real H100. Its README says what was done when."""

import json

import pytest

from benchmarks.gpu_drill.score import Verdict, judge
from benchmarks.gpu_drill.truth import Truth
from tailgauge.analysis.recording import analyze_recording
from tailgauge.cli.files.analyze import read_recording
from tailgauge.readers.input_file import FileOptions
from tests.support.prerequisites import ROOT

DRILL = ROOT / "examples" / "h100-drill"


def test_both_neighbors_are_named_with_their_cost_and_nothing_else_is_found():
    truth = Truth.load(DRILL)
    requests, series, skips, _ = read_recording(sorted(DRILL.glob("*.gz")), FileOptions())

    summary = analyze_recording(requests, series, skips)

    findings = judge(truth, json.loads(summary.model_dump_json()), were_processes_visible=True)
    assert [finding.verdict for finding in findings] == [Verdict.OK] * 4
    assert [(incident.symptom, incident.slowdown) for incident in summary.incidents] == [
        (symptom, pytest.approx(neighbor.slowdown, rel=0.03))
        for symptom, neighbor in zip(("slowdown", "jitter"), truth.neighbors, strict=True)
    ]
