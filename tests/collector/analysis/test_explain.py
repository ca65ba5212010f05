from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tailgauge.analysis.explain import explain
from tailgauge.analysis.recording import examine, explain_recorded
from tailgauge.simulator.fleet import CODE
from tests.support.payloads import T0, export, read_batches, read_spans, span
from tests.support.scenes import scene, summary_of

TRACE = f"{0xABCDEF:032x}"


def explained(spans, samples, every=6):
    [(_, [one])] = examine(read_spans(spans).requests(), read_batches(samples).series())
    incidents = [finding.incident for finding in one.diagnosis.findings]
    return [each.explanation for each in explain(one.study, [], one.requests[::every], incidents)]


@cache
def during_and_before(**trouble):
    every = explained(*scene(**trouble))
    return [
        [one for one in every if low < one.start.timestamp() - T0 < high]
        for low, high in ((310, 400), (20, 280))
    ]


def share(requests, part):
    return sum(getattr(one.split, part) for one in requests) / sum(one.e2e_seconds for one in requests)


def test_the_parts_add_up_to_the_requests_time():
    during, before = during_and_before(gpu_share_lost=0.35)

    assert [sum(dict(one.split).values()) for one in during + before] == pytest.approx(
        [one.e2e_seconds for one in during + before]
    )


def test_a_neighbors_cost_is_the_unexplained_rest_and_shows_in_the_counters():
    during, before = during_and_before(gpu_share_lost=0.35)

    def occupancy(requests):
        return np.mean([next(iter(one.decode.gpus.values()))["sm_occupancy_ratio"] for one in requests])

    assert share(during, "unexplained_seconds") == pytest.approx(0.31, abs=0.05)
    assert abs(share(before, "unexplained_seconds")) < 0.02
    assert occupancy(during) > 1.4 * occupancy(before)
    assert {len(one.incidents) for one in during} == {1} and not any(one.incidents for one in before)


def test_a_bursts_cost_is_waiting_on_the_batch():
    during, before = during_and_before(load_factor=4)

    assert share(during, "batch_wait_seconds") > 2.5 * share(before, "batch_wait_seconds")
    assert abs(share(during, "unexplained_seconds")) < 0.03


def test_own_prefill_follows_the_tokens_that_were_not_cached():
    spec = {"workload": replace(CODE, prefix_hit_ratio=0.5, length_sigma=0.9), "cached_tokens_on_spans": True}
    requests = explained(*scene(spec=spec), every=4)

    computed = [one.prompt_tokens - one.cached_tokens for one in requests]
    assert np.corrcoef(computed, [one.split.own_prefill_seconds for one in requests])[0, 1] > 0.97
    assert np.median([abs(one.prefill.seconds / one.prefill.expected_seconds - 1) for one in requests]) < 0.15


@pytest.mark.parametrize(
    "given",
    [
        TRACE,
        TRACE.upper(),
        f"00-{TRACE}-00f067aa0ba902b7-01",
        "00000000-0000-0000-0000-000000abcdef",
        "cmpl-7-0",
        "cmpl-7",
        "7",
    ],
)
def test_a_request_is_found_by_any_spelling_and_not_split_without_a_baseline(given):
    wanted = span(extra={"gen_ai.request.id": "cmpl-7-0"}, fields={"traceId": TRACE})

    [found] = explain_recorded(given, read_spans(export([span(), wanted])).requests(), []).requests

    assert (found.trace_id, found.split) == (TRACE, None)
    assert "learning" in found.summary


@pytest.mark.parametrize(
    ("trouble", "largest"),
    [
        ({"gpu_share_lost": 0.6}, "outside_ratio"),
        ({"load_factor": 4}, "own_load_ratio"),
        ({"unseen_slowdown": 2.5}, "unexplained_ratio"),
    ],
)
def test_a_breach_says_whose_tail_it_is(trouble, largest):
    [deployment] = summary_of(*scene(**trouble)).deployments
    shares = dict(deployment.jitter.tail)

    assert (max(shares, key=shares.get), sum(shares.values())) == (largest, pytest.approx(1))
    early = [
        window.tail
        for window in deployment.windows
        if window.end.timestamp() <= T0 + 300 and window.verdict == "breached"
    ]
    assert early and all(tail.outside_ratio == 0 and tail.own_load_ratio > 0.8 for tail in early)
