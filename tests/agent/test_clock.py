"""The agent's running knowledge of its clock's offset."""

import time

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from tailgauge_agent.relay import clock
from tailgauge_agent.urls import collector_session
from tests.support.programs import serving_app


def collector_clock(offset_seconds=0, delay_seconds=0):
    def healthz(_):
        time.sleep(delay_seconds)
        return JSONResponse({"time_unix_ms": (time.time() - offset_seconds) * 1000})

    return serving_app(Starlette(routes=[Route("/healthz", healthz)]))


def test_the_offset_follows_the_clock_being_set_while_the_collector_is_down(monkeypatch):
    with collector_clock(offset_seconds=600) as url:
        tracker = clock.OffsetTracker(collector_session(url, 10))
        assert tracker.read_seconds() is None
        tracker.measure()
    tracker.measure()
    assert tracker.read_seconds() == pytest.approx(600, abs=5)

    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() - 600)

    assert tracker.read_seconds() == pytest.approx(0, abs=5)


def test_a_collector_that_answers_late_is_not_taken_for_a_wrong_clock():
    with collector_clock(delay_seconds=0.3) as url:
        tracker = clock.OffsetTracker(collector_session(url, 10))
        tracker.measure()

    assert tracker.read_seconds() == pytest.approx(0, abs=0.05)
