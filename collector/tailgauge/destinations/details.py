"""What went wrong, in words that hold no URL and no secret."""

import base64
import errno
import html
import os
import re
import socket
import ssl
from collections.abc import Iterator
from urllib.parse import unquote

import httpx

from tailgauge.destinations.exchange import Reply
from tailgauge.destinations.text import fit, one_line

_MAX_EXCERPT_BYTES = 200
_HIDDEN = "[hidden]"
_TOKEN = re.compile(r"""[^\s"'{}\[\],]+""")
_WORD = re.compile(r"[^\W_]+")
# A URL, a path, an escape that we do not undo, or something as long as a key in any encoding.
_SUSPECT = re.compile(r"^/|:/|\\|(?=[a-z+/=]*\d)[a-z\d+/=]{20}")
_SHORT_WORD, _KEY_LENGTH, _KEY_FRAGMENT = 3, 10, 6

# By OpenSSL's verify codes. Its own messages name the host.
_CERTIFICATE_FAULTS = {
    9: "is not valid yet",
    10: "has expired",
    62: "is for another host",
    64: "is for another host",
}


def of_reply(reply: Reply, url: str, secret: str) -> str:
    status = f"HTTP {reply.status}"
    if httpx.codes.is_redirect(reply.status):
        return f"{status}: a redirect, which is not followed; give the final URL"
    text = one_line(reply.text)
    is_prose = text.isprintable() and "\ufffd" not in text and not text.startswith("<")
    excerpt = fit(_without_secrets(text, url, secret), _MAX_EXCERPT_BYTES) if is_prose else ""
    reason = excerpt or httpx.codes.get_reason_phrase(reply.status)
    return f"{status}: {reason}" if reason else status


def _without_secrets(text: str, url: str, secret: str) -> str:
    """It goes by words, as an echo may be quoted, split or cut short."""
    parsed = httpx.URL(url)
    login = f"{parsed.username}:{parsed.password}" if parsed.userinfo else ""
    private = [secret, unquote(parsed.raw_path.decode()), login, base64.b64encode(login.encode()).decode()]
    words = set(_WORD.findall(" ".join(private).lower()))
    words |= {word for word in _WORD.findall(parsed.host) if len(word) > _SHORT_WORD}
    fragments = {word for word in words if len(word) > _SHORT_WORD} | {
        word[start : start + _KEY_FRAGMENT]
        for word in words
        if len(word) >= _KEY_LENGTH
        for start in range(len(word) - _KEY_FRAGMENT + 1)
    }

    def shown(token: re.Match[str]) -> str:
        plain = html.unescape(unquote(token[0])).lower()
        tells = words.intersection(_WORD.findall(plain)) or any(part in plain for part in fragments)
        return _HIDDEN if tells or _SUSPECT.search(plain) else token[0]

    return _TOKEN.sub(shown, text.replace('\\"', "'"))


def of_error(error: Exception, timeout_seconds: float) -> str:
    """An exception's own text is never used: it may quote the URL or the reply."""
    if isinstance(error, TimeoutError):
        return f"no reply within {timeout_seconds:g} s"
    if isinstance(error, httpx.ProxyError):
        status = re.match(r"\d{3}\b", str(error))
        return "the proxy refused the connection" + (f" with HTTP {status[0]}" if status else "")
    if isinstance(error, httpx.RemoteProtocolError):
        return "the server closed the connection without a valid HTTP reply"
    if not isinstance(error, httpx.TransportError):
        return f"it could not be sent ({type(error).__name__}); check the proxy and certificate settings"
    for cause in _causes(error):
        match cause:
            case ssl.SSLCertVerificationError():
                return f"the certificate {_CERTIFICATE_FAULTS.get(cause.verify_code, 'is not trusted')}"
            case ssl.SSLError() if isinstance(error, httpx.ConnectError):
                return "the TLS handshake failed; check that the server speaks HTTPS"
            case socket.gaierror():
                return "the host's name could not be resolved"
            case OSError(errno=int(code)) if code in errno.errorcode and not isinstance(cause, ssl.SSLError):
                return os.strerror(code).lower()
    return f"the connection failed ({type(error).__name__})"


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if isinstance(error, BaseExceptionGroup):
        yield from _causes(error.exceptions[0])
    elif earlier := error.__cause__ or error.__context__:
        yield from _causes(earlier)
