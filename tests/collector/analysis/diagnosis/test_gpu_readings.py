"""Tests that the quirks of a real GPU's readings accuse nobody, on simulated scenes."""

from dataclasses import replace

import numpy as np
import pytest

from tailgauge.analysis.diagnosis.causes.neighbors.gpu_activity import (
    is_chance,
    is_misattributed,
    remove_sampling_noise,
)
from tailgauge.simulator.demo_fleet import CHAT, CODE
from tailgauge.simulator.micro_bursts import MicroBursts
from tailgauge.simulator.spec import ScrapeSpec
from tests.support.scenes import find_scene_incidents, simulate_scene


def list_causes(scene):
    return [
        part.cause
        for incident in find_scene_incidents(*scene, several_causes=True)
        for part in incident.causes
    ]


def read_values(batch, metric, name=None):
    named = [series for series in batch["series"] if series["labels"].get("name") == name]
    return np.concatenate([series["values"].get(metric, []) for series in named])


def test_smoothing_removes_chance_and_keeps_real_changes():
    true_activity = np.repeat([0, 0.1, 0.6, 0, 0.6, 0], [20, 30, 3, 2, 3, 20])
    readings = np.random.default_rng(0).binomial(25, true_activity) / 25

    smoothed = remove_sampling_noise(readings)

    assert np.ptp(readings[20:50]) > 0.15
    assert smoothed[20:50] == pytest.approx(0.1, abs=0.03)
    assert smoothed == pytest.approx(true_activity, abs=0.12)


def test_a_small_steady_neighbor_is_no_jitter_although_it_reads_like_bursts():
    scene = simulate_scene(gpu_share_lost=0.1, spec={"token_gaps": "plugin"})

    [incident] = find_scene_incidents(*scene)

    assert np.mean(read_values(scene[1], "sm_active_ratio", "embedder") == 0) > 0.3
    assert (incident.symptom, incident.culprit.name) == ("slowdown", "embedder")


@pytest.mark.long
def test_pulses_of_many_seconds_are_no_short_bursts():
    [incident] = find_scene_incidents(*simulate_scene(gpu_share_lost=0.27, duty=(9, 15)))

    assert (incident.symptom, incident.culprit.name) == ("slowdown", "embedder")


def test_a_light_user_is_not_blamed_for_the_work_of_a_partly_idle_engine():
    workload = replace(CHAT, requests_per_second=3, median_output_tokens=12)
    scene = simulate_scene(light_user_wakes_per_second=15, unseen_slowdown=1.15, spec={"workload": workload})

    assert read_values(scene[1], "sm_active_ratio", "health-probe").mean() > 0.05  # It takes under 0.01.
    assert list_causes(scene) == ["unexplained"]


def test_a_light_user_is_not_blamed_for_the_pauses_of_the_engine():
    bursts = MicroBursts(seconds=0.2, every_seconds=2)
    export, batch = simulate_scene(
        light_user_wakes_per_second=15, cpu_bursts=bursts, spec={"token_gaps": "plugin"}
    )
    # Without the wait for a CPU, the bursts look like the engine's own pauses for garbage collection.
    for series in batch["series"]:
        series["values"].pop("runqueue_wait_ratio", None)

    assert read_values(batch, "sm_active_ratio", "health-probe").mean() > 0.025
    assert list_causes((export, batch)) == ["unexplained"]


@pytest.mark.long
@pytest.mark.parametrize("prometheus", [None, ScrapeSpec(15)])
def test_the_dips_of_a_gpus_own_prefills_are_not_throttling(prometheus):
    spec = {"workload": CODE, "prometheus": prometheus}
    scene = simulate_scene(
        seed=1, seconds=900, start=600, end=780, load_factor=3, unseen_slowdown=1.2, spec=spec
    )

    assert read_values(scene[1], "sm_clock_mhz").min() < 1500
    assert list_causes(scene)
    assert "gpu_throttling" not in list_causes(scene)


@pytest.mark.long
@pytest.mark.parametrize(
    ("prometheus", "reason"), [(None, "under its power cap"), (ScrapeSpec(15), "no stated")]
)
def test_a_lowered_power_limit_is_throttling(prometheus, reason):
    fault = {"clock_ratio": 0.55, "clock_event": "power_cap", "spec": {"prometheus": prometheus}}

    [incident] = find_scene_incidents(*simulate_scene(seconds=900, start=600, end=720, **fault))

    assert (incident.cause, incident.responsible) == ("gpu_throttling", "unknown")
    assert reason in incident.summary


@pytest.mark.parametrize(
    ("active_seconds", "busy_ratio_while_active", "is_artifact"),
    [(3, 0.84, True), (7, 0.74, True), (7, 0.84, False)],
    ids=["a few draws", "the GPU is no busier", "real bursts"],
)
def test_faint_activity_counts_only_if_it_is_frequent_and_adds_work(
    active_seconds, busy_ratio_while_active, is_artifact
):
    is_active = np.arange(50) < active_seconds
    busy_ratio = np.where(is_active, busy_ratio_while_active, 0.76)
    use = 0.15 * is_active

    assert (is_chance(use) or is_misattributed(use, busy_ratio)) == is_artifact
