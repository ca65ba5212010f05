from collections import Counter

import pytest

from tailgauge.simulator.conditions import CALM
from tailgauge.simulator.hardware import StepTimer, Work
from tailgauge.simulator.scenarios import CAUSES, incident_scenario, quiet_scenario
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.otlp.messages import scalars, spans_of
from tailgauge_agent.protocol import LABELS, METRICS


@pytest.fixture(scope="module")
def drawn():
    return [incident_scenario(seed) for seed in range(140)]


def test_neighbors_are_two_in_five_and_the_rest_take_turns(drawn):
    counts = Counter(scenario.cause for scenario in drawn)

    assert len(counts) == len(CAUSES) == 17
    assert {count for cause, count in counts.items() if not cause.endswith("_neighbor")} == {6}
    tags = {tag for scenario in drawn for tag in scenario.tags}
    assert {"pulsed", "during-burst", "unprecedented-load", "one-slow-gpu", "with-siblings"} <= tags


def test_the_evidence_for_a_cause_can_exist(drawn):
    for scenario in drawn:
        spec = scenario.specs[0]
        possible = {
            "pcie_neighbor": spec.hardware.uses_pcie and spec.hardware.foreign_gpus,
            "fabric_congestion": spec.hardware.uses_fabric,
            "storage_contention": spec.hardware.kv_offload == "disk",
            "hidden_contention": spec.memory_probe or len(scenario.specs) > 1,
            "unexplained": not spec.memory_probe and len(scenario.specs) == 1,
        } | dict.fromkeys(("engine_stall", "kv_cache_pressure", "cache_misses"), spec.engine_series)

        assert possible.get(scenario.cause, True), scenario.seed
        assert 240 <= scenario.onset_seconds <= 400
        assert (scenario.start_unix_seconds + scenario.onset_seconds) % 5


@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_hurts_and_sends_only_what_an_agent_could(cause):
    run = incident_scenario(1, cause).run()

    assert max(run.tpot_slowdown, run.ttft_slowdown) > 1.1
    for series in (series for batch in run.batches for series in batch["series"]):
        assert series["labels"]["simulated"] == "true"
        assert set(series["labels"]) <= set(LABELS[series["scope"]])
        for name, values in series["values"].items():
            metric, known = METRICS[name], [value for value in values if value is not None]
            assert series["scope"] in metric.scopes
            assert metric.minimum <= min(known) <= max(known) <= metric.maximum
    for resource_spans in (one for export in run.exports for one in export.resource_spans):
        assert scalars(resource_spans.resource.attributes)["tailgauge.simulated"] == "true"


def test_a_quiet_scenarios_decoys_slow_no_step():
    for seed in range(20):
        scenario = quiet_scenario(seed, 3600)
        spec = scenario.specs[0]
        calm = StepTimer(spec.model, spec.hardware, CALM)
        moments = {spec.conditions(scenario.start_unix_seconds + second) for second in range(0, 3600, 29)}
        work = Work(8, 8000, 200, 1e5, 3000)

        assert len(moments) > 3
        assert {StepTimer(spec.model, spec.hardware, one).seconds(work) for one in moments} == {
            calm.seconds(work)
        }


def test_stepping_live_gives_the_same_spans_as_one_run():
    scenario = quiet_scenario(4, 40)
    [node], start = scenario.nodes(), scenario.start_unix_seconds
    exports = [node.advance(until)[0] for until in range(start + 5, start + 41, 5)]
    run = scenario.run()

    stepped = [span for export in exports for span in spans_of(export.resource_spans[0])]
    assert stepped == list(spans_of(run.exports[0].resource_spans[0]))
    assert {"tailgauge.tenant", "gen_ai.request.id"} <= scalars(stepped[0].attributes).keys()
    assert run == quiet_scenario(4, 40).run() != quiet_scenario(5, 40).run()


def test_an_unknown_cause_is_refused():
    with pytest.raises(TailgaugeError, match="choose from gpu_neighbor"):
        incident_scenario(0, "gremlins")
