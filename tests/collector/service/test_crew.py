"""Collectors on one database divide the replicas, and one of them leads."""

import threading

import pytest

from tailgauge.service import reanalysis
from tailgauge.service.crew import Crew
from tailgauge.service.metrics import Metrics
from tailgauge.service.worker import Worker
from tailgauge.store import database as transactions
from tailgauge.store.analysis_queue import Share
from tailgauge_agent.errors import UnavailableError
from tests.support.payloads import T0, export, span
from tests.support.programs import eventually


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """So that a slow machine loses nobody. Tests age a row instead."""
    monkeypatch.setattr("tailgauge.store.collectors.GONE_AFTER_US", 3600 * 10**6)


def meet(*crews):
    for crew in crews * 2:
        crew.check_in(0, None)
    return [(crew.share, crew.leads) for crew in crews]


def lose_the_oldest(sql):
    sql("UPDATE collectors SET seen_at = 'epoch' WHERE joined_at = (SELECT min(joined_at) FROM collectors)")


def test_the_oldest_leads_until_it_leaves_or_falls_silent_and_comes_back_last(database, sql):
    first, second, third = (Crew(database) for _ in range(3))
    assert meet(first, second, third) == [(Share(0, 3), True), (Share(1, 3), False), (Share(2, 3), False)]

    lose_the_oldest(sql)
    assert meet(second, third) == [(Share(0, 2), True), (Share(1, 2), False)]

    second.leave()
    assert meet(first, third) == [(Share(1, 2), False), (Share(0, 2), True)]


def test_each_analyses_its_share_and_the_survivor_the_rest(service, database, sql):
    workers = [Worker(database, Metrics()) for _ in range(2)]
    meet(*(one.crew for one in workers))
    for number in range(6):
        service.ingest.traces(export([span(T0), span(T0 + 1)], {"host.name": f"gpu-{number}"}))
    replicas = {key for (key,) in sql("SELECT replica_id FROM replicas")}
    of_the_leader = set(filter(workers[0].crew.share.has, replicas))

    def left_after_the_second_works():
        while not workers[1].work(threading.Event()):
            pass
        return {key for (key,) in sql("SELECT replica_id FROM analysis_queue")}

    assert set() < of_the_leader < replicas
    assert left_after_the_second_works() == of_the_leader
    assert workers[1].analysed_until_us == 0  # As far as the one that is furthest behind.

    lose_the_oldest(sql)
    meet(workers[1].crew)
    assert left_after_the_second_works() == set()
    assert workers[1].analysed_until_us > 0


def test_an_analysis_that_was_overtaken_does_not_have_the_last_word(service, database, sql, monkeypatch):
    service.ingest.traces(export([span(T0 + n) for n in range(20)]))
    prepare = reanalysis.prepare_windows

    def overtaken(*arguments):
        monkeypatch.setattr(reanalysis, "prepare_windows", prepare)
        service.ingest.traces(export([span(T0 + 10, tpot=0.5)]))
        assert Worker(database, Metrics()).work(threading.Event())
        prepare(*arguments)

    monkeypatch.setattr(reanalysis, "prepare_windows", overtaken)
    service.work()
    service.work()

    assert sql("SELECT max(slowest_tpot_seconds) FROM replica_windows") == [(0.5,)]


def test_a_collector_that_vanishes_within_a_transaction_loses_its_locks(database, sql, monkeypatch):
    monkeypatch.setattr(transactions, "_ABANDONED_SECONDS", 0.2)
    with pytest.raises(UnavailableError), database.transaction() as connection:
        transactions.lock(connection, "collectors")
        pid = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        eventually(lambda: not sql(f"SELECT 1 FROM pg_locks WHERE pid = {pid}"))
    monkeypatch.setattr(transactions, "_ABANDONED_SECONDS", 60)

    assert meet(Crew(database)) == [(Share(0, 1), True)]
