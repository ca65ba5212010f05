import json

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from tailgauge_agent.otlp.from_json import export_from_json
from tailgauge_agent.otlp.messages import Delivery, ExportReply
from tailgauge_agent.otlp.over_grpc import serve_grpc
from tailgauge_agent.relay import forward
from tailgauge_agent.serving import background
from tests.support.payloads import document, span
from tests.support.programs import eventually, free_port, serving_app


def delivery(spans=1):
    sent = document([span(extra={"gen_ai.prompt": "kept for the other endpoint"}) for _ in range(spans)])
    return Delivery(export_from_json(sent), json.dumps(sent).encode(), True, None)


def test_over_http_the_bytes_go_unchanged_once_with_the_configured_headers_after_a_retry(monkeypatch):
    monkeypatch.setenv(forward.HEADERS_VARIABLE, "Authorization=Bearer%20abc")
    monkeypatch.setattr(forward, "_RETRY_SECONDS", 0.01)
    received, sent = [], delivery(2)

    async def receive(request):
        received.append(
            (await request.body(), request.headers["content-type"], request.headers["authorization"])
        )
        return Response(status_code=503 if len(received) == 1 else 200)

    with serving_app(Starlette(routes=[Route("/v1/traces", receive, methods=["POST"])])) as url:
        forwarder = forward.Forwarder(url)
        with background("forward", forwarder.run):
            forwarder.offer(sent)
            forwarder.offer(sent)
            eventually(lambda: forwarder.spans["sent"])

    assert received == [(sent.body, "application/json", "Bearer abc")] * 2
    assert forwarder.spans == {"sent": 2, "dropped": 0}


def test_over_grpc_json_is_converted():
    received, sent, port = [], delivery(), free_port()
    forwarder = forward.Forwarder(f"grpc://127.0.0.1:{port}")

    with (
        serve_grpc("127.0.0.1", port, lambda one: received.append(one.export) or ExportReply()),
        background("", forwarder.run),
    ):
        forwarder.offer(sent)
        eventually(lambda: received)

    assert received == [sent.export]


def test_a_dead_endpoint_holds_bounded_memory_and_its_losses_are_counted(monkeypatch):
    monkeypatch.setattr(forward, "_MAX_WAITING_BYTES", 3.5 * len(delivery().body))
    forwarder = forward.Forwarder(f"http://127.0.0.1:{free_port()}")

    for _ in range(10):
        forwarder.offer(delivery())

    assert forwarder.spans == {"sent": 0, "dropped": 7}


@pytest.mark.parametrize("headers", ["", "authorization=hunter2%0Ax"])
def test_a_refusal_is_counted_and_logged_without_secrets(monkeypatch, caplog, headers):
    monkeypatch.setenv(forward.HEADERS_VARIABLE, headers)
    with serving_app(Response(status_code=401)) as url:
        forwarder = forward.Forwarder(url.replace("://", "://me:hunter2@"))
        with background("forward", forwarder.run):
            forwarder.offer(delivery())
            eventually(lambda: forwarder.spans["dropped"])

    assert "the copy of spans to 127.0.0.1" in caplog.text
    assert "hunter2" not in caplog.text
