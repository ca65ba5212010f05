"""The ways in and out. Each way in ends at the address that was first asked for."""

import logging
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs

from authlib.integrations.starlette_client import OAuth
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from tailgauge.model.access import Grant, TokenRole
from tailgauge.model.dashboard import OIDC_SECRET_VARIABLE, Oidc
from tailgauge.model.names import clean_name
from tailgauge_agent.credentials import NoTokenError, is_token, secret_in
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.urls import is_loopback
from tailgauge_dashboard.login import visitors
from tailgauge_dashboard.login.page import login_page, signed_out_page
from tailgauge_dashboard.login.sessions import SessionState, check_session, end_session, start_session
from tailgauge_dashboard.login.visitors import Session, own_client, settings

log = logging.getLogger(__name__)

_MOST_FORM_BYTES = 4096
_MOST_ADDRESS_CHARACTERS = 1500  # It has to fit in a cookie.
_FLOW_COOKIE = "tailgauge_sign_in"
_FLOW_SECONDS = 1800
_UNKNOWN = "That token is unknown or revoked."
_NO_STORE = {"Cache-Control": "no-store"}


def login_routes() -> Starlette:
    routes = [Route("/login", _by_token, methods=["GET", "POST"]), Route("/logout", _sign_out)]
    routes += [Route("/session", _identify_session), Route("/signed-out", _show_signed_out)]
    if oidc := settings().oidc:
        provider = _Provider(oidc)
        routes += [Route("/login-oidc", provider.leave), Route("/oauth2callback", provider.come_back)]
    key = visitors.key_for(_FLOW_COOKIE).decode()
    return Starlette(
        routes=routes, middleware=[Middleware(SessionMiddleware, key, _FLOW_COOKIE, _FLOW_SECONDS)]
    )


def ask(wanted: str, problem: str = "", status: int = 401) -> Response:
    return login_page(wanted, settings().oidc is not None, problem, status)


async def _by_token(request: Request) -> Response:
    wanted, body = request.query_params.get("next", ""), b""
    if request.method != "POST":
        return _go_to(wanted)
    async for chunk in request.stream():
        if len(body := body + chunk) > _MOST_FORM_BYTES:
            return ask(wanted, "That is too long to be a token.", 413)
    token = parse_qs(body.decode("ascii", "replace")).get("token", [""])[0].strip()
    if not is_token(token):
        return ask(wanted, _UNKNOWN)
    try:
        holder = await run_in_threadpool(own_client().with_token(token).whoami)
    except NoTokenError:
        return ask(wanted, _UNKNOWN)
    except TailgaugeError as error:
        log.warning("a token could not be checked: %s", error)
        return ask(wanted, "The token cannot be checked, as the collector or its database is away.", 503)
    if holder.name is None:  # It would take any word for a token.
        return ask(wanted, "The collector checks no tokens. It must be started with --auth.", 503)
    if holder.role is TokenRole.INGEST:
        return ask(wanted, "That token can only send data. Use a read or admin token.", 403)
    grant = Grant(role=holder.role, tenant=holder.tenant)
    # Behind a proxy that ends TLS, only the browser knows the scheme.
    seen_url = request.headers.get("origin") or str(request.url)
    return await run_in_threadpool(_let_in, request, wanted, seen_url, holder.name, token=token, grant=grant)


def _sign_out(request: Request) -> Response:
    response = _go_to("")
    if (session := visitors.session_in(request.cookies)) and not end_session(session):
        response = signed_out_page(
            "",
            "You are signed out of this dashboard. The collector cannot be reached, so other dashboards"
            " learn of it once the collector is back.",
        )
    response.delete_cookie(visitors.COOKIE)
    return response


def _identify_session(request: Request) -> Response:
    """Tell an open tab which session the browser has, by a value that grants nothing."""
    session = visitors.session_in(request.cookies)
    if not session or check_session(request.cookies) is SessionState.ENDED:
        return Response(status_code=401, headers=_NO_STORE)
    return PlainTextResponse(str(session.ends_unix_seconds), headers=_NO_STORE)


async def _show_signed_out(request: Request) -> Response:
    wanted = request.query_params.get("next", "")
    return signed_out_page(wanted, "Your session has ended, or your token was revoked.")


class _Provider:
    def __init__(self, oidc: Oidc) -> None:
        self._people = oidc.people
        options = {"scope": oidc.scopes, "code_challenge_method": "S256"}
        self._client = OAuth().register(
            "provider",
            client_id=oidc.client_id,
            client_secret=secret_in(OIDC_SECRET_VARIABLE),
            server_metadata_url=f"{oidc.issuer.rstrip('/')}/.well-known/openid-configuration",
            client_kwargs=options | {"trust_env": not is_loopback(oidc.issuer)},
        )

    async def leave(self, request: Request) -> Response:
        wanted = request.query_params.get("next", "")
        request.session.clear()
        request.session["next"] = wanted if len(wanted) <= _MOST_ADDRESS_CHARACTERS else ""
        try:
            response: Response = await self._client.authorize_redirect(request, _callback(request))
        except Exception as error:
            log.warning("the identity provider cannot be used: %r", error)
            return ask(wanted, "The identity provider cannot be reached. A token still works.", 503)
        return response

    async def come_back(self, request: Request) -> Response:
        wanted = request.session.get("next", "")
        try:
            claims = (await self._client.authorize_access_token(request))["userinfo"]
        except Exception as error:  # Authlib, its JOSE library and httpx each have their own.
            log.warning("a sign-in failed: %.300r", error)
            return ask(wanted, "The sign-in did not go through. Try again.")
        name = clean_name(str(claims.get("email") or claims["sub"]))
        known_as = [[one for one in names if one in self._people] for names in _names_of(claims)]
        if not any(known_as):
            unverified = "email" in claims and claims.get("email_verified") is not True
            why = " The provider does not vouch for that address." * unverified
            return ask(wanted, f"{name} is not among the people who may use this dashboard.{why}", 403)
        return await run_in_threadpool(_let_in, request, wanted, _callback(request), name, known_as=known_as)


def _names_of(claims: Mapping[str, Any]) -> list[list[str]]:
    # At some providers anyone can type any address into their profile.
    email = str(claims.get("email", "")) if claims.get("email_verified") is True else ""
    email = email.lower() if "@" in email and email.isascii() and ":" not in email else ""
    groups = claims.get("groups")
    return [
        [f"sub:{claims['sub']}"],
        [email],
        [f"group:{one}" for one in groups] if isinstance(groups, list) else [],
        [f"*@{email.rpartition('@')[2]}"] if email else [],
    ]


def _callback(request: Request) -> str:
    return f"{(settings().public_url or str(request.base_url)).rstrip('/')}/oauth2callback"


def _go_to(wanted: str) -> Response:
    """Whatever follows "./" is on this site."""
    return RedirectResponse(f"./{wanted}", 303, _NO_STORE)


def _let_in(
    request: Request,
    wanted: str,
    seen_url: str,
    name: str,
    *,
    token: str | None = None,
    grant: Grant | None = None,
    known_as: list[list[str]] | None = None,
) -> Response:
    """Start a session for a token with its grant, or for someone whom the identity provider knows."""
    lifetime_seconds = visitors.TOKEN_SESSION_SECONDS if token else visitors.OIDC_SESSION_SECONDS
    try:
        session_id = start_session(token, lifetime_seconds)
    except TailgaugeError as error:
        log.warning("a session could not be started: %s", error)
        return ask(wanted, "The collector did not start a session. The cause is in the dashboard's log.", 503)
    # Signing out could not reach the tabs of a session whose cookie has been replaced.
    if replaced := visitors.session_in(request.cookies):
        end_session(replaced)
    session = Session(
        id=session_id,
        name=name,
        ends_unix_seconds=time.time() + lifetime_seconds,
        token=token,
        grant=grant,
        known_as=known_as or [],
    )
    response = _go_to(wanted)
    # Lax, so that it comes along on an alert's link from another site.
    response.set_cookie(
        visitors.COOKIE,
        visitors.sealed(session),
        lifetime_seconds,
        secure=seen_url.startswith("https"),
        httponly=True,
        samesite="lax",
    )
    return response
