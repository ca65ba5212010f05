import pytest

from tailgauge.analysis.revise import Reach, revise
from tailgauge.model.incidents import Culprit, Finding, Incident
from tailgauge.model.times import Range, to_datetime

ZONE = Range(100, 200)


def finding(start, end, is_open=False, cause="own_load", name=None, cleared=()):
    times = {"start": to_datetime(start), "end": None if is_open else to_datetime(end)}
    rest = {"deployment": "d", "replica": "r", "cause": cause, "summary": "", "simulated": False}
    incident = Incident(
        node=None, slowdown=None, culprit=name and Culprit(pid="1", name=name), **times, **rest
    )
    return Finding(incident, Range(start, end), frozenset(cleared))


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
    assert revise(dict(enumerate(stored)), fresh, Reach(ZONE, [Range(100, 1000)])) == revisions


NEIGHBOR = finding(10, 150, True, "gpu_neighbor", "embedder")
ENDED = (0, finding(10, 100, False, "gpu_neighbor", "embedder"))
GOES_ON = [(0, finding(10, 190, True, "gpu_neighbor", "embedder"))]


@pytest.mark.parametrize(
    ("fresh", "revisions"),
    [
        (("gpu_neighbor", None), GOES_ON),
        (("unexplained", None), GOES_ON),
        (("unexplained", None, ["gpu_neighbor"]), [ENDED, (None, finding(100, 190, True, "unexplained"))]),
        (("gpu_throttling",), [ENDED, (None, finding(100, 190, True, "gpu_throttling"))]),
        (("gpu_neighbor", "trainer"), [ENDED, (None, finding(100, 190, True, "gpu_neighbor", "trainer"))]),
    ],
    ids=["name lost", "evidence lost", "ruled out", "another cause", "another culprit"],
)
def test_an_incident_whose_start_is_out_of_sight_is_extended_or_ended_but_not_rewritten(fresh, revisions):
    assert (
        revise({0: NEIGHBOR}, [finding(60, 190, True, *fresh)], Reach(ZONE, [Range(100, 1000)])) == revisions
    )


@pytest.mark.parametrize("fresh", [[], [finding(110, 150, False, "unexplained")]])
def test_spans_that_are_replayed_after_the_samples_are_gone_change_nothing(fresh):
    stored = {0: finding(110, 150, False, "gpu_neighbor", "embedder")}

    assert revise(stored, fresh, Reach(ZONE, [Range(100, 1000)], had_samples=False)) == []
