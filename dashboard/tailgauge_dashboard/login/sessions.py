"""Starts, checks and ends sessions at the collector."""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto

from tailgauge.model.access import END_SESSION_PATH, START_SESSION_PATH, NewSession, SessionId
from tailgauge_agent.credentials import NoTokenError
from tailgauge_agent.errors import TailgaugeError
from tailgauge_dashboard.login.visitors import Session, client_with, ending_sessions, visitor_with

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class SessionState(Enum):
    OPEN = auto()
    ENDED = auto()  # Also if it has expired, or its token was revoked.
    UNKNOWN = auto()  # The collector or its database is away.


def start_session(token: str | None, lifetime_seconds: int) -> str:
    """Return the id of a new session."""
    wanted = NewSession(lifetime_seconds=lifetime_seconds)
    return client_with(token).ask(SessionId, START_SESSION_PATH, wanted).id


def check_session(cookies: Mapping[str, str]) -> SessionState:
    if not (visitor := visitor_with(cookies)):
        return SessionState.ENDED
    try:
        visitor.client.whoami()
    except NoTokenError:
        return SessionState.ENDED
    except TailgaugeError:
        return SessionState.UNKNOWN
    return SessionState.OPEN


def end_session(session: Session) -> bool:
    """End a session here at once, and return whether the collector knows. If not, keep telling it."""
    ending_sessions.add(session.id)
    try:
        _tell_collector(session)
    except TailgaugeError as error:
        log.warning("a sign-out has not reached the collector, and will be retried: %s", error)
        threading.Thread(target=_keep_telling, args=[session], daemon=True).start()
        return False
    return True


def _tell_collector(session: Session) -> None:
    try:
        client_with(session.token).ask(SessionId, END_SESSION_PATH, SessionId(id=session.id))
    except NoTokenError:
        # A session has ended with its visitor's token. The dashboard's own token may yet be replaced.
        if not session.token:
            raise
    ending_sessions.discard(session.id)


def _keep_telling(session: Session) -> None:
    while session.id in ending_sessions and time.time() < session.ends_unix_seconds:
        time.sleep(_RETRY_SECONDS)
        with suppress(TailgaugeError):
            _tell_collector(session)
    ending_sessions.discard(session.id)
