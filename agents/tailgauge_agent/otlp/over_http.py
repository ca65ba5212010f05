"""`POST /v1/traces`."""

from collections.abc import Awaitable, Callable
from functools import partial

from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from tailgauge_agent.credentials import DeniedError, NoTokenError
from tailgauge_agent.errors import (
    BadPayloadError,
    NotFoundError,
    TooLargeError,
    UnavailableError,
    UnsupportedFormatError,
)
from tailgauge_agent.otlp.admission import Admission
from tailgauge_agent.otlp.bodies import parse_json
from tailgauge_agent.otlp.from_json import export_from_json
from tailgauge_agent.otlp.from_protobuf import export_from_protobuf
from tailgauge_agent.otlp.limits import MAX_SPANS
from tailgauge_agent.otlp.messages import Accept, Delivery, ExportReply, Peer, Screen

PROTOBUF = "application/x-protobuf"
JSON = "application/json"
# An exporter gives up after 10 s in all, and at once if the hint is longer than it has left.
RETRY_HEADERS = {"Retry-After": "1"}


def http_status(error: Exception) -> int:
    # 503 is the one status that every version of the Python exporter retries.
    statuses = {UnavailableError: 503, TooLargeError: 413, UnsupportedFormatError: 415, NotFoundError: 404}
    return next((status for kind, status in statuses.items() if isinstance(error, kind)), 400)


def traces_endpoint(
    accept: Accept, admission: Admission | None = None, screen: Screen | None = None
) -> Callable[[Request], Awaitable[Response]]:
    """A Starlette endpoint. `accept` runs in a thread and returns once the spans are safe."""

    admission = admission or Admission()

    def decode_and_accept(accept: Accept, content_type: str, peer: Peer | None, body: bytes) -> ExportReply:
        if content_type not in (PROTOBUF, JSON):
            raise UnsupportedFormatError(
                f"Content-Type must be {PROTOBUF} or {JSON}, not {content_type!r:.80}"
            )
        is_json = content_type == JSON and bool(body)
        export = export_from_json(parse_json(body), MAX_SPANS) if is_json else export_from_protobuf(body)
        return accept(Delivery(export, body, is_json, peer))

    async def receive_traces(request: Request) -> Response:
        content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        try:
            authorization, peer = request.headers.get("authorization", ""), request.client
            accept_call = await run_in_threadpool(screen, authorization, peer) if screen else accept
            reply = await admission.take(request, partial(decode_and_accept, accept_call, content_type, peer))
        except DeniedError as error:
            code = code_pb2.UNAUTHENTICATED if isinstance(error, NoTokenError) else code_pb2.PERMISSION_DENIED
            return _respond(status_pb2.Status(code=code, message=str(error)), content_type, error.status)
        except (BadPayloadError, UnavailableError) as error:
            code = code_pb2.UNAVAILABLE if isinstance(error, UnavailableError) else code_pb2.INVALID_ARGUMENT
            return _respond(
                status_pb2.Status(code=code, message=str(error)), content_type, http_status(error)
            )
        return _respond(reply, content_type, 200)

    return receive_traces


def _respond(message: Message, content_type: str, status: int) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: RETRY_HEADERS}.get(status)
    if content_type == JSON:
        return Response(json_format.MessageToJson(message, indent=None), status, headers, JSON)
    return Response(message.SerializeToString(), status, headers, PROTOBUF)
