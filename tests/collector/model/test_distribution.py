import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgauge.model.distribution import Distribution, histogram_of, merge_histograms
from tailgauge.model.names import clean_name
from tailgauge.model.requests import Cohort, Outcome, Replica, Vantage, span_key
from tailgauge_agent.protocol import HISTOGRAM_ENTRY

PERCENTS = [0, 50, 90, 95, 99, 100]
SECONDS = st.lists(st.just(0.0) | st.floats(1e-6, 86400), min_size=1, max_size=200).map(np.array)


@given(SECONDS)
def test_exact_percentiles_are_numpys(values):
    assert Distribution.exact(values).percentiles(PERCENTS) == pytest.approx(
        np.percentile(values, PERCENTS), rel=1e-9
    )


@given(SECONDS)
def test_histogram_percentiles_are_within_half_a_percent(values):
    distribution = Distribution.from_histogram(histogram_of(values))

    assert distribution.count == len(values)
    assert distribution.percentiles(PERCENTS) == pytest.approx(np.percentile(values, PERCENTS), rel=0.00501)


@given(SECONDS, SECONDS)
def test_merging_loses_nothing(first, second):
    assert merge_histograms([histogram_of(first), histogram_of(second)]) == histogram_of(
        np.concatenate([first, second])
    )


def test_unknown_values_are_not_counted():
    values = np.array([np.nan, 0.5])

    assert Distribution.exact(values).count == Distribution.from_histogram(histogram_of(values)).count == 1


def test_a_count_beyond_32_bits_survives():
    full = HISTOGRAM_ENTRY.pack(-300, 2**32 - 1)

    assert Distribution.from_histogram(merge_histograms([full] * 3)).count == 3 * (2**32 - 1)


def test_the_stored_form_of_a_histogram_is_fixed():
    assert list(HISTOGRAM_ENTRY.iter_unpack(histogram_of(np.array([0, 0.02, 0.02, 1, 60])))) == [
        (-2073, 1),
        (-391, 2),
        (0, 1),
        (410, 1),
    ]


def test_stored_ids_are_fixed():
    # If these changed, a replay after an upgrade would count twice.
    assert Replica("chat", "gpu-07", ("GPU-a",), "blue").id == 5669899740807667484
    assert Cohort("llama", None, 512, Outcome.FINISHED, Vantage.ENGINE).id == 7861310286553289339


def test_a_span_key_tells_traces_apart_and_gives_its_span_id_back():
    trace_id, span_id = bytes(range(16)), b"\xfe" * 8
    key = span_key(trace_id, span_id)

    assert key == -9116146235828974950
    assert key != span_key(bytes(range(1, 17)), span_id)
    assert span_key(trace_id, key.to_bytes(8, signed=True)).to_bytes(8, signed=True) == span_id


def test_names_lose_control_characters_and_long_ones_stay_distinct():
    assert clean_name(" a\x00b\x1b[2J ") == "a\ufffdb\ufffd[2J"
    assert len(clean_name("x" * 999)) == 256
    assert clean_name("x" * 999 + "a") != clean_name("x" * 999 + "b")
