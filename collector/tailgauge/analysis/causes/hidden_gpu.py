"""Evidence of a GPU neighbor where processes are hidden: work on the GPU that is not the replica's."""

from collections.abc import Iterator
from functools import cached_property, reduce

import numpy as np

from tailgauge.analysis.causes.gpu_process import GpuProcess
from tailgauge.analysis.causes.suspect import Candidate, Evidence, Suspect, candidates
from tailgauge.analysis.curves import expected_seconds
from tailgauge.analysis.grid import first_known, mean_known, ratio
from tailgauge.analysis.paces import Pace
from tailgauge.analysis.periods import Period
from tailgauge.analysis.runs import marked
from tailgauge.analysis.watch import Watch, measurement
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.causes import Cause
from tailgauge.model.samples import Series

_LEAST_EXCESS = 0.04
_MOSTLY = 0.8
_STRAY_WINDOWS = 6


class UnaccountedGpuWork(Suspect):
    """More SM time and more HBM traffic on one GPU than the replica's own work needs.

    It takes both. A falling clock raises only SM time per token, as does waiting for a slower GPU,
    and a starved CPU raises neither.
    """

    cause = Cause.GPU_NEIGHBOR
    name, what = "gpu_unaccounted", "GPU work beyond what its own requests need"
    title, unseen = "work on its GPUs that is not its own", None
    margin = 0.1
    min_share_of_loss = 0.5  # This evidence is inferred, so more is asked of it.
    highest_usual = 0.03
    can_hurt_prefill_alone = False

    def __init__(self, watch: Watch, visible: GpuProcess, disturbed: Mask) -> None:
        self._watch, self._disturbed, self._mps_clients = watch, disturbed, visible.mps_clients
        self._hidden = watch.case.busy & ~visible.in_full_view
        gpus = watch.case.counters.gpus if self._hidden.any() else []
        self._shares = {
            device: [
                self._unaccounted(f"gpu{place}", device, metric)
                for metric in ("sm_active_ratio", "hbm_bandwidth_ratio")
            ]
            for place, device in enumerate(gpus)
        }
        levels = (np.minimum(*shares) for shares in self._shares.values())
        super().__init__(watch, reduce(np.fmax, levels, watch.case.grid.unknown()), visible.other_losses)

    def evidence(self, period: Period) -> Evidence | None:
        demand, windows = period.demand, period.windows
        means = {
            device: [mean_known(share[windows]) for share in shares]
            for device, shares in self._shares.items()
        }
        device = max(means, key=lambda one: float(np.nan_to_num(np.min(means[one]))))
        (sm, hbm), gpu = means[device], device.key.id
        client = self._mps_newcomer(gpu, period)
        # Aborts, preemptions and cache misses load the GPU and show in no span. It takes the engine's own
        # counts, or somebody seen arriving, to tell those from a neighbor.
        if (np.isnan(demand.produced.mean(windows)) and not client) or demand.preemptions.rose(period.run):
            return None
        if client:
            source = f"just while {client.culprit.label} shared it through MPS"
            step = f"Stop {client.culprit.label} or move it to another GPU."
        else:
            source = "from a process that the agent cannot see"
            step = "Run nvidia-smi on the host to see who shares the GPU, or ask whoever runs it."
        return Evidence(
            self.cause,
            f"while {sm:.0%} of the SM time and {hbm:.0%} of the HBM traffic on {gpu} were beyond"
            f" what its own requests need, {source}",
            step,
            measurement(f"SM time on {gpu} that is not its own", sm, 0, "ratio")
            + measurement(f"HBM traffic on {gpu} that is not its own", hbm, 0, "ratio"),
        ).against(client)

    def _mps_newcomer(self, gpu: str, period: Period) -> Candidate | None:
        """The one client that came and went with the extra work, if there was just one."""
        counters, during = self.counters, period.windows & self.contended
        came = [
            series
            for series in self._mps_clients
            if series.key.gpu == gpu
            and (present := counters.reported([series]))[during].mean() >= _MOSTLY
            and np.sum(present & self.quiet & ~marked([period.run], len(during))) <= _STRAY_WINDOWS
        ]
        found = candidates(counters, came, "gpu_memory_bytes", during, self.quiet)
        return found[0] if len(found) == 1 else None

    def _unaccounted(self, place: str, device: Series, metric: str) -> Floats:
        case, memory = self._watch.case, self._watch.memory
        grid, use = case.grid, case.counters.mean(device, metric)
        shares = [grid.unknown()]
        for source, work, usable in self._works:
            # A counter that is averaged over half a minute must meet work that is averaged alike.
            terms = np.column_stack([grid.averaged_like(device.samples, metric, term) for term in work])
            usable = usable & self._hidden & (use > 0) & ~np.isnan(terms).any(axis=1)
            pace = Pace.of_windows(
                f"{place}.{metric}.{source}", grid, use, np.ones(grid.size), terms, usable, usable
            )
            if curve := memory.curve(pace, self._disturbed):
                excess = use - expected_seconds(curve, pace)
                # On a nearly idle GPU a large share can be next to nothing.
                least = np.maximum(_LEAST_EXCESS, 2 * curve.deviation * (use - excess))
                shares.append(np.where(usable, ratio(np.where(excess >= least, excess, 0), use), np.nan))
        return first_known(*shares)

    @cached_property
    def _works(self) -> list[tuple[str, list[Floats], Mask]]:
        return list(self._each_work())

    def _each_work(self) -> Iterator[tuple[str, list[Floats], Mask]]:
        """By window: steps, tokens, context read and prompt tokens."""
        case = self._watch.case
        traffic, engine = case.traffic, case.engine
        steps = ratio(engine.tokens, first_known(np.maximum(engine.decoding, 1), engine.batch))
        counted = [
            steps,
            engine.tokens,
            steps * np.nan_to_num(engine.kv_cache),
            np.nan_to_num(engine.prefill),
        ]
        by_engine = "engine", [engine.by_window(term) for term in counted], case.paces.engine.settled
        context = traffic.over_decodes(traffic.gaps * traffic.context_tokens, traffic.timed)
        spanned = [traffic.window_steps, traffic.window_tokens, context, traffic.window_prefill_tokens]
        yield "spans", spanned, case.paces.spans_complete
        # A gauge that is read twice a minute says too little of how many steps there were.
        if engine.interval_windows == 1 or not np.isnan(engine.decoding).all():
            yield by_engine
