"""Stands before Streamlit. Its websocket, downloads and uploads are for those who have signed in."""

from contextlib import suppress

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailgauge_agent.origins import refusal
from tailgauge_dashboard.login.routes import ask, login_routes
from tailgauge_dashboard.login.sessions import SessionState, check_session
from tailgauge_dashboard.login.visitors import visitor_with

_HEALTH = "/_stcore/health"
_SCRIPTS = "/static/"
_DOWNLOADS = "/media/"
_CHECK_INTERVAL_SECONDS = 2
_POLICY_VIOLATION = 1008


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app, self._login = app, login_routes()
        self._login_paths = {getattr(route, "path", None) for route in self._login.routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._next(scope))(scope, receive, send)

    async def _next(self, scope: Scope) -> ASGIApp:
        if scope["type"] == "lifespan" or (scope["type"], scope["path"]) == ("http", _HEALTH):
            return self._app
        if (path := scope["path"]) in self._login_paths:
            return self._login
        cookies = HTTPConnection(scope).cookies
        visitor = visitor_with(cookies)
        if visitor and scope["type"] == "http" and path.startswith(_SCRIPTS):
            return self._app
        state = await run_in_threadpool(check_session, cookies)
        if state is not SessionState.ENDED:
            if scope["type"] == "websocket":
                return self._serve_websocket
            if _DOWNLOADS not in path:
                return self._app  # Without a collector a page has nothing to show, and says why.
            if state is SessionState.OPEN:
                return self._serve_download
            return refusal(scope, 503, "the session cannot be checked, as the collector is away")
        if scope.get("method") not in ("GET", "HEAD") or "/" in path.strip("/"):
            return refusal(scope, 401, "sign in first")
        query = scope["query_string"].decode("ascii", "replace")
        wanted = f"{path.strip('/')}{'?' * bool(query)}{query}"
        if path.endswith("/") and path.strip("/"):  # The page's links are relative to the root.
            return RedirectResponse(f"./../{wanted}")
        return ask(wanted, "Your session has ended, or your token was revoked." if visitor else "")

    async def _serve_websocket(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a websocket on to Streamlit, and close it when its session ends."""
        cookies, is_closed = HTTPConnection(scope).cookies, False

        async def close_when_ended() -> None:
            nonlocal is_closed
            await anyio.sleep(_CHECK_INTERVAL_SECONDS)
            while await run_in_threadpool(check_session, cookies) is not SessionState.ENDED:
                await anyio.sleep(_CHECK_INTERVAL_SECONDS)
            if not is_closed:
                is_closed = True
                with suppress(OSError):  # The browser may have left just now.
                    await send({"type": "websocket.close", "code": _POLICY_VIOLATION})

        async def send_while_open(message: Message) -> None:
            nonlocal is_closed
            if not is_closed:
                is_closed = message["type"] == "websocket.close"
                await send(message)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(close_when_ended)
            await self._app(scope, receive, send_while_open)
            tasks.cancel_scope.cancel()

    async def _serve_download(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Keep a file out of caches, from which it could be had after signing out."""

        async def send_uncached(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Cache-Control"] = "no-store"
            await send(message)

        await self._app(scope, receive, send_uncached)
