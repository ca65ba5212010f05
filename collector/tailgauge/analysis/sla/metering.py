"""What a node's engines and GPUs counted, by deployment and minute: requests for coverage, and energy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.grid import accumulated, first_known
from tailgauge.analysis.owners import Owners
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.ledger import Meter
from tailgauge.model.requests import Replica, Viewpoint
from tailgauge.model.samples import Series
from tailgauge.model.times import MINUTE_US, SECOND_US, Range

_WHOLE_MINUTE_SECONDS = 55  # With less, a minute's counts cannot be held against its spans.


class Spans(NamedTuple):
    """A replica's, by minute. One that might be on several nodes is shared out between them."""

    requests: Floats
    output_tokens: Floats


def meter_minutes(
    span: Range, node_series: Sequence[Series], served: Mapping[Replica, Spans]
) -> Iterator[tuple[int, str, Meter]]:
    engines, gpus = _by_deployment(node_series, [one for one in served if one.is_diagnosed])
    minutes = _Minutes(span)
    for deployment in sorted({*engines, *gpus}):
        views: dict[Viewpoint, Floats] = {}
        for replica, spans in served.items():
            if replica.deployment == deployment and not replica.is_joined:
                views[replica.viewpoint] = views.get(replica.viewpoint, 0) + np.array(spans)
        # The fullest view's, so that a gateway's spans can stand in for an engine that sends none.
        requests, span_tokens = np.max([np.array([minutes.zeros()] * 2), *views.values()], axis=0)
        own_engines = engines.get(deployment, [])
        finished = minutes.added(own_engines, "requests_finished_per_second")
        # Sampled traces would make tokens look dearer than they are.
        tokens = first_known(minutes.added(own_engines, "output_tokens_per_second"), span_tokens)
        gpu_seconds, joules = minutes.zeros(), minutes.zeros()
        for gpu in gpus.get(deployment, []):
            sharers = sum(gpu in others for others in gpus.values())
            heard = minutes.heard_seconds(gpu)
            gpu_seconds += heard / sharers
            joules += np.where(heard > 0, minutes.joules(gpu), 0) / sharers
        checked, metered = ~np.isnan(finished), minutes.whole(gpus.get(deployment, []))
        has_energy = metered & ~np.isnan(joules)
        columns = (
            sum((minutes.heard_seconds(engine) for engine in own_engines), minutes.zeros()),
            60.0 * checked,
            np.nan_to_num(finished),
            requests * checked,
            gpu_seconds * metered,
            tokens * metered,
            np.nan_to_num(joules) * has_energy,
            tokens * has_energy,
            span_tokens * metered,
            sum((minutes.unvouched_seconds(engine) for engine in own_engines), minutes.zeros()),
        )
        for number, row in enumerate(np.column_stack(columns).tolist()):
            if any(row):
                yield span.start_us + number * MINUTE_US, deployment, Meter(*row)


def _by_deployment(
    node_series: Sequence[Series], replicas: Sequence[Replica]
) -> tuple[dict[str, list[Series]], dict[str, list[Series]]]:
    """Engines and GPUs. Labels alone decide for a deployment that sent no span."""
    labelled = {one.labels["deployment"] for one in node_series if "deployment" in one.labels}
    engines: dict[str, list[Series]] = {}
    gpus: dict[str, list[Series]] = {}
    claimed: set[Series] = set()
    for replica in [*replicas, *map(Replica, sorted(labelled))]:
        owners, by_label = Owners(replica, node_series), replica not in replicas
        for found, owned in ((engines, owners.engines), (gpus, owners.gpus)):
            known = found.get(replica.deployment, [])
            if new := [one for one in owned if one not in known and not (by_label and one in claimed)]:
                found[replica.deployment] = known + new
            claimed.update([] if by_label else owned)
    return engines, gpus


class _Minutes:
    def __init__(self, span: Range) -> None:
        self._start_us = span.start_us
        self._edges: Floats = np.arange(span.length_us // MINUTE_US + 1, dtype=np.float64) * 60

    def zeros(self) -> Floats:
        return np.zeros(len(self._edges) - 1)

    def heard_seconds(self, series: Series) -> Floats:
        return self._integral(series, np.ones(len(series.samples)))

    def unvouched_seconds(self, engine: Series) -> Floats:
        """The time in which the engine's counters would not explain an absence of spans."""
        finished, tokens, running, waiting = (
            self._values(engine, name)
            for name in (
                "requests_finished_per_second",
                "output_tokens_per_second",
                "requests_running",
                "requests_waiting",
            )
        )
        has_work = (running > 0) | (waiting > 0) | (tokens > 0)
        is_idle = ~has_work & ((finished == 0) | (running == 0) | (tokens == 0))
        is_working_and_counting = (finished > 0) | ((finished == 0) & (tokens > 0))
        return self._integral(engine, 1.0 * ~(is_idle | is_working_and_counting))

    def whole(self, group: Sequence[Series]) -> Mask:
        """Where some of them were heard, and each of those throughout."""
        heard = np.array([self.zeros(), *map(self.heard_seconds, group)])
        return np.asarray(
            (heard > 0).any(axis=0) & ((heard == 0) | (heard >= _WHOLE_MINUTE_SECONDS)).all(axis=0)
        )

    def added(self, group: Sequence[Series], rate: str) -> Floats:
        """The rate's total over them. NaN unless each that was heard gave it throughout."""
        total = np.where(self.whole(group), 0.0, np.nan)
        for series in group:
            values = self._values(series, rate)
            known_seconds = self._integral(series, 1.0 * ~np.isnan(values))
            amount = self._integral(series, np.nan_to_num(values)) * 60 / np.maximum(known_seconds, 1)
            amount[known_seconds < _WHOLE_MINUTE_SECONDS] = np.nan
            total += np.where(self.heard_seconds(series) > 0, amount, 0)
        return total

    def joules(self, gpu: Series) -> Floats:
        """From the driver's own counter, or else from the mean of the power readings."""
        ends = self._ends(gpu)

        def by_minute(metric: str) -> tuple[Floats, Floats]:
            values = self._values(gpu, metric)
            known = ~np.isnan(values)
            readings, sums = (
                np.histogram(ends[known] - 1e-4, self._edges, weights=weights)[0]
                for weights in (np.ones(known.sum()), values[known])
            )
            return np.where(readings > 0, sums, np.nan), readings

        watts, readings = by_minute("power_watts")
        return first_known(
            by_minute("energy_joules")[0], watts / np.maximum(readings, 1) * self.heard_seconds(gpu)
        )

    def _integral(self, series: Series, per_second: Floats) -> Floats:
        ends = self._ends(series)
        starts = np.maximum(ends - series.samples.interval_ms / 1000, np.append(-np.inf, ends[:-1]))
        sums = np.diff(accumulated(starts, ends, per_second * (ends - starts), self._edges))
        return np.where(sums > 1e-3, sums, 0.0)

    def _ends(self, series: Series) -> Floats:
        return (series.samples.time_unix_ms * 1000 - self._start_us) / SECOND_US

    @staticmethod
    def _values(series: Series, metric: str) -> Floats:
        return series.samples.values.get(metric, np.full(len(series.samples), np.nan)).astype(np.float64)
