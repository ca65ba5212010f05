"""Conditions in, messages out, with the record carried from check to check."""

from dataclasses import replace

import pytest
from pydantic import SecretStr

from tailgauge.alerts.lifecycle import advance
from tailgauge.alerts.routing import dispatch
from tailgauge.model.alert_state import Blame, Condition
from tailgauge.model.alerts import AlertName, Silence, Story
from tailgauge.model.config import Config, Destination, DestinationKind, Route
from tailgauge.model.history import Window
from tailgauge.model.times import PLAUSIBLE, SECOND_US, to_datetime
from tests.support.payloads import T0

TEAM, PAGER = (
    Destination(name, DestinationKind(kind), SecretStr("http://127.0.0.1"))
    for name, kind in (("team", "slack"), ("pager", "pagerduty"))
)


def trouble(name=AlertName.NEIGHBOR, who="hog", incident=1, deployments=("chat",), **more):
    story = Story(title="t", observed="o", expected="e", next_step="n", cause=who, incidents=[incident])
    scopes = [{"deployment": deployment} for deployment in deployments]
    return Condition(f"{name}/{who}", name, scopes, story, T0 * SECOND_US, Blame(name, who), **more)


def silence(**match):
    return Silence(
        id=1, match=match, start=to_datetime(PLAUSIBLE.start_us), end=to_datetime(PLAUSIBLE.end_us)
    )


class Record:
    def __init__(self, destinations=(TEAM,), routes=()):
        self.config, self.alerts, self.second = Config(destinations=destinations, routes=routes), {}, 0

    def check(self, *conditions, after=10, silences=(), windows=()):
        self.second += after
        sent, now_us = [], (T0 + self.second) * SECOND_US
        for step in list(advance(list(self.alerts.values()), conditions, self.config.policy, now_us)):
            tracked, parcels = dispatch(*step, self.config, silences, windows)
            self.alerts[tracked.alert.id], self.last = tracked, tracked.alert
            sent += [f"{one.event.removeprefix('alert.')} to {one.destination}" for one in parcels]
        return sent


OVER = trouble(resolution="It ended.", worth_telling=True)


def test_trouble_in_pulses_fires_once_and_resolves_once():
    record = Record()

    sent = [record.check(one) for one in (trouble(), OVER, OVER, trouble(), OVER, OVER, OVER, OVER, OVER)]

    assert sent == [["firing to team"], [], [], [], [], [], [], ["resolved to team"], []]
    assert (len(record.alerts), record.last.resolution) == (1, "It ended.")


def test_one_that_was_over_before_it_was_found_is_told_once_and_an_old_one_never():
    record = Record()

    assert Record().check(replace(OVER, worth_telling=False)) == []
    assert [record.check(OVER, after=30) for _ in range(4)] == [
        ["firing to team"],
        [],
        ["resolved to team"],
        [],
    ]
    assert len(record.alerts) == 1


def test_a_new_incident_id_for_the_same_neighbor_is_no_new_alert():
    record = Record()
    record.check(trouble())

    assert record.check(trouble(incident=2)) == []


def test_another_culprit_is_a_correction_of_the_same_alert():
    record = Record()
    record.check(trouble())

    assert record.check(trouble(who="backup")) == ["updated to team"]
    assert (len(record.alerts), record.last.cause) == (1, "backup")


@pytest.mark.parametrize(
    ("instead", "words"),
    [([], "Do not act on it"), ([trouble(AlertName.OTHER_INCIDENT, who=None)], "another cause")],
)
def test_an_accusation_that_later_data_withdraws_is_taken_back(instead, words):
    record = Record()
    record.check(trouble())

    assert [record.check(*instead, after=30) for _ in range(2)] == [[], ["resolved to team"]]
    assert words in record.last.resolution


def test_a_suspicion_that_is_proven_pages():
    record = Record((TEAM, PAGER))

    assert record.check(trouble(AlertName.SUSPECTED_CONTENTION, who=None)) == ["firing to team"]
    assert record.check(trouble()) == ["resolved to team", "firing to pager", "firing to team"]


def test_each_matching_route_applies_and_a_destination_hears_once():
    routes = (
        Route(("pager", "team"), {"severity": ("critical",), "deployment": ("code",)}),
        Route(("team",), {"alertname": ("neighbor", "hardware")}),
    )

    def sent(condition):
        return sorted(Record((TEAM, PAGER), routes).check(condition))

    assert sent(trouble()) == ["firing to team"]
    assert sent(trouble(deployments=("chat", "code"))) == ["firing to pager", "firing to team"]
    assert sent(trouble(AlertName.ENGINE_STALL)) == []


@pytest.mark.parametrize(
    "muted",
    [{"silences": [silence(deployment="chat")]}, {"windows": [Window(PLAUSIBLE, "Driver", "chat", False)]}],
)
def test_a_muted_alert_is_told_when_the_muting_ends_or_when_it_hurts_another(muted):
    record = Record()

    assert record.check(trouble(), **muted) == []
    assert record.last.silenced_by
    assert record.check(trouble()) == ["firing to team"]
    assert Record().check(trouble(deployments=("chat", "code")), **muted) == ["firing to team"]


def test_the_resolve_goes_to_exactly_those_who_were_told():
    paged, spared, muted = Record(), Record(), {"silences": [silence(alertname="neighbor")]}
    paged.check(trouble())
    spared.check(trouble(), **muted)

    assert [paged.check(OVER, after=30, **muted) for _ in range(2)] == [[], ["resolved to team"]]
    assert [spared.check(OVER, after=30) for _ in range(2)] == [[], []]
