"""Words a report's first page: the overall verdict, its headline, its reasons and its caveats."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tailgauge.analysis.sla.incidents import sum_incidents_by_cause
from tailgauge.analysis.slo.missing.caveats import MAX_LISTED_ITEMS, format_short_list
from tailgauge.model.sla import (
    CREDIT_REASON_PREFIX,
    IncidentTotal,
    ReportedDeployment,
    ReportedIncident,
    ReportedObjective,
    UnmonitoredPeriod,
)
from tailgauge.model.slo.captions import describe_tenant_credits
from tailgauge.model.slo.objectives import ObjectiveKind
from tailgauge.model.slo.status import ServiceCredit, Verdict
from tailgauge.model.units import format_count, format_duration, format_percent

# A version counts as brief if it was in force for less than this share of its objective's longest version.
_MAX_BRIEF_VERSION_RATIO = 0.1
# Requests that lack the metric get a caveat if they exceed this share of those that were evaluated.
_MAX_UNREMARKED_UNMEASURED_RATIO = 0.01
# A deployment gets a caveat if less than this share of its spans could be checked against the engine's count.
_MIN_CHECKED_RATIO = 0.9
# A breach's worst day is named if it holds this share of the bad requests, and this many days had requests.
_MIN_WORST_DAY_RATIO = 0.4
_MIN_DAYS_FOR_WORST_DAY = 3
_MAX_LISTED_CAUSES = 3


class FirstPage(NamedTuple):
    """The fields of `SlaReport` with the same names."""

    verdict: Verdict
    headline: str
    reasons: list[str]
    caveats: list[str]


def build_first_page(
    objectives: Sequence[ReportedObjective],
    deployments: Sequence[ReportedDeployment],
    incidents: Sequence[ReportedIncident],
    credits: Sequence[ServiceCredit],
    unmonitored: Sequence[UnmonitoredPeriod],
    uncounted_caveats: Sequence[str],
    *,
    min_coverage_ratio: float,
    is_over: bool,
    for_fleet: bool,
) -> FirstPage:
    """Sums up the other parts of a report. `uncounted_caveats` are included among the caveats as they are.

    The contractual objectives decide the verdict, or all objectives if none is contractual.
    """
    contractual = [row for row in objectives if row.contractual]
    deciding = [
        row
        for row in contractual or objectives
        if not _is_too_brief(row, objectives) or _may_lack_requests(row, unmonitored)
    ]
    breached = sorted(_filter_by_verdict(deciding, Verdict.BREACHED), key=_compute_budget_use, reverse=True)
    undecided = _filter_by_verdict(deciding, Verdict.TOO_LITTLE_DATA)
    met = _filter_by_verdict(deciding, Verdict.MET)
    outages = [
        incident
        for incident in incidents
        if incident.cause.traits.stops_engine and not incident.in_maintenance
    ]

    noun = "contractual objective" if contractual else "objective"
    has_requests = any(deployment.traffic.requests for deployment in deployments)
    verdict, headline = _word_verdict(noun, breached, undecided, met, has_requests, has_outages=bool(outages))
    headline += "." if is_over else ", so far."
    if for_fleet and not breached:  # The headline would otherwise read as if nothing were owed.
        headline += describe_tenant_credits(credits)

    reasons = [
        *_describe_objectives([*breached, *undecided] or met, objectives),
        *_describe_causes(breached, incidents),
        *_describe_credits(credits),
    ]
    not_deciding = [row for row in objectives if not row.contractual] if contractual else []
    caveats = [
        *_describe_outages(outages),
        *_describe_unmonitored_time(deployments),
        *_describe_low_coverage(deployments, min_coverage_ratio),
        *_describe_untraced_requests(deployments),
        *_describe_unmeasured_requests(deciding),
        *uncounted_caveats,
        *_describe_other_breaches(not_deciding),
        *_describe_unchecked_coverage(deployments),
    ]
    return FirstPage(verdict, headline, reasons, caveats)


def _filter_by_verdict(rows: Sequence[ReportedObjective], verdict: Verdict) -> list[ReportedObjective]:
    return [row for row in rows if row.verdict is verdict]


def _compute_budget_use(row: ReportedObjective) -> float:
    """Returns the bad requests as a multiple of those that the target allows."""
    return row.bad / (row.total * (1 - row.target_ratio))


def _is_too_brief(row: ReportedObjective, all_rows: Sequence[ReportedObjective]) -> bool:
    """Returns whether the row is of a version that was in force too briefly to get a verdict.

    Such a version must not undo the verdict on the rest of the range.
    """
    longest = max(other.end - other.start for other in all_rows if other.objective == row.objective)
    return row.verdict is Verdict.TOO_LITTLE_DATA and row.end - row.start < _MAX_BRIEF_VERSION_RATIO * longest


def _may_lack_requests(row: ReportedObjective, unmonitored: Sequence[UnmonitoredPeriod]) -> bool:
    """Returns whether requests may be missing from the row. Even a brief version must not hide that."""
    return row.withheld or any(
        row.deployment in (None, period.deployment) and period.start < row.end and row.start < period.end
        for period in unmonitored
    )


def _word_verdict(
    noun: str,
    breached: Sequence[ReportedObjective],
    undecided: Sequence[ReportedObjective],
    met: Sequence[ReportedObjective],
    has_requests: bool,
    has_outages: bool,
) -> tuple[Verdict, str]:
    """Returns the overall verdict, and its headline without the final period."""
    all_deciding = format_count(len(breached) + len(undecided) + len(met), noun)

    def format_share(rows: Sequence[ReportedObjective]) -> str:
        return f"{len(rows)} of {all_deciding} {'was' if len(rows) == 1 else 'were'}"

    undecided_clause = f", and {len(undecided)} could not be judged" if undecided else ""
    if breached:
        return Verdict.BREACHED, f"{format_share(breached)} breached{undecided_clause}"
    if not met and not has_requests:
        return Verdict.TOO_LITTLE_DATA, "No request was seen, so nothing can be judged"
    if not met:
        return Verdict.TOO_LITTLE_DATA, f"No {noun} could be judged"
    if undecided:
        return Verdict.TOO_LITTLE_DATA, f"{format_share(met)} met{undecided_clause}"

    headline = f"The {noun} was met" if len(met) == 1 else f"All {all_deciding} were met"
    if any(row.coverage.has_unmonitored_time for row in met):
        headline += " in the monitored time"
    if has_outages:
        headline += ", but there was an outage that requests do not show"
    return Verdict.MET, headline


def _format_row_name(row: ReportedObjective, all_rows: Sequence[ReportedObjective]) -> str:
    """Names the row's objective and subject, and its version if the report has several."""
    versions = {other.version for other in all_rows if other.objective == row.objective}
    version = f" version {row.version}" if len(versions) > 1 else ""
    return f"{row.objective}{version} ({row.subject.label})"


def _format_total(total: IncidentTotal) -> str:
    return f"{total.label} for {format_duration(total.seconds)}"


def _describe_objectives(
    rows: Sequence[ReportedObjective], all_rows: Sequence[ReportedObjective]
) -> Iterator[str]:
    """Gives the reasons of the first few rows."""
    for row in rows[:MAX_LISTED_ITEMS]:
        yield f"{_format_row_name(row, all_rows)}: {row.reason}{_describe_worst_day(row)}"
    if len(rows) > MAX_LISTED_ITEMS:
        yield f"The table has the other {len(rows) - MAX_LISTED_ITEMS}."


def _describe_worst_day(row: ReportedObjective) -> str:
    """Returns a sentence to append if one day holds much of a breach, or else ""."""
    days = [day for day in row.days if day.total]
    if row.verdict is not Verdict.BREACHED or len(days) < _MIN_DAYS_FOR_WORST_DAY:
        return ""
    # A tail ratio's threshold follows each day's median, so its days do not add up.
    if row.kind is ObjectiveKind.TAIL_RATIO:
        return ""
    worst = max(days, key=lambda day: day.bad)
    share = worst.bad / max(row.bad + row.undecided, 1)
    if share < _MIN_WORST_DAY_RATIO:
        return ""
    return f" {share:.0%} of the bad ones were on {worst.day:%A} {worst.day.day} {worst.day:%B}."


def _describe_causes(
    breached: Sequence[ReportedObjective], incidents: Sequence[ReportedIncident]
) -> Iterator[str]:
    """Names the causes of the incidents on the deployments where an objective was breached."""
    deployments = {row.deployment for row in breached}  # None stands for all deployments.
    relevant_incidents = [
        incident
        for incident in incidents
        if not incident.in_maintenance and (None in deployments or incident.deployment in deployments)
    ]
    totals = sum_incidents_by_cause(relevant_incidents)
    if totals:
        causes = ", ".join(map(_format_total, totals[:_MAX_LISTED_CAUSES]))
        if len(totals) > _MAX_LISTED_CAUSES:
            causes += f", and {format_count(len(totals) - _MAX_LISTED_CAUSES, 'other cause')}"
        yield f"Incidents where an objective was breached, longest first: {causes}."
    elif breached:
        yield "No incident was found that would explain it."


def _describe_credits(credits: Sequence[ServiceCredit]) -> Iterator[str]:
    """Names the highest credit that is due, and the highest that is provisional."""
    for state in ("due", "provisional"):
        matching = [credit for credit in credits if credit.state == state]
        if not matching:
            continue
        highest = max(matching, key=lambda credit: credit.credit_ratio or 0)
        share = format_percent(highest.credit_ratio or 0)
        sentence = f"{CREDIT_REASON_PREFIX} {share} is {state} for {highest.objective} ({highest.subject})."
        if len(matching) > 1:
            sentence += f" It is the highest of {len(matching)}."
        yield sentence


def _describe_outages(outages: Sequence[ReportedIncident]) -> Iterator[str]:
    if outages:
        causes = ", ".join(map(_format_total, sum_incidents_by_cause(outages)))
        deployments = format_short_list(sorted({outage.deployment for outage in outages}))
        yield f"{causes} in {deployments}. Requests that never ended then may be missing from the counts."


def _describe_unmonitored_time(deployments: Sequence[ReportedDeployment]) -> Iterator[str]:
    durations = [
        (deployment.name, deployment.coverage.unmonitored_seconds or 0) for deployment in deployments
    ]
    durations.sort(key=lambda pair: -pair[1])
    if items := [f"{name} for {format_duration(seconds)}" for name, seconds in durations if seconds]:
        yield f"Unmonitored time, which may have been an outage: {format_short_list(items)}."


def _describe_low_coverage(deployments: Sequence[ReportedDeployment], min_ratio: float) -> Iterator[str]:
    items = [
        f"{deployment.name} ({deployment.coverage.label})"
        for deployment in deployments
        if deployment.coverage.ratio is not None and deployment.coverage.ratio < min_ratio
    ]
    if items:
        yield f"Only some of the requests were recorded for {format_short_list(items)}."


def _describe_untraced_requests(deployments: Sequence[ReportedDeployment]) -> Iterator[str]:
    items = [
        deployment.name
        if traffic.untraced_requests == traffic.requests
        else f"{deployment.name} ({traffic.untraced_requests:,} of {traffic.requests:,} requests)"
        for deployment in deployments
        if (traffic := deployment.traffic).untraced_requests
    ]
    if items:
        yield (
            f"For lack of spans, the engine's metrics were used for {format_short_list(items)}."
            " Where its buckets give no exact figure, both bounds are shown."
        )


def _describe_unmeasured_requests(deciding: Sequence[ReportedObjective]) -> Iterator[str]:
    items = [
        f"{row.unmeasured:,} under {_format_row_name(row, deciding)}"
        for row in _filter_by_verdict(deciding, Verdict.MET)
        if row.counted == "requests" and row.unmeasured > _MAX_UNREMARKED_UNMEASURED_RATIO * row.total
    ]
    if items:
        yield f"Some requests lack the figure, and were not judged: {format_short_list(items)}."


def _describe_other_breaches(not_deciding: Sequence[ReportedObjective]) -> Iterator[str]:
    """Mentions the breaches of objectives that are not contractual, and so are not in the verdict."""
    for name in dict.fromkeys(row.objective for row in not_deciding):
        breached = [row for row in not_deciding if row.objective == name and row.verdict is Verdict.BREACHED]
        if breached:
            subjects = format_short_list([row.subject.label for row in breached])
            reason = f" {breached[0].reason}" if len(breached) == 1 else ""
            yield f"{name} is not contractual, and was breached for {subjects}.{reason}"


def _describe_unchecked_coverage(deployments: Sequence[ReportedDeployment]) -> Iterator[str]:
    """Names the deployments whose spans could not, or only in part, be checked against the engine's count."""
    checked_ratios = {
        deployment.name: deployment.coverage.checked_ratio
        for deployment in deployments
        if deployment.traffic.requests > deployment.traffic.untraced_requests
    }
    if unchecked := [name for name, ratio in checked_ratios.items() if ratio is None]:
        yield (
            f"For {format_short_list(unchecked)} there is no count from the engine,"
            " so it is not known whether every request was seen."
        )
    if partly_checked := [
        name for name, ratio in checked_ratios.items() if ratio and ratio < _MIN_CHECKED_RATIO
    ]:
        yield f"For {format_short_list(partly_checked)} the engine counted only part of the traffic."
