"""Who is at the dashboard: a sealed cookie that all tabs share, naming a session at the collector."""

import base64
import hashlib
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel

from tailgauge.client import DEFAULT_URL, URL_VARIABLE, Client
from tailgauge.model.access import MAX_SESSION_SECONDS, Grant, TokenRole
from tailgauge.model.dashboard import COOKIE_SECRET_VARIABLE, SETTINGS_VARIABLE, DashboardSettings
from tailgauge_agent.credentials import secret_in

COOKIE = "tailgauge_session"
TOKEN_SESSION_SECONDS = MAX_SESSION_SECONDS
OIDC_SESSION_SECONDS = 86_400  # Shorter, as only a new sign-in shows that the provider still knows them.

# The ids of sessions that were signed out here, until the collector has been told.
ending_sessions: set[str] = set()


class Session(BaseModel):
    id: str
    name: str
    ends_unix_seconds: float
    token: str | None = None
    grant: Grant | None = None  # The token's, for the pages' wording. The collector is who enforces it.
    known_as: list[list[str]] = []  # For OIDC: what the allow-list may call them, the most specific first.


@dataclass(frozen=True)
class Visitor:
    name: str
    grant: Grant
    client: Client
    session: Session


@cache
def settings() -> DashboardSettings:
    return DashboardSettings.model_validate_json(os.environ.get(SETTINGS_VARIABLE, "{}"))


@cache
def own_client() -> Client:
    return Client(os.environ.get(URL_VARIABLE, DEFAULT_URL))


@cache
def key_for(purpose: str) -> bytes:
    """Without a secret of the operator's, a restart signs everyone out."""
    secret = secret_in(COOKIE_SECRET_VARIABLE) or secrets.token_hex(32)
    return base64.urlsafe_b64encode(hashlib.sha256(f"{purpose}:{secret}".encode()).digest())


def sealed(session: Session) -> str:
    return Fernet(key_for(COOKIE)).encrypt(session.model_dump_json().encode()).decode()


def session_in(cookies: Mapping[str, str]) -> Session | None:
    """Unseal the cookie. Only the collector knows whether the session was ended elsewhere."""
    try:
        session = Session.model_validate_json(Fernet(key_for(COOKIE)).decrypt(cookies.get(COOKIE, "")))
    except (InvalidToken, ValueError):
        return None
    return None if session.ends_unix_seconds < time.time() or session.id in ending_sessions else session


def client_with(token: str | None) -> Client:
    """Return a client with the visitor's token, or for OIDC with the dashboard's own."""
    return own_client().with_token(token) if token else own_client()


def visitor_with(cookies: Mapping[str, str]) -> Visitor | None:
    if not (session := session_in(cookies)):
        return None
    client = client_with(session.token)
    if session.token and session.grant:
        return Visitor(session.name, session.grant, client.in_session(session.id), session)
    oidc = settings().oidc
    if oidc and (grant := grant_of(session.known_as, oidc.people)):
        return Visitor(session.name, grant, client.acting_as(grant).in_session(session.id), session)
    return None


def grant_of(known_as: list[list[str]], people: Mapping[str, Grant]) -> Grant | None:
    """The most specific entry counts, and among groups the one that allows most."""
    for names in known_as:
        if grants := [people[name] for name in names if name in people]:
            return max(grants, key=lambda one: (one.role is TokenRole.ADMIN, one.tenant is None))
    return None
