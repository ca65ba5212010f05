"""Sends the spool to the collector, oldest first, and removes what the collector has committed."""

import gzip
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import httpx
from google.protobuf.message import DecodeError

from tailgauge_agent.errors import TailgaugeError, UnavailableError
from tailgauge_agent.loss_reports import count_requests
from tailgauge_agent.otlp.messages import Export, ExportReply
from tailgauge_agent.otlp.over_http import JSON, PROTOBUF
from tailgauge_agent.relay.spool import Entry, Spool
from tailgauge_agent.urls import denial, reason_in, shown_url, unreachable

log = logging.getLogger(__name__)

_CONTENT_TYPES = {"traces": PROTOBUF, "samples": JSON}
_HOPELESS_STATUSES = (400, 413)  # The batch itself is at fault, and would block all behind it.
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 5.0
_QUIET_SECONDS = 300
_TOGETHER_BYTES = 256 * 2**10


class Sender:
    def __init__(
        self,
        spool: Spool,
        session: httpx.Client,
        on_delivered: Callable[[int], None] = lambda span_count: None,
        compress: bool = True,
    ) -> None:
        self.problem: str | None = None
        self._spool = spool
        self._quiet_until = 0.0
        self._is_stopping = False
        self._session = session
        self._on_delivered, self._compress = on_delivered, compress

    def run(self, stop: threading.Event) -> None:
        retry_seconds = _FIRST_RETRY_SECONDS
        while not (stop.is_set() or self._is_stopping):
            self._spool.arrived.clear()
            try:
                sent = self.send_one()
            except Exception as error:  # Whatever it is, a dead sender would be worse.
                if self.problem != str(error):
                    log.warning("%s; keeping the data and retrying", error)
                self.problem = str(error)
                stop.wait(retry_seconds)
                retry_seconds = min(2 * retry_seconds, _LAST_RETRY_SECONDS)
                continue
            if self.problem:
                log.info("the collector is taking data again")
            self.problem, retry_seconds = None, _FIRST_RETRY_SECONDS
            if not sent:
                self._spool.arrived.wait(1.5)

    def stop_waiting(self) -> None:
        """Ends `run` without its wait for the next batch."""
        self._is_stopping = True
        self._spool.arrived.set()

    def run_and_drain(self, stop: threading.Event) -> None:
        """As `run`, and then sends what is left for as long as that goes well."""
        self.run(stop)
        try:
            while self.send_one():
                pass
        except TailgaugeError as error:
            log.warning("%s", error)

    def send_one(self) -> bool:
        if not self.problem:  # Through an outage the losses add up, and take no room.
            self._spool.queue_loss_report()
        if (entry := self._spool.oldest()) is None:
            return False
        if entry.kind == "traces" and self._send_together(self._spool.spans_from(entry, _TOGETHER_BYTES)):
            return True
        response = self._post(entry)
        if refused := response.status_code in _HOPELESS_STATUSES:
            reason = reason_in(response) or response.text
            log.error("the collector refused a batch of %s for good: %r", entry.kind, reason[:400])
            if entry.kind == "traces":
                with suppress(DecodeError):
                    self._spool.record_losses(count_requests(Export.FromString(gzip.decompress(entry.body))))
        elif entry.kind == "traces":
            self._on_delivered(entry.items)
            self._log_partial_success(response.content)
        self._spool.remove(entry, "refused" if refused else None)
        return True

    def _send_together(self, entries: list[Entry]) -> bool:
        """SGLang's batches come faster than a collector commits. Gzip and protobuf both join end to end."""
        if len(entries) == 1:
            return False
        response = self._post(entries[0]._replace(body=b"".join(one.body for one in entries)))
        if not response.is_success:
            return False  # Sent singly, only the batch at fault is lost.
        self._log_partial_success(response.content)
        self._spool.remove_sent(entries)
        self._on_delivered(sum(entry.items for entry in entries))
        return True

    def _post(self, entry: Entry) -> httpx.Response:
        headers = {"Content-Type": _CONTENT_TYPES[entry.kind]}
        headers |= {"Content-Encoding": "gzip"} if self._compress else {}
        body = entry.body if self._compress else gzip.decompress(entry.body)
        url = shown_url(self._session)
        try:
            response = self._session.post(f"/v1/{entry.kind}", content=body, headers=headers)
        except httpx.HTTPError as error:
            raise unreachable(self._session, error) from None
        if denied := denial(self._session, response):
            raise denied
        # A wrong server's 400, or its catch-all page, must not cost the data.
        content_type = response.headers.get("content-type", "")
        ours = content_type.startswith(_CONTENT_TYPES[entry.kind]) or (
            response.is_success and not content_type
        )
        if ours and (response.is_success or response.status_code in _HOPELESS_STATUSES):
            return response
        hint = "" if response.is_server_error else ", which is not a tailgauge collector's answer"
        raise UnavailableError(f"{url} answered HTTP {response.status_code}{hint}")

    def _log_partial_success(self, body: bytes) -> None:
        """Now and then: an engine that sends one bad field sends it in every batch."""
        with suppress(DecodeError):
            message = ExportReply.FromString(body).partial_success.error_message
            if message and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + _QUIET_SECONDS
                log.warning("the collector says: %s", message)
