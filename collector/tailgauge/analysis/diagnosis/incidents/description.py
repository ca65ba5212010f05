"""Words an incident: its summary, its measurements, what was ruled out, and what could not be seen.

These sentences are stored with each incident, and appear in the API and in evidence bundles.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tailgauge.analysis.diagnosis.baseline.signals import list_measurement, measure_signals
from tailgauge.analysis.diagnosis.causes.culprits import POSSIBLE_CULPRITS_LEAD
from tailgauge.analysis.diagnosis.causes.neighbors.hidden_contention import SiblingComparison
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.incidents.claims import Attribution
from tailgauge.analysis.diagnosis.incidents.exclusions import (
    Exclusions,
    list_unseen_nodes,
    review_node,
    review_traffic,
)
from tailgauge.analysis.diagnosis.replica.coverage import covers_period
from tailgauge.model.diagnosis.causes import Cause, CauseKind
from tailgauge.model.diagnosis.incidents import Measurement, Stalls
from tailgauge.model.units import format_amount, format_seconds

# The incident mentions unfamiliar load if that could account for this much slowdown (about 3%).
_MIN_NOTABLE_LOAD_ALLOWANCE = 0.03
# It mentions missing spans if they were incomplete in over this share of its windows.
_MAX_INCOMPLETE_WINDOW_RATIO = 0.5

_UNSEEN_WITHOUT_AGENT = "GPU and host counters, as no agent's samples are tied to this replica"
_RUN_AGENT_STEP = "Run the agent on this replica's node, so that the next one can be explained."
_UNSEEN_WITHOUT_EXPORTERS = "GPU and host counters, as Prometheus has none that are tied to this replica"
_ADD_AGENT_STEP = (
    "To name the culprit next time, run the agent on this node. It measures the engine's own wait for a CPU,"
    " and each process's use of CPUs and GPUs."
)
_UNSEEN_WITHOUT_SPANS = "single requests and their tenants, which only spans show"
_CHECK_ACCEPTANCE_STEP = "If the replica uses speculative decoding, first check whether its acceptance fell."
_RUN_AGENT_EVERYWHERE_STEP = (
    "Run the agent on every node of this replica, so that the next one can be explained."
)
_UNSEEN_WITHOUT_ALIGNMENT = (
    "GPU and host counters, as the clock of its spans could not be aligned with the node's"
)
_ALIGN_CLOCKS_STEP = (
    "Check NTP on the machine that sends these spans. Send the engine's own spans, or the tap's, through the"
    " agent on its node, so that the next one can be explained."
)


@dataclass
class IncidentDescription:
    """The fields of an `Incident` that explain it to a reader."""

    summary: str
    next_step: str
    evidence: list[Measurement]
    exclusions: Exclusions = field(default_factory=Exclusions)


def describe_incident(
    attribution: Attribution,
    detectors: SegmentDetectors,
    siblings: SiblingComparison,
    concurrent: Sequence[Attribution],
) -> IncidentDescription:
    """Start from the evidence for the incident's causes, and add what is known about every other cause.

    `concurrent` are the replica's other incidents at the same time.
    """
    period = attribution.period
    evidence = attribution.evidence
    measurements_by_label = {
        measurement.what: measurement
        for part in attribution.parts
        for measurement in part.evidence.measurements
    }
    description = IncidentDescription(
        summary=_write_summary(attribution),
        next_step=" ".join(dict.fromkeys(part.evidence.next_step for part in attribution.parts)),
        evidence=[*measurements_by_label.values(), *_measure_latencies(attribution)],
    )
    if evidence.cause.traits.is_independent:
        return description
    exclusions = description.exclusions
    _add_traffic_findings(description, attribution)

    counters = period.data.counters
    has_samples = counters.node_has_samples
    is_unaligned = not attribution.is_outage and period.data.is_unaligned[period.run].any()
    if is_unaligned:
        exclusions.unseen.append(_UNSEEN_WITHOUT_ALIGNMENT)
    elif counters.has_only_prometheus and not (counters.hosts or counters.gpus or counters.replica_processes):
        exclusions.unseen.append(_UNSEEN_WITHOUT_EXPORTERS)
    elif has_samples:
        review_node(exclusions, attribution, detectors, concurrent)
        description.evidence += _measure_clock_offset(period)
    else:
        exclusions.unseen.append(_UNSEEN_WITHOUT_AGENT)

    if evidence.cause.kind in (CauseKind.UNKNOWN, CauseKind.SUSPECTED) and not attribution.is_outage:
        _add_speculation_findings(description, period)
    listed_labels = {measurement.what for measurement in description.evidence}
    description.evidence += [figure for figure in exclusions.measurements if figure.what not in listed_labels]

    if evidence.cause is Cause.UNEXPLAINED:
        description.evidence += siblings.measure(period)
        if not has_samples:
            description.next_step = _RUN_AGENT_STEP
        elif is_unaligned:
            description.next_step = _ALIGN_CLOCKS_STEP
        elif list_unseen_nodes(period) and not counters.has_only_prometheus:
            description.next_step = _RUN_AGENT_EVERYWHERE_STEP
        elif counters.has_only_prometheus:
            description.next_step += f" {_ADD_AGENT_STEP}"
    return description


def _write_summary(attribution: Attribution) -> str:
    """Write one sentence that says how slow the replica was, and then why."""
    period = attribution.period
    evidence = attribution.evidence
    if attribution.is_outage:
        return f"{evidence.clause}."
    if attribution.stalls:
        symptom = _describe_stalls(attribution.stalls)
    elif attribution.slowdown or (period.is_slow and not evidence.cause.traits.follows_traffic):
        symptom = _describe_slowdown(attribution)
    else:
        symptom = _describe_latency_rise(period)
    if len(attribution.parts) > 1:
        # Evidence bundles replace all that follows a list of possible culprits, so that goes last.
        parts = sorted(attribution.parts, key=lambda part: POSSIBLE_CULPRITS_LEAD in part.evidence.clause)
        clauses = [f"{part.share:.0%} of that {part.evidence.clause}" for part in parts]
        return f"{symptom}: {'; '.join(clauses)}."
    separator = ", " if evidence.cause is Cause.UNEXPLAINED or attribution.stalls else " "
    return f"{symptom}{separator}{evidence.clause}."


def _describe_stalls(stalls: Stalls) -> str:
    if stalls.per_burst:
        return (
            f"For about {stalls.burst_seconds:.1f} s every {stalls.burst_every_seconds:.1f} s, each token"
            f" took {format_seconds(stalls.mean_seconds)} longer than its own load explains"
        )
    # Frequent stalls may come in bursts that nothing shows.
    averaged = " on average" if stalls.every_seconds < 1 else ""
    return (
        f"Tokens stalled for about {format_seconds(stalls.mean_seconds)}"
        f" every {format_amount(stalls.every_seconds, 'count')} s{averaged},"
        " beyond what its own prefills explain"
    )


def _describe_slowdown(attribution: Attribution) -> str:
    slowdown = f"{attribution.report_slowdown().value:.2f}×"
    if attribution.basis == "ttft":
        return f"First tokens took {slowdown} as long as its own load explains"
    steps = attribution.period.anomalies.steps
    windows = attribution.period.windows
    if slow_part := steps.describe_slow_part(windows):
        overall = f"{steps.overall.report(windows).value:.2f}×"
        return f"Tokens of {slow_part} came {slowdown} slower than its own load explains ({overall} overall)"
    return f"Tokens came {slowdown} slower than its own load explains"


def _describe_latency_rise(period: CandidatePeriod) -> str:
    """Describe TPOT or TTFT, whichever rose more against its baseline."""
    latencies = {"TPOT": period.tpot_seconds, "TTFT": period.ttft_seconds}
    baselines = {
        "TPOT": period.anomalies.baseline_tpot_seconds,
        "TTFT": period.anomalies.baseline_ttft_seconds,
    }
    worst = max(latencies, key=lambda name: np.nan_to_num(latencies[name] / baselines[name]))
    if np.isnan(latencies[worst]) or np.isnan(baselines[worst]):
        return "Latency was high"
    return f"{worst} rose to {format_seconds(latencies[worst])} (usually {format_seconds(baselines[worst])})"


def _measure_latencies(attribution: Attribution) -> list[Measurement]:
    period = attribution.period
    anomalies = period.anomalies
    overall_slowdown = anomalies.steps.overall.estimate(period.windows).value
    is_expected_known = attribution.can_show(period.decode_slowdown)
    expected_tpot_seconds = period.tpot_seconds / overall_slowdown if is_expected_known else np.nan
    prefill_slowdown = (
        period.prefill_slowdown.value if attribution.can_show(period.prefill_slowdown) else np.nan
    )
    ttft_label = "Mean TTFT" if period.data.window_traffic.is_mostly_counted else "Median TTFT"
    has_slow_rank = anomalies.steps.describe_slow_part(period.windows) is not None
    return [
        *list_measurement(
            "Slowdown over all its ranks", overall_slowdown if has_slow_rank else np.nan, 1, "times"
        ),
        *list_measurement("TPOT", period.tpot_seconds, anomalies.baseline_tpot_seconds, "seconds"),
        *list_measurement("TPOT expected for its load", expected_tpot_seconds, np.nan, "seconds"),
        *list_measurement(ttft_label, period.ttft_seconds, anomalies.baseline_ttft_seconds, "seconds"),
        *list_measurement("Prefill time over the expected", prefill_slowdown, 1, "times"),
    ]


def _measure_clock_offset(period: CandidatePeriod) -> list[Measurement]:
    """Return how far the period's spans were shifted to line up with the node's samples, if they were."""
    time_range = period.data.grid.to_time_range(period.run)
    for alignment in period.data.segment.clock_alignments:
        if alignment.offset_seconds and alignment.time_range.overlaps(time_range):
            direction = "ahead of" if alignment.offset_seconds > 0 else "behind"
            label = f"Clock of its spans {direction} the node's (corrected)"
            return list_measurement(label, abs(alignment.offset_seconds), np.nan, "seconds")
    return []


def _add_traffic_findings(description: IncidentDescription, attribution: Attribution) -> None:
    """Say whether the traffic could have played a part, and how much of it could be seen."""
    period = attribution.period
    demand = period.demand
    windows = period.windows
    if not attribution.evidence.cause.traits.follows_traffic and not period.anomalies.is_learning:
        description.evidence += measure_signals([demand.request_rate, demand.batch_size], windows)
        review_traffic(description.exclusions, attribution)
    if period.decode_slowdown.load_allowance >= _MIN_NOTABLE_LOAD_ALLOWANCE:
        description.exclusions.unseen.append("how it does at this load, which is beyond any in its baseline")
    observations = period.data.observations
    lacks_spans = observations.are_spans_final & ~observations.are_spans_complete
    if period.data.window_traffic.is_spanless[period.run].mean() > _MAX_INCOMPLETE_WINDOW_RATIO:
        description.exclusions.unseen.append(_UNSEEN_WITHOUT_SPANS)
    elif lacks_spans[period.run].mean() > _MAX_INCOMPLETE_WINDOW_RATIO:
        description.exclusions.unseen.append(
            "some of its requests, which left no span, so more were affected than are counted"
        )


def _add_speculation_findings(description: IncidentDescription, period: CandidatePeriod) -> None:
    """Say whether lower draft acceptance could be the cause of a slowdown that has no firm one."""
    acceptance = period.anomalies.steps.acceptance
    if period.basis != "tpot":
        return
    if acceptance.may_have_fallen_unseen(period.windows):
        description.exclusions.unseen.append(
            "the acceptance of its draft tokens, if it uses speculative decoding"
        )
        description.next_step = f"{_CHECK_ACCEPTANCE_STEP} {description.next_step}"
    elif acceptance.has_fallen[period.windows].any():
        description.evidence += acceptance.signal.measure(period.windows)
    elif acceptance.is_speculating and covers_period(~np.isnan(acceptance.signal.values), period.windows):
        description.exclusions.ruled_out.append("speculation misses")
