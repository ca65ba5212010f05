"""Who is analysed first in a fleet that is too large for one pass."""

from types import SimpleNamespace

import pytest

from tailgauge.analysis.triage import Glance
from tailgauge.model.causes import Cause
from tailgauge.model.times import SECOND_US, Range, to_datetime
from tailgauge.service.rota import Rota
from tailgauge.store.analysis_queue import Job
from tests.support.payloads import T0

NOW_US, IDS = T0 * SECOND_US, range(1, 7)
JOBS = [Job(key, key, Range(NOW_US - SECOND_US, NOW_US)) for key in IDS]
USUAL = dict.fromkeys(IDS, Glance(100, 0.02, 0.2))


def order(last_rested_seconds, glances=USUAL, in_trouble=()):
    """They were served in the order of their ids."""
    rota = Rota()
    rota.in_order(JOBS, IDS, USUAL, {}, NOW_US)
    for key in IDS:
        rota.served([key], NOW_US - (last_rested_seconds + 6 - key) * SECOND_US)
    return [job.replica_id for job in rota.in_order(JOBS, IDS, glances, dict(in_trouble), NOW_US)]


def test_odd_ones_take_turns_with_those_that_have_waited_longest():
    slow = {5: Glance(100, 0.03, 0.2), 6: Glance(100, 0.04, 0.2)}

    assert order(5) == [1, 2, 3, 4, 5, 6]
    assert order(5, USUAL | slow) == [6, 1, 5, 2, 3, 4]


@pytest.mark.parametrize(
    ("cause", "age_seconds", "rested_seconds", "goes_first"),
    [
        (Cause.UNEXPLAINED, 20, 5, True),
        (Cause.UNEXPLAINED, 20, 2, False),
        (Cause.UNEXPLAINED, 300, 5, False),
        (Cause.GPU_NEIGHBOR, 20, 5, False),
        (Cause.GPU_NEIGHBOR, 300, 25, True),
    ],
)
def test_a_new_incident_without_a_cause_is_looked_at_again_sooner(
    cause, age_seconds, rested_seconds, goes_first
):
    incident = SimpleNamespace(cause=cause, start=to_datetime(NOW_US - age_seconds * SECOND_US))

    assert order(rested_seconds, in_trouble={6: [incident]}).index(6) == (0 if goes_first else 5)
