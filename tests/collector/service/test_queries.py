import random

import numpy as np
import pytest

from tailgauge.model.times import PLAUSIBLE, SECOND_US, Range
from tailgauge.service import queries
from tailgauge.store import rollups
from tests.support.payloads import T0, export, span


def test_ranges_are_half_open_and_go_by_a_requests_end(service, collector):
    service.ingest.traces(export([span(T0 - 0.000001), span(T0), span(T0 + 59.999999), span(T0 + 60)]))

    def requests(start, end):
        return [one["requests"] for one in collector.summary(**{"from": start, "to": end})["deployments"]]

    assert requests("2026-09-21T14:20:00Z", "2026-09-21T14:21:00Z") == [2]
    assert requests("2026-09-21T16:20:00+02:00", "2026-09-21T16:21:00.000001 02:00") == [3]
    assert requests("0001-01-01T00:00:00Z", "9999-01-01T00:00:00Z") == [4]
    assert requests("2026-09-21T14:20:01Z", "2026-09-21T14:20:02Z") == []


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"from": "yesterday"}, "'from' must be a time"),
        ({"to": "2026-09-21T14:20:00"}, "with its zone"),
        ({"from": "2026-09-22T00:00:00Z", "to": "2026-09-21T00:00:00Z"}, "later than"),
    ],
)
def test_a_bad_range_is_named(collector, parameters, words):
    response = collector.http.get("/api/v1/summary", params=parameters)

    assert response.status_code == 400
    assert words in response.json()["error"]


def test_an_empty_database_claims_nothing(collector):
    summary = collector.summary()

    assert (summary["deployments"], any(summary.values())) == ([], False)


def test_roll_ups_give_exact_counts_and_close_percentiles_for_any_range(database, service):
    chance = random.Random(5)
    ends = np.array([T0 + round(chance.uniform(0, 30 * 3600), 3) for _ in range(3000)])
    tpots = np.array([chance.lognormvariate(-4, 0.6) for _ in ends])
    spans = [
        span(end, tpot=tpot, prompt=chance.choice([9, 900]))
        for end, tpot in zip(ends.tolist(), tpots.tolist(), strict=True)
    ]
    service.ingest.traces(export(spans[:1000]))
    rollups.fold_pending(database)
    service.ingest.traces(export(spans[500:2000]))  # Late, and partly a replay.
    rollups.fold_pending(database)
    service.ingest.traces(export(spans[2000:]))  # These stay pending.

    for start, end in [(0, 30 * 3600), (1234.5, 99_999.25), (3600, 7200), (4000.5, 9000), (7210, 7790)]:
        inside = tpots[(ends >= T0 + start) & (ends < T0 + end)]
        span_us = Range(int((T0 + start) * SECOND_US), int((T0 + end) * SECOND_US))
        [deployment] = queries.summary(database, span_us, max_exact_requests=0).deployments

        tpot = deployment.tpot_seconds
        assert not deployment.exact
        assert (
            deployment.requests
            == tpot.count
            == sum(window.count for window in deployment.windows)
            == len(inside)
        )
        assert [tpot.p50, tpot.p99] == pytest.approx(np.percentile(inside, [50, 99]), rel=0.0051)


def test_roll_ups_keep_failures_out_of_latencies(database, service):
    service.ingest.traces(export([span(ttft=0.2), span(ttft=9.0, fields={"status": {"code": 2}})]))

    [deployment] = queries.summary(database, PLAUSIBLE, max_exact_requests=0).deployments

    assert (deployment.requests, deployment.errors, deployment.ttft_seconds.count) == (2, 1, 1)
