from datetime import UTC, datetime, timedelta

import pytest

from tests.collector.destinations.messages import LINK, NAMES, alert, attempt, message, resolved, wordy
from tests.support.programs import eventually
from tests.support.receivers import alertmanager, receiver

MINUTE = timedelta(minutes=1)


@pytest.fixture(scope="module")
def downstream():
    with receiver() as running:
        yield running


@pytest.fixture(scope="module")
def real(downstream):
    with alertmanager(downstream.url) as running:
        yield running


def tell(real, *alerts):
    """Sends them, and gives those of them that are then active."""
    result = attempt("alertmanager", real.url, message(*alerts), secret=None, now=datetime.now(UTC))
    assert result.outcome == "delivered", result.detail
    ids = {each.id for each in alerts}
    return {held["labels"]["alert_id"]: held for held in real.active() if held["labels"]["alert_id"] in ids}


def test_it_accepts_corrects_and_resolves_an_alert(real, downstream):
    def notified(status):
        alerts = [each for request in downstream.requests for each in request.json()["alerts"]]
        return [each for each in alerts if (each["labels"]["alert_id"], each["status"]) == ("a1", status)]

    now = datetime.now(UTC)
    start = now - 5 * MINUTE

    held = tell(real, alert(started_at=start))["a1"]
    assert held["labels"] == alert().labels | {"source": "tailgauge", "alert_id": "a1"}
    assert held["generatorURL"] == LINK
    assert "Observed: TPOT of 34 ms\nExpected: 24 ms for its load" in held["annotations"]["description"]
    assert datetime.fromisoformat(held["endsAt"]) > now + 59 * MINUTE
    eventually(lambda: notified("firing"))

    corrected = tell(real, alert(started_at=start, cause="trainer"))["a1"]
    assert (corrected["fingerprint"], corrected["annotations"]["cause"]) == (held["fingerprint"], "trainer")

    assert tell(real, resolved(started_at=start, resolved_at=now)) == {}
    annotations = eventually(lambda: notified("resolved"))[0]["annotations"]
    assert (annotations["resolution"], annotations["lasted"]) == ("latency is back to normal", "5 min")


def test_alerts_with_like_labels_stay_apart(real):
    now = datetime.now(UTC)
    first, second = alert(id="first", started_at=now), alert(id="second", started_at=now)

    assert set(tell(real, first, second)) == {"first", "second"}
    assert set(tell(real, resolved(id="first", started_at=now, resolved_at=now), second)) == {"second"}


@pytest.mark.parametrize(("start_minutes", "end_minutes"), [(0, 0), (0, -1), (90, 0), (1, 2)])
def test_skewed_clocks_do_not_keep_it_from_firing_or_resolving(real, start_minutes, end_minutes):
    now = datetime.now(UTC)
    fields = {"id": f"skew {start_minutes} {end_minutes}", "started_at": now + start_minutes * MINUTE}

    assert tell(real, alert(**fields))
    assert not tell(real, resolved(resolved_at=now + end_minutes * MINUTE, **fields))


def test_names_stay_text(real):
    held = tell(real, *(wordy(name, id=name) for name in NAMES))

    for name in NAMES:
        assert held[name]["labels"]["deployment"] == held[name]["annotations"]["summary"] == name


def test_its_refusal_is_final_and_gives_its_reason(real):
    result = attempt("alertmanager", real.url, message(alert(labels={"": "x"})))

    assert result.outcome == "failed"
    assert result.detail.startswith("HTTP 400") and "invalid label set" in result.detail


@pytest.mark.parametrize("base", ["/am", "/am/", "/am/api/v2/alerts"])
def test_the_token_and_the_base_url_are_used(server, base):
    attempt("alertmanager", f"{server.url}{base}?org=1", secret="token\n")

    (request,) = server.requests
    assert (request.path, request.headers["authorization"]) == ("/am/api/v2/alerts?org=1", "Bearer token")
