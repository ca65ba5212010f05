"""The dashboard's sessions. They are in the database, so that signing out holds for every dashboard."""

import secrets

from fastapi import APIRouter
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tailgauge.model.access import (
    END_SESSION_PATH,
    SESSION_HEADER,
    START_SESSION_PATH,
    NewSession,
    SessionId,
    digest_of,
)
from tailgauge.model.times import SECOND_US
from tailgauge.service.ingest import now_us
from tailgauge.store import sessions
from tailgauge.store.database import Database
from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.origins import refusal


def session_routes(database: Database) -> APIRouter:
    router = APIRouter()

    @router.post(START_SESSION_PATH)
    def start_session(wanted: NewSession) -> SessionId:
        session, start_us = SessionId(id=secrets.token_urlsafe(32)), now_us()
        expires_at_us = start_us + wanted.lifetime_seconds * SECOND_US
        with database.transaction() as connection:
            sessions.start_session(connection, digest_of(session.id), expires_at_us, start_us)
        return session

    @router.post(END_SESSION_PATH)
    def end_session(session: SessionId) -> SessionId:
        with database.transaction() as connection:
            sessions.end_session(connection, digest_of(session.id))
        return session

    return router


class SessionCheck:
    """Refuses a request that the dashboard makes for a visitor whose session has ended."""

    def __init__(self, app: ASGIApp, database: Database) -> None:
        self._app, self._database = app, database

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (session_id := Headers(scope=scope).get(SESSION_HEADER)):
            try:
                if not await run_in_threadpool(self._is_open, session_id):
                    app = refusal(scope, 401, "the session has ended")
            except UnavailableError:
                app = refusal(scope, 503, "cannot use the database, so the session cannot be checked")
        await app(scope, receive, send)

    def _is_open(self, session_id: str) -> bool:
        with self._database.transaction() as connection:
            return sessions.is_session_open(connection, digest_of(session_id), now_us())
