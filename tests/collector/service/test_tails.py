import numpy as np
import pandas as pd
import pytest

from tailgauge.analysis.tails import with_tails
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Finding, Incident
from tailgauge.model.times import HOUR_US, SECOND_US, Range, to_datetime
from tailgauge.model.windows import WINDOW_COLUMNS, WINDOW_US
from tailgauge.service import queries, tails
from tailgauge.store import rollups, steps, windows
from tailgauge.store.arrivals import save_requests
from tailgauge.store.incidents import apply_revisions
from tests.support.payloads import T0, export, read_spans, span

START_US = T0 * SECOND_US


def test_digests_explain_a_long_tail_as_all_windows_do(database, monkeypatch):
    chance, starts_us = np.random.default_rng(3), np.arange(START_US, START_US + 6 * HOUR_US, WINDOW_US)
    seen = Range(START_US + HOUR_US, START_US + HOUR_US + 150 * SECOND_US)
    expected = 0.02 * chance.lognormal(0, 0.2, len(starts_us))
    tpots = expected * np.where((starts_us >= seen.start_us) & (starts_us < seen.end_us), 1.9, 1.02)
    frame = pd.DataFrame(np.nan, range(len(tpots)), list(WINDOW_COLUMNS)).assign(
        start_unix_us=starts_us,
        decoded_tokens=10,
        **dict.fromkeys(["observed_tpot_seconds", "slowest_tpot_seconds"], tpots),
        **dict.fromkeys(["expected_tpot_seconds", "slowest_expected_tpot_seconds"], expected),
    )
    spans = [
        span(at_us / 1e6, tpot=tpot) for at_us, tpot in zip(starts_us.tolist(), tpots.tolist(), strict=True)
    ]
    save_requests(database, requests := read_spans(export(spans)).requests())
    [key] = requests.replicas
    unknown = dict.fromkeys(["node", "slowdown", "culprit"])
    start, end = map(to_datetime, seen)
    incident = Incident(
        deployment="chat",
        replica="chat",
        start=start,
        end=end,
        cause=Cause.GPU_NEIGHBOR,
        summary="",
        simulated=False,
        **unknown,
    )
    windows.prepare_windows(database, frame)
    with database.transaction() as connection:
        for part in (frame[:1000], frame[1000:]):
            windows.save_windows(connection, key, part)
        apply_revisions(connection, key, [(None, Finding(incident, seen))], 0)
        odd = Range(START_US + 35 * SECOND_US, START_US + 5 * HOUR_US + 65 * SECOND_US)
        assert steps.load_coverage(connection, [key], odd)[key].diagnosed_seconds == 5 * 3600 + 30
    monkeypatch.setattr(tails, "_MAX_TAIL_WINDOWS", 1000)
    monkeypatch.setattr("tailgauge.analysis.summary._VALUES_PER_WINDOW", 1000)

    [deployment] = queries.summary(
        database, whole_span := Range(START_US, START_US + 6 * HOUR_US)
    ).deployments

    frame = frame.assign(replica_id=key)
    whole = with_tails(deployment, frame, {key: [Finding(incident, seen)]}, frame)
    assert tails.is_digested(deployment, whole_span)
    assert whole.jitter.tail.outside_ratio > 0.3
    for ours, theirs in zip(
        [deployment.jitter, *deployment.windows], [whole.jitter, *whole.windows], strict=True
    ):
        assert dict(ours.tail) == pytest.approx(dict(theirs.tail), abs=0.1)


def test_many_deployments_replicas_add_up_alike_in_coarse_steps(database, service):
    for number in range(12):
        spans = [span(T0 + hour * 9000, ttft=0.1 + hour / 50, tpot=0.01 * (1 + number)) for hour in range(60)]
        service.ingest.traces(export(spans, {"service.name": f"d{number // 2}", "host.name": f"n{number}"}))
    rollups.fold_pending(database)
    week = Range(START_US + 1, START_US + 150 * HOUR_US)

    exact, summed = (queries.summary(database, week, None, most).deployments for most in (10**6, 0))
    [alone] = queries.summary(database, week, "d3", 0).deployments

    assert [one.requests for one in summed] == [one.requests for one in exact] == [118] * 6
    for ours, theirs in [*zip(summed, exact, strict=True), (alone, exact[3])]:
        for name in ("ttft_seconds", "tpot_seconds"):
            assert dict(getattr(ours, name)) == pytest.approx(dict(getattr(theirs, name)), rel=0.0051)
