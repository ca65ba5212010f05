"""Replicas beside their siblings, and beside what they were before."""

from dataclasses import replace

import pytest

from tailgauge.simulator.fleet import CODE, LLAMA_8B, QWEN_14B
from tailgauge.simulator.spec import Restart
from tailgauge_agent.otlp.messages import set_attribute
from tests.support.payloads import T0
from tests.support.scenes import incidents_of, scene, seconds_of, summary_of, together

HEAVIER = replace(QWEN_14B, name="Qwen-20B", parameters=20e9)
THROUGHOUT = {"start": 0, "end": 9999}


def sibling(**spec):
    return scene(seed=1, spec={"node": "gpu-08"} | spec)


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ({"unseen_slowdown": 1.4}, "hidden_contention"),
        ({"gpu_share_lost": 0.35}, "gpu_neighbor"),
        ({"cpu_share_lost": 0.55}, "cpu_neighbor"),
    ],
)
def test_a_sibling_exposes_a_replica_that_was_slow_from_its_start(trouble, cause):
    slow = scene(**THROUGHOUT, **trouble)
    assert incidents_of(*slow) == []

    [incident] = incidents_of(*together(slow, sibling()))

    assert (incident.node, incident.cause, seconds_of(incident)) == (
        "gpu-07",
        cause,
        (pytest.approx(0, abs=15), None),
    )


@pytest.mark.parametrize("spec", [{"model": LLAMA_8B}, {"config": "fp8"}])
def test_a_faster_replica_with_another_setup_is_no_sibling(spec):
    assert incidents_of(*together(scene(**THROUGHOUT, unseen_slowdown=1.4), sibling(**spec))) == []


def test_engines_without_a_name_are_no_siblings():
    nameless = [
        scene(name="unknown_service", **THROUGHOUT, unseen_slowdown=1.4),
        sibling(deployment="unknown_service"),
    ]

    assert incidents_of(*together(*nameless)) == []


@pytest.mark.parametrize(("model", "regression"), [(HEAVIER, True), (LLAMA_8B, False)])
def test_a_redeploy_is_compared_and_no_neighbor_is_blamed_for_it(model, regression):
    restart = Restart(T0 + 300, model=model)

    summary = summary_of(*scene(end=9999, spec={"restarts": (restart,)}, idle_cotenant=True))

    [redeploy] = summary.redeploys
    assert summary.incidents == []
    assert (redeploy.regression, redeploy.tpot_ratio > 1) == (regression, regression)
    assert model.name in redeploy.after and QWEN_14B.name in redeploy.before
    assert redeploy.at.timestamp() - T0 == pytest.approx(310, abs=5)


def test_a_restart_as_the_same_thing_keeps_the_baseline():
    summary = summary_of(
        *scene(start=305, end=9999, spec={"restarts": (Restart(T0 + 300),)}, gpu_share_lost=0.35)
    )

    assert ([one.cause for one in summary.incidents], summary.redeploys) == (["gpu_neighbor"], [])


def test_a_slower_restart_without_any_label_is_a_regression():
    restart = Restart(T0 + 300, model=replace(HEAVIER, name=QWEN_14B.name))

    summary = summary_of(*without_config(*scene(spec={"restarts": (restart,)})))

    assert (summary.incidents, [one.regression for one in summary.redeploys]) == ([], [True])


def test_adapters_that_take_turns_are_one_setup():
    spans, samples = scene(gpu_share_lost=0.35)
    for number, one in enumerate(spans.resource_spans[0].scope_spans[0].spans):
        set_attribute(one, "gen_ai.response.model", f"lora-{number % 3}")

    summary = summary_of(spans, samples)

    assert ([one.cause for one in summary.incidents], summary.redeploys) == (["gpu_neighbor"], [])


@pytest.mark.parametrize(("start", "together_with"), [(320, True), (460, False)])
def test_one_hog_that_hurts_two_replicas_at_once_is_grouped(start, together_with):
    first = scene(cpu_share_lost=0.55)
    spans, samples = scene(
        seed=1, name="code", start=start, end=start + 100, cpu_share_lost=0.55, spec={"node": "other"}
    )
    set_attribute(spans.resource_spans[0].resource, "host.name", "gpu-07")
    moved = [
        one | {"id": f"9{one['id']}"} if one["scope"] != "gpu" else one
        for one in samples["series"]
        if one["scope"] != "host"
    ]

    chat, code = incidents_of(*together(first, (spans, samples | {"node": "gpu-07", "series": moved})))

    assert (chat.culprit.name, code.culprit.name) == ("log-compactor", "log-compactor")
    expected = [(1, [code.place]), (1, [chat.place])] if together_with else [(None, [])] * 2
    assert [(one.group, one.also_hurt) for one in (chat, code)] == expected


def without_config(spans, samples):
    for one in samples["series"]:
        one["labels"].pop("config", None)
    return spans, samples


def test_a_restart_during_a_neighbor_does_not_make_it_normal():
    data = scene(start=200, end=9999, spec={"restarts": (Restart(T0 + 300),)}, gpu_share_lost=0.35)

    summary = summary_of(*without_config(*data))

    assert [(one.cause, one.end is None) for one in summary.incidents] == [
        ("gpu_neighbor", False),
        ("gpu_neighbor", True),
    ]
    assert summary.redeploys == []


def test_a_redeploy_that_shows_only_as_downtime_is_no_hidden_neighbor():
    restart = Restart(T0 + 300, down_seconds=30, model=replace(HEAVIER, name=QWEN_14B.name))
    spans, samples = without_config(*scene(visible=False, spec={"restarts": (restart,)}))
    kept = [
        one | {"id": "chat"} if one["scope"] == "engine" else one
        for one in samples["series"]
        if one["scope"] != "process"
    ]

    summary = summary_of(spans, samples | {"series": kept})

    assert (summary.incidents, [one.regression for one in summary.redeploys]) == ([], [True])


def test_sampled_traces_without_the_engines_series_get_no_outsider_blamed():
    blind = {
        "trace_sampling_ratio": 0.1,
        "engine_series": False,
        "workload": replace(CODE, requests_per_second=4),
    }
    whole = sibling(**blind | {"trace_sampling_ratio": 1})

    incidents = incidents_of(*together(scene(spec=blind, load_factor=2.2), whole))

    assert [one.cause for one in incidents if one.cause.kind.is_outside] == []
