import pytest

from tailgauge.model.alerts import Event
from tests.collector.destinations.messages import (
    LINK,
    NAMES,
    alert,
    attempt,
    delivered,
    message,
    resolved,
    wordy,
)

KEY = "R0123456789abcdef0123456789abcde"


def event_of(server, told, event=Event.FIRING):
    server.status, server.body = 202, b'{"status":"success"}'
    return delivered("pagerduty", server, message(told, event=event), secret=KEY).json()


def test_a_trigger_its_correction_and_its_resolve_are_one_alert(server):
    trigger, correction, resolve = events = [
        event_of(server, alert()),
        event_of(server, alert(cause="trainer is using its GPU"), Event.UPDATED),
        event_of(server, resolved(), Event.RESOLVED),
    ]

    assert [event["event_action"] for event in events] == ["trigger", "trigger", "resolve"]
    assert {(event["routing_key"], event["dedup_key"]) for event in events} == {(KEY, "a1")}
    assert trigger["links"][0]["href"] == LINK
    payload = trigger["payload"]
    assert payload["summary"] == "A neighbor is slowing chat. Cause: embedder (pid 7001) is using its GPU"
    assert (payload["source"], payload["severity"]) == ("chat", "critical")
    assert {"observed", "expected", "cause", "evidence", "next_step"} <= set(payload["custom_details"])
    assert correction["payload"]["summary"].startswith("CORRECTION")
    assert correction["payload"]["summary"].endswith("sent earlier: trainer is using its GPU")
    assert resolve["payload"]["summary"].endswith("Ended after 5 min: latency is back to normal")


def test_a_notice_takes_a_severity_that_pagerduty_knows(server):
    assert event_of(server, alert(severity="notice"))["payload"]["severity"] == "info"


def test_names_stay_text(server):
    for name in NAMES:
        payload = event_of(server, alert(name))["payload"]

        assert name in payload["summary"]
        assert payload["custom_details"]["deployment"] == name


@pytest.mark.parametrize("character", ['"', "🔥"])
def test_limits_hold(server, character):
    event = event_of(server, wordy(character * 50_000, id="a" * 300))

    assert len(server.requests[0].body) <= 512_000
    assert 1000 < len(event["payload"]["summary"].encode()) <= 1024
    assert max(len(event["dedup_key"]), len(event["payload"]["source"].encode())) <= 255


def test_what_cannot_be_an_event_is_not_sent(server):
    results = [
        attempt("pagerduty", server.url, message(alert(), alert())),
        attempt("pagerduty", server.url, secret=None),
    ]

    assert [(result.outcome, result.detail) for result in results] == [
        ("failed", "a PagerDuty event holds one alert, not 2"),
        ("failed", "PagerDuty needs a routing key"),
    ]
    assert server.requests == []
