"""Scrapes a simulated engine process, each second as the agent does, or at a Prometheus's interval."""

from collections.abc import Iterator, Sequence

from tailgauge.simulator.engine import SimulatedEngine, StepTotals, add_totals
from tailgauge.simulator.spec import NodeSpec
from tailgauge.simulator.telemetry.engine_metrics import read_counters, read_gauges, read_histograms
from tailgauge.simulator.telemetry.readings import EngineProcess, RankWork, TrueReading
from tailgauge.simulator.telemetry.scrapes import ScrapeSchedule
from tailgauge_agent.shared.protocol import LATENCY_INTERVAL_MS


class SimulatedEndpoint:
    """The metrics of one engine process. What it has counted since its last scrape is lost when it ends."""

    def __init__(
        self, spec: NodeSpec, process: EngineProcess, engines: Sequence[SimulatedEngine], seed: str
    ) -> None:
        self._spec = spec
        self._process = process
        self._engines = engines
        self._schedule = None
        if scrapes := spec.prometheus:
            self._schedule = ScrapeSchedule(scrapes.interval_seconds, scrapes.missed_ratio, f"engine:{seed}")
        self._has_been_scraped = False
        self._unsent_seconds: list[Sequence[RankWork]] = []  # Those that no histogram's reading has yet.

        model = engines[0].model
        self._labels = {"kind": "vllm", "model": model.name} | process.config_labels | process.replica_labels
        if spec.current_agent:
            self._labels["speculative"] = "true" if model.draft_tokens else "false"
            if spec.hardware.collectives_over == "fabric":
                self._labels["nodes"] = "2"

    def read(self, ranks: Sequence[RankWork], is_stalled: bool) -> list[TrueReading]:
        """Takes one more second of work, and returns the readings that end with it."""
        spec = self._spec
        if not spec.engine_series or spec.head_node:
            return []
        end_unix_seconds = ranks[0].unix_second + 1
        if spec.has_histograms or self._schedule:
            self._unsent_seconds.append(ranks)
        if self._schedule is None:
            is_due = spec.has_histograms and end_unix_seconds * 1000 % LATENCY_INTERVAL_MS == 0
            return list(self._scrape([ranks], self._take_unsent_seconds() if is_due else [], is_stalled))
        if not self._schedule.draw(end_unix_seconds):
            return []
        seconds = self._take_unsent_seconds()
        if not self._has_been_scraped:
            self._has_been_scraped = True
            return []  # A counter's increase takes two scrapes.
        return list(self._scrape(seconds, seconds if spec.has_histograms else [], is_stalled))

    def _take_unsent_seconds(self) -> list[Sequence[RankWork]]:
        seconds, self._unsent_seconds = self._unsent_seconds, []
        return seconds

    def _scrape(
        self,
        counter_seconds: Sequence[Sequence[RankWork]],
        histogram_seconds: Sequence[Sequence[RankWork]],
        is_stalled: bool,
    ) -> Iterator[TrueReading]:
        """Yields the readings of each data-parallel rank, or of all together if they are not told apart."""
        spec = self._spec
        all_ranks = range(len(self._engines))
        for ranks in [[rank] for rank in all_ranks] if spec.labels_ranks else [list(all_ranks)]:
            engines = [self._engines[rank] for rank in ranks]
            has_drafts = bool(engines[0].model.draft_tokens)
            values = read_gauges(spec, engines, is_stalled)
            values |= read_counters(spec, _add_up(counter_seconds, ranks), len(counter_seconds), has_drafts)
            reading = TrueReading(
                "engine", self._process.series_id, self._labels, values, len(counter_seconds)
            )
            if spec.labels_ranks:
                labels = self._labels | {"rank": str(ranks[0])}
                reading = reading._replace(id=f"{reading.id}/{ranks[0]}", labels=labels)
            yield reading
            if histogram_seconds:
                yield from read_histograms(reading, _add_up(histogram_seconds, ranks), len(histogram_seconds))


def _add_up(seconds: Sequence[Sequence[RankWork]], ranks: Sequence[int]) -> StepTotals:
    return add_totals([second[rank].totals for second in seconds for rank in ranks])
