from datetime import UTC, datetime

from tailgauge.analysis.pages.fleet import fleet_page
from tailgauge.model.alerts import Alert
from tailgauge.model.incidents import Incident

NOW = datetime(2026, 9, 21, 14, tzinfo=UTC)


def incident(number, end):
    known = {"deployment": "chat", "replica": "a", "cause": "gpu_neighbor", "summary": "", "simulated": False}
    return Incident(id=number, start=NOW, end=end, node=None, slowdown=1.5, culprit=None, **known)


def alert(title, name, incidents=(), **labels):
    words = {"id": title, "title": title, "observed": "", "expected": "", "next_step": ""}
    return Alert(name=name, severity="critical", labels=labels, started_at=NOW, incidents=incidents, **words)


def test_the_fleet_repeats_no_alert_that_it_already_tells_of():
    firing = [
        alert("of the open one", "neighbor", [1]),
        alert("of the ended one", "neighbor", [2]),
        alert("of one that is not listed", "neighbor", [3]),
        alert("fast", "fast_burn", [2], objective="ttft"),
        alert("the same, slowly", "slow_burn", objective="ttft"),
        alert("another tenant's", "slow_burn", objective="ttft", tenant="acme"),
        alert("silent", "silent_agent", node="n1"),
    ]

    page = fleet_page([], [], [incident(1, None), incident(2, NOW)], {}, [], {}, None, firing, NOW, {}, 1)

    kept = ["of one that is not listed", "fast", "another tenant's", "silent"]
    assert [one.title for one in page.other_alerts] == kept
    assert page.headline == "1 incident is open and 4 other alerts are firing."


def test_an_incident_that_the_view_leaves_out_is_still_counted():
    assert fleet_page([], [], [incident(1, None)], {}, [], {}, None, [], NOW, {}, 3).open_elsewhere == 2
