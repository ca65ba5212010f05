"""Tests how the client of Prometheus's query API connects, retries and fails."""

import gzip
import json
import re
import ssl
from base64 import b64encode

import pytest

from tailgauge.model.prometheus import PrometheusSource
from tailgauge.service.prometheus import client as client_module
from tailgauge.service.prometheus.client import PrometheusClient
from tailgauge_agent.shared.errors import TailgaugeError
from tests.support.programs import free_port
from tests.support.prometheus import Response, format_reply, serving_responses
from tests.support.scraped_engines import ScrapedEngine
from tests.support.service.auth import make_certificates

SECRET = "s3cret-value"
REPLY = format_reply(ScrapedEngine().run(3).series)


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    monkeypatch.setattr(client_module, "_RETRY_DELAYS_SECONDS", (0, 0, 0))


def query(url, promql="up", **settings):
    with PrometheusClient(PrometheusSource(url, **settings)) as client:
        return client.query(promql, 1_790_000_000_000)


def extend_reply(**fields):
    return Response(body=json.dumps(json.loads(REPLY) | fields).encode())


def make_error(status, text):
    return Response(status, json.dumps({"status": "error", "errorType": "any", "error": text}).encode())


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (Response(401, f"bad token {SECRET}".encode()), r"refused access \(HTTP 401: bad token \*\*\*\)"),
        (Response(401, b"no org id\n"), "no org id.*header that names the tenant"),
        (Response(403, b"<html>\nForbidden</html>"), r"refused access \(HTTP 403\)"),
        (Response(404, b"404 page not found"), "has no Prometheus query API"),
        (Response(body=b"\n<!DOCTYPE html><title>Sign in</title>"), "an HTML page, such as a login page"),
        (Response(body=b'{"ok": true}'), "does not respond as Prometheus does"),
        (Response(body=b""), "does not respond as Prometheus does"),
        (Response(302, b"", (("Location", f"/login?next={SECRET}"),)), "redirects to /login;"),
        (extend_reply(warnings=["store 2 is\ndown"]), "may be partial.*store 2 is.down"),
        (extend_reply(isPartial=True), "is partial"),
        (Response(body=REPLY, is_cut=True), "was cut off"),
        (Response(body=REPLY[:900]), "is cut off"),
        (Response(body=REPLY[:-3]), "is cut off"),
        (Response(body=gzip.compress(REPLY)[:-30], headers=(("Content-Encoding", "gzip"),)), "cut off"),
        (Response(502, b"<html>Bad Gateway</html>"), r"\(HTTP 502\); gave up after 4 tries"),
        (Response(429, b"", (("Retry-After", "0"),)), "gave up after 8 tries"),
        (Response(429, b"", (("Retry-After", "3600"),)), "a pause of 3600 s"),
        (Response(429, b"", (("Retry-After", "Fri, 01 Jan 2100 00:00:00 GMT"),)), "try later"),
        (make_error(400, "bad regexp"), "HTTP 400: bad regexp"),
        (make_error(503, "query timed out in expression evaluation"), "gave up on a query"),
    ],
)
def test_a_failure_is_one_line_without_the_secret(response, words):
    with (
        serving_responses(lambda _: response) as (url, _),
        pytest.raises(TailgaugeError, match=words) as raised,
    ):
        query(url, token=SECRET)

    assert url in str(raised.value)
    assert SECRET not in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_wrong_address_is_named_without_its_password():
    address = f"127.0.0.1:{free_port()}"

    with pytest.raises(TailgaugeError, match=f"^cannot reach Prometheus at http://{address} .*the port$"):
        query(f"http://ann:{SECRET}@{address}")
    with pytest.raises(TailgaugeError, match=r"^that is not a Prometheus's URL"):
        query(f"ann:{SECRET}@{address}")


def test_a_redirect_is_not_followed():
    with serving_responses(lambda _: Response()) as (other_url, other_requests):
        redirect = Response(307, b"", (("Location", f"{other_url}/api/v1/query?query=up"),))
        with (
            serving_responses(lambda _: redirect) as (url, _),
            pytest.raises(TailgaugeError, match=other_url),
        ):
            query(url, token=SECRET)

    assert other_requests == []


def test_a_passing_failure_is_retried_and_a_remark_on_the_query_is_no_failure():
    responses = [
        Response(429, b"", (("Retry-After", "0"),)),
        Response(body=REPLY, is_cut=True),
        extend_reply(warnings=["PromQL info: metric might not be a counter"], infos=["anything"]),
    ]
    with serving_responses(lambda _: responses.pop(0)) as (url, _):
        assert len(query(url)) == len(json.loads(REPLY)["data"]["result"])


def test_a_server_that_keeps_timing_out_is_not_asked_for_ever_smaller_parts():
    with (
        serving_responses(lambda _: Response(504, b"")) as (url, requests),
        PrometheusClient(PrometheusSource(url)) as client,
        pytest.raises(TailgaugeError, match="gave up on a query"),
    ):
        client.read_raw("up", 0, 86_400_000)

    assert len(requests) == 4


def test_a_query_that_was_too_large_is_not_sent_again_for_the_next_range():
    def respond(request):
        is_short = int(re.search(r"%5B(\d+)s", request.path)[1]) <= 1000
        return Response() if is_short else make_error(422, "query processing would load too many samples")

    with serving_responses(respond) as (url, requests), PrometheusClient(PrometheusSource(url)) as client:
        client.read_raw("up", 0, 3_600_000)
        assert len(requests) == 2 + 4
        client.read_raw("up", 3_600_000, 7_200_000)
        assert len(requests) == 2 + 4 + 4


@pytest.mark.parametrize("suffix", ["", "/", "/api/v1", "/api/v1/query?query=up", "/graph?g0.expr=up#x"])
def test_a_path_prefix_is_kept_and_a_pasted_page_is_not(suffix):
    with serving_responses(lambda _: Response()) as (url, requests):
        query(f"{url}/select/0:1/prometheus{suffix}", headers=(("X-Scope-OrgID", "a|b"),))

    [request] = requests
    assert request.path.startswith("/select/0:1/prometheus/api/v1/query?query=up&time=1790000000&")
    assert request.headers["X-Scope-OrgID"] == "a|b"


def test_a_long_query_is_sent_in_the_body():
    with serving_responses(lambda _: Response()) as (url, requests):
        query(url, "up" * 2000)

    assert (requests[0].command, requests[0].body[:8]) == ("POST", b"query=up")


def test_a_token_file_is_read_for_each_query(tmp_path):
    token_file = tmp_path / "token"
    tokens = ["a." * 3000, "second"]
    token_file.write_text(f"\ufeff{tokens[0]}\r\n")

    with (
        serving_responses(lambda _: Response()) as (url, requests),
        PrometheusClient(PrometheusSource(url, token_file=token_file)) as client,
    ):
        client.query("up", 0)
        token_file.write_text(f"Bearer {tokens[1]}")
        client.query("up", 0)

    assert [request.headers["Authorization"] for request in requests] == [
        f"Bearer {token}" for token in tokens
    ]


def test_a_password_comes_from_the_settings_or_the_url():
    with serving_responses(lambda _: Response()) as (url, requests):
        query(url, user="ann", password="p@ss")
        query(url.replace("//", "//ann:p%40ss@"))

    assert {request.headers["Authorization"] for request in requests} == {
        f"Basic {b64encode(b'ann:p@ss').decode()}"
    }


@pytest.mark.parametrize(
    "settings",
    [{"token": SECRET}, {"user": "ann", "password": SECRET}, {"headers": (("X-Api-Key", SECRET),)}],
)
def test_a_secret_does_not_cross_the_network_in_clear_text(settings):
    # Making a client sends nothing.
    with pytest.raises(TailgaugeError, match="clear text"):
        PrometheusClient(PrometheusSource("http://prometheus.invalid", **settings))
    PrometheusClient(
        PrometheusSource("http://prometheus.invalid", encrypted_elsewhere=True, **settings)
    ).close()


def test_a_private_certificate_needs_its_authority(tmp_path):
    files, ca_file = make_certificates(tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files.certificate, files.key)

    with serving_responses(lambda _: Response(), context) as (url, _):
        assert query(url, ca_file=ca_file) == []
        with pytest.raises(TailgaugeError, match="as the CA file"):
            query(url)
        with pytest.raises(TailgaugeError, match="use https://"):
            query(url.replace("https", "http"))
    with (
        serving_responses(lambda _: Response()) as (url, _),
        pytest.raises(TailgaugeError, match="use http://"),
    ):
        query(url.replace("http", "https"))
