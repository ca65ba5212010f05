"""Sentences on the requests that objectives cannot count: those without a name, and those that were lost."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tailgauge.analysis.sla.books import Books
from tailgauge.analysis.sla.choosing import ViewChooser
from tailgauge.analysis.sla.missing import MissingFinder
from tailgauge.model.calendars import local
from tailgauge.model.ledger import Cell
from tailgauge.model.names import OVERFLOW_NAME
from tailgauge.model.objectives import EACH
from tailgauge.model.requests import BENCHMARK_SOURCES, Viewpoint
from tailgauge.model.standings import Subject
from tailgauge.model.times import Range
from tailgauge.model.units import counted
from tailgauge_agent.protocol import CANARY_SOURCE

MAX_NAMED = 4

_NOT_COUNTED = "If any were yours, they are not counted here."


def list_some(names: Sequence[str]) -> str:
    """Joins the first few, and counts the rest."""
    more = len(names) - MAX_NAMED
    return ", ".join(names[:MAX_NAMED]) + (f" and {more} more" if more > 0 else "")


def count_requests_without_tenant(cells: Sequence[Cell]) -> dict[str, int]:
    """Counts them for each deployment in the view that names the most tenants, as an engine may name none."""
    labelled: Counter[tuple[str, Viewpoint]] = Counter()
    anonymous: Counter[tuple[str, Viewpoint]] = Counter()
    for cell in cells:
        if cell.audience.source not in (CANARY_SOURCE, *BENCHMARK_SOURCES):
            counts = anonymous if cell.audience.tenant is None else labelled
            counts[cell.audience.deployment, cell.audience.viewpoint] += cell.requests
    best_last = sorted({*labelled, *anonymous}, key=lambda view: (labelled[view], anonymous[view]))
    return {view[0]: anonymous[view] for view in best_last}


def fleet_caveats(books: Books, finder: MissingFinder, span: Range) -> Iterator[str]:
    """Tells the operator of each kind of request that no objective, or not the right one, could count."""
    cells = books.cells(span, None, with_maintenance=True)
    objectives = [version.objective for version in books.history.during(span)]
    uses_tenants = any(one.tenant for one in objectives) or any(cell.audience.tenant for cell in cells)
    if uses_tenants and (anonymous := +Counter(count_requests_without_tenant(cells))):
        where = list_some([f"{requests:,} in {name}" for name, requests in anonymous.most_common()])
        yield f"Requests without a tenant count toward no tenant's objectives or credits: {where}."
    if periods := finder.unlabelled_periods(span):
        starts = {
            name: local(ranges[0].start_us, books.history.zone) for (name, _), ranges in periods.items()
        }
        where = list_some([f"{name} from {at.day} {at:%b %H:%M %Z}" for name, at in sorted(starts.items())])
        yield (
            f"The tenant label went missing in {where}."
            " Check the tap's --tenant-header, or whatever else sets tailgauge.tenant."
        )
    judged = ViewChooser(books).choose(cells, None, span, Subject()).entries
    yield from _without_model(books, judged, span)
    if overflowed := sum(cell.requests for cell in judged if OVERFLOW_NAME in cell.audience):
        yield (
            f"{counted(overflowed, 'request')} came past the limit on names of tenants, models or"
            f" deployments, and went under the name {OVERFLOW_NAME}."
        )
    lost: Counter[str] = Counter()
    for loss in books.losses(span):
        lost[loss.deployment or "an unknown deployment"] += loss.requests
    if +lost:
        where = list_some([f"{requests:,} of {name}" for name, requests in lost.most_common()])
        yield f"Some requests are not counted, as their spans were rejected or lost: {where}."


def tenant_caveats(books: Books, span: Range, tenant: str, deployments: Collection[str]) -> Iterator[str]:
    """The same for a tenant who uses these deployments. It gives no count of others' requests."""
    cells = books.cells(span, None, with_maintenance=True)
    anonymous = {name for name, requests in count_requests_without_tenant(cells).items() if requests}
    if not deployments and anonymous:
        yield f"There were requests without a tenant. {_NOT_COUNTED}"
    elif names := sorted(anonymous.intersection(deployments)):
        yield f"{list_some(names)} had requests without a tenant. {_NOT_COUNTED}"
    own = [cell for cell in cells if cell.audience.tenant == tenant]
    yield from _without_model(
        books, ViewChooser(books).choose(own, None, span, Subject(tenant=tenant)).entries, span
    )


def _without_model(books: Books, cells: Sequence[Cell], span: Range) -> Iterator[str]:
    if any(version.objective.model == EACH for version in books.history.during(span)):
        nameless = [cell for cell in cells if cell.audience.model is None]
        if requests := sum(cell.requests for cell in nameless):
            failed = sum(cell.requests for cell in nameless if cell.outcome.failed)
            left_out = f"{requests:,}, of which {failed:,} failed"
            yield f"Objectives for each model leave out the requests that name none: {left_out}."
