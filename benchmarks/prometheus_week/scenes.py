"""Simulates the scenes from which each replica's week is put together.

Simulating every second of 50 replicas would take hours. So one replica is simulated for an hour at each of
twelve loads, and for ten minutes with each fault. A scene is ten minutes of that.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Floats
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.telemetry.samples import Series
from tailgauge.readers.sample_batches import SampleBatchReader
from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.demo_fleet import CHAT, LLAMA_8B
from tailgauge.simulator.node import SimulatedNode
from tailgauge.simulator.spec import NodeSpec, ScrapeSpec

SCRAPE_SECONDS = 15
SCENE_SECONDS = 600
SCRAPES_PER_SCENE = SCENE_SECONDS // SCRAPE_SECONDS
FAULT_START_SECONDS = 180  # Within its scene.
LOAD_FACTORS = np.linspace(0.4, 1.2, 12).tolist()

_START_UNIX_SECONDS = 1_790_000_400
_SCENES_PER_LOAD = 6
_DRIFT_RATIO = 0.02
_UNPROVEN = (Cause.UNEXPLAINED, Cause.HIDDEN_CONTENTION)


class Fault(NamedTuple):
    """Something that is planted in a scene, and how it must be reported."""

    name: str
    conditions: Conditions
    seconds: int
    causes: tuple[Cause, ...]  # Any of these is a right answer, given what the exporters show.
    mention: str = ""  # What the incident's summary must name.


FAULTS = (
    # This cluster has no CPU pressure by container, which would prove the neighbor.
    Fault(
        "CPU neighbor", Conditions(cpu_share_lost=0.7), 240, (Cause.CPU_NEIGHBOR, *_UNPROVEN), "log-compactor"
    ),
    Fault("unseen 1.3x", Conditions(unseen_slowdown=1.3), 120, _UNPROVEN),
    Fault("burst", Conditions(load_factor=4), 120, (Cause.OWN_LOAD,)),
    Fault(
        "hot GPU",
        Conditions(clock_ratio=0.5, clock_event="thermal"),
        240,
        (Cause.GPU_THROTTLING,),
    ),
    Fault("stall", Conditions(stalled=True), 90, (Cause.ENGINE_STALL,)),
)


@dataclass(frozen=True)
class Scenes:
    """The values of one replica's samples at every scrape. NaN means that there was no sample."""

    values: dict[str, dict[str, Floats]]  # By source, such as "engine", "host" or "ttft", and by metric.
    phases_ms: dict[str, int]  # When within each interval a source is scraped.

    def choose_healthy_start(self, load_index: int, rng: np.random.Generator) -> int:
        """Returns the first scrape of a random scene at this load. It keeps dcgm-exporter's 30 s in step."""
        latest_offset = (_SCENES_PER_LOAD - 1) * SCRAPES_PER_SCENE
        first = (1 + load_index * _SCENES_PER_LOAD) * SCRAPES_PER_SCENE
        return first + 2 * int(rng.integers(latest_offset // 2 + 1))

    def get_fault_start(self, fault: Fault) -> int:
        return (1 + len(LOAD_FACTORS) * _SCENES_PER_LOAD + FAULTS.index(fault)) * SCRAPES_PER_SCENE


def simulate_scenes(slowdown: float) -> Scenes:
    """Simulates a replica whose every step takes `slowdown` times as long, as after a bad rollout."""

    def get_conditions(unix_seconds: float) -> Conditions:
        # The first scene only warms the engine up.
        scene, second = divmod(int(unix_seconds) - _START_UNIX_SECONDS - SCENE_SECONDS, SCENE_SECONDS)
        fault_index = scene - len(LOAD_FACTORS) * _SCENES_PER_LOAD
        conditions = Conditions(
            load_factor=LOAD_FACTORS[max(scene, 0) // _SCENES_PER_LOAD] if fault_index < 0 else 1
        )
        if fault_index >= 0 and 0 <= second - FAULT_START_SECONDS < FAULTS[fault_index].seconds:
            conditions = FAULTS[fault_index].conditions
        return replace(conditions, unseen_slowdown=conditions.unseen_slowdown * slowdown)

    scrapes = ScrapeSpec(SCRAPE_SECONDS)
    spec = NodeSpec(
        "node", "chat", LLAMA_8B, CHAT, get_conditions, drift_ratio=_DRIFT_RATIO, prometheus=scrapes
    )
    node = SimulatedNode(spec, _START_UNIX_SECONDS)
    scene_count = 1 + len(LOAD_FACTORS) * _SCENES_PER_LOAD + len(FAULTS)
    reader = SampleBatchReader()
    for scene in range(scene_count):
        reader.read(node.advance(_START_UNIX_SECONDS + (scene + 1) * SCENE_SECONDS)[1])

    assert not reader.skips and not reader.impossible_fields

    scenes = Scenes({}, {})
    for series in reader.build_series():
        since_start_ms = series.samples.time_unix_ms - _START_UNIX_SECONDS * 1000 - 1
        scrape_numbers, phases_ms = np.divmod(since_start_ms, SCRAPE_SECONDS * 1000)
        source = _name_source(series)
        scenes.phases_ms[source] = int(phases_ms[0]) + 1
        for metric, values in series.samples.values.items():
            column = np.full(scene_count * SCRAPES_PER_SCENE, np.nan)
            column[scrape_numbers] = values
            scenes.values.setdefault(source, {})[metric] = column
    return scenes


def _name_source(series: Series) -> str:
    if series.key.scope == "process":
        return "container" if "deployment" in series.labels else "neighbor"
    return series.labels.get("metric", series.key.scope)
