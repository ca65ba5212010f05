"""The sign-in, before a stand-in for Streamlit that says who got through."""

import time
from types import SimpleNamespace

import httpx
import pytest
from joserfc.jwk import RSAKey
from starlette.requests import Request, cookie_parser
from starlette.responses import JSONResponse

from tailgauge.client import URL_VARIABLE
from tailgauge.model.access import Grant
from tailgauge.model.dashboard import OIDC_SECRET_VARIABLE, SETTINGS_VARIABLE, DashboardSettings, Oidc
from tailgauge.service.access.keyring import TRUSTED_SECONDS
from tailgauge.store.tokens import revoke_token
from tailgauge_agent.credentials import NoTokenError
from tailgauge_dashboard.login import visitors
from tailgauge_dashboard.login.gate import Gate
from tests.support.access import guarded
from tests.support.compliance import Watch
from tests.support.programs import eventually, serving_app
from tests.support.provider import CLIENT_ID, CLIENT_SECRET, provider

LINK = "/incident?id=7&zone=Asia/Tokyo"
PEOPLE = {
    "ana@example.com": "admin",
    "*@example.com": "read",
    "group:acme": "tenant:acme",
    "group:sre": "admin",
    "sub:demoted": "read",
}


async def behind_the_gate(scope, receive, send):
    request = Request(scope)
    holder = visitors.visitor_with(request.cookies).client.whoami()
    await JSONResponse([f"{request.url.path}?{request.url.query}", holder.label])(scope, receive, send)


def forget_settings():
    visitors.settings.cache_clear()
    visitors.own_client.cache_clear()


@pytest.fixture
def site(database, tmp_path, monkeypatch):
    with guarded(Watch(database, tmp_path, "")) as collector, provider() as outside:
        people = {who: Grant.parse(role) for who, role in PEOPLE.items()}
        oidc = Oidc(issuer=outside.url, client_id=CLIENT_ID, scopes="openid email", people=people)
        monkeypatch.setenv(SETTINGS_VARIABLE, DashboardSettings(login=True, oidc=oidc).model_dump_json())
        monkeypatch.setenv(URL_VARIABLE, collector.url)
        monkeypatch.setenv(OIDC_SECRET_VARIABLE, CLIENT_SECRET)
        monkeypatch.setenv("TAILGAUGE_TOKEN", collector.tokens["admin"])
        forget_settings()
        with (
            serving_app(Gate(behind_the_gate)) as url,
            httpx.Client(base_url=url, follow_redirects=True, verify=False) as http,
        ):
            yield SimpleNamespace(http=http, collector=collector, provider=outside)
    forget_settings()


def test_only_a_token_that_reads_gets_in_and_only_while_it_lasts(site, database, monkeypatch, collector):
    def sign_in(token, wanted=LINK[1:]):
        site.http.cookies.clear()
        return site.http.post("/login", params={"next": wanted}, data={"token": token})

    tokens = site.collector.tokens
    refused = [sign_in(one).status_code for one in ("", "tg_wrong", "ü\n", tokens["ingest"], "x" * 5000)]
    assert refused == [401, 401, 401, 403, 413]
    for path in (
        LINK,
        "/sla/",
        "/media/a.pdf",
        "/_stcore/upload_file/a/b",
        "/_stcore/metrics",
        "/static/a.js",
    ):
        assert [site.http.request(verb, path).status_code for verb in ("GET", "PUT")] == [401, 401]
    assert site.http.get(LINK, headers={"Cookie": f"{visitors.COOKIE}=forged"}).status_code == 401
    assert sign_in(tokens["admin"], "//evil.example").url.host == "127.0.0.1"
    assert site.http.get("/logout").status_code == 401

    # The dashboard's own token is an admin's, and must not stand in for the visitor's.
    assert sign_in(tokens["read"]).json() == [LINK, "read"]
    assert tokens["read"] not in site.http.cookies[visitors.COOKIE]
    with monkeypatch.context() as later:
        later.setattr(visitors, "time", SimpleNamespace(time=lambda: time.time() + 8 * 86_400))
        assert site.http.get(LINK).status_code == 401
    with database.transaction() as connection:
        revoke_token(connection, "read", 2)
    site.collector.late_seconds = TRUSTED_SECONDS
    assert "revoked" in site.http.get(LINK).text

    monkeypatch.setenv(URL_VARIABLE, collector.url)  # This one would take any word.
    forget_settings()
    assert "--auth" in sign_in("anything").text
    assert not site.http.cookies


def test_oidc_lets_in_those_on_the_list_with_their_roles(site):
    def outcome(**claims):
        site.http.cookies.clear()
        site.provider.claims = {"sub": "one", "email_verified": True} | claims
        reply = site.http.get("/login-oidc", params={"next": LINK[1:]})
        if not reply.is_success:
            assert site.http.get(LINK).status_code == 401
            return reply.status_code
        assert reply.json()[0] == LINK
        return reply.json()[1]

    ana = "Ana@example.com"
    assert outcome(email=ana) == "admin"
    assert outcome(email="bo@example.com") == "read"
    assert outcome(email="bo@example.com", groups=["acme", "other"]) == "read, tenant acme only"
    assert outcome(groups=["acme", "sre"]) == "admin"
    assert outcome(email=ana, sub="demoted") == "read"
    for email in ("eve@example.com.evil.example", "eve@notexample.com", "group:sre"):
        assert outcome(email=email) == 403
    assert outcome(email=ana, email_verified=False) == 403
    for wrong in ({"aud": "another"}, {"iss": "https://evil.example"}, {"nonce": "old"}, {"exp": 1}):
        assert outcome(email=ana, **wrong) == 401, wrong
    site.provider.signing_key = RSAKey.generate_key(2048)
    assert outcome(email=ana) == 401
    assert site.http.get("/oauth2callback?code=a&state=b").status_code == 401


@pytest.mark.parametrize("way", ["token", "oidc"])
def test_signing_out_ends_that_session_for_every_copy_of_its_cookie(site, way):
    def sign_in():
        site.provider.claims = {"sub": "one", "groups": ["sre"]}
        if way == "oidc":
            site.http.get("/login-oidc").raise_for_status()
        else:
            site.http.post("/login", data={"token": site.collector.tokens["admin"]}).raise_for_status()
        return site.http.cookies[visitors.COOKIE]

    def statuses(cookie):
        urls = [site.http.base_url.join(path) for path in (LINK, "/media/report.pdf")]
        return [httpx.get(url, cookies={visitors.COOKIE: cookie}).status_code for url in urls]

    other_browser = sign_in()
    site.http.cookies.clear()
    replaced, current = sign_in(), sign_in()
    assert statuses(current) == [200, 200]

    site.http.get("/logout")

    assert statuses(current) == statuses(replaced) == [401, 401]
    assert statuses(other_browser) == [200, 200]


def test_signing_out_holds_although_the_database_is_away(site, sql):
    site.http.post("/login", data={"token": site.collector.tokens["admin"]}).raise_for_status()
    cookies = dict(site.http.cookies)
    assert site.http.get("/media/report.pdf").headers["cache-control"] == "no-store"

    sql("ALTER TABLE sessions RENAME TO away")
    try:
        assert site.http.get("/media/report.pdf").status_code == 503
        assert "once the collector is back" in site.http.get("/logout").text
        assert httpx.get(site.http.base_url, cookies=cookies).status_code == 401
    finally:
        sql("ALTER TABLE away RENAME TO sessions")

    eventually(lambda: sql("SELECT count(*) FROM sessions") == [(0,)])


def test_the_collector_refuses_a_page_that_is_still_drawing_for_an_ended_session(site, sql):
    def open_page():
        site.http.post("/login", data={"token": site.collector.tokens["admin"]}).raise_for_status()
        client = visitors.visitor_with(
            cookie_parser(site.http.build_request("GET", "/").headers["cookie"])
        ).client
        assert client.whoami().label == "admin"
        return client

    for end in (lambda: site.http.get("/logout"), lambda: sql("UPDATE sessions SET expires_at = now()")):
        client = open_page()
        end()
        with pytest.raises(NoTokenError, match="the session has ended"):
            client.alerts()
