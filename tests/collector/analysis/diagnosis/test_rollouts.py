"""A rollout is one named change of a deployment, however many pods it replaces."""

import json
from dataclasses import replace

import pytest

from tailgauge.analysis.diagnosis.baseline.rollouts import find_rollouts
from tailgauge.model.diagnosis.baselines import Redeploy
from tailgauge.model.diagnosis.rollouts import EngineRecord
from tailgauge.model.diagnosis.setups import ReplicaSetup
from tailgauge.model.times import MINUTE_US, TimeRange, to_datetime, to_unix_us
from tailgauge.simulator.conditions import HEALTHY
from tailgauge.simulator.demo_fleet import CODE, QWEN_14B
from tailgauge.simulator.node import SimulatedNode
from tailgauge.simulator.spec import EngineRestart, NodeSpec, ScrapeSpec
from tailgauge_agent.shared.otlp.messages import Export
from tests.support.payloads import T0
from tests.support.scenes import analyze_scene

START_US = 1_790_000_000 * 10**6
END = 600  # The minute at which the data ends.
TO_V2 = ["image vllm:v1 to v2"]


def make_engine(pod, tag, start_minute, end_minute=END, **labels):
    labels = {"deployment": "chat", "pod": pod, "image": f"ghcr.io/a/vllm:{tag}", "config": tag} | labels
    time_range = TimeRange(START_US + start_minute * MINUTE_US, START_US + end_minute * MINUTE_US)
    return EngineRecord("gpu", {name: text for name, text in labels.items() if text}, time_range)


def make_redeploy(pod, minute, tpot_ratio, changes=TO_V2):
    return Redeploy(
        deployment="chat",
        replica=f"gpu/{pod}",
        at=to_datetime(START_US + minute * MINUTE_US),
        before="",
        after="",
        changes=changes,
        tpot_ratio=tpot_ratio,
        tpot_ratio_interval=(tpot_ratio - 0.05, tpot_ratio + 0.05),
        ttft_ratio=None,
        regression=tpot_ratio > 1.15,
        summary="",
        simulated=False,
    )


def roll(old, new, old_start, start, new_end=END):
    """Returns the pods of a rolling update, in which each old pod ends a minute after a new one starts."""
    olds = [make_engine(f"{old}-{n}", old, old_start, start + 5 * n + 1) for n in range(3)]
    return olds + [make_engine(f"{new}-{n}", new, start + 5 * n, new_end) for n in range(3)]


ROLLING = roll("v1", "v2", 0, 100)
FROM_AGENT = {"image": None, "settings": "{}"}
FROM_PROMETHEUS = {"origin": "prometheus"}
CASES = {
    "rolling update": (ROLLING, [(100, TO_V2, 3)]),
    "ranks": (ROLLING * 2, [(100, TO_V2, 3)]),
    "later growth": (
        [*ROLLING, make_engine("v2-3", "v2", 130), make_engine("v2-4", "v2", 400)],
        [(100, TO_V2, 3)],
    ),
    "in place": ([make_engine("a", "v1", 0, 100), make_engine("a", "v2", 101)], [(101, TO_V2, 1)]),
    "from zero": ([make_engine("a", "v1", 0, 100), make_engine("b", "v2", 400)], [(400, TO_V2, 1)]),
    "restart": ([make_engine("a", "v1", 0, 100), make_engine("b", "v1", 101)], []),
    "two setups side by side": ([make_engine("a", "v1", 0), make_engine("b", "v2", 50)], []),
    "one shrinks as the other grows": (
        [
            *(make_engine(tag, tag, 0) for tag in ("v1", "v2")),
            make_engine("a", "v1", 0, 100),
            make_engine("b", "v2", 110),
        ],
        [],
    ),
    "rollback and second attempt": (
        [
            make_engine("stays", "v1", 0),
            make_engine("a", "v1", 0, 101),
            make_engine("b", "v2", 100, 111),
            make_engine("c", "v1", 110, 131),
            make_engine("d", "v2", 130),
        ],
        [(100, TO_V2, 1), (110, ["image vllm:v2 to v1"], 1), (130, TO_V2, 1)],
    ),
    "unnamed engines": (
        [
            make_engine("a", "v1", 0, 100, deployment="unknown_service"),
            make_engine("b", "v2", 101, deployment="unknown_service"),
        ],
        [],
    ),
    "the agent arrives": (
        [make_engine("a", "v1", 0, 100, **FROM_PROMETHEUS), make_engine("a", "digest", 100, **FROM_AGENT)],
        [],
    ),
    "seen by both": (
        [
            make_engine("a", "v1", 0, 100, **FROM_PROMETHEUS),
            make_engine("b", "v2", 101, **FROM_PROMETHEUS),
            make_engine("a", "one", 0, 100, image=None, settings='{"--max-num-seqs":"256"}'),
            make_engine("b", "two", 101, image=None, settings='{"--max-num-seqs":"64"}'),
        ],
        [(101, [*TO_V2, "--max-num-seqs 256 to 64"], 1)],
    ),
}


@pytest.mark.parametrize(("engines", "expected"), CASES.values(), ids=CASES)
def test_each_change_of_a_deployment_is_one_rollout(engines, expected):
    assert [
        ((to_unix_us(rollout.at) - START_US) / MINUTE_US, rollout.changes, len(rollout.replicas))
        for rollout in find_rollouts(engines, [])
    ] == expected


@pytest.mark.parametrize(
    ("ratios", "tpot_ratio", "regression", "words"),
    [
        ([], None, False, "has not been compared"),
        ([1.3, 1.0, 1.4], 1.3, True, "Of 3 compared replicas, 2 became slower."),
        ([1.0, 1.02, 1.4], 1.02, False, "Of 3 compared replicas, 1 became slower."),
    ],
)
def test_most_replicas_decide_whether_it_is_a_regression(ratios, tpot_ratio, regression, words):
    redeploys = [make_redeploy(f"v2-{n}", 100 + 5 * n, ratio) for n, ratio in enumerate(ratios)]

    [rollout] = find_rollouts(ROLLING, redeploys)

    assert (rollout.tpot_ratio, rollout.regression) == (tpot_ratio, regression)
    assert words in rollout.summary and TO_V2[0] in rollout.summary


def test_a_rollout_outlasts_the_samples_of_its_engines():
    [rollout] = find_rollouts([], [make_redeploy("a", 100, 1.3), make_redeploy("b", 105, 1.3)])

    assert (rollout.changes, rollout.replicas, rollout.regression) == (TO_V2, ["gpu/a", "gpu/b"], True)


def make_setup(config, settings=None, **labels):
    return ReplicaSetup.from_labels({"config": config, "settings": json.dumps(settings), **labels})


@pytest.mark.parametrize(
    ("before", "after", "changes"),
    [
        (
            make_setup("a", {"--max-num-seqs": "256", "--enforce-eager": ""}, version="0.11.0"),
            make_setup("b", {"--max-num-seqs": "64", "--dtype": "half"}, version="0.12.0"),
            [
                "version 0.11.0 to 0.12.0",
                "--dtype half added",
                "--enforce-eager removed",
                "--max-num-seqs 256 to 64",
            ],
        ),
        (
            make_setup("a", {"cache_dtype": "auto", "block_size": "16"}),
            make_setup("b", {"cache_dtype": "fp8", "--kv-cache-dtype": "fp8", "block_size": "32"}),
            ["--kv-cache-dtype fp8 added", "block_size 16 to 32"],
        ),
        (
            make_setup("a", {"--model": "x"}, model="x"),
            make_setup("b", {"--model": "y"}, model="y"),
            ["model x to y"],
        ),
        (make_setup("a", version="1.0.0"), make_setup("a", version="1.0.1"), ["version 1.0.0 to 1.0.1"]),
        (
            make_setup("a", image=f"r.io/vllm@sha256:{'1' * 64}"),
            make_setup("b", image=f"r.io/vllm@sha256:{'2' * 64}"),
            ["image vllm@sha256:111111111111 to vllm@sha256:222222222222"],
        ),
        (
            make_setup("a", image="a/vllm:v1"),
            make_setup("b", image="b/vllm:v1"),
            ["image a/vllm:v1 to b/vllm:v1"],
        ),
        (
            make_setup("a", {"--chat-template": "(hidden)"}),
            make_setup("b", {"--chat-template": "(hidden)"}),
            ["a value that stays on the node, perhaps that of --chat-template"],
        ),
        (make_setup("a"), make_setup("b", {"--dtype": "half"}), ["configuration a to b"]),
        (make_setup("a"), make_setup("a", {"--dtype": "half"}, version="0.11.0"), []),
        (make_setup("", {"block_size": "16"}), make_setup("", {"block_size": "32"}), ["block_size 16 to 32"]),
    ],
    ids=[
        "flags",
        "cache",
        "model",
        "version",
        "digest",
        "registry",
        "hidden",
        "old agent",
        "new agent",
        "no image",
    ],
)
def test_a_change_is_named(before, after, changes):
    assert after.list_changes_from(before) == changes
    assert after.differs_from(before) == bool(changes)


def simulate_rolling_update(seconds_each, new_model, **spec_fields):
    """Returns the samples of two pods, which new pods with another flag replace a minute apart."""
    batches = []
    for number in (1, 2):
        rollout = EngineRestart(
            T0 + seconds_each + 60 * number,
            model=new_model,
            config="new",
            config_labels={"settings": '{"--dtype":"float32"}'},
            pod=f"chat-new-{number}",
        )
        spec = NodeSpec(
            f"gpu-{number}",
            "chat",
            QWEN_14B,
            CODE,
            lambda now: HEALTHY,
            config_labels={"settings": '{"--dtype":"half"}'},
            pod=f"chat-old-{number}",
            restarts=(rollout,),
            **spec_fields,
        )
        batches.append(SimulatedNode(spec, T0).advance(rollout.at_unix_seconds + seconds_each)[1])
    return batches


@pytest.mark.parametrize(
    ("seconds_each", "source", "parameters", "regression"),
    [
        (200, {"traced": False}, 20e9, True),
        pytest.param(200, {"traced": False}, QWEN_14B.parameters, False, marks=pytest.mark.long),
        pytest.param(900, {"prometheus": ScrapeSpec(15)}, 20e9, True, marks=pytest.mark.long),
        pytest.param(900, {"prometheus": ScrapeSpec(30)}, QWEN_14B.parameters, False, marks=pytest.mark.long),
    ],
)
def test_new_pods_are_compared_with_the_old_from_metrics_alone(seconds_each, source, parameters, regression):
    batches = simulate_rolling_update(seconds_each, replace(QWEN_14B, parameters=parameters), **source)

    summary = analyze_scene(Export(), *batches)

    [rollout] = summary.rollouts
    assert (rollout.changes, rollout.compared_replicas) == (["--dtype half to float32"], 2)
    assert rollout.regression == regression
    assert rollout.tpot_ratio == pytest.approx(1.3 if regression else 1, abs=0.07)
    assert summary.incidents == []
