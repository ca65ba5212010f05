"""The client of Prometheus's query API.

It waits when the server asks it to, and asks for less at once when the server finds a query too large. A
query either returns all of its data or raises a `TailgaugeError` of one line, which holds no secret.
"""

import io
import json
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Self

import httpx2

from tailgauge.model.names import clean_name
from tailgauge.model.prometheus import PrometheusSource
from tailgauge.readers.prometheus.raw_series import RawSeries, merge_raw_series
from tailgauge.readers.prometheus.replies import IncompleteReplyError, MalformedReplyError, parse_reply
from tailgauge.service.prometheus.connection import create_session
from tailgauge_agent.shared.errors import TailgaugeError, UnavailableError

_RETRY_DELAYS_SECONDS = (0.5, 1, 2)
_MAX_RATE_LIMITED_TRIES = 8
_MAX_RETRY_AFTER_SECONDS = 120  # A server that wants a longer pause has given up for now.
_MAX_TIMEOUTS_IN_A_ROW = 4  # After these, a smaller query is not the cure.
_MAX_REPLY_BYTES = 96 * 2**20  # About four million samples. It bounds the memory that parsing takes.
_MAX_ERROR_BYTES = 4096
# GET works with read-only access through any proxy, but proxies limit the length of a URL.
_MAX_GET_CHARACTERS = 2500
_MIN_RAW_RANGE_MS = 15_000
_MAX_RANGE_MS = 7 * 86_400_000  # Longer than any query.
_LENGTH_GROWTH = 1.05  # Shortened queries slowly grow again, since the server may have been only busy.
# How Prometheus, Thanos, Mimir and VictoriaMetrics word their limits on the size of one query.
_TOO_LARGE = re.compile(
    r"too many (samples|chunks|points)|exceeded.*(limit|maximum)|limit.*(exceeded|violated)|exceeds"
    r"|err-mimir-max-|search\.max|larger than max|not enough memory",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(r"timed? ?out|deadline exceeded", re.IGNORECASE)
# Thanos and VictoriaMetrics then fail instead of leaving data out, and the latter keeps a query's steps.
_STRICT_PARAMETERS = {"partial_response": "false", "deny_partial_response": "1", "nocache": "1"}
_URL_HINT = "give the address under which /api/v1/query is served, with any prefix such as /prometheus"
_CREDENTIALS_HINT = "check the token, or the user and password, and any header that names the tenant"


class QueryTooLargeError(UnavailableError):
    """The server cannot answer a query of this size."""


class _RetryableError(UnavailableError):
    """A failure that often passes within seconds."""

    def __init__(self, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class PrometheusClient:
    """A connection to one server. Two threads may use it at once."""

    def __init__(self, source: PrometheusSource) -> None:
        self.source = source
        self._session = create_session(source)
        self.url = str(self._session.base_url).rstrip("/")  # Without a password, and so safe to show.
        self._is_closed = threading.Event()
        self._has_answered = False
        self._timeouts_in_a_row = 0
        self._max_lengths_ms: dict[str, float] = {}  # For the metrics of each query that was too large.
        self._paused_until_seconds = 0.0  # On the monotonic clock.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. A query that another thread is waiting to retry fails at once."""
        self._is_closed.set()
        self._session.close()

    def query(self, promql: str, time_ms: int) -> list[RawSeries]:
        """Evaluates a query at one instant. A vector gives series of one sample."""
        return self._send("query", {"query": promql, "time": _format_seconds(time_ms)})

    def read_raw(self, selector: str, start_ms: int, end_ms: int) -> list[RawSeries]:
        """Returns the stored samples after `start_ms` and up to `end_ms`, at their true times."""

        def read_part(part_start_ms: int, part_end_ms: int) -> list[RawSeries]:
            # Prometheus 2 includes a sample at a range's very start, and Prometheus 3 does not.
            seconds = -((part_start_ms - part_end_ms) // 1000)
            all_series = self.query(f"{selector}[{seconds}s]", part_end_ms)
            return [series.clip_to(part_start_ms, part_end_ms) for series in all_series]

        return self._read_in_parts(selector, read_part, start_ms, end_ms, _MIN_RAW_RANGE_MS)

    def read_steps(self, promql: str, start_ms: int, end_ms: int, step_ms: int) -> list[RawSeries]:
        """Evaluates a query at each multiple of the step that is after `start_ms` and up to `end_ms`."""

        def read_part(part_start_ms: int, part_end_ms: int) -> list[RawSeries]:
            parameters = {
                "query": promql,
                "start": _format_seconds(part_start_ms + step_ms),
                "end": _format_seconds(part_end_ms),
                "step": _format_seconds(step_ms),
            }
            return self._send("query_range", parameters)

        start_ms -= start_ms % step_ms
        end_ms -= end_ms % step_ms
        return self._read_in_parts(promql, read_part, start_ms, end_ms, step_ms)

    def _read_in_parts(
        self,
        promql: str,
        read_part: Callable[[int, int], list[RawSeries]],
        start_ms: int,
        end_ms: int,
        unit_ms: int,
    ) -> list[RawSeries]:
        """Reads a range at once if the server can, and otherwise in parts that are multiples of the unit."""
        names = promql.partition('",')[0]  # The other matchers change as pods come and go.
        parts = []
        while start_ms < end_ms:
            max_length_ms = self._max_lengths_ms.get(names, end_ms - start_ms + unit_ms)
            length_ms = min(max(int(max_length_ms // unit_ms), 1) * unit_ms, end_ms - start_ms)
            try:
                parts += read_part(start_ms, start_ms + length_ms)
                start_ms += length_ms
            except QueryTooLargeError:
                if length_ms <= unit_ms:
                    raise
                self._max_lengths_ms[names] = length_ms / 2
        if names in self._max_lengths_ms:
            self._max_lengths_ms[names] = min(self._max_lengths_ms[names] * _LENGTH_GROWTH, _MAX_RANGE_MS)
        return merge_raw_series(parts)

    def _send(self, route: str, parameters: dict[str, str]) -> list[RawSeries]:
        """Sends a query, and again after a pause if it fails in a way that may pass."""
        delays_seconds = iter(_RETRY_DELAYS_SECONDS)
        tries = 0
        while not self._is_closed.wait(max(self._paused_until_seconds - time.monotonic(), 0)):
            tries += 1
            try:
                return self._send_once(route, parameters | _STRICT_PARAMETERS)
            except _RetryableError as error:
                delay_seconds = error.retry_after_seconds
                if delay_seconds is None:
                    delay_seconds = next(delays_seconds, None)
                if delay_seconds is None or tries == _MAX_RATE_LIMITED_TRIES:
                    raise UnavailableError(f"{error}; gave up after {tries} tries") from None
                self._paused_until_seconds = time.monotonic() + delay_seconds  # For the other thread too.
        raise UnavailableError(f"the connection to Prometheus at {self.url} was closed")

    def _send_once(self, route: str, parameters: dict[str, str]) -> list[RawSeries]:
        if len(parameters["query"]) <= _MAX_GET_CHARACTERS:
            stream = self._session.stream("GET", f"api/v1/{route}", params=parameters)
        else:
            stream = self._session.stream("POST", f"api/v1/{route}", data=parameters)
        try:
            with stream as response:
                body = _read_body(response, _MAX_REPLY_BYTES if response.is_success else _MAX_ERROR_BYTES)
        except httpx2.HTTPError as error:
            raise self._build_transport_error(error) from None
        if not response.is_success:
            raise self._build_status_error(response, body)
        if len(body) > _MAX_REPLY_BYTES:
            raise QueryTooLargeError(f"Prometheus at {self.url} has too many series; choose with a selector")

        all_series = self._parse(body)
        self._has_answered = True
        self._timeouts_in_a_row = 0
        return all_series

    def _parse(self, body: bytes) -> list[RawSeries]:
        beginning = body[:_MAX_ERROR_BYTES].lstrip()
        if beginning.startswith(b"<"):
            raise TailgaugeError(
                f"{self.url} responds with an HTML page, such as a login page, and not as Prometheus does;"
                f" {_URL_HINT}, and a token if it needs one"
            )
        try:
            return parse_reply(body)
        except IncompleteReplyError as error:
            raise _RetryableError(f"the reply of Prometheus at {self.url} {error}") from None
        except MalformedReplyError as error:
            if self._has_answered or beginning.startswith(b'{"status"'):
                raise _RetryableError(f"the reply of Prometheus at {self.url} {error}") from None
            raise TailgaugeError(f"{self.url} does not respond as Prometheus does; {_URL_HINT}") from None

    def _build_transport_error(self, error: httpx2.HTTPError) -> TailgaugeError:
        reason = clean_name(str(error)) or type(error).__name__
        if isinstance(error, httpx2.ReadTimeout):
            return self._build_timeout_error("no reply came in time")
        if not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
            if not self._has_answered and self._session.base_url.scheme == "http":
                reason += "; if the server has TLS, use https://"
            return _RetryableError(f"the reply of Prometheus at {self.url} was cut off ({reason})")
        message = f"cannot reach Prometheus at {self.url} ({reason})"
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            return TailgaugeError(
                f"{message}; its certificate must name that host, and if a private authority issued it, give"
                " that authority's certificate as the CA file"
            )
        if self._has_answered:
            return _RetryableError(message)
        hint = "if it has no TLS, use http://" if "SSL" in reason else "check the address and the port"
        return UnavailableError(f"{message}; {hint}")

    def _build_timeout_error(self, reason: str) -> TailgaugeError:
        self._timeouts_in_a_row += 1
        message = f"Prometheus at {self.url} gave up on a query ({reason})"
        if self._timeouts_in_a_row == 1:
            return _RetryableError(message)
        is_final = self._timeouts_in_a_row >= _MAX_TIMEOUTS_IN_A_ROW
        return UnavailableError(message) if is_final else QueryTooLargeError(message)

    def _build_status_error(self, response: httpx2.Response, body: bytes) -> TailgaugeError:
        status = response.status_code
        reason = self._read_reason(response, body)
        summary = f"HTTP {status}: {reason}" if reason else f"HTTP {status}"
        if response.is_redirect:
            destination = clean_name(response.headers.get("location", "").partition("/api/v1/")[0])
            return TailgaugeError(
                f"{self.url} redirects to {destination or 'another path'}; give that address if it is"
                " Prometheus's, or a token if it is a login page"
            )
        if status in (401, 403, 407):
            return TailgaugeError(f"Prometheus at {self.url} refused access ({summary}); {_CREDENTIALS_HINT}")
        if status in (404, 405):
            return TailgaugeError(f"{self.url} has no Prometheus query API (HTTP {status}); {_URL_HINT}")

        message = f"Prometheus at {self.url} failed a query ({summary})"
        if status in (429, 503) and (seconds := _read_retry_after_seconds(response)) is not None:
            if seconds > _MAX_RETRY_AFTER_SECONDS:
                return UnavailableError(f"{message}; it asks for a pause of {seconds:.0f} s, so try later")
            return _RetryableError(message, seconds)
        if status == 504 or _TIMED_OUT.search(reason):
            return self._build_timeout_error(summary)
        if status == 413 or (status != 429 and _TOO_LARGE.search(reason)):
            return QueryTooLargeError(f"{message}; choose fewer engines with a selector")
        return _RetryableError(message) if status == 429 or status >= 500 else TailgaugeError(message)

    def _read_reason(self, response: httpx2.Response, body: bytes) -> str:
        """Returns the text of an error response, without any secret that the server repeats in it."""
        reason = body.decode(errors="replace").strip()
        with suppress(ValueError, AttributeError, RecursionError):
            document = json.loads(reason)
            reason = str(document.get("error") or document.get("message") or "")
        secrets = [self.source.password, httpx2.URL(self.source.url.strip()).password]
        secrets += [value.rpartition(" ")[2] for _, value in self.source.headers]
        secrets.append(response.request.headers.get("authorization", "").rpartition(" ")[2])
        for secret in filter(None, secrets):
            reason = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", reason)
        return "" if reason.startswith("<") else clean_name(" ".join(reason.split()))


def _read_body(response: httpx2.Response, max_bytes: int) -> bytes:
    """Returns the body, or only its beginning once that is longer than `max_bytes`."""
    body = io.BytesIO()
    for chunk in response.iter_bytes():
        body.write(chunk)
        if body.tell() > max_bytes:
            break
    return body.getvalue()


def _read_retry_after_seconds(response: httpx2.Response) -> float | None:
    """Returns the pause that a Retry-After header asks for, which is a number of seconds or a date."""
    text = response.headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", text, re.ASCII):
        return float(text)
    with suppress(ValueError):
        return max(float(parsedate_to_datetime(text).timestamp()) - time.time(), 0)
    return None


def _format_seconds(milliseconds: int) -> str:
    return f"{milliseconds / 1000:.3f}".removesuffix(".000")
