"""How a request failed: its HTTP status, and a class of error from a fixed list."""

from http import HTTPStatus
from typing import NamedTuple

from tailgauge.model.requests import Outcome
from tailgauge_agent.error_classes import ErrorClass

# An incident takes at least this many failed requests, and this share of the requests in its time.
MIN_FAILURES = 5
FAILING_RATIO = 0.05

_CHECK_IT_RUNS = (
    "Check that the engine is running and can be reached. If it has exited, read its log and restart it."
)
_CHECK_FOR_CRASH = (
    "Read the engine's log for a crash or an out-of-memory kill, and check any proxy in between."
)
_CHECK_FOR_HANG = "Check whether the engine is hung or its queue is too long, and restart it if it is hung."
_NEXT_STEPS: dict[ErrorClass | int | None, str] = {
    ErrorClass.UPSTREAM_UNREACHABLE: _CHECK_IT_RUNS,
    ErrorClass.CONNECTION_ERROR: _CHECK_IT_RUNS,
    ErrorClass.NO_REPLY: _CHECK_FOR_CRASH,
    ErrorClass.CUT_OFF: _CHECK_FOR_CRASH,
    ErrorClass.TIMEOUT: _CHECK_FOR_HANG,
    ErrorClass.UNREADABLE_REPLY: "Check that the upstream address leads to the engine itself.",
    HTTPStatus.BAD_GATEWAY: _CHECK_IT_RUNS,
    HTTPStatus.SERVICE_UNAVAILABLE: "Check that the engine is up and ready, and is not shedding load.",
    HTTPStatus.GATEWAY_TIMEOUT: _CHECK_FOR_HANG,
    HTTPStatus.REQUEST_TIMEOUT: _CHECK_FOR_HANG,
}
_READ_THE_LOG = "Read the engine's log for the error. If a provider runs the engine, check its status page."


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

    @property
    def next_step(self) -> str:
        return _NEXT_STEPS.get(self.error) or _NEXT_STEPS.get(self.http_status, _READ_THE_LOG)


def is_server_failure(code: str | None) -> bool:
    return code is not None and Failure.from_code(code).is_server_side


class RecentRequest(NamedTuple):
    end_unix_us: int
    failure: str | None  # None for a success.


class OutcomeCount(NamedTuple):
    """The requests of a replica, model and tenant that ended alike."""

    replica_id: int
    model: str | None
    tenant: str | None
    outcome: Outcome
    failure: str | None
    requests: int

    @property
    def is_server_failure(self) -> bool:
        return is_server_failure(self.failure)
