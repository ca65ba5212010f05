"""Sentences that the terminal and the dashboard share."""

from tailgauge.model.incidents import Incident
from tailgauge.model.summary import MIN_VALUES_TO_JUDGE, DeploymentSummary, Verdict
from tailgauge.model.units import format_duration, format_ratio

_MOSTLY = 0.8


def verdict_sentence(deployment: DeploymentSummary) -> str:
    jitter = deployment.jitter
    if jitter.verdict is Verdict.TOO_LITTLE_DATA:
        count = deployment.tpot_seconds.count if deployment.tpot_seconds else 0
        return f"{count} requests have a TPOT, and a verdict needs {MIN_VALUES_TO_JUDGE}."
    ratio = format_ratio(jitter.p99_over_p50, jitter.limit)
    judged = [
        window.verdict for window in deployment.windows if window.verdict is not Verdict.TOO_LITTLE_DATA
    ]
    sentence = f"P99 of TPOT is {ratio}× its P50; the limit is {jitter.limit:g}×."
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


def blind_spots(deployment: DeploymentSummary) -> list[str]:
    """What limits the search for incidents. Empty if nothing does."""
    coverage = deployment.coverage
    total = coverage.decoding_seconds
    if not total:
        return ["not analysed yet" if deployment.tpot_seconds else "no decoded tokens to diagnose"]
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


def when(incident: Incident) -> str:
    start = f"{incident.start:%Y-%m-%d %H:%M:%S} UTC"
    if incident.end is None:
        return f"since {start}, still open"
    return f"{start}, for {format_duration((incident.end - incident.start).total_seconds())}"
