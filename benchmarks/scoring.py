"""Runs the analysis on one simulated scenario, and scores its incidents against the truth."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tailgauge.analysis.recording import analyze_recording
from tailgauge.model.diagnosis.causes import Cause, CauseKind
from tailgauge.model.diagnosis.incidents import CauseShare, Incident
from tailgauge.model.telemetry.requests import RequestSet
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import SECOND_US, TimeRange
from tailgauge.readers.otlp.span_reader import SpanReader
from tailgauge.readers.sample_batches import SampleBatchReader
from tailgauge.simulator.runner import Scenario, ScenarioRun, TrueFault

NO_INCIDENT = "nothing"
NEIGHBOR_CAUSES = frozenset(cause.value for cause in Cause if cause.kind is CauseKind.NEIGHBOR)
MAX_SHARE_ERROR = 0.15  # Within this, the reported shares tell a reader which cause to deal with first.


class Tally(NamedTuple):
    """How many outcomes were right, out of how many."""

    right: int
    total: int

    @classmethod
    def from_outcomes(cls, outcomes: Iterable[bool | None]) -> "Tally":
        """Counts the outcomes that are not None."""
        known = [outcome for outcome in outcomes if outcome is not None]
        return cls(sum(known), len(known))

    @property
    def ratio(self) -> float:
        """The share that was right. Without any outcome it is NaN, which misses no target."""
        return self.right / self.total if self.total else math.nan

    def __str__(self) -> str:
        return f"{self.right}/{self.total}" if self.total else "-"


@dataclass(frozen=True)
class Score:
    """How the analysis did on one scenario. An accusation is any neighbor among an incident's causes."""

    seed: int
    tags: tuple[str, ...]
    true_causes: tuple[str, ...]
    true_slowdown: float
    # As many causes as there are faults: those that were reported for most of the faults' time.
    reported_causes: tuple[str, ...]
    right_accusations: int
    wrong_accusations: int  # Of any neighbor, at any time, on any replica. A wrong name counts too.
    # For each true neighbor, whether it was accused, and whether by name. The second is None if there was no
    # name to find, or no right accusation.
    are_neighbors_accused: list[bool]
    are_culprits_named: list[bool | None]
    is_symptom_right: bool | None  # None if no incident has the right cause.
    are_shares_right: bool | None  # None unless there are two faults.
    unrelated_causes: list[str]  # Of the incidents that do not overlap the faults.
    start_error_seconds: float
    is_slowdown_in_interval: bool | None  # None where the true slowdown is not comparable.
    # What two simple rules would see. They are given the fault's time, which the analysis is not.
    tail_ratio: float
    hbm_ratio: float

    @property
    def is_cause_right(self) -> bool:
        return set(self.reported_causes) == set(self.true_causes)


class IncidentMatcher:
    """Says which of a scenario's faults an incident is about."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        # An incident of a replica on two nodes may name either.
        self._nodes = {spec.node for spec in scenario.specs if spec.replica == scenario.specs[0].replica}

    def find_seconds(self, incident: Incident) -> tuple[float, float]:
        """Returns an incident's start and end, counted from the scenario's start."""
        origin = self._scenario.start_unix_seconds
        end_seconds = incident.end.timestamp() - origin if incident.end else self._scenario.seconds
        return incident.start.timestamp() - origin, end_seconds

    def measure_overlap_seconds(self, incident: Incident, fault: TrueFault | None = None) -> float:
        """Returns how long an incident of the faulty replica overlaps this fault, or else any of them."""
        scenario = self._scenario
        if incident.node not in self._nodes:
            return 0
        start, end = self.find_seconds(incident)
        fault_start = fault.change.start_seconds if fault else scenario.onset_seconds
        fault_end = fault.change.end_seconds if fault else scenario.end_seconds
        return max(min(end, fault_end) - max(start, fault_start), 0)

    def names_fault(self, incident: Incident, reported: CauseShare, fault: TrueFault) -> bool:
        """Returns whether one of an incident's causes is this fault, at its time and with no wrong name."""
        has_wrong_name = reported.culprit is not None and reported.culprit.name != fault.culprit
        is_during_fault = self.measure_overlap_seconds(incident, fault) > 0
        return reported.cause == fault.cause and is_during_fault and not has_wrong_name

    def list_wrong_accusations(self, incidents: Sequence[Incident]) -> list[CauseShare]:
        return [
            reported
            for incident in incidents
            for reported in incident.causes
            if reported.cause in NEIGHBOR_CAUSES
            and not any(self.names_fault(incident, reported, fault) for fault in self._scenario.faults)
        ]


def score_scenario(scenario: Scenario) -> Score:
    """Simulates a scenario, analyzes its spans and samples as `tailgauge analyze` would, and scores that."""
    run = scenario.run()
    requests, series = read_telemetry(run)
    incidents = analyze_recording(requests, series, []).incidents
    matcher = IncidentMatcher(scenario)
    overlapping = [incident for incident in incidents if matcher.measure_overlap_seconds(incident)]
    true_causes = tuple(fault.cause for fault in scenario.faults)
    matching = [incident for incident in overlapping if incident.cause in true_causes]
    longest_match = max(matching, key=matcher.measure_overlap_seconds, default=None)

    accusations_by_neighbor = [
        (fault, _list_right_accusations(matcher, overlapping, fault))
        for fault in scenario.faults
        if fault.cause in NEIGHBOR_CAUSES
    ]
    node = scenario.specs[0].node
    fault_start = scenario.start_unix_seconds + scenario.onset_seconds
    fault_end = scenario.start_unix_seconds + scenario.end_seconds
    fault_range = TimeRange(fault_start * SECOND_US, fault_end * SECOND_US)
    return Score(
        seed=scenario.seed,
        tags=scenario.tags,
        true_causes=true_causes,
        true_slowdown=float(np.fmax(run.tpot_slowdown, run.ttft_slowdown)),
        reported_causes=_find_main_causes(matcher, overlapping, len(true_causes)),
        right_accusations=sum(len(accusations) for _, accusations in accusations_by_neighbor),
        wrong_accusations=len(matcher.list_wrong_accusations(incidents)),
        are_neighbors_accused=[bool(accusations) for _, accusations in accusations_by_neighbor],
        are_culprits_named=[
            any(reported.culprit for reported in accusations) if fault.culprit and accusations else None
            for fault, accusations in accusations_by_neighbor
        ],
        is_symptom_right=longest_match.symptom == scenario.symptom if longest_match else None,
        are_shares_right=_check_shares(matcher, overlapping, run),
        unrelated_causes=[str(incident.cause) for incident in incidents if incident not in overlapping],
        start_error_seconds=matching[0].start.timestamp() - fault_start if matching else math.nan,
        is_slowdown_in_interval=_check_interval(longest_match, scenario, run),
        tail_ratio=_measure_tail_ratio(requests, node, fault_range),
        hbm_ratio=_measure_hbm_ratio(requests, series, node, fault_range),
    )


def _list_right_accusations(
    matcher: IncidentMatcher, incidents: Sequence[Incident], fault: TrueFault
) -> list[CauseShare]:
    return [
        reported
        for incident in incidents
        for reported in incident.causes
        if matcher.names_fault(incident, reported, fault)
    ]


def _find_main_causes(matcher: IncidentMatcher, incidents: Sequence[Incident], count: int) -> tuple[str, ...]:
    """Returns the `count` causes that were reported for longest, among each incident's first `count`."""
    seconds_by_cause: Counter[str] = Counter()
    for incident in incidents:
        for reported in incident.causes[:count]:
            seconds_by_cause[str(reported.cause)] += math.ceil(matcher.measure_overlap_seconds(incident))
    return tuple(cause for cause, _ in seconds_by_cause.most_common(count))


def _check_shares(matcher: IncidentMatcher, incidents: Sequence[Incident], run: ScenarioRun) -> bool | None:
    """Returns whether each of two causes got about its true share, or None if there is only one.

    The faults may be reported as several incidents. Each then counts by the time that was lost during it.
    """
    true_shares = run.compute_shares()
    if not true_shares:
        return None
    added_seconds = np.sum(list(run.added_seconds_by_cause.values()), axis=0)
    shares = dict.fromkeys(true_shares, 0.0)
    for incident in incidents:
        start, end = matcher.find_seconds(incident)
        weight = added_seconds[max(round(start), 0) : round(end)].sum() / added_seconds.sum()
        for reported in incident.causes:
            if reported.cause in shares:
                shares[reported.cause] += weight * reported.share
    return all(
        abs(shares[cause] - true_share) <= MAX_SHARE_ERROR for cause, true_share in true_shares.items()
    )


def read_telemetry(run: ScenarioRun) -> tuple[RequestSet, list[Series]]:
    span_reader = SpanReader()
    for export in run.exports:
        span_reader.read(export)
    sample_reader = SampleBatchReader()
    for batch in run.batches:
        sample_reader.read(batch)
    return span_reader.to_requests(), sample_reader.build_series()


def _check_interval(incident: Incident | None, scenario: Scenario, run: ScenarioRun) -> bool | None:
    """Returns whether the incident's interval holds the true slowdown, or None if they are not comparable.

    The true slowdown of a pulsed fault also averages over its pauses. For the replica's own load, it is
    not measured against the expected latency at all. With several faults or ranks, an incident may be about
    only a part of them.
    """
    if not incident or not incident.slowdown_interval or "pulsed" in scenario.tags:
        return None
    if len(scenario.faults) > 1 or scenario.specs[0].hardware.data_parallel > 1:
        return None
    if not incident.cause.kind.is_outside or incident.slowdown_basis != "tpot":
        return None
    low, high = incident.slowdown_interval
    return low <= run.tpot_slowdown <= high


def _measure_tail_ratio(requests: RequestSet, node: str, time_range: TimeRange) -> float:
    """Returns P99 over P50 of the TPOT of the node's requests that ended in the range."""
    frame = requests.frame
    replica_ids = [replica_id for replica_id, replica in requests.replicas.items() if replica.node == node]
    is_selected = frame["replica_id"].isin(replica_ids) & frame["end_unix_us"].between(*time_range)
    tpots = frame["tpot_seconds"][is_selected].dropna()
    return float(tpots.quantile(0.99) / tpots.median()) if len(tpots) else math.nan


def _measure_hbm_ratio(
    requests: RequestSet, all_series: list[Series], node: str, time_range: TimeRange
) -> float:
    """Returns the highest mean use of HBM bandwidth in the range, among the GPUs of the node's replica."""
    gpus = {gpu for replica in requests.replicas.values() if replica.node == node for gpu in replica.gpus}
    means = []
    for series in all_series:
        if series.key.id in gpus:
            values = series.clip_to(time_range).samples.values.get("hbm_bandwidth_ratio", np.zeros(0))
            if not np.isnan(values).all():
                means.append(float(np.nanmean(values)))
    return max(means, default=math.nan)
