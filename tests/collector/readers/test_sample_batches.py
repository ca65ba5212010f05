"""Tests that the reader of sample batches keeps what is valid, and skips only what is malformed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgauge_agent.shared.errors import BadPayloadError
from tests.support.fuzzing import ANY_JSON
from tests.support.payloads import T0, batch, read_batches, series


def make_gpu_series(seconds=(1, 2, 3), **values):
    return series("gpu", "GPU-a", seconds, **values)


def test_null_and_impossible_values_are_unknown_and_zero_is_zero():
    reader = read_batches(
        batch(make_gpu_series(range(7), hbm_bandwidth_ratio=[0, None, -0.1, 61, "high", 1.004, 10**400]))
    )

    values = reader.build_series()[0].samples.values["hbm_bandwidth_ratio"]
    np.testing.assert_array_equal(values, [0, np.nan, np.nan, np.nan, np.nan, 1, np.nan])
    assert reader.impossible_fields == {"hbm_bandwidth_ratio": 4}


def test_unknown_metrics_labels_scopes_and_keys_are_ignored():
    with_unknown_parts = make_gpu_series(
        labels={"prompt": "secret", "processes_visible": False}, warp_stalls=1, sm_clock_mhz=1980
    )

    reader = read_batches(
        batch(with_unknown_parts | {"color": 1}, series("rack", "r1", [1], fans=3)) | {"later": {}}
    )

    [gpu_series] = reader.build_series()
    assert list(gpu_series.samples.values) == ["sm_clock_mhz"]
    assert gpu_series.labels == {"processes_visible": "false"}
    assert [(skip.reason, skip.is_rejected) for skip in reader.skips] == [
        ("series of an unknown scope", False)
    ]


def test_a_series_with_columns_of_unequal_length_is_skipped_alone():
    reader = read_batches(
        batch(make_gpu_series(sm_clock_mhz=[1]), series("host", "host", [1], cpu_busy_ratio=0.5))
    )

    assert [remaining.key.scope for remaining in reader.build_series()] == ["host"]
    assert "series 1 of gpu-07: 'sm_clock_mhz' must be a list as long as" in reader.skips[0].subject
    assert len(reader.skips) == 3  # One for each of its samples.


def test_each_sample_may_say_what_it_covers():
    entry = make_gpu_series(sm_clock_mhz=1) | {"covered_ms": [250, 371, 900]}
    entry["time_unix_ms"][0] = None

    [gpu_series] = read_batches(batch(entry)).build_series()

    assert gpu_series.samples.interval_ms.tolist() == [371, 900]


@pytest.mark.parametrize("covered_ms", [250, [250], [250, None, 250], [250, 0, 250], [250, "long", 1e30]])
def test_a_series_whose_covered_times_are_malformed_is_skipped(covered_ms):
    reader = read_batches(batch(make_gpu_series(sm_clock_mhz=1) | {"covered_ms": covered_ms}))

    assert reader.build_series() == []
    assert "'covered_ms' must have a number" in reader.skips[0].subject


def test_a_series_with_a_null_interval_uses_that_of_its_batch():
    without_interval = make_gpu_series([1], sm_clock_mhz=1) | {"interval_ms": None}

    [gpu_series] = read_batches(batch(without_interval)).build_series()

    assert gpu_series.samples.interval_ms.tolist() == [1000]


def test_a_sample_with_a_time_in_seconds_is_skipped_alone():
    wrong_unit = make_gpu_series(sm_clock_mhz=[1, 2, 3])
    wrong_unit["time_unix_ms"][1] = T0

    reader = read_batches(batch(wrong_unit))

    assert reader.build_series()[0].samples.values["sm_clock_mhz"].tolist() == [1, 3]
    assert len(reader.skips) == 1


def test_overlapping_batches_merge_in_time_order_and_the_first_value_is_kept():
    first_series = make_gpu_series([3, 2], sm_clock_mhz=[3, None]) | {"interval_ms": 30_000}
    second_series = make_gpu_series([1, 2, 3], sm_clock_mhz=[1, 2, 99])

    [merged] = read_batches(batch(first_series), batch(second_series)).build_series()

    assert merged.samples.values["sm_clock_mhz"].tolist() == [1, 2, 3]
    assert merged.samples.interval_ms.tolist() == [1000, 30_000, 30_000]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "version 1"), ({"node": ""}, "'node'"), ({"series": {}}, "'series'")],
)
def test_an_error_that_spoils_the_whole_batch_is_named(change, message):
    with pytest.raises(BadPayloadError, match=message):
        read_batches(batch(make_gpu_series()) | change)


@given(st.sampled_from([*make_gpu_series(), "interval_ms"]), ANY_JSON)
def test_no_value_in_one_series_makes_the_next_one_unreadable(key, value):
    reader = read_batches(
        batch(make_gpu_series(sm_clock_mhz=1) | {key: value}, series("host", "host", [1], cpu_busy_ratio=1))
    )

    assert reader.build_series()[-1].key.scope == "host"


def make_histogram(edges="0.1 1", metric="ttft", **values):
    return series("latency", "e/ttft", [1, 2], labels={"metric": metric, "edges_seconds": edges}, **values)


def test_many_edges_are_kept_whole():
    edges = " ".join(str(0.0125 * number) for number in range(1, 101))

    [histogram] = read_batches(batch(make_histogram(edges, sum_seconds=1, bucket_100=1))).build_series()

    assert histogram.labels["edges_seconds"] == edges


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"metric": "queue"}, "'metric' must be one of"),
        *(
            ({"edges": edges}, "ascending numbers")
            for edges in ("", "1 0.1", "1 inf", "nan", "0.1,1", "-1 1")
        ),
        ({"bucket_3": 1}, "make only 3 buckets"),
    ],
)
def test_a_histogram_whose_buckets_have_no_meaning_is_skipped(fields, problem):
    reader = read_batches(batch(make_histogram(sum_seconds=1, **fields)))

    assert not reader.build_series()
    assert problem in reader.skips[0].subject


def test_an_impossible_count_makes_its_histogram_unknown_and_not_empty():
    reader = read_batches(batch(make_histogram(sum_seconds=[1, 2], bucket_0=[None, 3], bucket_1=[2, -1])))

    np.testing.assert_array_equal(reader.build_series()[0].samples.values["sum_seconds"], [1, np.nan])
