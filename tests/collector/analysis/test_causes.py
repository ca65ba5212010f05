"""Simulated replicas. The analysis gets only their spans and samples."""

from dataclasses import replace

import pytest

from tailgauge.model.captions import blind_spots
from tailgauge.simulator.fleet import CODE
from tailgauge_agent.otlp.messages import set_attribute
from tests.support.payloads import T0, batch, series
from tests.support.scenes import incidents_of, scene, seconds_of, summary_of, troubled_node

ALWAYS, DURING = range(1, 601), range(301, 421)
GPU_TROUBLE, CPU_TROUBLE, UNSEEN = (
    {"gpu_share_lost": 0.35},
    {"cpu_share_lost": 0.55},
    {"unseen_slowdown": 1.4},
)


def find(samples, source_id):
    return next(one for one in samples["series"] if source_id in (one["id"], one["scope"]))


def without(samples, source_id):
    return samples | {"series": [one for one in samples["series"] if one is not find(samples, source_id)]}


def on_gpu(samples, seconds, sm_active_ratio, gpu=None, **labels):
    labels = {"pid": "9", "name": "bystander", "gpu": gpu or find(samples, "gpu")["id"]} | labels
    return batch(series("process", "9:1", seconds, labels, sm_active_ratio=sm_active_ratio))


def set_during(samples, source_id, **values):
    for name, value in values.items():
        find(samples, source_id)["values"][name][300:420] = [value] * 120


def causes(*data):
    return [incident.cause for incident in incidents_of(*data)]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("trouble", "cause", "culprit"),
    [
        (GPU_TROUBLE, "gpu_neighbor", "embedder"),
        ({"gpu_share_lost": 0.2}, "gpu_neighbor", "embedder"),
        ({"gpu_share_lost": 0.75}, "gpu_neighbor", "embedder"),
        (GPU_TROUBLE | {"visible": False}, "gpu_neighbor", None),
        (CPU_TROUBLE, "cpu_neighbor", "log-compactor"),
        (CPU_TROUBLE | {"visible": False}, "cpu_neighbor", None),
        ({"load_factor": 4}, "own_load", None),
        ({"load_factor": 4, "visible": False}, "own_load", None),
        (UNSEEN, "unexplained", None),
        (UNSEEN | {"visible": False}, "unexplained", None),
    ],
)
def test_each_trouble_gets_its_cause(trouble, cause, culprit, seed):
    [incident] = incidents_of(*scene(seed=seed, **trouble))

    assert (incident.cause, incident.culprit and incident.culprit.name) == (cause, culprit)
    assert seconds_of(incident) == pytest.approx((300, 420), abs=6 if cause.endswith("neighbor") else 35)
    assert incident.simulated


def test_own_load_has_no_slowdown_and_an_unseen_one_is_measured():
    assert incidents_of(*scene(load_factor=4))[0].slowdown == pytest.approx(1, abs=0.05)
    assert incidents_of(*scene(**UNSEEN))[0].slowdown == pytest.approx(1.4, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_quiet_half_hour_has_no_incident(seed):
    assert causes(*scene(1800, seed=seed)) == []


def test_a_neighbor_that_stays_for_most_of_the_data_is_not_learned():
    [incident] = incidents_of(*scene(900, start=60, end=9999, **GPU_TROUBLE))

    assert (incident.cause, seconds_of(incident)) == ("gpu_neighbor", (pytest.approx(60, abs=5), None))


def test_a_loud_counter_without_a_slowdown_is_no_incident():
    spans, samples = scene()
    set_during(samples, "4100:1", runqueue_wait_ratio=0.3)

    assert causes(spans, samples, on_gpu(samples, DURING, 0.6)) == []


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
    ids=["idle", "another GPU", "always there", "harmless before", "too faint", "MPS server", "own worker"],
)
def test_a_bystander_is_not_accused(bystander):
    spans, samples = scene(**UNSEEN)

    assert causes(spans, samples, on_gpu(samples, **bystander)) == ["unexplained"]


def test_a_bystander_during_a_burst_is_not_accused():
    spans, samples = scene(load_factor=4)

    assert causes(spans, samples, on_gpu(samples, DURING, 0.4)) == ["own_load"]


def test_the_newcomer_is_named_rather_than_a_busier_old_tenant():
    spans, samples = scene(gpu_share_lost=0.25)

    [incident] = incidents_of(spans, samples, on_gpu(samples, ALWAYS, 0.45))

    assert incident.culprit.name == "embedder"


@pytest.mark.parametrize("labels", [{"deployment": "code"}, {"deployment": "chat", "replica": "twin"}])
def test_another_watched_engine_can_be_the_neighbor(labels):
    spans, samples = scene(**GPU_TROUBLE)
    find(samples, "7001:1")["labels"] |= labels

    assert incidents_of(spans, samples)[0].culprit.deployment == labels["deployment"]


def test_an_engine_that_no_agent_marked_is_not_accused_of_its_own_work():
    spans, samples = scene(**UNSEEN)
    find(samples, "4100:1")["labels"] = {"pid": "4100", "gpu": find(samples, "gpu")["id"]}
    set_during(samples, "4100:1", sm_active_ratio=1.0)

    assert causes(spans, samples) == ["unexplained"]


def test_requests_that_left_no_span_are_not_taken_for_a_hidden_neighbor():
    spans, samples = scene(visible=False, **GPU_TROUBLE)
    set_during(samples, "engine", output_tokens_per_second=600)

    assert causes(spans, samples) == ["unexplained"]


def test_its_own_quota_is_not_a_neighbor():
    spans, samples = scene(**CPU_TROUBLE)
    set_during(samples, "4100:1", cpu_throttled_ratio=0.4)

    [incident] = incidents_of(spans, samples)

    assert (incident.cause, incident.responsible) == ("cpu_quota", "us")


def test_its_own_threads_are_not_a_neighbor():
    spans, samples = scene(visible=False, **CPU_TROUBLE)
    set_during(samples, "4100:1", cpu_cores=13.8)

    assert causes(spans, samples) == ["unexplained"]


def test_steal_is_a_neighbor_without_a_name():
    spans, samples = scene(**UNSEEN)
    set_during(samples, "host", cpu_steal_ratio=0.3)

    [incident] = incidents_of(spans, samples)

    assert (incident.cause, incident.culprit) == ("cpu_neighbor", None)
    assert "hypervisor" in incident.summary


@pytest.mark.parametrize(("seconds", "culprit"), [(range(200, 421), "log-compactor"), (DURING, None)])
def test_a_heavier_process_is_told_apart_by_timing_or_else_nobody_is_named(seconds, culprit):
    rival = batch(series("process", "9:1", seconds, {"pid": "9", "name": "backup"}, cpu_cores=20))

    [incident] = incidents_of(*scene(**CPU_TROUBLE), rival)

    assert (incident.cause, incident.culprit and incident.culprit.name) == ("cpu_neighbor", culprit)


def test_unexplained_says_what_was_ruled_out_and_what_was_not_seen():
    spans, samples = scene(**UNSEEN)

    [seen], [blind] = incidents_of(spans, samples), incidents_of(spans, without(samples, "4100:1"))

    assert {"more traffic than usual", "a CPU neighbor", "a GPU neighbor"} <= {*seen.ruled_out}
    assert {"the engine's wait for a CPU", "who else used its GPUs"} <= {*blind.unseen} - {*seen.unseen}
    assert not {"a CPU neighbor", "a GPU neighbor"} & {*blind.ruled_out}


@pytest.mark.parametrize(
    ("other_nodes", "node", "cause"), [([], "gpu-07", "gpu_neighbor"), (["gpu-08"], None, "unexplained")]
)
def test_spans_without_a_node_belong_to_the_only_node_that_runs_their_deployment(other_nodes, node, cause):
    spans, samples = scene(**GPU_TROUBLE)
    for key in ("host.name", "tailgauge.gpus", "tailgauge.replica"):
        set_attribute(spans.resource_spans[0].resource, key, "")

    [incident] = incidents_of(spans, samples, *(samples | {"node": other} for other in other_nodes))

    assert (incident.node, incident.cause) == (node, cause)


def test_stretches_years_apart_are_analysed_each_alone():
    spans, samples = scene(**GPU_TROUBLE)
    spans.MergeFrom(troubled_node(origin=T0 - 10**8).advance(T0 - 10**8 + 60)[0])

    assert causes(spans, samples) == ["gpu_neighbor"]


@pytest.mark.parametrize(
    ("source_id", "values", "cause"),
    [
        ("4100:1", {"runqueue_wait_ratio": 0.3}, "cpu_neighbor"),
        ("4100:1", {"runqueue_wait_ratio": 0.3, "cpu_throttled_ratio": 0.3}, "cpu_quota"),
        ("gpu", {"sm_clock_mhz": 1320}, "gpu_throttling"),
    ],
    ids=["a CPU hog", "its own quota", "a falling clock"],
)
def test_a_gpu_co_tenant_is_not_blamed_for_what_something_else_explains(source_id, values, cause):
    spans, samples = scene(**UNSEEN)
    find(samples, "gpu")["values"]["sm_clock_mhz"] = [1980] * 600
    set_during(samples, source_id, **values)

    assert causes(spans, samples, on_gpu(samples, DURING, 0.2)) == [cause]


def test_waiting_on_an_idle_host_with_the_quota_unseen_accuses_nobody():
    spans, samples = scene(**UNSEEN)
    set_during(samples, "4100:1", runqueue_wait_ratio=0.3)
    del find(samples, "4100:1")["values"]["cpu_throttled_ratio"]

    assert causes(spans, samples) == ["unexplained"]


def test_steady_slight_throttling_does_not_stop_the_diagnosis():
    spans, samples = scene(**GPU_TROUBLE)
    find(samples, "4100:1")["values"]["cpu_throttled_ratio"] = [0.06] * 600

    assert causes(spans, samples) == ["gpu_neighbor"]


def test_a_hidden_neighbor_needs_the_engines_own_counts_to_agree():
    spans, samples = scene(visible=False, **GPU_TROUBLE)
    assert causes(spans, without(samples, "engine")) == ["unexplained"]

    set_during(samples, "engine", prefill_tokens_per_second=9000)  # Recomputing after preemptions.
    assert "gpu_neighbor" not in causes(spans, samples)


def test_a_process_that_joins_a_serving_replica_is_not_its_engine():
    spans, samples = scene(**GPU_TROUBLE)
    find(samples, "4100:1")["labels"] = {"pid": "4100", "gpu": find(samples, "gpu")["id"]}

    assert incidents_of(spans, samples)[0].culprit.name == "embedder"


def test_a_neighbor_that_comes_in_pulses_is_one_incident():
    [incident] = incidents_of(*scene(end=450, duty=(7, 20), gpu_share_lost=0.6))

    assert (incident.cause, seconds_of(incident)) == ("gpu_neighbor", pytest.approx((300, 447), abs=6))


def test_a_gpu_that_is_always_shared_is_said_to_be():
    [deployment] = summary_of(*scene(start=0, end=9999, **GPU_TROUBLE)).deployments

    assert blind_spots(deployment) == [
        "its GPU is nearly always shared, and a steady cost of that cannot be seen"
    ]


def test_a_job_that_takes_over_from_another_gets_an_incident_of_its_own():
    spans, samples = scene(**GPU_TROUBLE)
    taking_turns = [
        on_gpu(samples, range(301, 361), 0.45, name="first"),
        on_gpu(samples, range(361, 421), 0.45, name="second"),
    ]
    taking_turns[1]["series"][0]["id"] = "10:1"

    incidents = incidents_of(spans, without(samples, "7001:1"), *taking_turns)

    assert [(one.culprit.name, seconds_of(one)) for one in incidents] == [
        ("first", pytest.approx((300, 360), abs=5)),
        ("second", pytest.approx((360, 420), abs=5)),
    ]


def test_a_suspect_is_cleared_by_a_slowdown_that_outlasts_it_unless_another_cause_took_over():
    spans, samples = scene(end=540, **UNSEEN)
    neighbor = on_gpu(samples, DURING, 0.4)
    assert causes(spans, samples, neighbor) == ["unexplained"]

    find(samples, "gpu")["values"]["sm_clock_mhz"][420:540] = [1300] * 120

    assert causes(spans, samples, neighbor) == ["gpu_neighbor", "gpu_throttling"]


def test_of_two_engines_that_no_label_tells_apart_only_the_stalled_one_has_an_incident():
    spans, samples = scene(stalled=True)
    other_spans, other = scene(seed=1, spec={"node": "other"})
    set_attribute(other_spans.resource_spans[0].resource, "host.name", "gpu-07")
    spans.MergeFrom(other_spans)
    engines = [find(samples, "engine"), find(other, "engine") | {"id": "second"}]

    incidents = incidents_of(spans, batch(*(one | {"labels": {"deployment": "chat"}} for one in engines)))

    assert [(one.replica, one.cause) for one in incidents] == [("gpu-07", "engine_stall")]


def test_traffic_that_stays_up_and_costs_little_is_no_incident():
    steady = {"workload": replace(CODE, requests_per_second=3, length_sigma=0.2)}

    short, lasting = (
        causes(*scene(1500, start=1000, end=end, spec=steady, load_factor=1.55)) for end in (1120, 9999)
    )

    assert (short, lasting) == (["own_load"], [])
