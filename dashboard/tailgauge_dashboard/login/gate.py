"""Stands before Streamlit. Its websocket, downloads and uploads are for those who have signed in."""

from starlette.concurrency import run_in_threadpool
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tailgauge_agent.credentials import NoTokenError
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.origins import refusal
from tailgauge_dashboard.login.routes import ask, login_routes
from tailgauge_dashboard.login.visitors import Visitor, visitor_with

_HEALTH = "/_stcore/health"
_SCRIPTS = "/static/"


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
        visitor = visitor_with(HTTPConnection(scope).cookies)
        if visitor and (path.startswith(_SCRIPTS) or not await run_in_threadpool(_is_revoked, visitor)):
            return self._app
        if scope.get("method") not in ("GET", "HEAD") or "/" in path.strip("/"):
            return refusal(scope, 401, "sign in first")
        query = scope["query_string"].decode("ascii", "replace")
        wanted = f"{path.strip('/')}{'?' * bool(query)}{query}"
        if path.endswith("/") and path.strip("/"):  # The page's links are relative to the root.
            return RedirectResponse(f"./../{wanted}")
        return ask(wanted, "Your token was revoked." if visitor else "")


def _is_revoked(visitor: Visitor) -> bool:
    try:
        if visitor.token:
            visitor.client.whoami()
    except TailgaugeError as error:
        # Without a collector there is nothing to see, and the pages say why.
        return isinstance(error, NoTokenError)
    return False
