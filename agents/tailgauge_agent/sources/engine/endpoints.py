"""Finds each engine's Prometheus endpoint, scrapes it, and turns the scrapes into readings."""

import json
import math
import time
from collections.abc import Callable, Sequence

from tailgauge_agent.shared.daemon import format_host_port
from tailgauge_agent.shared.engines.identity import build_identity_labels
from tailgauge_agent.shared.engines.metrics import EngineMetricsConverter
from tailgauge_agent.shared.engines.registry import ALL_SERIES
from tailgauge_agent.shared.engines.series import (
    ENGINE_SERIES_NAMES,
    ScrapedSample,
    drop_series,
    split_by_rank,
)
from tailgauge_agent.shared.engines.spec import EngineSpec
from tailgauge_agent.shared.engines.vllm import CACHE_INFO_SERIES
from tailgauge_agent.shared.protocol import Reading, drop_out_of_range
from tailgauge_agent.sources.engine.command_line import read_flags
from tailgauge_agent.sources.engine.discovery import RunningEngine
from tailgauge_agent.sources.host import sockets
from tailgauge_agent.sources.host.procfs import Procfs
from tailgauge_agent.sources.prometheus import NoResponseError, PrometheusScraper, ScrapeError

# How long to wait before trying again, after a failed scrape and after a failed request for the version.
_SCRAPE_RETRY_SECONDS = 5
_VERSION_RETRY_SECONDS = 30

# The keys of `EngineEndpoint.problems`, which `doctor` shows as what is missing.
_METRICS_PROBLEM = "engine state"
_CONFIG_PROBLEM = "config"


class EngineEndpoint:
    """The Prometheus endpoint of one running engine."""

    def __init__(self, engine: RunningEngine, procfs: Procfs) -> None:
        self.problems: dict[str, str] = {}  # What cannot be read, and why.
        # None until the endpoint is found, and after a failure.
        self.scraper: PrometheusScraper | None = None
        self.identity: dict[str, str] = {}  # The labels `model`, `config` and `speculative`.
        self._engine = engine
        self._flags = read_flags(engine.arguments or ())
        self._procfs = procfs
        self._converters_by_rank: dict[str | None, EngineMetricsConverter] = {}
        # These times are on the monotonic clock.
        self._next_scrape_seconds = 0.0
        self._next_identify_seconds = 0.0
        self._last_scrape_seconds: float | None = None

    def read(self, interval_ms: int) -> list[Reading]:
        """Scrapes the engine, and returns its reading, or one for each of several data-parallel ranks.

        After a failure it returns none for a while, and `problems` says why.
        """
        if time.monotonic() < self._next_scrape_seconds:
            return []
        engine = self._engine
        try:
            if self.scraper is None:
                url = engine.metrics_url or self._find_url()
                self.scraper = PrometheusScraper(url, {*ENGINE_SERIES_NAMES, CACHE_INFO_SERIES})
            samples = self.scraper.scrape()
            if not samples:
                raise ScrapeError(f"{self.scraper.url} has none of the series that tailgauge reads")
        except ScrapeError as error:
            self._back_off(error)
            return []

        now_seconds = time.monotonic()
        # Another engine's slow response can delay this scrape, which then covers several intervals.
        elapsed_ms = (now_seconds - (self._last_scrape_seconds or now_seconds)) * 1000
        covered_ms = interval_ms * max(round(elapsed_ms / interval_ms), 1)
        self._last_scrape_seconds = now_seconds
        self.problems.pop(_METRICS_PROBLEM, None)
        time_unix_ms = time.time_ns() // 10**6
        if now_seconds >= self._next_identify_seconds:
            self._identify(self.scraper, samples)
        labels = {"kind": engine.kind.name} | self.identity | engine.container_labels | engine.labels
        if engine.node_count:
            labels["nodes"] = str(engine.node_count)
        reading = Reading("engine", engine.root_process.id, labels, time_unix_ms, covered_ms, {})
        return [
            _label_with_rank(reading._replace(values=values), rank)
            for rank, values in self._convert(samples, now_seconds).items()
        ]

    def close(self) -> None:
        if self.scraper:
            self.scraper.close()
        self.scraper = None

    def _convert(
        self, samples: Sequence[ScrapedSample], now_seconds: float
    ) -> dict[str | None, dict[str, float]]:
        """Returns the metrics of each group that `split_by_rank` makes."""
        samples_by_rank = split_by_rank(drop_series(samples, self._list_misleading_series(samples)))
        self._converters_by_rank = {
            rank: self._converters_by_rank.get(rank) or EngineMetricsConverter() for rank in samples_by_rank
        }
        return {
            rank: drop_out_of_range(converter.convert(samples_by_rank[rank], now_seconds), self.problems)
            for rank, converter in self._converters_by_rank.items()
        }

    def _list_misleading_series(self, samples: Sequence[ScrapedSample]) -> list[str]:
        """Returns the series that read wrong with this engine's settings."""
        list_series = self._engine.kind.list_misleading_series
        if list_series is None:
            return []
        # The gauge also shows speculation that a config file has turned on.
        is_speculative = self.identity.get("speculative") == "true" or any(
            sample.name in ALL_SERIES.tokens_per_step and sample.value >= 1 for sample in samples
        )
        return list_series(self._flags, is_speculative)

    def _back_off(self, error: ScrapeError) -> None:
        """Records why a scrape failed, and starts afresh after a pause."""
        reason = str(error)
        engine_responded = self.scraper is not None and not isinstance(error, NoResponseError)
        if engine_responded and self._engine.kind.metrics_hint:
            reason = f"{reason}; {self._engine.kind.metrics_hint}"
        self.problems = {_METRICS_PROBLEM: reason}
        self.close()
        self._converters_by_rank = {}
        self._last_scrape_seconds = None
        self._next_scrape_seconds = time.monotonic() + _SCRAPE_RETRY_SECONDS

    def _identify(self, scraper: PrometheusScraper, samples: Sequence[ScrapedSample]) -> None:
        """Fills in `identity`. A label is set only once, because a change would look like a redeploy."""
        kind = self._engine.kind
        arguments = self._engine.arguments
        version: str | None = ""
        self._next_identify_seconds = math.inf
        self.problems.pop(_CONFIG_PROBLEM, None)
        if arguments is None:
            self.problems[_CONFIG_PROBLEM] = "its command line does not show the engine's flags"
        elif kind.version_path:
            try:
                version = _fetch_version(scraper, kind.version_path)
            except ScrapeError:
                # A `config` without the version would differ from its sibling replicas', so it must wait.
                self.problems[_CONFIG_PROBLEM] = f"it does not respond at {kind.version_path}"
                self._next_identify_seconds = time.monotonic() + _VERSION_RETRY_SECONDS
                version = None
        labels = build_identity_labels(kind.name, arguments, samples, version)
        self.identity = labels | _build_speculation_label(kind, arguments, samples) | self.identity

    def _find_url(self) -> str:
        """Returns the URL of the engine's metrics, or raises `ScrapeError`. It contacts nothing."""
        listener = self._find_listener()
        host = self._choose_host(listener.address)
        return f"http://{format_host_port(host, listener.port)}{self._engine.kind.metrics_path}"

    def _find_listener(self) -> sockets.TcpSocket:
        """Returns a socket on which the engine itself listens, so that no other program gets scraped."""
        engine = self._engine
        root_pid = engine.root_process.pid
        if not engine.ports:
            raise ScrapeError("it has no Prometheus endpoint that tailgauge knows of")
        open_files = sockets.list_open_files(self._procfs, engine.pids)
        # If the engine's open files are hidden, a listener must be taken on trust. That is safe when the user
        # chose the port or the engine has its own network. A default port on the host may be anybody's.
        trusts_any_listener = not open_files and (
            engine.has_explicit_port or not sockets.is_in_agent_network(self._procfs, root_pid)
        )
        for port in engine.ports:
            for socket in sockets.find_sockets_on_port(self._procfs, root_pid, port):
                if socket.is_listening and (socket.link in open_files or trusts_any_listener):
                    return socket
        ports = " or ".join(map(str, engine.ports))
        raise ScrapeError(f"it is not listening on port {ports}; if it uses another, set metrics_url")

    def _choose_host(self, address: sockets.IpAddress) -> str:
        """Returns the host at which the agent can reach a socket that the engine has bound to `address`."""
        root_pid = self._engine.root_process.pid
        if sockets.is_in_agent_network(self._procfs, root_pid):
            if address.is_unspecified:
                return "::1" if address.version == 6 else "127.0.0.1"
            return str(address)
        if address.is_unspecified:
            if container_address := sockets.find_main_address(self._procfs, root_pid):
                return str(container_address)
        elif not address.is_loopback:
            return str(address)
        raise ScrapeError("it listens only inside its container; set metrics_url")


def _build_speculation_label(
    kind: EngineSpec, arguments: Sequence[str] | None, samples: Sequence[ScrapedSample]
) -> dict[str, str]:
    """Returns the label `speculative`, if the engine's series or flags show whether it decodes that way."""
    flags = read_flags(arguments or ())
    has_drafts = any(sample.name in ALL_SERIES.drafts for sample in samples)
    if has_drafts or any(flag.startswith(kind.speculation_flag_prefixes) for flag in flags):
        return {"speculative": "true"}
    are_all_flags_known = arguments is not None and "--config" not in flags
    return {"speculative": "false"} if kind.speculation_flag_prefixes and are_all_flags_known else {}


def _label_with_rank(reading: Reading, rank: str | None) -> Reading:
    if rank is None:
        return reading
    return reading._replace(id=f"{reading.id}/{rank}", labels={**reading.labels, "rank": rank})


def _fetch_version(scraper: PrometheusScraper, path: str) -> str:
    """Returns the engine's version, or "" if it has no such page. It raises if a retry may help."""
    status, body = scraper.get(path)
    if status >= 500:
        raise ScrapeError(f"{path} responds with HTTP {status}")
    try:
        return str(json.loads(body)["version"])
    except (ValueError, LookupError, TypeError):
        return ""


class EngineMetricsSampler:
    """Scrapes all running engines, and passes each reading to `emit`."""

    def __init__(self, procfs: Procfs, interval_ms: int, emit: Callable[[Reading], None]) -> None:
        self.endpoints: dict[RunningEngine, EngineEndpoint] = {}
        self._procfs = procfs
        self._interval_ms = interval_ms
        self._emit = emit

    def sample(self, engines: Sequence[RunningEngine]) -> None:
        """Scrapes each of these engines once, and closes the endpoints of engines that have ended."""
        previous_endpoints = self.endpoints
        self.endpoints = {
            engine: previous_endpoints.get(engine) or EngineEndpoint(engine, self._procfs)
            for engine in engines
            if not engine.is_worker  # Its metrics are on its head's page.
        }
        for engine in previous_endpoints.keys() - self.endpoints.keys():
            previous_endpoints[engine].close()
        for endpoint in self.endpoints.values():
            for reading in endpoint.read(self._interval_ms):
                self._emit(reading)
