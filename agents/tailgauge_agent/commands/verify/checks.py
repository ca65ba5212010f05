"""Compares what the agent read with what the loads are known to have done."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from tailgauge_agent.commands.verify.gpu_observer import ACTIVITY_METRICS, Observation
from tailgauge_agent.sources.gpu.nvml_supervisor import NvmlCallTime

_RATE_TOLERANCE_RATIO = 0.25  # It is generous because the PCIe counters include packet headers.
_ACTIVITY_TOLERANCE_RATIO = 0.2  # Of the whole GPU.
# Of two busy processes, the driver credits one or the other at a time, sometimes for over a second.
_SHARED_ACTIVITY_TOLERANCE_RATIO = 0.35
# The sampler rests for at least half of each interval, so with more time in NVML its samples come late.
_MAX_TIME_IN_NVML_RATIO = 0.5
_MAX_CALL_SECONDS = 1  # A longer call leaves a whole report without samples.

_EXIT_WRONG_READING = 1
_EXIT_MISSING_READING = 3


class Verdict(StrEnum):
    """The outcome of a check, as it is printed."""

    OK = "ok"
    WRONG = "WRONG"
    SLOW = "SLOW"
    MISSING = "missing"


class Check(NamedTuple):
    """One check, with what was done and what was read."""

    verdict: Verdict
    name: str
    details: str

    def __str__(self) -> str:
        return f"{self.verdict:<8} {self.name}: {self.details}"


def choose_exit_code(checks: Iterable[Check]) -> int:
    verdicts = {check.verdict for check in checks}
    if verdicts & {Verdict.WRONG, Verdict.SLOW}:
        return _EXIT_WRONG_READING
    return _EXIT_MISSING_READING if Verdict.MISSING in verdicts else 0


def check_rate(name: str, metric: str, moved_bytes_per_second: float, observation: Observation) -> Check:
    """Check a reading of bandwidth against the rate that a copy achieved."""
    done = f"moved {_format_rate(moved_bytes_per_second)}"
    read = observation.medians.get(metric)
    if read is None:
        return Check(Verdict.MISSING, name, f"{done}, and {_describe_absence(metric, observation)}")
    is_right = abs(read / moved_bytes_per_second - 1) <= _RATE_TOLERANCE_RATIO
    verdict = Verdict.OK if is_right else Verdict.WRONG
    return Check(verdict, name, f"{done}, and {metric} read {_format_rate(read)}")


def check_gpu_activity(name: str, observation: Observation) -> Check:
    """Check that a GPU whose SMs were all at work reads as busy."""
    done = "kept every SM busy"
    metric = next((metric for metric in ACTIVITY_METRICS if metric in observation.medians), None)
    if metric is None:
        absence = _describe_absence(ACTIVITY_METRICS[0], observation)
        return Check(Verdict.MISSING, name, f"{done}, and {absence}")
    ratio = observation.medians[metric]
    verdict = Verdict.OK if 1 - ratio <= _ACTIVITY_TOLERANCE_RATIO else Verdict.WRONG
    return Check(verdict, name, f"{done}, and {metric} read {ratio:.0%}")


def check_process_list(pids: list[int], observation: Observation) -> Check:
    """Check that NVML lists the load processes under their pids, and would list a stranger too."""
    name = "process list"
    listed = ", ".join(map(str, sorted(observation.activity_by_pid))) or "none"
    details = f"pids {' and '.join(map(str, pids))} had the GPU open, and NVML listed {listed}"
    if observation.hidden_reason:
        details += f". Per-process readings are not visible: {observation.hidden_reason}"
        return Check(Verdict.MISSING, name, details)
    are_listed = observation.activity_by_pid.keys() >= set(pids)
    return Check(Verdict.OK if are_listed else Verdict.WRONG, name, details)


def check_process_activity(
    name: str, expected_by_pid: Mapping[int, float], observation: Observation
) -> Check:
    """Check each process's activity against the share of the GPU's time that it had.

    A bad value counts as missing only if the agent knows that it cannot see processes here.
    """
    parts = []
    verdicts = set()
    mismatch_verdict = Verdict.MISSING if observation.hidden_reason else Verdict.WRONG
    is_shared = sum(map(bool, expected_by_pid.values())) > 1
    tolerance_ratio = _SHARED_ACTIVITY_TOLERANCE_RATIO if is_shared else _ACTIVITY_TOLERANCE_RATIO
    for pid, expected in expected_by_pid.items():
        read = observation.activity_by_pid.get(pid)
        parts.append(f"pid {pid} used {expected:.0%} and read {'nothing' if read is None else f'{read:.0%}'}")
        if read is None:
            verdicts.add(Verdict.MISSING)
        elif abs(read - expected) > tolerance_ratio:
            verdicts.add(mismatch_verdict)
    if is_shared and not verdicts:
        total_ratio = sum(observation.activity_by_pid[pid] or 0 for pid in expected_by_pid)
        if abs(total_ratio - sum(expected_by_pid.values())) > _ACTIVITY_TOLERANCE_RATIO:
            verdicts.add(mismatch_verdict)
    parts += [
        f"pid {pid}, which is not one of these, read {read:.0%}"
        for pid, read in sorted(observation.activity_by_pid.items())
        if read and pid not in expected_by_pid
    ]
    if Verdict.WRONG in verdicts:
        return Check(Verdict.WRONG, name, "; ".join(parts))
    if verdicts:
        reason = observation.hidden_reason or observation.problems.get("process activity")
        parts += [f"not visible: {reason}"] if reason else []
        return Check(Verdict.MISSING, name, "; ".join(parts))
    return Check(Verdict.OK, name, "; ".join(parts))


def check_call_times(
    before: Mapping[str, NvmlCallTime], after: Mapping[str, NvmlCallTime], elapsed_seconds: float
) -> Check:
    """Check that NVML let the sampler keep its interval between two moments, and list the time of each call.

    The list includes the calls before the first moment. They are not judged, as starting NVML may be slow.
    """
    name = "NVML calls"
    seconds_in_nvml = _sum_seconds(after) - _sum_seconds(before)
    if not seconds_in_nvml:
        return Check(Verdict.MISSING, name, "none was timed")
    time_ratio = seconds_in_nvml / elapsed_seconds
    details = f"took {time_ratio:.1%} of the time, of at most {_MAX_TIME_IN_NVML_RATIO:.0%}"
    stalls = [
        f"{function} once took {times.max_seconds:.1f} s"
        for function, times in after.items()
        if times.max_seconds > max(_MAX_CALL_SECONDS, before.get(function, NvmlCallTime()).max_seconds)
    ]
    lines = ["; ".join([details, *stalls]), f"{'calls':>14} {'mean ms':>9} {'max ms':>9}"]
    for function, times in sorted(after.items(), key=lambda item: -item[1].total_seconds):
        mean_ms = times.total_seconds / times.call_count * 1000
        lines.append(f"{times.call_count:>14} {mean_ms:>9.3f} {times.max_seconds * 1000:>9.3f}  {function}")
    is_slow = stalls or time_ratio > _MAX_TIME_IN_NVML_RATIO
    return Check(Verdict.SLOW if is_slow else Verdict.OK, name, "\n".join(lines))


def _sum_seconds(times_by_function: Mapping[str, NvmlCallTime]) -> float:
    return sum(times.total_seconds for times in times_by_function.values())


def _describe_absence(metric: str, observation: Observation) -> str:
    """Say why a metric is missing, which may be that GPM failed as a whole."""
    reason = observation.problems.get(metric) or "; ".join(
        f"{name}: {problem}"
        for name, problem in observation.problems.items()
        if "GPM" in name or (metric, name) == ("hbm_bytes_per_second", "hbm_bandwidth_ratio")
    )
    return f"{metric} read nothing ({reason})" if reason else f"{metric} read nothing"


def _format_rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:,.1f} GB/s"
