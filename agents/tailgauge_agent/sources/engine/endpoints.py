"""Finds each engine's Prometheus endpoint, scrapes it, and turns the scrapes into readings."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from tailgauge_agent.shared.daemon import format_host_port
from tailgauge_agent.shared.engines.identity import build_identity_labels
from tailgauge_agent.shared.engines.metrics import EngineMetricsConverter, LatencyConverter
from tailgauge_agent.shared.engines.registry import ALL_SERIES
from tailgauge_agent.shared.engines.series import (
    ENGINE_SERIES_NAMES,
    RATE_COUNTERS,
    ScrapedSample,
    drop_series,
    split_by_rank,
)
from tailgauge_agent.shared.engines.spec import EngineSpec
from tailgauge_agent.shared.engines.vllm import CACHE_INFO_SERIES
from tailgauge_agent.shared.protocol import (
    LABELS_BY_SCOPE,
    LATENCY_INTERVAL_MS,
    LATENCY_SCOPE,
    Reading,
    build_latency_id,
    drop_out_of_range,
)
from tailgauge_agent.sources.engine.binding import EngineBinder
from tailgauge_agent.sources.engine.command_line import find_flag_value, read_flags
from tailgauge_agent.sources.engine.discovery import RunningEngine
from tailgauge_agent.sources.host import sockets
from tailgauge_agent.sources.host.procfs import Procfs
from tailgauge_agent.sources.prometheus import NoResponseError, PrometheusScraper, ScrapeError

# How long to wait before trying again, after a failed scrape and after a failed request for the version.
_SCRAPE_RETRY_SECONDS = 5
_VERSION_RETRY_SECONDS = 30
_MAX_COVERED_MS = 3_600_000  # The collector accepts no longer sample.
_SUM_DECIMALS = 6
_MAX_ADDRESSES = 16  # So many fit in a label.
_TTFT_COUNTS = RATE_COUNTERS["first_tokens_per_second"]

# The keys of `EngineEndpoint.problems`, which `doctor` shows as what is missing.
_METRICS_PROBLEM = "engine state"
_CONFIG_PROBLEM = "config"


class _Scrape(NamedTuple):
    """One successful scrape."""

    samples_by_rank: dict[str | None, list[ScrapedSample]]
    time_unix_ms: int
    monotonic_seconds: float


class EngineEndpoint:
    """The Prometheus endpoint of one running engine. With a `binder`, an engine without a name gets one."""

    def __init__(self, engine: RunningEngine, procfs: Procfs, binder: EngineBinder | None = None) -> None:
        self.problems: dict[str, str] = {}  # What cannot be read, and why.
        # None until the endpoint is found, and after a failure.
        self.scraper: PrometheusScraper | None = None
        self.identity: dict[str, str] = {}  # Labels such as `model`, `config` and `speculative`.
        self._address_labels: dict[str, str] = {}
        self._engine = engine
        self._binder = binder
        self._flags = read_flags(engine.arguments or ())
        self._procfs = procfs
        self._converters_by_rank: defaultdict[str | None, EngineMetricsConverter] = defaultdict(
            EngineMetricsConverter
        )
        self._latency_converters_by_rank: defaultdict[str | None, LatencyConverter] = defaultdict(
            LatencyConverter
        )
        self._last_scrape: _Scrape | None = None
        self._last_latency_scrape: _Scrape | None = None  # The histograms have been sent up to this one.
        self._has_missed_scrapes = False
        # These times are on the monotonic clock.
        self._next_scrape_seconds = 0.0
        self._next_identify_seconds = 0.0

    def read(self, interval_ms: int) -> list[Reading]:
        """Scrapes the engine, and returns its reading, or one for each of several data-parallel ranks.

        Every few seconds it adds those of its histograms. After a failure it returns none for a while, and
        `problems` says why. The requests that ended meanwhile are counted once the engine responds again.
        """
        if time.monotonic() < self._next_scrape_seconds:
            return []
        try:
            scrape = self._scrape()
        except ScrapeError as error:
            self._back_off(error)
            return self.read_latencies()

        readings: list[Reading] = []
        previous, self._last_scrape = self._last_scrape, scrape
        # Another engine's slow response can delay this scrape, which then covers several intervals.
        elapsed_ms = _measure_covered_ms(previous or scrape, scrape)
        covered_ms = interval_ms * max(round(elapsed_ms / interval_ms), 1)
        if self._has_missed_scrapes:
            readings += self._read_missed_outcomes(
                scrape, max(covered_ms - interval_ms, interval_ms), interval_ms
            )
            covered_ms = interval_ms
            self._has_missed_scrapes = False
        for rank in self._converters_by_rank.keys() - scrape.samples_by_rank.keys():
            del self._converters_by_rank[rank]
        for rank, samples in scrape.samples_by_rank.items():
            values = self._converters_by_rank[rank].convert(samples, scrape.monotonic_seconds)
            readings.append(self._build_reading(rank, scrape.time_unix_ms, covered_ms, values))

        last_sent = self._last_latency_scrape
        if (
            not last_sent
            or last_sent.time_unix_ms // LATENCY_INTERVAL_MS != scrape.time_unix_ms // LATENCY_INTERVAL_MS
        ):
            readings += self.read_latencies()
        return readings

    def read_latencies(self) -> list[Reading]:
        """Returns what the histograms had gained by the last scrape, and has not been returned before."""
        scrape, previous = self._last_scrape, self._last_latency_scrape
        if scrape is None or scrape is previous:
            return []
        self._last_latency_scrape = scrape
        covered_ms = _measure_covered_ms(previous or scrape, scrape)
        readings = []
        for rank, samples in scrape.samples_by_rank.items():
            engine = self._build_reading(rank, scrape.time_unix_ms, LATENCY_INTERVAL_MS, {})
            engine_labels = {
                name: text for name, text in engine.labels.items() if name in LABELS_BY_SCOPE[LATENCY_SCOPE]
            }
            for labels, values in self._latency_converters_by_rank[rank].convert(samples):
                rounded_values = values | {"sum_seconds": round(values["sum_seconds"], _SUM_DECIMALS)}
                readings.append(
                    engine._replace(
                        scope=LATENCY_SCOPE,
                        id=build_latency_id(engine.id, labels["metric"], labels["edges_seconds"]),
                        labels=labels | engine_labels,
                        values=rounded_values,
                        covered_ms=covered_ms,
                    )
                )
        return readings

    def close(self) -> None:
        if self.scraper:
            self.scraper.close()
        self.scraper = None

    def _scrape(self) -> _Scrape:
        """Fetches the metrics, and finds out what the engine runs if that is still unknown."""
        if self.scraper is None:
            url = self._engine.metrics_url or self._find_url()
            self.scraper = PrometheusScraper(url, {*ENGINE_SERIES_NAMES, CACHE_INFO_SERIES})
            self._address_labels = self._build_address_labels(url)
        samples = self.scraper.scrape()
        if not samples:
            raise ScrapeError(f"{self.scraper.url} has none of the series that tailgauge reads")
        now_seconds = time.monotonic()
        time_unix_ms = time.time_ns() // 10**6
        self.problems.pop(_METRICS_PROBLEM, None)
        if now_seconds >= self._next_identify_seconds:
            self._identify(self.scraper, samples)
        # SGLang has no series of a latency until its first request.
        has_latencies = self._engine.kind.series.ttft_histograms or any(
            sample.name in _TTFT_COUNTS for sample in samples
        )
        if self._binder and has_latencies:
            self._binder.derive_names(self._engine, self.identity.get("model"))
        if misleading_series := self._list_misleading_series(samples):
            samples = drop_series(samples, misleading_series)
        return _Scrape(split_by_rank(samples), time_unix_ms, now_seconds)

    def _read_missed_outcomes(self, scrape: _Scrape, missed_ms: int, interval_ms: int) -> Iterator[Reading]:
        """Yields readings of how requests ended in the time without scrapes, which is when many may fail."""
        for rank, samples in scrape.samples_by_rank.items():
            if counts := self._converters_by_rank[rank].count_missed_outcomes(samples):
                rates = {outcome: count * 1000 / missed_ms for outcome, count in counts.items()}
                yield self._build_reading(rank, scrape.time_unix_ms - interval_ms, missed_ms, rates)

    def _build_reading(
        self, rank: str | None, time_unix_ms: int, interval_ms: int, values: Mapping[str, float]
    ) -> Reading:
        engine = self._engine
        series_id = engine.root_process.id
        labels = {"kind": engine.kind.name} | self.identity | engine.container_labels | engine.labels
        if "pod" not in labels:
            labels |= self._address_labels
        if engine.node_count:
            labels["nodes"] = str(engine.node_count)
        if rank is not None:
            series_id = f"{series_id}/{rank}"
            labels["rank"] = rank
        values = drop_out_of_range(values, self.problems)
        return Reading("engine", series_id, labels, time_unix_ms, interval_ms, values)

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
        """Records why a scrape failed, and pauses before the next."""
        reason = str(error)
        engine_responded = self.scraper is not None and not isinstance(error, NoResponseError)
        if engine_responded and self._engine.kind.metrics_hint:
            reason = f"{reason}; {self._engine.kind.metrics_hint}"
        self.problems = {_METRICS_PROBLEM: reason}
        self.close()
        self._has_missed_scrapes = True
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
                # A `config` that lacks the version would differ from its sibling replicas', so it may wait.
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

    def _build_address_labels(self, url: str) -> dict[str, str]:
        """Returns where a Prometheus may scrape the engine, so that the collector can match the two."""
        root_pid = self._engine.root_process.pid
        addresses = [
            str(address)
            for pid in (root_pid, "self")
            for address in sorted(sockets.read_local_addresses(self._procfs, pid))
        ]
        labels = {"addresses": " ".join(list(dict.fromkeys(addresses))[:_MAX_ADDRESSES])}
        if sockets.is_in_agent_network(self._procfs, root_pid):
            labels["port"] = str(urlsplit(url).port or "")
        else:
            labels["published_port"] = self._find_published_port(url) or ""
        return {name: value for name, value in labels.items() if value}

    def _find_published_port(self, url: str) -> str | None:
        """Returns the host's port that Docker forwards to a container's URL, as its proxy's flags show it."""
        target = urlsplit(url)
        for pid in self._procfs.list_numeric_entries():
            # Only such a command line is read, since that of a process that is stuck in a driver blocks.
            if (process := self._procfs.read_process(pid)) and process.name == "docker-proxy":
                arguments = self._procfs.read_arguments(pid)
                address, port, host_port = (
                    find_flag_value(arguments, [flag])
                    for flag in ("-container-ip", "-container-port", "-host-port")
                )
                if (address, port) == (target.hostname, str(target.port)):
                    return host_port
        return None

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


def _measure_covered_ms(previous: _Scrape, scrape: _Scrape) -> int:
    """Returns the time between two scrapes, within what one sample may cover."""
    elapsed_ms = round((scrape.monotonic_seconds - previous.monotonic_seconds) * 1000)
    return min(max(elapsed_ms, 1), _MAX_COVERED_MS)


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

    def __init__(
        self, procfs: Procfs, binder: EngineBinder, interval_ms: int, emit: Callable[[Reading], None]
    ) -> None:
        self.endpoints: dict[RunningEngine, EngineEndpoint] = {}
        self._procfs = procfs
        self._interval_ms = interval_ms
        self._emit = emit
        self._binder = binder

    def sample(self, engines: Sequence[RunningEngine]) -> None:
        """Scrapes each of these engines once, and closes the endpoints of engines that have ended."""
        previous_endpoints = self.endpoints
        self.endpoints = {
            engine: previous_endpoints.get(engine) or EngineEndpoint(engine, self._procfs, self._binder)
            for engine in engines
            if not engine.is_worker  # Its metrics are on its head's page.
        }
        for engine in previous_endpoints.keys() - self.endpoints.keys():
            previous_endpoints[engine].close()
            self._emit_all(previous_endpoints[engine].read_latencies())
        for endpoint in self.endpoints.values():
            self._emit_all(endpoint.read(self._interval_ms))

    def flush(self) -> None:
        """Emits the counts of the histograms that are still held back. Call it after the last sample."""
        for endpoint in self.endpoints.values():
            self._emit_all(endpoint.read_latencies())

    def _emit_all(self, readings: Sequence[Reading]) -> None:
        for reading in readings:
            self._emit(reading)
