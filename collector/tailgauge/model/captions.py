"""Describes verdicts and requests in words, for the terminal, pages, alerts and reports."""

from collections import Counter
from collections.abc import Sequence

from tailgauge.model.latency.buckets import BoundedPercentiles
from tailgauge.model.latency.captions import format_bounds, format_ratio_bounds
from tailgauge.model.latency.summary import DeploymentSummary, JitterWindow, Latency, TailSplit, ViewSummary
from tailgauge.model.slo.objectives import MIN_VALUES_FOR_VERDICT
from tailgauge.model.slo.status import Verdict
from tailgauge.model.telemetry.failures import Failure
from tailgauge.model.telemetry.requests import Outcome
from tailgauge.model.units import format_count, format_duration, format_ratio, format_seconds

# From this mean size, a stream's chunks hold several tokens, and a gap is no longer one token's.
MIN_TOKENS_PER_MULTI_TOKEN_CHUNK = 1.05
# Something that holds for this share of the decoding time counts as holding throughout.
MIN_FULL_COVERAGE_RATIO = 0.8

_OUTCOME_LABELS = {
    Outcome.FINISHED: "finished",
    Outcome.OK: "succeeded",
    Outcome.ERROR: "failed",
    Outcome.RATE_LIMITED: "refused with HTTP 429",
    Outcome.ABORTED: "aborted by its client",
}
_TPOT_CAVEAT = "That rule is about single token gaps, and too few were recorded. TPOT hides single pauses."
_WINDOW_LABELS = ("breached", "met", "undecided", "with too little data")


def label_tail_verdict(deployment: DeploymentSummary, incidents: str | None) -> str:
    """Returns a deployment's verdict as a headline, with whatever keeps a "met" from meaning health.

    A few bad minutes vanish in the P99 of a long range, and an incident that slows every request alike
    leaves the ratio as it was. `incidents` names those of the range, such as "2 incidents".
    """
    qualifications = []
    if breaches := describe_hidden_breaches(deployment):
        qualifications.append(breaches)
    if deployment.verdict is Verdict.MET and incidents:
        qualifications.append(f"with {incidents}")
    if not qualifications:
        return label_verdict(deployment)
    return f"{label_verdict(deployment)}, but {' and '.join(qualifications)}"


def label_verdict(deployment: DeploymentSummary) -> str:
    """Returns a deployment's verdict in few words. Enough data in too wide buckets is "undecided"."""
    if deployment.verdict is not deployment.jitter.verdict:
        return deployment.verdict.label
    return label_window_verdict(deployment.verdict, deployment.jitter_latency)


def label_window_verdict(verdict: Verdict, latency: Latency | None) -> str:
    """Like `label_verdict`, for the tail ratio alone of any period."""
    is_bounded = isinstance(latency, BoundedPercentiles) and latency.count >= MIN_VALUES_FOR_VERDICT
    return "undecided" if is_bounded and verdict is Verdict.TOO_LITTLE_DATA else verdict.label


def describe_hidden_breaches(deployment: DeploymentSummary) -> str | None:
    """Returns a phrase such as "breached in 2 of 60 windows (up to 4.40×)", unless the whole range is."""
    jitter = deployment.jitter
    worst = deployment.worst_window
    if not worst or not (deployment.verdict is Verdict.MET or label_verdict(deployment) == "undecided"):
        return None
    windows = format_count(len(deployment.windows), "window")
    worst_ratio = format_ratio(worst.min_p99_over_p50, jitter.limit)
    extent = f"at least {worst_ratio}× in the worst" if worst.bounds else f"up to {worst_ratio}×"
    return f"breached in {jitter.breached_windows:,} of {windows} ({extent})"


def describe_tail_split(tail: TailSplit) -> str:
    """Returns a phrase such as "20% is own load, 75% outside interference and 5% unexplained"."""
    return (
        f"{tail.own_load_ratio:.0%} is own load, {tail.outside_ratio:.0%} outside interference"
        f" and {tail.unexplained_ratio:.0%} unexplained"
    )


def describe_tail_verdict(deployment: DeploymentSummary) -> str:
    """Explains a deployment's verdict: its tail ratio against the limit, and any failed requests."""
    failures = _describe_failures(deployment)
    gaps = deployment.breaching_engine_gaps
    if gaps:
        sentences = [_describe_bounded_ratio(gaps, "token gaps", deployment.jitter.limit)]
        if deployment.jitter.p99_over_p50:
            ratio = format_ratio(deployment.jitter.p99_over_p50, deployment.jitter.limit)
            sentences.append(f"The spans give only TPOT, which hides single pauses. Its ratio is {ratio}×.")
        sentences.append(failures)
    elif deployment.verdict is deployment.jitter.verdict:
        sentences = _describe_tail_ratio(deployment, failures)
    else:  # The failures decided the verdict, so they come first.
        sentences = [failures]
        if deployment.verdict is Verdict.TOO_LITTLE_DATA:
            sentences.append(f"With failures, a verdict needs {MIN_VALUES_FOR_VERDICT} requests.")
        sentences += _describe_tail_ratio(deployment, "")
    return " ".join(filter(None, [*sentences, *deployment.set_aside]))


def _describe_tail_ratio(deployment: DeploymentSummary, failures: str) -> list[str]:
    """Returns the sentences on the tail ratio, with `failures` among them. Some may be empty."""
    jitter = deployment.jitter
    latency = deployment.jitter_latency
    if isinstance(latency, BoundedPercentiles) and latency.count >= MIN_VALUES_FOR_VERDICT:
        if not latency.has_bounds:
            subject = "TPOT" if jitter.basis == "tpot" else "token gap"
            mean = format_seconds(latency.mean)
            return [
                f"The mean {subject} is {mean}. A verdict needs the engine's histogram, or spans.",
                failures,
            ]
        sentences = [_describe_bounded_ratio(latency, jitter.label, jitter.limit), failures]
        if jitter.verdict is not latency.evaluate_tail_ratio(jitter.limit):
            sentences.insert(1, _TPOT_CAVEAT)
    elif jitter.verdict is Verdict.TOO_LITTLE_DATA or jitter.p99_over_p50 is None:
        return _explain_missing_verdict(deployment, failures)
    else:
        ratio = format_ratio(jitter.p99_over_p50, jitter.limit)
        pronoun = "its" if jitter.basis == "tpot" else "their"
        sentences = [
            f"P99 of {jitter.label} is {ratio}× {pronoun} P50; the limit is {jitter.limit:g}×.",
            failures,
            _describe_chunking(deployment),
        ]
    if jitter.tail:
        sentences.append(f"Of that tail, {describe_tail_split(jitter.tail)}.")
    if len(deployment.windows) > 1:
        sentences.append(_describe_window_verdicts(deployment.windows))
        sentences.append(_describe_worst_window(deployment))
    return sentences


def _describe_bounded_ratio(latency: BoundedPercentiles, label: str, limit: float) -> str:
    opening = (
        f"By the engine's histogram, P50 of {label} is {format_bounds(latency.p50)}"
        f" and P99 is {format_bounds(latency.p99)}"
    )
    if latency.evaluate_tail_ratio(limit) is Verdict.TOO_LITTLE_DATA:
        return f"{opening}. Those buckets are too wide to tell whether P99 is within {limit:g}× P50."
    ratio = format_ratio_bounds(latency.tail_ratio, limit)
    return f"{opening}, so P99 is {ratio}× P50; the limit is {limit:g}×."


def _explain_missing_verdict(deployment: DeploymentSummary, failures: str) -> list[str]:
    jitter = deployment.jitter
    count = deployment.jitter_latency.count if deployment.jitter_latency else 0
    if not count and deployment.counted_from == "metrics":
        return ["Its engines reported no token gap and no TPOT, so there is no ratio.", failures]
    if count < MIN_VALUES_FOR_VERDICT:
        if jitter.basis == "tpot":
            known = f"TPOT is known for {format_count(count, 'request')}"
        else:
            known = f"It has {format_count(count, 'token gap')}"
        # Failures can breach a deployment that has too few values for a ratio.
        missing = "the ratio" if deployment.verdict is Verdict.BREACHED else "a verdict"
        return [f"{known}, and {missing} needs {MIN_VALUES_FOR_VERDICT}.", failures]
    if jitter.p99_over_p50 is None:
        return [f"Most {jitter.label} were zero, so there is no ratio."]
    ratio = format_ratio(jitter.p99_over_p50, jitter.limit)
    return [
        f"P99 of {jitter.label} is {ratio}× its P50; the limit is {jitter.limit:g}×.",
        _TPOT_CAVEAT
        if deployment.is_mostly_traced or jitter.p99_over_p50_bounds
        else f"That leaves out {format_count(deployment.untraced_requests, 'request')} without spans.",
        failures,
    ]


def _describe_window_verdicts(windows: Sequence[JitterWindow]) -> str:
    width = format_duration((windows[0].end - windows[0].start).total_seconds())
    counts = Counter(map(_label_window, windows))
    phrases = [f"{counts[label]} {label}" for label in _WINDOW_LABELS if counts[label]]
    return f"Windows of {width}: {', '.join(phrases)}."


def _label_window(window: JitterWindow) -> str:
    label = label_window_verdict(window.verdict, window.bounds)
    return f"with {label}" if label == Verdict.TOO_LITTLE_DATA.label else label


def _describe_worst_window(deployment: DeploymentSummary) -> str:
    if not (worst := deployment.worst_window):
        return ""
    ratio = format_ratio(worst.min_p99_over_p50, deployment.jitter.limit)
    extent = "at least" if worst.bounds else "at"
    split = f", of which {describe_tail_split(worst.tail)}" if worst.tail else ""
    return f"The worst, from {worst.start:%Y-%m-%d %H:%M} UTC, is {extent} {ratio}×{split}."


def _describe_failures(deployment: DeploymentSummary) -> str:
    if not deployment.errors:
        return ""
    return f"{deployment.errors:,} of {deployment.requests:,} requests failed, and they count as bad."


def _describe_chunking(view: ViewSummary) -> str:
    if (view.tokens_per_chunk or 0) < MIN_TOKENS_PER_MULTI_TOKEN_CHUNK:
        return ""
    return f"A gap is between two chunks, which held {view.tokens_per_chunk:.1f} tokens on average."


def list_blind_spots(deployment: DeploymentSummary) -> list[str]:
    """Lists what limited the search for a deployment's incidents, such as missing counters."""
    coverage = deployment.coverage
    total_seconds = coverage.decoding_seconds
    if not total_seconds:
        has_decoded = deployment.tpot_seconds or deployment.jitter.p99_over_p50_bounds
        return ["not diagnosed" if has_decoded else "no decoded tokens to diagnose"]
    requirements = [
        (coverage.diagnosed_seconds, "a baseline", "learning its baseline"),
        (coverage.gpu_counter_seconds, "GPU counters", "no GPU counters"),
        (coverage.cpu_counter_seconds, "CPU counters", "no CPU counters"),
    ]
    blind_spots = []
    for covered_seconds, requirement, label_if_absent in requirements:
        if not covered_seconds:
            blind_spots.append(label_if_absent)
        elif covered_seconds < MIN_FULL_COVERAGE_RATIO * total_seconds:
            blind_spots.append(f"{requirement} for {covered_seconds / total_seconds:.0%} of the time")
    if coverage.shared_gpu_seconds >= MIN_FULL_COVERAGE_RATIO * total_seconds:
        blind_spots.append("its GPU is nearly always shared, and a steady cost of that cannot be seen")
    return blind_spots


def describe_request_count(view: ViewSummary) -> str:
    """Returns a phrase such as "1,200 requests". An engine may count none even though it serves some."""
    is_from_metrics = isinstance(view, DeploymentSummary) and view.counted_from == "metrics"
    return (
        "no request counted"
        if is_from_metrics and not view.requests
        else format_count(view.requests, "request")
    )


def describe_latency_source(deployment: DeploymentSummary) -> str:
    """Says which of a deployment's figures come from its engines' metrics. It is empty if none does."""
    if deployment.counted_from == "metrics":
        if not any(latency and latency.has_bounds for _, latency in deployment.bounds):
            return "There are no spans, and none of the engine's histograms, so there are no percentiles."
        return "Without spans, a percentile is known only to its bucket. Counts and means are exact."
    if deployment.counted_from == "both":
        untraced = format_count(deployment.untraced_requests, "request")
        return f"The engines' metrics stand in for {untraced} without spans, so percentiles are bounds."
    return "The token gaps are from the engines' histograms." if deployment.bounds.token_gap_seconds else ""


def describe_request_status(outcome: str, failure_code: str | None) -> str:
    """Says how a request ended, with its HTTP status and class of error where they are known."""
    return Failure.from_code(failure_code).label if failure_code else _OUTCOME_LABELS[Outcome(outcome)]
