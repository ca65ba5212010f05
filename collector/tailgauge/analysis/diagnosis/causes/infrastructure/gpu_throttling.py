"""Detects `gpu_throttling`: a GPU's clock fell.

A throttling flag alone is no evidence, since a healthy GPU often raises one. The flags only say why it fell.
Nor are the dips that its own work makes under the power cap, which `clock_dips.py` leaves out.
"""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.array_math import average_known
from tailgauge.analysis.diagnosis.baseline.signals import (
    SegmentSignals,
    WindowSignal,
    measure_signals,
)
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.detector import (
    CauseEvidence,
)
from tailgauge.analysis.diagnosis.causes.infrastructure.clock_dips import read_held_fall, read_peak_clock_mhz
from tailgauge.analysis.diagnosis.causes.infrastructure.gpu_fault import DRAIN_AND_REPORT_STEP
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.coverage import RequiredReading
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.causes import Cause, ResponsibleParty
from tailgauge.model.telemetry.gpu_flags import THROTTLE_SIGNALS, GpuFlagKind
from tailgauge.model.telemetry.samples import Series

# Bits of NVML's `clock_event_reasons`.
_IDLE_BIT = 0x1
_THROTTLING_BITS = sum(bits for bits, _ in THROTTLE_SIGNALS.values())
# A flag is given as the reason if it was raised for this share of the period.
_MIN_FLAGGED_RATIO = 0.2
# Where no flag says why a clock fell, as by default with dcgm-exporter, this much warming is mentioned.
_MIN_NOTABLE_WARMING_CELSIUS = 10
# Data-center GPUs begin to slow down at about this temperature. It stands in for a flag that is not read.
_HOT_CELSIUS = 83
_PEAK_POWER_QUANTILE = 0.9
# Decoding loses at least this share of what the clock fell.
_MIN_COST_FACTOR = 0.4
# A prefill's time includes the wait for a decode step, so the two differ by this many times more than it
# shows.
_DECODE_ADVANTAGE_FACTOR = 2.5


class _ThrottlingReason(NamedTuple):
    """Why a clock fell, in words that follow "the clock fell ...", and what to do about it."""

    clause: str
    responsible: ResponsibleParty
    next_step: str


_REASONS = {
    GpuFlagKind.THERMAL: _ThrottlingReason(
        "because of heat", ResponsibleParty.PROVIDER, DRAIN_AND_REPORT_STEP
    ),
    GpuFlagKind.POWER_BRAKE: _ThrottlingReason(
        "under the power brake", ResponsibleParty.PROVIDER, DRAIN_AND_REPORT_STEP
    ),
    GpuFlagKind.SLOWDOWN: _ThrottlingReason(
        "in a hardware slowdown", ResponsibleParty.PROVIDER, DRAIN_AND_REPORT_STEP
    ),
    GpuFlagKind.POWER_CAP: _ThrottlingReason(
        "under its power cap",
        ResponsibleParty.UNKNOWN,
        "Check the GPU's power limit with nvidia-smi -q -d POWER.",
    ),
    GpuFlagKind.CLOCK_SETTING: _ThrottlingReason(
        "by a clock setting",
        ResponsibleParty.UNKNOWN,
        "Find who set the clocks; nvidia-smi -rgc resets them.",
    ),
}
_UNKNOWN_REASON = _ThrottlingReason(
    "for no stated reason", ResponsibleParty.UNKNOWN, "Check the GPU with nvidia-smi -q -d PERFORMANCE."
)


class GpuThrottlingDetector(ContentionDetector):
    """The level is the share by which the clock of the replica's slowest GPU is under the baseline."""

    cause = Cause.GPU_THROTTLING
    level_name = "clock_fall"
    level_label = "Fall of the GPU's clock"
    ruled_out_label = "GPU throttling"
    unseen_label = "its GPUs' clocks"
    required_readings = (RequiredReading("gpu", ("sm_clock_mhz",), is_never_zero=True),)
    margin = 0.06
    max_baseline = 0.1
    measures_time_lost = True
    # Decoding waits mostly for memory, which a lower clock slows less than it slows computing.
    cost_factor = 0.6
    cost_factor_deviation = 0.3
    # A lower clock cannot slow anything by more than it fell.
    max_cost_factor = 1.0
    min_share_of_loss = 0.5

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        counters = signals.data.counters
        gpus = counters.gpus
        # The baseline is that of the fastest GPU, which exposes a GPU that has been slow from the start.
        peak_clocks_mhz = (read_peak_clock_mhz(counters, gpu) for gpu in gpus)
        fastest_mhz = reduce(np.fmax, peak_clocks_mhz, counters.grid.make_unknown())
        self._baseline_mhz = signals.learner.get_highest_lasting_level(
            "clock_mhz", fastest_mhz, signals.data.is_busy
        )
        is_busy = signals.data.is_busy
        peak_watts = signals.learner.get_typical_level(
            "peak_power", counters.read_max(gpus, "power_watts"), is_busy, _PEAK_POWER_QUANTILE
        )
        self._clock_falls = [
            _compute_clock_fall(counters, gpu, self._baseline_mhz, peak_watts, is_busy) for gpu in gpus
        ]
        self._context_signals = [
            signals.make_signal(
                "temperature", "GPU temperature", "celsius", counters.read_max(gpus, "temperature_celsius")
            ),
            signals.make_signal("power", "GPU power", "watts", counters.read_max(gpus, "power_watts")),
        ]
        super().__init__(signals, detectors, reduce(np.fmax, self._clock_falls, counters.grid.make_unknown()))

    def estimate_min_cost_factor(self, period: CandidatePeriod) -> float:
        # A prefill loses all that the clock fell. Decoding lost less only as far as it did better than that.
        decode_advantage = np.log(period.prefill_slowdown.value / period.decode_slowdown.value)
        full_cost = average_known(self.expected_cost[period.windows & self.is_contended])
        factor = 1 - _DECODE_ADVANTAGE_FACTOR * np.nan_to_num(decode_advantage / full_cost)
        return float(np.clip(factor, _MIN_COST_FACTOR, 1))

    def explain(self, period: CandidatePeriod) -> CauseEvidence:
        windows = period.windows
        mean_falls = [average_known(clock_fall[windows]) for clock_fall in self._clock_falls]
        gpu = self.counters.gpus[int(np.nanargmax(mean_falls))]
        clock_mhz = self.counters.read(gpu, "sm_clock_mhz")
        clock = WindowSignal(f"SM clock of {gpu.key.id}", "mhz", clock_mhz, self._baseline_mhz)
        reason = self._find_reason(gpu, windows)
        evidence = CauseEvidence(
            self.cause,
            f"while the clock of {gpu.key.id} fell to {clock.describe(windows)} {reason.clause}",
            reason.next_step,
            measure_signals([clock, *self._context_signals], windows),
            reason.responsible,
        )
        return self.locate(evidence, gpu.key.node)

    def _find_reason(self, gpu: Series, windows: Mask) -> _ThrottlingReason:
        """Return the first reason that the GPU reported often enough, as a flag or as a share of time."""
        # A busy GPU is at its power cap most of the time, so any other reason says more.
        for flag_kind in sorted(THROTTLE_SIGNALS, key=lambda kind: kind is GpuFlagKind.POWER_CAP):
            flagged_ratio = _read_throttled_ratio(self.counters, gpu, flag_kind)
            if average_known(flagged_ratio[windows]) >= _MIN_FLAGGED_RATIO:
                return _REASONS[flag_kind]
        temperature, _ = self._context_signals
        if temperature.average(windows) >= temperature.baseline + _MIN_NOTABLE_WARMING_CELSIUS:
            return _UNKNOWN_REASON._replace(clause=f"at a temperature of {temperature.describe(windows)}")
        return _UNKNOWN_REASON


def _compute_clock_fall(
    counters: NodeCounters, gpu: Series, baseline_mhz: float, peak_watts: float, is_busy: Mask
) -> Floats:
    """Return the share by which the GPU's clock was under the baseline in each window."""
    clock_mhz = counters.read(gpu, "sm_clock_mhz")
    # No GPU's clock stands still, so zero is a counter that is stuck.
    clock_fall = np.where(clock_mhz > 0, np.maximum(1 - clock_mhz / baseline_mhz, 0), np.nan)
    is_heat_unflagged = np.isnan(_read_throttled_ratio(counters, gpu, GpuFlagKind.THERMAL))
    is_forced = is_heat_unflagged & (counters.read(gpu, "temperature_celsius") >= _HOT_CELSIUS)
    for flag_kind in THROTTLE_SIGNALS.keys() - {GpuFlagKind.POWER_CAP}:
        is_forced |= _read_throttled_ratio(counters, gpu, flag_kind) >= _MIN_FLAGGED_RATIO
    held_fall = read_held_fall(counters, gpu, baseline_mhz, peak_watts, is_busy)
    clock_fall = np.where(is_forced, clock_fall, np.minimum(clock_fall, held_fall))
    # A GPU with nothing to do lowers its clock by itself, as when the engine is starved of CPU.
    is_idle = _read_flagged_ratio(counters, gpu, _IDLE_BIT) > 0
    is_throttled = _read_flagged_ratio(counters, gpu, _THROTTLING_BITS) > 0
    return np.where(is_idle & ~is_throttled & ~np.isnan(clock_fall), 0.0, clock_fall)


def _read_throttled_ratio(counters: NodeCounters, gpu: Series, flag_kind: GpuFlagKind) -> Floats:
    """Return the share of each window with this kind of throttling, by its flag or by its share of time."""
    bits, metric = THROTTLE_SIGNALS[flag_kind]
    return np.asarray(np.fmax(_read_flagged_ratio(counters, gpu, bits), counters.read(gpu, metric)))


def _read_flagged_ratio(counters: NodeCounters, gpu: Series, bits: int) -> Floats:
    """Return the share of each window in which any of these bits of `clock_event_reasons` was set."""
    reasons = gpu.samples.values.get("clock_event_reasons")
    if reasons is None:
        return counters.grid.make_unknown()
    is_flagged = (np.nan_to_num(reasons).astype(np.int64) & bits) > 0
    flags = np.where(np.isnan(reasons), np.nan, is_flagged).astype(np.float32)
    return counters.grid.average_by_window(replace(gpu.samples, values={"flagged": flags}), "flagged")
