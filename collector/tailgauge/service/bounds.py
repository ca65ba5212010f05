"""Limits on the address and body of a request to the API, checked before its route reads either."""

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailgauge_agent.credentials import DeniedError
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.otlp.bodies import parse_json, read_body
from tailgauge_agent.otlp.over_http import RETRY_HEADERS, http_status

MAX_ADDRESS_BYTES = 16 * 2**10
MAX_API_BODY_BYTES = 8 * 2**20  # The largest is a full list of holds.
MAX_API_VALUES = 100_000

_WITH_OWN_LIMITS = ("/v1/traces", "/v1/samples", "/api/internal/runs")


def refusal(error: TailgaugeError) -> JSONResponse:
    status = error.status if isinstance(error, DeniedError) else http_status(error)
    return JSONResponse({"error": str(error)}, status, RETRY_HEADERS if status == 503 else None)


class Bounds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "http":
            pass
        elif len(scope["raw_path"]) + len(scope["query_string"]) > MAX_ADDRESS_BYTES:
            problem = f"the address is over the limit of {MAX_ADDRESS_BYTES // 2**10} KiB"
            app = JSONResponse({"error": problem}, 414)
        elif scope["method"] not in ("GET", "HEAD") and scope["path"] not in _WITH_OWN_LIMITS:
            try:
                if body := await read_body(Request(scope, receive), most_bytes=MAX_API_BODY_BYTES):
                    # FastAPI parses it again, but says nothing of what is wrong.
                    await run_in_threadpool(parse_json, body, MAX_API_VALUES)
                receive = _replaying(body, receive)
            except TailgaugeError as error:
                app = refusal(error)
        await app(scope, receive, send)


def _replaying(body: bytes, receive: Receive) -> Receive:
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay
