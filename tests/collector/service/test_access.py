import gzip
import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import httpx
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.trace.export import SpanExportResult

from tailgauge.client import Client
from tailgauge.model.access import Grant
from tailgauge.service.access.keyring import TRUSTED_SECONDS
from tailgauge.service.access.rules import classified
from tailgauge.store.tokens import revoke_token
from tailgauge_agent.credentials import Credentials, DeniedError, NoTokenError
from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.otlp.messages import ExportReply
from tailgauge_agent.otlp.over_grpc import SERVICE, serve_grpc
from tailgauge_agent.relay.sender import Sender
from tailgauge_agent.relay.spool import Spool
from tailgauge_agent.urls import collector_session
from tests.support.access import KINDS, bearer, certificates, guarded, make_token
from tests.support.compliance import FIRST_TOKEN
from tests.support.exporters import sdk_spans
from tests.support.payloads import T0, batch, document, export, series, span
from tests.support.programs import eventually, free_port

OPEN = {"GET /healthz", "GET /readyz"}
FOR_ALL = {"GET /api/v1/whoami", "GET /api/internal/catalog"}
FOR_SENDERS = {"POST /v1/traces", "POST /v1/samples", "POST /api/v1/holds"}
FOR_A_TENANT = {
    *("GET /api/v1/objectives", "GET /api/v1/report", "GET /api/v1/reports"),
    "GET /api/internal/report-choices",
}
FOR_VISITORS = {"POST /api/internal/sessions", "POST /api/internal/sessions/end"}
WEEK_SECONDS = 7 * 86_400


@pytest.fixture
def closed(start):
    with guarded(start("")) as parts:
        yield parts


def routes_of(holder, prefix=""):
    for route in holder.routes:
        if included := getattr(route, "original_router", None):
            yield from routes_of(included, prefix + route.include_context.prefix)
        else:  # A websocket or a mounted app has no methods, and so no rule.
            methods = getattr(route, "methods", None) or ["ANY"]
            yield from ((method, prefix + route.path) for method in methods if method != "HEAD")


def allowed(kind, route):
    if kind == "admin" or route in FOR_ALL:
        return True
    if kind == "read":
        return route.startswith("GET") or route in FOR_VISITORS
    return route in (FOR_SENDERS if kind == "ingest" else FOR_A_TENANT | FOR_VISITORS)


def call(address, token, body=b""):
    with grpc.insecure_channel(address) as channel:
        metadata = [("authorization", f"Bearer {token}")] if token else []
        try:
            channel.unary_unary(f"/{SERVICE}/Export")(body, metadata=metadata, timeout=30)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_every_route_has_a_rule_and_refuses_each_token_that_should_not_pass(closed):
    routes = sorted(set(routes_of(closed.app)))
    described = {
        (verb.upper(), path) for path, verbs in closed.app.openapi()["paths"].items() for verb in verbs
    }
    assert {*described, ("POST", "/v1/traces"), ("GET", "/metrics")} <= set(routes)
    assert [route for route in routes if classified(*route) is None] == []

    for method, path in [*routes, ("POST", "/unclassified"), ("GET", "/unclassified")]:

        def status(token, method=method, path=path):
            return closed.http.request(
                method, re.sub(r"\{\w+\}", "1", path), headers=bearer(token)
            ).status_code

        route = f"{method} {path}"
        if route in OPEN:
            assert status(None) == 200
            continue
        assert (route, status(None), status("tg_wrong")) == (route, 401, 401)
        for kind, token in closed.tokens.items():
            if kind == "admin" if path == "/unclassified" else allowed(kind, route):
                assert status(token) not in (401, 403), (route, kind)
            else:
                assert status(token) == 403, (route, kind)


def test_grpc_takes_spans_only_from_senders(closed, sql):
    tokens = [None, "tg_wrong", *closed.tokens.values()]

    codes = [call(closed.grpc, token, export([span()]).SerializeToString()) for token in tokens]

    assert codes == ["UNAUTHENTICATED"] * 2 + ["OK", "PERMISSION_DENIED", "PERMISSION_DENIED", "OK"]
    assert sql("SELECT count(*) FROM requests") == [(2,)]


def test_the_refusal_comes_before_the_body(closed):
    with socket.create_connection(("127.0.0.1", httpx.URL(closed.url).port), 30) as connection:
        connection.sendall(b"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 401")

    done = threading.Event()
    with grpc.insecure_channel(closed.grpc) as channel, pytest.raises(grpc.RpcError) as refused:
        channel.stream_unary(f"/{SERVICE}/Export")(iter(done.wait, True), timeout=30)
    done.set()
    assert refused.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_a_new_token_works_at_once_and_a_revoked_one_soon_stops(closed, database, sql):
    assert call(closed.grpc, closed.tokens["ingest"]) == "OK"
    token = make_token(database, "ingest", "late")
    assert call(closed.grpc, token) == "OK"
    assert token[3:] not in str(sql("SELECT *, encode(digest, 'escape') FROM tokens"))

    with database.transaction() as connection:
        revoke_token(connection, "late", 2)
    closed.late_seconds = TRUSTED_SECONDS

    assert call(closed.grpc, token) == "UNAUTHENTICATED"
    assert closed.http.post("/v1/traces", json={}, headers=bearer(token)).json()["code"] == 16


def test_without_the_database_senders_are_told_to_retry_and_the_metrics_go_on(closed, admin, database_name):
    assert call(closed.grpc, closed.tokens["ingest"]) == "OK"
    admin.execute(f"ALTER DATABASE {database_name} ALLOW_CONNECTIONS false")
    admin.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [database_name]
    )
    assert closed.http.get("/api/v1/whoami", headers=bearer(closed.tokens["read"])).status_code == 200
    closed.late_seconds = TRUSTED_SECONDS

    for token in (closed.tokens["ingest"], "tg_not_seen_yet"):
        reply = closed.http.post("/v1/samples", json=batch(), headers=bearer(token))
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert call(closed.grpc, token) == "UNAVAILABLE"
        assert database_name not in reply.text + closed.http.get("/readyz").text
    scrapes = [
        closed.http.get("/metrics", headers=bearer(closed.tokens[kind])) for kind in ("read", "ingest")
    ]
    assert [one.status_code for one in scrapes] == [200, 403]


def test_one_tenant_and_a_sender_learn_nothing_of_the_rest(start):
    watch = start(f'{FIRST_TOKEN}tenant = "*"\n[reports]\ntenants = "*"')
    for tenant, deployment, count in [
        ("acme", "chat", 3),
        ("globex", "chat", 5),
        ("globex", "globex-own", 7),
    ]:
        watch.send([span() for _ in range(count)], tailgauge_tenant=tenant, service_name=deployment)
    watch.now = T0 + WEEK_SECONDS
    while not watch.worker.work(threading.Event()):
        pass
    with guarded(watch) as closed:

        def get(kind, path, **parameters):
            return closed.http.get(path, params=parameters, headers=bearer(closed.tokens[kind]))

        paths = ["/api/v1/report", *(route.split()[1] for route in FOR_A_TENANT), "/api/internal/catalog"]
        for path in paths:
            assert "globex" in get("read", path).raise_for_status().text
            assert "globex" not in get("tenant:acme", path).raise_for_status().text
        assert {one["total"] for one in get("tenant:acme", "/api/v1/objectives").json()["objectives"]} <= {
            0,
            3,
        }
        report = get("tenant:acme", "/api/v1/report").json()
        assert [one["traffic"]["requests"] for one in report["deployments"]] == [3]
        assert [one["tenant"] for one in get("tenant:acme", "/api/v1/reports").json()["reports"]] == ["acme"]
        others = [get("tenant:acme", "/api/v1/report", tenant=name) for name in ("globex", "nobody", "")]
        assert {(one.status_code, one.text) for one in others} == {(403, others[0].text)}
        assert get("ingest", "/api/internal/catalog").json()["deployments"] == []


def test_acting_as_someone_narrows_a_token_and_never_widens_it(closed):
    def acts(kind, wanted):
        with closing(Client(closed.url, Credentials(token=closed.tokens[kind]))) as client:
            try:
                return client.acting_as(Grant.parse(wanted)).whoami().label == Grant.parse(wanted).label
            except DeniedError:
                return False

    wanted = (*KINDS, "tenant:Müller: 100%")
    assert {kind: [one for one in wanted if acts(kind, one)] for kind in KINDS} == {
        "ingest": ["ingest"],
        "tenant:acme": ["tenant:acme"],
        "read": ["tenant:acme", "read", wanted[-1]],
        "admin": list(wanted),
    }


def test_loopback_refuses_foreign_hosts_and_origins(collector, sql):
    def status(**headers):
        return collector.http.post("/v1/traces", json=document([span()]), headers=headers).status_code

    for host in ("evil.example", "localhost.evil.example:4318", "127.0.0.1.evil.example", "a@localhost", ""):
        assert status(host=host) == 403, host
    for origin in ("https://evil.example", "null", "http://127.0.0.1:1", "http://localhost"):
        assert status(origin=origin) == 403, origin
    assert sql("SELECT count(*) FROM requests") == [(0,)]
    for host in ("localhost:9999", "[::1]:9999", "127.0.0.1", "LOCALHOST."):  # As through `ssh -L`.
        assert (status(host=host), status(host=host, origin=f"http://{host}")) == (200, 200), host


def test_real_exporters_and_the_client_speak_tls(start, tmp_path, sql, monkeypatch):
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):  # They would win over the exporter's own.
        monkeypatch.delenv(variable, raising=False)
    tls, ca_file = certificates(tmp_path)
    with guarded(start("", time.time()), tls) as closed:
        headers = {"authorization": f"Bearer {closed.tokens['ingest']}"}
        trust = grpc.ssl_channel_credentials(ca_file.read_bytes())
        for exporter in (
            HttpExporter(f"{closed.url}/v1/traces", str(ca_file), headers=headers),
            GrpcExporter(f"https://{closed.grpc}", credentials=trust, headers=headers),
        ):
            assert exporter.export(sdk_spans(1)) is SpanExportResult.SUCCESS
            exporter.shutdown()
        assert sql("SELECT count(*) FROM requests") == [(2,)]
        assert call(closed.grpc, closed.tokens["ingest"]) == "UNAVAILABLE"

        for url, ca, mend in [
            (closed.url, None, "--ca-file"),
            (f"http{closed.url[5:]}", ca_file, "https://"),
        ]:
            with (
                closing(Client(url, Credentials(ca_file=ca))) as client,
                pytest.raises(UnavailableError, match=mend),
            ):
                client.whoami()
        with closing(Client(closed.url, Credentials(None, ca_file, closed.tokens["read"]))) as client:
            assert client.whoami().name == "read"


def test_a_refused_agent_keeps_its_spool_and_resumes_with_the_right_token(closed, tmp_path, sql):
    (file := tmp_path / "token").write_text("tg_wrong\n")
    with (
        closing(Spool(tmp_path / "spool", 10**6)) as spool,
        collector_session(closed.url, 30, Credentials.given(file)) as session,
    ):
        samples = batch(series("host", "host", [1], cpu_busy_ratio=0.5))
        spool.put("samples", 1, gzip.compress(json.dumps(samples).encode()))
        for _ in range(2):
            spool.put("traces", 1, gzip.compress(export([span()]).SerializeToString()))
        sender = Sender(spool, session)
        while spool.oldest():
            file.write_text("tg_wrong")
            with pytest.raises(NoTokenError, match=r"unknown or revoked.*--token-file"):
                sender.send_one()
            file.write_text(closed.tokens["read"])
            with pytest.raises(DeniedError, match="needs the role ingest"):
                sender.send_one()
            file.write_text(closed.tokens["ingest"])
            sender.send_one()

        assert not any(spool.dropped.values())
    assert sql("SELECT count(*) FROM requests") == [(2,)]


def test_grpc_turns_an_overload_away_with_a_status_that_exporters_retry():
    release, inside, port = threading.Event(), [], free_port()

    def accept(delivery):
        inside.append(delivery)
        release.wait(30)
        return ExportReply()

    def send(_):
        # gRPC shares a connection among channels, and would queue the calls on our side.
        with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)]) as channel:
            return channel.unary_unary(f"/{SERVICE}/Export").future(b"", timeout=30).code().name

    with serve_grpc("127.0.0.1", port, accept), ThreadPoolExecutor(48) as threads:
        calls = [threads.submit(send, number) for number in range(48)]
        eventually(lambda: sum(one.done() for one in calls) >= 16)
        held = len(inside)
        release.set()

        assert held == 4
        assert {one.result() for one in calls} == {"OK", "UNAVAILABLE"}
