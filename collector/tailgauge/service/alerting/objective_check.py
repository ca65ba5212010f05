"""Measures each objective over the windows that its alert rule needs, and runs that rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import sqlalchemy as sa

from tailgauge.alerts.links import DashboardLinks
from tailgauge.alerts.rules import burn_rate, tail_ratio
from tailgauge.alerts.rules.bad_requests import BurnCounts, FailureInspector, OutcomeCounter
from tailgauge.alerts.rules.objective_context import ObjectiveAlertContext
from tailgauge.analysis.slo.evaluator import SloEvaluator
from tailgauge.analysis.slo.reader import SliReader
from tailgauge.model.alerting.alerts import MAX_CLOCK_LEAD_US, OBJECTIVE_ALERTS
from tailgauge.model.alerting.state import AlertCondition
from tailgauge.model.config import CollectorConfig
from tailgauge.model.slo.history import ObjectiveVersion
from tailgauge.model.slo.objectives import WILDCARD, LatencyMetric, ObjectiveKind
from tailgauge.model.slo.sli import SliSource
from tailgauge.model.slo.status import SloStatus, SloSubject
from tailgauge.model.telemetry.failures import OutcomeCount
from tailgauge.model.telemetry.replicas import Replica
from tailgauge.model.times import MINUTE_US, TimeRange, ceil_to, floor_to
from tailgauge.service.alerting.last_seen import load_clock_lags_us, load_metrics_lags_us
from tailgauge.service.prometheus.status import load_source_statuses
from tailgauge.store.alerting.alerts import load_alerts
from tailgauge.store.diagnosis.incidents import load_all_findings
from tailgauge.store.diagnosis.request_failures import count_outcomes
from tailgauge.store.slo.policies import load_policy_history
from tailgauge.store.slo.sli_source import DatabaseSliSource
from tailgauge.store.telemetry.dimensions import load_replicas


def find_objective_conditions(
    connection: sa.Connection, config: CollectorConfig, links: DashboardLinks, now_us: int
) -> list[AlertCondition]:
    """Checks every current objective for each of its subjects, such as each deployment or each tenant."""
    history = load_policy_history(connection)
    firing_keys = {tracked.key for tracked in load_alerts(connection, names=OBJECTIVE_ALERTS)}
    metrics_lags_us = load_metrics_lags_us(
        connection, load_source_statuses(connection, config, now_us), now_us
    )
    late_metrics = {deployment: lag_us for deployment, lag_us in metrics_lags_us.items() if lag_us}
    clock_lags_us = late_metrics | load_clock_lags_us(connection, now_us)
    longest_window = _build_window_with_lead(burn_rate.MAX_WINDOW_US, now_us)
    edges_us = _list_window_edges_us(history.current_versions, clock_lags_us, now_us)
    # Metrics that were only imported are history, however recent, and must page nobody.
    source = DatabaseSliSource(connection, metrics_deployments=metrics_lags_us.keys())
    reader = SliReader(source, history, longest_window, edges_us)
    measurer = _WindowMeasurer(SloEvaluator(reader, ignore_missing_data=True), clock_lags_us, now_us)
    findings = [finding for _, finding in load_all_findings(connection, longest_window)]
    outcome_counter = _build_outcome_counter(connection, source)

    conditions: list[AlertCondition] = []
    for version in history.current_versions:
        is_tail_ratio = version.objective.kind is ObjectiveKind.TAIL_RATIO
        subjects_window = (
            _build_window(tail_ratio.LONG_WINDOW_US, now_us) if is_tail_ratio else longest_window
        )
        for subject in measurer.evaluator.list_subjects(version, subjects_window):
            windows = _SubjectWindows(measurer, version, subject)
            context = ObjectiveAlertContext(
                objective=version.objective,
                subject=subject,
                windows=windows,
                failures=FailureInspector(subject, outcome_counter, findings, now_us - windows.clock_lag_us),
                findings=findings,
                firing_keys=firing_keys,
                links=links,
                now_us=now_us,
            )
            if is_tail_ratio:
                conditions += tail_ratio.evaluate_tail_ratio_alert(context)
            else:
                conditions += burn_rate.evaluate_burn_rates(context, config.alert_policy)
    return conditions


class _WindowMeasurer:
    """What all the subjects of one check share: the evaluator with its cached reads, and the time."""

    def __init__(self, evaluator: SloEvaluator, clock_lags_us: Mapping[str, int], now_us: int) -> None:
        self.evaluator = evaluator
        self.now_us = now_us
        self._clock_lags_us = clock_lags_us
        self._split_versions: dict[ObjectiveVersion, ObjectiveVersion] = {}

    def find_clock_lag_us(self, version: ObjectiveVersion, subject: SloSubject) -> int:
        """Returns how far behind the slowest clock is among a subject's senders, or its metrics are."""
        if not self._clock_lags_us:
            return 0
        if subject.deployment:
            return self._clock_lags_us.get(subject.deployment, 0)
        window = _build_window_with_lead(burn_rate.MAX_WINDOW_US, self.now_us).clip_to(version.in_force)
        deployments = self.evaluator.measure(version, subject, window).views
        return max((self._clock_lags_us.get(deployment, 0) for deployment in deployments), default=0)

    def split_by_deployment(self, version: ObjectiveVersion) -> ObjectiveVersion:
        """Returns a version of a fleet-wide objective that can be measured for each deployment.

        It is the same object each time, so that the evaluator's caches apply to it.
        """
        if version not in self._split_versions:
            objective = version.objective.model_copy(update={"deployment": WILDCARD})
            self._split_versions[version] = replace(version, objective=objective)
        return self._split_versions[version]


class _SubjectWindows:
    """Implements `ObjectiveWindows` from the database. Windows reach further back for a clock that lags."""

    def __init__(self, measurer: _WindowMeasurer, version: ObjectiveVersion, subject: SloSubject) -> None:
        self.clock_lag_us = measurer.find_clock_lag_us(version, subject)
        self._measurer = measurer
        self._version = version
        self._subject = subject
        self._statuses: dict[int, SloStatus] = {}  # By the window's length.

    def count_events(self, window_us: int) -> BurnCounts:
        objective = self._version.objective
        measured = self._measurer.evaluator.measure(
            self._version, self._subject, self._build_range(window_us)
        )
        failed = measured.bad - measured.counts.slow
        if measured.counted == "token gaps":
            return BurnCounts(
                measured.total,
                measured.bad,
                failed,
                failed / max(measured.counts.errors, 1),
                measured.undecided,
            )
        if objective.metric is LatencyMetric.TOKEN_GAP and objective.kind is not ObjectiveKind.TAIL_RATIO:
            return BurnCounts(total=0, bad=0)  # It needs token gaps, and none were recorded.
        # Requests that lack the metric count in the total. If few have it, the failures would otherwise seem
        # to be nearly all of the traffic.
        return BurnCounts(
            measured.total + measured.counts.unmeasured, measured.bad, failed, undecided=measured.undecided
        )

    def count_events_by_deployment(self, window_us: int) -> dict[str, BurnCounts]:
        if self._subject.deployment:
            return {self._subject.deployment: self.count_events(window_us)}
        measured = self._measurer.evaluator.measure(
            self._version, self._subject, self._build_range(window_us)
        )
        split_version = self._measurer.split_by_deployment(self._version)
        counts = {}
        for deployment in measured.views:
            subject = self._subject._replace(deployment=deployment)
            counts[deployment] = _SubjectWindows(self._measurer, split_version, subject).count_events(
                window_us
            )
        return counts

    def evaluate(self, window_us: int) -> SloStatus:
        if window_us not in self._statuses:
            window = _build_window(self._add_lag(window_us), self._measurer.now_us)
            self._statuses[window_us] = self._measurer.evaluator.evaluate(
                self._version, self._subject, window
            )
        return self._statuses[window_us]

    def _add_lag(self, window_us: int) -> int:
        return min(window_us + self.clock_lag_us, burn_rate.MAX_WINDOW_US)

    def _build_range(self, window_us: int) -> TimeRange:
        """Returns the time in which a window's events are counted, while this version was in force."""
        window = _build_window_with_lead(self._add_lag(window_us), self._measurer.now_us)
        return window.clip_to(self._version.in_force)


def _build_window(window_us: int, now_us: int) -> TimeRange:
    """Returns this much time in whole minutes before the current minute, and the current minute too."""
    return TimeRange(floor_to(now_us, MINUTE_US) - window_us, ceil_to(now_us + 1, MINUTE_US))


def _build_window_with_lead(window_us: int, now_us: int) -> TimeRange:
    """Returns the same window, extended into the future to take in spans from a clock that is ahead."""
    start_us = _build_window(window_us, now_us).start_us
    return TimeRange(start_us, ceil_to(now_us + MAX_CLOCK_LEAD_US, MINUTE_US))


def _list_window_edges_us(
    versions: Sequence[ObjectiveVersion], clock_lags_us: Mapping[str, int], now_us: int
) -> list[int]:
    """Returns the times at which windows will start or end, so that all of them can be read at once."""
    windows_us = {tail_ratio.SHORT_WINDOW_US, tail_ratio.LONG_WINDOW_US}
    for version in versions:
        if version.objective.kind is not ObjectiveKind.TAIL_RATIO:
            windows_us.update(burn_rate.list_windows_us(version.objective))
    lags_us = {0, *clock_lags_us.values()}
    starts_us = [
        _build_window(window_us + lag_us, now_us).start_us for window_us in windows_us for lag_us in lags_us
    ]
    return [_build_window(0, now_us).end_us, *starts_us]


def _build_outcome_counter(connection: sa.Connection, source: SliSource) -> OutcomeCounter:
    """Returns a counter that reads the database only when it is called, and once for the same arguments."""
    get_replicas = cache(partial(load_replicas, connection))
    load_engine_totals = cache(source.load_engine_totals)

    @cache
    def count(deployment: str, time_range: TimeRange) -> list[tuple[Replica, OutcomeCount]]:
        replicas = get_replicas()
        replica_ids = [replica_id for replica_id in replicas if replicas[replica_id].deployment == deployment]
        counts = count_outcomes(connection, replica_ids, time_range)
        for engine in load_engine_totals(time_range):
            if engine.replica.deployment == deployment and not engine.rollup.is_traced:
                counts += engine.list_outcome_counts()
        return [(replicas[outcome_count.replica_id], outcome_count) for outcome_count in counts]

    return count
