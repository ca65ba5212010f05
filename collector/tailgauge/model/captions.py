"""Sentences that the terminal and the dashboard share."""

from collections.abc import Sequence

from tailgauge.model.causes import Responsible
from tailgauge.model.failures import Failure
from tailgauge.model.incidents import Incident
from tailgauge.model.objectives import MIN_VALUES_TO_JUDGE
from tailgauge.model.requests import Outcome
from tailgauge.model.standings import Verdict
from tailgauge.model.summary import DeploymentSummary, View
from tailgauge.model.units import counted, format_duration, format_ratio

RESPONSIBLE = {
    Responsible.US: "the team that runs the replica",
    Responsible.PROVIDER: "the provider",
    Responsible.UNKNOWN: "not established",
}

_STATUSES = {
    Outcome.FINISHED: "finished",
    Outcome.OK: "succeeded",
    Outcome.ERROR: "failed",
    Outcome.RATE_LIMITED: "refused with HTTP 429",
    Outcome.ABORTED: "aborted by its client",
}
_MOSTLY = 0.8
SEVERAL_TOKENS = 1.05
_NAMED_TENANTS = 5


def verdict_sentence(deployment: DeploymentSummary) -> str:
    if deployment.verdict is deployment.jitter.verdict:
        sentences = [_ratio_sentence(deployment, _failures(deployment))]
    else:  # The failures decide, so they come first.
        sentences = [_failures(deployment).strip(), _ratio_sentence(deployment, "")]
        if deployment.verdict is Verdict.TOO_LITTLE_DATA:
            sentences.insert(1, f"With failures, a verdict needs {MIN_VALUES_TO_JUDGE} requests.")
    return " ".join([*sentences, *deployment.set_aside])


def _ratio_sentence(deployment: DeploymentSummary, failures: str) -> str:
    jitter = deployment.jitter
    if jitter.verdict is Verdict.TOO_LITTLE_DATA or jitter.p99_over_p50 is None:
        count = deployment.jitter_values.count if deployment.jitter_values else 0
        if count >= MIN_VALUES_TO_JUDGE and jitter.p99_over_p50 is not None:
            ratio = format_ratio(jitter.p99_over_p50, jitter.limit)
            return (
                f"P99 of {jitter.label} is {ratio}× its P50; the limit is {jitter.limit:g}×. That rule is"
                f" about single token gaps, and too few were recorded. TPOT hides single pauses.{failures}"
            )
        if count >= MIN_VALUES_TO_JUDGE:
            return f"Most {jitter.label} were zero, so there is no ratio."
        what = "requests have a TPOT" if jitter.basis == "tpot" else "token gaps were recorded"
        needs = "the ratio" if deployment.verdict is Verdict.BREACHED else "a verdict"
        return f"{count} {what}, and {needs} needs {MIN_VALUES_TO_JUDGE}.{failures}"
    ratio = format_ratio(jitter.p99_over_p50, jitter.limit)
    judged = [
        window.verdict for window in deployment.windows if window.verdict is not Verdict.TOO_LITTLE_DATA
    ]
    its = "its" if jitter.basis == "tpot" else "their"
    sentence = f"P99 of {jitter.label} is {ratio}× {its} P50; the limit is {jitter.limit:g}×."
    sentence += failures + chunk_sentence(deployment)
    if tail := jitter.tail:
        sentence += (
            f" Of that tail, {tail.own_load_ratio:.0%} is own load, {tail.outside_ratio:.0%} outside"
            f" interference and {tail.unexplained_ratio:.0%} unexplained."
        )
    if len(deployment.windows) < 2:
        return sentence
    width = format_duration((deployment.windows[0].end - deployment.windows[0].start).total_seconds())
    counts = {
        "breached": judged.count(Verdict.BREACHED),
        "met": judged.count(Verdict.MET),
        "with too little data": len(deployment.windows) - len(judged),
    }
    tally = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return f"{sentence} Windows of {width}: {tally}."


def _failures(deployment: DeploymentSummary) -> str:
    if not deployment.errors:
        return ""
    return f" {deployment.errors:,} of {deployment.requests:,} requests failed, and they count as bad."


def chunk_sentence(view: View) -> str:
    if (view.tokens_per_chunk or 0) < SEVERAL_TOKENS:
        return ""
    return f" A gap is between two chunks, which held {view.tokens_per_chunk:.1f} tokens on average."


def blind_spots(deployment: DeploymentSummary) -> list[str]:
    """What limits the search for incidents. Empty if nothing does."""
    coverage = deployment.coverage
    total = coverage.decoding_seconds
    if not total:
        return ["not diagnosed" if deployment.tpot_seconds else "no decoded tokens to diagnose"]
    parts = [
        (coverage.diagnosed_seconds, "learning its baseline", "a baseline"),
        (coverage.gpu_counter_seconds, "no GPU counters", "GPU counters"),
        (coverage.cpu_counter_seconds, "no CPU counters", "CPU counters"),
    ]
    limits = [
        f"{what} for {seconds / total:.0%} of the time" if seconds else none
        for seconds, none, what in parts
        if seconds < _MOSTLY * total
    ]
    if coverage.shared_gpu_seconds >= _MOSTLY * total:
        limits.append("its GPU is nearly always shared, and a steady cost of that cannot be seen")
    return limits


def status_label(outcome: str, failure_code: str | None) -> str:
    """Says how a request ended, with its HTTP status and class of error where they are known."""
    return Failure.from_code(failure_code).label if failure_code else _STATUSES[Outcome(outcome)]


def slowdown_in_words(incident: Incident) -> str | None:
    if incident.slowdown is None:
        return None
    interval = " ({:.2f} to {:.2f})".format(*incident.slowdown_interval) if incident.slowdown_interval else ""
    what = "TPOT" if incident.slowdown_basis == "tpot" else "prefill time"
    return f"{incident.slowdown:.2f}×{interval} the {what} expected for its load"


def affected(incident: Incident) -> str | None:
    if not incident.requests:
        return None
    shown, more = incident.tenants[:_NAMED_TENANTS], len(incident.tenants) - _NAMED_TENANTS
    whose = f" of {', '.join(shown)}" + (f" and {more} more" if more > 0 else "") if shown else ""
    return counted(incident.requests, "request") + whose


def incident_facts(incident: Incident) -> dict[str, list[str]]:
    """All that stands behind its sentence, under headings."""
    facts: dict[str, Sequence[str | None]] = {
        "Slowdown": [slowdown_in_words(incident)],
        "Affected": [affected(incident)],
        "Also hurt": incident.also_hurt,
        "Responsible": [RESPONSIBLE[incident.responsible]],
        "Evidence": [figure.label for figure in incident.evidence],
        "Ruled out": ["; ".join(incident.ruled_out)],
        "Not seen": ["; ".join(incident.unseen)],
    }
    return {heading: known for heading, lines in facts.items() if (known := [line for line in lines if line])}


def when(incident: Incident) -> str:
    start = f"{incident.start:%Y-%m-%d %H:%M:%S} UTC"
    if incident.end is None:
        return f"since {start}, still open"
    return f"{start}, for {format_duration((incident.end - incident.start).total_seconds())}"
