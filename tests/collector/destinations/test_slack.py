import html
import re

import pytest

from tailgauge.model.alerts import Event
from tests.collector.destinations.messages import (
    NAMES,
    alert,
    announcement,
    attempt,
    delivered,
    message,
    resolved,
    wordy,
)

FOOTER = r"(<http://[^<>|\s]+\|Open [a-z ]+> · )?[\w ,:-]+ UTC"


def shown(body):
    """What a reader sees, once the body has passed Slack's documented limits and holds no markup of names."""
    lines = []

    def read(text, limit):
        assert 0 < len(text.encode("utf-16-le")) / 2 <= limit
        assert not re.search(r"[<>]|&(?!amp;|lt;|gt;)", text)
        lines.append(html.unescape(text))

    assert body["mrkdwn"] is False
    read(body["text"], 4000)
    assert len(body["blocks"]) <= 50
    for block in body["blocks"]:
        if block["type"] == "context":
            (footer,) = block["elements"]
            assert re.fullmatch(FOOTER, footer["text"]) and len(footer["text"]) <= 3000
            lines.append(footer["text"])
            continue
        fields = block.get("fields", [])
        assert len(fields) <= 10
        limit = {"header": 150, "section": 3000}[block["type"]]
        for part, most in [(block["text"], limit), *((field, 2000) for field in fields)]:
            assert (part["type"], part["emoji"]) == ("plain_text", False)
            read(part["text"], most)
    return lines


def posted(server, content):
    return shown(delivered("slack", server, content).json())


def test_an_alert_gives_the_severity_and_the_answer_first(server):
    assert posted(server, message(alert())) == [
        "CRITICAL: A neighbor is slowing chat\nCause: embedder (pid 7001) is using its GPU",
        "CRITICAL: A neighbor is slowing chat",
        "Cause: embedder (pid 7001) is using its GPU",
        "Observed: TPOT of 34 ms",
        "Expected: 24 ms for its load",
        "Next step: Move embedder to another GPU.",
        "Evidence: embedder's SM activity: 41%",
        "Evidence: HBM bandwidth: 93%, usually 61%",
        "<http://127.0.0.1:8501/incident?id=7&amp;name=chat&amp;replica=gpu-07|Open in tailgauge>"
        " · Critical, started 2026-12-21 14:02:05 UTC",
    ]


def test_a_resolve_says_why_and_after_how_long(server):
    assert posted(server, message(resolved(), event=Event.RESOLVED))[1:3] == [
        "RESOLVED: A neighbor is slowing chat",
        "Ended after 5 min: latency is back to normal",
    ]


def test_a_correction_can_take_back_an_accusation(server):
    assert posted(server, message(alert(cause=None), event=Event.UPDATED))[1:3] == [
        "CORRECTION (critical): A neighbor is slowing chat",
        "Corrected cause, in place of the one sent earlier: not established",
    ]


def test_a_group_leads_with_its_worst(server):
    lines = posted(server, message(alert("code", severity="warning", evidence=list("abcde")), alert()))

    assert lines[0] == "CRITICAL: A neighbor is slowing chat\n2 alerts firing: 1 critical, 1 warning"
    assert lines.index("WARNING: A neighbor is slowing code") > 2
    assert lines[-4:-1] == ["Evidence: a", "Evidence: b", "Evidence: and 3 more"]


def test_a_simulated_revision_of_a_report_says_both(server):
    lines = posted(server, announcement(simulated=True, revision=2, revision_note="late spans", tenant=None))

    assert lines[0].startswith("[simulated] ")
    assert lines[1:4] == [
        "[simulated] SLA breached: 2026-W51, revision 2, for the fleet",
        "1 of 3 objectives was breached.",
        "Revised: late spans",
    ]


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_and_whole(server, name):
    assert posted(server, message(wordy(name)))[1:3] == [f"CRITICAL: {name}", f"Cause: {name}"]
    assert posted(server, announcement(tenant=name))[1].endswith(f"tenant {name}")


@pytest.mark.parametrize(
    ("text", "count"), [("&<" * 3000, 1), ("🔥" * 3000, 1), ("&" * 256, 10), ("", 10)], ids=range(4)
)
def test_limits_hold_after_escaping(server, text, count):
    lines = posted(server, message(*[wordy(text)] * count))

    assert sum("|Open in tailgauge>" in line for line in lines) == count


def test_a_page_that_is_not_slack_is_no_delivery(server):
    server.body = b"<html>Welcome</html>"

    result = attempt("slack", server.url)

    assert result.outcome == "failed"
    assert "check the URL" in result.detail
