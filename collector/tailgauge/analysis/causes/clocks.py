"""Evidence that a GPU ran slower. A throttling flag is none: the clock must have fallen."""

from dataclasses import replace
from functools import reduce

import numpy as np

from tailgauge.analysis.causes.suspect import Evidence, Suspect
from tailgauge.analysis.grid import mean_known
from tailgauge.analysis.periods import Period
from tailgauge.analysis.watch import Signal, Watch
from tailgauge.model.arrays import Floats
from tailgauge.model.causes import Cause, Responsible
from tailgauge.model.gpu_flags import THROTTLING, FlagKind
from tailgauge.model.samples import Series

_IDLE_BIT = 0x1
_TELL_THE_PROVIDER = "Drain the replica, and send the evidence bundle to whoever runs the hardware."
# The words, and what follows. The first that fits is given.
_REASONS = {
    FlagKind.THERMAL: ("because of heat", Responsible.PROVIDER, _TELL_THE_PROVIDER),
    FlagKind.POWER_BRAKE: ("under the power brake", Responsible.PROVIDER, _TELL_THE_PROVIDER),
    FlagKind.SLOWDOWN: ("in a hardware slowdown", Responsible.PROVIDER, _TELL_THE_PROVIDER),
    FlagKind.POWER_CAP: (
        "under its power cap",
        Responsible.UNKNOWN,
        "Check the GPU's power limit with nvidia-smi -q -d POWER.",
    ),
    FlagKind.CLOCK_SETTING: (
        "by a clock setting",
        Responsible.UNKNOWN,
        "Find who set the clocks; nvidia-smi -rgc resets them.",
    ),
}
_NO_REASON = ("for no stated reason", Responsible.UNKNOWN, "Check the GPU with nvidia-smi -q -d PERFORMANCE.")
_THROTTLING_BITS = sum(bits for bits, _ in THROTTLING.values())
_OFTEN = 0.2


class FallenClock(Suspect):
    cause = Cause.GPU_THROTTLING
    name, what = "clock_fall", "Fall of the GPU's clock"
    title, unseen = "GPU throttling", "its GPUs' clocks"
    margin = 0.06
    min_share_of_loss = 0.5  # Nothing gets slower by more than the clock fell.
    highest_usual = 0.1

    def __init__(self, watch: Watch) -> None:
        self.counters = counters = watch.case.counters
        # The fastest of its GPUs shows what one that was slow from the start should do.
        fastest = counters.highest(counters.gpus, "sm_clock_mhz")
        self._usual_mhz = -watch.memory.lowest_lasting("clock_mhz", -fastest, watch.case.busy) or np.nan
        self._falls = [self._fall_of(device) for device in counters.gpus]
        self._context = [
            watch.signal(
                "temperature",
                "GPU temperature",
                "celsius",
                counters.highest(counters.gpus, "temperature_celsius"),
            ),
            watch.signal("power", "GPU power", "watts", counters.highest(counters.gpus, "power_watts")),
        ]
        super().__init__(watch, reduce(np.fmax, self._falls, counters.grid.unknown()))
        self.extra = np.nan_to_num(self.level - self.usual).clip(min=0)

    def evidence(self, period: Period) -> Evidence:
        windows = period.windows
        device = self.counters.gpus[int(np.nanargmax([mean_known(fall[windows]) for fall in self._falls]))]
        clock = Signal(
            f"SM clock of {device.key.id}", "mhz", self.counters.mean(device, "sm_clock_mhz"), self._usual_mhz
        )
        given = (
            _REASONS[kind]
            for kind, (bits, metric) in THROTTLING.items()
            if mean_known(np.fmax(self._flagged(device, bits), self.counters.mean(device, metric))[windows])
            >= _OFTEN
        )
        reason, responsible, step = next(given, _NO_REASON)
        return Evidence(
            self.cause,
            f"while the clock of {device.key.id} fell to {clock.worded(windows)} {reason}",
            step,
            [figure for signal in (clock, *self._context) for figure in signal.measured(windows)],
            responsible,
        )

    def _fall_of(self, device: Series) -> Floats:
        fall = np.maximum(1 - self.counters.mean(device, "sm_clock_mhz") / self._usual_mhz, 0)
        # A GPU with nothing to do slows down by itself, as when the engine is starved of CPU.
        resting = (self._flagged(device, _IDLE_BIT) > 0) & ~(self._flagged(device, _THROTTLING_BITS) > 0)
        return np.where(resting, 0 * fall, fall)

    def _flagged(self, device: Series, bits: int) -> Floats:
        reasons = device.samples.values.get("clock_event_reasons")
        if reasons is None:
            return self.counters.grid.unknown()
        flagged = ((np.nan_to_num(reasons).astype(np.int64) & bits) > 0) + 0 * reasons
        return self.counters.grid.mean(replace(device.samples, values={"flagged": flagged}), "flagged")
