"""What an incident says: one sentence, the figures, what was ruled out and what could not be seen."""

from dataclasses import dataclass, field

import numpy as np

from tailgauge.analysis.blame import Blame
from tailgauge.analysis.causes.lineup import Lineup
from tailgauge.analysis.causes.siblings import Siblings
from tailgauge.analysis.periods import Period
from tailgauge.analysis.watch import measurement
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import MORE_TRAFFIC, Measurement
from tailgauge.model.units import format_seconds

_UNFAMILIAR_DOUBT = 0.03
_UNALIGNED = "GPU and host counters, as the clock of its spans could not be aligned with the node's"
_ALIGN_THE_CLOCKS = (
    "Check NTP on the machine that sends these spans. Send the engine's own spans, or the tap's, through the"
    " agent on its node, so that the next one can be explained."
)


@dataclass
class Account:
    summary: str
    next_step: str
    evidence: list[Measurement]
    ruled_out: list[str] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    cleared: set[Cause] = field(default_factory=set)


def account_of(blame: Blame, lineup: Lineup, siblings: Siblings) -> Account:
    period, evidence = blame.period, blame.evidence
    account = Account(_sentence(blame), evidence.next_step, [*evidence.measurements, *_latencies(period)])
    if evidence.cause is Cause.RATE_LIMITED:
        return account
    _weigh_own_traffic(account, blame)
    is_unaligned = not blame.outage and period.case.unaligned[period.run].any()
    if is_unaligned:
        account.unseen.append(_UNALIGNED)
    elif period.case.counters.node_has_samples:
        _weigh_the_others(account, blame, lineup)
        account.evidence += _span_clock_offset(period)
    else:
        account.unseen.append("GPU and host counters, as no agent's samples are tied to this replica")
    if evidence.cause is Cause.UNEXPLAINED:
        account.evidence += siblings.measured(period)
        if not period.case.counters.node_has_samples:
            account.next_step = "Run the agent on this replica's node, so that the next one can be explained."
        elif is_unaligned:
            account.next_step = _ALIGN_THE_CLOCKS
    return account


def _span_clock_offset(period: Period) -> list[Measurement]:
    """By how much the spans were moved to line up with the node's samples, if they were."""
    time_range = period.case.grid.range_of(period.run)
    for alignment in period.case.stretch.alignments:
        if alignment.offset_seconds and alignment.time_range.overlaps(time_range):
            side = "ahead of" if alignment.offset_seconds > 0 else "behind"
            what = f"Clock of its spans {side} the node's (corrected)"
            return measurement(what, abs(alignment.offset_seconds), np.nan, "seconds")
    return []


def _sentence(blame: Blame) -> str:
    period, cause, clause = blame.period, blame.evidence.cause, blame.evidence.clause
    if blame.outage:
        return f"{clause}."
    slow = period.is_slow and not cause.follows_traffic
    if cause is Cause.UNEXPLAINED:
        clause = "and nothing that could be seen accounts for it"
        return f"{_slower_than_load(period) if slow else _above_usual(period)}, {clause}."
    return f"{_slower_than_load(period) if slow else _above_usual(period)} {clause}."


def _slower_than_load(period: Period) -> str:
    times = f"{period.view.reported(period.windows)[0]:.2f}×"
    if period.basis == "ttft":
        return f"First tokens took {times} as long as its own load explains"
    return f"Tokens came {times} slower than its own load explains"


def _above_usual(period: Period) -> str:
    pairs = {
        "TPOT": (period.tpot_seconds, period.normal.usual_tpot_seconds),
        "TTFT": (period.ttft_seconds, period.normal.usual_ttft_seconds),
    }
    name = max(pairs, key=lambda one: np.nan_to_num(pairs[one][0] / pairs[one][1]))
    value, usual = pairs[name]
    if np.isnan(value + usual):
        return "Latency was high"
    return f"{name} rose to {format_seconds(value)} (usually {format_seconds(usual)})"


def _latencies(period: Period) -> list[Measurement]:
    normal = period.normal
    return [
        *measurement("TPOT", period.tpot_seconds, normal.usual_tpot_seconds, "seconds"),
        *measurement(
            "TPOT expected for its load", period.tpot_seconds / period.decode.value, np.nan, "seconds"
        ),
        *measurement("Median TTFT", period.ttft_seconds, normal.usual_ttft_seconds, "seconds"),
        *measurement("Prefill time over the expected", period.prefill.value, 1, "times"),
    ]


def _weigh_own_traffic(account: Account, blame: Blame) -> None:
    period, demand = blame.period, blame.period.demand
    windows, case = period.windows, period.case
    if not blame.evidence.cause.follows_traffic and not period.normal.learning:
        account.evidence += demand.requests.measured(windows) + demand.batch.measured(windows)
        if not period.busier:
            account.ruled_out.append(MORE_TRAFFIC)
        if np.isnan(demand.preemptions.mean(windows)):
            account.unseen.append("the engine's queue, KV cache and preemptions")
        elif demand.preemptions.rose(period.run):
            account.evidence += demand.preemptions.measured(windows)
        else:
            account.ruled_out.append("KV cache pressure")
    if period.decode.doubt >= _UNFAMILIAR_DOUBT:
        account.unseen.append("how it does at this load, which is beyond any in its baseline")
    if (~case.paces.spans_complete & case.spans_settled)[period.run].mean() > 0.5:
        account.unseen.append(
            "some of its requests, which left no span, so more were affected than are counted"
        )


def _weigh_the_others(account: Account, blame: Blame, lineup: Lineup) -> None:
    windows, shown = blame.period.windows, {figure.what for figure in account.evidence}
    for suspect in lineup.suspects:
        if suspect is blame.suspect:
            continue
        seen = windows & suspect.could_see()
        if suspect.harmless_because:
            account.ruled_out.append(f"{suspect.title} ({suspect.harmless_because})")
        elif seen.sum() < windows.sum() / 2:
            account.unseen += [suspect.unseen] if suspect.unseen else []
        elif suspect.contended[seen].mean() < 0.25:
            account.ruled_out.append(suspect.title)
            account.cleared.add(suspect.cause)
        elif suspect.what not in shown:  # It was there, and the evidence does not pin this on it.
            account.evidence += suspect.signal.measured(windows)
    if blame.evidence.cause is not Cause.GPU_FAULT:
        if fault := lineup.faults.near(blame.period.run):
            account.evidence += fault.measurements
        elif lineup.faults.watched:
            account.ruled_out.append(lineup.faults.title)
        else:
            account.unseen.append(lineup.faults.unseen)
