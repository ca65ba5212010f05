"""One case judged by one baseline: its windows and its findings."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from tailgauge.analysis.blame import Blame, Hearing
from tailgauge.analysis.case import Case
from tailgauge.analysis.causes.lineup import Lineup
from tailgauge.analysis.causes.siblings import Siblings
from tailgauge.analysis.curves import expected_seconds
from tailgauge.analysis.demand import Demand
from tailgauge.analysis.grid import first_known, ratio
from tailgauge.analysis.memory import OF_TRAFFIC, Memory
from tailgauge.analysis.normal import Normal
from tailgauge.analysis.watch import Watch
from tailgauge.analysis.wording import account_of
from tailgauge.model.arrays import Floats
from tailgauge.model.incidents import Finding, Incident
from tailgauge.model.times import SECOND_US, Range, to_datetime
from tailgauge.model.windows import WINDOW_COLUMNS, WINDOW_SECONDS

_WINDOWS_TO_CLOSE = 5


class Judgement:
    def __init__(self, case: Case, memory: Memory, siblings: Sequence[pd.DataFrame] = ()) -> None:
        self.case, self.memory = case, memory
        watch = Watch(case, memory)
        self._lineup, self._siblings = Lineup(watch), Siblings(siblings)
        self.disturbed = self._lineup.disturbed
        self.normal = Normal(watch, self.disturbed)
        self._demand = Demand(watch)
        # Requests queue when the engine runs as many as it may.
        queueing = self._demand.waiting.values >= 1
        self._batch_limit = memory.typical(
            f"{OF_TRAFFIC}batch_limit", case.engine.by_window(case.engine.running), queueing, 0.9
        )

    @cached_property
    def blames(self) -> list[Blame]:
        return Hearing(self.case, self.normal, self._demand, self._lineup, self._siblings).blames()

    def findings(self, node: str | None) -> list[Finding]:
        return [self._finding(blame, node) for blame in self.blames]

    @cached_property
    def windows(self) -> pd.DataFrame:
        case, counters, demand = self.case, self.case.counters, self._demand
        slowest, slowest_expected = self._slowest()
        used = np.fmax(
            demand.kv_cache.values, case.engine.by_window(case.engine.running) / (self._batch_limit or np.nan)
        )
        columns = {
            "decoded_tokens": case.tokens,
            "observed_tpot_seconds": case.tpot_seconds,
            "expected_tpot_seconds": case.tpot_seconds / np.exp(self.normal.decode.excess),
            "ttft_seconds": case.traffic.window_ttft_seconds,
            "batch_size": case.batch_size,
            "foreign_sm_active_ratio": self._lineup.gpu.measured,
            "runqueue_wait_ratio": self._lineup.cpu.wait,
            "cpu_pressure_ratio": counters.highest(counters.hosts, "cpu_pressure_ratio"),
            "requests_waiting": demand.waiting.values,
            "kv_cache_ratio": demand.kv_cache.values,
            "headroom_ratio": np.where(demand.waiting.values >= 1, 0, (1 - used).clip(0, 1)),
            "slowest_tpot_seconds": slowest,
            "slowest_expected_tpot_seconds": slowest_expected,
        }
        columns |= {
            name: counters.average(counters.gpus, name) for name in WINDOW_COLUMNS if name not in columns
        }
        starts_us = case.grid.start_us + case.grid.edges[:-1].astype(np.int64) * SECOND_US
        return pd.DataFrame({"start_unix_us": starts_us} | columns)

    def _slowest(self) -> tuple[Floats, Floats]:
        case, traffic = self.case, self.case.traffic
        choices = [
            np.where(pace.usable, ratio(expected_seconds(curve, pace), pace.units), np.nan)
            for pace in case.paces.decode
            if (curve := self.memory.curves.get(pace.name))
        ]
        expected = first_known(*choices, np.full(len(traffic.end), np.nan))
        # Of several writes to one window the last stands, which is the slowest.
        order = np.flatnonzero(traffic.timed)[np.argsort(traffic.tpot_seconds[traffic.timed])]
        slowest, slowest_expected = case.grid.unknown(), case.grid.unknown()
        windows = case.grid.index(traffic.end[order])
        slowest[windows], slowest_expected[windows] = traffic.tpot_seconds[order], expected[order]
        return slowest, slowest_expected

    def _finding(self, blame: Blame, node: str | None) -> Finding:
        case, period, replica = self.case, blame.period, self.case.counters.replica
        seen = Range(case.grid.unix_us(blame.start_window), case.grid.unix_us(blame.end_window))
        # A pause in its traffic shows neither that the trouble goes on nor that it is over.
        since = slice(period.run.stop, int(case.horizon // WINDOW_SECONDS))
        is_open = np.sum(~case.paused[since] | blame.outage) < _WINDOWS_TO_CLOSE
        account = account_of(blame, self._lineup, self._siblings)
        # Load explains an own cause, so what is left of the slowdown is given for the tokens.
        basis = "tpot" if blame.evidence.cause.follows_traffic else period.basis
        view = self.normal.decode if basis == "tpot" else self.normal.prefill
        slowdown, low, high = view.reported(period.windows)
        known = not blame.outage and np.isfinite(slowdown)
        tenants = case.stretch.requests["tenant"][period.requests].dropna().unique()
        incident = Incident(
            deployment=replica.deployment,
            replica=replica.label,
            node=node,
            start=to_datetime(seen.start_us),
            end=None if is_open else to_datetime(seen.end_us),
            cause=blame.evidence.cause,
            responsible=blame.evidence.responsible,
            slowdown=round(slowdown, 2) if known else None,
            slowdown_interval=(np.floor(low * 100) / 100, np.ceil(high * 100) / 100) if known else None,
            slowdown_basis=basis,
            requests=int(period.requests.sum()),
            tenants=sorted(tenants),
            culprit=blame.evidence.culprit,
            simulated=replica.simulated,
            summary=account.summary,
            next_step=account.next_step,
            evidence=account.evidence,
            ruled_out=account.ruled_out,
            unseen=account.unseen,
        )
        return Finding(incident, seen, frozenset(account.cleared))
