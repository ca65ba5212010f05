"""One objective's counts and observed figure for one subject, from tallies or from histograms."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from tailgauge.analysis.sla.books import Books, distribution_of
from tailgauge.analysis.sla.choosing import Chosen, Entry, ViewChooser, Views, gaps_covered
from tailgauge.analysis.sla.counting import concerns
from tailgauge.analysis.sla.expired import estimated, uncounted
from tailgauge.analysis.sla.verdicts import allowed_bad
from tailgauge.model.distribution import Distribution
from tailgauge.model.history import Version
from tailgauge.model.ledger import Audience, Cell, Counts, Tally
from tailgauge.model.objectives import EACH, Latency, Objective, ObjectiveKind
from tailgauge.model.requests import Vantage
from tailgauge.model.standings import Standing, Subject
from tailgauge.model.times import Range
from tailgauge_agent.protocol import HISTOGRAM_GROWTH

_MAX_EXACT_REQUESTS = 20_000  # Of the deployments concerned. Beyond it, only a close call reads them singly.


@dataclass(frozen=True)
class Measured:
    basis: str
    views: Views
    simulated: bool
    counts: Counts  # In requests, or else in gaps, except for `errors` and `unmeasured`.
    total: int
    counted: Literal["requests", "token gaps"] = "requests"
    ratio: float | None = None
    threshold_seconds: float | None = None
    close_call: bool = False  # Within the histograms' error of the limit, with no single values to settle it.
    gap_coverage_ratio: float = 1
    tokens_per_chunk: float | None = None
    undecided: int = 0  # As in `Tally`. They are not in the total.
    requests_by_deployment: Counter[str] = field(default_factory=Counter)
    set_aside: dict[str, list[str]] = field(default_factory=dict)  # As in `Chosen`.

    @property
    def vantage(self) -> Vantage | None:
        """Of several deployments, the furthest from the user."""
        return min((one.vantage for one in self.views.values()), key=lambda one: one.nearness, default=None)

    @property
    def bad(self) -> int:
        return self.total - self.counts.good


class Measurer:
    def __init__(self, books: Books, only_tenant: str | None) -> None:
        self._books, self._only_tenant = books, only_tenant
        self.deployments_used, self._singles = cache(self._deployments_used), cache(self._singles_by_subject)
        self._chooser = ViewChooser(books)
        self._tallies, self._cells = cache(self._tallies_by_subject), cache(self._cells_by_subject)

    def subjects(self, version: Version, span: Range) -> set[Subject]:
        found = (
            self._tallies(version, span) if version.objective.is_tallied else self._cells(version, span, None)
        )
        return set(found)

    def _deployments_used(self, version: Version, span: Range) -> dict[Subject, set[str]]:
        cells = self._cells(version, span, None)
        return {subject: {cell.audience.deployment for cell in own} for subject, own in cells.items()}

    def measure(self, version: Version, subject: Subject, span: Range) -> Measured:
        objective = version.objective
        if not objective.is_tallied:
            return self._from_histograms(version, subject, span)
        entries = self._tallies(version, span).get(subject, [])
        views, tallies, set_aside = self._chooser.choose(entries, None, span, subject, objective)
        counts = Counts(*map(sum, zip(*(tally.counts for tally in tallies), strict=True)))
        basis = "+".join(objective.limits_seconds) or "outcome"
        simulated = any(tally.audience.simulated for tally in tallies)
        total, undecided = counts.good + counts.slow + counts.errors, sum(one.undecided for one in tallies)
        requests: Counter[str] = Counter()
        for tally in tallies:
            requests[tally.audience.deployment] += (
                sum(tally.counts) - tally.counts.unmeasured + tally.undecided
            )
        return Measured(
            basis,
            views,
            simulated,
            counts,
            total,
            undecided=undecided,
            requests_by_deployment=requests,
            set_aside=set_aside,
        )

    def distribution(self, version: Version, subject: Subject, span: Range, metric: Latency) -> Distribution:
        return distribution_of(self._own_cells(version, subject, span, metric)[1])

    def bad_in(self, version: Version, standing: Standing, span: Range) -> int | None:
        """In a part of a standing's range, by the whole range's threshold. None without data."""
        objective, subject = version.objective, standing.subject
        if objective.is_tallied:
            measured = self.measure(version, subject, span)
            return measured.bad if measured.total else None
        metric = Latency(standing.basis)
        views, cells, _ = self._own_cells(version, subject, span, metric)
        limits = {metric: standing.threshold_seconds or math.inf}
        fixed = objective.model_copy(update={"kind": ObjectiveKind.LATENCY, "limits_seconds": limits})
        measured = _by_threshold(fixed, metric, views, cells, distribution_of(cells), exact=True)
        return measured.bad if measured.total else None

    def _from_histograms(self, version: Version, subject: Subject, span: Range) -> Measured:
        objective, metric = version.objective, version.objective.metric
        assert metric
        views, cells, set_aside = self._own_cells(version, subject, span, metric)
        is_ratio = objective.kind is ObjectiveKind.TAIL_RATIO
        if is_ratio and metric is Latency.TOKEN_GAP and not any(len(cell.values) for cell in cells):
            metric = Latency.TPOT  # It can show a breach, though never that the gaps are in order.
            views, cells, set_aside = self._own_cells(version, subject, span, metric)
        values = distribution_of(cells)
        exact = not any(isinstance(cell.values, bytes) and cell.values for cell in cells)
        measured = replace(_by_threshold(objective, metric, views, cells, values, exact), set_aside=set_aside)
        if exact:
            return measured
        sizes = self._books.requests_by_deployment(span)
        if measured.close_call or sum(sizes.get(name, 0) for name in views) <= _MAX_EXACT_REQUESTS:
            singles = self._single_values(version, subject, span, metric, views)
            if singles.count == values.count > 0:
                measured = _by_threshold(objective, metric, views, cells, singles, exact=True)
                return replace(measured, set_aside=set_aside)
        return measured

    def _single_values(
        self, version: Version, subject: Subject, span: Range, metric: Latency, views: Views
    ) -> Distribution:
        names = [] if metric is Latency.TOKEN_GAP else views  # Gaps are never kept singly.
        own = [cell for name in names for cell in self._singles(version, span, metric, name).get(subject, [])]
        return distribution_of(
            cell for cell in own if views[cell.audience.deployment] == cell.audience.viewpoint
        )

    def _singles_by_subject(
        self, version: Version, span: Range, metric: Latency, deployment: str
    ) -> dict[Subject, list[Cell]]:
        cells = self._books.exact_cells(span, metric, deployment)
        return self._grouped(version.objective, _concerning(version.objective, cells))

    def _own_cells(self, version: Version, subject: Subject, span: Range, metric: Latency) -> Chosen[Cell]:
        cells = self._cells(version, span, metric).get(subject, [])
        return self._chooser.choose(cells, metric, span, subject, version.objective)

    def _tallies_by_subject(self, version: Version, span: Range) -> dict[Subject, list[Tally]]:
        objective = version.objective
        tallies = self._books.tallies(span, objective.rule_id)
        if gone := self._books.expired(span):
            # A newer objective, or a view that joined later, found no requests there to count.
            cells = _concerning(objective, self._books.cells(gone, None))
            counted = self._books.tallies(gone, objective.rule_id)
            if missed := uncounted(counted, cells):
                by_metric = {
                    one: _concerning(objective, self._books.cells(gone, one))
                    for one in objective.limits_seconds
                }
                tallies = [
                    *(
                        one
                        for part in span.around(gone)
                        for one in self._books.tallies(part, objective.rule_id)
                    ),
                    *(one for one in counted if one.audience not in missed),
                    *estimated(objective, missed, cells, by_metric),
                ]
        return self._grouped(objective, tallies)

    def _cells_by_subject(
        self, version: Version, span: Range, metric: Latency | None
    ) -> dict[Subject, list[Cell]]:
        return self._grouped(
            version.objective, _concerning(version.objective, self._books.cells(span, metric))
        )

    def _grouped(self, objective: Objective, entries: Sequence[Entry]) -> dict[Subject, list[Entry]]:
        by_audience: dict[Audience, list[Entry]] = {}
        for entry in entries:
            by_audience.setdefault(entry.audience, []).append(entry)
        groups: dict[Subject, list[Entry]] = {}
        wanted = (objective.deployment, objective.model, objective.tenant)
        for audience, own in by_audience.items():
            names = [name if wish else None for wish, name in zip(wanted, audience[:3], strict=True)]
            nameless = any(wish == EACH and name is None for wish, name in zip(wanted, names, strict=True))
            if self._only_tenant in (None, audience.tenant) and not nameless:
                groups.setdefault(Subject(*names), []).extend(own)
        return groups


def _concerning(objective: Objective, cells: Sequence[Cell]) -> list[Cell]:
    named = {objective.deployment, objective.model, objective.tenant} - {None, EACH}
    if not (named or objective.prompt_tokens_from or objective.prompt_tokens_below):
        return list(cells)
    return [
        one for one in cells if concerns(objective, one.audience, one.prompt_band_tokens, one.outcome.failed)
    ]


def _by_threshold(
    objective: Objective,
    metric: Latency,
    views: Views,
    cells: Sequence[Cell],
    values: Distribution,
    exact: bool,
) -> Measured:
    errors = sum(cell.requests for cell in cells if cell.outcome.failed)
    served = sum(cell.requests for cell in cells) - errors
    in_gaps = metric is Latency.TOKEN_GAP
    requests: Counter[str] = Counter()
    for cell in cells:
        requests[cell.audience.deployment] += cell.requests
    measured = Measured(
        metric,
        views,
        any(cell.audience.simulated for cell in cells),
        Counts(errors=errors, unmeasured=served - values.count),
        total=errors,
        requests_by_deployment=requests,
    )
    if not values.count:
        return measured
    # Among gaps, a failed request weighs as much as an average one would have.
    total = values.count + (round(errors * values.count / max(served, 1)) if in_gaps else errors)
    ratio, threshold_seconds = None, objective.limits_seconds.get(metric, 0)
    if objective.kind is ObjectiveKind.TAIL_RATIO:
        base, tail = values.percentiles([100 * objective.base_ratio, 100 * objective.target_ratio])
        if not base:
            return measured
        ratio, threshold_seconds = tail / base, base * objective.ratio_limit

    def passes(scale: float) -> bool:
        return total - values.count_up_to(threshold_seconds * scale) <= allowed_bad(objective, total)

    good = values.count_up_to(threshold_seconds * (1 + 1e-9))
    close_call = not exact and passes(HISTOGRAM_GROWTH**1.01) != passes(HISTOGRAM_GROWTH**-1.01)
    covered = gaps_covered(cells) if in_gaps else 1
    unmeasured = round(served * (1 - covered)) if in_gaps else measured.counts.unmeasured
    return replace(
        measured,
        counts=Counts(good, values.count - good, errors, unmeasured),
        total=total,
        counted="token gaps" if in_gaps else "requests",
        ratio=ratio,
        threshold_seconds=threshold_seconds if exact else _edge_below(threshold_seconds),
        close_call=close_call,
        gap_coverage_ratio=covered,
        tokens_per_chunk=sum(cell.gap_tokens for cell in cells if not cell.outcome.failed) / values.count
        if in_gaps
        else None,
    )


def _edge_below(seconds: float) -> float:
    """The top of the last bucket whose middle is within `seconds`. The counts are exact for it."""
    middle_to_top = (1 + HISTOGRAM_GROWTH) / 2
    return float(HISTOGRAM_GROWTH ** math.floor(math.log(seconds * middle_to_top, HISTOGRAM_GROWTH)))
