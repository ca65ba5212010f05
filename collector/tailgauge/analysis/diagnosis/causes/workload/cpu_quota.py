"""Detects `cpu_quota`: the engine's cgroup has reached its CPU limit, so the kernel throttles it."""

import numpy as np

from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.jitter.seconds import SecondCounters
from tailgauge.analysis.diagnosis.replica.coverage import RequiredReading
from tailgauge.model.arrays import Floats
from tailgauge.model.diagnosis.causes import Cause, ResponsibleParty


class CpuQuotaDetector(ContentionDetector):
    """The level is the share of time in which the replica's most throttled process was throttled."""

    cause = Cause.CPU_QUOTA
    level_name = "cpu_throttled"
    level_label = "Time throttled by its own CPU quota"
    ruled_out_label = "its own CPU quota"
    unseen_label = "its CPU quota"
    required_readings = (RequiredReading("process", ("cpu_throttled_ratio",)),)
    margin = 0.05
    faint_margin = 0.01
    measures_time_lost = True
    min_share_of_loss = 0.25

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        counters = signals.data.counters
        super().__init__(
            signals, detectors, counters.read_max(counters.replica_processes, "cpu_throttled_ratio")
        )

    def read_level_by_second(self, counters: SecondCounters) -> Floats:
        return counters.read_max(self.counters.replica_processes, "cpu_throttled_ratio")

    def explain(self, period: CandidatePeriod) -> CauseEvidence:
        # cAdvisor counts the periods with any throttling. Only a container's wait shows for how long.
        wait = self.counters.read_max(self.counters.replica_processes, "runqueue_wait_ratio")
        if self.counters.has_only_prometheus and np.isnan(wait[period.windows]).all():
            how_often = f"in {self.signal.describe(period.windows, ' of its scheduling periods')}"
        else:
            how_often = self.signal.describe(period.windows, " of the time")
        evidence = CauseEvidence(
            self.cause,
            f"while its own CPU quota throttled it {how_often}",
            "Raise or remove the CPU limit of the engine's container.",
            self.signal.measure(period.windows),
            ResponsibleParty.US,
        )
        processes = self.counters.replica_processes
        node = self.counters.find_node_with_highest(processes, ["cpu_throttled_ratio"], period.windows)
        return self.locate(evidence, node)
