import base64
import json
import shutil
import signal
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import uvloop

from tailgauge_agent import protocol
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.loss_reports import LOST_COUNT_KEY, LOST_SPAN
from tailgauge_agent.otlp.messages import Export, Status, scalars, spans_of
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.proxy import aside, lag, recorder
from tailgauge_agent.taps.proxy.running import Tap
from tailgauge_agent.taps.proxy.settings import Settings, Vantage
from tailgauge_agent.taps.proxy.watch import Trace, Watch
from tests.support.needs import need
from tests.support.programs import eventually, running
from tests.support.receivers import receiver
from tests.support.scripted_server import Script, ScriptedServer

CHAT = "/v1/chat/completions"
ASK = {
    "messages": [{"role": "user", "content": "a secret prompt"}],
    "model": "scripted",
    "stream": True,
    "stream_options": {"include_usage": True},
}
BODY = json.dumps(ASK).encode()
QUICK = {"ttft_seconds": 0, "gap_seconds": 0.001, "tokens": 4}
ENDLESS = {"ttft_seconds": 0, "tokens": 20_000}
WORD = b'data: {"choices": [{"text": "a"}]}\n\n'
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


def spans_at(sink):
    return [
        SimpleNamespace(
            raw=span, fields=scalars(span.attributes), resource=scalars(group.resource.attributes)
        )
        for request in sink.requests
        if request.status == 200
        for group in Export.FromString(request.body).resource_spans
        for span in spans_of(group)
    ]


def gap_count(span):
    entries = base64.b64decode(span.fields.get(protocol.GAP_HISTOGRAM_KEY, ""))
    return sum(count for _, count in protocol.HISTOGRAM_ENTRY.iter_unpack(entries))


class Rig:
    def __init__(self, stack, upstream, **flags):
        self.sink = stack.enter_context(receiver())
        self.sink.body = b""
        settings = Settings(upstream, port=0, otlp_endpoint=self.sink.url, **flags)
        self.recorder = recorder.Recorder(settings, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        self.tap = Tap(settings, self.recorder.record)
        self.loop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_until_complete, args=[self.tap.serve()])
        self.thread.start()
        stack.callback(self.loop.close)
        stack.callback(self.spans)
        client = httpx.Client(base_url=self.tap.url, trust_env=False, verify=False, timeout=30)
        self.client, self.stack = stack.enter_context(client), stack

    def connect(self):
        address = ("127.0.0.1", self.client.base_url.port)
        return self.stack.enter_context(socket.create_connection(address, timeout=30))

    def spans(self):
        """Stops the tap."""
        self.loop.call_soon_threadsafe(self.tap.stop)
        self.thread.join()
        self.recorder.close()
        return spans_at(self.sink)

    def errors(self):
        return [span.fields.get("error.type") for span in self.spans()]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def scripted(stack, script=QUICK, path="", tls=None, **flags):
    server = stack.enter_context(ScriptedServer(Script(**script), tls=tls))
    return server, Rig(stack, server.url + path, **flags)


def by_hand(stack, **flags):
    """A tap, a client's socket that has sent a request's head, and the upstream's end of it."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    rig = Rig(stack, f"http://127.0.0.1:{listener.getsockname()[1]}", drain_seconds=0)
    listener.settimeout(30)
    rig.listener, client = listener, rig.connect()
    client.sendall(head(**flags))
    server = stack.enter_context(listener.accept()[0])
    server.settimeout(30)
    read_until(server, b"\r\n\r\n")
    return rig, client, server


def head(length=0, more=b"", version=b"1.1"):
    return b"POST %b HTTP/%b\r\nHost: a\r\n%bContent-Length: %d\r\n\r\n" % (
        CHAT.encode(),
        version,
        more,
        length,
    )


def read_until(connection, end=None):
    data = b""
    while not (end and end in data) and (part := connection.recv(2**16)):
        data += part
    return data


@contextmanager
def first_token(client):
    with client.stream("POST", CHAT, json=ASK) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if "word" in line)
        yield lines


@pytest.mark.parametrize("gzip", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/api/chat", "/api/generate"])
def test_bytes_pass_unchanged_and_the_request_is_recorded(stack, path, gzip):
    server, rig = scripted(stack, QUICK | {"gzip": gzip, "tokens": 8, "tokens_per_chunk": 2})
    with rig.client.stream("POST", path, content=BODY, headers={"Accept-Encoding": "br, gzip"}) as reply:
        received = b"".join(reply.iter_raw())
    [span], [request] = rig.spans(), server.requests

    assert (request.body, request.reply) == (BODY, received)
    assert request.headers["accept-encoding"] == "gzip"
    assert (span.raw.name, span.raw.status.code) == (protocol.CALL_SPAN, Status.STATUS_CODE_OK)
    assert (span.fields["gen_ai.usage.output_tokens"], gap_count(span)) == (8, 3)
    assert 0 < span.fields["gen_ai.latency.time_to_first_token"] <= span.fields["gen_ai.latency.e2e"]
    assert (span.resource[protocol.VANTAGE_KEY], span.resource[protocol.SOURCE_KEY]) == ("gateway", "tap")
    assert protocol.DEPLOYMENT_KEY not in span.resource


def test_one_connection_serves_many_requests_and_only_inference_is_recorded(stack):
    server, rig = scripted(stack, QUICK | {"base_path": "/openai"}, "/openai/v1/")
    replies = [
        rig.client.head("/v1/models"),
        rig.client.get("/models?a=%20"),
        rig.client.post(CHAT, content=iter([BODY[:9], BODY[9:]])),
        rig.client.post(CHAT, json=ASK | {"stream": False}),
    ]

    assert [reply.status_code for reply in replies] == [200] * 4
    assert (server.connections, server.requests[1].target) == (1, "/openai/v1/models?a=%20")
    assert server.requests[0].headers["host"] == server.url.removeprefix("http://")
    assert [gap_count(span) for span in rig.spans()] == [3, 0]


def test_it_records_the_tenant_and_refusals_but_no_secret(stack):
    flags = {"tenant_header": "X-Tenant", "deployment": "chat", "vantage": Vantage.CLIENT}
    server, rig = scripted(stack, QUICK | {"key": "secret", "most_streams": 1}, **flags)
    rig.client.headers.update({"Authorization": "Bearer secret", "x-tenant": "acme"})
    rig.client.post(CHAT, json=ASK)
    server.streams = 1
    assert rig.client.post(CHAT, json=ASK).status_code == 429
    served, refused = rig.spans()

    assert served.fields[protocol.TENANT_KEY] == refused.fields[protocol.TENANT_KEY] == "acme"
    assert (refused.fields["http.response.status_code"], refused.fields["error.type"]) == (429, "429")
    assert (refused.fields["gen_ai.request.model"], refused.raw.status.code) == ("scripted", 2)
    assert (served.resource[protocol.DEPLOYMENT_KEY], served.resource[protocol.VANTAGE_KEY]) == (
        "chat",
        "client",
    )
    assert not any(word in rig.sink.requests[0].body for word in (b"secret", b"word", b"Too many"))


def test_the_taps_span_stands_between_the_callers_and_the_engines(stack, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "4")
    server, rig = scripted(stack)
    for traceparent in (f"00-{'ab' * 16}-{'cd' * 8}-00", f"00-{'0' * 32}-{'cd' * 8}-01"):
        rig.client.post(CHAT, json=ASK, headers={"traceparent": traceparent, "tracestate": "a=b"})
    (joined, begun), (first, second) = rig.spans(), server.requests

    assert (joined.raw.parent_span_id.hex(), begun.raw.parent_span_id) == ("cd" * 8, b"")
    assert first.headers["traceparent"] == f"00-{'ab' * 16}-{joined.raw.span_id.hex()}-00"
    assert second.headers["traceparent"] == f"00-{begun.raw.trace_id.hex()}-{begun.raw.span_id.hex()}-01"
    assert (first.headers["tracestate"], second.headers.get("tracestate")) == ("a=b", None)
    assert (joined.raw.trace_id.hex(), gap_count(joined)) == ("ab" * 16, 3)


@pytest.mark.parametrize(("forgive_stops", "error"), [(False, protocol.ABORTED), (True, None)])
def test_a_client_that_leaves_ends_the_upstreams_request(stack, forgive_stops, error):
    server, rig = scripted(stack, ENDLESS | {"gap_seconds": 1000}, forgive_stops=forgive_stops)
    with first_token(rig.client):  # It comes although the reply never ends.
        pass
    eventually(lambda: server.disconnects)

    assert rig.errors() == [error]


@pytest.mark.parametrize(
    ("forgive_stops", "body", "left_seconds", "error"),
    [
        (True, b"", 0.1, protocol.ABORTED),
        (True, WORD, 30, protocol.ABORTED),
        (False, WORD + b"data: [DONE]\n\n", 30, None),
    ],
)
def test_giving_up_is_never_forgiven_and_leaving_at_the_end_is_no_abort(
    forgive_stops, body, left_seconds, error
):
    watch = Watch(Settings("http://127.0.0.1:1", forgive_stops=forgive_stops), {})
    watch.reply_began(200, {b"content-type": b"text/event-stream"})
    watch.reply_part(body, 0)
    watch.reply_ended(left_seconds, protocol.ABORTED)

    assert watch.call().error == error


def test_an_upstream_that_dies_breaks_the_clients_stream(stack):
    _, rig = scripted(stack, QUICK | {"die_after_chunks": 2})
    with pytest.raises(httpx.RemoteProtocolError):
        rig.client.post(CHAT, json=ASK)
    [span] = rig.spans()

    assert (span.fields["error.type"], gap_count(span)) == ("cut_off", 1)


def test_a_reset_is_passed_on_where_a_close_would_look_like_the_end(stack):
    rig, client, server = by_hand(stack)
    server.sendall(STREAM_HEAD + WORD)
    read_until(client, WORD)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    server.close()

    with pytest.raises(ConnectionResetError):
        read_until(client)
    assert rig.errors() == ["cut_off"]


@pytest.mark.parametrize(
    ("reply", "seen", "errors"),
    [
        (STREAM_HEAD + WORD + b"data: [DONE]\n\n", b"[DONE]", [None]),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: br\r\n\r\n\x01", b"\x01", [None]),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\n\r\nnot so", b"not so", [None]),
        (b'HTTP/1.1 200 OK\r\n\r\n{"done": true, "done_reason": "load"}', b"load", []),
        (b"HTTP/1.1 307 Moved\r\nConnection: close\r\n\r\n", b"307", []),
        (b"", b"without an answer", ["no_reply"]),
        (b"SSH-2.0\r\n", b"did not answer in HTTP", ["unreadable_reply"]),
    ],
)
def test_odd_replies(stack, reply, seen, errors):
    rig, client, server = by_hand(stack)
    server.sendall(reply)
    server.close()

    assert seen in read_until(client)
    assert rig.errors() == errors


@pytest.mark.parametrize(
    ("crossing", "path", "status"),
    [(False, b"/v1/files", 200), (True, b"/v1/files", 502), (True, b"/api/chat", 200)],
)
def test_a_used_connection_that_the_upstream_closes_fails_no_inference(stack, crossing, path, status):
    rig, client, server = by_hand(stack)
    reply = b'HTTP/1.1 200 OK\r\nContent-Length: 14\r\n\r\n{"done": true}'
    server.sendall(reply)
    read_until(client, reply)
    if not crossing:
        server.shutdown(socket.SHUT_WR)
        read_until(server)
    client.sendall(head(len(BODY)).replace(CHAT.encode(), path) + BODY)
    if crossing:
        read_until(server, BODY)
    server.close()
    if status == 200:
        with rig.listener.accept()[0] as second:
            assert read_until(second, BODY).endswith(b"\r\n\r\n" + BODY)
            second.sendall(reply)

    assert read_until(client, b"}").startswith(b"HTTP/1.1 %d" % status)
    assert set(rig.errors()) == {None}


def test_a_refusal_before_the_body_still_names_the_model(stack):
    rig, client, server = by_hand(stack, length=len(BODY))
    server.sendall(b"HTTP/1.1 429 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
    read_until(client, b"\r\n\r\n")
    client.sendall(BODY)
    read_until(client)

    assert [span.fields["gen_ai.request.model"] for span in rig.spans()] == ["scripted"]


@pytest.mark.parametrize("uploading", [False, True])
def test_a_slow_reader_holds_back_the_writer(stack, uploading):
    rig, client, server = by_hand(stack, length=2**30 * uploading)
    server.sendall(STREAM_HEAD + WORD * 2)
    writer, reader = (client, server) if uploading else (server, client)
    writer.settimeout(0.2)
    sent = 0
    with suppress(TimeoutError):
        while sent < 2**27:
            sent += writer.send(b"x" * 2**16)
    assert sent < 2**26
    while sent > 0:
        part = reader.recv(2**20)
        assert part
        sent -= len(part)

    [span] = rig.spans()

    assert gap_count(span) == (1 if uploading else 0)
    assert "gen_ai.latency.time_to_first_token" in span.fields
    assert ("gen_ai.latency.e2e" in span.fields, "gen_ai.latency.time_in_model_decode" in span.fields) == (
        uploading,
        uploading,
    )


@pytest.mark.parametrize(
    "more",
    [
        b"Expect: 100-continue\r\n",
        b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: a\r\n",
    ],
)
def test_curls_and_javas_requests_pass_even_one_behind_another(stack, more):
    server, rig = scripted(stack, QUICK | {"most_streams": 1})
    server.streams = 1
    client = rig.connect()
    client.sendall(head(len(BODY), more) + BODY + head(len(BODY), b"Connection: close\r\n") + BODY)

    assert read_until(client).count(b"HTTP/1.1 429") == 2
    assert [request.body for request in server.requests] == [BODY, BODY]
    assert not {"upgrade", "http2-settings"} & set(server.requests[0].headers)
    assert rig.errors() == ["429", "429"]


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"nonsense\r\n\r\n",
        b"GET http://127.0.0.1:1/ HTTP/1.1\r\n\r\n",
        head(1, b"Transfer-Encoding: chunked\r\n"),
        b"GET / HTTP/1.1\r\nA: ".ljust(2**16 + 1, b"a"),
    ],
    ids=["nonsense", "whole URL", "two lengths", "long header"],
)
def test_a_bad_request_goes_no_further(stack, request_bytes):
    server, rig = scripted(stack)
    client = rig.connect()
    client.sendall(request_bytes)

    assert read_until(client).startswith(b"HTTP/1.1 400")
    assert server.connections == 0


def test_an_unreachable_upstream_is_a_502_that_names_the_cause(stack):
    closed = stack.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    rig = Rig(stack, f"http://127.0.0.1:{closed.getsockname()[1]}")
    reply = rig.client.post(CHAT, json=ASK)
    [span] = rig.spans()

    assert (reply.status_code, span.fields["http.response.status_code"]) == (502, 502)
    assert "Connection refused" in reply.json()["error"]["message"]
    assert (span.fields["error.type"], span.fields["gen_ai.request.model"]) == (
        "upstream_unreachable",
        "scripted",
    )


def test_https_needs_a_trusted_certificate(stack, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    flags = "req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    command = [need(shutil.which("openssl"), "openssl"), *flags.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server, trusting = scripted(stack, tls=tls, ca_file=certificate)

    assert "certificate is not trusted" in Rig(stack, server.url).client.post(CHAT, json=ASK).text
    assert server.requests == []
    assert trusting.client.post(CHAT, json=ASK).text.endswith("[DONE]\n\n")
    assert trusting.errors() == [None]
    with pytest.raises(TailgaugeError, match="holds none in PEM form"):
        Tap(Settings(server.url, ca_file=key), print)


def test_telemetry_trouble_fails_no_request_and_loses_no_span(stack):
    _, rig = scripted(stack)
    rig.sink.status = 503
    statuses = [rig.client.post(CHAT, json=ASK).status_code for _ in range(3)]
    rig.sink.wait_for(1)
    rig.sink.status = 200

    assert statuses == [200] * 3
    assert len(rig.spans()) == 3


def test_a_recorder_that_dies_is_replaced_and_what_it_held_is_reported(stack, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(aside, "_RESTART_SECONDS", 0)
    monkeypatch.setattr(aside, "_FLUSH_SECONDS", 90)
    sink = stack.enter_context(receiver())
    sender = aside.RecorderProcess(Settings("http://127.0.0.1:1", otlp_endpoint=sink.url), tmp_path)
    sender.process.kill()
    sender.process.wait()
    for model in ("lost", "kept"):
        sender.record(Call(1, 1, model=model), Trace.under(b""))
    sender.close()
    fields = {span.raw.name: span.fields for span in spans_at(sink)}

    assert fields[protocol.CALL_SPAN]["gen_ai.request.model"] == "kept"
    assert fields[LOST_SPAN] == {LOST_COUNT_KEY: 1}
    assert (sender.recorded, sender.delivered) == (2, 1)
    assert "died" in caplog.text


def test_the_exporters_variables_apply_and_none_turns_the_tap_off(stack, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-scope=a%20b")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "tailgauge.model=m,service.name=unused")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat")
    _, rig = scripted(stack)
    rig.client.post(CHAT, json=ASK)
    [span] = rig.spans()

    assert (span.resource["service.name"], span.resource[protocol.MODEL_KEY]) == ("chat", "m")
    assert rig.sink.requests[0].headers["x-scope"] == "a b"


@pytest.mark.parametrize(
    ("headers", "endpoint", "words"),
    [
        ("key=secret%0A1", "http://127.0.0.1:1", "cannot be a header"),
        ("key=secret", "http://0.0.0.0:1", "clear"),
    ],
)
def test_headers_that_cannot_be_sent_safely_are_refused(monkeypatch, tmp_path, headers, endpoint, words):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", headers)

    with pytest.raises(TailgaugeError, match=words) as raised:
        recorder.Recorder(Settings("http://127.0.0.1:1", otlp_endpoint=endpoint), tmp_path)
    assert "secret" not in str(raised.value)


def test_a_fault_in_the_timing_fails_no_request(stack, caplog, monkeypatch):
    monkeypatch.setattr("tailgauge_agent.taps.streams.StreamTimer.feed", lambda *_: 1 / 0)
    _, rig = scripted(stack)

    assert rig.client.post(CHAT, json=ASK).text.endswith("[DONE]\n\n")
    assert rig.errors() == [None]
    assert "ZeroDivisionError" in caplog.text


def test_a_stream_that_outlasts_the_drain_is_cut_and_recorded(stack):
    _, rig = scripted(stack, ENDLESS, drain_seconds=0)
    with first_token(rig.client) as rest:
        assert rig.errors() == ["tap_stopped"]
        with pytest.raises(httpx.TransportError):
            list(rest)


def test_a_tap_that_lags_says_so(stack, caplog, monkeypatch):
    monkeypatch.setattr(lag, "_TICKS_IN_A_VERDICT", 1)
    _, rig = scripted(stack, ENDLESS)
    with first_token(rig.client):
        rig.loop.call_soon_threadsafe(time.sleep, 0.1)

        assert eventually(lambda: "the tap cannot keep up" in caplog.text)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"upstream": "localhost:8000"}, "not an HTTP URL"),
        ({"upstream": "http://a:secret@127.0.0.1"}, "no password or query"),
        ({"upstream": "http://localhost:14319"}, "own port"),
        ({"otlp_endpoint": "grpc://127.0.0.1:1"}, "--otlp-endpoint"),
        ({"deployment": " "}, "blank"),
        ({"tenant_header": "X-Tenant: secret"}, "only a header's name"),
        *(
            ({"tenant_header": name}, "credential")
            for name in ("Authorization", "x-api-key", "Cookie", "apikey")
        ),
    ],
)
def test_bad_flags_are_named(flags, words):
    with pytest.raises(TailgaugeError, match=words) as raised:
        Settings(**{"upstream": "http://127.0.0.1:1"} | flags)

    assert "secret" not in str(raised.value)


def test_the_command_lets_a_stream_finish_on_sigterm_and_flushes(stack, tmp_path):
    server = stack.enter_context(ScriptedServer(Script(tokens=60)))
    sink, proxy = stack.enter_context(receiver()), stack.enter_context(receiver())
    flags = ["--upstream", server.url, "--port=0", "--otlp-endpoint", sink.url]
    environment = {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
    tap = stack.enter_context(running(tmp_path, "tailgauge-agent", "tap", *flags, environment=environment))
    client = stack.enter_context(
        httpx.Client(base_url=tap.find(r"Tap +(\S+) "), trust_env=False, verify=False)
    )
    with first_token(client) as rest:
        tap.process.send_signal(signal.SIGTERM)
        assert "data: [DONE]" in list(rest)

    assert tap.process.wait(60) == 0
    assert [gap_count(span) for span in spans_at(sink)] == [59]
    assert "delivered 1 of 1 spans" in tap.output


def test_the_other_commands_do_not_load_the_sdk():
    probe = "import sys, tailgauge_agent.cli; sys.exit('opentelemetry.sdk' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", probe]).returncode == 0
