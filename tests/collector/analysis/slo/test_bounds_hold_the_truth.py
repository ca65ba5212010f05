"""Checks objectives that are judged from an engine's metrics against the simulator's true requests."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tailgauge.analysis.slo.in_memory import evaluate_slos_in_memory
from tailgauge.model.slo.objectives import Objective, SloPolicy
from tailgauge.simulator.conditions import Conditions
from tailgauge.simulator.demo_fleet import QWEN_14B, TITLES
from tailgauge.simulator.node import SimulatedNode
from tailgauge.simulator.spec import NodeSpec, ScrapeSpec
from tailgauge.simulator.telemetry.engine_metrics import EDGES_SECONDS_BY_LATENCY
from tests.support.payloads import T0, read_batches, read_spans

TARGETS = (0.5, 0.8, 0.9, 0.95, 0.99)
ROUNDING = 1e-9


def simulate(rng):
    """Returns an engine's series, the latencies of its successes and of its token gaps, and its failures.

    The traffic begins after the first scrape and ends before the last, so that the metrics hold all of it.
    """
    fault = Conditions(
        gpu_share_lost=rng.choice([0, 0.3, 0.7]),
        prompt_factor=rng.choice([1, 20]),
        rejected_ratio=rng.choice([0, 0.02, 0.3]),
    )

    def get_conditions(now):
        if not 65 <= now - T0 < 185:
            return Conditions(load_factor=1e-9)
        return fault if 120 <= now - T0 < 150 else Conditions()

    interval_seconds = rng.choice([None, 15, 30, 60])
    spec = NodeSpec(
        "gpu-07",
        "chat",
        QWEN_14B,
        replace(TITLES, requests_per_second=3, length_sigma=0.6),
        get_conditions,
        traced=False,
        prometheus=interval_seconds and ScrapeSpec(interval_seconds, exporters=False),
        rejection_http_status=rng.choice([429, 500]),
    )
    seconds = []
    _, samples = SimulatedNode(spec, T0, rng.randrange(1000), seconds.extend).advance(T0 + 270)
    finished = [request for totals in seconds for request in totals.finished]
    arrived, first, ended, tokens = (
        np.array([getattr(request, name) for request in finished])
        for name in ("arrived_at", "first_token_at", "ended_at", "output_tokens")
    )
    steps = [(gap, count) for totals in seconds for _, gap, count, _ in totals.step_gaps]
    latencies = {
        "ttft": first - arrived,
        "e2e": ended - arrived,
        "tpot": (ended - first) / (tokens - 1),
        "token_gap": np.repeat(*zip(*steps, strict=True)),
    }
    return read_batches(samples).build_series(), latencies, sum(totals.rejections for totals in seconds)


def draw_objectives(rng, latencies):
    """Yields the fields of objectives of every kind, with limits on and between the buckets' edges."""

    def draw_limit(metric):
        seconds = float(np.quantile(latencies[metric], rng.random() ** 0.3) * rng.choice([0.6, 1.01, 3]))
        nearest_edge = min(EDGES_SECONDS_BY_LATENCY[metric], key=lambda edge: abs(edge - seconds))
        return rng.choice([seconds, nearest_edge])

    yield {"kind": "availability"}
    for metric in [*latencies] * 3:
        yield {"kind": "latency", "limits_seconds": {metric: draw_limit(metric)}}
        yield {"kind": "tail_ratio", "ratio_metric": metric, "ratio_limit": rng.choice([1.15, 2, 5, 30])}
    for _ in range(4):
        yield {"kind": "tokens_per_second", "limits_seconds": {"tpot": draw_limit("tpot")}}
        metrics = rng.sample(["ttft", "tpot", "e2e"], rng.choice([2, 3]))
        yield {"kind": "goodput", "limits_seconds": {metric: draw_limit(metric) for metric in metrics}}


def compute_truth(objective, latencies, failures):
    """Returns the good, the total, the observed figure, and whether the objective is breached."""
    values = latencies[objective.metric or "e2e"]
    observed = np.quantile(values, objective.target_ratio)
    is_good = np.ones(len(values), bool)
    for metric, limit_seconds in objective.limits_seconds.items():
        is_good &= latencies[metric] <= limit_seconds
    if objective.kind == "tail_ratio":
        is_good = values <= objective.ratio_limit * np.median(values)
        observed /= np.median(values)
    total = len(values) + round(failures * len(values) / len(latencies["e2e"]))
    is_breached = is_good.sum() < objective.target_ratio * total - ROUNDING
    if objective.kind == "tail_ratio":
        is_breached = observed > objective.ratio_limit or (is_breached and failures > 0)
    return (
        is_good.sum(),
        total,
        1 / observed if objective.kind == "tokens_per_second" else observed,
        is_breached,
    )


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 30), marks=pytest.mark.long)], ids=["a few", "many"]
)
def test_the_bounds_hold_the_truth_and_no_verdict_is_wrong(seeds):
    verdicts = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        series, latencies, failures = simulate(rng)
        objectives = [
            Objective(name=f"{seed}-{index}", target_ratio=rng.choice(TARGETS), **fields)
            for index, fields in enumerate(draw_objectives(rng, latencies))
        ]

        statuses = evaluate_slos_in_memory(
            SloPolicy(objectives=objectives), read_spans().to_requests(), series
        )

        for objective, status in zip(objectives, statuses, strict=True):
            good, total, observed, is_breached = compute_truth(objective, latencies, failures)
            verdicts[status.verdict] += 1
            assert (status.total, status.errors) == (total, failures), objective
            assert status.good <= good <= status.good + status.undecided, objective
            assert status.verdict != ("met" if is_breached else "breached"), objective
            if objective.metric:
                lowest, highest = status.observed_bounds
                assert status.observed is None
                assert lowest - ROUNDING <= observed <= (highest or np.inf) + ROUNDING, objective
            limit_seconds = objective.limits_seconds.get(objective.metric)
            if objective.metric and limit_seconds in EDGES_SECONDS_BY_LATENCY[objective.metric]:
                assert status.attainment_ratio == good / total, objective
                assert status.verdict == ("breached" if is_breached else "met"), status.reason
    assert min(verdicts[verdict] for verdict in ("met", "breached", "too_little_data")) > 3 * len(seeds)
