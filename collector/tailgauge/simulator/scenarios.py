"""Draws seeded scenarios: an incident of any cause or shape, or a quiet time with only decoys.

This module is public, and docs/internals/simulator.md shows its use. The order of the random draws is part
of what a seed means, so changing it changes every scenario and the benchmarks' figures. Draw anything new
from a random stream of its own.
"""

import math
import random
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from tailgauge.simulator import replicas
from tailgauge.simulator.arrivals import Workload
from tailgauge.simulator.conditions import ConditionChange, ConditionTimeline
from tailgauge.simulator.faults import FAULTS, SimulatedFault, apply_fault
from tailgauge.simulator.runner import Scenario, TrueFault
from tailgauge.simulator.shapes import PLANS_BY_SHAPE, STALL_SECONDS_RANGE, IncidentPlan
from tailgauge.simulator.spec import NodeSpec
from tailgauge.simulator.traces import ArrivalTrace, read_trace
from tailgauge_agent.shared.errors import TailgaugeError

__all__ = [
    "CAUSES",
    "SHAPES",
    "ArrivalTrace",
    "Scenario",
    "incident_scenario",
    "lasting_scenario",
    "quiet_scenario",
    "read_trace",
    "shaped_scenario",
]

SHAPES = tuple(PLANS_BY_SHAPE)
# The causes that seeds cycle through. Failed requests need no diagnosis, so they are drawn only by name.
CAUSES = tuple(cause for cause in FAULTS if cause != "request_failures")

# A cause that is listed twice comes up twice as often.
_NEIGHBOR_CAUSES = ("gpu_neighbor", "cpu_neighbor", "gpu_neighbor", "pcie_neighbor", "cpu_neighbor")
_OTHER_CAUSES = tuple(cause for cause in CAUSES if cause not in _NEIGHBOR_CAUSES)

_EARLIEST_START_UNIX_SECONDS = 1_790_000_000
_WINDOW_SECONDS = 5  # Scenarios start on a multiple of this, and faults never do.
_SECONDS_AFTER_FAULT = 120
_LASTING_SECONDS = 120
_LASTING_SLOWDOWN_RANGE = (1.3, 2.0)

_MILD_FAULT_CHANCE = 0.1
_DECOY_CHANCE = 0.5
_COINCIDING_DECOY_CHANCE = 0.5
_PULSED_NEIGHBOR_CHANCE = 0.2
_EXTRA_SIBLING_CHANCE = 0.12
_BURSTY_DECOY_CHANCE = 0.5  # Among the scenarios with other decoys. Those with micro-bursts always get one.
_LIGHT_USER_CHANCE = 0.5  # Likewise.
_STAGGER_RANGE = (0.3, 0.6)  # A staggered fault comes later than the first by this share of their length.

# The ranges of a replica's healthy load: its share of time in prefill, and its batch size.
_PREFILL_SHARE_RANGE = (0.04, 0.3)
_BATCH_RANGE = (4, 24)
# Where a fault and a burst together multiply the work by more than this, the healthy load is lowered to
# match. Otherwise the queue would grow throughout the fault, and outlast the scenario.
_MAX_WORK_FACTOR = 2.5

# A complication makes a scenario harder to diagnose. These four come on top of the flaws of telemetry.
_ONE_SLOW_GPU = "one-slow-gpu"
_PREFIX_CACHE = "prefix-cache"
_DURING_BURST = "during-burst"
_UNPRECEDENTED_LOAD = "unprecedented-load"
_LOAD_FACTOR_RANGES = {_DURING_BURST: (1.5, 2.2), _UNPRECEDENTED_LOAD: (2.8, 4.0)}


class _PlannedFault(NamedTuple):
    """A fault whose time is drawn, and the slowdown that it is to cause by itself."""

    plan: IncidentPlan
    seconds: range  # From the scenario's start.
    slowdown: float


def incident_scenario(
    seed: int, cause: str | None = None, trace: ArrivalTrace | None = None, bursty: bool = False
) -> Scenario:
    """Draws a replica that is healthy for some minutes, and then has a fault of the given cause.

    Without a cause, two of every five seeds get a neighbor, and the rest cycle through the other causes.
    With a trace, its arrivals replace the Poisson ones. Without one, `bursty` makes them come in bursts.
    """
    cause = cause or _choose_cause(seed)
    if cause not in FAULTS:
        raise TailgaugeError(f"there is no cause {cause!r}; choose from {', '.join(FAULTS)}")
    stream = f"incident:{seed}:{cause}"
    rng = random.Random(stream)
    plan = IncidentPlan(cause, rng.choice(FAULTS[cause]), may_vary=True)
    if cause == "engine_stall":
        plan = replace(plan, seconds_range=STALL_SECONDS_RANGE)
    return _draw_incident(rng, stream, seed, plan, trace, bursty)


def shaped_scenario(
    seed: int, shape: str, trace: ArrivalTrace | None = None, bursty: bool = False
) -> Scenario:
    """Draws an incident of one of the `SHAPES`. The other arguments are as for `incident_scenario`."""
    if shape not in PLANS_BY_SHAPE:
        raise TailgaugeError(f"there is no shape {shape!r}; choose from {', '.join(SHAPES)}")
    plans = PLANS_BY_SHAPE[shape]
    stream = f"shape:{seed}:{shape}"
    return _draw_incident(random.Random(stream), stream, seed, plans[seed % len(plans)], trace, bursty)


def lasting_scenario(seed: int, cause: str, lead_seconds: int, bursty: bool = False) -> Scenario:
    """Draws a steady fault of two minutes, of 1.3 to 2 times, after at least `lead_seconds` of health.

    It is for metrics that are scraped seldom, which need a longer history. So it draws only faults that
    slow the steps, or add load, and that need no sibling to be told apart.
    """
    faults = [fault for fault in FAULTS[cause] if fault.effect != "prefills" and not fault.sibling_count]
    stream = f"lasting:{seed}:{cause}"
    rng = random.Random(stream)
    plan = IncidentPlan(
        cause, rng.choice(faults), _LASTING_SLOWDOWN_RANGE, (_LASTING_SECONDS, _LASTING_SECONDS)
    )
    return _draw_incident(rng, stream, seed, plan, None, bursty, lead_seconds)


def quiet_scenario(
    seed: int, seconds: int, trace: ArrivalTrace | None = None, bursty: bool = False
) -> Scenario:
    """Draws a replica that stays healthy for `seconds`, while decoys come and go around it."""
    stream = f"quiet:{seed}"
    rng = random.Random(stream)
    start = _draw_start_unix_seconds(rng)
    complications = _draw_complications(rng, plan=None)
    # Three replicas in ten depend on PCIe or a disk, which makes a busy link elsewhere a plausible suspect.
    dependencies: list[dict[str, Any]] = [
        {"kv_offload": "host"},
        {"kv_offload": "disk"},
        {"tensor_parallel": 2, "interconnect": "pcie"},
        *[{}] * 7,
    ]
    hardware_fields = {"foreign_gpus": True} | rng.choice(dependencies)
    spec, workload_name = _draw_spec(rng, None, complications, trace, hardware_fields)
    spec = replicas.draw_gaps_and_noise(random.Random(f"noise:{stream}"), spec)
    spec = replicas.set_request_rate(spec, rng.uniform(*_PREFILL_SHARE_RANGE), rng.uniform(*_BATCH_RANGE))
    if bursty and not trace:
        spec = replicas.make_arrivals_bursty(random.Random(f"arrivals:{stream}"), spec)
    if spec.workload.trace:
        offset_seconds = rng.uniform(0, spec.workload.trace.seconds)
        spec = replace(spec, workload=replace(spec.workload, trace_offset_seconds=offset_seconds))

    decoys = _draw_passing_decoys(rng, replicas.list_harmless_decoys(spec.hardware), seconds)
    decoys += _draw_passing_decoys(random.Random(f"decoys:{stream}"), list(replicas.BURSTY_DECOYS), seconds)
    decoys += _draw_passing_decoys(random.Random(f"light-user:{stream}"), [replicas.LIGHT_GPU_USER], seconds)
    spec = replace(spec, conditions=ConditionTimeline(start, [change for _, change in decoys]))
    decoy_tags = sorted({tag for tag, _ in decoys})
    tags = (workload_name, *complications, *decoy_tags, *_describe_telemetry(spec))
    return Scenario((spec,), start, seconds, seed, tags)


def _draw_incident(
    rng: random.Random,
    stream: str,
    seed: int,
    plan: IncidentPlan,
    trace: ArrivalTrace | None,
    bursty: bool,
    lead_seconds: int = 0,
) -> Scenario:
    """Draws all that a plan leaves open. `stream` is the seed of `rng`, and names further streams."""
    fault = plan.fault
    start = _draw_start_unix_seconds(rng)
    onset = lead_seconds + _WINDOW_SECONDS * rng.randrange(48, 80) + rng.randint(1, _WINDOW_SECONDS - 1)
    end = onset + rng.randint(*plan.seconds_range)
    if fault.burst_field and (bursty or trace):
        # A micro-burst in a pause of the traffic stalls nothing, so it takes more of them.
        end += end - onset
    planned_faults = _time_faults(rng, plan, range(onset, end))
    end = planned_faults[-1].seconds.stop
    total_seconds = end + _SECONDS_AFTER_FAULT
    complications = _draw_complications(rng, plan)
    has_decoys = rng.random() < _DECOY_CHANCE
    load_factor = _draw_load_factor(rng, complications)

    hardware_fields: dict[str, Any] = {"foreign_gpus": has_decoys or bool(fault.burst_field)}
    if _ONE_SLOW_GPU in complications:
        hardware_fields["tensor_parallel"] = rng.choice((2, 4))
    hardware_fields |= fault.hardware
    spec, workload_name = _draw_spec(rng, plan.cause, complications, trace, hardware_fields)
    spec = replicas.draw_gaps_and_noise(random.Random(f"noise:{stream}"), spec, plan.max_noise_factor)
    spec = replace(spec, model=replace(spec.model, **fault.model), **fault.node_options)
    work_factor = load_factor * math.prod(planned.slowdown for planned in planned_faults)
    spec = _draw_healthy_load(rng, spec, fault, work_factor)
    if bursty and not trace:
        spec = replicas.make_arrivals_bursty(random.Random(f"arrivals:{stream}"), spec)
    if spec.workload.trace:
        spec = replicas.start_trace_where_busy(rng, spec, spec.workload.trace, onset, end)
    siblings = _draw_siblings(rng, spec, plan.cause, fault)
    tags = [*(planned.plan.fault.name for planned in planned_faults), workload_name, *complications]
    if siblings:
        tags.append("with-siblings")

    faults = []
    for planned in planned_faults:
        spec, true_fault = _set_up_fault(rng, spec, start, planned, _ONE_SLOW_GPU in complications)
        faults.append(true_fault)
    changes = [true_fault.change for true_fault in faults]
    if "spike_requests" in fault.fixed_conditions:
        changes = [changes[0]._replace(end_seconds=onset + 1)]  # For the rest of the fault, the queue drains.
    if plan.may_vary and plan.cause in _NEIGHBOR_CAUSES and rng.random() < _PULSED_NEIGHBOR_CHANCE:
        tags.append("pulsed")
        changes = _split_into_pulses(rng, changes[0])
        end = changes[-1].end_seconds
        faults[0] = faults[0]._replace(change=faults[0].change._replace(end_seconds=end))
    if load_factor > 1:
        burst_start = onset - rng.randint(0, 10)
        burst_end = end + rng.randint(0, 10)
        changes.append(ConditionChange(burst_start, burst_end, {"load_factor": load_factor}))

    decoy_count = rng.randint(1, 3) if has_decoys else 0
    names = rng.sample(replicas.list_harmless_decoys(spec.hardware), decoy_count)
    decoys = [_draw_decoy(rng, name, range(onset, end), total_seconds) for name in names]
    decoy_rng = random.Random(f"decoys:{stream}")
    if fault.burst_field or (has_decoys and decoy_rng.random() < _BURSTY_DECOY_CHANCE):
        name = decoy_rng.choice(list(replicas.BURSTY_DECOYS))
        decoys.append(_draw_decoy(decoy_rng, name, range(onset, end), total_seconds))
    light_user_rng = random.Random(f"light-user:{stream}")
    if has_decoys and light_user_rng.random() < _LIGHT_USER_CHANCE:
        decoys.append(_draw_decoy(light_user_rng, replicas.LIGHT_GPU_USER, range(onset, end), total_seconds))
    tags += [tag for tag, _ in decoys] + _describe_telemetry(spec)
    # The decoys go first in the list, so that the fault wins where both set the same field.
    changes = [change for _, change in reversed(decoys)] + changes

    specs = [replace(spec, conditions=ConditionTimeline(start, changes))]
    if plan.is_on_second_node:
        specs.append(
            replace(specs[0], node=f"{spec.node}b", instance=f"{spec.instance}b", head_node=spec.node)
        )
    faulty_rank = spec.hardware.find_data_parallel_rank(faults[0].change.fields.get("affected_gpu", 0))
    return Scenario(
        (*specs, *siblings),
        start,
        total_seconds,
        seed,
        tuple(tags),
        tuple(faults),
        fault.effect,
        _name_symptom(plan),
        faulty_rank,
    )


def _time_faults(rng: random.Random, plan: IncidentPlan, seconds: range) -> list[_PlannedFault]:
    """Draws the slowdown of the plan's fault, and the time and the slowdown of any second one."""
    planned_faults = [_PlannedFault(plan, seconds, _draw_slowdown(rng, plan))]
    if plan.second:
        delay_seconds = round(len(seconds) * rng.uniform(*_STAGGER_RANGE)) if plan.is_staggered else 0
        later_seconds = range(seconds.start + delay_seconds, seconds.stop + delay_seconds)
        planned_faults.append(_PlannedFault(plan.second, later_seconds, _draw_slowdown(rng, plan.second)))
    return planned_faults


def _set_up_fault(
    rng: random.Random, spec: NodeSpec, start_unix_seconds: int, planned: _PlannedFault, is_on_one_gpu: bool
) -> tuple[NodeSpec, TrueFault]:
    """Sets a fault's strength and its GPU. Returns the spec with any change that it needs, and the fault."""
    plan, seconds, slowdown = planned
    unix_seconds = range(start_unix_seconds + seconds.start, start_unix_seconds + seconds.stop)
    spec, fields = apply_fault(rng, spec, plan.cause, plan.fault, slowdown, unix_seconds)
    local_gpus = spec.hardware.local_gpus
    if plan.is_on_second_node:
        fields["affected_gpu"] = local_gpus + rng.randrange(local_gpus)
    elif is_on_one_gpu or fields.get("gpu_lost") or spec.hardware.data_parallel > 1:
        fields["affected_gpu"] = rng.randrange(local_gpus)
    culprit = None
    if plan.fault.culprit_field and spec.processes_visible:
        culprit = getattr(spec, plan.fault.culprit_field)
    return spec, TrueFault(plan.cause, culprit, ConditionChange(seconds.start, seconds.stop, fields))


def _name_symptom(plan: IncidentPlan) -> Literal["slowdown", "jitter", "outage"]:
    if plan.fault.effect == "outage":
        return "outage"
    # A CPU quota also leaves most steps alone, and freezes one in each period.
    return "jitter" if plan.fault.burst_field or plan.cause == "cpu_quota" else "slowdown"


def _draw_decoy(
    rng: random.Random, name: str, fault_seconds: range, total_seconds: int
) -> tuple[str, ConditionChange]:
    """Draws a decoy that either coincides with the fault, or comes at any time. Returns its tag too."""
    if rng.random() < _COINCIDING_DECOY_CHANCE:
        tag = f"coinciding-decoy:{name}"
        start = fault_seconds.start + rng.randint(-4, 4)
        end = fault_seconds.stop + rng.randint(-4, 4)
    else:
        tag = f"decoy:{name}"
        start = rng.randrange(total_seconds - 30)
        end = start + rng.randint(30, 300)
    return tag, ConditionChange(start, end, replicas.draw_decoy(rng, name))


def _draw_passing_decoys(
    rng: random.Random, names: list[str], seconds: int
) -> list[tuple[str, ConditionChange]]:
    """Draws decoys that come and go every few minutes, each with its tag."""
    decoys = []
    start = rng.randint(30, 200)
    while start < seconds:
        name = rng.choice(names)
        end = start + rng.randint(30, 400)
        decoys.append((f"decoy:{name}", ConditionChange(start, end, replicas.draw_decoy(rng, name))))
        start += rng.randint(30, 400)
    return decoys


def _describe_telemetry(spec: NodeSpec) -> list[str]:
    """Returns the tags that name the source of token gaps, the agent, and a noisy machine."""
    has_tag = {
        f"gaps:{spec.token_gaps}": spec.token_gaps,
        "current-agent": spec.current_agent,
        "noisy": spec.noise,
    }
    return [tag for tag, applies in has_tag.items() if applies]


def _choose_cause(seed: int) -> str:
    """Gives the first two of every five seeds a neighbor, and the other three another cause."""
    group, position = divmod(seed, 5)
    if position < 2:
        return _NEIGHBOR_CAUSES[(2 * group + position) % len(_NEIGHBOR_CAUSES)]
    return _OTHER_CAUSES[(3 * group + position - 2) % len(_OTHER_CAUSES)]


def _draw_start_unix_seconds(rng: random.Random) -> int:
    return _EARLIEST_START_UNIX_SECONDS + _WINDOW_SECONDS * rng.randrange(10_000)


def _draw_slowdown(rng: random.Random, plan: IncidentPlan) -> float:
    """Draws the slowdown to aim for, in the plan's range if it has one.

    Otherwise it is sometimes 1.1 to 1.2, and mostly 1.22 to 3, favoring the low end.
    """
    if plan.slowdown_range:
        return rng.uniform(*plan.slowdown_range)
    if rng.random() < _MILD_FAULT_CHANCE:
        return rng.uniform(1.1, 1.2)
    return float(1.22 * (3 / 1.22) ** rng.random() ** 1.4)


def _draw_complications(rng: random.Random, plan: IncidentPlan | None) -> list[str]:
    """Draws up to two complications that leave it possible to find the fault."""
    names = [*replicas.TELEMETRY_FLAWS, _PREFIX_CACHE]
    if plan:
        fault = plan.fault
        names = [name for name in names if name not in fault.incompatible_flaws]
        if plan.may_vary and fault.effect in ("steps", "prefills"):
            names += list(_LOAD_FACTOR_RANGES)
        if fault.on_gpu and not plan.second:
            names += [_ONE_SLOW_GPU] * 3
        if fault.culprit_field and "hidden-processes" not in fault.incompatible_flaws:
            names.append("hidden-processes")
    complications = sorted(set(rng.sample(names, rng.choice((0, 0, 1, 2)))))
    if "no-engine-series" in complications:
        # Only the engine's series can show the load that sampled or aborted requests hide.
        needs_engine_series = ("sampled-traces", "aborted-requests", "gauges-only")
        return [name for name in complications if name not in needs_engine_series]
    if complications == [_DURING_BURST, _UNPRECEDENTED_LOAD]:
        return [_UNPRECEDENTED_LOAD]
    return complications


def _draw_load_factor(rng: random.Random, complications: list[str]) -> float:
    """Draws how many times the traffic rises during the fault. It is 1 unless a burst was drawn."""
    for name in complications:
        if name in _LOAD_FACTOR_RANGES:
            return rng.uniform(*_LOAD_FACTOR_RANGES[name])
    return 1.0


def _draw_spec(
    rng: random.Random,
    cause: str | None,
    complications: list[str],
    trace: ArrivalTrace | None,
    hardware_fields: dict[str, Any],
) -> tuple[NodeSpec, str]:
    """Draws a replica whose workload suits the cause. Returns it, and the name of its workload."""
    needs_prefix_cache = cause == "cache_misses" or "kv_offload" in hardware_fields
    if needs_prefix_cache:
        workload_names = ["documents", "code"]
    elif cause in ("own_load", "long_prefill", "kv_cache_pressure"):
        workload_names = ["chat", "code"]
    else:
        workload_names = list(replicas.WORKLOADS)
    workload_name = f"trace:{trace.name}" if trace else rng.choice(workload_names)
    workload = Workload.replaying(trace) if trace else replicas.WORKLOADS[workload_name]
    if needs_prefix_cache:
        workload = replace(workload, prefix_hit_ratio=rng.uniform(0.7, 0.87))
    elif _PREFIX_CACHE in complications:
        workload = replace(workload, prefix_hit_ratio=rng.uniform(0.3, 0.8))
    spec = replicas.draw_replica(rng, "sim-01", workload, **hardware_fields)
    for name in complications:
        if name in replicas.TELEMETRY_FLAWS:
            spec = replace(spec, **replicas.TELEMETRY_FLAWS[name](rng))
    return spec, workload_name


def _draw_healthy_load(
    rng: random.Random, spec: NodeSpec, fault: SimulatedFault, work_factor: float
) -> NodeSpec:
    """Returns the spec with a request rate that leaves capacity for the fault."""
    if fault.effect == "load":
        return replicas.set_request_rate(
            spec, prefill_share=rng.uniform(0.08, 0.2), batch=rng.uniform(*fault.batch_range)
        )
    scale = min(1.0, _MAX_WORK_FACTOR / work_factor)
    prefill_share = scale * rng.uniform(*_PREFILL_SHARE_RANGE)
    batch = scale * rng.uniform(*_BATCH_RANGE)
    return replicas.set_request_rate(spec, prefill_share, batch)


def _draw_siblings(rng: random.Random, spec: NodeSpec, cause: str, fault: SimulatedFault) -> list[NodeSpec]:
    """Returns healthy copies of the replica on other nodes.

    A fault that needs none sometimes gets one too. Otherwise having siblings would reveal the cause.
    """
    count = fault.sibling_count
    if not count and cause != "unexplained" and rng.random() < _EXTRA_SIBLING_CHANCE:
        count = 1
    return [
        replace(spec, node=f"sim-{number:02}", instance=f"{spec.instance}-{number}")
        for number in range(2, 2 + count)
    ]


def _split_into_pulses(rng: random.Random, change: ConditionChange) -> list[ConditionChange]:
    """Turns a steady fault into one that switches on and off every few seconds."""
    on_seconds = rng.randint(6, 15)
    off_seconds = rng.randint(3, 10)
    return [
        ConditionChange(pulse_start, min(pulse_start + on_seconds, change.end_seconds), change.fields)
        for pulse_start in range(change.start_seconds, change.end_seconds, on_seconds + off_seconds)
    ]
