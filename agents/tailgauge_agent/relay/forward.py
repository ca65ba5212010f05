"""Passes an untouched copy of each batch to another OTLP endpoint. Its trouble costs only its own copies."""

import logging
import os
import threading
from collections import deque
from typing import NamedTuple
from urllib.parse import urlsplit

import grpc
import httpx

from tailgauge_agent.otlp.messages import Delivery, count_spans
from tailgauge_agent.otlp.over_grpc import SERVICE
from tailgauge_agent.otlp.over_http import JSON, PROTOBUF
from tailgauge_agent.otlp.variables import parse_pairs
from tailgauge_agent.urls import is_loopback, require_encryption

log = logging.getLogger(__name__)

HEADERS_VARIABLE = "TAILGAUGE_FORWARD_HEADERS"  # As OTEL_EXPORTER_OTLP_HEADERS: name=value,name=value.

_MAX_WAITING_BYTES = 16 * 2**20  # In memory only: these may hold prompts, which never reach our disk.
_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 2
_RETRIED_STATUSES = (429, 502, 503, 504)
_RETRIED_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.ABORTED)


class _Copy(NamedTuple):
    body: bytes
    content_type: str
    spans: int


class _Refusal(NamedTuple):
    reason: str
    retry: bool


class Forwarder:
    def __init__(self, url: str, encrypted_elsewhere: bool = False) -> None:
        self.spans = {"sent": 0, "dropped": 0}
        parts = urlsplit(url)
        self._name = parts.netloc.rpartition("@")[2]
        headers = parse_pairs(os.environ.get(HEADERS_VARIABLE, ""))
        self._headers = {name.lower(): value for name, value in headers.items()}
        if headers or parts.password:
            require_encryption(url, encrypted_elsewhere)
        self._lock, self._arrived = threading.Lock(), threading.Event()
        self._waiting: deque[_Copy] = deque()
        self._waiting_bytes = 0
        self._recent: deque[int] = deque(maxlen=64)
        self._over_grpc = parts.scheme.startswith("grpc")
        if self._over_grpc:
            secure = parts.scheme == "grpcs"
            channel = (
                grpc.secure_channel(self._name, grpc.ssl_channel_credentials())
                if secure
                else grpc.insecure_channel(self._name)
            )
            self._export: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
                f"/{SERVICE}/Export"
            )
        else:
            self._url = url if parts.path.strip("/") else f"{url.rstrip('/')}/v1/traces"
            self._session = httpx.Client(
                timeout=_TIMEOUT_SECONDS, trust_env=not is_loopback(url), verify=parts.scheme == "https"
            )

    def offer(self, delivery: Delivery) -> None:
        """Never blocks and never raises. Call it before the spans are stamped."""
        as_json = delivery.is_json and not self._over_grpc
        body = delivery.export.SerializeToString() if delivery.is_json and self._over_grpc else delivery.body
        copy = _Copy(body, JSON if as_json else PROTOBUF, count_spans(delivery.export))
        with self._lock:
            if hash(body) in self._recent:  # The engine sends it again when our spool is full.
                return
            self._recent.append(hash(body))
            self._waiting.append(copy)
            self._waiting_bytes += len(body)
            while self._waiting_bytes > _MAX_WAITING_BYTES and len(self._waiting) > 1:
                self._take_first("dropped")
        self._arrived.set()

    def run(self, stop: threading.Event) -> None:
        last_reason = None
        while not stop.is_set() or (self._waiting and not last_reason):  # Flush while that goes well.
            self._arrived.clear()
            with self._lock:
                copy = self._waiting[0] if self._waiting else None
            if copy is None:
                self._arrived.wait(1)
                continue
            refusal = self._send(copy)
            if refusal and refusal.reason != last_reason:
                log.warning("the copy of spans to %s fails: %s", self._name, refusal.reason)
            last_reason = refusal.reason if refusal else None
            if refusal and refusal.retry:
                stop.wait(_RETRY_SECONDS)
                continue
            with self._lock:
                if self._waiting and self._waiting[0] is copy:
                    self._take_first("dropped" if refusal else "sent")

    def _take_first(self, result: str) -> None:
        copy = self._waiting.popleft()
        self._waiting_bytes -= len(copy.body)
        self.spans[result] += copy.spans

    def _send(self, copy: _Copy) -> _Refusal | None:
        try:
            if self._over_grpc:
                self._export(copy.body, timeout=_TIMEOUT_SECONDS, metadata=tuple(self._headers.items()))
                return None
            headers = self._headers | {"content-type": copy.content_type}
            response = self._session.post(self._url, content=copy.body, headers=headers)
        except grpc.RpcError as error:
            return _Refusal(error.code().name, error.code() in _RETRIED_CODES)
        except (httpx.LocalProtocolError, ValueError):
            # The error's own text would show the secret.
            return _Refusal(f"{HEADERS_VARIABLE} holds something that cannot be a header", retry=False)
        except httpx.HTTPError as error:
            return _Refusal(str(error) or type(error).__name__, retry=True)
        return (
            None
            if response.is_success
            else _Refusal(f"HTTP {response.status_code}", response.status_code in _RETRIED_STATUSES)
        )
