"""One view of each deployment, out of a ledger's entries."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Generic, NamedTuple, TypeVar

from tailgauge.analysis.contradictions import ViewData, covers_untraced, find_contradiction
from tailgauge.analysis.sla.books import Books, distribution_of
from tailgauge.analysis.sla.counting import concerns
from tailgauge.model.distribution import count_of
from tailgauge.model.ledger import Cell, Counts, Tally
from tailgauge.model.objectives import Latency, Objective
from tailgauge.model.requests import Vantage, Viewpoint
from tailgauge.model.standings import Subject
from tailgauge.model.times import Range
from tailgauge.model.views import Reach, choose_view, gap_coverage

Entry = TypeVar("Entry", Cell, Tally)
Views = dict[str, Viewpoint]  # By deployment.
_Limits = tuple[tuple[Latency, float | None], ...]


class Chosen(NamedTuple, Generic[Entry]):
    views: Views
    entries: list[Entry]  # The leading view's successes, with the failures of the view that saw the most.
    set_aside: dict[str, list[str]]  # By deployment, why views that would have led do not.


class ViewChooser:
    """Picks each deployment's view, and passes over one that the views behind it contradict."""

    def __init__(self, books: Books) -> None:
        self._books = books
        self._cells_by_tenant = cache(self._index_cells)
        self._contradiction_overall = cache(self._find_contradiction_overall)

    def choose(
        self,
        entries: Sequence[Entry],
        metric: Latency | None,
        time_range: Range,
        subject: Subject,
        objective: Objective | None = None,
    ) -> Chosen[Entry]:
        """`entries` are the subject's in the range. Cells among them hold the values of `metric`."""
        wanted = objective.measured_at if objective else None
        limits = _limits_in_question(objective, metric)

        def contradiction(deployment: str, viewpoint: Viewpoint) -> str | None:
            if viewpoint == Viewpoint(Vantage.ENGINE):
                return None
            if len(self._books.served_by_view(time_range).get(deployment, ())) < 2:
                return None
            # The engine may not know the tenant, and one tenant's requests may vanish among all the others.
            return self._contradiction_overall(time_range, deployment, viewpoint, limits) or (
                find_contradiction(
                    viewpoint,
                    self._view_data(time_range, deployment, subject, objective),
                    dict(limits),
                    speaks_for_all=wanted is None,
                    covers_untraced=self._covers_untraced(time_range, deployment, viewpoint),
                )
            )

        return _choose(entries, metric, wanted, contradiction)

    def _find_contradiction_overall(
        self, time_range: Range, deployment: str, viewpoint: Viewpoint, limits: _Limits
    ) -> str | None:
        views = self._view_data(time_range, deployment, Subject(), None)
        is_counted = self._covers_untraced(time_range, deployment, viewpoint)
        return find_contradiction(
            viewpoint, views, dict(limits), speaks_for_all=False, covers_untraced=is_counted
        )

    def _covers_untraced(self, time_range: Range, deployment: str, viewpoint: Viewpoint) -> bool:
        coverage = partial(self._books.coverage, time_range, deployment)
        return covers_untraced(coverage(viewpoint), coverage(Viewpoint(Vantage.ENGINE)))

    def _view_data(
        self, time_range: Range, deployment: str, subject: Subject, objective: Objective | None
    ) -> dict[Viewpoint, ViewData]:
        @cache
        def by_view(metric: Latency | None) -> dict[Viewpoint, list[Cell]]:
            groups = defaultdict(list)
            for cell in self._cells_by_tenant(time_range, metric).get((deployment, subject.tenant), ()):
                if subject.model in (None, cell.audience.model) and (
                    not objective
                    or concerns(objective, cell.audience, cell.prompt_band_tokens, cell.outcome.failed)
                ):
                    groups[cell.audience.viewpoint].append(cell)
            return groups

        def data_of(viewpoint: Viewpoint, cells: list[Cell]) -> ViewData:
            reach = _reach(cells, None)
            return ViewData(
                reach.requests,
                reach.errors,
                lambda metric: _reach(by_view(metric)[viewpoint], metric),
                cache(lambda metric: distribution_of(by_view(metric)[viewpoint])),
            )

        return {viewpoint: data_of(viewpoint, cells) for viewpoint, cells in by_view(None).items()}

    def _index_cells(
        self, time_range: Range, metric: Latency | None
    ) -> dict[tuple[str, str | None], list[Cell]]:
        """Groups cells by deployment and tenant. The tenant None has those of all tenants."""
        index = defaultdict(list)
        for cell in self._books.cells(time_range, metric):
            for tenant in {None, cell.audience.tenant}:
                index[cell.audience.deployment, tenant].append(cell)
        return index


def _limits_in_question(objective: Objective | None, metric: Latency | None) -> _Limits:
    if objective and objective.limits_seconds:
        return tuple(objective.limits_seconds.items())
    # A view with gaps, before an engine that records none, can only be compared by its TPOT.
    metrics = [metric, Latency.TPOT] if metric is Latency.TOKEN_GAP else [metric]
    return tuple((latency, None) for latency in metrics if latency)


def _choose(
    entries: Iterable[Entry],
    metric: Latency | None,
    wanted: Vantage | None,
    contradiction: Callable[[str, Viewpoint], str | None],
) -> Chosen[Entry]:
    groups: dict[str, dict[Viewpoint, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        if wanted in (None, entry.audience.vantage):
            groups[entry.audience.deployment][entry.audience.viewpoint].append(entry)
    chosen: Chosen[Entry] = Chosen({}, [], {})
    for deployment, by_view in groups.items():
        choice = choose_view(_reaches(by_view, metric), partial(contradiction, deployment))
        if choice.set_aside:
            chosen.set_aside[deployment] = list(choice.set_aside.values())
        if choice.lead is None:
            continue
        chosen.views[deployment] = choice.lead
        if choice.lead == choice.failing:
            chosen.entries.extend(by_view[choice.lead])
        else:
            chosen.entries.extend(_part(by_view[choice.lead], False) + _part(by_view[choice.failing], True))
    return chosen


def _reaches(by_view: Mapping[Viewpoint, list[Entry]], metric: Latency | None) -> dict[Viewpoint, Reach]:
    if len(by_view) == 1:  # There is nothing to rank it against.
        return dict.fromkeys(by_view, Reach(0, 0, 0))
    return {viewpoint: _reach(entries, metric) for viewpoint, entries in by_view.items()}


def gaps_covered(cells: Sequence[Cell]) -> float:
    served = [cell for cell in cells if not cell.outcome.failed]
    requests, tokens = sum(cell.requests for cell in served), sum(cell.output_tokens for cell in served)
    return gap_coverage(requests, tokens, sum(cell.gap_tokens for cell in served))


def _reach(entries: Sequence[Cell | Tally], metric: Latency | None) -> Reach:
    if tallies := [one for one in entries if isinstance(one, Tally)]:
        counts = Counts(*map(sum, zip(*(one.counts for one in tallies), strict=True)))
        undecided = sum(one.undecided for one in tallies)
        measured = counts.good + counts.slow + undecided
        return Reach(sum(counts) + undecided, counts.errors, measured / max(measured + counts.unmeasured, 1))
    cells = [one for one in entries if isinstance(one, Cell)]
    requests, served = (
        sum(cell.requests for cell in cells),
        [cell for cell in cells if not cell.outcome.failed],
    )
    successes = sum(cell.requests for cell in served)
    if metric is Latency.TOKEN_GAP:
        return Reach(requests, requests - successes, gaps_covered(cells))
    return Reach(
        requests, requests - successes, sum(count_of(cell.values) for cell in served) / max(successes, 1)
    )


def _part(entries: Sequence[Entry], failed: bool) -> list[Entry]:
    kept: list[Entry] = []
    for one in entries:
        if isinstance(one, Tally):
            errors = Tally(one.audience, Counts(errors=one.counts.errors))
            kept.append(errors if failed else one._replace(counts=one.counts._replace(errors=0)))
        elif one.outcome.failed == failed:
            kept.append(one)
    return kept
