"""A replica's data in; baselines, windows and incidents out. Files and the service both come here."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tailgauge.analysis.case import Case
from tailgauge.analysis.judgement import Judgement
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
from tailgauge.model.windows import WINDOW_COLUMNS, WINDOW_SECONDS

_SETTLED_SECONDS = 300


def is_settled(baseline: Baseline) -> bool:
    """Until then it is learned afresh as data arrives."""
    return baseline.clean_seconds >= _SETTLED_SECONDS


@dataclass(frozen=True)
class Diagnosis:
    windows: pd.DataFrame
    findings: list[Finding]
    learning: list[Range]  # Where there was no baseline to judge by.


class Study:
    """`requests` are all of the replica's in some range, with their `model` and `tenant`."""

    def __init__(
        self,
        replica: Replica,
        node: str | None,
        requests: pd.DataFrame,
        node_series: Sequence[Series],
        stored: Sequence[Baseline] = (),
        current: bool = True,
    ) -> None:
        self.replica, self.node, self.stored = replica, node, stored
        self.baselines = {baseline.since_unix_us: baseline for baseline in stored}
        in_order = requests.sort_values(["end_unix_us", "span_key"], ignore_index=True)
        resets_us = [baseline.since_unix_us for baseline in stored if baseline.from_reset]
        stretches = find_stretches(in_order, Owners(replica, node_series), resets_us, current)
        self.cases = {Case(replica, stretch, node_series): 0 for stretch in stretches}
        for case in self.cases:
            self.cases[case] = self._baseline_for(case)

    def learn(self, on_record: Sequence[Finding] = (), peers: Sequence[Peer] = ()) -> None:
        """Judges by what is known, then learns from the time in which nothing was found."""
        for case, key in self.cases.items():
            known = self.baselines[key]
            settled = is_settled(known) and not known.learning
            if (known.pinned and not known.learning) or (
                settled and case.stretch.span.end_us < known.learned_until_unix_us
            ):
                continue
            grid, first = case.grid, Judgement(case, _recalled(case, known))
            found = [(blame.evidence.cause, grid.range_of(blame.period.run)) for blame in first.blames] + [
                (finding.incident.cause, finding.seen) for finding in on_record
            ]
            found = [(cause, span) for cause, span in found if cause is not Cause.RATE_LIMITED]
            sound = ~grid.inside(span for cause, span in found if not cause.follows_traffic)
            calm = ~grid.inside(span for _, span in found)
            if not settled and (calm & case.busy).sum() < (sound & ~calm).sum():
                calm = sound  # The first few requests were the exception, and this is its usual traffic.
            memory = Memory(known, sound, calm, relearn=True)
            clean = Judgement(case, memory).normal.undisturbed & sound
            newly = clean & ~grid.inside([Range(0, known.learned_until_unix_us)])
            self.baselines[key] = known.model_copy(
                update={
                    "levels": memory.levels,
                    "curves": memory.curves,
                    "clean_seconds": max(
                        known.clean_seconds + int(newly.sum()) * WINDOW_SECONDS,
                        int(clean.sum()) * WINDOW_SECONDS,
                    ),
                    "learned_until_unix_us": max(case.stretch.span.end_us, known.learned_until_unix_us),
                }
            )
        self.compare_setups(peers)

    def compare_setups(self, peers: Sequence[Peer]) -> None:
        for new in self.baselines_in_use():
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
        earlier = [
            one for key, one in sorted(self.baselines.items()) if key < own.since_unix_us and not one.learning
        ]
        if earlier and not own.from_reset and not own.setup.differs_from(earlier[-1].setup):
            # It restarted, and nobody can say as what. The old normal serves until there is a new one.
            return earlier[-1] if own.learning else own
        return with_siblings_normal(own, case.stretch.span, comparable(self.replica, peers)) or own

    def diagnose(self, peers: Sequence[Peer] = ()) -> Diagnosis:
        judgements = [self.judge(case, peers) for case in self.cases]
        findings = [
            finding if judgement is judgements[-1] else finding.closed()
            for judgement in judgements
            for finding in judgement.findings(self.node)
        ]
        frames = [judgement.windows for judgement in judgements]
        none = pd.DataFrame(
            {"start_unix_us": np.zeros(0, np.int64)} | dict.fromkeys(WINDOW_COLUMNS, np.zeros(0))
        )
        windows = pd.concat(frames or [none]).drop_duplicates("start_unix_us", ignore_index=True)
        return Diagnosis(
            windows, findings, [one.case.stretch.span for one in judgements if one.normal.learning]
        )

    def _baseline_for(self, case: Case) -> int:
        """Rolling back to an earlier setup brings its baseline back, unless there was a reset since."""
        setup, start_us = case.stretch.setup, case.stretch.span.start_us
        resets_us = [key for key, one in self.baselines.items() if one.from_reset]
        after_us = max((key for key in resets_us if key <= start_us), default=0)
        before_us = min((key for key in resets_us if key > start_us), default=np.inf)
        fitting = [
            key
            for key, one in self.baselines.items()
            if after_us <= key < before_us and setup.continues(one.setup)
        ]
        begun = [key for key in fitting if key < case.stretch.span.end_us]
        key = max(begun) if begun else min(fitting, default=start_us + (start_us in self.baselines))
        known = self.baselines.get(key) or Baseline(since_unix_us=key)
        self.baselines[key] = known.model_copy(update={"setup": setup.completed_by(known.setup)})
        return key


def _recalled(case: Case, baseline: Baseline) -> Memory:
    everywhere = np.ones(case.grid.size, bool)
    return Memory(baseline, everywhere, everywhere)
