"""Tests continuous analysis.

In each test, data arrives, the worker runs, and the stored incidents are checked.
"""

import threading
from functools import partial

import pytest

from tailgauge.service.diagnosis import worker
from tests.support.payloads import T0, export, span
from tests.support.scenes import (
    assert_same_incidents,
    find_scene_incidents,
    get_incident_seconds,
    make_faulty_node,
    simulate_scene,
)


def test_an_incident_opens_stays_one_and_closes(live, on_record, sql):
    node = make_faulty_node(gpu_share_lost=0.35)
    states = {}
    ids = set()
    for second in range(20, 520, 20):
        live(node, second)
        states[second] = [(incident.cause, incident.end is None) for incident in on_record()]
        ids.update(sql("SELECT id FROM incidents"))

    assert all(states[second] == [] for second in range(20, 301, 20))
    assert all(states[second] == [("gpu_neighbor", True)] for second in range(340, 421, 20))
    assert states[460] == states[500] == [("gpu_neighbor", False)]
    assert get_incident_seconds(on_record()[0]) == pytest.approx((300, 420), abs=5)
    assert len(ids) == 1


def test_late_samples_turn_an_unexplained_incident_into_what_files_give(service, on_record, sql):
    spans, samples = simulate_scene(gpu_share_lost=0.35)
    service.ingest.accept_traces(spans)
    service.work()
    assert [incident.cause for incident in on_record()] == ["unexplained"]
    first_id = sql("SELECT id FROM incidents")

    service.ingest.accept_samples(samples)
    service.work()

    assert_same_incidents(on_record(), find_scene_incidents(spans, samples))
    assert sql("SELECT id FROM incidents") == first_id
    assert sql("SELECT count(*) FROM analysis_queue") == [(0,)]


def test_a_replay_gives_the_worker_nothing_to_do(service, sql):
    spans, samples = simulate_scene(60)
    for _ in range(2):
        service.work()
        service.ingest.accept_traces(spans)
        service.ingest.accept_samples(samples)

    assert sql("SELECT count(*) FROM analysis_queue") == [(0,)]


def test_an_incident_ends_with_its_data_when_the_replica_falls_silent(live, on_record):
    live(make_faulty_node(gpu_share_lost=0.35), 380)
    assert on_record()[0].end is None

    live(None, 700)

    assert get_incident_seconds(on_record()[0]) == pytest.approx((300, 375), abs=10)


def test_an_incident_across_two_jobs_of_a_long_import_is_recorded_once(service, on_record):
    spans, samples = simulate_scene(4500, start=3500, end=3700, gpu_share_lost=0.35)
    service.ingest.accept_samples(samples)
    service.ingest.accept_traces(spans)

    service.work()

    assert [get_incident_seconds(incident) for incident in on_record()] == [
        pytest.approx((3500, 3700), abs=5)
    ]


def test_a_backlog_does_not_hold_up_new_data_and_finished_jobs_stay_done(service, sql, monkeypatch):
    monkeypatch.setattr(worker, "_PASS_SECONDS", 0)
    service.ingest.accept_traces(
        export([span(T0 - hours * 7200) for hours in range(1, 30)], {"service.name": "old"})
    )
    service.ingest.accept_traces(export([span(T0 + 1)]))

    assert not service.worker.run_pass(threading.Event())

    assert sql("SELECT count(DISTINCT replica_id) FROM replica_windows") == [(2,)]
    assert sql("SELECT count(*) FROM analysis_queue") == [(28,)]


def test_a_long_backlog_of_history_is_no_stall_until_the_worker_stops(start, monkeypatch):
    monkeypatch.setattr(worker, "_PASS_SECONDS", 0)
    harness = start("")
    harness.send([span(T0 - hours * 7200) for hours in range(1, 6)], service_name="old")
    watchdog = harness.background_jobs.watchdog

    for _ in range(2):
        harness.now += 200
        harness.send([span(harness.now)])
        assert not harness.worker.run_pass(threading.Event())

    assert "analysis" not in watchdog.find_stalls(harness.now_us())
    assert "analysis" in watchdog.find_stalls((harness.now + 400) * 10**6)


def test_a_replica_that_was_just_analyzed_keeps_its_place_at_the_back(service, monkeypatch):
    monkeypatch.setattr(worker, "_PASS_SECONDS", 0)
    analyzed = []
    names = set("abcdefgh")
    monkeypatch.setattr(
        worker, "reanalyze_replica", lambda _, loader, replica, *rest: analyzed.append(replica.deployment)
    )
    for second in range(8):
        service.worker.clock_us = lambda second=second: (T0 + second) * 10**6
        # Passes are shorter than the time between batches, so the last ones analyzed have nothing new.
        for name in names - set(analyzed[-2:]):
            service.ingest.accept_traces(export([span(T0 + second)], {"service.name": name}))
        service.worker.run_pass(threading.Event())

    assert sorted(analyzed[:8]) == sorted(analyzed[8:]) == sorted(names)


def test_a_value_that_the_database_rejects_fails_only_that_replicas_analysis(service, sql, monkeypatch):
    def fail_one_replica(database, loader, replica, *rest):
        with database.transaction() as connection:
            connection.exec_driver_sql(f"SELECT {2**20 * (replica.deployment == 'odd')}::smallint")

    monkeypatch.setattr("tailgauge.service.diagnosis.worker.reanalyze_replica", fail_one_replica)
    for name in ("a", "odd", "z"):
        service.ingest.accept_traces(export([span()], {"service.name": name}))

    assert service.worker.run_pass(threading.Event())

    count = partial(service.worker._metrics.registry.get_sample_value, "tailgauge_analyses_total")
    assert (count({"result": "done"}), count({"result": "failed"})) == (2, 1)
