"""An incident in plain sentences."""

import numpy as np

from tailgauge.analysis.blame import Blame
from tailgauge.analysis.counters import Counters
from tailgauge.analysis.cpu_neighbor import CpuNeighbor
from tailgauge.analysis.gpu_neighbor import GpuProcess
from tailgauge.analysis.grid import mean_known
from tailgauge.analysis.periods import Period
from tailgauge.model.incidents import Cause
from tailgauge.model.units import format_seconds

_NOTABLE_THROTTLING = 0.05


def describe(blame: Blame, counters: Counters, cpu: CpuNeighbor, gpu: GpuProcess) -> str:
    period = blame.period
    if blame.evidence:
        return f"{_slower_than_load(period)} {blame.evidence.sentence}"
    if blame.cause is Cause.OWN_LOAD:
        return f"{_above_usual(period)} {_own_load(period)}"
    opening = _slower_than_load(period) if period.is_slow else _above_usual(period)
    return f"{opening} {_open_questions(period, counters, cpu, gpu)}"


def _slower_than_load(period: Period) -> str:
    observed, expected = format_seconds(period.tpot_seconds), format_seconds(period.expected_tpot_seconds)
    figures = f"TPOT {observed}, expected {expected}"
    return f"Tokens came {period.slowdown:.2f}× slower than its own load explains ({figures})."


def _above_usual(period: Period) -> str:
    pairs = {
        "TPOT": (period.tpot_seconds, period.baseline.usual_tpot_seconds),
        "TTFT": (period.ttft_seconds, period.baseline.usual_ttft_seconds),
    }
    parts = [
        f"{name} was {format_seconds(value)} (usually {format_seconds(usual)})"
        for name, (value, usual) in pairs.items()
        if not np.isnan(value + usual)
    ]
    return " and ".join(parts) + "."


def _own_load(period: Period) -> str:
    assert period.surge
    what, rate, usual, _ = period.surge
    digits = 1 if rate < 100 else 0
    return (
        f"Its own load accounts for that: {rate:,.{digits}f} {what} a second were asked of it"
        f" (usually {usual:,.{digits}f}), and {period.batch_size:.0f} requests decoded at once"
        f" (usually {period.usual_batch_size:.0f})."
    )


def _open_questions(period: Period, counters: Counters, cpu: CpuNeighbor, gpu: GpuProcess) -> str:
    run = period.run
    ruled_out = [] if period.surge else ["more traffic than usual"]
    unseen, noted = [], []
    if period.surge:
        noted.append(f"more {period.surge.what} than usual were asked of it, which explains only a part")
    if cpu.contended[run].mean() >= 0.5:
        noted.append("the engine waited for a CPU, but the evidence does not pin that on a neighbor")
    elif np.isnan(cpu.wait[run]).mean() > 0.5:
        unseen.append("the engine's wait for a CPU")
    else:
        ruled_out.append("a CPU neighbor")
    if gpu.contended[run].mean() >= 0.5:
        noted.append("another process used its GPU, but the evidence does not pin the slowdown on it")
    elif gpu.in_full_view[run].mean() >= 0.5:
        ruled_out.append("a GPU neighbor")
    else:
        unseen.append("who else used its GPUs")
    if (throttled := mean_known(cpu.throttled[run])) >= _NOTABLE_THROTTLING:
        noted.append(f"its own CPU quota throttled it {throttled:.0%} of the time")
    if (fall := mean_known(gpu.clock_fall[run])) >= _NOTABLE_THROTTLING:
        noted.append(f"its GPU's clock fell by {fall:.0%}")
    if not counters.node_has_samples:
        unseen = ["GPU and host counters, as no agent's samples are tied to this replica"]
    groups = {"Noted": noted, "Ruled out": ruled_out, "Could not see": unseen}
    return " ".join(f"{title}: {'; '.join(items)}." for title, items in groups.items() if items)
