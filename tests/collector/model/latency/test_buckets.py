"""Covers the bounds that an engine's histograms give, and the edges that would tighten them."""

import json
import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgauge.model.latency.bucket_edges import (
    describe_edges_setting,
    format_edges_setting,
    suggest_edges_for_limit,
    suggest_edges_for_ratio,
)
from tailgauge.model.latency.buckets import Bounds, BucketHistogram
from tailgauge.model.slo.objectives import LatencyMetric
from tailgauge.model.telemetry.histograms import Distribution

VLLM_GAP_EDGES = [0.01, 0.025, 0.05, 0.075, 0.1]
LATENCIES = st.integers(1, 300).map(lambda ms: ms / 1000)
EDGES = st.lists(LATENCIES, min_size=1, max_size=6, unique=True).map(sorted)


def count_into(edges, values):
    counts = np.bincount(np.searchsorted(edges, values), minlength=len(edges) + 1)
    return BucketHistogram.from_edges(edges, counts, sum(values))


@given(
    st.lists(st.tuples(EDGES, st.lists(LATENCIES, min_size=1, max_size=30)), min_size=1, max_size=3),
    st.lists(LATENCIES, max_size=10),
    LATENCIES,
)
def test_a_sum_of_histograms_with_different_edges_and_of_spans_bounds_the_truth(engines, traced, limit):
    exact = BucketHistogram.from_distribution(Distribution.from_values(np.array(traced)))
    histogram = BucketHistogram.add_up([exact, *(count_into(*engine) for engine in engines)])
    values = np.concatenate([traced, *(values for _, values in engines)])

    assert (histogram.value_count, histogram.mean_seconds) == (len(values), pytest.approx(values.mean()))
    fewest, most = histogram.count_up_to(limit)
    assert fewest <= (values <= limit).sum() <= most
    for method in ("linear", "inverted_cdf"):
        truths = np.percentile(values, [50, 99], method=method)
        for bounds, truth in zip(histogram.bound_percentiles([50, 99]), truths, strict=True):
            assert bounds.lower - 1e-12 <= truth <= (bounds.upper or np.inf) + 1e-12


def test_a_limit_on_an_edge_is_exact_even_with_a_rounding_error():
    histogram = count_into([0.1, 0.3, 0.5], [0.05, 0.2, 0.3, 0.4, 9])

    assert histogram.count_up_to(0.1 + 0.2) == (3, 3)
    assert histogram.count_up_to(0.25) == (1, 3)
    assert histogram.count_up_to(60) == (4, 5)


@pytest.mark.parametrize(
    ("edges", "values", "ratio", "verdict"),
    [
        (VLLM_GAP_EDGES, [0.02] * 200, (1, 2.5), "too_little_data"),
        (VLLM_GAP_EDGES, [0.005] * 200, (1, None), "too_little_data"),
        (VLLM_GAP_EDGES, [0.02] * 190 + [0.03] * 10, (1, 5), "too_little_data"),
        (VLLM_GAP_EDGES, [0.02] * 190 + [0.06] * 10, (2, 7.5), "breached"),
        (VLLM_GAP_EDGES, [0.02] * 190 + [9] * 10, (4, None), "breached"),
        (VLLM_GAP_EDGES, [0.02] * 80 + [9] * 10, (4, None), "too_little_data"),
        ([0.02, 0.023], [0.021] * 200, (1, 1.15), "met"),
    ],
)
def test_the_tail_ratio_gets_a_verdict_only_where_both_bounds_agree(edges, values, ratio, verdict):
    percentiles = count_into(edges, values).summarize()

    assert percentiles.tail_ratio == Bounds(lower=ratio[0], upper=ratio[1])
    assert percentiles.evaluate_tail_ratio(1.15) == verdict


@pytest.mark.parametrize("median", [0.004, 0.0104, 0.02, 0.048, 0.4])
@pytest.mark.parametrize(("true_ratio", "verdict"), [(1.05, "met"), (1.3, "breached")])
def test_the_suggested_edges_settle_the_tail_ratio(median, true_ratio, verdict):
    values = [median] * 190 + [median * true_ratio] * 10
    coarse = count_into(VLLM_GAP_EDGES, values)
    assert coarse.summarize().evaluate_tail_ratio(1.15) == "too_little_data"

    edges = suggest_edges_for_ratio(coarse, 1.15)

    assert count_into(edges, values).summarize().evaluate_tail_ratio(1.15) == verdict
    assert len(edges) < 50


def test_a_split_loses_no_value():
    histogram = count_into(VLLM_GAP_EDGES, [0.005, 0.02, 0.02, 0.03, 0.06, 0.08, 1])

    share, rest = histogram.split(0.3)

    assert share.value_count == 2
    assert BucketHistogram.add_up([share, rest]).entries == histogram.entries


def test_each_engine_gets_its_own_flag():
    edges = suggest_edges_for_limit(count_into([1, 2.5], [0.5, 1.1, 99]), 2)

    flag, value = shlex.split(format_edges_setting("vllm", LatencyMetric.TTFT, edges))
    assert flag == "--custom-histogram-buckets"
    assert json.loads(value) == {"time_to_first_token": [1, 2, 2.5, 10, 60]}
    sentence = describe_edges_setting({"sglang"}, LatencyMetric.TTFT, edges)
    assert sentence.endswith("--bucket-time-to-first-token 1.0 2.0 2.5 10.0 60.0")
    assert describe_edges_setting({"triton"}, LatencyMetric.TTFT, edges).endswith("1, 2, 2.5, 10, 60")
