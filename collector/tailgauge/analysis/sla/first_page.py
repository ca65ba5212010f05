"""A report's answer in words: met or not, and why."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tailgauge.analysis.sla.caveats import MAX_NAMED, list_some
from tailgauge.analysis.sla.incident_list import OUTAGES, totals
from tailgauge.model.objectives import ObjectiveKind
from tailgauge.model.sla_captions import owed_to_tenants
from tailgauge.model.sla_report import (
    CREDIT_OPENING,
    ReportedDeployment,
    ReportedIncident,
    ReportedObjective,
    UnmonitoredPeriod,
)
from tailgauge.model.standings import Credit, Verdict
from tailgauge.model.units import counted, format_duration, format_percent

_SLIVER_SHARE = 0.1
_NOTABLE_SHARE = 0.01
_MOSTLY_CHECKED = 0.9
_WORST_DAY_SHARE = 0.4


class FirstPage(NamedTuple):
    verdict: Verdict
    headline: str
    reasons: list[str]
    caveats: list[str]


def first_page(
    objectives: Sequence[ReportedObjective],
    deployments: Sequence[ReportedDeployment],
    incidents: Sequence[ReportedIncident],
    credits: Sequence[Credit],
    unmonitored: Sequence[UnmonitoredPeriod],
    is_over: bool,
    least_coverage_ratio: float,
    more_caveats: Sequence[str],
    for_fleet: bool,
) -> FirstPage:
    contractual = [one for one in objectives if one.contractual]
    deciding = [
        one
        for one in contractual or objectives
        if not _is_sliver(one, objectives) or _lacks_data(one, unmonitored)
    ]
    outages = [one for one in incidents if one.cause in OUTAGES and not one.in_maintenance]
    noun = "contractual objective" if contractual else "objective"
    breached, unknown, met = (
        [one for one in deciding if one.verdict is verdict]
        for verdict in (Verdict.BREACHED, Verdict.TOO_LITTLE_DATA, Verdict.MET)
    )
    breached.sort(key=lambda one: (one.good - one.total) / (one.total * (1 - one.target_ratio)))
    of_all = f"of {counted(len(deciding), noun)}"
    if breached:
        verdict, headline = Verdict.BREACHED, f"{len(breached)} {of_all} {_was(breached)} breached"
        headline += f", and {len(unknown)} could not be judged" if unknown else ""
    elif unknown and met:
        verdict = Verdict.TOO_LITTLE_DATA
        headline = f"{len(met)} {of_all} {_was(met)} met, and {len(unknown)} could not be judged"
    elif not met:
        verdict = Verdict.TOO_LITTLE_DATA
        served = any(one.traffic.requests for one in deployments)
        headline = f"No {noun} could be judged" if served else "No request was seen, so nothing can be judged"
    else:
        verdict = Verdict.MET
        headline = f"The {noun} was met" if len(met) == 1 else f"All {counted(len(met), noun)} were met"
        headline += " in the monitored time" if any(one.coverage.has_holes for one in met) else ""
        headline += ", but there was an outage that requests do not show" if outages else ""
    told = [*breached, *unknown] or met
    reasons = [f"{_name(one, objectives)}: {one.reason}{_worst_day(one)}" for one in told[:MAX_NAMED]]
    if more := len(told) - MAX_NAMED if len(told) > MAX_NAMED else 0:
        reasons.append(f"The table has the other {more}.")
    reasons += [*_causes(breached, incidents), *_credits(credits)]
    others = [one for one in objectives if contractual and not one.contractual]
    caveats = [*_blind_spots(deciding, deployments, outages, least_coverage_ratio), *more_caveats]
    caveats += _caveats(others, deployments)
    headline += "." if is_over else ", so far."
    if for_fleet and not breached:  # The headline would otherwise read as if nothing were owed.
        headline += owed_to_tenants(credits)
    return FirstPage(verdict, headline, reasons, caveats)


def _is_sliver(row: ReportedObjective, everyone: Sequence[ReportedObjective]) -> bool:
    """A version that held too briefly to be judged must not undo the verdict of the rest."""
    longest = max(one.end - one.start for one in everyone if one.objective == row.objective)
    return row.verdict is Verdict.TOO_LITTLE_DATA and row.end - row.start < _SLIVER_SHARE * longest


def _lacks_data(row: ReportedObjective, unmonitored: Sequence[UnmonitoredPeriod]) -> bool:
    """Whether requests may be missing from the row, which a brief version must not hide."""
    return row.withheld or any(
        row.deployment in (None, period.deployment) and period.start < row.end and row.start < period.end
        for period in unmonitored
    )


def _blind_spots(
    deciding: Sequence[ReportedObjective],
    deployments: Sequence[ReportedDeployment],
    outages: Sequence[ReportedIncident],
    least_coverage_ratio: float,
) -> Iterator[str]:
    if outages:
        parts = [f"{one.label} for {format_duration(one.seconds)}" for one in totals(outages, None)[0]]
        where = list_some(sorted({one.deployment for one in outages}))
        yield f"{', '.join(parts)} in {where}. Requests that never ended then may be missing from the counts."
    if unmonitored := [
        f"{one.name} for {format_duration(seconds)}"
        for one in sorted(deployments, key=lambda one: -(one.coverage.unmonitored_seconds or 0))
        if (seconds := one.coverage.unmonitored_seconds)
    ]:
        yield f"Unmonitored time, which may have been an outage: {list_some(unmonitored)}."
    ratios = ((one, one.coverage.ratio) for one in deployments)
    if poor := [
        f"{one.name} ({one.coverage.label})"
        for one, ratio in ratios
        if ratio is not None and ratio < least_coverage_ratio
    ]:
        yield f"Only some of the requests were recorded for {list_some(poor)}."
    lacking = [
        one for one in deciding if one.verdict is Verdict.MET and one.unmeasured > _NOTABLE_SHARE * one.total
    ]
    if lacking := [one for one in lacking if one.counted == "requests"]:
        counts = [f"{one.unmeasured:,} under {_name(one, deciding)}" for one in lacking]
        yield f"Some requests lack the figure, and were not judged: {list_some(counts)}."


def _was(rows: Sequence[object]) -> str:
    return "was" if len(rows) == 1 else "were"


def _name(row: ReportedObjective, everyone: Sequence[ReportedObjective]) -> str:
    versions = {one.version for one in everyone if one.objective == row.objective}
    return f"{row.objective}{f' version {row.version}' * (len(versions) > 1)} ({row.subject.label})"


def _worst_day(row: ReportedObjective) -> str:
    days = [day for day in row.days if day.total]
    # A tail ratio's threshold moves with each day's median, so its days do not add up.
    if row.verdict is not Verdict.BREACHED or row.kind is ObjectiveKind.TAIL_RATIO or len(days) < 3:
        return ""
    worst = max(days, key=lambda day: day.total - day.good)
    share = (worst.total - worst.good) / max(row.total - row.good, 1)
    when = f"{worst.day:%A} {worst.day.day} {worst.day:%B}"
    return f" {share:.0%} of the bad ones were on {when}." if share >= _WORST_DAY_SHARE else ""


def _causes(breached: Sequence[ReportedObjective], incidents: Sequence[ReportedIncident]) -> Iterator[str]:
    names = {one.deployment for one in breached}
    concerned = [one for one in incidents if not one.in_maintenance and names & {None, one.deployment}]
    by_cause, _ = totals(concerned, None)
    if by_cause:
        parts = [f"{one.label} for {format_duration(one.seconds)}" for one in by_cause[:3]]
        rest = f", and {counted(len(by_cause) - 3, 'other cause')}" if len(by_cause) > 3 else ""
        yield f"Incidents where an objective was breached, longest first: {', '.join(parts)}{rest}."
    elif breached:
        yield "No incident was found that would explain it."


def _credits(credits: Sequence[Credit]) -> Iterator[str]:
    for state, wording in (("due", "is due"), ("provisional", "is provisional")):
        if own := [credit for credit in credits if credit.state == state]:
            highest = max(own, key=lambda credit: credit.credit_ratio or 0)
            more = f" It is the highest of {len(own)}." if len(own) > 1 else ""
            share = format_percent(highest.credit_ratio or 0)
            yield f"{CREDIT_OPENING} {share} {wording} for {highest.objective} ({highest.subject}).{more}"


def _caveats(others: Sequence[ReportedObjective], deployments: Sequence[ReportedDeployment]) -> Iterator[str]:
    for name in dict.fromkeys(one.objective for one in others):
        if own := [one for one in others if one.objective == name and one.verdict is Verdict.BREACHED]:
            detail = f" {own[0].reason}" if len(own) == 1 else ""
            where = list_some([one.subject.label for one in own])
            yield f"{name} is not contractual, and was breached for {where}.{detail}"
    active = [one for one in deployments if one.traffic.requests]
    if unchecked := [one.name for one in active if one.coverage.checked_ratio is None]:
        yield (
            f"For {list_some(unchecked)} there is no count from the engine,"
            " so it is not known whether every request was seen."
        )
    if thin := [one.name for one in active if (one.coverage.checked_ratio or 1) < _MOSTLY_CHECKED]:
        yield f"For {list_some(thin)} the engine counted only part of the traffic."
