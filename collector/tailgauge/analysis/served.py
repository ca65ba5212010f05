"""A deployment's traffic, and its views."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pandas as pd

from tailgauge.analysis.contradictions import ViewData, find_contradiction
from tailgauge.model.distribution import Distribution, count_of
from tailgauge.model.objectives import TAIL_RATIO_LIMIT, Latency
from tailgauge.model.requests import (
    GAPS,
    SUCCESSES,
    Outcome,
    Replica,
    Requests,
    Vantage,
    Viewpoint,
    successful,
)
from tailgauge.model.rollups import Rollup, gap_tokens
from tailgauge.model.times import MINUTE_US, Range
from tailgauge.model.views import Choice, Depth, Reach, choose_view, depth_of, gap_coverage


@dataclass(frozen=True)
class Served:
    """Each span once: as a row, or inside a roll-up of `grain_us`."""

    name: str
    replicas: Sequence[Replica]
    requests: pd.DataFrame
    rollups: Sequence[tuple[Outcome, Rollup]] = ()
    grain_us: int = MINUTE_US
    ratio_limit: float = TAIL_RATIO_LIMIT
    # The latencies that roll-ups hold step by step. The others are right only in sum. None is all.
    timed: Collection[str] | None = None

    @cached_property
    def views(self) -> dict[Viewpoint, "Served"]:
        viewpoints = {one.viewpoint for one in self.replicas}
        if len(viewpoints) == 1 and not any(one.role for one in self.replicas):
            return {viewpoints.pop(): self}
        found = {}
        for viewpoint in sorted(viewpoints, key=lambda one: (one.vantage.nearness, one)):
            own = {one.id: one for one in self.replicas if one.viewpoint == viewpoint}
            counted = {key for key, one in own.items() if not one.role}
            # The gaps of a decode server are the user's, though its requests are only legs.
            rollups = [
                (outcome, one)
                for outcome, one in self.rollups
                if one.replica_id in counted or (one.replica_id in own and not one.requests)
            ]
            rows = self.requests[self.requests["replica_id"].isin(counted)]
            if len(rows) or rollups:
                found[viewpoint] = replace(self, requests=rows, rollups=rollups)
        return found or {Viewpoint(Vantage.ENGINE): replace(self, requests=self.requests[:0], rollups=[])}

    def led_by(self, latency: str) -> tuple[Viewpoint, "Served"]:
        """The leading view's successes, with the failures of the view that saw the most."""
        if len(self.views) == 1:
            return next(iter(self.views.items()))
        choice = self._choose(latency)
        lead = choice.lead
        assert lead  # Nothing is behind the innermost view to contradict it.
        ours, failing = self.views[lead], self.views[choice.failing]
        failed = failing.requests[~failing.requests["outcome"].isin(SUCCESSES)]
        rollups = [pair for pair in ours.rollups if not pair[0].failed]
        rollups += [pair for pair in failing.rollups if pair[0].failed]
        return lead, replace(ours, requests=pd.concat([ours.successes[0], failed]), rollups=rollups)

    def set_aside(self, latencies: Iterable[str]) -> list[str]:
        """Says why views that would have led for these latencies do not."""
        if len(self.views) == 1:
            return []
        reasons: dict[Viewpoint, str] = {}
        for latency in latencies:
            reasons = self._choose(latency).set_aside | reasons  # One reason for each view is enough.
        return list(reasons.values())

    def _choose(self, latency: str) -> Choice:
        metric = Latency(latency.removesuffix("_seconds"))
        # The tail ratio falls back on the TPOT of whichever view leads.
        limits_seconds = dict.fromkeys([metric, Latency.TPOT])
        data = {viewpoint: view._data for viewpoint, view in self.views.items()}
        return choose_view(
            {viewpoint: view.reach(metric) for viewpoint, view in data.items()},
            lambda viewpoint: find_contradiction(viewpoint, data, limits_seconds, speaks_for_all=True),
        )

    @cached_property
    def _data(self) -> ViewData:
        reach = cache(lambda metric: self.reach(metric.column))
        distribution = cache(lambda metric: distribution_of(metric.column, *self.successes))
        return ViewData(reach(Latency.E2E).requests, reach(Latency.E2E).errors, reach, distribution)

    def leading(self, latency: str) -> "Served":
        viewpoint, part = self.led_by(latency)
        return replace(part, replicas=[one for one in self.replicas if one.viewpoint == viewpoint])

    def nearest_to_engine(self) -> "Served":
        """The replicas that are diagnosed, each leg apart, or else the leading view."""
        if own := [one for one in self.replicas if depth_of(one, self.replicas) is Depth.FULLY]:
            return replace(self, replicas=own)
        return self.leading("ttft_seconds")

    @cached_property
    def successes(self) -> tuple[pd.DataFrame, list[Rollup]]:
        # Selecting rows costs more than the rest of a summary from roll-ups.
        all_succeeded = set(self.requests["outcome"].to_numpy()) <= set(SUCCESSES)
        rows = self.requests if all_succeeded else successful(self.requests)
        return rows, [one for outcome, one in self.rollups if outcome in SUCCESSES]

    @cached_property
    def gap_tokens(self) -> int:
        rows, rollups = self.successes
        return int(gap_tokens(rows).sum()) + sum(one.gap_tokens for one in rollups)

    @cached_property
    def ends(self) -> Range:
        """When its first and its last request ended."""
        ends_us = self.requests["end_unix_us"].to_numpy()
        known_us = [int(ends_us.min()), int(ends_us.max())] if len(ends_us) else []
        known_us += [
            at_us for _, one in self.rollups for at_us in (one.first_end_unix_us, one.last_end_unix_us)
        ]
        return Range(min(known_us), max(known_us))

    def by_window(self, latency: str, width_us: int) -> dict[int, Distribution]:
        """Of the successes, in order, by the start of each window that has some."""
        assert self.timed is None or latency in self.timed
        rows, rollups = self.successes
        histograms: dict[int, list[bytes]] = {}
        for rollup in rollups:
            start_us = rollup.start_unix_us // width_us * width_us
            histograms.setdefault(start_us, []).append(getattr(rollup, latency))
        summed = Distribution.from_histograms([b"".join(own) for own in histograms.values()])
        found = dict(zip(histograms, summed, strict=True))
        starts_us, values = rows["end_unix_us"].to_numpy() // width_us * width_us, rows[latency].to_numpy()
        for start_us in np.unique(starts_us).tolist():
            own = values[starts_us == start_us]
            singles = Distribution.of(own) if latency == GAPS else Distribution.exact(own)
            found[start_us] = (
                Distribution.merged([singles, found[start_us]]) if start_us in found else singles
            )
        return dict(sorted(found.items()))

    def reach(self, latency: str) -> Reach:
        rows, rollups = self.successes
        requests = len(self.requests) + sum(one.requests for _, one in self.rollups)
        successes = len(rows) + sum(one.requests for one in rollups)
        if latency == GAPS:
            tokens = rows["output_tokens"].sum() + sum(one.output_tokens for one in rollups)
            return Reach(requests, requests - successes, gap_coverage(successes, tokens, self.gap_tokens))
        known = rows[latency].count() + count_of(b"".join(getattr(one, latency) for one in rollups))
        return Reach(requests, requests - successes, known / max(successes, 1))


def served_in(requests: Requests, ratio_limit: float = TAIL_RATIO_LIMIT) -> Iterator[Served]:
    for name in sorted({one.deployment for one in requests.replicas.values()}):
        own = {key: one for key, one in requests.replicas.items() if one.deployment == name}
        rows = requests.frame[requests.frame["replica_id"].isin(own)]
        gaps = [
            (Outcome.FINISHED, Rollup.of_gaps(one)) for one in requests.gap_spans if one.replica_id in own
        ]
        if len(rows) or gaps:
            yield Served(name, list(own.values()), rows, gaps, ratio_limit=ratio_limit)


def distribution_of(latency: str, rows: pd.DataFrame, rollups: Sequence[Rollup]) -> Distribution:
    singles = rows[latency].to_numpy() if latency == GAPS else [rows[latency].to_numpy()]
    return Distribution.of([*singles, *(getattr(rollup, latency) for rollup in rollups)])
