"""An objective's counts before any verdict, and how a threshold turns the latencies of spans into them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tailgauge.analysis.slo.reader import count_failures
from tailgauge.analysis.slo.sli_counts import LIMIT_TOLERANCE_FACTOR
from tailgauge.analysis.slo.verdicts import compute_allowed_bad
from tailgauge.analysis.slo.views import (
    ViewsByDeployment,
    ViewSelection,
    compute_cohort_gap_coverage,
)
from tailgauge.model.latency.buckets import Bounds
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.objectives import LatencyMetric, Objective, ObjectiveKind
from tailgauge.model.slo.sli import CohortTotals, SliCounts
from tailgauge.model.slo.status import CountedUnit
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.telemetry.replicas import Vantage
from tailgauge_agent.shared.protocol import HISTOGRAM_GROWTH

# A result is a close call if moving the threshold by this many histogram buckets would change the verdict.
_CLOSE_CALL_BUCKETS = 1.01


@dataclass(frozen=True)
class SliMeasurement:
    """An objective's counts for one subject and time range, before any verdict."""

    basis: str  # What was measured: a `LatencyMetric`, several joined by "+", or "outcome".
    views: ViewsByDeployment  # The view that each deployment's counts come from.
    simulated: bool
    counts: SliCounts  # `good` and `slow` are in the unit `counted`. The other two are always requests.
    total: int  # The good, the bad and the undecided, in the unit `counted`.
    counted: CountedUnit = "requests"
    tail_ratio: float | None = None  # The observed ratio, if the objective is a tail ratio.
    tail_ratio_bounds: Bounds | None = None  # Set in place of `tail_ratio` if buckets leave that open.
    threshold_seconds: float | None = None  # For a measurement from histograms, the longest good latency.
    # The verdict is within the histograms' error of changing, and no exact latencies could settle it.
    is_close_call: bool = False
    gap_coverage_ratio: float = 1  # The share of the tokens whose gaps were recorded.
    tokens_per_chunk: float | None = None  # The mean number of tokens that arrived after each gap.
    undecided: int = 0  # Those of `total` that may be good or bad, since only histograms tell of them.
    expired: int = 0  # Requests that expired uncounted, and may be good or slow. They are not in `total`.
    engines: Sequence[EngineTotals] = ()  # The traffic without spans that is among the counts.
    has_spans_without_gaps: bool = False  # Their token gaps are among the undecided, beside engines' gaps.
    requests_by_deployment: Counter[str] = field(default_factory=Counter)
    contradictions: dict[str, list[str]] = field(default_factory=dict)  # As in `ViewSelection`.

    @property
    def vantage(self) -> Vantage | None:
        """Where the requests were measured. If deployments differ, it is the furthest from the user."""
        vantages = (view.vantage for view in self.views.values())
        return min(vantages, key=lambda vantage: vantage.nearness_to_user, default=None)

    @property
    def metrics(self) -> list[LatencyMetric]:
        """The latencies of `basis`."""
        return [LatencyMetric(name) for name in self.basis.split("+") if name != "outcome"]

    @property
    def attainment_bounds(self) -> tuple[float, float]:
        """The share that is good if none of the undecided are, and if all are. There must be a total."""
        return self.counts.good / self.total, (self.counts.good + self.undecided) / self.total

    @property
    def bad(self) -> int:
        """Those that are surely bad."""
        return self.total - self.counts.good - self.undecided


def apply_threshold(
    objective: Objective,
    metric: LatencyMetric,
    selection: ViewSelection[CohortTotals],
    latencies: Distribution,
    is_exact: bool,
) -> SliMeasurement:
    """Counts the latencies within the objective's threshold as good, and the rest and all failures as bad.

    `latencies` are those of the selection's successful requests. `is_exact` is false if they come from
    histograms, whose error may then make the result a close call.
    """
    cohorts = selection.entries
    requests_by_deployment: Counter[str] = Counter()
    for cohort in cohorts:
        requests_by_deployment[cohort.labels.deployment] += cohort.requests
    errors = count_failures(cohorts)
    successes = requests_by_deployment.total() - errors
    failures_only = SliMeasurement(
        basis=metric,
        views=selection.views,
        simulated=any(cohort.labels.simulated for cohort in cohorts),
        counts=SliCounts(errors=errors, unmeasured=successes - latencies.count),
        total=errors,
        requests_by_deployment=requests_by_deployment,
        contradictions=selection.contradictions,
    )
    if not latencies.count:
        return failures_only

    tail_ratio = None
    threshold_seconds = objective.limits_seconds.get(metric, 0)
    if objective.kind is ObjectiveKind.TAIL_RATIO:
        percentiles = [100 * objective.base_ratio, 100 * objective.target_ratio]
        base_seconds, tail_seconds = latencies.compute_percentiles(percentiles)
        if not base_seconds:
            return failures_only
        tail_ratio = tail_seconds / base_seconds
        threshold_seconds = base_seconds * objective.ratio_limit

    is_in_gaps = metric is LatencyMetric.TOKEN_GAP
    # Among token gaps, a failed request counts as many bad gaps as an average request has.
    weighted_errors = round(errors * latencies.count / max(successes, 1)) if is_in_gaps else errors
    total = latencies.count + weighted_errors
    good = latencies.count_up_to(threshold_seconds * LIMIT_TOLERANCE_FACTOR)
    measurement = replace(
        failures_only,
        counts=failures_only.counts._replace(good=good, slow=latencies.count - good),
        total=total,
        tail_ratio=tail_ratio,
        threshold_seconds=threshold_seconds if is_exact else _round_to_bucket_edge(threshold_seconds),
        is_close_call=not is_exact and _is_close_call(objective, latencies, threshold_seconds, total),
    )
    if not is_in_gaps:
        return measurement

    gap_coverage_ratio = compute_cohort_gap_coverage(cohorts)
    gap_tokens = sum(cohort.gap_tokens for cohort in cohorts if not cohort.outcome.is_failure)
    return replace(
        measurement,
        counts=measurement.counts._replace(unmeasured=round(successes * (1 - gap_coverage_ratio))),
        counted="token gaps",
        gap_coverage_ratio=gap_coverage_ratio,
        tokens_per_chunk=gap_tokens / latencies.count,
    )


def _is_close_call(
    objective: Objective, latencies: Distribution, threshold_seconds: float, total: int
) -> bool:
    """Returns whether the error of the histograms is enough to change the verdict."""

    def is_met_with_shift(buckets: float) -> bool:
        good = latencies.count_up_to(threshold_seconds * HISTOGRAM_GROWTH**buckets)
        return total - good <= compute_allowed_bad(objective, total)

    return is_met_with_shift(_CLOSE_CALL_BUCKETS) != is_met_with_shift(-_CLOSE_CALL_BUCKETS)


def _round_to_bucket_edge(seconds: float) -> float:
    """Returns the threshold for which counts from a histogram are exact.

    A bucket counts as within `seconds` if its middle is, so this is the top edge of the last such bucket.
    """
    middle_to_top_factor = (1 + HISTOGRAM_GROWTH) / 2
    bucket = math.floor(math.log(seconds * middle_to_top_factor, HISTOGRAM_GROWTH))
    return float(HISTOGRAM_GROWTH**bucket)
