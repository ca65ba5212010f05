"""Detects `engine_stall`: the engine has requests to serve and produces no tokens, through its own fault."""

from collections.abc import Iterator
from dataclasses import replace

from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence, DetectedOutage, OutageDetector
from tailgauge.analysis.diagnosis.causes.hangs import Hang, HangFinder
from tailgauge.analysis.diagnosis.causes.infrastructure.driver_stall import DriverStallDetector
from tailgauge.analysis.diagnosis.causes.infrastructure.gpu_fault import GpuErrorDetector
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.detection.runs import mark_runs
from tailgauge.analysis.diagnosis.replica.blackouts import did_gpus_answer
from tailgauge.model.diagnosis.causes import Cause, ResponsibleParty
from tailgauge.model.diagnosis.windows import WINDOW_SECONDS

_NEXT_STEP = "Take a stack dump of the engine (py-spy dump), then restart it."
_CHECK_DRIVER_STEP = (
    "Run nvidia-smi on its node, as nothing shows that its GPUs answered. If that hangs, the driver is"
    " blocked, so leave the engine running. If it answers, take a stack dump of the engine (py-spy dump),"
    " then restart it."
)


class EngineStallDetector(OutageDetector):
    """Explains the hangs that the driver did not cause. One after a GPU error is a `gpu_fault`."""

    cause = Cause.ENGINE_STALL

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        super().__init__(signals, detectors)
        self._finder = detectors.get(HangFinder)
        self._gpu_errors = detectors.get(GpuErrorDetector)
        self._driver_stalls = detectors.get(DriverStallDetector)

    def find_outages(self) -> Iterator[DetectedOutage]:
        for hang in self._finder.hangs:
            driver_stall = self._driver_stalls.explain(hang)
            start_window = driver_stall.end_window if driver_stall else hang.seconds.start / WINDOW_SECONDS
            end_window = hang.seconds.stop / WINDOW_SECONDS
            if start_window < end_window:
                windows = slice(int(start_window), hang.windows.stop)
                yield DetectedOutage(start_window, end_window, self._describe(hang, windows))

    def _describe(self, hang: Hang, windows: slice) -> CauseEvidence:
        gpu_error = self._gpu_errors.find_error_at_onset(windows)
        if gpu_error:
            return replace(
                gpu_error,
                clause=f"{hang.sentence} {gpu_error.clause}",
                measurements=[*gpu_error.measurements, *hang.measurements],
            )
        evidence = CauseEvidence(self.cause, hang.sentence, _NEXT_STEP, hang.measurements)
        if did_gpus_answer(self.counters, mark_runs([windows], self.data.grid.size)) is False:
            return replace(evidence, next_step=_CHECK_DRIVER_STEP)
        return replace(evidence, responsible=ResponsibleParty.US)
