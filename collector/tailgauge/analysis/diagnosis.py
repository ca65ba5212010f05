"""A replica's data in; baselines, windows and incidents out. Files and the service both come here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tailgauge.analysis.case import Case
from tailgauge.analysis.failure_incidents import find_failure_incidents
from tailgauge.analysis.judgement import Judgement
from tailgauge.analysis.lineage import Lineage, with_levels_of
from tailgauge.analysis.memory import Memory
from tailgauge.analysis.owners import Owners
from tailgauge.analysis.peers import comparable, redeploy_of, with_siblings_normal
from tailgauge.analysis.stretches import find_stretches
from tailgauge.model.baselines import Baseline
from tailgauge.model.bundles import Peer
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Finding
from tailgauge.model.requests import Replica
from tailgauge.model.samples import Series
from tailgauge.model.times import Range
from tailgauge.model.views import Depth
from tailgauge.model.windows import WINDOW_COLUMNS, WINDOW_SECONDS

_SETTLED_SECONDS = 300


def is_settled(baseline: Baseline) -> bool:
    """Until then it is learned afresh as data arrives."""
    return baseline.clean_seconds >= _SETTLED_SECONDS


@dataclass(frozen=True)
class Diagnosis:
    windows: pd.DataFrame
    findings: list[Finding]
    judged: list[Range]  # Where there was data, and a baseline to judge it by.


class Study:
    """`requests` are all of the replica's in some range, with their `model`, `tenant` and `failure`."""

    def __init__(
        self,
        replica: Replica,
        node: str | None,
        requests: pd.DataFrame,
        node_series: Sequence[Series],
        stored: Sequence[Baseline] = (),
        current: bool = True,
        depth: Depth = Depth.FULLY,
    ) -> None:
        self.replica, self.node, self.stored, self.depth = replica, node, stored, depth
        self.baselines = Lineage(stored)
        in_order = requests.sort_values(["end_unix_us", "span_key"], ignore_index=True)
        self._requests = in_order
        resets_us = [baseline.since_unix_us for baseline in stored if baseline.from_reset]
        stretches = find_stretches(in_order, Owners(replica, node_series), resets_us, current)
        self.cases = {
            Case(replica, stretch, node_series): self.baselines.key_for(stretch) for stretch in stretches
        }

    def learn(self, on_record: Sequence[Finding] = (), peers: Sequence[Peer] = ()) -> None:
        for case, key in self.cases.items():
            known = self.baselines[key]
            is_history = is_settled(known) and case.stretch.span.end_us < known.learned_until_unix_us
            if known.learning or not (known.pinned or is_history):
                self.baselines[key] = _learned(case, known, self.baselines.before(known), on_record)
        self.compare_setups(peers)

    def compare_setups(self, peers: Sequence[Peer]) -> None:
        for new in self.baselines_in_use() if self.depth is Depth.FULLY else ():
            redeploy = redeploy_of(
                self.replica, new, list(self.baselines.values()), comparable(self.replica, peers)
            )
            # A later slowdown is no part of the redeploy, and what ran before may be out of reach by then.
            if not (
                new.redeploy
                and is_settled(new)
                and any(one.since_unix_us == new.since_unix_us and is_settled(one) for one in self.stored)
            ):
                self.baselines[new.since_unix_us] = new.model_copy(update={"redeploy": redeploy})

    def baselines_in_use(self) -> list[Baseline]:
        return [self.baselines[key] for key in dict.fromkeys(self.cases.values())]

    def judge(self, case: Case, peers: Sequence[Peer] = ()) -> Judgement:
        peers = comparable(self.replica, peers)
        elsewhere = [peer.windows for peer in peers if peer.node and self.node and peer.node != self.node]
        return Judgement(case, _recalled(case, self.judged_by(case, peers)), elsewhere)

    def judged_by(self, case: Case, peers: Sequence[Peer] = ()) -> Baseline:
        own = self.baselines[self.cases[case]]
        earlier = self.baselines.before(own)
        if earlier and not own.setup.differs_from(earlier.setup):
            # It restarted, and nobody can say as what. The old normal serves until there is a new one.
            return earlier if own.learning else own
        return with_siblings_normal(own, case.stretch.span, comparable(self.replica, peers)) or own

    def diagnose(self, peers: Sequence[Peer] = ()) -> Diagnosis:
        judgements = [self.judge(case, peers) for case in self.cases]
        findings = [
            finding if judgement is judgements[-1] else finding.closed()
            for judgement in judgements
            for finding in judgement.findings(self.node)
            if self.depth is Depth.FULLY or finding.incident.cause is Cause.RATE_LIMITED
        ]
        findings += [
            finding for _, finding in find_failure_incidents({self.replica: self._requests}, self.node)
        ]
        frames = [judgement.windows for judgement in judgements if self.depth is Depth.FULLY]
        none = pd.DataFrame(
            {"start_unix_us": np.zeros(0, np.int64)} | dict.fromkeys(WINDOW_COLUMNS, np.zeros(0))
        )
        windows = pd.concat(frames or [none]).drop_duplicates("start_unix_us", ignore_index=True)
        return Diagnosis(
            windows, findings, [one.case.stretch.span for one in judgements if not one.normal.learning]
        )


def _learned(case: Case, known: Baseline, earlier: Baseline | None, on_record: Sequence[Finding]) -> Baseline:
    """Judges by what is known, then learns from the time in which nothing was found."""
    grid, settled = case.grid, is_settled(known) and not known.learning
    if earlier and known.learning:
        known = with_levels_of(known, earlier)
    first = Judgement(case, _recalled(case, known))
    found = [(blame.evidence.cause, grid.range_of(blame.period.run)) for blame in first.blames]
    found += [(old.incident.cause, old.seen) for old in on_record if not old.incident.cause.follows_traffic]
    if earlier and known.learning:
        # What stood in for it cannot tell a slower setup from an unseen slowdown.
        found = [(cause, span) for cause, span in found if cause is not Cause.UNEXPLAINED]
    found = [(cause, span) for cause, span in found if cause is not Cause.RATE_LIMITED]
    sound = ~grid.inside(span for cause, span in found if not cause.follows_traffic)
    if earlier and known.learning:
        sound &= ~first.disturbed  # A restart does not make a neighbor normal.
    calm = sound & ~grid.inside(span for _, span in found)
    if not settled and (calm & case.busy).sum() < (sound & ~calm).sum():
        calm = sound  # The first few requests were the exception, and this is its usual traffic.
    memory = Memory(known, sound, calm, relearn=True)
    clean = Judgement(case, memory).normal.undisturbed & sound
    newly = clean & ~grid.inside([Range(0, known.learned_until_unix_us)])
    clean_seconds = max(known.clean_seconds + newly.sum() * WINDOW_SECONDS, clean.sum() * WINDOW_SECONDS)
    return known.model_copy(
        update={
            "levels": memory.levels,
            "curves": memory.curves,
            "clean_seconds": int(clean_seconds),
            "learned_until_unix_us": max(case.stretch.span.end_us, known.learned_until_unix_us),
        }
    )


def _recalled(case: Case, baseline: Baseline) -> Memory:
    everywhere = np.ones(case.grid.size, bool)
    return Memory(baseline, everywhere, everywhere)
