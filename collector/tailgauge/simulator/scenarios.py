"""Seeded incidents of every cause, and quiet hours, each with its truth."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tailgauge.simulator import replicas
from tailgauge.simulator.arrivals import Workload
from tailgauge.simulator.conditions import CALM, Conditions
from tailgauge.simulator.engine import Usage
from tailgauge.simulator.node import Node
from tailgauge.simulator.sizing import Sizing, solve
from tailgauge.simulator.spec import NodeSpec, Restart
from tailgauge.simulator.traces import ArrivalTrace, read_trace
from tailgauge.simulator.troubles import TROUBLES, Trouble
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.otlp.messages import Export

__all__ = ["CAUSES", "ArrivalTrace", "Run", "Scenario", "incident_scenario", "quiet_scenario", "read_trace"]

# Those that seeds take turns at. Failed requests name their own cause, so they are drawn only when asked for.
CAUSES = tuple(cause for cause in TROUBLES if cause != "request_failures")

_NEIGHBORS = ("gpu_neighbor", "cpu_neighbor", "gpu_neighbor", "pcie_neighbor", "cpu_neighbor")
_OTHERS = tuple(cause for cause in CAUSES if cause not in _NEIGHBORS)
_EPOCH_UNIX_SECONDS = 1_790_000_000
_AFTERMATH_SECONDS = 120
_BATCH_SECONDS = 600
_UNCACHED_DILUTION = 1.15  # Prompts that miss the cache load nothing, and take the longest.
_ONE_SLOW_GPU, _PREFIX_CACHE = "one-slow-gpu", "prefix-cache"
_BURST, _NEW_PEAK = "during-burst", "unprecedented-load"
_LOAD_FACTORS = {_BURST: (1.5, 2.2), _NEW_PEAK: (2.8, 4.0)}


class Episode(NamedTuple):
    """Fields of `Conditions` that hold for a while, in seconds from the scenario's start."""

    start_seconds: int
    end_seconds: int
    fields: Mapping[str, Any]


class Timeline:
    """Of episodes that set the same field at once, the later in the list wins."""

    def __init__(self, start_unix_seconds: int, episodes: Sequence[Episode]) -> None:
        self._start_unix_seconds, self._episodes = start_unix_seconds, episodes

    def __call__(self, unix_seconds: float) -> Conditions:
        now = unix_seconds - self._start_unix_seconds
        fields: dict[str, Any] = {}
        for start, end, changes in self._episodes:
            if start <= now < end:
                fields |= changes
        return Conditions(**fields) if fields else CALM


@dataclass(frozen=True)
class Run:
    exports: list[Export]
    batches: list[dict[str, Any]]
    tpot_slowdown: float  # NaN if the replica did no such work during the trouble.
    ttft_slowdown: float


@dataclass(frozen=True)
class Scenario:
    specs: tuple[NodeSpec, ...]  # The first is the troubled one.
    start_unix_seconds: int
    seconds: int
    seed: int
    tags: tuple[str, ...]
    cause: str | None = None
    onset_seconds: int = 0  # From the start, as is the end. Both are 0 without a cause.
    end_seconds: int = 0
    culprit: str | None = None  # None also where the process cannot be seen.
    effect: str = "steps"

    def nodes(self) -> list[Node]:
        return [Node(spec, self.start_unix_seconds, self.seed) for spec in self.specs]

    def run(self) -> Run:
        start, usages = self.start_unix_seconds, list[Usage]()
        nodes = self.nodes()
        if self.cause:
            nodes[0] = Node(self.specs[0], start, self.seed, lambda _, usage: usages.append(usage))
        sent = [
            node.advance(start + min(elapsed + _BATCH_SECONDS, self.seconds))
            for elapsed in range(0, self.seconds, _BATCH_SECONDS)
            for node in nodes
        ]
        return Run([export for export, _ in sent], [batch for _, batch in sent], *self._slowdowns(usages))

    def _slowdowns(self, usages: list[Usage]) -> tuple[float, float]:
        if self.cause is None:
            return 1.0, 1.0
        if self.effect == "outage":
            return math.inf, math.inf
        before, during = usages[: self.onset_seconds], usages[self.onset_seconds : self.end_seconds]
        if self.effect != "load":
            return (
                _ratio(during, "step_seconds", "calm_step_seconds"),
                _ratio(during, "prefill_seconds", "calm_prefill_seconds"),
            )
        tpot_before, tpot_during = (
            _ratio(part, "token_gap_seconds", "token_gaps") for part in (before, during)
        )
        start = self.start_unix_seconds
        onset, end = start + self.onset_seconds, start + self.end_seconds
        ttft_slowdown = _median_ttft_seconds(usages, onset, end) / _median_ttft_seconds(usages, start, onset)
        return tpot_during / tpot_before, ttft_slowdown


def incident_scenario(seed: int, cause: str | None = None, trace: ArrivalTrace | None = None) -> Scenario:
    """Without a cause, two of five consecutive seeds get a neighbor and the other causes take turns."""
    cause = cause or _cause_of(seed)
    if cause not in TROUBLES:
        raise TailgaugeError(f"there is no cause {cause!r}; choose from {', '.join(TROUBLES)}")
    draw = random.Random(f"incident:{seed}:{cause}")
    trouble = draw.choice(TROUBLES[cause])
    start = _EPOCH_UNIX_SECONDS + 5 * draw.randrange(10_000)
    onset = 5 * draw.randrange(48, 80) + draw.randint(1, 4)
    end = onset + (draw.randint(20, 60) if cause == "engine_stall" else draw.randint(45, 180))
    seconds = end + _AFTERMATH_SECONDS
    slowdown = draw.uniform(1.1, 1.2) if draw.random() < 0.1 else 1.22 * (3 / 1.22) ** draw.random() ** 1.4

    mess = _draw_mess(draw, trouble)
    decoyed = draw.random() < 0.5
    surge = next((draw.uniform(*_LOAD_FACTORS[name]) for name in mess if name in _LOAD_FACTORS), 1.0)
    needs = {"foreign_gpus": decoyed} | (
        {"tensor_parallel": draw.choice((2, 4))} if _ONE_SLOW_GPU in mess else {}
    )
    spec, shape = _draw_spec(draw, cause, mess, trace, needs | dict(trouble.hardware))
    spec = replace(spec, **trouble.options)
    if trouble.effect == "load":
        spec = replicas.loaded(spec, draw.uniform(0.08, 0.2), draw.uniform(6, 14))
    else:
        # A queue that grows through the whole trouble would outlast the scenario.
        room = min(1.0, 2.5 / (surge * slowdown))
        spec = replicas.loaded(spec, room * draw.uniform(0.04, 0.3), room * draw.uniform(4, 24))
    if trace:
        spec = replicas.with_traffic(draw, spec, trace, onset, end)
    # Other causes get siblings too, or having them would give the answer away.
    sibling_count = trouble.siblings or int(cause != "unexplained" and draw.random() < 0.12)
    siblings = [
        replace(spec, node=f"sim-{number + 2:02}", instance=f"{spec.instance}-{number + 2}")
        for number in range(sibling_count)
    ]

    spec, fields = _strike(draw, spec, cause, trouble, slowdown, range(start + onset, start + end))
    if _ONE_SLOW_GPU in mess or trouble.fixed.get("gpu_lost"):
        fields["troubled_gpu"] = draw.randrange(spec.hardware.local_gpus)
    tags = [trouble.name, shape, *mess, *(["with-siblings"] if siblings else [])]
    episodes = [Episode(onset, end, fields)]
    if cause in _NEIGHBORS and draw.random() < 0.2:
        tags.append("pulsed")
        episodes = _pulses(draw, episodes[0])
        end = episodes[-1].end_seconds
    if surge > 1:
        episodes.append(
            Episode(onset - draw.randint(0, 10), end + draw.randint(0, 10), {"load_factor": surge})
        )
    for name in draw.sample(replicas.harmless_decoys(spec.hardware), draw.randint(1, 3) if decoyed else 0):
        coincides = draw.random() < 0.5
        first = onset + draw.randint(-4, 4) if coincides else draw.randrange(seconds - 30)
        last = end + draw.randint(-4, 4) if coincides else first + draw.randint(30, 300)
        episodes.insert(0, Episode(first, last, replicas.draw_decoy(draw, name)))
        tags.append(f"{'coinciding-decoy' if coincides else 'decoy'}:{name}")

    spec = replace(spec, conditions=Timeline(start, episodes))
    culprit = (
        getattr(spec, trouble.culprit_field) if trouble.culprit_field and spec.processes_visible else None
    )
    return Scenario(
        (spec, *siblings), start, seconds, seed, tuple(tags), cause, onset, end, culprit, trouble.effect
    )


def quiet_scenario(seed: int, seconds: int, trace: ArrivalTrace | None = None) -> Scenario:
    draw = random.Random(f"quiet:{seed}")
    start = _EPOCH_UNIX_SECONDS + 5 * draw.randrange(10_000)
    mess = _draw_mess(draw, None)
    # Some replicas depend on PCIe or a disk, so that a loud link elsewhere is a fair temptation.
    paths: list[dict[str, Any]] = [{"kv_offload": "host"}, {"kv_offload": "disk"}]
    paths += [{"tensor_parallel": 2, "interconnect": "pcie"}, *[{}] * 7]
    spec, shape = _draw_spec(draw, None, mess, trace, {"foreign_gpus": True} | draw.choice(paths))
    spec = replicas.loaded(spec, draw.uniform(0.04, 0.3), draw.uniform(4, 24))
    if trace:
        spec = replace(
            spec, workload=replace(spec.workload, trace_offset_seconds=draw.uniform(0, trace.seconds))
        )
    episodes, decoys, first = [], set(), draw.randint(30, 200)
    while first < seconds:
        name = draw.choice(replicas.harmless_decoys(spec.hardware))
        episodes.append(Episode(first, first + draw.randint(30, 400), replicas.draw_decoy(draw, name)))
        decoys.add(f"decoy:{name}")
        first += draw.randint(30, 400)
    spec = replace(spec, conditions=Timeline(start, episodes))
    return Scenario((spec,), start, seconds, seed, (shape, *mess, *sorted(decoys)))


def _cause_of(seed: int) -> str:
    group, place = divmod(seed, 5)
    if place < 2:
        return _NEIGHBORS[(2 * group + place) % len(_NEIGHBORS)]
    return _OTHERS[(3 * group + place - 2) % len(_OTHERS)]


def _draw_mess(draw: random.Random, trouble: Trouble | None) -> list[str]:
    names = [*replicas.MESS, _PREFIX_CACHE]
    if trouble:
        names = [name for name in names if name not in trouble.never_with]
        if trouble.effect in ("steps", "prefills"):
            names += list(_LOAD_FACTORS)
        if trouble.on_gpu:
            names += [_ONE_SLOW_GPU] * 3
        if trouble.culprit_field:
            names.append("hidden-processes")
    mess = sorted(set(draw.sample(names, draw.choice((0, 0, 1, 2)))))
    if "no-engine-series" in mess:
        # Only the engine's series can show the load that spans leave out.
        return [name for name in mess if name not in ("sampled-traces", "aborted-requests", "gauges-only")]
    return [_NEW_PEAK] if mess == [_BURST, _NEW_PEAK] else mess


def _draw_spec(
    draw: random.Random, cause: str | None, mess: list[str], trace: ArrivalTrace | None, needs: dict[str, Any]
) -> tuple[NodeSpec, str]:
    """The replica, and the name of its workload."""
    reuses_prefixes = cause == "cache_misses" or "kv_offload" in needs
    if reuses_prefixes:
        shapes = ["documents", "code"]
    elif cause in ("own_load", "long_prefill", "kv_cache_pressure"):
        shapes = ["chat", "code"]
    else:
        shapes = list(replicas.WORKLOADS)
    shape = f"trace:{trace.name}" if trace else draw.choice(shapes)
    workload = Workload.replaying(trace) if trace else replicas.WORKLOADS[shape]
    if reuses_prefixes or _PREFIX_CACHE in mess:
        hit_ratio = draw.uniform(0.7, 0.87) if reuses_prefixes else draw.uniform(0.3, 0.8)
        workload = replace(workload, prefix_hit_ratio=hit_ratio)
    spec = replicas.draw_replica(draw, "sim-01", workload, **needs)
    for name in mess:
        if name in replicas.MESS:
            spec = replace(spec, **replicas.MESS[name](draw))
    return spec, shape


def _strike(
    draw: random.Random, spec: NodeSpec, cause: str, trouble: Trouble, slowdown: float, unix_seconds: range
) -> tuple[NodeSpec, dict[str, Any]]:
    """The replica, and the fields of `Conditions` that slow it about this much."""
    sizing, fields = Sizing(spec.model, spec.hardware, spec.workload), dict(trouble.fixed)
    calm = sizing.calm
    if cause == "cold_start":
        down_seconds = draw.randint(5, 15)
        # The extra time fades to nothing, and the faster late steps outnumber the early ones.
        cold_seconds = 2.5 * (slowdown - 1) * calm.tpot_seconds
        restart = Restart(unix_seconds.start, down_seconds, len(unix_seconds) - down_seconds, cold_seconds)
        return replace(spec, restarts=(restart,)), fields
    if cause == "cpu_quota":
        # A step that is under way when the quota runs out loses less than the frozen time.
        return spec, {"cpu_frozen_share": min(0.85, 1 - 1 / slowdown + 5 * calm.tpot_seconds)}
    if cause in ("rate_limited", "request_failures"):
        return spec, {"rejected_ratio": draw.uniform(0.25, 0.9)}
    if fields.get("gpu_lost"):
        return replace(spec, restarts=(Restart(unix_seconds.stop, down_seconds=0),)), fields
    if trouble.dial is None:
        return spec, fields

    measure = {
        "steps": sizing.step_slowdown,
        "prefills": sizing.prefill_slowdown,
        "load": sizing.load_slowdown,
    }
    effect, wanted = measure[trouble.effect], slowdown
    if trouble.effect == "prefills":
        wanted *= _UNCACHED_DILUTION
    if cause == "kv_cache_pressure":
        # A cache that holds the usual peaks, and outputs so long that on average they fill it.
        batch, context_tokens = calm.decode[:2]
        capacity_tokens = round(context_tokens * (1 + 5 / math.sqrt(batch)))
        spec = replace(spec, model=replace(spec.model, kv_capacity_tokens=capacity_tokens))
        wanted = capacity_tokens * draw.uniform(1.0, 1.3)

        def effect(conditions: Conditions) -> float:
            return sizing.steady(conditions).decode.context_tokens

    dial, mildest, harshest = trouble.dial

    def turned_to(strength: float) -> dict[str, Any]:
        return fields | {dial: strength}

    strength = solve(lambda value: effect(Conditions(**turned_to(value))), wanted, mildest, harshest)
    return spec, turned_to(strength)


def _pulses(draw: random.Random, whole: Episode) -> list[Episode]:
    on_seconds, off_seconds = draw.randint(6, 15), draw.randint(3, 10)
    return [
        Episode(first, min(first + on_seconds, whole.end_seconds), whole.fields)
        for first in range(whole.start_seconds, whole.end_seconds, on_seconds + off_seconds)
    ]


def _ratio(usages: list[Usage], above: str, below: str) -> float:
    top, bottom = (math.fsum(getattr(usage, name) for usage in usages) for name in (above, below))
    return top / bottom if bottom else math.nan


def _median_ttft_seconds(usages: list[Usage], from_unix_seconds: int, to_unix_seconds: int) -> float:
    waits = [
        request.first_token - request.arrival
        for usage in usages
        for request in usage.answered
        if from_unix_seconds <= request.arrival < to_unix_seconds
    ]
    return statistics.median(waits) if waits else math.nan
