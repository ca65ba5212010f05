"""Words the few sentences with which the page of an analysis opens."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from tailgauge.model.captions import MIN_FULL_COVERAGE_RATIO, describe_hidden_breaches, label_verdict
from tailgauge.model.diagnosis.causes import Cause, CauseKind
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.diagnosis.ranking import measure_seconds, sort_by_harm
from tailgauge.model.diagnosis.rollouts import Rollout
from tailgauge.model.latency.summary import (
    MAX_FAILED_RATIO,
    DeploymentSummary,
    DiagnosisCoverage,
    FleetSummary,
)
from tailgauge.model.slo.status import SloStatus, Verdict
from tailgauge.model.units import format_count, format_duration, join_words

_KIND_PHRASES = {
    CauseKind.NEIGHBOR: "from another workload on the node",
    CauseKind.SUSPECTED: "probably from another workload",
    CauseKind.INFRASTRUCTURE: "from the hardware",
    CauseKind.PROVIDER: "from the provider",
    CauseKind.OWN: "from the replica's own traffic or engine",
    CauseKind.UNKNOWN: "with no cause found",
}
_MAX_NAMES = 3


def list_findings(summary: FleetSummary, end: datetime) -> list[tuple[str, str]]:
    """Returns what a reader must know first, each as a lead and the sentences that follow it."""
    if not summary.deployments:
        return [("Nothing to evaluate.", "The input has no inference requests, and no engine's metrics.")]
    findings = [_describe_objectives(summary.objectives)] if summary.objectives else []
    findings += _describe_incidents(summary, end)
    if regressions := [rollout for rollout in summary.rollouts if rollout.regression]:
        findings.append(_describe_regressions(regressions))
    if failing := [deployment for deployment in summary.deployments if deployment.errors]:
        failed = sum(deployment.errors or 0 for deployment in failing)
        total = sum(deployment.requests for deployment in failing)
        names = _list_names([deployment.name for deployment in failing])
        findings.append((f"{format_count(failed, 'request')} failed,", f"of {total:,} in {names}."))
    return [*findings, _describe_tail_ratios(summary.deployments)]


def _describe_objectives(statuses: Sequence[SloStatus]) -> tuple[str, str]:
    counts = Counter(
        status.verdict_label for status in sorted(statuses, key=lambda each: each.verdict.sort_order)
    )
    breached = dict.fromkeys(status.objective for status in statuses if status.verdict is Verdict.BREACHED)
    lead = f"Objectives: {', '.join(f'{count:,} {label}' for label, count in counts.items())}."
    return lead, f"Breached: {_list_names(list(breached))}." if breached else ""


def _describe_incidents(summary: FleetSummary, end: datetime) -> list[tuple[str, str]]:
    coverage = DiagnosisCoverage.add_up([deployment.coverage for deployment in summary.deployments])
    caveat = ""
    if 0 < coverage.diagnosed_seconds < MIN_FULL_COVERAGE_RATIO * coverage.decoding_seconds:
        caveat = (
            f"Only {coverage.diagnosed_seconds / coverage.decoding_seconds:.0%} of the time could be checked."
        )
    if not summary.incidents:
        if not coverage.diagnosed_seconds:
            return [
                ("Not checked for incidents.", "That takes some minutes of users' traffic on one replica.")
            ]
        return [("No incident found.", caveat or "No replica was slower than its own load explains.")]

    kinds = Counter(each.cause.kind for each in summary.incidents if each.cause is not Cause.REQUEST_FAILURES)
    parts = [f"{kinds[kind]:,} {phrase}" for kind, phrase in _KIND_PHRASES.items() if kinds[kind]]
    if failure_count := len(summary.incidents) - kinds.total():
        parts.insert(0, f"{failure_count:,} of failing requests")
    names = _list_names(list(dict.fromkeys(incident.deployment for incident in summary.incidents)))
    lead = f"{format_count(len(summary.incidents), 'incident')} in {names}:"
    worst = sort_by_harm(summary.incidents, end)[0]
    return [(lead, f"{join_words(parts)}. {caveat}"), _describe_worst(worst, len(summary.incidents), end)]


def _describe_worst(incident: Incident, incident_count: int, end: datetime) -> tuple[str, str]:
    duration = format_duration(measure_seconds(incident, end))
    subject = "The worst" if incident_count > 1 else "It"
    place = incident.deployment + (f" on {incident.node}" if incident.node else "")
    extent = f"lasted {duration}" if incident.end else f"had lasted {duration} when the data ends"
    lead = f"{subject} hit {place} on {incident.start:%b %d at %H:%M} UTC, and {extent}."
    return lead, f"{incident.summary} {incident.next_step or ''}"


def _describe_regressions(rollouts: Sequence[Rollout]) -> tuple[str, str]:
    worst = max(rollouts, key=lambda rollout: rollout.tpot_ratio or 0)
    names = _list_names(list(dict.fromkeys(rollout.deployment for rollout in rollouts)))
    return f"{format_count(len(rollouts), 'rollout')} made {names} slower.", worst.summary


def _describe_tail_ratios(deployments: Sequence[DeploymentSummary]) -> tuple[str, str]:
    names_by_label: dict[str, list[str]] = {}
    for deployment in sorted(deployments, key=lambda deployment: deployment.verdict.sort_order):
        label = label_verdict(deployment) + (
            " but breached at times" if describe_hidden_breaches(deployment) else ""
        )
        names_by_label.setdefault(label, []).append(deployment.name)
    verdicts = "; ".join(f"{label} for {_list_names(names)}" for label, names in names_by_label.items())
    limit = deployments[0].jitter.limit
    rule = f"The rule is that P99 of the time between tokens stays within {limit:g}× its P50."
    if any(label.startswith("undecided") for label in names_by_label):
        rule += " Undecided means that the buckets of the engine's histogram are too wide to tell."
    if any((each.errors or 0) > MAX_FAILED_RATIO * each.requests for each in deployments):
        rule += f" It also counts as breached if over {MAX_FAILED_RATIO:.0%} of the requests fail."
    if any(each.jitter.verdict is Verdict.BREACHED or each.breaching_engine_gaps for each in deployments):
        rule += " An engine's own load can make P99 that high, so it blames nobody."
    return f"Tail ratio: {verdicts}.", rule


def _list_names(names: Sequence[str]) -> str:
    return join_words(names) if len(names) <= _MAX_NAMES else f"{names[0]} and {len(names) - 1:,} more"
