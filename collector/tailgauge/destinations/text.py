"""Text and links made to fit a vendor's limits."""

import json
import re
from collections.abc import Callable
from urllib.parse import quote

from tailgauge_agent.urls import is_url

_ELLIPSIS = "…"
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_LINK_CHARACTERS = 2800
_URL_PUNCTUATION = "%/:?#[]@!$&'()*+,;="


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def one_line(text: str) -> str:
    return " ".join(text.split())


def fit(text: str, limit: int, encoding: str = "utf-8", escape: Callable[[str], str] = str) -> str:
    """Escaped, and at most `limit` code units of `encoding` long. It is never cut inside an escape."""
    unit_bytes = len(" ".encode(encoding))

    def size(piece: str) -> int:
        return len(piece.encode(encoding)) // unit_bytes

    pieces = [escape(character) for character in printable(text[: limit + 1])]
    excess = sum(map(size, pieces)) - limit
    if excess <= 0:
        return "".join(pieces)
    excess += size(_ELLIPSIS)
    while excess > 0:
        excess -= size(pieces.pop())
    return "".join(pieces) + _ELLIPSIS


def first_lines(lines: list[str], count: int) -> list[str]:
    return lines if len(lines) <= count else [*lines[: count - 1], f"and {len(lines) - count + 1} more"]


def safe_link(link: str | None) -> str | None:
    """One that no vendor refuses, since that would lose the whole message."""
    if not link:
        return None
    quoted = quote(re.sub(r"%(?![0-9a-fA-F]{2})", "%25", link), safe=_URL_PUNCTUATION, errors="replace")
    # Without its query, it still leads to the right page.
    for url in (quoted, quoted.partition("?")[0]):
        if len(url.replace("&", "&amp;")) <= _MAX_LINK_CHARACTERS and is_url(url, ("http", "https")):
            return url
    return None


def json_bytes(body: object) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
