"""Measures an objective's service level indicator (SLI): its good and total counts for one subject.

Most objectives are measured from the counts that `sli_counts` made when the requests were stored. Tail ratios
and objectives on token gaps are measured from histograms instead. For the time without spans, the engines'
metrics are added, which may leave some values undecided.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from tailgauge.analysis.slo.engine_metrics import BucketLatencies, count_good, read_latencies
from tailgauge.analysis.slo.expired_counts import estimate_counts, find_uncounted_labels
from tailgauge.analysis.slo.reader import SliReader, count_failures, count_requests, merge_success_latencies
from tailgauge.analysis.slo.sli_counts import LIMIT_TOLERANCE_FACTOR, covers_cohort, sum_counts
from tailgauge.analysis.slo.verdicts import compute_allowed_bad
from tailgauge.analysis.slo.views import (
    SliEntry,
    SliViewSelector,
    ViewsByDeployment,
    ViewSelection,
    compute_cohort_gap_coverage,
)
from tailgauge.model.latency.buckets import Bounds
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.history import ObjectiveVersion
from tailgauge.model.slo.objectives import WILDCARD, LatencyMetric, Objective, ObjectiveKind
from tailgauge.model.slo.sli import CohortTotals, LabeledCounts, SliCounts, SliLabels
from tailgauge.model.slo.status import CountedUnit, SloStatus, SloSubject, Verdict
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.telemetry.replicas import Vantage
from tailgauge.model.times import TimeRange
from tailgauge_agent.shared.protocol import HISTOGRAM_GROWTH

# Up to this many requests in the subject's deployments, exact latencies are read in place of histograms.
# Beyond it that is too slow, and is done only for a close call.
_MAX_EXACT_REQUESTS = 20_000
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
    expired: int = 0  # The undecided requests that retention dropped before they were counted.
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
    def attainment_bounds(self) -> tuple[float, float]:
        """The share that is good if none of the undecided are, and if all are. There must be a total."""
        return self.counts.good / self.total, (self.counts.good + self.undecided) / self.total

    @property
    def bad(self) -> int:
        """Those that are surely bad."""
        return self.total - self.counts.good - self.undecided


class SliMeasurer:
    """Measures objectives from the sums that a reader provides.

    With `only_tenant`, all other tenants' requests are ignored, as that tenant's report requires.
    """

    def __init__(self, reader: SliReader, only_tenant: str | None) -> None:
        self._reader = reader
        self._only_tenant = only_tenant
        self._view_selector = SliViewSelector(reader)
        # An objective may have thousands of subjects, so its sums are grouped once and then looked up.
        self.find_deployments_used = cache(self._find_deployments_used)
        self._get_engines_by_subject = cache(self._read_engines_by_subject)
        self._get_counts_by_subject = cache(self._read_counts_by_subject)
        self._get_cohorts_by_subject = cache(self._read_cohorts_by_subject)
        self._get_exact_cohorts_by_subject = cache(self._read_exact_cohorts_by_subject)

    def list_subjects(self, version: ObjectiveVersion, time_range: TimeRange) -> set[SloSubject]:
        """Returns the objective's subjects that have requests in the range."""
        untraced = set()
        if not self._only_tenant and not version.objective.tenant:
            untraced = set(self._get_engines_by_subject(version, time_range))
        if version.objective.is_counted_per_request:
            return untraced.union(self._get_counts_by_subject(version, time_range))
        return untraced.union(self._get_cohorts_by_subject(version, time_range, None))

    def get_metrics_obstacle(self, objective: Objective) -> str | None:
        """Returns `Objective.metrics_obstacle`, allowing for a measurement of only one tenant."""
        if self._only_tenant:
            objective = objective.model_copy(update={"tenant": self._only_tenant})
        return objective.metrics_obstacle

    def list_engines(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> list[EngineTotals]:
        """Returns the traffic without spans that may be the subject's, whether or not it can be judged."""
        return [
            engine
            for names, engines in self._get_engines_by_subject(version, time_range).items()
            if subject.deployment in (None, names.deployment) and subject.model in (None, names.model)
            for engine in engines
        ]

    def measure(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> SliMeasurement:
        if version.objective.is_counted_per_request:
            return self._measure_from_counts(version, subject, time_range)
        return self._measure_from_histograms(version, subject, time_range)

    def get_distribution(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange, metric: LatencyMetric
    ) -> Distribution:
        """Returns the latencies of the subject's successful requests that left a span."""
        return merge_success_latencies(self._select_cohorts(version, subject, time_range, metric).entries)

    def get_bucket_latencies(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange, metric: LatencyMetric
    ) -> BucketLatencies:
        """Returns the latencies of all the subject's successful requests, with or without a span."""
        selection = self._select_cohorts(version, subject, time_range, metric)
        return _combine_latencies(metric, selection, merge_success_latencies(selection.entries))

    def count_bad(self, version: ObjectiveVersion, status: SloStatus, time_range: TimeRange) -> int | None:
        """Counts the bad in a part of a status's range, or returns None if that part has no data.

        A tail ratio keeps the threshold of the status's whole range, so that the parts add up to the whole.
        The undecided count as bad if the status is met, so that the count is the bound that the verdict needs.
        """
        objective = version.objective
        if objective.is_counted_per_request:
            measurement = self.measure(version, status.subject, time_range)
        else:
            metric = LatencyMetric(status.basis)
            selection = self._select_cohorts(version, status.subject, time_range, metric)
            limits_seconds = {metric: status.threshold_seconds or math.inf}
            fixed_limit = objective.model_copy(
                update={"kind": ObjectiveKind.LATENCY, "limits_seconds": limits_seconds}
            )
            latencies = merge_success_latencies(selection.entries)
            measurement = _apply_threshold(fixed_limit, metric, selection, latencies, is_exact=True)
            measurement = _add_engine_latencies(fixed_limit, metric, measurement, selection, latencies)
        if not measurement.total:
            return None
        return measurement.bad + (measurement.undecided if status.verdict is Verdict.MET else 0)

    def _find_deployments_used(
        self, version: ObjectiveVersion, time_range: TimeRange
    ) -> dict[SloSubject, set[str]]:
        """Returns the deployments that served each subject in the range."""
        return {
            subject: {cohort.labels.deployment for cohort in cohorts}
            for subject, cohorts in self._get_cohorts_by_subject(version, time_range, None).items()
        }

    def _measure_from_counts(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> SliMeasurement:
        objective = version.objective
        all_entries = self._get_counts_by_subject(version, time_range).get(subject, [])
        selection = self._view_selector.select(all_entries, None, time_range, subject, objective)
        selection = self._add_engines(selection, version, subject, time_range)
        expired = sum(entry.undecided for entry in selection.entries)
        counts = sum_counts(selection.entries)
        requests_by_deployment: Counter[str] = Counter()
        for entry in selection.entries:
            requests = sum(entry.counts) - entry.counts.unmeasured + entry.undecided
            requests_by_deployment[entry.labels.deployment] += requests
        measurement = SliMeasurement(
            basis="+".join(objective.limits_seconds) or "outcome",
            views=selection.views,
            simulated=any(entry.labels.simulated for entry in selection.entries),
            counts=counts,
            total=counts.good + counts.slow + counts.errors + expired,
            undecided=expired,
            expired=expired,
            requests_by_deployment=requests_by_deployment,
            contradictions=selection.contradictions,
        )
        return _add_engine_counts(objective, measurement, selection.engines)

    def _measure_from_histograms(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> SliMeasurement:
        """Measures from histograms, and again from exact latencies if they are few or it is a close call."""
        objective = version.objective
        metric = objective.metric
        assert metric
        selection = self._select_cohorts(version, subject, time_range, metric)
        is_gap_ratio = objective.kind is ObjectiveKind.TAIL_RATIO and metric is LatencyMetric.TOKEN_GAP
        if is_gap_ratio and not _has_token_gaps(selection):
            # Without recorded gaps, TPOT is used. It can show a breach, but never that the gaps are good.
            metric = LatencyMetric.TPOT
            selection = self._select_cohorts(version, subject, time_range, metric)

        latencies = merge_success_latencies(selection.entries)
        has_histograms = any(
            isinstance(cohort.values, bytes) and cohort.values for cohort in selection.entries
        )
        measurement = _apply_threshold(objective, metric, selection, latencies, is_exact=not has_histograms)

        served = self._reader.count_served_by_deployment(time_range)
        requests_to_read = sum(served.get(deployment, 0) for deployment in selection.views)
        if has_histograms and (measurement.is_close_call or requests_to_read <= _MAX_EXACT_REQUESTS):
            exact = self._read_exact_latencies(version, subject, time_range, metric, selection.views)
            # There are fewer exact values if retention has dropped some requests.
            if exact.count == latencies.count > 0:
                latencies = exact
                measurement = _apply_threshold(objective, metric, selection, exact, is_exact=True)
        return _add_engine_latencies(objective, metric, measurement, selection, latencies)

    def _read_exact_latencies(
        self,
        version: ObjectiveVersion,
        subject: SloSubject,
        time_range: TimeRange,
        metric: LatencyMetric,
        views: ViewsByDeployment,
    ) -> Distribution:
        cohorts = []
        if metric is not LatencyMetric.TOKEN_GAP:  # Token gaps are stored only as histograms.
            for deployment, view in views.items():
                by_subject = self._get_exact_cohorts_by_subject(version, time_range, metric, deployment)
                cohorts += [
                    cohort for cohort in by_subject.get(subject, []) if cohort.labels.viewpoint == view
                ]
        return merge_success_latencies(cohorts)

    def _select_cohorts(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange, metric: LatencyMetric
    ) -> ViewSelection[CohortTotals]:
        cohorts = self._get_cohorts_by_subject(version, time_range, metric).get(subject, [])
        selection = self._view_selector.select(cohorts, metric, time_range, subject, version.objective)
        return self._add_engines(selection, version, subject, time_range)

    def _add_engines(
        self,
        selection: ViewSelection[SliEntry],
        version: ObjectiveVersion,
        subject: SloSubject,
        time_range: TimeRange,
    ) -> ViewSelection[SliEntry]:
        engines = self.list_engines(version, subject, time_range)
        if not engines or self.get_metrics_obstacle(version.objective):
            return selection
        return selection.add_engines(engines)

    def _read_engines_by_subject(
        self, version: ObjectiveVersion, time_range: TimeRange
    ) -> dict[SloSubject, list[EngineTotals]]:
        """Groups the traffic without spans by subject, as if the objective were for all tenants together."""
        objective = version.objective.model_copy(update={"tenant": None})
        groups: dict[SloSubject, list[EngineTotals]] = {}
        for engine in self._reader.read_untraced_totals(time_range):
            pairs = zip(objective.selectors, engine.names, strict=True)
            subject = _find_subject(objective, engine.names)
            if subject is not None and all(selector in (None, WILDCARD, name) for selector, name in pairs):
                groups.setdefault(subject, []).append(engine)
        return groups

    def _read_cohorts_by_subject(
        self, version: ObjectiveVersion, time_range: TimeRange, metric: LatencyMetric | None
    ) -> dict[SloSubject, list[CohortTotals]]:
        cohorts = self._read_covered_cohorts(version.objective, time_range, metric)
        return self._group_by_subject(version.objective, cohorts)

    def _read_exact_cohorts_by_subject(
        self, version: ObjectiveVersion, time_range: TimeRange, metric: LatencyMetric, deployment: str
    ) -> dict[SloSubject, list[CohortTotals]]:
        cohorts = self._reader.read_exact_cohort_totals(time_range, metric, deployment)
        return self._group_by_subject(version.objective, _filter_covered(version.objective, cohorts))

    def _read_counts_by_subject(
        self, version: ObjectiveVersion, time_range: TimeRange
    ) -> dict[SloSubject, list[LabeledCounts]]:
        return self._group_by_subject(version.objective, self._read_counts(version.objective, time_range))

    def _read_counts(self, objective: Objective, time_range: TimeRange) -> list[LabeledCounts]:
        """Reads the stored counts, and adds estimates for requests that expired before being counted."""
        rule_id = objective.rule_id
        expired_range = self._reader.source.find_expired_range(time_range)
        if not expired_range:
            return self._reader.read_sli_counts(time_range, rule_id)
        expired_cohorts = self._read_covered_cohorts(objective, expired_range, None)
        expired_counts = self._reader.read_sli_counts(expired_range, rule_id)
        uncounted_labels = find_uncounted_labels(expired_counts, expired_cohorts)
        if not uncounted_labels:
            return self._reader.read_sli_counts(time_range, rule_id)

        entries = []
        for retained_range in time_range.split_around(expired_range):
            entries += self._reader.read_sli_counts(retained_range, rule_id)
        entries += [entry for entry in expired_counts if entry.labels not in uncounted_labels]
        cohorts_by_metric = {
            metric: self._read_covered_cohorts(objective, expired_range, metric)
            for metric in objective.limits_seconds
        }
        return entries + estimate_counts(objective, uncounted_labels, expired_cohorts, cohorts_by_metric)

    def _read_covered_cohorts(
        self, objective: Objective, time_range: TimeRange, metric: LatencyMetric | None
    ) -> list[CohortTotals]:
        return _filter_covered(objective, self._reader.read_cohort_totals(time_range, metric))

    def _group_by_subject(
        self, objective: Objective, entries: Sequence[SliEntry]
    ) -> dict[SloSubject, list[SliEntry]]:
        # Many entries share their labels, so the subject is worked out once for each set of labels.
        entries_by_labels: dict[SliLabels, list[SliEntry]] = {}
        for entry in entries:
            entries_by_labels.setdefault(entry.labels, []).append(entry)
        groups: dict[SloSubject, list[SliEntry]] = {}
        for labels, labeled_entries in entries_by_labels.items():
            subject = _find_subject(objective, labels.names)
            if subject is not None and self._only_tenant in (None, labels.tenant):
                groups.setdefault(subject, []).extend(labeled_entries)
        return groups


def _find_subject(objective: Objective, labels: SloSubject) -> SloSubject | None:
    """Returns the subject that requests with these labels belong to.

    It is None if the objective evaluates each model or tenant separately, and the requests name none.
    """
    names = []
    for selector, name in zip(objective.selectors, labels, strict=True):
        if selector == WILDCARD and name is None:
            return None
        names.append(name if selector else None)
    return SloSubject(*names)


def _filter_covered(objective: Objective, cohorts: list[CohortTotals]) -> list[CohortTotals]:
    """Returns the cohorts whose requests count toward the objective."""
    selects_by_name = any(selector not in (None, WILDCARD) for selector in objective.selectors)
    if not (selects_by_name or objective.has_prompt_filter):
        return cohorts
    return [cohort for cohort in cohorts if covers_cohort(objective, cohort)]


def _apply_threshold(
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


def _has_token_gaps(selection: ViewSelection[CohortTotals]) -> bool:
    """Returns whether the spans have token gaps, or else most requests come from engines that count them."""
    if any(len(cohort.values) for cohort in selection.entries):
        return True
    with_gaps = [engine for engine in selection.engines if engine.rollup.token_gap_seconds]
    all_requests = count_requests(selection.entries) + sum(engine.requests for engine in selection.engines)
    return bool(with_gaps) and 2 * sum(engine.requests for engine in with_gaps) >= all_requests


def _note_engines(measurement: SliMeasurement, engines: Sequence[EngineTotals]) -> SliMeasurement:
    """Returns the measurement with the engines as a further source. Its counts are as yet unchanged."""
    requests_by_deployment = measurement.requests_by_deployment.copy()
    for engine in engines:
        requests_by_deployment[engine.replica.deployment] += engine.requests
    return replace(
        measurement,
        engines=engines,
        simulated=measurement.simulated or any(engine.replica.simulated for engine in engines),
        requests_by_deployment=requests_by_deployment,
    )


def _add_engine_counts(
    objective: Objective, measurement: SliMeasurement, engines: Sequence[EngineTotals]
) -> SliMeasurement:
    """Adds the engines' requests to a measurement from the counts of spans."""
    if not engines:
        return measurement
    good, slow, errors, unmeasured = measurement.counts
    undecided = measurement.undecided
    for engine in engines:
        (fewest, most), successes = count_good(engine, objective.limits_seconds)
        vantage = measurement.views[engine.replica.deployment].vantage
        if objective.kind is ObjectiveKind.AVAILABILITY and vantage is not Vantage.ENGINE:
            fewest = 0  # An engine misses failures, so it cannot vouch for the time that this view lacks.
        good += fewest
        undecided += most - fewest
        slow += successes - most
        errors += engine.failures
    return replace(
        _note_engines(measurement, engines),
        counts=SliCounts(good, slow, errors, unmeasured),
        total=good + slow + errors + undecided,
        undecided=undecided,
    )


def _combine_latencies(
    metric: LatencyMetric, selection: ViewSelection[CohortTotals], span_latencies: Distribution
) -> BucketLatencies:
    """Returns the latencies from spans together with those from engines' histograms."""
    parts = [BucketLatencies.from_distribution(span_latencies)]
    engines = selection.engines
    if metric is LatencyMetric.TOKEN_GAP:
        successes = [cohort for cohort in selection.entries if not cohort.outcome.is_failure]
        if not span_latencies.count:  # A few minutes of metrics must not stand for a week of such spans.
            gaps = sum(cohort.output_tokens - cohort.requests for cohort in successes)
            parts.append(BucketLatencies.from_unknown(max(gaps, 0)))
        # An engine's plugin may send the gaps of requests that leave no span. Its histogram is empty then.
        with_gap_spans = {cohort.labels.deployment for cohort in successes if not cohort.requests}
        engines = [
            engine
            for engine in engines
            if engine.rollup.token_gap_seconds or engine.replica.deployment not in with_gap_spans
        ]
    return BucketLatencies.add_up([*parts, read_latencies(engines, metric)])


def _add_engine_latencies(
    objective: Objective,
    metric: LatencyMetric,
    measurement: SliMeasurement,
    selection: ViewSelection[CohortTotals],
    span_latencies: Distribution,
) -> SliMeasurement:
    """Repeats what `_apply_threshold` did for the spans, with the engines' histograms added."""
    if not selection.engines:
        return measurement
    measurement = _note_engines(measurement, selection.engines)
    errors = measurement.counts.errors + sum(engine.failures for engine in selection.engines)
    latencies = _combine_latencies(metric, selection, span_latencies)
    count = latencies.value_count
    if not count:
        return replace(measurement, counts=measurement.counts._replace(errors=errors), total=errors)

    tail_ratio = None
    limit_seconds = objective.limits_seconds.get(metric, 0)
    threshold = Bounds(lower=limit_seconds, upper=limit_seconds)
    if objective.kind is ObjectiveKind.TAIL_RATIO:
        base = latencies.bound_percentile(objective.base_ratio)
        tail = latencies.bound_percentile(objective.target_ratio)
        tail_ratio = Bounds(
            lower=max(tail.lower / base.upper, 1) if base.upper else 1,
            upper=tail.upper / base.lower if tail.upper and base.lower else None,
        )
        factor = objective.ratio_limit
        threshold = Bounds(lower=base.lower * factor, upper=base.upper and base.upper * factor)
    fewest = latencies.count_up_to(threshold.lower).lower
    most = count if threshold.upper is None else latencies.count_up_to(threshold.upper).upper

    is_in_gaps = metric is LatencyMetric.TOKEN_GAP
    successes = measurement.requests_by_deployment.total() - errors
    unmeasured = 0 if is_in_gaps and not span_latencies.count else measurement.counts.unmeasured
    return replace(
        measurement,
        counts=SliCounts(fewest, count - most, errors, max(unmeasured, 0)),
        total=count + (round(errors * count / max(successes, 1)) if is_in_gaps else errors),
        undecided=most - fewest,
        counted="token gaps" if is_in_gaps else "requests",
        tail_ratio=tail_ratio.lower if tail_ratio and tail_ratio.is_exact else None,
        tail_ratio_bounds=tail_ratio if tail_ratio and not tail_ratio.is_exact else None,
        threshold_seconds=threshold.upper,
        has_spans_without_gaps=is_in_gaps and bool(selection.entries) and not span_latencies.count,
        gap_coverage_ratio=1 - unmeasured / max(successes, unmeasured, 1) if is_in_gaps else 1,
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
