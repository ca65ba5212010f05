import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgauge_agent.errors import BadPayloadError
from tests.support.payloads import T0, batch, read_batches, series
from tests.support.strategies import ANY_JSON


def gpu(seconds=(1, 2, 3), **values):
    return series("gpu", "GPU-a", seconds, **values)


def test_null_and_impossible_values_are_unknown_and_zero_is_zero():
    reader = read_batches(
        batch(gpu(range(7), hbm_bandwidth_ratio=[0, None, -0.1, 61, "high", 1.004, 10**400]))
    )

    values = reader.series()[0].samples.values["hbm_bandwidth_ratio"]
    np.testing.assert_array_equal(values, [0, np.nan, np.nan, np.nan, np.nan, 1, np.nan])
    assert reader.impossible_fields == {"hbm_bandwidth_ratio": 4}


def test_unknown_metrics_labels_scopes_and_keys_are_ignored():
    known = gpu(labels={"prompt": "secret", "processes_visible": False}, warp_stalls=1, sm_clock_mhz=1980)

    reader = read_batches(batch(known | {"colour": 1}, series("rack", "r1", [1], fans=3)) | {"later": {}})

    [one] = reader.series()
    assert (list(one.samples.values), one.labels) == (["sm_clock_mhz"], {"processes_visible": "false"})
    assert [(skip.reason, skip.faulty) for skip in reader.skips] == [("series of an unknown scope", False)]


def test_a_ragged_series_costs_only_itself():
    reader = read_batches(batch(gpu(sm_clock_mhz=[1]), series("host", "host", [1], cpu_busy_ratio=0.5)))

    assert [one.key.scope for one in reader.series()] == ["host"]
    assert "series 1 of gpu-07: 'sm_clock_mhz' must be a list as long as" in reader.skips[0].subject
    assert len(reader.skips) == 3  # One for each of its samples.


def test_a_null_interval_falls_back_on_the_batchs():
    [one] = read_batches(batch(gpu([1], sm_clock_mhz=1) | {"interval_ms": None})).series()

    assert one.samples.interval_ms.tolist() == [1000]


def test_a_time_in_seconds_costs_only_its_sample():
    wrong_unit = gpu(sm_clock_mhz=[1, 2, 3])
    wrong_unit["time_unix_ms"][1] = T0

    reader = read_batches(batch(wrong_unit))

    assert reader.series()[0].samples.values["sm_clock_mhz"].tolist() == [1, 3]
    assert len(reader.skips) == 1


def test_overlapping_batches_merge_in_time_order_and_the_first_value_stands():
    first = gpu([3, 2], sm_clock_mhz=[3, None]) | {"interval_ms": 30_000}

    samples = read_batches(batch(first), batch(gpu(sm_clock_mhz=[1, 2, 99]))).series()[0].samples

    assert samples.values["sm_clock_mhz"].tolist() == [1, 2, 3]
    assert samples.interval_ms.tolist() == [1000, 30_000, 30_000]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"version": 2}, "version 1"), ({"node": ""}, "'node'"), ({"series": {}}, "'series'")],
)
def test_a_fault_of_the_whole_batch_is_named(change, words):
    with pytest.raises(BadPayloadError, match=words):
        read_batches(batch(gpu()) | change)


@given(st.sampled_from([*gpu(), "interval_ms"]), ANY_JSON)
def test_no_value_in_one_series_costs_its_neighbor(key, value):
    reader = read_batches(
        batch(gpu(sm_clock_mhz=1) | {key: value}, series("host", "host", [1], cpu_busy_ratio=1))
    )

    assert reader.series()[-1].key.scope == "host"
