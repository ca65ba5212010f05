"""Counting in the background, when it takes more than a step."""

import pytest

from tailgauge.model.times import DAY_US, HOUR_US, Range
from tailgauge.service import counting
from tailgauge.store import count_queue, rollups
from tests.support.compliance import FIRST_TOKEN
from tests.support.payloads import T0, span


@pytest.fixture
def watch(start):
    watch = start(FIRST_TOKEN, T0 + 120)
    watch.send([span(T0 + 60)])
    return watch


def budget(watch):
    """As of which second, and of how many requests."""
    latest = watch.compliance.budgets.at_hand(watch.now_us())
    return latest and (latest.as_of.timestamp() - T0, latest.objectives[0].budget.total)


@pytest.mark.parametrize(("round_seconds", "expected"), [(30, (120, 1)), (1000, (1120, 2))])
def test_budgets_wait_for_the_round_and_are_dated_by_what_it_took_in(
    watch, monkeypatch, round_seconds, expected
):
    with monkeypatch.context() as hurried:
        hurried.setattr(counting, "_STEP_SECONDS", -1)
        assert not watch.step("budgets")
    assert budget(watch) is None
    watch.now += round_seconds
    watch.send([span(T0 + 70)], host_name="another")

    assert watch.step("budgets")
    assert budget(watch) == expected


def test_a_fold_that_runs_out_of_time_does_not_end_the_round(watch, monkeypatch):
    for second in range(5):
        watch.send([span(T0 + second)])
    monkeypatch.setattr(rollups, "_FOLD_ROWS", 2)

    with monkeypatch.context() as hurried:
        hurried.setattr(counting, "_PATIENCE_SECONDS", -1)
        assert not watch.step("budgets")
    assert watch.step("budgets")
    assert budget(watch) == (120, 6)


def test_a_backlog_keeps_new_requests_out_for_no_more_than_a_minute(watch, monkeypatch, sql):
    monkeypatch.setattr(counting, "_STEP_SECONDS", -1)
    assert not watch.step("counting")
    watch.send([span(T0 + 70)])
    pending = []

    for _ in range(2):
        watch.now += 30
        assert not watch.step("counting")
        pending += sql("SELECT count(*) FROM rollups_pending")

    assert pending == [(1,), (0,)]


def test_budgets_do_not_wait_for_history_that_is_older_than_any_of_them(watch, sql):
    old_us = watch.now_us() - 200 * DAY_US
    with watch.database.transaction() as connection:
        count_queue.enqueue(connection, "node", [("old", Range(old_us, old_us + HOUR_US))])

    assert watch.step("budgets")
    assert budget(watch) == (120, 1)
    assert sql("SELECT DISTINCT node FROM count_queue WHERE node = 'old'") == [("old",)]
