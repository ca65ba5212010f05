"""Ready-made limits on TTFT and TPOT. A preset stands for one latency objective for each."""

from typing import NamedTuple

from tailgauge.model.objectives import Latency


class Preset(NamedTuple):
    ttft_seconds: float
    tpot_seconds: float
    ttft_target_ratio: float = 0.99
    confidence_ratio: float | None = 0.99  # MLPerf passes a run only on a binomial test.

    def limits(self) -> list[tuple[Latency, float, float]]:
        """The metric, its limit in seconds and its target."""
        return [
            (Latency.TTFT, self.ttft_seconds, self.ttft_target_ratio),
            (Latency.TPOT, self.tpot_seconds, 0.99),
        ]


PRESETS = {
    "chat": Preset(1, 0.1, ttft_target_ratio=0.95, confidence_ratio=None),
    "mlperf-llama2-70b-server": Preset(2, 0.2),
    "mlperf-llama2-70b-interactive": Preset(0.45, 0.04),
    "mlperf-llama3.1-8b-server": Preset(2, 0.1),
    "mlperf-llama3.1-8b-interactive": Preset(0.5, 0.03),
    "mlperf-llama3.1-405b-server": Preset(6, 0.175),
    "mlperf-llama3.1-405b-interactive": Preset(4.5, 0.08),
}
