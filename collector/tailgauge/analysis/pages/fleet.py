"""What is wrong with the fleet, and in which order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from tailgauge.analysis.pages.tail_verdicts import find_tail_standing
from tailgauge.model.alerts import Alert, AlertName
from tailgauge.model.baselines import Redeploy
from tailgauge.model.causes import Cause, Kind
from tailgauge.model.incidents import Incident
from tailgauge.model.pages.fleet import FleetPage, FleetRow
from tailgauge.model.standings import Standing, Standings, Verdict
from tailgauge.model.summary import DeploymentSummary, KnownDeployment
from tailgauge.model.units import counted

SILENT_AFTER = timedelta(minutes=2)

_RETIRED_AFTER = timedelta(days=1)
_ENDED = "ended in this range."


def is_silent(summary: DeploymentSummary, end: datetime) -> bool:
    return end - summary.last_request > SILENT_AFTER


def gravest_first(incidents: Sequence[Incident]) -> list[Incident]:
    """Open ones by how bad they are, and then the latest."""

    def rank(one: Incident) -> tuple[object, ...]:
        if one.end:
            return True, -one.start.timestamp()
        return False, not one.cause.is_outage, one.cause.kind is Kind.OWN, -(one.slowdown or 0)

    return sorted(incidents, key=rank)


def fleet_page(
    known: Sequence[KnownDeployment],
    summaries: Sequence[DeploymentSummary],
    incidents: Sequence[Incident],
    ended: Mapping[str, dict[Cause, int]],
    redeploys: Sequence[Redeploy],
    last_samples: Mapping[str, Mapping[str, datetime]],
    standings: Standings | None,
    firing: Sequence[Alert],
    end: datetime,
    failing: Mapping[str, float | None],
    open_now: int,
) -> FleetPage:
    """`last_samples` are by deployment and node. `end` is the range's, and no later than now."""
    ordered, by_name = gravest_first(incidents), {one.name: one for one in summaries}
    still_open, past = [one for one in ordered if not one.end], [one for one in ordered if one.end]
    rows = []
    for one in known:
        summary, nodes = by_name.get(one.name), last_samples.get(one.name, {})
        quietest = min(nodes, key=nodes.__getitem__, default=None)
        rows.append(
            FleetRow(
                known=one,
                summary=summary,
                silent=is_silent(summary, end)
                if summary
                else timedelta(0) < end - one.last_request < _RETIRED_AFTER,
                failing_ratio=failing.get(one.name),
                open_incidents=[other for other in still_open if other.deployment == one.name],
                past_incidents=ended.get(one.name, {}),
                tightest=_tightest(one.name, standings.objectives if standings else []),
                tail_standing=find_tail_standing(standings.objectives if standings else [], one.name),
                last_sample=nodes[quietest] if quietest else None,
                quiet_node=quietest if quietest and end - nodes[quietest] > SILENT_AFTER else None,
            )
        )
    names = {None, *(one.name for one in known)}
    firing = [one for one in firing if one.labels.get("deployment") in names]
    others = _untold(firing, still_open, past)
    rows.sort(key=lambda row: _urgency(row, still_open, others))
    past_count = sum(sum(row.past_incidents.values()) for row in rows)
    headline = _failing(rows) + _headline(rows, still_open, others, open_now > len(still_open))
    return FleetPage(
        headline=headline,
        open_elsewhere=max(open_now - len(still_open), 0),
        details=_details(rows, 0 if headline.endswith(_ENDED) else past_count, len(firing) - len(others)),
        open_incidents=still_open,
        other_alerts=others,
        rows=rows,
        past_incidents=past,
        past_count=past_count,
        regressions=sorted(
            (one for one in redeploys if one.regression), key=lambda one: one.at, reverse=True
        ),
        budgets_as_of=standings.as_of if standings else None,
    )


def _untold(firing: Sequence[Alert], still_open: Sequence[Incident], past: Sequence[Incident]) -> list[Alert]:
    """Those that say what the page does not. It has the incidents, and the tail ratio in its table."""
    open_ids, past_ids = ({one.id for one in own} for own in (still_open, past))

    def subject(one: Alert) -> list[str | None]:
        return [one.labels.get(key) for key in ("objective", "deployment", "model", "tenant")]

    fast = [subject(one) for one in firing if one.name is AlertName.FAST_BURN]

    def is_told(one: Alert) -> bool:
        if one.name is AlertName.TAIL_RATIO or not open_ids.isdisjoint(one.incidents):
            return True
        if "objective" in one.labels:
            return one.name is AlertName.SLOW_BURN and subject(one) in fast
        return bool(one.incidents) and past_ids.issuperset(one.incidents)  # It is about to resolve.

    return [one for one in firing if not is_told(one)]


def _tightest(deployment: str, standings: Sequence[Standing]) -> Standing | None:
    """A contract goes before the others, and an unknown budget before one that is left."""

    def rank(one: Standing) -> tuple[bool, float]:
        left = one.budget.left_ratio if one.budget else None
        return not one.contractual, 0 if left is None else left

    return min((one for one in standings if one.deployment in (None, deployment)), key=rank, default=None)


def _urgency(row: FleetRow, still_open: Sequence[Incident], alerts: Sequence[Alert]) -> tuple[object, ...]:
    summary, name = row.summary, row.known.name
    own = [one.severity.rank for one in alerts if one.labels.get("deployment") == name]
    tightest = row.tightest if row.tightest and row.tightest.deployment else None
    return (
        -(row.failing_ratio or 0),
        still_open.index(row.open_incidents[0]) if row.open_incidents else len(still_open),
        -max(own, default=-len(AlertName)),
        not (row.silent or row.quiet_node),
        summary is None,
        not (tightest and tightest.contractual and tightest.verdict is Verdict.BREACHED),
        summary.verdict.order if summary else 0,
        -(summary.jitter.p99_over_p50 or 0) if summary else 0,
    )


def _failing(rows: Sequence[FleetRow]) -> str:
    """The worst comes first."""
    if not (failing := [row for row in rows if row.failing_ratio]):
        return ""
    more = f", and {counted(len(failing) - 1, 'more deployment')} failed many" * bool(failing[1:])
    return f"{failing[0].known.name} failed {failing[0].failing_ratio:.0%} of its latest requests{more}. "


def _headline(
    rows: Sequence[FleetRow], still_open: Sequence[Incident], alerts: Sequence[Alert], is_partial: bool
) -> str:
    judged = [row.summary for row in rows if row.summary]
    counts = (
        (len(still_open), "incident", "open"),
        (len(alerts), "other alert" if still_open else "alert", "firing"),
    )
    if wrong := [
        f"{counted(count, what)} {'is' if count == 1 else 'are'} {state}"
        for count, what, state in counts
        if count
    ]:
        return f"{' and '.join(wrong)}."
    if not judged:
        return "No request ended in this range, so nothing can be judged."
    none = "No incident is open" + " in this view" * is_partial
    if silent := [row.known.name for row in rows if row.silent]:
        who = silent[0] if len(silent) == 1 else counted(len(silent), "deployment")
        return f"{none}, but {who} fell silent."
    if blind := sum(not one.coverage.diagnosed_seconds for one in judged):
        which = f"{blind:,} of {counted(len(judged), 'deployment')}"
        return f"{none}, but {which} could not be diagnosed."
    if ended := sum(sum(row.past_incidents.values()) for row in rows):
        return f"{none}, but {counted(ended, 'incident')} {_ENDED}"
    return f"{none}."


def _details(rows: Sequence[FleetRow], past_count: int, alerts_left_out: int) -> str:
    verdicts = Counter(row.summary.verdict.label if row.summary else "without data" for row in rows)
    sentences = [f"Tail ratio: {', '.join(f'{count} {label}' for label, count in verdicts.items())}."] * bool(
        rows
    )
    sentences += [f"{counted(past_count, 'incident')} {_ENDED}"] * bool(past_count)
    if alerts_left_out:
        sentences.append(f"The SLA page has {counted(alerts_left_out, 'more alert')} on the same things.")
    quiet = {row.quiet_node for row in rows} - {None}
    return " ".join(sentences + [f"Counters have stopped on {counted(len(quiet), 'node')}."] * bool(quiet))
