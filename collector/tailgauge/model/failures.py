"""How a request failed: its HTTP status, and a class of error from a fixed list."""

from enum import StrEnum
from http import HTTPStatus
from typing import NamedTuple


class ErrorClass(StrEnum):
    """These are stored. A sender's own words never are, as they may quote a prompt."""

    UPSTREAM_UNREACHABLE = "upstream_unreachable"
    CONNECTION_ERROR = "connection_error"
    NO_REPLY = "no_reply"
    CUT_OFF = "cut_off"
    TIMEOUT = "timeout"
    STREAM_ERROR = "stream_error"
    UNREADABLE_REPLY = "unreadable_reply"
    SERVER_ERROR = "server_error"
    CLIENT_ERROR = "client_error"
    TAP_STOPPED = "tap_stopped"
    UNKNOWN = "unknown"


class Failure(NamedTuple):
    """At least one of the two is known."""

    http_status: int | None  # From 400 to 599.
    error: ErrorClass | None

    @property
    def code(self) -> str:
        """The form that is stored, such as "502 upstream_unreachable", "503" or "cut_off"."""
        return " ".join(str(part) for part in self if part)

    @classmethod
    def from_code(cls, code: str) -> "Failure":
        first, last = code.split()[0], code.split()[-1]
        return cls(int(first) if first.isdigit() else None, None if last.isdigit() else ErrorClass(last))

    @property
    def is_server_side(self) -> bool:
        """Whether the service failed, rather than the client that called it or the tap that watched."""
        if self.error in (ErrorClass.CLIENT_ERROR, ErrorClass.TAP_STOPPED):
            return False
        # Gateways such as LiteLLM answer 408 when the engine behind them does not answer in time.
        return self.http_status in (None, HTTPStatus.REQUEST_TIMEOUT) or (self.http_status or 0) >= 500

    @property
    def label(self) -> str:
        if self.http_status:
            return f"HTTP {self.http_status}" + (f" ({self.error})" if self.error else "")
        return "an error of unknown type" if self.error is ErrorClass.UNKNOWN else f"the error {self.error}"
