"""Every cause, and production's mess. `benchmarks/diagnosis.py` runs hundreds more of these."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from tailgauge.analysis.causes.suspect import Suspect
from tailgauge.analysis.recording import analyze
from tailgauge.model.causes import Cause, Kind
from tailgauge.simulator.arrivals import Workload
from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.fleet import CODE, LLAMA_70B
from tailgauge.simulator.hardware import Hardware
from tailgauge.simulator.scenarios import incident_scenario, quiet_scenario
from tests.support.payloads import T0, export, read_batches, read_spans, span
from tests.support.scenes import incidents_of, scene, seconds_of, summary_of, together

NEIGHBOR = {"gpu_share_lost": 0.35}
MESS = {
    "sampled traces": {"trace_sampling_ratio": 0.1},
    "sampled traces and gauges only": {"trace_sampling_ratio": 0.2, "exact_engine_rates": False},
    "aborted requests": {"aborted_ratio": 0.3},
    "a prefix cache": {"workload": replace(CODE, prefix_hit_ratio=0.6)},
    "missing samples": {"dropped_sample_ratio": 0.2, "holes_per_hour": 30},
    "30 s counters": {"gpu_interval_seconds": 30},
    "no engine series": {"engine_series": False},
}


def incidents_in(run):
    return analyze(read_spans(*run.exports).requests(), read_batches(*run.batches).series(), []).incidents


@pytest.mark.parametrize("cause", Cause)
def test_each_cause_is_found_with_its_evidence(cause):
    drawn = (incident_scenario(seed, cause.value) for seed in count(7))
    scenario, run = next(
        (one, run) for one in drawn if max((run := one.run()).tpot_slowdown, run.ttft_slowdown) >= 1.2
    )

    [incident] = [one for one in incidents_in(run) if one.cause is cause]

    start, end = seconds_of(incident, scenario.start_unix_seconds)
    assert start < scenario.end_seconds and end > scenario.onset_seconds
    assert (incident.culprit and incident.culprit.name) == scenario.culprit
    assert incident.evidence and incident.next_step and incident.requests
    assert "nan" not in incident.model_dump_json().lower().replace("tenant", "")
    assert (incident.responsible == "us") == (cause.kind is Kind.OWN)


@pytest.mark.parametrize("seed", range(2))
def test_decoys_get_nobody_accused(seed):
    scenario = quiet_scenario(seed, 1200)

    assert any(tag.startswith("decoy") for tag in scenario.tags)
    assert [one.cause for one in incidents_in(scenario.run()) if one.cause.kind is not Kind.OWN] == []


@pytest.mark.parametrize("mess", MESS)
@pytest.mark.long
def test_a_neighbor_and_a_burst_are_told_apart_in_a_mess(mess):
    [neighbor], [burst] = (
        incidents_of(*scene(spec=MESS[mess], **it)) for it in (NEIGHBOR, {"load_factor": 4})
    )

    assert (neighbor.cause, neighbor.culprit.name, burst.cause) == ("gpu_neighbor", "embedder", "own_load")
    assert seconds_of(neighbor) == pytest.approx((300, 420), abs=15)


def test_an_incident_says_who_was_hurt_how_much_and_against_what_normal():
    spans, samples = scene(spec={"tenants": ("acme", "globex")}, unseen_slowdown=1.5)
    times = [
        (one.start_time_unix_nano / 1e9 - T0, one.end_time_unix_nano / 1e9 - T0)
        for one in spans.resource_spans[0].scope_spans[0].spans
    ]

    [incident] = incidents_of(spans, samples)

    low, high = incident.slowdown_interval
    assert 1.35 < low <= 1.5 <= high < 1.65
    assert incident.requests == pytest.approx(sum(start < 420 and end > 300 for start, end in times), rel=0.1)
    assert incident.tenants == ["acme", "globex"]
    tpot = next(figure for figure in incident.evidence if figure.what == "TPOT")
    assert tpot.value > 1.5 * tpot.normal


def test_sampled_traces_are_said_to_hide_requests():
    sampled, whole = (incidents_of(*scene(spec=spec, **NEIGHBOR))[0] for spec in (MESS["sampled traces"], {}))

    assert [any("left no span" in text for text in one.unseen) for one in (sampled, whole)] == [True, False]


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ({"clock_ratio": 0.5, "clock_event": "thermal"}, "gpu_throttling"),
        ({"gpu_share_lost": 0.45}, "gpu_neighbor"),
    ],
)
@pytest.mark.long
def test_one_slow_gpu_of_four_is_singled_out(trouble, cause):
    spans, samples = scene(
        visible=False, spec={"hardware": Hardware(tensor_parallel=4)}, troubled_gpu=2, **trouble
    )
    gpus = [one["id"] for one in samples["series"] if one["scope"] == "gpu"]

    [incident] = incidents_of(spans, samples)

    assert incident.cause == cause
    assert [gpu in incident.summary for gpu in gpus] == [False, False, True, False]


@pytest.mark.long
def test_a_fault_during_a_burst_is_not_lost_in_it():
    def conditions(now):
        throttled = {"clock_ratio": 0.55, "clock_event": "thermal"} if 340 <= now - T0 < 400 else {}
        return Conditions(load_factor=2.5 if 280 <= now - T0 < 460 else 1, **throttled)

    incidents = incidents_of(*scene(spec={"conditions": conditions}))

    [throttling] = [one for one in incidents if one.cause != "own_load"]
    assert (throttling.cause, throttling.responsible) == ("gpu_throttling", "provider")
    assert seconds_of(throttling) == pytest.approx((340, 400), abs=6)
    assert len(incidents) > 1


@pytest.mark.long
def test_load_beyond_anything_seen_is_own_load():
    [incident] = incidents_of(*scene(420, load_factor=6, idle_cotenant=True, near_gpu_busy_ratio=0.9))

    assert (incident.cause, incident.end) == ("own_load", None)


@pytest.mark.parametrize(
    ("spec", "siblings", "cause"),
    [({"memory_probe": True}, 0, "hidden_contention"), ({}, 1, "hidden_contention"), ({}, 0, "unexplained")],
    ids=["the probe slowed", "a sibling did not", "neither"],
)
@pytest.mark.long
def test_a_culprit_in_another_machine_is_only_ever_suspected(spec, siblings, cause):
    troubled = scene(visible=False, spec=spec, host_memory_share_lost=0.75)

    [incident] = incidents_of(*together(troubled, *[scene(seed=1, spec={"node": "gpu-08"})] * siblings))

    assert (incident.cause, incident.culprit, incident.responsible) == (cause, None, "unknown")
    assert ("consistent with" in incident.summary) == (cause == "hidden_contention")


@pytest.mark.parametrize(
    "trouble",
    [{"troubled_gpu": 0, "clock_ratio": 0.5, "clock_event": "thermal"}, {"cpu_frozen_share": 0.4}],
    ids=["a fallen clock", "its own CPU quota"],
)
def test_siblings_point_at_nobody_while_a_cause_on_the_node_is_too_new_to_accuse(trouble):
    workload = Workload(40, median_prompt_tokens=150, median_output_tokens=60)
    spec = {"model": LLAMA_70B, "hardware": Hardware(tensor_parallel=8), "workload": workload}
    troubled = scene(215, start=204, seed=4, spec=spec, **trouble)

    [incident] = incidents_of(*together(troubled, scene(215, seed=99, spec=spec | {"node": "gpu-08"})))

    assert incident.cause == "unexplained"


@pytest.mark.parametrize(
    ("levels", "was_there"),
    [([0, 1, 1], True), ([0, 0, 1], False), ([0, 1, np.nan], True), ([np.nan] * 3, False)],
)
def test_samples_that_are_yet_to_come_do_not_clear_a_suspect(levels, was_there):
    suspect = SimpleNamespace(level=np.array(levels), contended=np.array(levels) > 0)

    assert Suspect.was_there(suspect, np.ones(3, bool)) == was_there


def test_siblings_that_slowed_alike_are_no_evidence():
    both = [scene(seed=n, spec={"node": f"gpu-0{n}"}, unseen_slowdown=1.4) for n in range(2)]

    assert [one.cause for one in incidents_of(*together(*both))] == ["unexplained"] * 2


@pytest.mark.long
def test_an_unseen_slowdown_for_most_of_a_recording_is_not_the_normal():
    [incident] = incidents_of(*scene(1500, start=200, end=9999, unseen_slowdown=1.35))

    assert seconds_of(incident) == (pytest.approx(200, abs=10), None)


@pytest.mark.parametrize(
    "marks", [{"http.response.status_code": 429}, {"error.type": "openai.RateLimitError"}]
)
def test_refusals_are_errors_and_an_incident_without_any_baseline(marks):
    summary = summary_of(export([span(T0 + n, marks if n % 2 else {}) for n in range(20)]))

    assert (summary.deployments[0].errors, summary.deployments[0].tpot_seconds.count) == (10, 10)
    assert [(one.cause, one.responsible) for one in summary.incidents] == [("rate_limited", "provider")]


def test_an_engine_that_counts_tokens_only_at_a_requests_end_is_not_stalled():
    spans, samples = scene()
    values = next(one for one in samples["series"] if one["scope"] == "engine")["values"]
    for name in ("output_tokens_per_second", "prefill_tokens_per_second"):
        pauses = [sum(values[name][n - 3 : n + 1]) if n % 4 == 3 else 0 for n in range(600)]
        values[name] = [0 if 300 <= n < 320 else value for n, value in enumerate(pauses)]

    assert "engine_stall" not in [one.cause for one in incidents_of(spans, samples)]
