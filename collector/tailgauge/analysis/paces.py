"""Observed times beside the load that should explain them. Spans and the engine's series each give some."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tailgauge.analysis.engine_load import EngineLoad
from tailgauge.analysis.grid import Grid, Spread, nearby_sum, quantile_known, ratio, widened
from tailgauge.analysis.traffic import Traffic
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.windows import WINDOW_SECONDS

BATCH_TERM = 1  # Of every decode pace.

_ROUNDING = 1e-3
_COMPLETE = 0.88
_MORE_PREFILL = 1.3
_COMPARED_WINDOWS = 3  # To each side, since a span spreads its tokens evenly and the engine does not.


@dataclass(frozen=True)
class Pace:
    """A row is a request or a window. It took `seconds` for `units`: token gaps, or one prefill."""

    name: str
    grid: Grid
    starts: Floats
    ends: Floats
    seconds: Floats
    units: Floats
    terms: Floats  # For each unit, what it had to wait for.
    alone: Floats  # The same, had it been the only request.
    usable: Mask
    settled: Mask  # By window: no row that would change it is still to come.
    by_windows: bool = False
    coarseness: float = 1  # How many windows in a row share one reading of the load.

    def by_window(self, amounts: Floats, which: Mask) -> Floats:
        if self.by_windows:
            return np.where(which, amounts, 0.0)
        return self._spread(np.where(which, amounts, 0.0))

    @cached_property
    def _spread(self) -> Spread:
        return Spread(self.starts, self.ends, self.grid.size)

    def totalled(self) -> "Pace":
        """With a row for each window, of the rows that end in it."""
        grid, usable = self.grid, self.usable
        seconds, units, *terms = (
            np.bincount(grid.index(self.ends[usable]), amounts[usable], grid.size).astype(float)
            for amounts in (self.seconds, self.units, *(self.terms.T * self.units))
        )
        means = np.column_stack([ratio(term, units) for term in terms])
        return Pace.of_windows(f"{self.name}_totals", grid, seconds, units, means, units > 0, self.settled)

    @classmethod
    def of_windows(
        cls, name: str, grid: Grid, seconds: Floats, units: Floats, terms: Floats, usable: Mask, settled: Mask
    ) -> "Pace":
        ends = grid.edges[1:] - 1e-6  # So that a row touches no window but its own.
        return cls(
            name, grid, grid.edges[:-1], ends, seconds, units, terms, terms, usable & settled, settled, True
        )

    @cached_property
    def window_totals(self) -> tuple[Floats, Floats]:
        """Seconds and units."""
        return self.by_window(self.seconds, self.usable), self.by_window(self.units, self.usable)

    @cached_property
    def window_terms(self) -> Floats:
        if self.by_windows:
            return self.terms
        totals = (self.by_window(term * self.units, self.usable) for term in self.terms.T)
        return np.column_stack([ratio(total, self.window_totals[1]) for total in totals])


class Paces:
    def __init__(self, traffic: Traffic, engine: EngineLoad, from_the_start: bool) -> None:
        self._traffic, self._engine, self._grid = traffic, engine, traffic.grid
        self._settled: Mask = self._grid.edges[1:] <= traffic.horizon
        self.spans_complete = self._find_complete()
        # Whatever ended before the data begins is missing too.
        first = -np.inf if from_the_start else float(traffic.end.min(initial=np.inf))
        self._company_known = (
            (traffic.first_token >= first)
            & ((traffic.first_token + traffic.end) / 2 <= traffic.horizon)
            & ~self._grid.touches(traffic.scheduled, traffic.end, ~self.spans_complete & self._settled)
        )
        self.decode = [self._decode(), self._decode_by_engine_load()]
        self.prefill = [self._prefill(), self._prefill_by_engine_load()]
        # The engine's hit rate says little of one request's cached tokens, and much of a window's.
        self.prefill_totals = [pace.totalled() for pace in self.prefill]
        self.engine = self._engine_pace()
        for paces in (self.decode, self.prefill, self.prefill_totals):
            paces[1] = replace(paces[1], coarseness=engine.interval_windows)
        self.engine = replace(self.engine, coarseness=engine.interval_windows)

    def _find_complete(self) -> Mask:
        """Windows whose spans account for what the engine did. Sampling and aborts leave some out."""
        traffic, engine = self._traffic, self._engine
        reach = _COMPARED_WINDOWS * engine.interval_windows

        def share_of(counted_per_second: Floats, spanned: Floats) -> Floats:
            counted = np.where(self._settled, engine.by_window(counted_per_second) * WINDOW_SECONDS, np.nan)
            spanned = np.where(np.isnan(counted), np.nan, spanned)
            return ratio(nearby_sum(spanned, reach), nearby_sum(counted, reach))

        output = share_of(engine.tokens, traffic.over_decodes(traffic.output_tokens, ~traffic.refused))
        prefill = share_of(engine.prefill, traffic.window_prefill_tokens)
        if quantile_known(output) < _COMPLETE:
            return np.zeros(self._grid.size, bool)
        # Recomputing after a preemption is prefill that no span shows.
        lacking = (output < _COMPLETE) | (prefill * _MORE_PREFILL < quantile_known(prefill))
        return self._settled & ~widened(lacking, 1)

    def _decode(self) -> Pace:
        traffic = self._traffic
        during = traffic.first_token, traffic.end
        context = traffic.decoded_between(traffic.decode_seconds * traffic.context_tokens, *during)
        terms = [
            traffic.batch_size,
            np.log(traffic.batch_size),
            ratio(context, traffic.decode_seconds),
            ratio(traffic.prefilled_between(traffic.prefill_tokens, *during), traffic.gaps),
            ratio(traffic.prefilled_between(traffic.attended_pairs, *during), traffic.gaps),
            ratio(traffic.prefilled_between(np.nan_to_num(traffic.cached_tokens), *during), traffic.gaps),
        ]
        alone: list[Floats | float] = [1.0, 0.0, traffic.context_tokens, 0.0, 0.0, 0.0]
        return self._of_decodes("decode", terms, alone, self._company_known, self.spans_complete)

    def _decode_by_engine_load(self) -> Pace:
        traffic, engine = self._traffic, self._engine
        batch, kv_cache, prefill, reused = (
            engine.during(values, traffic.first_token, traffic.end)
            for values in (engine.batch, _or_zero(engine.kv_cache), _or_zero(engine.prefill), engine.reused)
        )
        per_gap = ratio(traffic.decode_seconds, traffic.gaps)
        terms = [batch, np.log(batch), kv_cache, prefill * per_gap, reused * per_gap]
        alone: list[Floats | float] = [1.0, 0.0, kv_cache / batch, 0.0, 0.0]
        return self._of_decodes("decode_by_engine_load", terms, alone, traffic.timed, self._settled)

    def _prefill(self) -> Pace:
        """TTFT less the reported queue. It includes the wait for the running step, which vLLM leaves out."""
        traffic = self._traffic
        waited_until = np.maximum(traffic.scheduled - traffic.queue_seconds, traffic.arrival)

        def of_others(amounts: Floats) -> Floats:
            before = traffic.prefilled_between(amounts, traffic.arrival, waited_until)
            beside = traffic.prefilled_between(amounts, traffic.scheduled, traffic.first_token)
            others = before + beside - amounts
            return np.where(others > _ROUNDING * np.maximum(amounts, 1000), others, 0)

        during = traffic.scheduled - 1e-3, traffic.first_token
        batch = traffic.decoded_between(traffic.decode_seconds, *during) / (during[1] - during[0])
        company = [
            batch,
            batch * traffic.prefill_tokens,
            *map(of_others, (traffic.prefill_tokens, traffic.attended_pairs)),
        ]
        return self._of_prefills("prefill", company, self._company_known, self.spans_complete)

    def _prefill_by_engine_load(self) -> Pace:
        traffic, engine = self._traffic, self._engine
        batch, waiting, prefill = (
            engine.during(values, traffic.scheduled - 1, traffic.first_token + 1)
            for values in (engine.running, _or_zero(engine.waiting), _or_zero(engine.prefill))
        )
        others = np.maximum(
            prefill - traffic.prefill_tokens / (traffic.first_token - traffic.scheduled + 2), 0
        )
        company = [batch, batch * traffic.prefill_tokens, others, np.minimum(waiting, 1)]
        return self._of_prefills("prefill_by_engine_load", company, ~traffic.refused, self._settled)

    def _engine_pace(self) -> Pace:
        """By Little's law, requests decoding over tokens a second is the mean gap. It needs no span."""
        engine, grid = self._engine, self._grid
        exact = not np.isnan(engine.decoding + engine.gaps).all()
        decoding, gaps = (engine.decoding, engine.gaps) if exact else (engine.running, engine.tokens)
        kv_cache, prefill = _or_zero(engine.kv_cache), _or_zero(engine.prefill)
        known = 0 * (decoding + gaps + engine.batch + kv_cache + prefill)

        def total(by_second: Floats) -> Floats:
            return engine.by_window(by_second + known) * WINDOW_SECONDS

        seconds, units = total(decoding), total(gaps)
        weighted = (
            gaps * engine.batch,
            gaps * np.log(engine.batch),
            gaps * kv_cache,
            prefill * engine.batch,
            engine.reused * engine.batch,
        )
        terms = _matrix(grid.size, 1.0, *(ratio(total(values), units) for values in weighted))
        settled = grid.edges[1:] <= engine.horizon + 1
        usable = (seconds >= 1) & (units >= 1)
        name = "engine_gaps" if exact else "engine_gauge"
        return Pace.of_windows(name, grid, seconds, units, terms, usable, settled)

    def _of_decodes(
        self, name: str, terms: list[Floats], alone: list[Floats | float], usable: Mask, settled: Mask
    ) -> Pace:
        traffic, rows = self._traffic, len(usable)
        matrix = _matrix(rows, 1.0, *terms)
        return Pace(
            name,
            self._grid,
            traffic.first_token,
            traffic.end,
            traffic.decode_seconds,
            traffic.gaps,
            matrix,
            _matrix(rows, 1.0, *alone),
            usable & traffic.timed & ~np.isnan(matrix).any(axis=1),
            settled,
        )

    def _of_prefills(self, name: str, company: list[Floats], usable: Mask, settled: Mask) -> Pace:
        traffic, rows = self._traffic, len(usable)
        own = (1.0, traffic.prefill_tokens, traffic.attended_pairs, np.nan_to_num(traffic.cached_tokens))
        matrix, seconds = _matrix(rows, *own, *company), traffic.ttft_seconds - traffic.queue_seconds
        return Pace(
            name,
            self._grid,
            traffic.scheduled,
            traffic.first_token,
            seconds,
            np.ones(rows),
            matrix,
            _matrix(rows, *own, *[0.0] * len(company)),
            usable & (seconds > 0) & ~np.isnan(matrix).any(axis=1),
            settled,
        )


def _matrix(rows: int, *columns: Floats | float) -> Floats:
    return np.column_stack([np.broadcast_to(column, rows) for column in columns])


def _or_zero(values: Floats) -> Floats:
    """A term that this engine never reports drops out of the fit. One that has gaps keeps them."""
    return np.zeros(len(values)) if np.isnan(values).all() else values
