"""Tests jitter, small costs and several causes at once, on simulated scenes."""

from dataclasses import replace

import pytest

from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.micro_bursts import MicroBursts
from tailgauge.simulator.scenarios import incident_scenario, shaped_scenario
from tailgauge.simulator.telemetry import gap_spans
from tests.support.payloads import T0
from tests.support.scenes import (
    analyze_scene,
    find_scene_incidents,
    get_incident_seconds,
    make_faulty_node,
    merge_scenes,
    simulate_scene,
)

GAPS = {"token_gaps": "plugin"}
BURSTS = MicroBursts(seconds=0.2, every_seconds=4)
HOT_GPU = {"clock_ratio": 0.55, "clock_event": "thermal"}


def simulate_changes(*changes, spec=None):
    """Simulates a scene from changes, each of which is a start, an end and fields of `Conditions`."""

    def get_conditions(now):
        conditions = Conditions()
        for start, end, fields in changes:
            if start <= now - T0 < end:
                conditions = replace(conditions, **fields)
        return conditions

    return simulate_scene(spec={**(spec or GAPS), "conditions": get_conditions})


def list_causes(incident):
    return [(part.cause, part.culprit and part.culprit.name) for part in incident.causes]


@pytest.mark.parametrize(
    ("field", "token_gaps", "cause", "culprit"),
    [
        ("gpu_bursts", "plugin", "gpu_neighbor", "embedder"),
        ("cpu_bursts", "tap", "cpu_neighbor", "log-compactor"),
        ("cpu_bursts", None, "cpu_neighbor", "log-compactor"),
    ],
)
def test_micro_bursts_are_jitter_with_their_length_and_rate(field, token_gaps, cause, culprit):
    [incident] = find_scene_incidents(*simulate_scene(spec={"token_gaps": token_gaps}, **{field: BURSTS}))

    assert (incident.symptom, list_causes(incident)) == ("jitter", [(cause, culprit)])
    assert get_incident_seconds(incident) == pytest.approx((300, 420), abs=6)
    assert (incident.stalls.mean_seconds, incident.stalls.every_seconds) == pytest.approx((0.2, 4), rel=0.3)


@pytest.mark.parametrize("token_gaps", ["plugin", None])
def test_time_sliced_bursts_are_rows_of_slower_steps(token_gaps):
    bursts = MicroBursts(seconds=0.4, every_seconds=4, intensity=0.55)

    [incident] = find_scene_incidents(*simulate_scene(spec={"token_gaps": token_gaps}, gpu_bursts=bursts))

    stalls = incident.stalls
    assert (incident.symptom, list_causes(incident)) == ("jitter", [("gpu_neighbor", "embedder")])
    assert get_incident_seconds(incident) == pytest.approx((300, 420), abs=6)
    assert stalls.mean_seconds == pytest.approx(1.2 * stalls.ordinary_gap_seconds, rel=0.15)
    assert (stalls.burst_seconds, stalls.burst_every_seconds) == pytest.approx((0.4, 4), rel=0.3)


@pytest.mark.long
def test_gap_spans_of_a_few_steps_each_show_jitter_and_split_the_tail(monkeypatch):
    # That is how SGLang's gaps are stored: one span for each batch of its exporter.
    monkeypatch.setattr(gap_spans, "_INTERVAL_SECONDS_RANGE", (0.05, 0.15))

    summary = analyze_scene(*make_faulty_node(spec=GAPS, cpu_bursts=BURSTS).advance(T0 + 600))

    [incident] = summary.incidents
    assert (incident.cause, incident.stalls.basis) == ("cpu_neighbor", "token_gaps")
    assert (incident.stalls.mean_seconds, incident.stalls.every_seconds) == pytest.approx((0.2, 4), rel=0.3)
    tails = {window.start.timestamp() - T0: window.tail for window in summary.deployments[0].windows}
    assert all(tail.own_load_ratio > 0.8 for tail in tails.values())
    assert [start for start, tail in tails.items() if tail.outside_ratio] == [300, 360]


def test_bursts_on_other_cores_and_other_gpus_are_no_incident():
    scene = simulate_scene(spec=GAPS, other_core_bursts=BURSTS, far_gpu_bursts=BURSTS)

    assert find_scene_incidents(*scene) == []


def test_a_steady_job_is_not_named_while_too_few_seconds_show_whose_bursts_the_engine_waited_for():
    # The engine is idle in half of the seconds, and fine-tuner runs on other cores in the same minutes.
    scenario = shaped_scenario(300_006, "cpu_bursts")
    [node] = scenario.nodes()

    [incident] = find_scene_incidents(
        *node.advance(scenario.start_unix_seconds + scenario.onset_seconds + 79)
    )

    assert list_causes(incident) == [("cpu_neighbor", None)]
    assert "may be the cause: fine-tuner (pid 7400), log-compactor" in incident.summary


def test_a_steady_job_is_not_named_if_a_pulsed_one_matches_the_wait_second_by_second():
    # checkpoint-loader comes and goes with the pulses, on other cores.
    scenario = incident_scenario(500_007, "cpu_neighbor")
    [node] = scenario.nodes()

    [incident] = find_scene_incidents(*node.advance(scenario.start_unix_seconds + scenario.seconds))

    assert list_causes(incident) == [("cpu_neighbor", None)]
    assert "may be the cause: log-compactor (pid 8200), checkpoint-loader" in incident.summary


@pytest.mark.parametrize(("seed", "cause"), [(400_000, "gpu_neighbor"), (400_001, "cpu_neighbor")])
def test_a_steady_neighbor_whose_level_dips_in_long_prefills_is_not_taken_for_harmless_bursts(seed, cause):
    scenario = shaped_scenario(seed, "second_node")
    scenes = [node.advance(scenario.start_unix_seconds + scenario.seconds) for node in scenario.nodes()]

    [incident] = find_scene_incidents(*merge_scenes(*scenes))

    assert (incident.cause, incident.symptom) == (cause, "slowdown")


def test_bursts_that_have_always_been_there_are_found():
    [incident] = find_scene_incidents(*simulate_scene(spec=GAPS, start=0, end=600, cpu_bursts=BURSTS))

    assert (incident.symptom, list_causes(incident)) == ("jitter", [("cpu_neighbor", "log-compactor")])
    assert incident.end is None


def test_jitter_does_not_hide_an_overload_during_it():
    scene = simulate_changes((240, 540, {"cpu_bursts": BURSTS}), (360, 430, {"load_factor": 4}))

    assert [incident.cause for incident in find_scene_incidents(*scene)] == ["cpu_neighbor", "own_load"]


def test_a_slowdown_around_jitter_does_not_rule_out_its_neighbor():
    scene = simulate_changes((240, 560, {"unseen_slowdown": 1.3}), (400, 430, {"cpu_bursts": BURSTS}))

    slowdown, jitter = find_scene_incidents(*scene)

    assert (slowdown.cause, jitter.cause, jitter.symptom) == ("unexplained", "cpu_neighbor", "jitter")
    assert "a CPU neighbor" not in slowdown.ruled_out


def test_a_steady_neighbor_that_costs_a_tenth_is_one_minor_incident():
    [incident] = find_scene_incidents(*simulate_scene(spec=GAPS, start=240, end=480, gpu_share_lost=0.1))

    assert (incident.symptom, list_causes(incident)) == ("slowdown", [("gpu_neighbor", "embedder")])
    assert get_incident_seconds(incident) == pytest.approx((240, 480), abs=6)
    assert incident.slowdown == pytest.approx(1.1, abs=0.025)
    assert incident.is_minor


def test_a_neighbor_beside_a_hot_gpu_gets_only_its_share():
    def find_slowdown(**fault):
        [incident] = find_scene_incidents(*simulate_scene(**fault), several_causes=True)
        return incident

    neighbor = find_slowdown(gpu_share_lost=0.27)
    heat = find_slowdown(**HOT_GPU)
    both = find_slowdown(gpu_share_lost=0.27, **HOT_GPU)

    assert [neighbor.causes[0].share, heat.causes[0].share] == [1, 1]
    assert neighbor.slowdown == pytest.approx(heat.slowdown, rel=0.1)
    assert sorted(list_causes(both)) == [("gpu_neighbor", "embedder"), ("gpu_throttling", None)]
    assert [part.share for part in both.causes] == pytest.approx([0.5, 0.5], abs=0.1)
    assert (both.cause, both.culprit) == (both.causes[0].cause, both.causes[0].culprit)
    assert not {"a GPU neighbor", "GPU throttling"} & set(both.ruled_out)
    assert "embedder" in both.next_step and "Drain" in both.next_step


def test_a_lower_clock_gets_no_more_of_a_slowdown_than_it_fell():
    [incident] = find_scene_incidents(*simulate_scene(unseen_slowdown=1.8, **HOT_GPU))

    assert list_causes(incident) == [("gpu_throttling", None)]
    assert 1.6 < incident.slowdown ** incident.causes[0].share <= 1 / HOT_GPU["clock_ratio"]


def test_a_neighbor_gets_no_more_of_a_slowdown_than_its_level_allows():
    [incident] = find_scene_incidents(*simulate_scene(cpu_share_lost=0.7, unseen_slowdown=1.6))

    assert list_causes(incident) == [("cpu_neighbor", "log-compactor")]
    assert 0.4 < incident.causes[0].share < 0.75


def test_a_neighbor_that_grows_is_its_cause_throughout():
    scene = simulate_changes((200, 400, {"gpu_share_lost": 0.07}), (400, 560, {"gpu_share_lost": 0.3}))

    incidents = find_scene_incidents(*scene)

    assert [(incident.cause, incident.is_minor) for incident in incidents] == [
        ("gpu_neighbor", True),
        ("gpu_neighbor", False),
    ]
