"""Detects `fabric_congestion`: the node's InfiniBand, RoCE or EFA network reports congestion or errors.

RoCE signals congestion with notifications and marked packets, and EFA by sending packets again. InfiniBand
loses and marks nothing: a port just waits for credits before it may transmit. So it needs its own detector.
"""

import numpy as np

from tailgauge.analysis.array_math import coalesce, divide_or_nan, sum_nearby
from tailgauge.analysis.diagnosis.baseline.learner import TRAFFIC_LEVEL_PREFIX
from tailgauge.analysis.diagnosis.baseline.signals import SegmentSignals, WindowSignal, measure_signals
from tailgauge.analysis.diagnosis.causes.contention import ContentionDetector
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence
from tailgauge.analysis.diagnosis.causes.registry import SegmentDetectors
from tailgauge.analysis.diagnosis.detection.periods import CandidatePeriod
from tailgauge.analysis.diagnosis.replica.coverage import RequiredReading, was_read_everywhere
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.causes import Cause

# A node that normally moves less than this over the fabric does not depend on it.
_MIN_FABRIC_BYTES_PER_SECOND = 20e6
_WAITS_METRIC = "fabric_transmit_waits_per_second"
_CONGESTION_METRIC = "fabric_congestion_per_second"
_NEXT_STEP = "Send the evidence bundle to whoever runs the network, and ask what shared this node's links."


class _FabricDetector(ContentionDetector):
    """What the two kinds of counter share. An incident lists them as one cause."""

    ruled_out_label = "fabric congestion"
    unseen_label = "the network fabric"
    unit = "per_second"
    baseline_factor = 5
    varies_with_load = True

    def __init__(
        self, signals: SegmentSignals, detectors: SegmentDetectors, level: Floats, traffic: WindowSignal
    ) -> None:
        super().__init__(signals, detectors, level)
        self.traffic = traffic
        if traffic.baseline < _MIN_FABRIC_BYTES_PER_SECOND:
            self.harmless_reason = "its node barely uses the fabric"

    def was_unused(self, windows: Mask) -> bool:
        reading = RequiredReading("host", ("fabric_rx_bytes_per_second", "fabric_tx_bytes_per_second"))
        return (
            len(self.counters.nodes) == 1
            and self.traffic.average(windows) < _MIN_FABRIC_BYTES_PER_SECOND
            and was_read_everywhere(self.counters, reading, windows)
        )

    def was_observed(self, windows: Mask) -> bool:
        """Whether each host has a counter that would have shown congestion on its kind of network.

        The samples do not say which kind that is, and the counters of the other kind stay at zero. So only
        a counter that has ever moved counts.
        """
        if self.harmless_reason and len(self.counters.nodes) > 1:
            return False  # Its nodes talk over some other network, which has no counters here.
        for node in self.counters.split_by_node():
            metrics = tuple(
                metric
                for metric in (_WAITS_METRIC, _CONGESTION_METRIC)
                if (node.read_max(node.hosts, metric) > 0).any()
            )
            if not was_read_everywhere(node, RequiredReading("host", metrics), windows):
                return False
        return not self.counters.unmonitored_node_count


class FabricCongestionDetector(_FabricDetector):
    """The level is the rate of congestion signals and errors on the node's fabric ports."""

    cause = Cause.FABRIC_CONGESTION
    level_name = "fabric"
    level_label = "Congestion signals and errors on the fabric"
    margin = 20

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        counters = signals.data.counters
        congestion = counters.read_max(counters.hosts, _CONGESTION_METRIC)
        errors = counters.read_max(counters.hosts, "fabric_errors_per_second")
        received = counters.read_max(counters.hosts, "fabric_rx_bytes_per_second")
        sent = counters.read_max(counters.hosts, "fabric_tx_bytes_per_second")
        traffic = signals.make_signal(
            "fabric_traffic", "Traffic on the fabric", "bytes_per_second", np.fmax(received, sent)
        )
        super().__init__(signals, detectors, coalesce(congestion + errors, congestion, errors), traffic)

    def explain(self, period: CandidatePeriod) -> CauseEvidence:
        evidence = CauseEvidence(
            self.cause,
            f"while the fabric signalled congestion or errors at {self.signal.describe(period.windows)}",
            _NEXT_STEP,
            measure_signals([self.signal, self.traffic], period.windows),
        )
        metrics = [_CONGESTION_METRIC, "fabric_errors_per_second"]
        node = self.counters.find_node_with_highest(self.counters.hosts, metrics, period.windows)
        return self.locate(evidence, node)


class TransmitWaitDetector(_FabricDetector):
    """The level is the rate of clock ticks in which a port had data and could not send it.

    A port also waits when the replica itself sends more, so the rate is scaled back to its usual traffic.
    """

    cause = Cause.FABRIC_CONGESTION
    priority_override = 91  # Waits are common on a healthy network, so notifications and errors go first.
    level_name = "fabric_waits"
    level_label = "Transmit waits on the fabric, at its usual traffic"
    margin = 1000  # A tick's length depends on the hardware, so it is the factor that counts.

    def __init__(self, signals: SegmentSignals, detectors: SegmentDetectors) -> None:
        counters = signals.data.counters
        traffic = detectors.get(FabricCongestionDetector).traffic
        waits = counters.read_max(counters.hosts, _WAITS_METRIC)
        if not np.isnan(waits).all():
            # Other jobs' traffic is no excuse, so it counts only as far as the replica's work grew too.
            traffic_growth = divide_or_nan(traffic.values, np.full(len(waits), traffic.baseline))
            growth = np.fmax(np.fmin(traffic_growth, _compute_work_growth(signals)), 1)
            waits = waits / growth**2  # Both the packets and the queue that each one meets grow with it.
        super().__init__(signals, detectors, waits, traffic)

    def explain(self, period: CandidatePeriod) -> CauseEvidence:
        evidence = CauseEvidence(
            self.cause,
            f"while its fabric ports counted transmit waits at {self.signal.describe(period.windows)},"
            " which its own traffic does not account for",
            _NEXT_STEP,
            measure_signals([self.signal, self.traffic], period.windows),
        )
        node = self.counters.find_node_with_highest(self.counters.hosts, [_WAITS_METRIC], period.windows)
        return self.locate(evidence, node)


def _compute_work_growth(signals: SegmentSignals) -> Floats:
    """Return how many times its usual number of prompt or output tokens the replica handled, if more."""
    data = signals.data
    prompt_tokens = data.grid.spread_amounts(
        data.traffic.scheduled, data.traffic.first_token, data.traffic.prompt_tokens
    )
    counted = data.window_traffic
    prompt_tokens = np.where(counted.is_spanless, counted.counted_prompt_tokens, prompt_tokens)
    computed_tokens = data.engine.average_by_window(data.engine.prefill_token_rate)
    growth = np.ones(data.grid.size)
    for name, tokens in (
        ("output", data.decoded_tokens),
        ("prompts", prompt_tokens),
        ("prefill", computed_tokens),
    ):
        # One window often has no prompt at all, so the usual amount is that of three.
        usual = signals.learner.get_typical_level(
            f"{TRAFFIC_LEVEL_PREFIX}fabric_{name}", sum_nearby(tokens, 1) / 3, data.is_busy
        )
        if usual > 0:
            growth = np.fmax(growth, tokens / usual)
    return growth
