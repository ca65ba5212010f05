"""Tests that a simulated fault gets its cause and culprit, and that a bystander is never given as the cause.

The analysis gets only the spans and samples. A fault lasts from second 300 to second 420.
"""

from dataclasses import replace

import pytest

from tailgauge.model.captions import list_blind_spots
from tailgauge.simulator.demo_fleet import CODE
from tailgauge_agent.shared.otlp.messages import set_attribute
from tests.support.payloads import T0, batch, series
from tests.support.scenes import (
    analyze_scene,
    find_scene_incidents,
    get_incident_seconds,
    make_faulty_node,
    simulate_scene,
)

ALWAYS = range(1, 601)
DURING = range(301, 421)
GPU_NEIGHBOR = {"gpu_share_lost": 0.35}
CPU_NEIGHBOR = {"cpu_share_lost": 0.55}
UNSEEN_SLOWDOWN = {"unseen_slowdown": 1.4}
# The series ids of two of the simulated processes.
ENGINE_PROCESS = "4100:1"
NEIGHBOR_PROCESS = "7001:1"


def get_series(samples, source_id):
    """Return the first series in a batch that has this id or this scope."""
    return next(entry for entry in samples["series"] if source_id in (entry["id"], entry["scope"]))


def remove_series(samples, source_id):
    return samples | {
        "series": [entry for entry in samples["series"] if entry is not get_series(samples, source_id)]
    }


def make_gpu_user(samples, seconds, sm_active_ratio, gpu=None, **labels):
    """Return a batch with one more process, which is active on the replica's GPU in these seconds."""
    labels = {"pid": "9", "name": "bystander", "gpu": gpu or get_series(samples, "gpu")["id"]} | labels
    return batch(series("process", "9:1", seconds, labels, sm_active_ratio=sm_active_ratio))


def set_during_fault(samples, source_id, **values):
    for name, value in values.items():
        get_series(samples, source_id)["values"][name][300:420] = [value] * 120


def find_causes(*data):
    return [incident.cause for incident in find_scene_incidents(*data)]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("fault", "cause", "culprit"),
    [
        (GPU_NEIGHBOR, "gpu_neighbor", "embedder"),
        ({"gpu_share_lost": 0.2}, "gpu_neighbor", "embedder"),
        ({"gpu_share_lost": 0.75}, "gpu_neighbor", "embedder"),
        (GPU_NEIGHBOR | {"visible": False}, "gpu_neighbor", None),
        (CPU_NEIGHBOR, "cpu_neighbor", "log-compactor"),
        (CPU_NEIGHBOR | {"visible": False}, "cpu_neighbor", None),
        ({"load_factor": 4}, "own_load", None),
        ({"load_factor": 4, "visible": False}, "own_load", None),
        (UNSEEN_SLOWDOWN, "unexplained", None),
        (UNSEEN_SLOWDOWN | {"visible": False}, "unexplained", None),
    ],
)
def test_each_fault_gets_its_cause(fault, cause, culprit, seed):
    [incident] = find_scene_incidents(*simulate_scene(seed=seed, **fault))

    assert (incident.cause, incident.culprit and incident.culprit.name) == (cause, culprit)
    assert get_incident_seconds(incident) == pytest.approx(
        (300, 420), abs=6 if cause.endswith("neighbor") else 35
    )
    assert incident.simulated


def test_own_load_has_no_slowdown_and_an_unseen_one_is_measured():
    [burst] = find_scene_incidents(*simulate_scene(load_factor=4))
    [unseen] = find_scene_incidents(*simulate_scene(**UNSEEN_SLOWDOWN))

    assert burst.slowdown == pytest.approx(1, abs=0.05)
    assert unseen.slowdown == pytest.approx(1.4, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_quiet_half_hour_has_no_incident(seed):
    assert find_causes(*simulate_scene(1800, seed=seed)) == []


def test_a_neighbor_that_stays_for_most_of_the_data_is_not_learned():
    [incident] = find_scene_incidents(*simulate_scene(900, start=60, end=9999, **GPU_NEIGHBOR))

    assert (incident.cause, get_incident_seconds(incident)) == (
        "gpu_neighbor",
        (pytest.approx(60, abs=5), None),
    )


def test_a_loud_counter_without_a_slowdown_is_no_incident():
    spans, samples = simulate_scene()
    set_during_fault(samples, ENGINE_PROCESS, runqueue_wait_ratio=0.3)

    assert find_causes(spans, samples, make_gpu_user(samples, DURING, 0.6)) == []


@pytest.mark.parametrize(
    "bystander",
    [
        {"seconds": DURING, "sm_active_ratio": 0},
        {"seconds": DURING, "sm_active_ratio": 0.9, "gpu": "GPU-elsewhere"},
        {"seconds": ALWAYS, "sm_active_ratio": 0.3},
        {"seconds": range(150, 560), "sm_active_ratio": 0.3},
        {"seconds": DURING, "sm_active_ratio": 0.06},
        {"seconds": DURING, "sm_active_ratio": 0.9, "name": "nvidia-cuda-mps-server"},
        {"seconds": DURING, "sm_active_ratio": 0.9, "deployment": "chat", "replica": "gpu-07"},
    ],
    ids=[
        "idle",
        "another GPU",
        "always there",
        "harmless before",
        "too faint",
        "MPS server",
        "engine worker",
    ],
)
def test_a_bystander_is_not_the_cause(bystander):
    spans, samples = simulate_scene(**UNSEEN_SLOWDOWN)

    assert find_causes(spans, samples, make_gpu_user(samples, **bystander)) == ["unexplained"]


def test_a_bystander_during_a_burst_is_not_the_cause():
    spans, samples = simulate_scene(load_factor=4)

    assert find_causes(spans, samples, make_gpu_user(samples, DURING, 0.4)) == ["own_load"]


def test_the_newcomer_is_named_rather_than_a_busier_old_tenant():
    spans, samples = simulate_scene(gpu_share_lost=0.25)

    [incident] = find_scene_incidents(spans, samples, make_gpu_user(samples, ALWAYS, 0.45))

    assert incident.culprit.name == "embedder"


@pytest.mark.parametrize("labels", [{"deployment": "code"}, {"deployment": "chat", "replica": "sibling"}])
def test_another_monitored_engine_can_be_the_neighbor(labels):
    spans, samples = simulate_scene(**GPU_NEIGHBOR)
    get_series(samples, NEIGHBOR_PROCESS)["labels"] |= labels

    [incident] = find_scene_incidents(spans, samples)

    assert incident.culprit.deployment == labels["deployment"]


def test_an_engine_that_no_agent_marked_is_not_taken_for_a_neighbor():
    spans, samples = simulate_scene(**UNSEEN_SLOWDOWN)
    get_series(samples, ENGINE_PROCESS)["labels"] = {"pid": "4100", "gpu": get_series(samples, "gpu")["id"]}
    set_during_fault(samples, ENGINE_PROCESS, sm_active_ratio=1.0)

    assert find_causes(spans, samples) == ["unexplained"]


def test_requests_that_left_no_span_are_not_taken_for_a_hidden_neighbor():
    spans, samples = simulate_scene(visible=False, **GPU_NEIGHBOR)
    set_during_fault(samples, "engine", output_tokens_per_second=600)

    assert find_causes(spans, samples) == ["unexplained"]


def test_the_engines_quota_is_not_a_neighbor():
    spans, samples = simulate_scene(**CPU_NEIGHBOR)
    set_during_fault(samples, ENGINE_PROCESS, cpu_throttled_ratio=0.4)

    [incident] = find_scene_incidents(spans, samples)

    assert (incident.cause, incident.responsible) == ("cpu_quota", "us")


def test_the_engines_threads_are_not_a_neighbor():
    spans, samples = simulate_scene(visible=False, **CPU_NEIGHBOR)
    set_during_fault(samples, ENGINE_PROCESS, cpu_cores=13.8)

    assert find_causes(spans, samples) == ["unexplained"]


def test_steal_is_a_neighbor_without_a_name():
    spans, samples = simulate_scene(**UNSEEN_SLOWDOWN)
    set_during_fault(samples, "host", cpu_steal_ratio=0.3)

    [incident] = find_scene_incidents(spans, samples)

    assert (incident.cause, incident.culprit) == ("cpu_neighbor", None)
    assert "hypervisor" in incident.summary


@pytest.mark.parametrize(("seconds", "culprit"), [(range(200, 421), "log-compactor"), (DURING, None)])
def test_a_heavier_process_is_told_apart_by_timing_or_else_nobody_is_named(seconds, culprit):
    rival = batch(series("process", "9:1", seconds, {"pid": "9", "name": "backup"}, cpu_cores=20))

    [incident] = find_scene_incidents(*simulate_scene(**CPU_NEIGHBOR), rival)

    assert (incident.cause, incident.culprit and incident.culprit.name) == ("cpu_neighbor", culprit)


def test_unexplained_says_what_was_ruled_out_and_what_was_not_seen():
    spans, samples = simulate_scene(**UNSEEN_SLOWDOWN)

    [with_process] = find_scene_incidents(spans, samples)
    [without_process] = find_scene_incidents(spans, remove_series(samples, ENGINE_PROCESS))

    assert {"more traffic than usual", "a CPU neighbor", "a GPU neighbor"} <= {*with_process.ruled_out}
    assert {"the engine's wait for a CPU", "who else used its GPUs"} <= {*without_process.unseen} - {
        *with_process.unseen
    }
    assert not {"a CPU neighbor", "a GPU neighbor"} & {*without_process.ruled_out}


@pytest.mark.parametrize(
    ("other_nodes", "node", "cause"), [([], "gpu-07", "gpu_neighbor"), (["gpu-08"], None, "unexplained")]
)
def test_spans_without_a_node_belong_to_the_only_node_that_runs_their_deployment(other_nodes, node, cause):
    spans, samples = simulate_scene(**GPU_NEIGHBOR)
    for key in ("host.name", "tailgauge.gpus", "tailgauge.replica"):
        set_attribute(spans.resource_spans[0].resource, key, "")

    [incident] = find_scene_incidents(
        spans, samples, *(samples | {"node": other_node} for other_node in other_nodes)
    )

    assert (incident.node, incident.cause) == (node, cause)


def test_segments_years_apart_are_analyzed_each_alone():
    spans, samples = simulate_scene(**GPU_NEIGHBOR)
    spans.MergeFrom(make_faulty_node(origin=T0 - 10**8).advance(T0 - 10**8 + 60)[0])

    assert find_causes(spans, samples) == ["gpu_neighbor"]


@pytest.mark.parametrize(
    ("source_id", "values", "cause"),
    [
        (ENGINE_PROCESS, {"runqueue_wait_ratio": 0.3}, "cpu_neighbor"),
        (ENGINE_PROCESS, {"runqueue_wait_ratio": 0.3, "cpu_throttled_ratio": 0.3}, "cpu_quota"),
        ("gpu", {"sm_clock_mhz": 1320}, "gpu_throttling"),
    ],
    ids=["a CPU hog", "the CPU quota", "a falling clock"],
)
def test_a_gpu_co_tenant_is_not_the_cause_of_what_something_else_explains(source_id, values, cause):
    spans, samples = simulate_scene(**UNSEEN_SLOWDOWN)
    get_series(samples, "gpu")["values"]["sm_clock_mhz"] = [1980] * 600
    set_during_fault(samples, source_id, **values)

    assert find_causes(spans, samples, make_gpu_user(samples, DURING, 0.2)) == [cause]


def test_waiting_on_an_idle_host_with_the_quota_unseen_is_unexplained():
    spans, samples = simulate_scene(**UNSEEN_SLOWDOWN)
    set_during_fault(samples, ENGINE_PROCESS, runqueue_wait_ratio=0.3)
    del get_series(samples, ENGINE_PROCESS)["values"]["cpu_throttled_ratio"]

    assert find_causes(spans, samples) == ["unexplained"]


def test_steady_slight_throttling_does_not_stop_the_diagnosis():
    spans, samples = simulate_scene(**GPU_NEIGHBOR)
    get_series(samples, ENGINE_PROCESS)["values"]["cpu_throttled_ratio"] = [0.06] * 600

    assert find_causes(spans, samples) == ["gpu_neighbor"]


def test_a_hidden_neighbor_needs_the_engines_metrics_to_agree():
    spans, samples = simulate_scene(visible=False, **GPU_NEIGHBOR)
    assert find_causes(spans, remove_series(samples, "engine")) == ["unexplained"]

    set_during_fault(samples, "engine", prefill_tokens_per_second=9000)  # Recomputing after preemptions.
    assert not any(cause.endswith("_neighbor") for cause in find_causes(spans, samples))


def test_a_process_that_joins_a_serving_replica_is_not_its_engine():
    spans, samples = simulate_scene(**GPU_NEIGHBOR)
    get_series(samples, ENGINE_PROCESS)["labels"] = {"pid": "4100", "gpu": get_series(samples, "gpu")["id"]}

    [incident] = find_scene_incidents(spans, samples)

    assert incident.culprit.name == "embedder"


def test_a_neighbor_that_comes_in_pulses_is_one_incident():
    [incident] = find_scene_incidents(*simulate_scene(end=450, duty=(7, 20), gpu_share_lost=0.6))

    assert (incident.cause, get_incident_seconds(incident)) == (
        "gpu_neighbor",
        pytest.approx((300, 447), abs=6),
    )


def test_a_gpu_that_is_always_shared_is_said_to_be():
    [deployment] = analyze_scene(*simulate_scene(start=0, end=9999, **GPU_NEIGHBOR)).deployments

    assert list_blind_spots(deployment) == [
        "its GPU is nearly always shared, and a steady cost of that cannot be seen"
    ]


def test_on_a_gpu_that_is_always_shared_a_cpu_neighbor_that_slows_both_users_is_found():
    spans, samples = simulate_scene(cpu_share_lost=0.35)
    gpu = next(entry for entry in samples["series"] if entry["scope"] == "gpu")
    activity = [0.05 if 300 < second <= 420 else 0.2 for second in range(1, 601)]
    labels = {"pid": "77", "name": "sharer", "gpu": gpu["id"]}
    samples["series"].append(series("process", "77:1", range(1, 601), labels, sm_active_ratio=activity))

    [incident] = find_scene_incidents(spans, samples)

    assert (incident.cause, incident.culprit.name) == ("cpu_neighbor", "log-compactor")


def test_a_job_that_takes_over_from_another_gets_a_separate_incident():
    spans, samples = simulate_scene(**GPU_NEIGHBOR)
    taking_turns = [
        make_gpu_user(samples, range(301, 361), 0.45, name="first"),
        make_gpu_user(samples, range(361, 421), 0.45, name="second"),
    ]
    taking_turns[1]["series"][0]["id"] = "10:1"

    incidents = find_scene_incidents(spans, remove_series(samples, NEIGHBOR_PROCESS), *taking_turns)

    assert [(incident.culprit.name, get_incident_seconds(incident)) for incident in incidents] == [
        ("first", pytest.approx((300, 360), abs=5)),
        ("second", pytest.approx((360, 420), abs=5)),
    ]


def test_a_neighbor_is_ruled_out_by_a_slowdown_that_outlasts_it_unless_another_cause_took_over():
    spans, samples = simulate_scene(end=540, **UNSEEN_SLOWDOWN)
    neighbor = make_gpu_user(samples, DURING, 0.4)
    assert find_causes(spans, samples, neighbor) == ["unexplained"]

    get_series(samples, "gpu")["values"]["sm_clock_mhz"][420:540] = [1300] * 120

    assert find_causes(spans, samples, neighbor) == ["gpu_neighbor", "gpu_throttling"]


def test_of_two_engines_that_no_label_tells_apart_only_the_stalled_one_has_an_incident():
    spans, samples = simulate_scene(stalled=True)
    other_spans, other_samples = simulate_scene(seed=1, spec={"node": "other"})
    set_attribute(other_spans.resource_spans[0].resource, "host.name", "gpu-07")
    spans.MergeFrom(other_spans)
    engines = [get_series(samples, "engine"), get_series(other_samples, "engine") | {"id": "second"}]

    incidents = find_scene_incidents(
        spans, batch(*(entry | {"labels": {"deployment": "chat"}} for entry in engines))
    )

    assert [(incident.replica, incident.cause) for incident in incidents] == [("gpu-07", "engine_stall")]


def test_traffic_that_stays_up_and_costs_little_is_no_incident():
    steady = {"workload": replace(CODE, requests_per_second=3, length_sigma=0.2)}

    short = find_causes(*simulate_scene(1500, start=1000, end=1120, spec=steady, load_factor=1.55))
    lasting = find_causes(*simulate_scene(1500, start=1000, end=9999, spec=steady, load_factor=1.55))

    assert (short, lasting) == (["own_load"], [])
