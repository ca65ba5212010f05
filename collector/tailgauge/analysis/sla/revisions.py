"""Whether late data has changed what a report says, and how."""

from tailgauge.model.sla_report import Report
from tailgauge.model.units import counted

_COVERAGE_STEP = 0.01


def late_data_note(issued: Report, fresh: Report) -> str | None:
    """None if there is nothing to revise."""
    more = _requests(fresh) - _requests(issued)
    if more < 0:
        return None  # Data was deleted, and the report is what is left of it.
    changes = [f"added {counted(more, 'request')}"] if more else []
    changes += ["changed the incidents"] if _incidents(issued) != _incidents(fresh) else []
    changes += ["changed the coverage"] if _coverage_moved(issued, fresh) else []
    if issued.unmonitored is not None and issued.unmonitored != fresh.unmonitored:
        changes.append("changed the unmonitored periods")
    changes += ["changed verdicts or credits"] if _verdicts(issued) != _verdicts(fresh) else []
    if not changes:
        return None
    return f"Late data {' and '.join(changes)}.{verdict_note(issued, fresh)}"


def verdict_note(issued: Report, fresh: Report) -> str:
    if issued.verdict is fresh.verdict:
        return " The overall verdict stands."
    return f" The overall verdict was {issued.verdict.label}, and is now {fresh.verdict.label}."


def _requests(report: Report) -> int:
    return sum(one.traffic.requests for one in report.deployments)


def _incidents(report: Report) -> list[tuple[object, ...]]:
    return [(one.deployment, one.cause, one.responsible, one.start, one.end) for one in report.incidents]


def _verdicts(report: Report) -> list[tuple[object, ...]]:
    verdicts = [(one.objective, one.subject, one.verdict, one.withheld) for one in report.objectives]
    return [*verdicts, *((one.objective, one.subject, one.credit_ratio) for one in report.credits)]


def _coverage_moved(issued: Report, fresh: Report) -> bool:
    before = {one.name: one.coverage.ratio for one in issued.deployments}
    pairs = [(before.get(one.name), one.coverage.ratio) for one in fresh.deployments]
    return any(
        old != new if old is None or new is None else abs(old - new) >= _COVERAGE_STEP for old, new in pairs
    )
