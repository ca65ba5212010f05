"""Checks that the benchmark of the diagnosis counts every mistake, and runs a small slice of it."""

from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from benchmarks.scoring import IncidentMatcher, Score
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import CauseShare, Culprit, Incident
from tailgauge.simulator.scenarios import SHAPES, shaped_scenario
from tests.support.prerequisites import ROOT

RIGHT = Score(
    seed=0,
    tags=(),
    true_causes=("gpu_neighbor",),
    true_slowdown=1.5,
    reported_causes=("gpu_neighbor",),
    right_accusations=1,
    wrong_accusations=0,
    are_neighbors_accused=[True],
    are_culprits_named=[True],
    is_symptom_right=True,
    are_shares_right=None,
    unrelated_causes=[],
    start_error_seconds=0,
    is_slowdown_in_interval=None,
    tail_ratio=1,
    hbm_ratio=0.5,
)
MISSED = replace(RIGHT, reported_causes=(), right_accusations=0, are_neighbors_accused=[False])
ACCUSING = replace(RIGHT, wrong_accusations=1)


@pytest.fixture
def benchmark(monkeypatch):
    """Imports the script as it imports its own helpers, from its folder."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import diagnosis

    return diagnosis


@pytest.mark.parametrize(
    ("cause", "name", "node", "start_seconds", "is_wrong"),
    [
        ("gpu_neighbor", "embedder", "sim-01", 0, False),
        ("gpu_neighbor", None, "sim-01", 0, False),
        ("gpu_neighbor", "notebook", "sim-01", 0, True),
        ("cpu_neighbor", None, "sim-01", 0, True),
        ("gpu_neighbor", "embedder", "sim-02", 0, True),
        ("gpu_neighbor", "embedder", "sim-01", -100, True),
    ],
)
def test_a_neighbor_among_the_later_causes_is_an_accusation_too(cause, name, node, start_seconds, is_wrong):
    scenario = shaped_scenario(0, "two_causes")
    start = scenario.start_unix_seconds + scenario.onset_seconds + start_seconds
    accusation = CauseShare(cause=cause, share=0.4, culprit=name and Culprit(pid="1", name=name))
    incident = Incident(
        deployment="chat",
        replica=node,
        node=node,
        start=datetime.fromtimestamp(start, UTC),
        end=datetime.fromtimestamp(start + 60, UTC),
        cause="gpu_throttling",
        causes=[CauseShare(cause="gpu_throttling", share=0.6, culprit=None), accusation],
        slowdown=1.8,
        culprit=None,
        summary="",
        simulated=True,
    )

    assert IncidentMatcher(scenario).list_wrong_accusations([incident]) == [accusation] * is_wrong


@pytest.mark.parametrize(
    ("scores", "quiet_scores", "missed"),
    [
        ([RIGHT] * 95 + [MISSED] * 5, [RIGHT], []),
        ([RIGHT] * 94 + [MISSED] * 6, [], ["right cause is 0.940", "neighbor recall is 0.940"]),
        ([RIGHT] * 98 + [ACCUSING] * 2, [], ["neighbor precision is 0.980"]),
        ([RIGHT], [ACCUSING], ["quiet hours: 1 accusations"]),
    ],
)
def test_each_target_is_checked(benchmark, scores, quiet_scores, missed):
    cases = [(benchmark.BenchmarkCase("gpu_bursts", "bursty", 0), score) for score in scores]

    lines = benchmark.list_missed_targets(cases, quiet_scores)

    assert all(words in line for words, line in zip(missed, lines, strict=True))


def test_good_totals_do_not_hide_a_shape_that_is_never_found(benchmark):
    cases = [(benchmark.BenchmarkCase("gpu_bursts", "poisson", 0), RIGHT)] * 200
    cases += [(benchmark.BenchmarkCase("second_node", "poisson", 0), MISSED)] * 4

    assert benchmark.list_missed_targets(cases, []) == [
        "second_node, poisson: right cause is 0/4, far below 0.95"
    ]


def test_a_run_of_nothing_is_refused(benchmark):
    with pytest.raises(SystemExit, match="2"):
        benchmark.main(["--incidents", "0", "--quiet-hours", "0"])


@pytest.mark.long
@pytest.mark.parametrize(
    ("arrivals", "seed", "rows"),
    [
        ("poisson", "0", SHAPES),
        ("bursty", "1", ("cpu_bursts", "gpu_bursts", "two_causes", "second_node", "quiet")),
    ],
)
def test_a_slice_of_the_benchmark_meets_its_targets(benchmark, arrivals, seed, rows):
    """Guards cases that are diagnosed rightly today. Only the whole benchmark measures the accuracy."""
    sizes = ["--incidents", "1", "--quiet-hours", "1", "--workers", "1"]

    assert benchmark.main(["--first-seed", seed, "--arrivals", arrivals, *sizes, "--rows", *rows]) == 0


def test_metrics_alone_are_scored_on_telling_faults_from_own_load(benchmark):
    from metrics_alone import MetricsCase, MetricsScore, list_missed_metrics_targets, tally_metrics_cases

    def score(cause, reported, slowdown=1.5):
        return MetricsCase(15, "poisson", cause, 0), MetricsScore(
            slowdown, reported and Cause(reported), [], 0
        )

    cases = [
        score("cpu_neighbor", "unexplained"),
        score("cpu_neighbor", "own_load"),
        score("gpu_neighbor", None),
        score("gpu_neighbor", None, slowdown=1.2),
        score("own_load", "unexplained"),
        score("own_load", "own_load"),
    ]

    assert tally_metrics_cases(cases) == ((1, 2), (1, 3), (1, 2), (1, 2), (1, 5), 0, 0)
    assert len(list_missed_metrics_targets(cases)) == 2

    strays = [SimpleNamespace(slowdown=slowdown) for slowdown in (1.2, 1.4)]
    quiet_hour = MetricsCase(15, "poisson", "quiet", 0), MetricsScore(1, None, strays, 0)
    tallies = tally_metrics_cases([*cases, quiet_hour])
    assert (tallies.precision, tallies.small_strays) == ((1, 3), 1)


@pytest.mark.long
def test_a_slice_of_the_rows_for_metrics_meets_its_targets(benchmark):
    options = ["--first-seed", "0", "--arrivals", "poisson", "--metrics-scale", "0.08", "--workers", "1"]

    assert benchmark.main([*options, "--rows", "metrics"]) == 0
