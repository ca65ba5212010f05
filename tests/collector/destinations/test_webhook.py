import base64
import json
import re
from datetime import UTC, datetime

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tailgauge.destinations.webhook import signature
from tailgauge.model.alerts import Alert, Event
from tests.collector.destinations.messages import (
    NAMES,
    SECRET,
    alert,
    announcement,
    attempt,
    delivered,
    message,
    resolved,
)
from tests.support.needs import ROOT


def test_the_signature_has_the_check_value():
    expected = "v1,YOREwC5BRUvI4ezImQEgEteB7JbPr/Iy2YCZe049/5g="

    assert signature(SECRET, "msg_1", 1700000000, b'{"a":1}') == expected


def test_the_library_verifies_with_each_secret_and_no_other(server):
    newer, other = ("whsec_" + base64.b64encode(byte * 32).decode() for byte in (b"n", b"o"))
    alerts = [alert(name) for name in NAMES]

    request = delivered(
        "webhook", server, message(*alerts), secret=f"{newer} {SECRET}", now=datetime.now(UTC)
    )

    for secret in (SECRET, newer):
        body = Webhook(secret).verify(request.body, request.headers)
        assert [Alert(**each) for each in body["data"]["alerts"]] == alerts
    with pytest.raises(WebhookVerificationError):
        Webhook(other).verify(request.body, request.headers)
    assert (request.headers["webhook-id"], request.headers["content-type"]) == ("msg_1", "application/json")


def test_the_manuals_example_is_what_is_sent(server):
    example = re.search(r"```json\n(.*?)```", (ROOT / "docs/destinations.md").read_text(), re.DOTALL)[1]

    assert delivered("webhook", server, message(alert(incidents=[7]))).json() == json.loads(example)


def test_a_resolve_says_why_and_after_how_long(server):
    body = delivered("webhook", server, message(resolved(), event=Event.RESOLVED)).json()

    (told,) = body["data"]["alerts"]
    assert body["type"] == "alert.resolved"
    assert (told["resolution"], told["lasted_seconds"]) == ("latency is back to normal", 300)


def test_a_simulated_report_is_labelled(server):
    body = delivered("webhook", server, announcement(simulated=True)).json()

    assert body["type"] == "report.issued"
    assert body["data"]["report"]["title"] == "[simulated] SLA breached: 2026-W51, for tenant acme"
    assert body["data"]["report"]["simulated"] is True


def test_without_a_secret_it_is_unsigned(server):
    assert "webhook-signature" not in delivered("webhook", server, None, secret=None).headers


@pytest.mark.parametrize("secret", ["whsec_", "whsec_not*base64", "whsec_ключ"])
def test_a_malformed_secret_sends_nothing(server, secret):
    result = attempt("webhook", server.url, secret=secret)

    assert (result.outcome, result.detail) == (
        "failed",
        "the signing secret is not whsec_ followed by base64",
    )
    assert server.requests == []
