"""Keeps other sites' pages out: they can make a browser post to us, or point a name of theirs at loopback."""

import ipaddress
import re
from collections.abc import Collection

from google.protobuf import json_format
from google.rpc import code_pb2, status_pb2
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tailgauge_agent.otlp.over_http import JSON, PROTOBUF, RETRY_HEADERS

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d{0,5})?", re.ASCII)
_CODES = {401: code_pb2.UNAUTHENTICATED, 403: code_pb2.PERMISSION_DENIED, 503: code_pb2.UNAVAILABLE}
_HEADERS = {401: {"WWW-Authenticate": 'Bearer realm="tailgauge"'}, 503: RETRY_HEADERS}


def is_loopback_name(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


class OwnOrigin:
    """Any port passes in `Host`, as `ssh -L` may use another. `names` pass beside loopback's."""

    def __init__(
        self,
        app: ASGIApp,
        names: Collection[str] = (),
        any_host: bool = False,
        mend: str = "add its name with --allow-host",
    ) -> None:
        self._app, self._any_host, self._mend = app, any_host, mend
        self._names = {name.lower().rstrip(".") for name in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = None if scope["type"] == "lifespan" else self._problem(Headers(scope=scope))
        await (refusal(scope, 403, problem) if problem else self._app)(scope, receive, send)

    def _problem(self, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        if not (self._any_host or is_loopback_name(name := _name_in(host)) or name in self._names):
            return f"refused the Host header {host[:100]!r}; use 127.0.0.1 or localhost, or {self._mend}"
        for origin in headers.getlist("origin"):
            authority = origin.lower().partition("://")[2]
            if not authority or (authority != host and _name_in(authority) not in self._names):
                return f"refused a request from another site's page, with the Origin header {origin[:100]!r}"
        return None


def refusal(scope: Scope, status: int, message: str) -> ASGIApp:
    """In the form that the route's own errors have."""
    if scope["type"] == "websocket":
        return WebSocketClose(1008)
    headers = _HEADERS.get(status)
    if scope["path"] != "/v1/traces":
        return JSONResponse({"error": message}, status, headers)
    reply = status_pb2.Status(code=_CODES[status], message=message)
    if Headers(scope=scope).get("content-type", "").lower().startswith(JSON):
        return Response(json_format.MessageToJson(reply, indent=None), status, headers, JSON)
    return Response(reply.SerializeToString(), status, headers, PROTOBUF)


def _name_in(authority: str) -> str:
    return (found[1] or found[2]) if (found := _AUTHORITY.fullmatch(authority)) else ""
