"""Socket options, and the tap's own answers."""

import asyncio
import json
import socket
from contextlib import suppress
from http import HTTPStatus


def set_option(transport: asyncio.Transport, option: int, value: int | bytes) -> None:
    with suppress(OSError, AttributeError):  # It has already closed.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, option, value)


def own_reply(status: HTTPStatus, message: str, kind: str | None) -> bytes:
    body = json.dumps({"error": {"message": f"tailgauge tap: {message}", "type": kind}})
    head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\nConnection: close"
    return f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
