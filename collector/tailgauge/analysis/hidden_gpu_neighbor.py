"""Evidence of a GPU neighbor where processes are hidden: work on the GPU that is not the replica's."""

import numpy as np

from tailgauge.analysis.counters import Counters
from tailgauge.analysis.fit import robust_fit
from tailgauge.analysis.gpu_neighbor import GpuProcess
from tailgauge.analysis.grid import mean_known, ratio
from tailgauge.analysis.suspect import Evidence, Suspect
from tailgauge.analysis.traffic import Traffic
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.incidents import Cause
from tailgauge.model.samples import Series

_MARGIN = 0.12
_MIN_WINDOWS_TO_FIT = 12
_LEAST_EXCESS = 0.04
_MORE_OUTPUT = 1.1
_MORE_PREFILL = 1.25


class UnaccountedGpuWork(Suspect):
    """More SM time and more HBM traffic on one GPU than the replica's own work needs.

    It takes both. A falling clock raises only SM time per token, and a starved CPU neither.
    """

    cause = Cause.GPU_NEIGHBOR
    min_share_of_loss = 0.6  # This evidence is inferred, so more is asked of it.

    def __init__(
        self, counters: Counters, traffic: Traffic, device: Series, visible: GpuProcess, busy: Mask
    ) -> None:
        self._counters, self._traffic = counters, traffic
        settled = busy & (traffic.grid.edges[1:] <= traffic.horizon) & ~visible.in_full_view
        self._sm, self._hbm = (
            self._unaccounted_share(traffic.grid.mean(device.samples, metric), settled)
            for metric in ("sm_active_ratio", "hbm_bandwidth_ratio")
        )
        super().__init__(np.minimum(self._sm, self._hbm), visible.other_losses, _MARGIN, busy)

    def evidence(self, run: slice) -> Evidence | None:
        # Aborts, preemptions and cache misses load the GPU and show in no span. Only the engine's own
        # counts tell them from a neighbor, so without those nobody is accused.
        traffic = self._traffic
        output = self._counted_per_span_token("output_tokens_per_second", traffic.window_tokens, run)
        prefill = self._counted_per_span_token(
            "prefill_tokens_per_second", traffic.window_prefill_tokens, run
        )
        preemptions = self._counters.total(self._counters.engines, "preemptions_per_second")
        preempted = mean_known(preemptions[run]) > 2 * mean_known(preemptions[self.quiet])
        if not output < _MORE_OUTPUT or prefill >= _MORE_PREFILL or preempted:
            return None
        sm, hbm = mean_known(self._sm[run]), mean_known(self._hbm[run])
        return Evidence(
            f"{sm:.0%} of its GPU's SM time and {hbm:.0%} of the"
            " HBM traffic were beyond what its own requests need. The agent cannot tell this GPU's"
            " processes apart, so it cannot name one.",
            inferred=True,
        )

    def _counted_per_span_token(self, metric: str, span_tokens: Floats, run: slice) -> float:
        """The engine's count against the spans', as a multiple of the usual."""
        counted = self._counters.total(self._counters.engines, metric)
        spanned = np.where(np.isnan(counted), np.nan, span_tokens)
        during, usually = ratio(
            *(
                np.array([mean_known(tokens[run]), mean_known(tokens[self.quiet])])
                for tokens in (counted, spanned)
            )
        )
        return float(during / usually) if usually > 0 else np.nan

    def _unaccounted_share(self, use: Floats, settled: Mask) -> Floats:
        usable = settled & (use > 0)
        if usable.sum() < _MIN_WINDOWS_TO_FIT:
            return self._counters.grid.unknown()
        work = self._traffic.window_work
        excess = use - robust_fit(work[usable], use[usable]).predict(work)
        # On a nearly idle GPU a large share can be next to nothing.
        return np.where(usable, ratio(np.where(excess >= _LEAST_EXCESS, excess, 0), use), np.nan)
