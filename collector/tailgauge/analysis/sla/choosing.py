"""One view of each deployment, out of a ledger's entries."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from tailgauge.model.distribution import count_of
from tailgauge.model.ledger import Cell, Counts, Tally
from tailgauge.model.objectives import Latency
from tailgauge.model.requests import Vantage, Viewpoint
from tailgauge.model.views import Reach, gap_coverage, leading, most_failing

Entry = TypeVar("Entry", Cell, Tally)
Views = dict[str, Viewpoint]  # By deployment.


def one_view(
    entries: Sequence[Entry], metric: Latency | None, wanted: Vantage | None = None
) -> tuple[Views, list[Entry]]:
    """The leading view's successes, with the failures of the view that saw the most."""
    groups: dict[str, dict[Viewpoint, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        if wanted in (None, entry.audience.vantage):
            groups[entry.audience.deployment][entry.audience.viewpoint].append(entry)
    views: Views = {}
    chosen: list[Entry] = []
    for deployment, own in groups.items():
        views[deployment], kept = _of_deployment(own, metric)
        chosen += kept
    return views, chosen


def _of_deployment(
    own: Mapping[Viewpoint, list[Entry]], metric: Latency | None
) -> tuple[Viewpoint, list[Entry]]:
    if len(own) == 1:
        return next(iter(own.items()))
    reaches = {key: _reach(group, metric) for key, group in own.items()}
    lead = leading(reaches)
    failing = most_failing(reaches, lead)
    return lead, _part(own[lead], False) + _part(own[failing], True)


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
