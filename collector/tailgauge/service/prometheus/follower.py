"""Keeps reading each `[[prometheus]]` of the config file into the database.

A reading stores its samples first, and only then how far it has got. The next one starts a little before
that. Storing the same time again replaces it, so neither a crash nor two collectors at once can leave a gap
or count anything twice. Collectors take turns through the database, and any of them can read any source.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from tailgauge.model.config import FOLLOW_INTERVAL_US, CollectorConfig, FollowedPrometheus
from tailgauge.model.prometheus import PrometheusSource
from tailgauge.model.telemetry.renames import select_engines
from tailgauge.model.telemetry.replicas import Replica, make_engine_replica
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, TimeRange, floor_to
from tailgauge.readers.prometheus.batches import build_batches
from tailgauge.service.prometheus.client import PrometheusClient
from tailgauge.service.prometheus.history import HistoryReader, Page
from tailgauge.service.telemetry.ingest import Ingest
from tailgauge.store.db.database import Database
from tailgauge.store.prometheus import sources
from tailgauge.store.prometheus.sources import SourceProgress
from tailgauge_agent.shared.errors import TailgaugeError, UnavailableError

log = logging.getLogger(__name__)

# One reading advances by at most this much, so that catching up can be interrupted and shared.
_MAX_ADVANCE_US = 2 * HOUR_US
# If a collector dies while it reads, another may take over after this long.
_TURN_US = 45 * SECOND_US
# Samples can arrive late, as by remote write. Each reading repeats the end of the one before, and once in
# each of these periods it reaches further back. A sender's write-ahead log holds about two hours.
_OVERLAP_US = 2 * MINUTE_US
_LOOKBACKS_BY_PERIOD_US = {5 * MINUTE_US: 15 * MINUTE_US, HOUR_US: 3 * HOUR_US}
_MAX_LOOKBACK_US = max(_LOOKBACKS_BY_PERIOD_US.values())
# While it catches up, it rests for this multiple of the time that it has worked, when ingest is saturated.
_REST_FACTOR_UNDER_PRESSURE = 10


class PrometheusFollower:
    """Reads the sources that the config has at the moment. Each has a thread, so none holds up another."""

    def __init__(
        self,
        database: Database,
        ingest: Ingest,
        get_config: Callable[[], CollectorConfig],
        clock_us: Callable[[], int],
    ) -> None:
        self._database = database
        self._ingest = ingest
        self._get_config = get_config
        self._clock_us = clock_us
        self._stop = threading.Event()
        self._threads: dict[str, threading.Thread] = {}  # This and the next two are by the source's name.
        self._readers: dict[str, tuple[PrometheusClient, HistoryReader]] = {}
        self._last_problems: dict[str, list[str]] = {}

    def start_readings(self, now_us: int) -> None:
        """Starts a thread for each source that is not being read. It ends at once unless a reading is due."""
        servers = {server.name: server for server in self._get_config().prometheus_servers}
        self._threads = {name: thread for name, thread in self._threads.items() if thread.is_alive()}
        for name in self._readers.keys() - servers.keys() - self._threads.keys():
            self._readers.pop(name)[0].close()
        for name in servers.keys() - self._threads.keys():
            self._threads[name] = threading.Thread(target=self._catch_up, args=(servers[name],), daemon=True)
            self._threads[name].start()

    def close(self) -> None:
        """Ends the readings, without waiting for them."""
        self._stop.set()
        for client, _ in list(self._readers.values()):
            client.close()

    def _catch_up(self, server: FollowedPrometheus) -> None:
        with suppress(UnavailableError):  # The database is away, which the other tasks report.
            while not self._stop.is_set() and server in self._get_config().prometheus_servers:
                began = time.monotonic()
                if self.read_once(server):
                    return
                pressure = self._ingest.admission.get_saturation_ratio() ** 3
                self._stop.wait(_REST_FACTOR_UNDER_PRESSURE * pressure * (time.monotonic() - began))

    def read_once(self, server: FollowedPrometheus) -> bool:
        """Does the source's next reading if it is due. Returns False if another should follow at once."""
        now_us = self._clock_us()
        latest_us = floor_to(now_us - server.delay_us, SECOND_US)
        start_us = floor_to(
            min(now_us - round(server.since_seconds * SECOND_US), latest_us - _OVERLAP_US), MINUTE_US
        )
        initial = SourceProgress(
            server.name, server.digest, server.delay_us // 1000, start_us, start_us, now_us
        )
        with self._database.transaction() as connection:
            progress = sources.claim_source(connection, initial, now_us, now_us + _TURN_US)
        if not progress:
            return True

        time_range = _choose_range(progress, latest_us)
        is_caught_up = time_range.end_us == latest_us
        error = None
        try:
            current_engines = set()
            for page in self._read_pages(server, time_range):
                self._store_page(server.name, page)
                current_engines |= _list_engines(page, time_range.end_us - _OVERLAP_US)
                progress = _advance(progress, page)._replace(next_read_us=self._clock_us() + _TURN_US)
                self._save(progress)
            progress = progress._replace(engines=len(current_engines))
            if is_caught_up and not current_engines:
                error = _describe_missing_engines(server.source)
        except TailgaugeError as failure:
            error = str(failure)
        except Exception as failure:
            error = f"its data could not be read ({type(failure).__name__}); the collector's log has more"
            if error != progress.error and not self._stop.is_set():
                log.exception("reading the Prometheus %r failed", server.name)
        if self._stop.is_set():
            self._save(progress._replace(next_read_us=now_us))
            return True

        if error != progress.error:
            log.warning("the Prometheus %r %s", server.name, f"fails: {error}" if error else "works again")
        is_done = is_caught_up or bool(error)
        self._save(
            progress._replace(
                next_read_us=now_us + FOLLOW_INTERVAL_US if is_done else now_us,
                error=error,
                failing_since_us=(progress.failing_since_us or now_us) if error else None,
            )
        )
        return is_done

    def _read_pages(self, server: FollowedPrometheus, time_range: TimeRange) -> Iterator[Page]:
        """Reads with the source's reader, which is replaced when its settings or its secrets change."""
        if server.name in self._readers and self._readers[server.name][0].source != server.source:
            self._readers.pop(server.name)[0].close()
        if server.name not in self._readers:
            client = PrometheusClient(server.source)
            self._readers[server.name] = (client, HistoryReader(client))
        return self._readers[server.name][1].read(time_range)

    def _store_page(self, name: str, page: Page) -> None:
        """Stores a page as `tailgauge import` would, so that either finds nothing new after the other."""
        for batch in build_batches(page.series):
            problems = self._ingest.accept_samples(batch, is_followed=True).problems
            if problems and problems != self._last_problems.get(name):
                log.warning("the Prometheus %r: %s", name, "; ".join(problems))
                self._last_problems[name] = problems

    def _save(self, progress: SourceProgress) -> None:
        with self._database.transaction() as connection:
            sources.save_progress(connection, progress)


def _choose_range(progress: SourceProgress, latest_us: int) -> TimeRange:
    """Returns what to read next, given the latest time that may be read."""
    read_until_us = min(progress.read_until_us, latest_us)  # The clock may have been set back.
    end_us = min(read_until_us + _MAX_ADVANCE_US, latest_us)
    lookbacks_us = [_OVERLAP_US]
    if end_us == latest_us:
        lookbacks_us += [
            lookback_us
            for period_us, lookback_us in _LOOKBACKS_BY_PERIOD_US.items()
            if end_us // period_us != read_until_us // period_us
        ]
        # If all engines have stopped, the more likely cause is that their samples are held up.
        if progress.last_sample_us:
            lookbacks_us.append(min(read_until_us - progress.last_sample_us, _MAX_LOOKBACK_US))
    return TimeRange(min(max(read_until_us - max(lookbacks_us), progress.read_from_us), end_us), end_us)


def _advance(progress: SourceProgress, page: Page) -> SourceProgress:
    """Returns the progress once a page is stored."""
    ends_us = [engine.time_range.end_us for engine in select_engines(page.series)]
    return progress._replace(
        read_until_us=max(progress.read_until_us, page.time_range.end_us),
        last_sample_us=max([progress.last_sample_us or 0, *ends_us]) or None,
    )


def _list_engines(page: Page, since_us: int) -> set[Replica]:
    """Returns the engines that have samples after a time."""
    return {
        make_engine_replica(engine.key.node, engine.labels)
        for engine in select_engines(page.series)
        if engine.time_range.end_us > since_us
    }


def _describe_missing_engines(source: PrometheusSource) -> str:
    selection = f" with {source.selector}" if source.selector else ""
    return (
        f"it has no current series of vLLM, SGLang or TensorRT-LLM{selection}; check that it scrapes the"
        " engines' /metrics, and raise its delay if their samples reach it late"
    )
