"""Chooses one view of each deployment for an objective, so that no request is counted twice.

The engine, a gateway and a client may all report the same request. The rule that picks among them is
`model.correlation.views.choose_view`, which summaries use too. This module applies it to the sums that
objectives are evaluated from, for one subject at a time.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Generic, NamedTuple, TypeVar

from tailgauge.analysis.correlation.contradictions import (
    ViewData,
    covers_untraced_requests,
    find_contradiction,
)
from tailgauge.analysis.slo.reader import SliReader, count_failures, count_requests, merge_success_latencies
from tailgauge.analysis.slo.sli_counts import covers_cohort, sum_counts
from tailgauge.model.correlation.views import ViewCounts, choose_view, compute_gap_coverage
from tailgauge.model.slo.engine_totals import EngineTotals
from tailgauge.model.slo.objectives import LatencyMetric, Objective
from tailgauge.model.slo.sli import CohortTotals, LabeledCounts, SliCounts
from tailgauge.model.slo.status import SloSubject
from tailgauge.model.telemetry.histograms import count_values
from tailgauge.model.telemetry.replicas import SYNTHETIC_SOURCES, Vantage, Viewpoint
from tailgauge.model.times import TimeRange

# Either kind of sum that an objective is evaluated from. Both have `labels`.
SliEntry = TypeVar("SliEntry", CohortTotals, LabeledCounts)
ViewsByDeployment = dict[str, Viewpoint]
# The metrics that views are compared by, each with its limit in seconds, or None for the whole distribution.
_ComparedLimits = tuple[tuple[LatencyMetric, float | None], ...]

_ENGINE_VIEW = Viewpoint(Vantage.ENGINE)
# A canary or a benchmark is preferred to an engine's metrics only if it sent this share of their requests.
_MIN_SYNTHETIC_TRAFFIC_RATIO = 0.8


class ViewSelection(NamedTuple, Generic[SliEntry]):
    """The chosen view of each deployment, and the entries to count."""

    views: ViewsByDeployment
    # The successes of each chosen view, and the failures of whichever view saw the most failures.
    entries: list[SliEntry]
    # By deployment, a sentence for each view that was rejected because the views behind it contradict it.
    contradictions: dict[str, list[str]]
    engines: Sequence[EngineTotals] = ()  # What only engines' metrics report. It counts beside `entries`.

    def add_engines(self, engines: Sequence[EngineTotals]) -> "ViewSelection[SliEntry]":
        """Returns the selection with the traffic that left no spans, which adds to that of any real view.

        A canary's or a benchmark's requests are among those that the engine counts, so just one of the two is
        kept. A canary's failures always are, since the engine may not have seen them.
        """
        untraced: Counter[str] = Counter()
        for engine in engines:
            untraced[engine.replica.deployment] += engine.requests
        views = dict(self.views)
        entries = self.entries
        for deployment, requests in list(untraced.items()):
            if views.setdefault(deployment, _ENGINE_VIEW).source not in SYNTHETIC_SOURCES:
                continue
            generated = [entry for entry in entries if entry.labels.deployment == deployment]
            if _summarize_entries(generated, None).requests >= _MIN_SYNTHETIC_TRAFFIC_RATIO * requests:
                del untraced[deployment]
            else:
                views[deployment] = _ENGINE_VIEW
                entries = [entry for entry in entries if entry.labels.deployment != deployment]
                entries += filter_by_outcome(generated, is_failure=True)
        counted = [engine for engine in engines if engine.replica.deployment in untraced]
        return ViewSelection(views, entries, self.contradictions, counted)


class SliViewSelector:
    """Chooses each deployment's view, and rejects one that looks better than the views behind it allow."""

    def __init__(self, reader: SliReader) -> None:
        self._reader = reader
        # These two are the same for all subjects, so they are cached.
        self._get_cohort_index = cache(self._build_cohort_index)
        self._get_overall_contradiction = cache(self._find_overall_contradiction)

    def select(
        self,
        entries: Sequence[SliEntry],
        metric: LatencyMetric | None,
        time_range: TimeRange,
        subject: SloSubject,
        objective: Objective | None = None,
    ) -> ViewSelection[SliEntry]:
        """Chooses among `entries`, which are the subject's sums in the range from all views.

        If the entries are cohort totals, `metric` is the one whose latencies they hold.
        """
        required_vantage = objective.measured_at if objective else None
        limits = _choose_compared_limits(objective, metric)

        def find_view_contradiction(deployment: str, view: Viewpoint) -> str | None:
            if view == _ENGINE_VIEW:  # Nothing lies behind the engine.
                return None
            if len(self._reader.count_served_by_view(time_range).get(deployment, ())) < 2:
                return None
            # Views are compared twice. All traffic is needed because the engine may not know the tenant, and
            # the subject's alone because one tenant's requests may vanish among all the others.
            if contradiction := self._get_overall_contradiction(time_range, deployment, view, limits):
                return contradiction
            return find_contradiction(
                view,
                self._collect_view_data(time_range, deployment, subject, objective),
                dict(limits),
                must_be_representative=required_vantage is None,
                covers_untraced=self._covers_untraced_requests(time_range, deployment, view),
            )

        return _select_entries(entries, metric, required_vantage, find_view_contradiction)

    def _find_overall_contradiction(
        self, time_range: TimeRange, deployment: str, view: Viewpoint, limits: _ComparedLimits
    ) -> str | None:
        """Compares the view with the others on all of the deployment's traffic."""
        return find_contradiction(
            view,
            self._collect_view_data(time_range, deployment, SloSubject(), None),
            dict(limits),
            must_be_representative=False,
            covers_untraced=self._covers_untraced_requests(time_range, deployment, view),
        )

    def _covers_untraced_requests(self, time_range: TimeRange, deployment: str, view: Viewpoint) -> bool:
        return covers_untraced_requests(
            self._reader.compute_coverage(time_range, deployment, view),
            self._reader.compute_coverage(time_range, deployment, _ENGINE_VIEW),
        )

    def _collect_view_data(
        self, time_range: TimeRange, deployment: str, subject: SloSubject, objective: Objective | None
    ) -> dict[Viewpoint, ViewData]:
        """Returns what each view saw of the subject's requests. Latencies are read only when compared."""

        @cache
        def group_by_view(metric: LatencyMetric | None) -> dict[Viewpoint, list[CohortTotals]]:
            groups = defaultdict(list)
            for cohort in self._get_cohort_index(time_range, metric).get((deployment, subject.tenant), ()):
                if subject.model not in (None, cohort.labels.model):
                    continue
                if not objective or covers_cohort(objective, cohort):
                    groups[cohort.labels.viewpoint].append(cohort)
            return groups

        def build_view_data(view: Viewpoint, cohorts: list[CohortTotals]) -> ViewData:
            return ViewData(
                requests=count_requests(cohorts),
                errors=count_failures(cohorts),
                get_counts=lambda metric: _summarize_cohorts(group_by_view(metric)[view], metric),
                get_distribution=cache(lambda metric: merge_success_latencies(group_by_view(metric)[view])),
            )

        return {view: build_view_data(view, cohorts) for view, cohorts in group_by_view(None).items()}

    def _build_cohort_index(
        self, time_range: TimeRange, metric: LatencyMetric | None
    ) -> dict[tuple[str, str | None], list[CohortTotals]]:
        """Groups cohorts by deployment and tenant. The tenant None holds the cohorts of all tenants."""
        index = defaultdict(list)
        for cohort in self._reader.read_cohort_totals(time_range, metric):
            for tenant in {None, cohort.labels.tenant}:
                index[cohort.labels.deployment, tenant].append(cohort)
        return index


def compute_cohort_gap_coverage(cohorts: Sequence[CohortTotals]) -> float:
    """Returns the share of the successful requests' tokens whose gaps were recorded."""
    successes = [cohort for cohort in cohorts if not cohort.outcome.is_failure]
    output_tokens = sum(cohort.output_tokens for cohort in successes)
    gap_tokens = sum(cohort.gap_tokens for cohort in successes)
    return compute_gap_coverage(count_requests(successes), output_tokens, gap_tokens)


def _choose_compared_limits(objective: Objective | None, metric: LatencyMetric | None) -> _ComparedLimits:
    if objective and objective.limits_seconds:
        return tuple(objective.limits_seconds.items())
    if metric is LatencyMetric.TOKEN_GAP:
        # If the engine behind a view records no gaps, the two can only be compared by TPOT.
        return ((metric, None), (LatencyMetric.TPOT, None))
    return ((metric, None),) if metric else ()


def _select_entries(
    entries: Iterable[SliEntry],
    metric: LatencyMetric | None,
    required_vantage: Vantage | None,
    find_view_contradiction: Callable[[str, Viewpoint], str | None],
) -> ViewSelection[SliEntry]:
    """Applies `choose_view` to each deployment, and keeps the entries of the views that it chose."""
    grouped: dict[str, dict[Viewpoint, list[SliEntry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        if required_vantage in (None, entry.labels.vantage):
            grouped[entry.labels.deployment][entry.labels.viewpoint].append(entry)

    selection: ViewSelection[SliEntry] = ViewSelection({}, [], {})
    for deployment, entries_by_view in grouped.items():
        view_counts = _summarize_views(entries_by_view, metric)
        choice = choose_view(view_counts, partial(find_view_contradiction, deployment))
        if choice.contradictions:
            selection.contradictions[deployment] = list(choice.contradictions.values())
        if choice.primary is None:
            continue
        selection.views[deployment] = choice.primary
        if choice.primary == choice.failure_view:
            selection.entries.extend(entries_by_view[choice.primary])
        else:
            selection.entries.extend(filter_by_outcome(entries_by_view[choice.primary], is_failure=False))
            selection.entries.extend(filter_by_outcome(entries_by_view[choice.failure_view], is_failure=True))
    return selection


def _summarize_views(
    entries_by_view: Mapping[Viewpoint, list[SliEntry]], metric: LatencyMetric | None
) -> dict[Viewpoint, ViewCounts]:
    """Returns the counts by which `choose_view` ranks the views."""
    if len(entries_by_view) == 1:  # A single view needs no ranking, which saves counting its histograms.
        return dict.fromkeys(entries_by_view, ViewCounts(0, 0, 0))
    return {view: _summarize_entries(entries, metric) for view, entries in entries_by_view.items()}


def _summarize_entries(
    entries: Sequence[CohortTotals | LabeledCounts], metric: LatencyMetric | None
) -> ViewCounts:
    labeled_counts = [entry for entry in entries if isinstance(entry, LabeledCounts)]
    if not labeled_counts:
        return _summarize_cohorts([entry for entry in entries if isinstance(entry, CohortTotals)], metric)
    counts = sum_counts(labeled_counts)
    undecided = sum(entry.undecided for entry in labeled_counts)
    measured = counts.good + counts.slow + undecided
    return ViewCounts(sum(counts) + undecided, counts.errors, measured / max(measured + counts.unmeasured, 1))


def _summarize_cohorts(cohorts: Sequence[CohortTotals], metric: LatencyMetric | None) -> ViewCounts:
    requests = count_requests(cohorts)
    errors = count_failures(cohorts)
    if metric is LatencyMetric.TOKEN_GAP:
        return ViewCounts(requests, errors, compute_cohort_gap_coverage(cohorts))
    measured = sum(count_values(cohort.values) for cohort in cohorts if not cohort.outcome.is_failure)
    return ViewCounts(requests, errors, measured / max(requests - errors, 1))


def filter_by_outcome(entries: Sequence[SliEntry], is_failure: bool) -> list[SliEntry]:
    """Returns only the failed requests of the entries, or only the successful ones."""
    filtered: list[SliEntry] = []
    for entry in entries:
        if isinstance(entry, CohortTotals):
            if entry.outcome.is_failure == is_failure:
                filtered.append(entry)
        elif is_failure:
            filtered.append(LabeledCounts(entry.labels, SliCounts(errors=entry.counts.errors)))
        else:
            filtered.append(entry._replace(counts=entry.counts._replace(errors=0)))
    return filtered
