import pytest

from tailgauge.analysis.revise import revise
from tailgauge.model.incidents import Finding, Incident
from tailgauge.model.times import Range, to_datetime

ZONE = Range(100, 200)


def finding(start, end, is_open=False):
    times = {"start": to_datetime(start), "end": None if is_open else to_datetime(end)}
    rest = {"deployment": "d", "replica": "r", "cause": "own_load", "summary": "", "simulated": False}
    return Finding(Incident(node=None, slowdown=None, culprit=None, **times, **rest), Range(start, end))


@pytest.mark.parametrize(
    ("stored", "fresh", "revisions"),
    [
        ([], [finding(110, 120)], [(None, finding(110, 120))]),
        ([finding(110, 120, True)], [finding(112, 140)], [(0, finding(112, 140))]),
        ([finding(110, 120), finding(130, 140)], [finding(110, 140)], [(0, finding(110, 140)), (1, None)]),
        (
            [finding(110, 140)],
            [finding(110, 120), finding(130, 140)],
            [(0, finding(110, 120)), (None, finding(130, 140))],
        ),
        ([finding(110, 120)], [], [(0, None)]),
        ([finding(10, 20)], [finding(12, 30), finding(50, 60)], []),
        ([finding(10, 150, True)], [finding(80, 160, True)], [(0, finding(10, 160, True))]),
        ([finding(10, 150, True)], [], [(0, finding(10, 150))]),
        ([finding(150, 900, True)], [], []),
    ],
    ids=[
        "new",
        "closes",
        "merges",
        "splits",
        "withdrawn",
        "settled",
        "keeps its start",
        "new normal",
        "later",
    ],
)
def test_revisions(stored, fresh, revisions):
    assert revise(dict(enumerate(stored)), fresh, ZONE) == revisions
