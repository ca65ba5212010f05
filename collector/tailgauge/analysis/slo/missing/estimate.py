"""Estimates how many bad requests an objective's counts may lack for one subject.

Requests can be missing in several ways: they fell in unmonitored time, their spans were lost, their replica
was not scraped, only metrics that cannot judge the objective report them, they lost their tenant label, or
they were stored under the overflow name because there were too many distinct names.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product

from tailgauge.analysis.slo.measurement import SliMeasurement
from tailgauge.analysis.slo.measurer import SliMeasurer
from tailgauge.analysis.slo.missing.pauses import generalize_view
from tailgauge.analysis.slo.missing.tenant_labels import find_lost_label_periods
from tailgauge.analysis.slo.missing.unmonitored import (
    MonitoringGap,
    MonitoringGapFinder,
    extend_by_lookback,
    get_lookback_range,
)
from tailgauge.analysis.slo.reader import SliReader, count_failures, count_requests, merge_success_latencies
from tailgauge.analysis.slo.sli_counts import covers_cohort
from tailgauge.analysis.slo.views import SliViewSelector
from tailgauge.model.names import OVERFLOW_NAME
from tailgauge.model.slo.history import ObjectiveVersion
from tailgauge.model.slo.objectives import WILDCARD, LatencyMetric, Objective, ObjectiveKind
from tailgauge.model.slo.sli import CohortTotals
from tailgauge.model.slo.status import SloSubject
from tailgauge.model.telemetry.replicas import SYNTHETIC_SOURCES, Viewpoint
from tailgauge.model.telemetry.skips import RequestLoss
from tailgauge.model.times import TimeRange, merge_ranges

# At most this many requests are assumed missed for each one that was seen. A deployment that ran for ten
# minutes says little about the month in which it was silent.
_MAX_MISSED_PER_SEEN = 10

# Each metric with the seconds above which it is bad. It is a tuple so that it can be the key of a cache.
_LatencyLimits = tuple[tuple[LatencyMetric, float], ...]


@dataclass(frozen=True)
class MissingData:
    """What one subject's counts may lack in one time range."""

    gaps: Mapping[str, Sequence[MonitoringGap]] = field(default_factory=dict)  # By deployment.
    unmonitored_requests: float = 0  # The subject's requests that the gaps would usually have held.
    lost_requests: int = 0  # Requests that may be the subject's, and whose spans were rejected or lost.
    # The subject's share of the requests outside the gaps that the engine counted, but that left no span.
    spanless_requests: int = 0
    # The time in which single replicas without spans were not scraped, and their requests outside the gaps.
    unscraped_seconds: float = 0
    unscraped_requests: float = 0
    # Requests that may be the subject's and that only metrics report, and why those cannot judge them.
    unjudged_requests: int = 0
    metrics_obstacle: str | None = None
    # Bad requests, or bad token gaps, that may be the subject's but were stored under another name.
    bad_without_tenant: int = 0
    bad_in_overflow: int = 0

    @property
    def unmonitored(self) -> list[TimeRange]:
        """The periods in which any of the subject's deployments was not monitored."""
        return merge_ranges((gap.time_range for gaps in self.gaps.values() for gap in gaps), 0)

    def estimate_max_bad(self, measurement: SliMeasurement) -> int:
        """Returns how many more could be bad, in the measurement's unit: requests or token gaps."""
        units_per_request = 1.0
        if measurement.counted == "token gaps":
            units_per_request = measurement.total / max(measurement.requests_by_deployment.total(), 1)
        # The engine has counted the requests whose spans were lost, so these two overlap.
        unseen_requests = self.unmonitored_requests + max(self.lost_requests, self.spanless_requests)
        unseen_requests += self.unscraped_requests + self.unjudged_requests
        return round(units_per_request * unseen_requests + self.bad_without_tenant + self.bad_in_overflow)


NO_MISSING_DATA = MissingData()


class MissingDataEstimator:
    """Estimates the missing data of any subject. With `only_tenant`, every subject is that tenant's."""

    def __init__(self, reader: SliReader, measurer: SliMeasurer, only_tenant: str | None) -> None:
        self._reader = reader
        self._measurer = measurer
        self._only_tenant = only_tenant
        self._view_selector = SliViewSelector(reader)
        self.gap_finder = MonitoringGapFinder(reader)
        # These results are the same for many subjects, and there may be thousands of subjects.
        self._get_silent_deployments = cache(self._find_silent_deployments)
        self._get_losses_by_tenant = cache(self._group_losses_by_tenant)
        self._get_lost_label_periods = cache(self._find_lost_label_periods)
        self._get_deployments_with_unlabeled = cache(self._find_deployments_with_unlabeled)
        self._get_unattributed_cohorts = cache(self._group_unattributed_cohorts)
        self._get_first_request_times = cache(reader.source.load_first_request_times)
        self._get_unattributed_bad = cache(self._count_unattributed_bad)

    def estimate(
        self,
        version: ObjectiveVersion,
        subject: SloSubject,
        time_range: TimeRange,
        measurement: SliMeasurement,
        is_finished: bool,
    ) -> MissingData:
        """Returns what the subject's measurement may lack. `is_finished` says that the range is over."""
        gaps = {}
        unmonitored_requests = 0.0
        spanless_requests = 0.0
        unscraped_seconds = unscraped_requests = 0.0
        with_metrics = {engine.replica.deployment for engine in measurement.engines}
        for deployment, view in measurement.views.items():
            gaps[deployment] = self.gap_finder.find_gaps(deployment, view, time_range, is_finished)
            missed = sum(gap.missed_requests for gap in gaps[deployment])
            spanless = max(self.gap_finder.count_spanless_requests(deployment, time_range) - missed, 0)
            untraced = 0
            unscraped = 0.0
            if deployment in with_metrics:
                untraced = self._reader.count_untraced_by_deployment(time_range)[deployment]
                unscraped_time = self.gap_finder.find_unscraped_time(deployment, time_range)
                unscraped = max(unscraped_time.missed_requests - missed, 0)
                unscraped_seconds += unscraped_time.seconds if unscraped else 0
            if missed or spanless or unscraped:
                # Those are the whole deployment's. The subject is given its share of the traffic seen.
                subject_requests = measurement.requests_by_deployment[deployment]
                served = self._reader.count_served_by_view(time_range).get(deployment, Counter())[view]
                all_requests = max(served + untraced, subject_requests, 1)
                unscraped_requests += subject_requests * min(unscraped / all_requests, _MAX_MISSED_PER_SEEN)
                unmonitored_requests += subject_requests * min(missed / all_requests, _MAX_MISSED_PER_SEEN)
                spanless_requests += subject_requests * spanless / all_requests

        # A deployment that has fallen silent is not in the measurement, so last week's use stands in for it.
        if subject.deployment is None and (silent_deployments := self._get_silent_deployments(time_range)):
            lookback_range = get_lookback_range(time_range)
            earlier = self._measurer.measure(version, subject, lookback_range)
            for deployment in silent_deployments & earlier.views.keys():
                view = earlier.views[deployment]
                gaps[deployment] = self.gap_finder.find_gaps(deployment, view, time_range, is_finished)
                silent_us = sum(gap.time_range.length_us for gap in gaps[deployment])
                serving_us = self.gap_finder.lifetimes[deployment].clip_to(lookback_range).length_us
                missed_per_seen = min(silent_us / serving_us, _MAX_MISSED_PER_SEEN)
                unmonitored_requests += earlier.requests_by_deployment[deployment] * missed_per_seen

        full_subject = subject._replace(tenant=self._only_tenant or subject.tenant)
        bad_without_tenant = 0
        if full_subject.tenant:
            bad_without_tenant = self._count_bad_without_tenant(version, subject, time_range, measurement)
        return MissingData(
            gaps={deployment: gaps[deployment] for deployment in gaps if gaps[deployment]},
            unmonitored_requests=unmonitored_requests,
            lost_requests=self._count_lost(version.objective, full_subject, time_range, measurement),
            spanless_requests=round(spanless_requests),
            unscraped_seconds=unscraped_seconds,
            unscraped_requests=unscraped_requests,
            unjudged_requests=self._count_unjudged(version, subject, time_range, measurement),
            metrics_obstacle=self._measurer.get_metrics_obstacle(version.objective),
            bad_without_tenant=bad_without_tenant,
            bad_in_overflow=self._count_bad_in_overflow(version, full_subject, time_range, measurement),
        )

    def find_subjects_with_losses(self, objective: Objective, time_range: TimeRange) -> set[SloSubject]:
        """Returns the subjects that lost enough requests for a verdict. Some may have no others."""
        lost_requests: Counter[SloSubject] = Counter()
        for loss in self._reader.read_losses(time_range):
            subject = _find_subject_of_loss(objective, loss)
            if subject is not None and self._only_tenant in (None, loss.tenant):
                lost_requests[subject] += loss.requests
        return {subject for subject, requests in lost_requests.items() if requests >= objective.min_requests}

    def find_unlabeled_periods(self, time_range: TimeRange) -> dict[tuple[str, Viewpoint], list[TimeRange]]:
        """Returns the periods in which requests had lost their tenant label, by deployment and view."""
        if not self._get_deployments_with_unlabeled(time_range):
            return {}
        searched = self._reader.get_enclosing_range(time_range)
        periods_by_view = {}
        for key, periods in self._get_lost_label_periods(searched).items():
            if parts := [period.clip_to(time_range) for period in periods if period.overlaps(time_range)]:
                periods_by_view[key] = parts
        return periods_by_view

    def _find_silent_deployments(self, time_range: TimeRange) -> set[str]:
        """Returns the deployments that existed in the week before the range, and have no requests in it."""
        lookback_range = get_lookback_range(time_range)
        lifetimes = self.gap_finder.lifetimes
        recent = {deployment for deployment in lifetimes if lifetimes[deployment].overlaps(lookback_range)}
        if not recent:
            return set()
        recent -= self._reader.count_untraced_by_deployment(time_range).keys()
        return recent - self._reader.count_served_by_deployment(time_range).keys()

    def _count_unjudged(
        self,
        version: ObjectiveVersion,
        subject: SloSubject,
        time_range: TimeRange,
        measurement: SliMeasurement,
    ) -> int:
        """Counts the requests without spans that may be the subject's, if metrics cannot judge them."""
        objective = version.objective
        engines = self._measurer.list_engines(version, subject, time_range)
        if not engines or not measurement.views or not self._measurer.get_metrics_obstacle(objective):
            return 0
        # Any deployment has prompts of all lengths, but a tenant or a gateway uses only some deployments.
        may_use_all = not (objective.tenant or self._only_tenant or objective.measured_at)
        used_lately = self._measurer.find_deployments_used(version, get_lookback_range(time_range))
        unjudged = 0.0
        for engine in engines:
            deployment = engine.replica.deployment
            view = measurement.views.get(deployment)
            if view and view.source not in SYNTHETIC_SOURCES:
                # The subject is given its share of the traffic that left spans.
                subject_requests = measurement.requests_by_deployment[deployment]
                served = self._reader.count_served_by_view(time_range).get(deployment, Counter())[view]
                unjudged += engine.requests * subject_requests / max(served, subject_requests, 1)
            elif not view and (may_use_all or deployment in used_lately.get(subject, ())):
                unjudged += engine.requests
        return math.ceil(unjudged)

    def _group_losses_by_tenant(self, time_range: TimeRange) -> dict[str | None, list[RequestLoss]]:
        groups: dict[str | None, list[RequestLoss]] = {}
        for loss in self._reader.read_losses(time_range):
            groups.setdefault(loss.tenant, []).append(loss)
        return groups

    def _count_lost(
        self, objective: Objective, subject: SloSubject, time_range: TimeRange, measurement: SliMeasurement
    ) -> int:
        """Counts the requests that may be the subject's, and whose spans were rejected or lost."""
        losses_by_tenant = self._get_losses_by_tenant(time_range)
        # A loss whose tenant is unknown may be any tenant's.
        tenants = losses_by_tenant if subject.tenant is None else (subject.tenant, None)
        return sum(
            loss.requests
            for tenant in tenants
            for loss in losses_by_tenant.get(tenant, [])
            if self._may_belong_to_subject(loss, objective, subject, measurement)
        )

    def _may_belong_to_subject(
        self, loss: RequestLoss, objective: Objective, subject: SloSubject, measurement: SliMeasurement
    ) -> bool:
        view = measurement.views.get(loss.deployment or "")
        evaluated_vantage = view.vantage if view else objective.measured_at
        if loss.vantage and evaluated_vantage not in (None, loss.vantage):
            return False  # A loss in another view takes nothing from the view that is evaluated.
        if loss.deployment is None or subject.deployment is not None:
            return loss.deployment in (None, subject.deployment)
        # The subject covers all deployments, so the question is whether it could have used this one.
        is_used_by_subject = view is not None
        is_matched_by_name = subject.model is None and subject.tenant in (None, loss.tenant)
        return is_used_by_subject or is_matched_by_name or loss.deployment not in self.gap_finder.lifetimes

    def _find_deployments_with_unlabeled(self, time_range: TimeRange) -> set[str]:
        """Returns the deployments that have requests without a tenant."""
        return {
            cohort.labels.deployment
            for cohort in self._reader.read_cohort_totals(time_range, None)
            if cohort.labels.tenant is None and cohort.requests
        }

    def _find_lost_label_periods(self, searched: TimeRange) -> dict[tuple[str, Viewpoint], list[TimeRange]]:
        deployments = self._get_deployments_with_unlabeled(searched)
        return find_lost_label_periods(self._reader.source, extend_by_lookback(searched), deployments)

    def _count_bad_without_tenant(
        self,
        version: ObjectiveVersion,
        subject: SloSubject,
        time_range: TimeRange,
        measurement: SliMeasurement,
    ) -> int:
        """Counts the bad requests in the periods in which the subject's views had lost the tenant label."""
        bad = 0
        for (deployment, view), periods in self.find_unlabeled_periods(time_range).items():
            if subject.deployment not in (None, deployment):
                continue
            evaluated_view = measurement.views.get(deployment)
            if not evaluated_view:  # All of its requests may have lost the label, so the week before decides.
                earlier = self._measurer.measure(version, subject, get_lookback_range(time_range))
                evaluated_view = earlier.views.get(deployment)
            if evaluated_view and generalize_view(evaluated_view) == generalize_view(view):
                names = SloSubject(deployment, subject.model, None)
                limits = _get_latency_limits(version.objective, measurement)
                bad += sum(
                    self._get_unattributed_bad(version, names, period, limits, view) for period in periods
                )
        return bad

    def _count_bad_in_overflow(
        self,
        version: ObjectiveVersion,
        subject: SloSubject,
        time_range: TimeRange,
        measurement: SliMeasurement,
    ) -> int:
        """Counts the bad requests whose overflow name may stand for one of the subject's names."""
        unattributed = self._get_unattributed_cohorts(time_range, None)
        if OVERFLOW_NAME in subject or not any(OVERFLOW_NAME in names for names in unattributed):
            return 0
        # Each of the three names may have been replaced, so every combination is counted.
        possible_names = [
            [name, OVERFLOW_NAME] if name and self._may_have_overflowed(label, name, time_range) else [name]
            for label, name in subject._asdict().items()
        ]
        limits = _get_latency_limits(version.objective, measurement)
        return sum(
            self._get_unattributed_bad(version, names, time_range, limits, None)
            for names in map(SloSubject._make, product(*possible_names))
            if names != subject
        )

    def _may_have_overflowed(self, label: str, name: str, time_range: TimeRange) -> bool:
        """Returns whether the name was still unknown when the overflow began. A known one keeps its place."""
        overflow_us = self._get_first_request_times(time_range, label).get(OVERFLOW_NAME)
        if overflow_us is None:
            return False
        first_us = self._get_first_request_times(extend_by_lookback(time_range), label).get(name)
        return first_us is None or first_us >= overflow_us

    def _group_unattributed_cohorts(
        self, time_range: TimeRange, metric: LatencyMetric | None
    ) -> dict[SloSubject, list[CohortTotals]]:
        """Returns the cohorts that lack a tenant or have the overflow name, grouped by their names."""
        groups: dict[SloSubject, list[CohortTotals]] = {}
        for cohort in self._reader.read_cohort_totals(time_range, metric):
            labels = cohort.labels
            if labels.tenant is None or OVERFLOW_NAME in (labels.deployment, labels.model, labels.tenant):
                groups.setdefault(labels.names, []).append(cohort)
        return groups

    def _count_unattributed_bad(
        self,
        version: ObjectiveVersion,
        names: SloSubject,
        time_range: TimeRange,
        limits: _LatencyLimits,
        unlabeled_view: Viewpoint | None,
    ) -> int:
        """Counts the bad among the unattributed requests with these names, in which None matches any name.

        With `unlabeled_view`, only that view's requests without a tenant count. The objective has no stored
        counts under other names, so histograms are used. A request that misses two limits then counts twice,
        which errs on the safe side.
        """
        # The objective's names cannot match these requests, but its prompt lengths still apply.
        objective = version.objective.model_copy(update=dict.fromkeys(SloSubject._fields))

        def select_cohorts(metric: LatencyMetric | None) -> list[CohortTotals]:
            cohorts = [
                cohort
                for stored_names, group in self._get_unattributed_cohorts(time_range, metric).items()
                if all(name in (None, stored) for name, stored in zip(names, stored_names, strict=True))
                for cohort in group
                if covers_cohort(objective, cohort)
            ]
            if unlabeled_view is not None:
                cohorts = [
                    cohort
                    for cohort in cohorts
                    if cohort.labels.tenant is None and cohort.labels.viewpoint == unlabeled_view
                ]
            return self._view_selector.select(cohorts, metric, time_range, names, objective).entries

        cohorts = select_cohorts(None)
        failures = count_failures(cohorts)
        slow = 0
        for metric, limit_seconds in limits:
            latencies = merge_success_latencies(select_cohorts(metric))
            slow += latencies.count - latencies.count_up_to(limit_seconds)
            if metric is LatencyMetric.TOKEN_GAP:
                # A failed request counts as many bad gaps as an average request has.
                gaps_per_request = latencies.count // max(count_requests(cohorts) - failures, 1)
                failures *= max(gaps_per_request, 1)
        return failures + slow


def _find_subject_of_loss(objective: Objective, loss: RequestLoss) -> SloSubject | None:
    """Returns the subject that the loss surely belongs to, if any. A loss never names its model."""
    names = []
    for selector, name in zip(objective.selectors, (loss.deployment, None, loss.tenant), strict=True):
        if selector is not None and (name is None or selector not in (WILDCARD, name)):
            return None
        names.append(name if selector else None)
    return SloSubject(*names)


def _get_latency_limits(objective: Objective, measurement: SliMeasurement) -> _LatencyLimits:
    """Returns the objective's limits, or for a tail ratio the threshold that the measurement found."""
    if objective.kind is ObjectiveKind.TAIL_RATIO and measurement.threshold_seconds:
        return ((LatencyMetric(measurement.basis), measurement.threshold_seconds),)
    return tuple(objective.limits_seconds.items())
