"""Says which Prometheus to read and how to reach it. The command line and the config file both build this."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from tailgauge_agent.shared.errors import TailgaugeError

_MATCHER = re.compile(
    r"""\s*([A-Za-z_]\w*)\s*(=~|!~|!=|=)\s*("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|`[^`]*`|[^\s,"'`{}=~]+)"""
    r"\s*(?:,|$)",
    re.ASCII,
)
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*:[ \t]*([ -~]+)", re.ASCII)
_SECRET_HEADER = re.compile(r"auth|token|secret|key|cookie|password", re.IGNORECASE)


@dataclass(frozen=True)
class PrometheusSource:
    """A server with Prometheus's query API, such as Prometheus, Mimir, Thanos or VictoriaMetrics."""

    url: str = field(repr=False)  # With any path prefix. It may hold a user and a password.
    selector: str = ""  # Label matchers that choose the engines, as `parse_selector` takes them.
    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None  # It is read for each query, so that a new token needs no restart.
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    ca_file: Path | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    encrypted_elsewhere: bool = False  # If so, a token or a password may be sent over plain HTTP.
    deployment: str | None = None  # Replaces the names of the engines' deployments.


def parse_selector(text: str) -> tuple[str, ...]:
    """Returns the PromQL matchers in a text such as `{namespace="llm", pod=~"chat-.*"}`.

    The braces are optional, and so are the quotes around a plain value, since a shell removes them.
    """
    rest = text.strip()
    if rest.startswith("{") and rest.endswith("}"):
        rest = rest[1:-1].strip()
    matchers = []
    while rest:
        match = _MATCHER.match(rest)
        if not match or match[1] == "__name__":
            raise TailgaugeError(
                f"""a selector must be label matchers, such as 'namespace="llm",pod=~"chat-.*"',"""
                f" not {text[:100]!r}"
            )
        label, operator, value = match.groups()
        matchers.append(label + operator + (value if value[0] in "\"'`" else f"`{value}`"))
        rest = rest[match.end() :]
    return tuple(matchers)


def is_secret_header(name: str) -> bool:
    """Whether a header's name suggests that its value is a credential."""
    return bool(_SECRET_HEADER.search(name))


def parse_header(text: str) -> tuple[str, str]:
    """Returns the name and the value of a header. The error does not repeat it, as it may be a secret."""
    match = _HEADER.fullmatch(text.strip())
    if not match:
        raise TailgaugeError("a header must be a name and a value in ASCII, as in 'X-Scope-OrgID: team-a'")
    return match[1], match[2]
