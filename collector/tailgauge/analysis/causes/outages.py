"""Trouble that needs no baseline to be seen: a stall, a GPU's faults, and refusals."""

from collections.abc import Iterator

import numpy as np

from tailgauge.analysis.causes.suspect import Evidence
from tailgauge.analysis.grid import mean_known, quantile_known, widened
from tailgauge.analysis.runs import find_runs, unbroken
from tailgauge.analysis.watch import Watch, measurement
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.causes import Cause, Responsible
from tailgauge.model.samples import Series
from tailgauge.model.units import counted
from tailgauge.model.windows import WINDOW_SECONDS

Outage = tuple[float, float, Evidence]  # Its start and end, in windows.

_STALL_SECONDS = 12
_FREEZE_SECONDS = 25  # Spans are exported some seconds late.
_FREEZE_INTERVALS = 3
_FREEZE_CONTEXT_SECONDS = 120
_FREEZE_MISSED_REQUESTS = 10
_SKEW_SECONDS = 2
_MOST_USUAL_SILENCE = 0.15  # Some engines count a request's tokens only when it ends.
_COMPUTING_RATIO = 0.3
_HUGE_PROMPT = 8
_MIN_REFUSALS = 5
_REFUSED_SHARE = 0.05
_STORM_PER_WINDOW = 100
_FAULT_REACH_WINDOWS = 6
_PROGRAM_XIDS = (13, 31, 43, 45)  # Usually a fault in the program, not the GPU.
_DUMP_ITS_STACK = "Take a stack dump of the engine (py-spy dump), then restart it."
_REPLACE_IT = "Drain the replica, and send the evidence bundle to whoever runs the hardware."


class Faults:
    title, unseen = "a GPU fault", "its GPUs' error counts"

    def __init__(self, watch: Watch) -> None:
        self._watch, counters = watch, watch.case.counters
        self._events = [(device, *event) for device in counters.gpus for event in self._events_of(device)]
        marks = ("xid_errors", "xid_code", "ecc_uncorrected_errors", "gpu_available")
        self.watched = any(name in device.samples.values for device in counters.gpus for name in marks)

    def lost_gpus(self) -> Iterator[Outage]:
        case = self._watch.case
        for device in case.counters.gpus:
            available = case.counters.mean(device, "gpu_available")
            for run in unbroken(widened(available < 0.5, 1) & ~(available == 1)):
                # A GPU that nobody was using is not this replica's incident.
                in_use = run.start == 0 or case.busy[max(run.start - 12, 0) : run.stop].any()
                served = mean_known(case.tokens[run]) > quantile_known(case.tokens[case.busy]) / 2
                if in_use and not served:
                    told = self.near(run)
                    clause = f"{device.key.id} stopped answering" + (f" {told.clause}" if told else "")
                    figures = measurement(
                        "Time that the GPU answered", mean_known(available[run]), 1, "ratio"
                    )
                    figures += told.measurements if told else []
                    yield (
                        run.start,
                        run.stop,
                        Evidence(Cause.GPU_FAULT, clause, _REPLACE_IT, figures, Responsible.PROVIDER),
                    )

    def near(self, run: slice) -> Evidence | None:
        """An error counts if the trouble began with it."""
        onset = slice(
            max(run.start - _FAULT_REACH_WINDOWS, 0), min(run.start + _FAULT_REACH_WINDOWS, run.stop)
        )
        for device, what, counts in self._events:
            if counts[onset].any():
                codes = self._xid_codes(device, onset) if what == "XID errors" else []
                named = f"XID {', '.join(map(str, codes))}" if codes else what
                total = float(counts[onset.start : run.stop].sum())
                figures = measurement(f"{what[0].upper()}{what[1:]} on {device.key.id}", total, 0, "count")
                clause = f"after {device.key.id} reported {named}"
                if codes and set(codes) <= set(_PROGRAM_XIDS):
                    step = (
                        "Read the kernel log on the node: this XID usually comes from a program on the GPU."
                    )
                    return Evidence(Cause.GPU_FAULT, clause, step, figures)
                return Evidence(Cause.GPU_FAULT, clause, _REPLACE_IT, figures, Responsible.PROVIDER)
        return None

    def _events_of(self, device: Series) -> Iterator[tuple[str, Floats]]:
        counters, grid = self._watch.case.counters, self._watch.case.grid
        xids = grid.total(device.samples, "xid_errors")
        if "xid_errors" not in device.samples.values:  # dcgm-exporter repeats the last code.
            codes = np.nan_to_num(counters.mean(device, "xid_code"))
            xids = (np.diff(codes, prepend=codes[0]) > 0).astype(float)
        yield "XID errors", xids
        yield "uncorrected ECC errors", grid.total(device.samples, "ecc_uncorrected_errors")
        for what, metric in (
            ("corrected ECC errors", "ecc_corrected_errors"),
            ("PCIe replays", "pcie_replays"),
        ):
            counts = grid.total(device.samples, metric)
            yield what, counts * (counts >= _STORM_PER_WINDOW + 10 * np.median(counts))
        lanes = counters.mean(device, "pcie_link_width")
        yield "lost PCIe lanes", np.nan_to_num(-np.diff(np.fmin.accumulate(lanes), prepend=lanes[0]))

    def _xid_codes(self, device: Series, run: slice) -> list[int]:
        codes = device.within(self._watch.case.grid.range_of(run)).samples.values.get("xid_code", np.zeros(0))
        return sorted({int(code) for code in codes[codes > 0]})


def stalls(watch: Watch, faults: Faults) -> Iterator[Outage]:
    case = watch.case
    engine = case.engine
    held: Mask = engine.running + np.nan_to_num(engine.waiting) >= 0.99
    silent: Mask = held & (engine.tokens == 0) & ~(engine.prefill > 0)
    unknown = np.isnan(engine.running + engine.tokens)
    # Samples that are missing do not end a stall.
    runs = [
        slice(run.start + int(hits[0]), run.start + int(hits[-1]) + 1)
        for run in unbroken(silent | unknown)
        if len(hits := np.flatnonzero(silent[run])) >= _STALL_SECONDS
    ]
    ordinary = held & ~unknown
    for run in runs:
        ordinary[run] = False
    usual_silence = watch.memory.level(
        "silence", lambda: silent[ordinary].mean() if ordinary.sum() >= 30 else np.nan
    )
    usual_rate = watch.memory.typical("token_rate", engine.by_window(engine.tokens), case.busy)
    for run in [] if usual_silence > _MOST_USUAL_SILENCE else runs:
        windows = slice(run.start // WINDOW_SECONDS, -(-run.stop // WINDOW_SECONDS))
        if _is_one_long_prefill(watch, run, windows):
            continue
        holding = float(np.nanmax((engine.running + np.nan_to_num(engine.waiting))[run]))
        clause = f"The engine held up to {counted(round(holding), 'request')} and produced no token"
        figures = measurement("Tokens produced", 0, usual_rate, "per_second")
        figures += measurement("Most requests running or waiting", holding, np.nan, "count")
        if fault := faults.near(windows):
            evidence = Evidence(
                fault.cause,
                f"{clause} {fault.clause}",
                fault.next_step,
                [*fault.measurements, *figures],
                fault.responsible,
            )
        else:
            evidence = Evidence(Cause.ENGINE_STALL, clause, _DUMP_ITS_STACK, figures, Responsible.US)
        yield run.start / WINDOW_SECONDS, run.stop / WINDOW_SECONDS, evidence


def freezes(watch: Watch) -> Iterator[Outage]:
    """Finds stalls of a whole engine: its process lives, but its metrics and its requests both stop."""
    case = watch.case
    engine, ends = case.engine, np.sort(case.traffic.end)
    is_alive = np.repeat(case.counters.reported(case.counters.own_processes), WINDOW_SECONDS)
    for run in unbroken(np.isnan(engine.running) & is_alive):
        if not run.start or not engine.running[run.start - 1] >= 0.99:
            continue
        before, until = np.searchsorted(
            ends, [run.start - _FREEZE_CONTEXT_SECONDS, run.start + _SKEW_SECONDS]
        )
        stop = min(run.stop, ends[until]) if until < len(ends) else run.stop
        # Requests must have been ending often enough for their absence to mean something.
        missed = (until - before) * (stop - run.start) / _FREEZE_CONTEXT_SECONDS
        shortest = max(_FREEZE_SECONDS, _FREEZE_INTERVALS * engine.interval_windows * WINDOW_SECONDS)
        if stop - run.start >= shortest and missed >= _FREEZE_MISSED_REQUESTS:
            holding = round(float(engine.running[run.start - 1]))
            clause = (
                f"The engine was running {counted(holding, 'request')} when its metrics page stopped"
                " answering. Its process lived on, and finished no request"
            )
            figures = measurement(
                "Requests finished", 0, (until - before) / _FREEZE_CONTEXT_SECONDS, "per_second"
            )
            evidence = Evidence(Cause.ENGINE_STALL, clause, _DUMP_ITS_STACK, figures, Responsible.US)
            yield run.start / WINDOW_SECONDS, float(stop) / WINDOW_SECONDS, evidence


def _is_one_long_prefill(watch: Watch, seconds: slice, windows: slice) -> bool:
    """vLLM counts a prompt only when it is done, so a huge one that runs alone looks like a stall."""
    counters, traffic = watch.case.counters, watch.case.traffic
    inner = slice(windows.start + 1, windows.stop - 1)
    computing = mean_known(counters.lowest(counters.gpus, "tensor_active_ratio")[inner]) >= _COMPUTING_RATIO
    huge = traffic.prefill_tokens >= _HUGE_PROMPT * max(quantile_known(traffic.prefill_tokens), 1)
    covers = (traffic.scheduled <= seconds.start + 2) & (traffic.first_token >= seconds.stop - 2)
    alone = mean_known(watch.case.engine.running[seconds]) < 1.5
    return bool((computing and alone) or (huge & covers).any())


def refusals(watch: Watch) -> Iterator[Outage]:
    traffic = watch.case.traffic
    refused, asked = traffic.by_arrival(traffic.refused), traffic.by_arrival(np.ones(len(traffic.end)))
    flagged = (refused > 0) & (refused >= _REFUSED_SHARE * asked)
    runs = find_runs(flagged, np.ones(len(flagged), bool), pulses=True) or unbroken(flagged)
    for run in runs:
        count, total = int(refused[run].sum()), int(asked[run].sum())
        if count >= _MIN_REFUSALS and count >= _REFUSED_SHARE * total:
            others = asked.sum() - total
            usual = (refused.sum() - count) / others if others else np.nan
            yield (
                run.start,
                run.stop,
                Evidence(
                    Cause.RATE_LIMITED,
                    f"{count:,} of {counted(total, 'request')} were refused with HTTP 429",
                    "Ask the provider for a higher limit, or spread the traffic and retry with backoff.",
                    measurement("Requests refused with HTTP 429", count / total, usual, "ratio"),
                    Responsible.PROVIDER,
                ),
            )
