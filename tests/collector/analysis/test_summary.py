import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailgauge.analysis.grid import accumulated
from tests.support.payloads import T0, export, span
from tests.support.scenes import summary_of
from tests.support.strategies import ANY_SCALAR


def deployment_of(spans):
    return summary_of(export(spans)).deployments[0]


def with_tpots(tpots, start=T0):
    return [span(start + position * 0.2, tpot=tpot) for position, tpot in enumerate(tpots)]


@pytest.mark.parametrize(
    ("tpots", "verdict"),
    [
        ([0.02] * 90 + [0.023] * 10, "met"),
        ([0.02] * 90 + [0.02301] * 10, "breached"),
        ([0.02] * 99, "too_little_data"),
        ([0.02] * 80 + [1.0] * 19, "too_little_data"),
    ],
)
def test_the_rule_includes_its_limit_and_needs_a_hundred_values(tpots, verdict):
    jitter = deployment_of(with_tpots(tpots)).jitter

    assert (jitter.verdict, jitter.basis, jitter.limit) == (verdict, "tpot", 1.15)


def test_each_window_has_a_verdict_of_its_own():
    steady, uneven = [0.02] * 290, [0.02, 0.04] * 145

    deployment = deployment_of(
        with_tpots(steady) + with_tpots(uneven, T0 + 60) + with_tpots([0.02] * 5, T0 + 180)
    )

    assert [
        (window.start.timestamp() - T0, window.count, window.verdict) for window in deployment.windows
    ] == [
        (0, 290, "met"),
        (60, 290, "breached"),
        (180, 5, "too_little_data"),
    ]


def test_failures_count_as_requests_and_not_as_latencies():
    deployment = deployment_of([span(ttft=0.2), span(ttft=9.0, fields={"status": {"code": 2}})])

    assert (deployment.requests, deployment.errors) == (2, 1)
    assert (deployment.ttft_seconds.count, deployment.ttft_seconds.p99) == (1, 0.2)


def test_what_the_source_cannot_show_is_null_not_zero():
    deployment = deployment_of([span(tokens=1)])

    assert [
        deployment.errors,
        deployment.tpot_seconds,
        deployment.token_gap_seconds,
        deployment.jitter.p99_over_p50,
    ] == [None] * 4


@given(
    st.lists(st.tuples(st.floats(0, 50), st.floats(0.01, 20), st.floats(0, 1000)), max_size=20),
    st.floats(-5, 80),
)
def test_running_sums_agree_with_adding_up_overlaps(intervals, moment):
    starts, lengths, amounts = np.array(intervals).reshape(-1, 3).T

    expected = np.sum(amounts * np.clip((moment - starts) / lengths, 0, 1))
    assert accumulated(starts, starts + lengths, amounts, np.array([moment]))[0] == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    st.sampled_from([pair["key"] for pair in span()["attributes"]]), ANY_SCALAR, st.sampled_from([1, 2, 50])
)
def test_no_value_of_an_attribute_breaks_the_analysis(key, value, every):
    spans = [span(T0 + n, extra={key: value} if n % every == 0 else None) for n in range(120)]

    assert deployment_of(spans).requests == 120
