"""A ledger read in pieces, each only once, and with maintenance left out."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise

from tailgauge.model.activity import Activity, Rows
from tailgauge.model.distribution import Distribution
from tailgauge.model.history import History
from tailgauge.model.ledger import Cell, Ledger, Meter, Tally
from tailgauge.model.objectives import MAX_ROLLING_DAYS, Latency
from tailgauge.model.requests import Vantage, Viewpoint
from tailgauge.model.skips import Loss
from tailgauge.model.standings import SpanCoverage
from tailgauge.model.times import DAY_US, Range

_MIN_FINISHED = 20  # With fewer, the requests that straddle a minute's edge would decide.


class Remembered:
    """A ledger that answers each question once."""

    def __init__(self, ledger: Ledger) -> None:
        self.cells, self.exact_cells = cache(ledger.cells), cache(ledger.exact_cells)
        self.tallies, self.meters = cache(ledger.tallies), cache(ledger.meters)
        self.losses, self.lifetimes = cache(ledger.losses), cache(ledger.lifetimes)
        self.first_requests = cache(ledger.first_requests)
        self.expired = ledger.expired
        self._activity, self._tenant_counts = cache(ledger.activity), cache(ledger.tenant_counts)

    def activity(
        self, ranges: Sequence[Range], step_us: int, deployments: Collection[str]
    ) -> Mapping[str, Activity]:
        return self._activity(tuple(ranges), step_us, frozenset(deployments))

    def tenant_counts(
        self, span: Range, step_us: int, deployments: Collection[str]
    ) -> Mapping[tuple[str, Viewpoint], Rows]:
        return self._tenant_counts(span, step_us, frozenset(deployments))


class Books:
    def __init__(self, ledger: Ledger, history: History, reach: Range, edges_us: Iterable[int] = ()) -> None:
        """`edges_us` are where the ranges that will be asked for begin and end, so that they share pieces."""
        self.history, self.reach, self.ledger = history, reach, ledger
        self.windows = history.maintenance(
            Range(reach.start_us - (MAX_ROLLING_DAYS + 1) * DAY_US, reach.end_us)
        )
        self._edges_us = sorted({*edges_us, *(edge for window in self.windows for edge in window.span)})
        self._ledger = Remembered(ledger)
        self.expired = ledger.expired
        self._in_maintenance = cache(self._closed_deployments)
        self.coverage = cache(self._coverage)
        self.poorly_covered = cache(self._poorly_covered)
        self.served_by_view = cache(self._served_by_view)
        self.requests_by_deployment = cache(self._requests_by_deployment)

    def cells(self, span: Range, metric: Latency | None, with_maintenance: bool = False) -> list[Cell]:
        return [
            cell
            for piece, closed in self._pieces(span, with_maintenance)
            for cell in self._ledger.cells(piece, metric)
            if cell.audience.deployment not in closed
        ]

    def exact_cells(self, span: Range, metric: Latency, deployment: str) -> list[Cell]:
        pieces = (piece for piece, closed in self._pieces(span) if deployment not in closed)
        return [cell for piece in pieces for cell in self._ledger.exact_cells(piece, metric, deployment)]

    def tallies(self, span: Range, rule_id: int) -> list[Tally]:
        return [
            tally
            for piece, closed in self._pieces(span)
            for tally in self._ledger.tallies(piece).get(rule_id, ())
            if tally.audience.deployment not in closed
        ]

    def meters(self, span: Range, with_maintenance: bool = False) -> dict[str, Meter]:
        totals: dict[str, Meter] = {}
        for piece, closed in self._pieces(span, with_maintenance):
            for name, meter in self._ledger.meters(piece).items():
                if name not in closed:
                    totals[name] = meter.plus(totals.get(name, Meter()))
        return totals

    def losses(self, span: Range) -> list[Loss]:
        return [
            loss
            for piece, closed in self._pieces(span)
            for loss in self._ledger.losses(piece)
            if loss.deployment not in closed
        ]

    def _requests_by_deployment(self, span: Range) -> dict[str, int]:
        """In the fullest view of each."""
        return {name: max(views.values()) for name, views in self.served_by_view(span).items()}

    def _served_by_view(self, span: Range) -> dict[str, Counter[Viewpoint]]:
        """The requests that an engine would have counted."""
        totals: dict[str, Counter[Viewpoint]] = {}
        for cell in self.cells(span, None):
            vantage = cell.audience.vantage
            reached = vantage is Vantage.ENGINE or not cell.outcome.failed
            totals.setdefault(cell.audience.deployment, Counter())[cell.audience.viewpoint] += (
                cell.requests * reached
            )
        return totals

    def _coverage(self, span: Range, deployment: str, view: Viewpoint | None = None) -> SpanCoverage:
        meter = Meter()
        for piece, closed in self._pieces(span):
            if deployment not in closed:
                meter = meter.plus(self._ledger.meters(piece).get(deployment, Meter()))
        coverage = SpanCoverage()
        if meter.finished_requests >= _MIN_FINISHED:
            spans = self.requests_by_deployment(span).get(deployment, 0)
            share = self.served_by_view(span)[deployment][view] / spans if spans and view else 1
            coverage.spans, coverage.finished = (
                round(meter.checked_spans * share),
                round(meter.finished_requests),
            )
            coverage.ratio = min(coverage.spans / coverage.finished, 1)
            coverage.checked_ratio = min(meter.checked_spans / spans, 1) if spans else None
            # In a small count, a few requests on the wrong side of a minute's edge look like a loss.
            missing = self.history.latest.min_coverage_ratio * coverage.finished - coverage.spans
            if 0 < missing < min(math.sqrt(coverage.finished), _MIN_FINISHED):
                return SpanCoverage()
        return coverage

    def _poorly_covered(self, span: Range) -> set[str]:
        least = self.history.latest.min_coverage_ratio
        ratios = {name: self.coverage(span, name).ratio for name in self.meters(span)}
        return {name for name, ratio in ratios.items() if ratio is not None and ratio < least}

    def _pieces(self, span: Range, with_maintenance: bool = False) -> Iterator[tuple[Range, frozenset[str]]]:
        """Each with the deployments that are in maintenance. A piece in which all are is left out."""
        inside = self._edges_us[
            bisect_right(self._edges_us, span.start_us) : bisect_left(self._edges_us, span.end_us)
        ]
        for piece in map(Range._make, pairwise([span.start_us, *inside, span.end_us])):
            closed = frozenset[str]() if with_maintenance else self._in_maintenance(piece)
            if piece.length_us and closed is not None:
                yield piece, closed

    def _closed_deployments(self, piece: Range) -> frozenset[str] | None:
        names = {window.deployment for window in self.windows if window.span.overlaps(piece)}
        return None if None in names else frozenset(filter(None, names))


def distribution_of(cells: Iterable[Cell]) -> Distribution:
    """Of the successful requests."""
    return Distribution.of(cell.values for cell in cells if not cell.outcome.failed)
