"""HTTP request bodies: the size limit, compression and JSON."""

import asyncio
import json
import sys
import zlib
from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request

from tailgauge_agent.errors import BadPayloadError, UnavailableError, UnsupportedFormatError
from tailgauge_agent.otlp.limits import MAX_VALUES, check_json, check_protobuf, may_swell, too_many

MAX_BODY_BYTES = 64 * 2**20  # OTLP's recommendation. It holds before and after decompression.
GZIP_MAGIC = b"\x1f\x8b"

_LONGEST_UPLOAD_SECONDS = 120
_MOST_STREAMS = 20_000  # The agent joins small batches end to end.
_PIECE_BYTES = 2**14


async def read_body(
    request: Request, hold: Callable[[int], None] = lambda size_bytes: None, most_bytes: int | None = None
) -> bytes:
    """`hold` is told the size of each piece, and may refuse it."""
    if (declared := request.headers.get("content-length", "")[:20]).isdecimal():
        check_size(int(declared), most_bytes)
    body = bytearray()
    try:
        async with asyncio.timeout(_LONGEST_UPLOAD_SECONDS):
            async for piece in request.stream():
                check_size(len(body) + len(piece), most_bytes)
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
            body = _inflate(body, 16 + zlib.MAX_WBITS)
        elif encoding == "deflate":
            body = _inflate(body, zlib.MAX_WBITS)
        elif encoding not in ("", "identity"):
            raise UnsupportedFormatError(
                f"Content-Encoding {encoding!r:.80} is not supported; use gzip or none"
            )
    except (EOFError, zlib.error) as error:
        raise BadPayloadError(f"the body is not valid {encoding or 'gzip'}: {error}") from None
    check_size(len(body))
    return body


def parse_json(body: bytes, most_values: int | None = MAX_VALUES) -> object:
    """A user's own file needs no limit."""
    if most_values:
        check_json(body, most_values)
    try:
        return json.loads(body.decode("utf-8-sig", errors="replace"))
    except json.JSONDecodeError as error:
        raise BadPayloadError(f"not valid JSON: {error}") from None
    except ValueError:
        most = sys.get_int_max_str_digits()
        raise BadPayloadError(f"a number in the JSON is over the limit of {most:,} digits") from None
    except RecursionError:
        raise BadPayloadError("the JSON is nested too deeply") from None


def check_sendable(body: bytes) -> None:
    """Raises what a receiver would of this protobuf, given that its spans are not too many."""
    check_size(len(body))
    if may_swell(body):
        check_protobuf(body)


def _inflate(body: bytes, window_bits: int) -> bytes:
    """The gzip module reads names and padding a byte at a time, and could be kept busy for a minute."""
    inflater, streams, plain = zlib.decompressobj(window_bits), 1, bytearray()
    for start in range(0, len(body), _PIECE_BYTES):
        piece = body[start : start + _PIECE_BYTES]
        while piece := piece.lstrip(b"\0") if inflater.eof else piece:
            if inflater.eof:
                if (streams := streams + 1) > _MOST_STREAMS:
                    raise too_many("compressed streams", _MOST_STREAMS)
                inflater = zlib.decompressobj(window_bits)
            plain += inflater.decompress(piece)  # At most a thousand times the piece.
            check_size(len(plain))
            piece = inflater.unused_data
    if body and not inflater.eof:
        raise EOFError("it is cut short")
    return bytes(plain)


def check_size(size_bytes: int, most_bytes: int | None = None) -> None:
    if size_bytes > (most_bytes := most_bytes or MAX_BODY_BYTES):
        raise too_many("MiB", most_bytes // 2**20)
