"""Messages to send, and a way to send them."""

from datetime import UTC, datetime, timedelta

from pydantic import SecretStr

from tailgauge.destinations.sending import send
from tailgauge.model.alerts import Alert, Announcement, Event, Message
from tailgauge.model.config import Destination, DestinationKind

NOW = datetime(2026, 12, 21, 14, 7, 5, tzinfo=UTC)
START = NOW - timedelta(minutes=5)
SECRET = "whsec_AAECAwQFBgcICQoLDA0ODxAREhMUFRYX"
LINK = "http://127.0.0.1:8501/incident?id=7&name=chat&replica=gpu-07"
NAMES = [
    "=1+1",
    "<script>",
    "<!channel>",
    "@here",
    "*x*",
    "<http://a|b>",
    "{{ .X }}",
    '#import "x"',
    "&amp;",
    "x" * 256,
    "推理 مرحبا 🔥",
]


def alert(deployment="chat", **changes):
    fields = {
        "id": "a1",
        "name": "neighbor",
        "severity": "critical",
        "labels": {"alertname": "neighbor", "severity": "critical", "deployment": deployment},
        "title": f"A neighbor is slowing {deployment}",
        "observed": "TPOT of 34 ms",
        "expected": "24 ms for its load",
        "cause": "embedder (pid 7001) is using its GPU",
        "evidence": ["embedder's SM activity: 41%", "HBM bandwidth: 93%, usually 61%"],
        "next_step": "Move embedder to another GPU.",
        "link": LINK,
        "started_at": START,
    }
    return Alert(**fields | changes)


def resolved(**changes):
    return alert(**{"resolved_at": NOW, "resolution": "latency is back to normal"} | changes)


def wordy(text, **changes):
    """An alert with `text` wherever text can be."""
    fields = dict.fromkeys(("title", "observed", "expected", "cause", "next_step", "resolution"), text)
    return alert(text, evidence=[text] * 12, link=f"{LINK}&name={text}", **fields | changes)


def message(*alerts, event=Event.FIRING):
    return Message(id="msg_1", event=event, at=START, alerts=list(alerts))


def announcement(**changes):
    fields = {
        "week": "2026-W51",
        "tenant": "acme",
        "revision": 1,
        "made_at": NOW,
        "verdict": "breached",
        "headline": "1 of 3 objectives was breached.",
        "simulated": False,
        "revision_note": None,
        "link": LINK,
    }
    return Message(id="msg_1", event=Event.REPORT, at=NOW, report=Announcement(**fields | changes))


def attempt(kind, url, content=None, secret=SECRET, now=NOW):
    destination = Destination("on-call", DestinationKind(kind), SecretStr(url), secret and SecretStr(secret))
    return send(destination, content or message(alert()), now)


def delivered(kind, server, content, **options):
    assert attempt(kind, server.url, content, **options).outcome == "delivered"
    return server.requests[-1]
