"""Measures an objective's service level indicator (SLI): its good and total counts for one subject.

Most objectives are measured from the counts that `sli_counts` made when the requests were stored. Tail ratios
and objectives on token gaps are measured from histograms instead. For the time without spans, the engines'
metrics are added, which may leave some values undecided.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache

from tailgauge.analysis.slo.engines.bounds import BucketLatencies
from tailgauge.analysis.slo.engines.measurement import (
    add_engine_counts,
    add_engine_latencies,
    combine_latencies,
    has_token_gaps,
)
from tailgauge.analysis.slo.expired_counts import estimate_counts, find_uncounted_labels
from tailgauge.analysis.slo.measurement import SliMeasurement, apply_threshold
from tailgauge.analysis.slo.reader import SliReader, merge_success_latencies
from tailgauge.analysis.slo.sli_counts import covers_cohort, sum_counts
from tailgauge.analysis.slo.views import (
    SliEntry,
    SliViewSelector,
    ViewsByDeployment,
    ViewSelection,
)
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.history import ObjectiveVersion
from tailgauge.model.slo.objectives import WILDCARD, LatencyMetric, Objective, ObjectiveKind
from tailgauge.model.slo.sli import CohortTotals, LabeledCounts, SliLabels
from tailgauge.model.slo.status import SloStatus, SloSubject, Verdict
from tailgauge.model.telemetry.histograms import Distribution
from tailgauge.model.times import TimeRange

# Up to this many requests in the subject's deployments, exact latencies are read in place of histograms.
# Beyond it that is too slow, and is done only for a close call.
_MAX_EXACT_REQUESTS = 20_000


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
        return combine_latencies(metric, selection, merge_success_latencies(selection.entries))

    def count_bad(self, version: ObjectiveVersion, status: SloStatus, time_range: TimeRange) -> int | None:
        """Counts the bad in a part of a status's range, or returns None if that part has no data.

        A tail ratio keeps the threshold of the status's whole range, so that the parts add up to the whole.
        The undecided count as bad if the status is met, which gives the bound that the verdict needs.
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
            measurement = apply_threshold(fixed_limit, metric, selection, latencies, is_exact=True)
            measurement = add_engine_latencies(fixed_limit, metric, measurement, selection, latencies)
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
            total=counts.good + counts.slow + counts.errors,
            expired=expired,
            requests_by_deployment=requests_by_deployment,
            contradictions=selection.contradictions,
        )
        return add_engine_counts(objective, measurement, selection.engines)

    def _measure_from_histograms(
        self, version: ObjectiveVersion, subject: SloSubject, time_range: TimeRange
    ) -> SliMeasurement:
        """Measures from histograms, and again from exact latencies if they are few or it is a close call."""
        objective = version.objective
        metric = objective.metric
        assert metric
        selection = self._select_cohorts(version, subject, time_range, metric)
        is_gap_ratio = objective.kind is ObjectiveKind.TAIL_RATIO and metric is LatencyMetric.TOKEN_GAP
        if is_gap_ratio and not has_token_gaps(selection):
            # Without recorded gaps, TPOT is used. It can show a breach, but never that the gaps are good.
            metric = LatencyMetric.TPOT
            selection = self._select_cohorts(version, subject, time_range, metric)

        latencies = merge_success_latencies(selection.entries)
        has_histograms = any(
            isinstance(cohort.values, bytes) and cohort.values for cohort in selection.entries
        )
        measurement = apply_threshold(objective, metric, selection, latencies, is_exact=not has_histograms)

        served = self._reader.count_served_by_deployment(time_range)
        requests_to_read = sum(served.get(deployment, 0) for deployment in selection.views)
        if has_histograms and (measurement.is_close_call or requests_to_read <= _MAX_EXACT_REQUESTS):
            exact = self._read_exact_latencies(version, subject, time_range, metric, selection.views)
            # There are fewer exact values if retention has dropped some requests.
            if exact.count == latencies.count > 0:
                latencies = exact
                measurement = apply_threshold(objective, metric, selection, exact, is_exact=True)
        return add_engine_latencies(objective, metric, measurement, selection, latencies)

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
