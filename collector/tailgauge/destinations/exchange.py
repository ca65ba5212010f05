"""One HTTP request, bounded in time and in what it reads, that leaves nothing in the logs."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from tailgauge_agent.urls import is_loopback

_MAX_REPLY_BYTES = 2048
_BODY_SECONDS = 1
_THREAD_NAME = "tailgauge-destination"
_HEADERS = {"user-agent": "tailgauge", "accept-encoding": "identity"}


@dataclass(frozen=True, repr=False)
class Request:
    url: str
    body: bytes | None = None  # JSON to POST. None is a GET.
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Reply:
    status: int
    headers: httpx.Headers
    text: str  # Only its start.


def _is_from_elsewhere(_: logging.LogRecord) -> bool:
    return threading.current_thread().name != _THREAD_NAME


# httpx logs URLs, and httpcore logs the reply's headers, which may echo them.
for _name in ("httpx", *(f"httpcore.{part}" for part in ("connection", "http11", "proxy", "socks"))):
    logging.getLogger(_name).addFilter(_is_from_elsewhere)


def exchange(request: Request, seconds: float) -> Reply:
    """Raises TimeoutError if no status came in time."""
    # httpx times each read, so only cancelling stops a server that drips. A name lookup cannot be
    # cancelled at all, hence the thread.
    result: Future[Reply] = Future()

    async def settle() -> None:
        try:
            result.set_result(await _exchange(request, 0.95 * seconds))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(
        target=lambda: asyncio.run(settle(), debug=False), name=_THREAD_NAME, daemon=True
    ).start()
    return result.result(0.99 * seconds)


async def _exchange(request: Request, seconds: float) -> Reply:
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    # Loading the certificates is slow, and plain HTTP has no use for them.
    verify = httpx.URL(request.url).scheme == "https" and httpx.create_ssl_context()
    async with httpx.AsyncClient(
        headers=_HEADERS, timeout=None, trust_env=not is_loopback(request.url), verify=verify
    ) as client:
        method, headers = "GET", request.headers
        if request.body is not None:
            method, headers = "POST", headers | {"content-type": "application/json"}
        outgoing = client.build_request(method, request.url, content=request.body, headers=headers)
        async with asyncio.timeout_at(deadline):
            response = await client.send(outgoing, stream=True)
        text = await _start_of(response, min(deadline, clock() + _BODY_SECONDS))
        return Reply(response.status_code, response.headers, text)


async def _start_of(response: httpx.Response, deadline: float) -> str:
    body = b""
    # The status stands, whatever becomes of the body.
    with suppress(TimeoutError, httpx.HTTPError):
        async with asyncio.timeout_at(deadline):
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) >= _MAX_REPLY_BYTES:
                    break
    return body[:_MAX_REPLY_BYTES].decode(errors="replace")
