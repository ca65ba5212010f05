"""Decides who may send spans to an agent that listens off loopback, and what they may say of themselves."""

import hmac
import logging
import threading
import time
from collections.abc import Callable, Collection
from typing import NoReturn

from tailgauge_agent import protocol
from tailgauge_agent.credentials import Credentials, DeniedError, NoTokenError, bearer_token
from tailgauge_agent.errors import BadPayloadError, TailgaugeError, UnavailableError
from tailgauge_agent.loss_reports import LOST_SPAN
from tailgauge_agent.otlp.messages import Export, Peer, Scalar, first_text, scalars, spans_of
from tailgauge_agent.sources.connections import ConnectionOwners, LocalSender
from tailgauge_agent.sources.discovery import Engine
from tailgauge_agent.sources.engines import Engines
from tailgauge_agent.sources.tap_discovery import TapProcess

log = logging.getLogger(__name__)

_REASONS = ("unknown_sender", "wrong_token", "wrong_namespace", "wrong_claim")
_HOW_TO_SEND = (
    "Send to the collector with an ingest token, or start the agent with --sender-token-file and send that"
    " token as 'Authorization: Bearer TOKEN'. For an engine of another kind, name its process in an"
    " [[engine]] table of the agent's config. An agent in a container needs the host's pids to find any."
)
_MAX_WAITING_CALLS = 8  # Each holds a thread, and strangers must not take them all.
_WARNING_INTERVAL_SECONDS = 60
_MAX_WARNINGS = 20  # In each interval.


class SenderGate:
    """Admits a call with the senders' token, or from an engine or a tap that runs on this node."""

    def __init__(
        self,
        owners: ConnectionOwners,
        engines: Engines,
        wait_for_scan: Callable[[], bool],
        token: Credentials | None,
        namespaces: Collection[str],
    ) -> None:
        """`wait_for_scan` returns whether all processes were read anew. No `namespaces` means any."""
        self.refused_calls = dict.fromkeys(_REASONS, 0)
        self._owners, self._engines, self._wait_for_scan = owners, engines, wait_for_scan
        self._token, self._namespaces = token, namespaces
        self._waiting_places = threading.Semaphore(_MAX_WAITING_CALLS)
        self._lock = threading.Lock()
        self._warned: set[tuple[str, str]] = set()
        self._warned_since_seconds = time.monotonic()

    def identify(self, authorization: str, peer: Peer | None, agent_port: int) -> LocalSender | None:
        """Returns the process that calls, or None for a caller with the token. Raises for anyone else."""
        offered_token = bearer_token(authorization)
        if offered_token and self._is_our_token(offered_token):
            return None
        # Any other token is passed over at first, as an engine may have one for another receiver.
        sender = peer and (self._owners.find(peer, agent_port) or self._find_after_scan(peer, agent_port))
        if not sender:
            address = peer[0] if peer else "an unknown address"
            problem = f"The sender at {address} is no engine or tap that the agent found on its node, and"
            if offered_token:
                message = f"{problem} its token is not that of the agent's --sender-token-file."
                self._refuse("wrong_token", address, NoTokenError(f"{message} {_HOW_TO_SEND}"))
            self._refuse("unknown_sender", address, NoTokenError(f"{problem} has no token. {_HOW_TO_SEND}"))
        if self._namespaces and sender.place.get("namespace") not in self._namespaces:
            message = (
                f"{_describe(sender)} runs in none of the Kubernetes namespaces that the agent takes spans"
                " from. Add its namespace with --sender-namespace, or send with a token."
            )
            self._refuse("wrong_namespace", sender.root.id, DeniedError(message))
        return sender

    def check_claims(self, export: Export, sender: LocalSender) -> None:
        """Raises if the spans claim a deployment, a vantage or a source that is not their sender's."""
        for resource_spans in export.resource_spans:
            claims = scalars(resource_spans.resource.attributes)
            error: TailgaugeError
            if isinstance(sender, TapProcess):
                problem = _false_tap_claim(claims, {span.name for span in spans_of(resource_spans)}, sender)
                # After a denial a tap tries the same batch again, which would hold up all behind it.
                error = BadPayloadError(f"{_describe(sender)} {problem}")
            else:
                problem = self._false_engine_claim(claims, sender)
                error = DeniedError(f"{_describe(sender)} {problem}")
            if problem:
                self._refuse("wrong_claim", sender.root.id, error)

    def _false_engine_claim(self, claims: dict[str, Scalar], engine: Engine) -> str | None:
        vantage = first_text(claims, protocol.VANTAGE_KEY) or "engine"
        if vantage.lower() != "engine" or first_text(claims, protocol.SOURCE_KEY):
            return (
                f"may not claim another {protocol.VANTAGE_KEY} or a {protocol.SOURCE_KEY}."
                " Remove that resource attribute, or send with a token."
            )
        deployment = first_text(claims, *protocol.DEPLOYMENT_KEYS) or protocol.DEFAULT_DEPLOYMENT
        if not self._engines.claim_deployment(engine, deployment):
            return (
                f"belongs to the deployment {engine.deployment!r}, and may not send spans for another."
                " Start it with OTEL_SERVICE_NAME set to the name on its spans, or send with a token."
            )
        return None

    def _is_our_token(self, offered_token: str) -> bool:
        try:
            token = self._token and self._token.current_token()
        except TailgaugeError as error:
            log.warning("--sender-token-file: %s", error)
            raise UnavailableError("the agent cannot read its --sender-token-file; try again") from None
        return bool(token and hmac.compare_digest(offered_token.encode(errors="replace"), token.encode()))

    def _find_after_scan(self, peer: Peer, agent_port: int) -> LocalSender | None:
        """Looks again, as the sender may have started since the last scan. Not all exporters retry."""
        if self._waiting_places.acquire(blocking=False):
            try:
                if self._wait_for_scan():
                    return self._owners.find(peer, agent_port)
            finally:
                self._waiting_places.release()
        raise UnavailableError(
            "the agent has not yet found this sender among its node's processes; try again"
        )

    def _refuse(self, reason: str, who: str, error: TailgaugeError) -> NoReturn:
        with self._lock:
            self.refused_calls[reason] += 1
            if time.monotonic() - self._warned_since_seconds >= _WARNING_INTERVAL_SECONDS:
                self._warned, self._warned_since_seconds = set(), time.monotonic()
            if (reason, who) not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add((reason, who))
                log.warning("Spans were refused. %s", error)
        raise error


def _false_tap_claim(claims: dict[str, Scalar], span_names: set[str], tap: TapProcess) -> str | None:
    if not span_names <= {protocol.CALL_SPAN, LOST_SPAN}:
        return "may send only a tap's own spans."
    for key, value in tap.identity.items():
        if first_text(claims, key) != value:
            return (
                f"sent spans whose {key} is not the one that it was started with."
                " Name its deployment with --deployment, or send with a token."
            )
    return None


def _describe(sender: LocalSender) -> str:
    name = "tap" if isinstance(sender, TapProcess) else f"{sender.kind.name} engine"
    pod = f" in the pod {sender.place['pod']}" if "pod" in sender.place else ""
    return f"The {name} with pid {sender.root.pid}{pod}"
