"""One deployment's requests over a time range, as single requests, roll-ups or a mix of the two.

A deployment may be observed in several views, such as by its engines and by a gateway. Views overlap, so
they are never added up. Figures come from the primary view, which `model.correlation.views.choose_view`
picks by the same rule as for SLOs. What only the engines' metrics counted is kept beside the views.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pandas as pd

from tailgauge.analysis.correlation.contradictions import ViewData, find_contradiction
from tailgauge.analysis.latency.engine_legs import find_engine_roles, trim_leg
from tailgauge.analysis.latency.recorded_engines import RecordedEngine
from tailgauge.analysis.latency.window_widths import MAX_WINDOWS, round_up_window_width_us
from tailgauge.model.correlation.views import (
    MIN_GAP_COVERAGE_RATIO,
    DiagnosisDepth,
    ViewChoice,
    ViewCounts,
    choose_diagnosis_depth,
    choose_view,
    compute_gap_coverage,
)
from tailgauge.model.latency.engine_rollups import NO_ENGINES, EngineTraffic
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.objectives import TAIL_RATIO_LIMIT, LatencyMetric
from tailgauge.model.telemetry.histograms import Distribution, count_values
from tailgauge.model.telemetry.replicas import (
    BENCHMARK_SOURCES,
    SYNTHETIC_SOURCES,
    Replica,
    Vantage,
    Viewpoint,
)
from tailgauge.model.telemetry.requests import (
    SUCCESS_OUTCOMES,
    TOKEN_GAP_COLUMN,
    Outcome,
    RequestSet,
    select_successes,
)
from tailgauge.model.telemetry.rollups import Rollup, count_gap_tokens
from tailgauge.model.times import MINUTE_US, TimeRange, floor_to

# A benchmark stands for its deployment if it made this share of the requests that the engines counted.
_MIN_BENCHMARK_RATIO = 0.5


@dataclass(frozen=True)
class DeploymentTraffic:
    """A deployment's requests. Each is either a row of `requests` or counted in `rollups`, never both.

    In the methods, `latency` is the name of a column, such as "ttft_seconds".
    """

    name: str
    replicas: Sequence[Replica]
    requests: pd.DataFrame
    rollups: Sequence[tuple[Outcome, Rollup]] = ()
    rollup_step_us: int = MINUTE_US
    tail_ratio_limit: float = TAIL_RATIO_LIMIT
    # The latencies whose histograms are correct in each roll-up, or None if all are. The other histograms
    # are correct only when all the roll-ups are added up.
    stepped_latencies: Collection[str] | None = None
    engines: EngineTraffic = NO_ENGINES

    @property
    def all_replicas(self) -> list[Replica]:
        """The replicas that spans make, and those that engines' series do."""
        return list(dict.fromkeys([*self.replicas, *self.engines.replicas]))

    @property
    def has_spans(self) -> bool:
        return bool(len(self.requests) or self.rollups)

    @property
    def has_requests(self) -> bool:
        """Whether it has any spans, or requests that only its engines counted."""
        return self.has_spans or any(rollup.requests for rollup in self.engines.untraced)

    @cached_property
    def has_users_spans(self) -> bool:
        """Whether its primary view has spans of users' requests, as opposed to those of generated load."""
        return self.has_spans and self.select_primary_view("ttft_seconds")[0].source not in SYNTHETIC_SOURCES

    @cached_property
    def is_benchmark(self) -> bool:
        """Whether a benchmark has recorded most of its requests, so that the engines' metrics add nothing."""
        viewpoint, view = self.select_primary_view("ttft_seconds")
        min_requests = _MIN_BENCHMARK_RATIO * sum(rollup.requests for rollup in self.engines.untraced)
        is_of_benchmark = viewpoint.source in BENCHMARK_SOURCES
        return is_of_benchmark and view.compute_view_counts("ttft_seconds").requests >= min_requests

    @cached_property
    def has_representative_gaps(self) -> bool:
        """Whether spans have token gaps that can stand for the whole deployment.

        At the engine, some replicas may record no gaps at all. Outside it, the only requests without gaps are
        those that were not streamed.
        """
        viewpoint, view = self.select_primary_view(TOKEN_GAP_COLUMN)
        if viewpoint.vantage is not Vantage.ENGINE:
            return view.gap_tokens > 0
        return view.compute_view_counts(TOKEN_GAP_COLUMN).measured_ratio >= MIN_GAP_COVERAGE_RATIO

    @property
    def span_output_tokens(self) -> float:
        """The output tokens of the primary view's successful requests."""
        rows, rollups = self.select_primary_view("ttft_seconds")[1].successes
        return float(rows["output_tokens"].sum()) + sum(rollup.output_tokens for rollup in rollups)

    @cached_property
    def successes(self) -> tuple[pd.DataFrame, list[Rollup]]:
        """The rows and the roll-ups of the successful requests."""
        # Filtering a frame takes longer than all the rest of a summary from roll-ups, so it is avoided.
        has_only_successes = set(self.requests["outcome"].to_numpy()) <= set(SUCCESS_OUTCOMES)
        rows = self.requests if has_only_successes else select_successes(self.requests)
        return rows, [rollup for outcome, rollup in self.rollups if outcome in SUCCESS_OUTCOMES]

    @cached_property
    def gap_tokens(self) -> int:
        """The number of tokens of successful requests whose gaps were recorded."""
        rows, rollups = self.successes
        return int(count_gap_tokens(rows).sum()) + sum(rollup.gap_tokens for rollup in rollups)

    @cached_property
    def end_time_range(self) -> TimeRange:
        """From when the first request ended to when the last one did, or else the first sample's time."""
        row_ends_us = self.requests["end_unix_us"].to_numpy()
        ends_us = [int(row_ends_us.min()), int(row_ends_us.max())] if len(row_ends_us) else []
        for _, rollup in self.rollups:
            ends_us += (rollup.first_end_unix_us, rollup.last_end_unix_us)
        for counted in self.engines.untraced:
            if counted.last_traffic_unix_us:
                ends_us += (counted.first_end_unix_us, counted.last_traffic_unix_us)
        ends_us = ends_us or [min(counted.first_end_unix_us for counted in self.engines.rollups)]
        return TimeRange(min(ends_us), max(ends_us))

    @cached_property
    def views(self) -> dict[Viewpoint, "DeploymentTraffic"]:
        """The traffic of each view that has any, from the engine outward. There is always at least one."""
        viewpoints = {replica.viewpoint for replica in self.replicas}
        if len(viewpoints) == 1 and not any(replica.role for replica in self.replicas):
            return {viewpoints.pop(): self}
        views = {}
        for viewpoint in sorted(viewpoints, key=lambda point: (point.vantage.nearness_to_user, point)):
            view = self._select_view(viewpoint)
            if len(view.requests) or view.rollups:
                views[viewpoint] = view
        return views or {Viewpoint(Vantage.ENGINE): replace(self, requests=self.requests[:0], rollups=[])}

    def drop_spans(self) -> "DeploymentTraffic":
        """Returns the traffic with only what its engines counted."""
        return replace(self, replicas=[], requests=self.requests[:0], rollups=[])

    def _select_view(self, viewpoint: Viewpoint) -> "DeploymentTraffic":
        view_replicas = {replica.id: replica for replica in self.replicas if replica.viewpoint == viewpoint}
        # A prefill or decode replica's requests are only legs, and are counted once they have been joined.
        counted_ids = {replica_id for replica_id, replica in view_replicas.items() if not replica.role}
        # Its gap spans, whose roll-ups have no requests, do count: they are the gaps that users saw.
        rollups = [
            (outcome, rollup)
            for outcome, rollup in self.rollups
            if rollup.replica_id in counted_ids
            or (rollup.replica_id in view_replicas and not rollup.requests)
        ]
        rows = self.requests[self.requests["replica_id"].isin(counted_ids)]
        return replace(self, requests=rows, rollups=rollups)

    def select_primary_view(self, latency: str) -> tuple[Viewpoint, "DeploymentTraffic"]:
        """Returns the primary view for a latency, and the traffic to report for it.

        That traffic has the primary view's successes, and the failures of whichever view saw the most.
        """
        if len(self.views) == 1:
            return next(iter(self.views.items()))
        choice = self._choose_view(latency)
        assert choice.primary  # The view nearest to the engine has none behind it to contradict it.
        primary_view = self.views[choice.primary]
        failure_view = self.views[choice.failure_view]

        successful_rows, _ = primary_view.successes
        failed_rows = failure_view.requests[~failure_view.requests["outcome"].isin(SUCCESS_OUTCOMES)]
        rollups = [(outcome, rollup) for outcome, rollup in primary_view.rollups if not outcome.is_failure]
        rollups += [(outcome, rollup) for outcome, rollup in failure_view.rollups if outcome.is_failure]
        rows = pd.concat([successful_rows, failed_rows])
        return choice.primary, replace(primary_view, requests=rows, rollups=rollups)

    def narrow_to_primary_view(self, latency: str) -> "DeploymentTraffic":
        """Returns the traffic to report for a latency, with only the primary view's replicas listed."""
        viewpoint, traffic = self.select_primary_view(latency)
        view_replicas = [replica for replica in self.replicas if replica.viewpoint == viewpoint]
        return replace(traffic, replicas=view_replicas)

    def narrow_to_diagnosed_replicas(self) -> "DeploymentTraffic":
        """Returns the traffic with only the fully diagnosed replicas listed, or else the primary view.

        Those replicas include prefill and decode replicas, each with its own legs.
        """
        diagnosed_replicas = [
            replica
            for replica in self.replicas
            if choose_diagnosis_depth(replica, self.replicas) is DiagnosisDepth.FULL
        ]
        if diagnosed_replicas:
            return replace(self, replicas=diagnosed_replicas)
        return self.narrow_to_primary_view("ttft_seconds")

    def explain_excluded_views(self, latencies: Iterable[str]) -> list[str]:
        """Returns a sentence for each view that was contradicted, and so is not primary for some latency."""
        if len(self.views) == 1:
            return []
        reasons: dict[Viewpoint, str] = {}
        for latency in latencies:
            # If a view is excluded for several latencies, the first reason is kept.
            reasons = self._choose_view(latency).contradictions | reasons
        return list(reasons.values())

    def _choose_view(self, latency: str) -> ViewChoice:
        metric = LatencyMetric(latency.removesuffix("_seconds"))
        # TPOT is always compared too, because the tail ratio falls back on the primary view's TPOT. A summary
        # has no latency limits, so each is None.
        limits_seconds = dict.fromkeys([metric, LatencyMetric.TPOT])
        data_by_view = {viewpoint: view._view_data for viewpoint, view in self.views.items()}
        return choose_view(
            {viewpoint: view_data.get_counts(metric) for viewpoint, view_data in data_by_view.items()},
            lambda viewpoint: find_contradiction(
                viewpoint, data_by_view, limits_seconds, must_be_representative=True
            ),
        )

    @cached_property
    def _view_data(self) -> ViewData:
        """This traffic in the form in which views are compared. Each figure is computed when first needed."""
        get_counts = cache(lambda metric: self.compute_view_counts(metric.column))
        get_distribution = cache(lambda metric: build_latency_distribution(metric.column, *self.successes))
        counts = get_counts(LatencyMetric.E2E)
        return ViewData(counts.requests, counts.errors, get_counts, get_distribution)

    def compute_view_counts(self, latency: str) -> ViewCounts:
        """Counts the requests and the errors, and the share of the successes that have this latency."""
        rows, rollups = self.successes
        request_count = len(self.requests) + sum(rollup.requests for _, rollup in self.rollups)
        success_count = len(rows) + sum(rollup.requests for rollup in rollups)
        if latency == TOKEN_GAP_COLUMN:
            output_tokens = rows["output_tokens"].sum() + sum(rollup.output_tokens for rollup in rollups)
            measured_ratio = compute_gap_coverage(success_count, output_tokens, self.gap_tokens)
        else:
            histogram = b"".join(getattr(rollup, latency) for rollup in rollups)
            measured_ratio = (rows[latency].count() + count_values(histogram)) / max(success_count, 1)
        return ViewCounts(request_count, request_count - success_count, measured_ratio)

    def split_by_window(self, latency: str, width_us: int) -> dict[int, Distribution]:
        """Returns the latency of the successful requests in each window that has any, by the window's start.

        The windows are in order. Their width must be a multiple of `rollup_step_us`.
        """
        assert self.stepped_latencies is None or latency in self.stepped_latencies
        rows, rollups = self.successes
        histograms_by_window: dict[int, list[bytes]] = {}
        for rollup in rollups:
            start_us = floor_to(rollup.start_unix_us, width_us)
            histograms_by_window.setdefault(start_us, []).append(getattr(rollup, latency))
        window_histograms = [b"".join(histograms) for histograms in histograms_by_window.values()]
        distributions = dict(
            zip(histograms_by_window, Distribution.from_histograms(window_histograms), strict=True)
        )

        row_windows_us = rows["end_unix_us"].to_numpy() // width_us * width_us
        row_values = rows[latency].to_numpy()
        to_distribution = Distribution.from_parts if latency == TOKEN_GAP_COLUMN else Distribution.from_values
        for start_us in np.unique(row_windows_us).tolist():
            distribution = to_distribution(row_values[row_windows_us == start_us])
            if start_us in distributions:
                distribution = Distribution.concatenate([distribution, distributions[start_us]])
            distributions[start_us] = distribution
        return dict(sorted(distributions.items()))


def split_by_deployment(
    requests: RequestSet, tail_ratio_limit: float = TAIL_RATIO_LIMIT, engines: Sequence[RecordedEngine] = ()
) -> Iterator[DeploymentTraffic]:
    """Yields the traffic of each deployment among some requests and engines, in order of name."""
    all_replicas = [*requests.replicas.values(), *(engine.replica for engine in engines)]
    for name in sorted({replica.deployment for replica in all_replicas}):
        replicas = {
            replica_id: replica
            for replica_id, replica in requests.replicas.items()
            if replica.deployment == name
        }
        rows = requests.frame[requests.frame["replica_id"].isin(replicas)]
        gap_rollups = [
            (Outcome.FINISHED, Rollup.from_gap_span(span))
            for span in requests.gap_spans
            if span.replica_id in replicas
        ]
        engine_traffic = _roll_up_engines([engine for engine in engines if engine.replica.deployment == name])
        if len(rows) or gap_rollups or engine_traffic.untraced:
            yield DeploymentTraffic(
                name,
                list(replicas.values()),
                rows,
                gap_rollups,
                tail_ratio_limit=tail_ratio_limit,
                engines=engine_traffic,
            )


def _roll_up_engines(engines: Sequence[RecordedEngine]) -> EngineTraffic:
    if not engines:
        return NO_ENGINES
    first_us = min(engine.minutes.first_ends_us[0] for engine in engines)
    last_us = max(engine.minutes.last_ends_us[-1] for engine in engines)
    step_us = round_up_window_width_us((last_us - first_us) / MAX_WINDOWS, MINUTE_US)
    steps = [EngineTotals(engine.replica, rollup) for engine in engines for rollup in engine.roll_up(step_us)]
    roles = find_engine_roles(steps)
    rollups = [trim_leg(step.rollup, roles) for step in steps]
    return EngineTraffic(list(dict.fromkeys(engine.replica for engine in engines)), rollups, step_us)


def build_latency_distribution(latency: str, rows: pd.DataFrame, rollups: Sequence[Rollup]) -> Distribution:
    """Combines one latency of single requests and of roll-ups."""
    row_values = rows[latency].to_numpy()
    # Each cell of token gaps is itself many values. The other columns have one value in each cell.
    row_parts = row_values if latency == TOKEN_GAP_COLUMN else [row_values]
    return Distribution.from_parts([*row_parts, *(getattr(rollup, latency) for rollup in rollups)])
