"""A deployment's traffic, and its views."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from tailgauge.model.distribution import Distribution, count_of
from tailgauge.model.objectives import TAIL_RATIO_LIMIT
from tailgauge.model.requests import GAPS, Outcome, Replica, Requests, Vantage, Viewpoint, successful
from tailgauge.model.rollups import Rollup, gap_tokens
from tailgauge.model.times import MINUTE_US
from tailgauge.model.views import Reach, gap_coverage, leading, most_failing


@dataclass(frozen=True)
class Served:
    """Each span once: as a row, or inside a roll-up of `grain_us`."""

    name: str
    replicas: Sequence[Replica]
    requests: pd.DataFrame
    rollups: Sequence[tuple[Outcome, Rollup]] = ()
    grain_us: int = MINUTE_US
    ratio_limit: float = TAIL_RATIO_LIMIT

    @cached_property
    def views(self) -> dict[Viewpoint, "Served"]:
        found = {}
        for viewpoint in sorted(
            {one.viewpoint for one in self.replicas}, key=lambda one: (one.vantage.nearness, one)
        ):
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
        reaches = {key: view.reach(latency) for key, view in self.views.items()}
        lead = leading(reaches)
        ours, failing = self.views[lead], self.views[most_failing(reaches, lead)]
        failed = failing.requests[~failing.requests["outcome"].isin([Outcome.FINISHED, Outcome.OK])]
        rollups = [pair for pair in ours.rollups if not pair[0].failed]
        rollups += [pair for pair in failing.rollups if pair[0].failed]
        return lead, replace(ours, requests=pd.concat([ours.successes[0], failed]), rollups=rollups)

    @cached_property
    def successes(self) -> tuple[pd.DataFrame, list[Rollup]]:
        return successful(self.requests), [one for outcome, one in self.rollups if not outcome.failed]

    @cached_property
    def gap_tokens(self) -> int:
        rows, rollups = self.successes
        return int(gap_tokens(rows).sum()) + sum(one.gap_tokens for one in rollups)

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
    singles = rows[latency].dropna() if latency == GAPS else [rows[latency].to_numpy()]
    return Distribution.of([*singles, *(getattr(rollup, latency) for rollup in rollups)])
