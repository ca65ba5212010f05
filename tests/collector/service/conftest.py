from functools import partial

import pytest

from tailgauge.model.times import PLAUSIBLE, SECOND_US
from tailgauge.service import queries
from tests.support.compliance import Watch
from tests.support.payloads import T0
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
