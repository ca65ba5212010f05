"""Covers what `tailgauge analyze` prints for deployments without spans, and for many of them."""

import shlex

from tailgauge.cli.files.output import print_summary
from tailgauge.model.latency.summary import FleetSummary
from tests.support.counted_requests import CountedEngine, summarize_counted
from tests.support.incidents import TRAINER, make_finding, make_share


def test_bounds_are_printed_beside_the_mean_with_a_flag_that_can_be_copied(capsys):
    print_summary(FleetSummary(deployments=[summarize_counted([CountedEngine()])], incidents=[], skipped={}))

    lines = capsys.readouterr().out.splitlines()
    assert "TTFT 1,200 200 ms 100 to 250 ms 100 to 250 ms 100 to 250 ms" in [
        " ".join(line.split()) for line in lines
    ]
    assert any(line.startswith("Tail ratio undecided.") for line in lines)
    assert shlex.split(lines[-1])[-2] == "--custom-histogram-buckets"


def test_a_week_of_a_fleet_is_short_and_leads_with_the_most_harmful_cause(capsys):
    deployment = summarize_counted([CountedEngine()])
    deployments = [deployment.model_copy(update={"name": f"d{number}"}) for number in range(50)]
    bursts = [
        make_finding(make_share("own_load"), is_open=False, deployment=f"d{n % 50}") for n in range(400)
    ]
    neighbor = make_finding(make_share("gpu_neighbor", 1, TRAINER), is_open=False, deployment="d7")
    incidents = [finding.incident for finding in (*bursts, neighbor)]

    print_summary(FleetSummary(deployments=deployments, incidents=incidents, skipped={}))

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert len(lines) < 60
    assert (lines[0], lines[2]) == ("401 incidents", "GPU neighbor: trainer 1 1 100 s 1.80×")
    assert lines[6].startswith("d7 1,200")
    assert "And 30 more deployments: 30 undecided." in lines
