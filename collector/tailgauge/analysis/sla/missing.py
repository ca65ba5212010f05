"""What an objective's counts may lack: unmonitored time, lost spans, and requests that lost their name."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

from tailgauge.analysis.sla.books import Books, distribution_of
from tailgauge.analysis.sla.choosing import ViewChooser
from tailgauge.analysis.sla.counting import concerns
from tailgauge.analysis.sla.measuring import Measured, Measurer
from tailgauge.analysis.sla.pauses import view_key
from tailgauge.analysis.sla.tenant_labels import find_unlabelled_periods
from tailgauge.analysis.sla.unmonitored import LOOKBACK_US, Gap, GapFinder
from tailgauge.model.history import Version
from tailgauge.model.ledger import Cell
from tailgauge.model.names import OVERFLOW_NAME
from tailgauge.model.objectives import EACH, Latency, Objective
from tailgauge.model.requests import Viewpoint
from tailgauge.model.skips import Loss
from tailgauge.model.standings import Subject
from tailgauge.model.times import Range, join_ranges

# A deployment that ran for ten minutes says little about the month in which it was silent.
_MAX_MISSED_PER_SEEN = 10


@dataclass(frozen=True)
class Missing:
    gaps: Mapping[str, Sequence[Gap]]  # By deployment.
    unmonitored_requests: float  # The subject's own, at its usual rate.
    lost_requests: int
    # Bad requests, or bad token gaps, that were stored under another name and may be the subject's.
    bad_without_tenant: int
    bad_in_overflow: int
    spanless_requests: int = 0  # The subject's share of those that only the engine counted, outside the gaps.

    @property
    def unmonitored(self) -> list[Range]:
        """The periods in which any of the subject's deployments was not monitored."""
        return join_ranges((gap.time_range for gaps in self.gaps.values() for gap in gaps), 0)

    def most_bad(self, measured: Measured) -> float:
        """How many more could be bad, in what the objective counts."""
        requests = sum(measured.requests_by_deployment.values())
        weight = measured.total / max(requests, 1) if measured.counted == "token gaps" else 1
        # The engine has counted the requests whose spans were lost.
        unseen_requests = self.unmonitored_requests + max(self.lost_requests, self.spanless_requests)
        return weight * unseen_requests + self.bad_without_tenant + self.bad_in_overflow


class MissingFinder:
    def __init__(self, books: Books, measurer: Measurer, only_tenant: str | None) -> None:
        self._books, self._measurer, self._only_tenant = books, measurer, only_tenant
        self.gap_finder, self._chooser = GapFinder(books), ViewChooser(books)
        # These are the same for all subjects, and there may be thousands of those.
        self._silent_deployments = cache(self._find_silent_deployments)
        self._losses_by_tenant = cache(self._group_losses)
        self._unlabelled_periods = cache(self._find_unlabelled_periods)
        self._anonymous_deployments = cache(self._find_anonymous_deployments)
        self._unnamed_cells = cache(self._select_unnamed_cells)
        self._first_requests = cache(books.ledger.first_requests)
        self._count_bad = cache(self._count_bad_cells)

    def find(
        self, version: Version, subject: Subject, span: Range, measured: Measured, settled: bool
    ) -> Missing:
        gaps, unmonitored_requests, spanless_requests = {}, 0.0, 0.0
        for name, view in measured.views.items():
            gaps[name] = self.gap_finder.gaps(name, view, span, settled)
            missed = sum(gap.missed_requests for gap in gaps[name])
            spanless = max(self.gap_finder.spanless_requests(name, span) - missed, 0)
            if missed or spanless:
                own = measured.requests_by_deployment[name]
                everyones = max(self._books.served_by_view(span)[name][view], own, 1)
                unmonitored_requests += own * min(missed / everyones, _MAX_MISSED_PER_SEEN)
                spanless_requests += own * spanless / everyones
        if subject.deployment is None and (silent := self._silent_deployments(span)):
            earlier = self._measure_earlier(version, subject, span)
            for name in silent & earlier.views.keys():
                gaps[name] = self.gap_finder.gaps(name, earlier.views[name], span, settled)
                silent_us = sum(gap.time_range.length_us for gap in gaps[name])
                served_us = self.gap_finder.lifetimes[name].cut_to(_week_before(span)).length_us
                missed_per_seen = min(silent_us / served_us, _MAX_MISSED_PER_SEEN)
                unmonitored_requests += earlier.requests_by_deployment[name] * missed_per_seen
        named = subject._replace(tenant=self._only_tenant or subject.tenant)
        return Missing(
            {name: found for name, found in gaps.items() if found},
            unmonitored_requests,
            self._count_lost(version.objective, named, span, measured),
            self._bad_without_tenant(version, subject, span, measured) if named.tenant else 0,
            self._bad_in_overflow(version, named, span, measured),
            round(spanless_requests),
        )

    def subjects_lost(self, objective: Objective, span: Range) -> set[Subject]:
        """The subjects of which enough requests for a verdict were lost. Some may have no others."""
        wanted = (objective.deployment, objective.model, objective.tenant)
        lost: Counter[Subject] = Counter()
        for loss in self._books.losses(span):
            names = (loss.deployment, None, loss.tenant)
            pairs = list(zip(wanted, names, strict=True))
            if self._only_tenant in (None, loss.tenant) and all(
                wish is None or (name is not None and wish in (EACH, name)) for wish, name in pairs
            ):
                lost[Subject(*(name if wish else None for wish, name in pairs))] += loss.requests
        return {subject for subject, requests in lost.items() if requests >= objective.min_requests}

    def unlabelled_periods(self, span: Range) -> dict[tuple[str, Viewpoint], list[Range]]:
        """By view, when its requests had lost their tenant."""
        if not self._anonymous_deployments(span):
            return {}
        reach = self._books.reach
        periods = self._unlabelled_periods(reach if span.cut_to(reach) == span else span)
        parts = {key: [one.cut_to(span) for one in own if one.overlaps(span)] for key, own in periods.items()}
        return {key: ranges for key, ranges in parts.items() if ranges}

    def _measure_earlier(self, version: Version, subject: Subject, span: Range) -> Measured:
        return self._measurer.measure(version, subject, _week_before(span))

    def _find_silent_deployments(self, span: Range) -> set[str]:
        """Those that may have had requests in the week before, and have none in the range."""
        lifetimes = self.gap_finder.lifetimes
        known = {name for name, lifetime in lifetimes.items() if lifetime.overlaps(_week_before(span))}
        return known and known - self._books.requests_by_deployment(span).keys()

    def _group_losses(self, span: Range) -> dict[str | None, list[Loss]]:
        groups: dict[str | None, list[Loss]] = {}
        for loss in self._books.losses(span):
            groups.setdefault(loss.tenant, []).append(loss)
        return groups

    def _count_lost(self, objective: Objective, subject: Subject, span: Range, measured: Measured) -> int:
        by_tenant = self._losses_by_tenant(span)
        tenants = by_tenant if subject.tenant is None else (subject.tenant, None)

        def may_be_own(loss: Loss) -> bool:
            view = measured.views.get(loss.deployment or "")
            # Another view's loss takes nothing from the view that is judged.
            if loss.vantage and (view.vantage if view else objective.measured_at) not in (None, loss.vantage):
                return False
            if loss.deployment is None or subject.deployment is not None:
                return loss.deployment in (None, subject.deployment)
            is_unknown = loss.deployment not in self.gap_finder.lifetimes
            is_named = subject.model is None and subject.tenant in (None, loss.tenant)
            return view is not None or is_named or is_unknown

        return sum(loss.requests for name in tenants for loss in by_tenant.get(name, []) if may_be_own(loss))

    def _find_anonymous_deployments(self, span: Range) -> set[str]:
        cells = self._books.cells(span, None)
        return {cell.audience.deployment for cell in cells if cell.audience.tenant is None and cell.requests}

    def _find_unlabelled_periods(self, span: Range) -> dict[tuple[str, Viewpoint], list[Range]]:
        with_lookback = Range(span.start_us - LOOKBACK_US, span.end_us)
        return find_unlabelled_periods(self._books.ledger, with_lookback, self._anonymous_deployments(span))

    def _bad_without_tenant(self, version: Version, subject: Subject, span: Range, measured: Measured) -> int:
        bad = 0
        for (name, view), periods in self.unlabelled_periods(span).items():
            if subject.deployment in (None, name):
                judged = measured.views.get(name) or self._measure_earlier(version, subject, span).views.get(
                    name
                )
                if judged and view_key(judged) == view_key(view):
                    whose = Subject(name, subject.model, None)
                    limits = _limits_of(version.objective, measured)
                    bad += sum(self._count_bad(version, whose, part, limits, view) for part in periods)
        return bad

    def _bad_in_overflow(self, version: Version, subject: Subject, span: Range, measured: Measured) -> int:
        cells = self._unnamed_cells(span, None)
        if OVERFLOW_NAME in subject or not any(OVERFLOW_NAME in key for key in cells):
            return 0
        spellings = (
            [name, OVERFLOW_NAME] if name and self._may_overflow(label, name, span) else [name]
            for label, name in subject._asdict().items()
        )
        return sum(
            self._count_bad(version, whose, span, _limits_of(version.objective, measured), None)
            for whose in map(Subject._make, product(*spellings))
            if whose != subject
        )

    def _may_overflow(self, label: str, name: str, span: Range) -> bool:
        """A name that was stored before the limit was reached keeps its place."""
        overflow_us = self._first_requests(span, label).get(OVERFLOW_NAME)
        with_lookback = Range(span.start_us - LOOKBACK_US, span.end_us)
        return (
            overflow_us is not None
            and self._first_requests(with_lookback, label).get(name, overflow_us) >= overflow_us
        )

    def _select_unnamed_cells(self, span: Range, metric: Latency | None) -> dict[Subject, list[Cell]]:
        """The cells without a tenant, or with the overflow name, by their three names."""
        groups: dict[Subject, list[Cell]] = {}
        for cell in self._books.cells(span, metric):
            if cell.audience.tenant is None or OVERFLOW_NAME in cell.audience[:3]:
                groups.setdefault(Subject(*cell.audience[:3]), []).append(cell)
        return groups

    def _count_bad_cells(
        self,
        version: Version,
        whose: Subject,
        span: Range,
        limits_seconds: tuple[tuple[Latency, float], ...],
        anonymous_in: Viewpoint | None,
    ) -> int:
        """Counts from histograms, as no objective tallies another name's requests. It errs upwards."""
        by_length_only = version.objective.model_copy(update=dict.fromkeys(Subject._fields))

        def select(metric: Latency | None) -> Iterator[Cell]:
            for names, cells in self._unnamed_cells(span, metric).items():
                if all(wish in (None, name) for wish, name in zip(whose, names, strict=True)):
                    for cell in cells:
                        is_wanted = anonymous_in is None or (
                            names.tenant is None and cell.audience.viewpoint == anonymous_in
                        )
                        if is_wanted and concerns(
                            by_length_only, cell.audience, cell.prompt_band_tokens, cell.outcome.failed
                        ):
                            yield cell

        def in_one_view(metric: Latency | None) -> list[Cell]:
            return self._chooser.choose(list(select(metric)), metric, span, whose, by_length_only).entries

        cells = in_one_view(None)
        failed = sum(cell.requests for cell in cells if cell.outcome.failed)
        slow = 0
        for metric, limit_seconds in limits_seconds:
            values = distribution_of(in_one_view(metric))
            slow += values.count - values.count_up_to(limit_seconds)
            if metric is Latency.TOKEN_GAP:  # A failed request weighs as much as an average one.
                failed *= max(values.count // max(sum(cell.requests for cell in cells) - failed, 1), 1)
        return failed + slow


def _week_before(span: Range) -> Range:
    return Range(span.start_us - LOOKBACK_US, span.start_us)


def _limits_of(objective: Objective, measured: Measured) -> tuple[tuple[Latency, float], ...]:
    if measured.ratio is not None and measured.threshold_seconds:
        return ((Latency(measured.basis), measured.threshold_seconds),)
    return tuple(objective.limits_seconds.items())
