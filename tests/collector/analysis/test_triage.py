"""Which replicas look odd at a glance."""

import pytest

from tailgauge.analysis.triage import Glance, Triage

USUAL = Glance(100, 0.02, 0.2)


def after(glances):
    triage = Triage()
    for glance in glances:
        triage.odd_ones([1, 2], {1: glance, 2: glance})
    return triage


@pytest.mark.parametrize(
    ("glance", "is_odd"),
    [
        (USUAL, False),
        (Glance(100, 0.022, 0.2), True),
        (Glance(100, 0.02, 0.3), True),
        (Glance(30, 0.02, 0.2), True),
        (Glance(), True),
        (Glance(400, 0.01, 0.1), False),
        (Glance(100, None, None), False),
    ],
)
def test_slower_or_quieter_is_odd_and_faster_busier_or_unknown_is_not(glance, is_odd):
    assert list(after([USUAL] * 5).odd_ones([1, 2], {1: glance, 2: USUAL})) == [1] * is_odd


def test_the_worse_is_the_odder_and_one_that_always_swings_needs_more():
    slower = {1: Glance(100, 0.024, 0.2), 2: Glance(100, 0.04, 0.2)}
    swinging = [Glance(100, tpot, 0.2) for tpot in (0.018, 0.022)] * 50

    steady = after([USUAL] * 5).odd_ones([1, 2], slower)

    assert steady[2] > steady[1]
    assert list(after(swinging).odd_ones([1, 2], slower)) == [2]


def test_trouble_stays_odd_for_a_while_and_then_becomes_usual():
    triage = after([USUAL] * 30)

    odd = [bool(triage.odd_ones([1], {1: Glance(100, 0.04, 0.2)})) for _ in range(100)]

    assert all(odd[:10])
    assert not any(odd[-10:])


@pytest.mark.parametrize(("passes_away", "odd"), [(1, [1, 2]), (10, [1, 2]), (100, [2])])
def test_a_replica_is_remembered_between_its_batches_but_not_for_ever(passes_away, odd):
    triage, slow = after([USUAL] * 5), Glance(100, 0.04, 0.2)
    for _ in range(passes_away):
        triage.odd_ones([2], {2: USUAL})

    assert list(triage.odd_ones([1, 2], {1: slow, 2: slow})) == odd
