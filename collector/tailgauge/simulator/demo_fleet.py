"""Defines the six nodes of `tailgauge demo`, and the models and workloads that scenarios also use."""

from collections.abc import Callable
from dataclasses import replace

from tailgauge.simulator.arrivals import Workload
from tailgauge.simulator.conditions import HEALTHY, Conditions
from tailgauge.simulator.hardware import HardwareSpec, ModelSpec
from tailgauge.simulator.micro_bursts import MicroBursts
from tailgauge.simulator.spec import EngineRestart, NodeSpec

# Each fault of the demo recurs this often on the wall clock, so any range of this length shows them all.
CYCLE_SECONDS = 40 * 60

LLAMA_8B = ModelSpec("Llama-3.1-8B", parameters=8e9, kv_bytes_per_token=131_072)
QWEN_14B = ModelSpec(
    "Qwen2.5-Coder-14B",
    parameters=14.7e9,
    kv_bytes_per_token=196_608,
    kv_capacity_tokens=220_000,
    layers=48,
    hidden_size=5120,
)
LLAMA_70B = ModelSpec(
    "Llama-3.1-70B", parameters=70.6e9, kv_bytes_per_token=327_680, layers=80, hidden_size=8192
)
CHAT = Workload(requests_per_second=3, median_prompt_tokens=900, median_output_tokens=220)
CODE = Workload(requests_per_second=1.5, median_prompt_tokens=1500, median_output_tokens=120)
TITLES = Workload(requests_per_second=2, median_prompt_tokens=90, median_output_tokens=60, length_sigma=0.2)

TENANTS = ("acme", "globex", "initech", "umbrella")

_SINGLE_GPU = HardwareSpec()
_HOT_GPU = Conditions(affected_gpu=2, clock_ratio=0.55, clock_event="thermal")
_GPU_BURSTS = Conditions(gpu_bursts=MicroBursts(0.25, every_seconds=4))


def _repeat_fault(fault: Conditions, at_minute: int, seconds: int) -> Callable[[float], Conditions]:
    """Returns conditions that have this fault once in each cycle, and are healthy otherwise."""
    return lambda now: fault if (now - 60 * at_minute) % CYCLE_SECONDS < seconds else HEALTHY


def _combine_faults(*schedules: Callable[[float], Conditions]) -> Callable[[float], Conditions]:
    """Returns conditions that have each of these repeated faults. No two may overlap."""
    return lambda now: next(
        (schedule(now) for schedule in schedules if schedule(now) is not HEALTHY), HEALTHY
    )


def _make_node_spec(
    name: str,
    deployment: str,
    model: ModelSpec,
    workload: Workload,
    conditions: Callable[[float], Conditions],
    hardware: HardwareSpec = _SINGLE_GPU,
) -> NodeSpec:
    return NodeSpec(
        name,
        deployment,
        model,
        workload,
        conditions,
        hardware=hardware,
        tenants=TENANTS,
        request_ids=True,
        token_gaps="plugin",
        current_agent=True,
        engine_histograms=True,
        instance=f"{name}-instance",
        driver="570.86.15",
        clock_offset_seconds=0.002,
    )


# This deployment has no tracing, so all that is known of it comes from its engine's metrics.
_UNTRACED_NODE = replace(
    _make_node_spec(
        "sim-h100-06", "translate", LLAMA_8B, CODE, _repeat_fault(Conditions(cpu_share_lost=0.45), 15, 150)
    ),
    traced=False,
    cpu_neighbor="index-builder",
    config="5f1c0a9b7d21",
    config_labels={"version": "0.36.0", "settings": '{"--max-num-seqs":"256"}'},
)

DEMO_FLEET = (
    _make_node_spec(
        "sim-h100-01", "chat", LLAMA_8B, CHAT, _repeat_fault(Conditions(gpu_share_lost=0.35), 10, 200)
    ),
    replace(
        _make_node_spec(
            "sim-h100-02",
            "chat",
            LLAMA_8B,
            CHAT,
            _combine_faults(
                _repeat_fault(_GPU_BURSTS, 22, 180), _repeat_fault(Conditions(cpu_share_lost=0.45), 30, 120)
            ),
        ),
        gpu_neighbor="thumbnailer",
    ),
    _make_node_spec(
        "sim-h100-03", "code-assist", QWEN_14B, CODE, _repeat_fault(Conditions(load_factor=4), 20, 150)
    ),
    _make_node_spec("sim-h100-04", "titles", LLAMA_8B, TITLES, lambda now: HEALTHY),
    _make_node_spec(
        "sim-h100-05",
        "summarize",
        LLAMA_70B,
        CODE,
        _repeat_fault(_HOT_GPU, 2, 150),
        HardwareSpec(tensor_parallel=4, foreign_gpus=True),
    ),
    _UNTRACED_NODE,
)


def list_demo_nodes(rollout_unix_seconds: int) -> list[NodeSpec]:
    """Returns the fleet, in which the untraced deployment gets a smaller batch limit at this time."""
    rollout = EngineRestart(
        rollout_unix_seconds,
        model=replace(LLAMA_8B, max_batch=64),
        config="c83e46d0b5f7",
        config_labels={**_UNTRACED_NODE.config_labels, "settings": '{"--max-num-seqs":"64"}'},
    )
    return [replace(spec, restarts=(rollout,)) if spec is _UNTRACED_NODE else spec for spec in DEMO_FLEET]
