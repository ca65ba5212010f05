"""Finds each engine's Prometheus endpoint and reads it."""

import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from tailgauge_agent.protocol import Reading, keep_possible
from tailgauge_agent.serving import authority
from tailgauge_agent.sources import sockets
from tailgauge_agent.sources.discovery import Engine
from tailgauge_agent.sources.engine_identity import CACHE_INFO, identity_labels
from tailgauge_agent.sources.engine_state import NAMES, EngineState
from tailgauge_agent.sources.procfs import Procfs
from tailgauge_agent.sources.prometheus import NoAnswerError, Sample, ScrapeError, Scraper

_RETRY_SECONDS = 5
_VERSION_RETRY_SECONDS = 30


class Endpoint:
    def __init__(self, engine: Engine, procfs: Procfs) -> None:
        self.problems: dict[str, str] = {}
        self.scraper: Scraper | None = None
        self.identity: dict[str, str] = {}
        self._engine, self._procfs = engine, procfs
        self._state = EngineState()
        self._retry_at = 0.0
        self._identify_at = 0.0
        self._read_at: float | None = None

    def read(self, interval_ms: int) -> Reading | None:
        engine = self._engine
        if time.monotonic() < self._retry_at:
            return None
        try:
            self.scraper = self.scraper or Scraper(
                engine.metrics_url or self._find_url(), {*NAMES, CACHE_INFO}
            )
            if not (samples := self.scraper.scrape()):
                raise ScrapeError(f"{self.scraper.url} has none of the series that we know")
        except ScrapeError as error:
            answered = self.scraper is not None and not isinstance(error, NoAnswerError)
            hint = f"; {engine.kind.metrics_hint}" if answered and engine.kind.metrics_hint else ""
            self.problems = {"engine state": f"{error}{hint}"}
            self.close()
            self._state, self._read_at = EngineState(), None
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return None
        now = time.monotonic()
        # Another engine's slow answer can delay this one.
        covered_ms = interval_ms * max(round((now - (self._read_at or now)) * 1000 / interval_ms), 1)
        self._read_at = now
        self.problems.pop("engine state", None)
        values = keep_possible(self._state.read(samples, now), self.problems)
        time_unix_ms = time.time_ns() // 10**6
        if now >= self._identify_at:
            self._identify(self.scraper, samples)
        labels = {"kind": engine.kind.name} | self.identity | engine.place | engine.labels
        return Reading("engine", engine.root.id, labels, time_unix_ms, covered_ms, values)

    def close(self) -> None:
        if self.scraper:
            self.scraper.close()
        self.scraper = None

    def _identify(self, scraper: Scraper, samples: Sequence[Sample]) -> None:
        """A label is set once: one that changed in a process's life would look like a redeploy."""
        kind, arguments = self._engine.kind, self._engine.arguments
        version: str | None = ""
        self._identify_at = math.inf
        self.problems.pop("config", None)
        if arguments is None:
            self.problems["config"] = "its command line does not show the engine's flags"
        elif kind.version_path:
            try:
                version = _version(scraper, kind.version_path)
            except ScrapeError:
                # A digest without the version would differ from its twins', so there is none yet.
                self.problems["config"] = f"it does not answer at {kind.version_path}"
                self._identify_at, version = time.monotonic() + _VERSION_RETRY_SECONDS, None
        self.identity = identity_labels(kind.name, arguments, samples, version) | self.identity

    def _find_url(self) -> str:
        """Only a port that the engine itself listens on is ever contacted."""
        engine, procfs, pid = self._engine, self._procfs, self._engine.root.pid
        if not engine.ports:
            raise ScrapeError("it has no Prometheus endpoint that we know of")
        held = sockets.open_files(procfs, engine.pids)
        # Where its sockets cannot be seen, a default port on the host may be anybody's.
        unverified_is_fine = not held and (engine.port_given or not sockets.shares_our_network(procfs, pid))
        on_ports = (one for port in engine.ports for one in sockets.sockets_on(procfs, pid, port))
        listeners = [one for one in on_ports if one.listening and (one.link in held or unverified_is_fine)]
        if not listeners:
            ports = " or ".join(map(str, engine.ports))
            raise ScrapeError(f"it is not listening on port {ports}; if it uses another, set metrics_url")
        address, port = listeners[0].address, listeners[0].port
        if sockets.shares_our_network(procfs, pid):
            host = (
                ("::1" if address.version == 6 else "127.0.0.1") if address.is_unspecified else str(address)
            )
        elif not address.is_unspecified and not address.is_loopback:
            host = str(address)
        elif address.is_unspecified and (main := sockets.main_address(procfs, pid)):
            host = str(main)
        else:
            raise ScrapeError("it listens only inside its container; set metrics_url")
        return f"http://{authority(host, port)}{engine.kind.metrics_path}"


def _version(scraper: Scraper, path: str) -> str:
    """Empty if the server has no such page. Raises if it may yet tell."""
    status, body = scraper.get(path)
    if status >= 500:
        raise ScrapeError(f"{path} answers HTTP {status}")
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["version"])
    return ""


class Endpoints:
    def __init__(self, procfs: Procfs, interval_ms: int, emit: Callable[[Reading], None]) -> None:
        self.by_engine: dict[Engine, Endpoint] = {}
        self._procfs, self._interval_ms, self._emit = procfs, interval_ms, emit

    def read(self, engines: Sequence[Engine]) -> None:
        old = self.by_engine
        self.by_engine = {engine: old.get(engine) or Endpoint(engine, self._procfs) for engine in engines}
        for engine in old.keys() - self.by_engine.keys():
            old[engine].close()
        for endpoint in self.by_engine.values():
            if reading := endpoint.read(self._interval_ms):
                self._emit(reading)
