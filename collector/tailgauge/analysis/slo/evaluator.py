"""Evaluates objectives: the status and the error budget of each subject over a time range.

Alerts, gauges, the API and reports all get their verdicts from `SloEvaluator`, so they cannot disagree.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from tailgauge.analysis.slo.engines.advice import describe_settling_edges
from tailgauge.analysis.slo.engines.bounds import BucketLatencies
from tailgauge.analysis.slo.measurement import SliMeasurement
from tailgauge.analysis.slo.measurer import SliMeasurer
from tailgauge.analysis.slo.missing.estimate import NO_MISSING_DATA, MissingData, MissingDataEstimator
from tailgauge.analysis.slo.missing.unmonitored import get_lookback_range
from tailgauge.analysis.slo.missing.verdicts import allow_for_missing_data
from tailgauge.analysis.slo.reader import SliReader
from tailgauge.analysis.slo.verdict_rules import (
    can_show_met,
    evaluate_measurement,
    is_mostly_unmeasured,
    list_contradictions,
    list_undecided_reasons,
)
from tailgauge.analysis.slo.verdicts import ReasonedVerdict, compute_allowed_bad, compute_binomial_interval
from tailgauge.model.calendars import to_local_datetime
from tailgauge.model.slo.history import ObjectiveVersion
from tailgauge.model.slo.objectives import WILDCARD, Objective, ObjectiveKind
from tailgauge.model.slo.status import (
    ErrorBudget,
    ObservedBounds,
    ObservedUnit,
    SloStatus,
    SloSubject,
    SpanCoverage,
    Verdict,
)
from tailgauge.model.times import SECOND_US, TimeRange, merge_ranges
from tailgauge.model.units import format_percent


class _SloEvaluation(NamedTuple):
    """The final verdict and what it rests on. A status and an error budget are both built from this."""

    measurement: SliMeasurement
    result: ReasonedVerdict
    coverage: SpanCoverage
    is_withheld: bool = False  # Coverage is too low for a contractual verdict.
    is_in_doubt: bool = False  # It would be met, were it not for missing data.


class _ObservedValue(NamedTuple):
    """The figure that an objective is about, such as P99 of TTFT, beside its limit."""

    value: float | None = None
    limit: float | None = None
    unit: ObservedUnit | None = None
    bounds: ObservedBounds | None = None  # Set in place of `value` if only these are known.


class _Attainment(NamedTuple):
    """The share of good requests with its confidence interval, or else its bounds."""

    ratio: float | None = None
    interval: tuple[float, float] | None = None
    bounds: tuple[float, float] | None = None


class SloEvaluator:
    """Gives the verdicts and error budgets of objectives, from the sums that a reader provides."""

    def __init__(
        self,
        reader: SliReader,
        only_tenant: str | None = None,
        finished_range: TimeRange | None = None,
        ignore_missing_data: bool = False,
    ) -> None:
        """With `only_tenant`, only that tenant's requests count, and nothing is revealed about others.

        `finished_range` is a range that is over, such as a report's. Within it, the time before monitoring
        began counts as unmonitored. `ignore_missing_data` evaluates only what was seen, which suits alerts,
        since they never claim that an objective is met.
        """
        self._reader = reader
        self._only_tenant = only_tenant
        self._finished_range = finished_range
        self._ignore_missing_data = ignore_missing_data
        self._measurer = SliMeasurer(reader, only_tenant)
        self.missing_data_estimator = MissingDataEstimator(reader, self._measurer, only_tenant)
        # A status, a budget and a credit often cover the same range, so these are cached.
        self.measure = cache(self._measurer.measure)
        self.estimate_missing_data = cache(self._estimate_missing_data)
        self._get_poorly_covered_by_subject = cache(self._find_poorly_covered_by_subject)

    def list_subjects(
        self, version: ObjectiveVersion, time_range: TimeRange, earlier: TimeRange | None = None
    ) -> list[SloSubject]:
        """Returns the subjects that get a verdict, in order of their names.

        Having no requests must not hide a subject. So they include subjects whose spans were lost, and
        deployments that an agent read or that had requests in the `earlier` range.
        """
        objective = version.objective
        time_range = time_range.clip_to(version.in_force)
        if self._only_tenant and objective.tenant not in (None, WILDCARD, self._only_tenant):
            return []

        subjects = self._measurer.list_subjects(version, time_range)
        subjects.update(self._get_poorly_covered_by_subject(version, time_range))
        if not self._ignore_missing_data:
            subjects.update(self.missing_data_estimator.find_subjects_with_losses(objective, time_range))
        if objective.selectors == (WILDCARD, None, None) and not self._only_tenant:
            deployments = {
                *self._reader.read_usage(time_range),
                *self._reader.count_served_by_deployment(time_range),
                *self._reader.count_served_by_deployment(earlier or time_range),
                *self._reader.count_untraced_by_deployment(earlier or time_range),
            }
            subjects.update(SloSubject(deployment) for deployment in deployments)

        # An objective without any data is still listed once, to say so. But a tenant is shown only the
        # objectives that its requests fell under, or that name it.
        if not subjects and (not self._only_tenant or objective.tenant == self._only_tenant):
            subjects = {SloSubject(*(None if name == WILDCARD else name for name in objective.selectors))}
        return sorted(subjects, key=lambda subject: [name or "" for name in subject])

    def evaluate(self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange) -> SloStatus:
        """Returns the status over the part of the range in which the version was in force, without budget."""
        objective = version.objective
        time_range = time_range.clip_to(version.in_force)
        evaluation = self._run_evaluation(version, subject, time_range)
        measurement = evaluation.measurement
        observed = self._compute_observed_value(version, subject, time_range, measurement)
        attainment = _compute_attainment(objective, evaluation)
        next_step = None
        if evaluation.result.bounds_disagree and not measurement.has_spans_without_gaps:
            all_objectives = self._reader.history.latest_policy.objectives
            next_step = describe_settling_edges(
                objective, measurement.metrics, measurement.engines, all_objectives
            )
        untraced_requests = sum(engine.requests for engine in measurement.engines)
        zone = self._reader.history.zone
        return SloStatus(
            objective=objective.name,
            version=version.number,
            kind=objective.kind,
            description=objective.description,
            contractual=objective.contractual,
            deployment=subject.deployment,
            model=subject.model,
            tenant=subject.tenant,
            simulated=measurement.simulated,
            start=to_local_datetime(time_range.start_us, zone),
            end=to_local_datetime(time_range.end_us, zone),
            verdict=evaluation.result.verdict,
            reason=evaluation.result.reason,
            next_step=next_step,
            withheld=evaluation.is_withheld,
            basis=measurement.basis,
            measured_at=measurement.vantage,
            coverage=self.redact_coverage(evaluation.coverage),
            counted=measurement.counted,
            total=measurement.total,
            good=measurement.counts.good,
            errors=measurement.counts.errors,
            unmeasured=measurement.counts.unmeasured,
            target_ratio=objective.target_ratio,
            attainment_ratio=attainment.ratio,
            attainment_interval=attainment.interval,
            undecided=measurement.undecided,
            attainment_bounds=attainment.bounds,
            traced_requests=measurement.requests_by_deployment.total() - untraced_requests,
            untraced_requests=untraced_requests,
            observed=observed.value,
            observed_bounds=observed.bounds,
            limit=observed.limit,
            unit=observed.unit,
            threshold_seconds=measurement.threshold_seconds,
        )

    def compute_budget(self, version: ObjectiveVersion, subject: SloSubject, end_us: int) -> ErrorBudget:
        """Returns the error budget over the objective's period up to `end_us`."""
        history = self._reader.history
        budget_range = history.get_budget_range(version, end_us)
        evaluation = self._run_evaluation(version, subject, budget_range)
        measurement = evaluation.measurement
        allowed = compute_allowed_bad(version.objective, measurement.total)
        # If only missing data stands in the way of "met", what is left is still known as an upper bound.
        is_known = evaluation.result.verdict is not Verdict.TOO_LITTLE_DATA or evaluation.is_in_doubt
        left_ratio = left_bounds = None
        if is_known and allowed:
            most_left = 1 - measurement.bad / allowed
            if measurement.undecided:
                left_bounds = (most_left - measurement.undecided / allowed, most_left)
            else:
                left_ratio = most_left
        return ErrorBudget(
            period=version.objective.period_label,
            start=to_local_datetime(budget_range.start_us, history.zone),
            end=to_local_datetime(budget_range.end_us, history.zone),
            total=measurement.total,
            bad=measurement.bad,
            allowed=allowed,
            left_ratio=left_ratio,
            undecided=measurement.undecided,
            left_bounds=left_bounds,
            is_upper_bound=evaluation.is_in_doubt,
        )

    def compute_seen_ratio(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> float:
        """Returns what was counted, as a share of that plus everything missing that could be bad.

        The attainment times this ratio is the attainment in the worst case.
        """
        measurement = self.measure(version, subject, time_range)
        missing_data = self.estimate_missing_data(version, subject, time_range)
        more_bad = missing_data.estimate_max_bad(measurement)
        return measurement.total / (measurement.total + more_bad) if more_bad else 1

    def explain_undecided(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> list[str]:
        """Returns sentences on why engines' metrics give only bounds, and on what would make them exact."""
        return list_undecided_reasons(version.objective, self.measure(version, subject, time_range))

    def is_simulated(self, version: ObjectiveVersion, subject: SloSubject, *time_ranges: TimeRange) -> bool:
        """Returns whether any of the subject's requests in any of the ranges are simulated."""
        return any(
            self.measure(version, subject, time_range.clip_to(version.in_force)).simulated
            for time_range in time_ranges
        )

    def is_finished(self, time_range: TimeRange) -> bool:
        """Returns whether the range lies within the `finished_range` that this evaluator was given."""
        return self._finished_range is not None and time_range.clip_to(self._finished_range) == time_range

    def redact_coverage(self, coverage: SpanCoverage) -> SpanCoverage:
        """Returns a copy that, for a tenant, lacks the counts that include other tenants' requests."""
        hidden_fields = dict.fromkeys(["spans", "finished", "lost", "untraced"]) if self._only_tenant else {}
        return coverage.model_copy(update=hidden_fields)

    def add_monitored_time(
        self,
        coverage: SpanCoverage,
        deployments: Iterable[str],
        unmonitored: Sequence[TimeRange],
        time_range: TimeRange,
    ) -> SpanCoverage:
        """Returns the coverage with the share of the deployments' time that was monitored.

        Their time begins with their first span, and excludes maintenance.
        """
        gap_finder = self.missing_data_estimator.gap_finder
        expected_ranges = list(unmonitored)
        for deployment in deployments:
            expected_ranges += gap_finder.find_expected_ranges(deployment, time_range)
        expected_us = sum(part.length_us for part in merge_ranges(expected_ranges, 0))
        if not expected_us:
            return coverage
        unmonitored_us = sum(period.length_us for period in unmonitored)
        return coverage.model_copy(
            update={
                "watched_ratio": 1 - unmonitored_us / expected_us,
                "unmonitored_seconds": unmonitored_us / SECOND_US,
            }
        )

    def _estimate_missing_data(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> MissingData:
        if self._ignore_missing_data:
            return NO_MISSING_DATA
        measurement = self.measure(version, subject, time_range)
        is_finished = self.is_finished(time_range)
        return self.missing_data_estimator.estimate(version, subject, time_range, measurement, is_finished)

    def _find_poorly_covered_by_subject(
        self, version: ObjectiveVersion, time_range: TimeRange
    ) -> dict[SloSubject, set[str]]:
        """Returns, for each subject, the deployments that it used lately and that now have low coverage.

        If all of a deployment's spans are lost, only earlier traffic can tell whose requests they were.
        """
        poorly_covered = self._reader.find_poorly_covered(time_range)
        if not poorly_covered:
            return {}
        used_by_subject = self._measurer.find_deployments_used(version, get_lookback_range(time_range))
        return {
            subject: deployments & poorly_covered
            for subject, deployments in used_by_subject.items()
            if deployments & poorly_covered
        }

    def _run_evaluation(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> _SloEvaluation:
        """Gives the verdict on what was seen, and then weakens it for missing data and for low coverage."""
        objective = version.objective
        history = self._reader.history
        measurement = self.measure(version, subject, time_range)
        missing_data = self.estimate_missing_data(version, subject, time_range)

        seen_result = evaluate_measurement(objective, measurement)
        obstacle = self._measurer.get_metrics_obstacle(objective)
        if obstacle and not measurement.views and self._measurer.list_engines(version, subject, time_range):
            reason = f"No span was seen for it, and it cannot be judged from metrics, which {obstacle}."
            seen_result = seen_result._replace(reason=reason)
        for_tenant = self._only_tenant is not None
        result = allow_for_missing_data(
            objective, measurement, seen_result, missing_data, history.zone, for_tenant
        )
        is_in_doubt = result.verdict is not seen_result.verdict

        engine_coverage = self._find_lowest_coverage(version, subject, time_range, measurement)
        deployments = {*measurement.views, *missing_data.gaps}
        coverage = self.add_monitored_time(engine_coverage, deployments, missing_data.unmonitored, time_range)
        coverage = coverage.with_lost(measurement.requests_by_deployment.total(), missing_data.lost_requests)

        # The minimum is that of the range's end, or of when the version was written if that is later.
        min_ratio = history.get_policy_at(max(time_range.end_us - 1, version.written_us)).min_coverage_ratio
        if _is_below(engine_coverage, min_ratio):
            low_coverage = f"Only {coverage.label} of the requests that the engine finished left a span"
        elif _is_below(coverage, min_ratio) and not _is_breached_regardless(
            objective, measurement, missing_data
        ):
            low_coverage = (
                f"Only {coverage.label} of the requests were recorded, as spans were rejected or lost"
            )
        else:
            return _SloEvaluation(measurement, result, coverage, is_in_doubt=is_in_doubt)

        if not objective.contractual:
            result = result.add_reason(f"{low_coverage}.")
            return _SloEvaluation(measurement, result, coverage, is_in_doubt=is_in_doubt)
        sentences = [
            f"{low_coverage}, and a contractual verdict needs {format_percent(min_ratio)}.",
            *list_contradictions(measurement),
        ]
        withheld_result = ReasonedVerdict(Verdict.TOO_LITTLE_DATA, " ".join(sentences))
        return _SloEvaluation(measurement, withheld_result, coverage, is_withheld=True)

    def _find_lowest_coverage(
        self,
        version: ObjectiveVersion,
        subject: SloSubject,
        time_range: TimeRange,
        measurement: SliMeasurement,
    ) -> SpanCoverage:
        """Returns the coverage of the least covered deployment that may have served the subject."""
        deployments = set(measurement.views)
        if subject.deployment:
            deployments.add(subject.deployment)
        deployments.update(self._get_poorly_covered_by_subject(version, time_range).get(subject, ()))
        if subject == SloSubject() and not self._only_tenant:
            deployments.update(self._reader.read_usage(time_range))
        # A deployment that has only metrics for the subject loses no spans. If those cannot judge the
        # objective, its requests count as missing data.
        deployments -= self._reader.count_untraced_by_deployment(time_range).keys() - measurement.views.keys()
        with_metrics = {engine.replica.deployment for engine in measurement.engines}
        coverages = [
            self._reader.compute_coverage(
                time_range, deployment, measurement.views.get(deployment), deployment in with_metrics
            )
            for deployment in sorted(deployments)
        ]
        return min(
            coverages,
            key=lambda coverage: math.inf if coverage.ratio is None else coverage.ratio,
            default=SpanCoverage(),
        )

    def _compute_observed_value(
        self,
        version: ObjectiveVersion,
        subject: SloSubject,
        time_range: TimeRange,
        measurement: SliMeasurement,
    ) -> _ObservedValue:
        """Returns the tail ratio, goodput, speed or percentile that the objective is about."""
        objective = version.objective
        counts = measurement.counts
        if objective.kind is ObjectiveKind.TAIL_RATIO:
            ratio = measurement.tail_ratio_bounds
            bounds = (ratio.lower, ratio.upper) if ratio else None
            return _ObservedValue(measurement.tail_ratio, objective.ratio_limit, "times", bounds)
        if objective.kind is ObjectiveKind.GOODPUT and measurement.undecided:
            length_seconds = time_range.length_us / SECOND_US
            bounds = (counts.good / length_seconds, (counts.good + measurement.undecided) / length_seconds)
            return _ObservedValue(None, None, "requests_per_second", bounds)
        if objective.kind is ObjectiveKind.GOODPUT:
            good_per_second = counts.good * SECOND_US / time_range.length_us if measurement.total else None
            return _ObservedValue(good_per_second, None, "requests_per_second")
        metric = objective.metric
        if metric is None:  # Availability has no figure besides its attainment.
            return _ObservedValue()
        if measurement.engines:
            buckets = self._measurer.get_bucket_latencies(version, subject, time_range, metric)
            return _bound_observed_latency(objective, objective.limits_seconds[metric], buckets)

        latencies = self._measurer.get_distribution(version, subject, time_range, metric)
        seconds = (
            latencies.compute_percentiles([100 * objective.target_ratio])[0] if latencies.count else None
        )
        limit_seconds = objective.limits_seconds[metric]
        if objective.kind is ObjectiveKind.TOKENS_PER_SECOND:
            speed = 1 / seconds if seconds else None
            return _ObservedValue(speed, round(1 / limit_seconds, 9), "tokens_per_second")
        # The percentile comes from a histogram. If the exact counts show that it is within the limit, the
        # histogram's error must not put it on the other side.
        if seconds and counts.slow < compute_allowed_bad(objective, counts.good + counts.slow) - 1:
            seconds = min(seconds, limit_seconds)
        return _ObservedValue(seconds, limit_seconds, "seconds")


def _bound_observed_latency(
    objective: Objective, limit_seconds: float, latencies: BucketLatencies
) -> _ObservedValue:
    """Returns the bounds that buckets put on the objective's percentile, or on its speed."""
    seconds = latencies.bound_percentile(objective.target_ratio) if latencies.value_count else None
    if objective.kind is not ObjectiveKind.TOKENS_PER_SECOND:
        return _ObservedValue(
            None, limit_seconds, "seconds", (seconds.lower, seconds.upper) if seconds else None
        )
    speeds = None
    if seconds:
        speeds = (1 / seconds.upper if seconds.upper else 0, 1 / seconds.lower if seconds.lower else None)
    return _ObservedValue(None, round(1 / limit_seconds, 9), "tokens_per_second", speeds)


def _compute_attainment(objective: Objective, evaluation: _SloEvaluation) -> _Attainment:
    """Returns the share of good requests, or nothing if it would mislead."""
    measurement = evaluation.measurement
    is_meaningful = evaluation.result.verdict is Verdict.BREACHED or can_show_met(objective, measurement)
    if not measurement.total or measurement.expired > measurement.total or not is_meaningful:
        return _Attainment()
    # If most requests lack the metric, the best case is given, as it is in the verdict's reason.
    assumed_good = measurement.counts.unmeasured if is_mostly_unmeasured(measurement) else 0
    good = measurement.counts.good + assumed_good
    total = measurement.total + assumed_good
    if measurement.undecided:
        return _Attainment(bounds=(good / total, (good + measurement.undecided) / total))
    return _Attainment(good / total, compute_binomial_interval(good, total))


def _is_below(coverage: SpanCoverage, min_ratio: float) -> bool:
    return coverage.ratio is not None and coverage.ratio < min_ratio


def _is_breached_regardless(
    objective: Objective, measurement: SliMeasurement, missing_data: MissingData
) -> bool:
    """Returns whether the objective is breached even if every request whose span was lost had been good."""
    growth = 1 + missing_data.lost_requests / max(measurement.requests_by_deployment.total(), 1)
    return measurement.bad > compute_allowed_bad(objective, round(measurement.total * growth))
