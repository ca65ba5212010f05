"""HTTP request bodies: the size limit, compression and JSON."""

import asyncio
import gzip
import io
import json
import zlib
from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request

from tailgauge_agent.errors import BadPayloadError, TooLargeError, UnavailableError, UnsupportedFormatError

MAX_BODY_BYTES = 64 * 2**20  # OTLP's recommendation. It holds before and after decompression.
GZIP_MAGIC = b"\x1f\x8b"

_LONGEST_UPLOAD_SECONDS = 120


async def read_body(request: Request, hold: Callable[[int], None] = lambda size_bytes: None) -> bytes:
    """`hold` is told the size of each piece, and may refuse it."""
    body = bytearray()
    try:
        async with asyncio.timeout(_LONGEST_UPLOAD_SECONDS):
            async for piece in request.stream():
                _check_size(len(body) + len(piece))
                hold(len(piece))
                body += piece
    except TimeoutError:
        raise UnavailableError(f"did not get the whole body within {_LONGEST_UPLOAD_SECONDS} s") from None
    except ClientDisconnect:
        raise BadPayloadError("the sender hung up before the end of the body") from None
    return bytes(body)


def decompress(body: bytes, content_encoding: str) -> bytes:
    encoding = content_encoding.strip().lower()
    try:
        # Neither JSON nor an OTLP message can start as gzip does, so a missing header is forgiven.
        if encoding == "gzip" or body.startswith(GZIP_MAGIC):
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_BODY_BYTES + 1)
        elif encoding == "deflate":
            body = _inflate(body)
        elif encoding not in ("", "identity"):
            raise UnsupportedFormatError(f"Content-Encoding {encoding!r} is not supported; use gzip or none")
    except (OSError, EOFError, zlib.error) as error:
        raise BadPayloadError(f"the body is not valid {encoding or 'gzip'}: {error}") from None
    _check_size(len(body))
    return body


def parse_json(body: bytes | str) -> object:
    try:
        return json.loads(body.decode("utf-8-sig", errors="replace") if isinstance(body, bytes) else body)
    except ValueError as error:
        raise BadPayloadError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise BadPayloadError("the JSON is nested too deeply") from None


def _inflate(body: bytes) -> bytes:
    inflater = zlib.decompressobj()
    plain = inflater.decompress(body, MAX_BODY_BYTES + 1)
    if not inflater.eof and len(plain) <= MAX_BODY_BYTES:
        raise EOFError("it is cut short")
    return plain


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_BODY_BYTES:
        raise TooLargeError(
            f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB; send smaller batches"
        )
