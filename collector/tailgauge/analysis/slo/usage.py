"""Adds up one node's engine and GPU samples by deployment and minute.

The engines' counts of finished requests are what coverage is measured against. The GPUs' time and energy are
what reports compute costs from.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.array_math import accumulate_amounts, coalesce
from tailgauge.analysis.diagnosis.replica.node_series import ReplicaSeries
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.slo.sli import DeploymentUsage
from tailgauge.model.telemetry.ranks import merge_ranks
from tailgauge.model.telemetry.replicas import Replica, Viewpoint, make_engine_replica
from tailgauge.model.telemetry.samples import Series, drop_failed_scrapes
from tailgauge.model.times import MINUTE_US, SECOND_US, TimeRange

# A minute counts as fully read if samples cover this much of it. With less, its counts cannot be compared
# with its spans.
_MIN_FULL_MINUTE_SECONDS = 55
# Running sums of floats leave traces in minutes that had nothing. An amount up to this is taken as 0.
_MAX_NEGLIGIBLE_AMOUNT = 1e-3
# A sample covers the time before it. It is moved back by this, so that one at an edge falls in that minute.
_EDGE_OFFSET_SECONDS = 1e-4


class SpanTotalsByMinute(NamedTuple):
    """What one replica's spans reported in each minute."""

    requests: Floats
    output_tokens: Floats

    def share_among(self, node_count: int) -> "SpanTotalsByMinute":
        """Returns one node's even share, for a replica that may be on any of several nodes."""
        return SpanTotalsByMinute(self.requests / node_count, self.output_tokens / node_count)


def compute_usage_by_minute(
    time_range: TimeRange, node_series: Sequence[Series], span_totals: Mapping[Replica, SpanTotalsByMinute]
) -> Iterator[tuple[int, str, DeploymentUsage]]:
    """Yields (start of the minute, deployment, usage) for each minute with any reading on the node.

    `time_range` is whole minutes, and `span_totals` has an entry for each of them for the node's replicas.
    """
    replicas = [replica for replica in span_totals if replica.is_diagnosed]
    # An engine's time counts once, and it vouches for its silence as a whole, however many ranks it has.
    merged_series = merge_ranks(map(drop_failed_scrapes, node_series))
    engines_by_deployment, gpus_by_deployment = _assign_to_deployments(merged_series, replicas)
    bins = _MinuteBins(time_range)
    for deployment in sorted({*engines_by_deployment, *gpus_by_deployment}):
        engines = engines_by_deployment.get(deployment, [])
        gpus = gpus_by_deployment.get(deployment, [])
        spans = _sum_fullest_view(bins, deployment, span_totals)
        finished = bins.sum_rate(engines, "requests_finished_per_second")
        # The engines' count is preferred, because sampled traces would make each token look more expensive.
        tokens = coalesce(bins.sum_rate(engines, "output_tokens_per_second"), spans.output_tokens)
        gpu_seconds, joules = _sum_gpu_shares(bins, gpus, gpus_by_deployment)

        is_checked = ~np.isnan(finished)
        is_metered = bins.mark_fully_sampled(gpus)
        has_energy = is_metered & ~np.isnan(joules)
        columns = {
            "engine_seconds": sum(map(bins.sum_sampled_seconds, engines), bins.make_zeros()),
            "checked_seconds": 60.0 * is_checked,
            "finished_requests": np.nan_to_num(finished),
            "checked_spans": spans.requests * is_checked,
            "gpu_seconds": gpu_seconds * is_metered,
            "gpu_output_tokens": tokens * is_metered,
            "energy_joules": np.nan_to_num(joules) * has_energy,
            "energy_output_tokens": tokens * has_energy,
            "metered_span_tokens": spans.output_tokens * is_metered,
            "unvouched_seconds": sum(map(bins.sum_unvouched_seconds, engines), bins.make_zeros()),
        }
        rows = np.column_stack([columns[name] for name in DeploymentUsage._fields]).tolist()
        for minute, row in enumerate(rows):
            if any(row):
                yield time_range.start_us + minute * MINUTE_US, deployment, DeploymentUsage(*row)


def _assign_to_deployments(
    node_series: Sequence[Series], replicas: Sequence[Replica]
) -> tuple[dict[str, list[Series]], dict[str, list[Series]]]:
    """Returns the series of each deployment's engines, and those of its GPUs.

    The replicas that sent spans claim their series first. What is left goes by its engine's pod or by its
    `deployment` label, so that a deployment without spans has its usage too.
    """
    labeled_deployments = {
        series.labels["deployment"] for series in node_series if "deployment" in series.labels
    }
    engine_replicas = dict.fromkeys(
        make_engine_replica(series.key.node, series.labels)
        for series in node_series
        if series.key.scope == "engine" and "deployment" in series.labels
    )
    engines: dict[str, list[Series]] = {}
    gpus: dict[str, list[Series]] = {}
    claimed: set[Series] = set()
    for replica in [*replicas, *engine_replicas, *map(Replica, sorted(labeled_deployments))]:
        has_spans = replica in replicas
        matches = ReplicaSeries(replica, node_series)
        for assigned, candidates in ((engines, matches.engines), (gpus, matches.gpus)):
            known = assigned.get(replica.deployment, [])
            new = [
                series
                for series in candidates
                if series not in known and (has_spans or series not in claimed)
            ]
            if new:
                assigned[replica.deployment] = known + new
            if has_spans:
                claimed.update(candidates)
    return engines, gpus


def _sum_fullest_view(
    bins: "_MinuteBins", deployment: str, span_totals: Mapping[Replica, SpanTotalsByMinute]
) -> SpanTotalsByMinute:
    """Returns, for each minute, the totals of whichever view of the deployment saw the most.

    That lets a gateway's spans stand in for an engine that sends none.
    """
    totals_by_view: dict[Viewpoint, Floats] = {}
    for replica, totals in span_totals.items():
        if replica.deployment == deployment and not replica.is_joined:
            totals_by_view[replica.viewpoint] = totals_by_view.get(replica.viewpoint, 0) + np.array(totals)
    no_spans = np.array([bins.make_zeros(), bins.make_zeros()])
    return SpanTotalsByMinute._make(np.max([no_spans, *totals_by_view.values()], axis=0))


def _sum_gpu_shares(
    bins: "_MinuteBins", gpus: Sequence[Series], gpus_by_deployment: Mapping[str, Sequence[Series]]
) -> tuple[Floats, Floats]:
    """Returns the seconds and the joules of one deployment's GPUs. A shared GPU is split evenly."""
    gpu_seconds = bins.make_zeros()
    joules = bins.make_zeros()
    for gpu in gpus:
        deployment_count = sum(gpu in deployment_gpus for deployment_gpus in gpus_by_deployment.values())
        sampled_seconds = bins.sum_sampled_seconds(gpu)
        gpu_seconds += sampled_seconds / deployment_count
        joules += np.where(sampled_seconds > 0, bins.sum_joules(gpu), 0) / deployment_count
    return gpu_seconds, joules


class _MinuteBins:
    """Sums samples into the minutes of a range. Each method returns an array with an entry per minute."""

    def __init__(self, time_range: TimeRange) -> None:
        self._start_us = time_range.start_us
        self._edges_seconds: Floats = np.arange(time_range.length_us // MINUTE_US + 1, dtype=np.float64) * 60

    def make_zeros(self) -> Floats:
        return np.zeros(len(self._edges_seconds) - 1)

    def sum_sampled_seconds(self, series: Series) -> Floats:
        """Returns how much of each minute the series' samples cover."""
        return self._integrate(series, np.ones(len(series.samples)))

    def sum_unvouched_seconds(self, engine: Series) -> Floats:
        """Returns the time in which the engine's metrics would not explain an absence of spans.

        They explain it if the engine was idle, or if it was making progress and counting what it finished.
        """
        finished = _get_values(engine, "requests_finished_per_second")
        tokens = _get_values(engine, "output_tokens_per_second")
        running = _get_values(engine, "requests_running")
        waiting = _get_values(engine, "requests_waiting")
        # A metric that was not read is NaN, which is neither above 0 nor equal to it.
        has_work = (running > 0) | (waiting > 0) | (tokens > 0)
        is_idle = ~has_work & ((finished == 0) | (running == 0) | (tokens == 0))
        is_working_and_counting = (finished > 0) | ((finished == 0) & (tokens > 0))
        return self._integrate(engine, 1.0 * ~(is_idle | is_working_and_counting))

    def mark_fully_sampled(self, group: Sequence[Series]) -> Mask:
        """Marks the minutes in which some series has samples, and each one that has any covers the minute."""
        sampled_seconds = np.array([self.make_zeros(), *map(self.sum_sampled_seconds, group)])
        is_absent_or_full = (sampled_seconds == 0) | (sampled_seconds >= _MIN_FULL_MINUTE_SECONDS)
        return np.asarray((sampled_seconds > 0).any(axis=0) & is_absent_or_full.all(axis=0))

    def sum_rate(self, group: Sequence[Series], metric: str) -> Floats:
        """Turns a metric that is a rate per second into an amount per minute, summed over the series.

        A minute is NaN unless every series with samples in it reported the metric for all of it.
        """
        total = np.where(self.mark_fully_sampled(group), 0.0, np.nan)
        for series in group:
            rates = _get_values(series, metric)
            known_seconds = self._integrate(series, 1.0 * ~np.isnan(rates))
            amounts = self._integrate(series, np.nan_to_num(rates)) * 60 / np.maximum(known_seconds, 1)
            amounts[known_seconds < _MIN_FULL_MINUTE_SECONDS] = np.nan
            total += np.where(self.sum_sampled_seconds(series) > 0, amounts, 0)
        return total

    def sum_joules(self, gpu: Series) -> Floats:
        """Returns the energy from the driver's own counter, or else from the mean of the power readings."""
        counted_joules, _ = self._sum_readings(gpu, "energy_joules")
        summed_watts, reading_counts = self._sum_readings(gpu, "power_watts")
        mean_watts = summed_watts / np.maximum(reading_counts, 1)
        return coalesce(counted_joules, mean_watts * self.sum_sampled_seconds(gpu))

    def _sum_readings(self, series: Series, metric: str) -> tuple[Floats, Floats]:
        """Returns the sum of a metric's readings, which is NaN where there are none, and their number."""
        values = _get_values(series, metric)
        is_known = ~np.isnan(values)
        times_seconds = self._get_end_seconds(series)[is_known] - _EDGE_OFFSET_SECONDS
        counts, _ = np.histogram(times_seconds, self._edges_seconds, weights=np.ones(is_known.sum()))
        sums, _ = np.histogram(times_seconds, self._edges_seconds, weights=values[is_known])
        return np.where(counts > 0, sums, np.nan), counts

    def _integrate(self, series: Series, rates_per_second: Floats) -> Floats:
        """Integrates a value per sample over the time that each sample covers."""
        ends = self._get_end_seconds(series)
        previous_ends = np.append(-np.inf, ends[:-1])
        starts = np.maximum(ends - series.samples.interval_ms / 1000, previous_ends)
        amounts = rates_per_second * (ends - starts)
        sums = np.diff(accumulate_amounts(starts, ends, amounts, self._edges_seconds))
        return np.where(sums > _MAX_NEGLIGIBLE_AMOUNT, sums, 0.0)

    def _get_end_seconds(self, series: Series) -> Floats:
        """Returns the time of each sample, in seconds since the start of the range."""
        return (series.samples.time_unix_ms * 1000 - self._start_us) / SECOND_US


def _get_values(series: Series, metric: str) -> Floats:
    """Returns a metric's value in each sample, with NaN where it was not read."""
    return series.samples.values.get(metric, np.full(len(series.samples), np.nan)).astype(np.float64)
