from contextlib import ExitStack
from functools import partial

import httpx
import pytest

from tailgauge.model.times import PLAUSIBLE, SECOND_US
from tailgauge.service import queries
from tailgauge.service.app import build_app
from tests.support.compliance import Watch
from tests.support.payloads import T0, at
from tests.support.programs import serving_app
from tests.support.receivers import receiver


@pytest.fixture
def on_record(database):
    return lambda: queries.summary(database, PLAUSIBLE).incidents


@pytest.fixture
def live(service):
    """Moves the clock to a second of the scene, delivers what has happened, and lets the worker pass."""

    def advance(nodes, second):
        service.worker.clock_us = lambda: (T0 + second) * SECOND_US
        for node in nodes if isinstance(nodes, list) else filter(None, [nodes]):
            spans, samples = node.advance(T0 + second)
            service.ingest.samples(samples)
            service.ingest.traces(spans)
        service.work()

    return advance


@pytest.fixture
def start(database, tmp_path):
    """Starts a collector with this config. Starting another stands for a restart."""
    return partial(Watch, database, tmp_path)


@pytest.fixture
def hook():
    with receiver() as server:
        yield server


@pytest.fixture
def pages(start):
    """A collector on a clock of the test's, with what the dashboard would get from it."""
    with ExitStack() as stack:

        def started(config="", now=T0):
            watch = start(config, now)
            app = build_app(watch.database, watch.ingest, watch.worker, watch.metrics, watch.compliance)
            watch.http = stack.enter_context(
                httpx.Client(base_url=stack.enter_context(serving_app(app)), timeout=60)
            )

            def page(which, /, first=None, last=None, **parameters):
                """`first` and `last` count from T0."""
                ends = {"from": first, "to": last}
                parameters |= {key: at(second) for key, second in ends.items() if second is not None}
                return (
                    watch.http.get(f"/api/internal/pages/{which}", params=parameters)
                    .raise_for_status()
                    .json()
                )

            watch.page = page
            return watch

        yield started
