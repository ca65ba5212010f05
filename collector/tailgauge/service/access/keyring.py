"""The tokens in force, kept in memory so that a request does not wait for the database."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tailgauge.model.access import Holder, TokenRole, digest_of, new_secret
from tailgauge.store.database import Database
from tailgauge.store.tokens import load_holders
from tailgauge_agent.credentials import NoTokenError
from tailgauge_agent.errors import UnavailableError

log = logging.getLogger(__name__)

TRUSTED_SECONDS = 5  # The longest that a revoked token can pass.
_REFRESH_SECONDS = 1


class Keyring:
    def __init__(self, database: Database, clock_seconds: Callable[[], float] = time.monotonic) -> None:
        self._database, self._clock_seconds = database, clock_seconds
        self._stored: dict[bytes, Holder] = {}
        self._own: dict[bytes, Holder] = {}
        self._read_at = self._failed_at = -math.inf
        self._reading = threading.Lock()

    def issue_own(self, name: str, role: TokenRole) -> str:
        """For a program that this process starts. It is never stored, and ends with the process."""
        secret = new_secret()
        self._own[digest_of(secret)] = Holder(name=name, role=role)
        return secret

    def at_hand(self, secret: str, within_seconds: float = TRUSTED_SECONDS) -> Holder | None:
        """It never waits. None is no verdict."""
        digest, is_fresh = digest_of(secret), self._clock_seconds() - self._read_at < within_seconds
        return self._own.get(digest) or (self._stored.get(digest) if is_fresh else None)

    def holder_of(self, secret: str) -> Holder:
        """A token is called unknown only on the database's word, since senders drop data on a 401."""
        if not secret:
            raise NoTokenError("a token is needed, as `Authorization: Bearer TOKEN`")
        if holder := self.at_hand(secret):
            return holder
        self._refresh()
        if holder := self._stored.get(digest_of(secret)):
            return holder
        raise NoTokenError("the token is unknown or revoked")

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            with suppress(UnavailableError):
                self._refresh()
            stop.wait(_REFRESH_SECONDS)

    def _refresh(self) -> None:
        """Those who wait share one query and its outcome, so wrong tokens hold one connection at most."""
        asked_at = self._clock_seconds()
        with self._reading:
            if self._read_at > asked_at:
                return
            if self._failed_at <= asked_at:
                began_at = self._clock_seconds()
                try:
                    with self._database.transaction() as connection:
                        self._stored = load_holders(connection)
                    self._read_at = began_at
                    return
                except UnavailableError as error:
                    if self._failed_at <= self._read_at:
                        log.warning("tokens cannot be checked: %s", error)
                    self._failed_at = self._clock_seconds()
        # The cause names the database's host, which is not for strangers.
        raise UnavailableError("cannot use the database, so the token cannot be checked")
