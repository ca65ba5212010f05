"""Runs one simulated scenario through the analysis, and holds the result against the truth."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tailgauge.analysis.recording import analyze
from tailgauge.model.causes import Kind
from tailgauge.model.incidents import Incident
from tailgauge.model.requests import Requests
from tailgauge.model.samples import Series
from tailgauge.model.times import SECOND_US, Range
from tailgauge.readers.batches import BatchReader
from tailgauge.readers.spans import SpanReader
from tailgauge.simulator.scenarios import Run, Scenario

NOTHING = "nothing"


@dataclass(frozen=True)
class Trial:
    """What is left of a scenario once its data has been read."""

    seed: int
    tags: tuple[str, ...]
    cause: str | None
    culprit: str | None
    node: str
    span: Range
    tpot_slowdown: float
    ttft_slowdown: float
    requests: Requests
    series: list[Series]

    @classmethod
    def of(cls, scenario: Scenario, run: Run) -> "Trial":
        spans, batches = SpanReader(), BatchReader()
        for export in run.exports:
            spans.read(export)
        for batch in run.batches:
            batches.read(batch)
        start = scenario.start_unix_seconds
        span = Range((start + scenario.onset_seconds) * SECOND_US, (start + scenario.end_seconds) * SECOND_US)
        truth = (scenario.seed, scenario.tags, scenario.cause, scenario.culprit, scenario.specs[0].node, span)
        return cls(*truth, run.tpot_slowdown, run.ttft_slowdown, spans.requests(), batches.series())


@dataclass(frozen=True)
class Score:
    seed: int
    tags: tuple[str, ...]
    cause: str | None
    slowdown: float
    found: str  # The cause that was given for most of the trouble's time.
    right_accusations: int
    wrong_accusations: int  # Of any neighbor, at any time, on any replica. A wrong name counts too.
    named: bool | None  # None if there was no name to find.
    others: list[str]  # Incidents that do not overlap the trouble.
    start_error_seconds: float
    interval_holds: bool | None
    tail_ratio: float
    hbm_ratio: float


def overlap_seconds(incident: Incident, trial: Trial) -> float:
    start, end = incident.start.timestamp(), incident.end.timestamp() if incident.end else math.inf
    overlap = min(end, trial.span.end_us / SECOND_US) - max(start, trial.span.start_us / SECOND_US)
    return max(overlap, 0) * (incident.node == trial.node)


def score(trial: Trial) -> Score:
    incidents = analyze(trial.requests, trial.series, []).incidents
    during = [incident for incident in incidents if overlap_seconds(incident, trial)]
    seconds_by_cause: Counter[str] = Counter()
    for incident in during:
        seconds_by_cause[incident.cause] += math.ceil(overlap_seconds(incident, trial))
    found = max(seconds_by_cause, key=seconds_by_cause.__getitem__, default=NOTHING)
    hits = [incident for incident in during if incident.cause == trial.cause]
    accusations = [incident for incident in incidents if incident.cause.kind is Kind.NEIGHBOR]
    right = [
        one for one in accusations if one in hits and (not one.culprit or one.culprit.name == trial.culprit)
    ]
    main = max(hits, key=lambda incident: overlap_seconds(incident, trial), default=None)
    # The truth is a mean over pulses and pauses alike, and for own causes no slowdown at all.
    steady = (
        main and main.cause.kind.is_outside and main.slowdown_basis == "tpot" and "pulsed" not in trial.tags
    )
    interval = main.slowdown_interval if main and steady else None
    return Score(
        seed=trial.seed,
        tags=trial.tags,
        cause=trial.cause,
        slowdown=float(np.fmax(trial.tpot_slowdown, trial.ttft_slowdown)),
        found=str(found),
        right_accusations=len(right),
        wrong_accusations=len(accusations) - len(right),
        named=any(one.culprit for one in right) if trial.culprit and right else None,
        others=[str(incident.cause) for incident in incidents if incident not in during],
        start_error_seconds=hits[0].start.timestamp() - trial.span.start_us / SECOND_US if hits else math.nan,
        interval_holds=interval[0] <= trial.tpot_slowdown <= interval[1] if interval else None,
        tail_ratio=_tail_ratio(trial),
        hbm_ratio=_hbm_ratio(trial),
    )


# The two plain rules are told when the trouble was, which the analysis is not.
def _tail_ratio(trial: Trial) -> float:
    frame = trial.requests.frame
    ours = [key for key, replica in trial.requests.replicas.items() if replica.node == trial.node]
    tpots = frame["tpot_seconds"][
        frame["replica_id"].isin(ours) & frame["end_unix_us"].between(*trial.span)
    ].dropna()
    return float(tpots.quantile(0.99) / tpots.median()) if len(tpots) else math.nan


def _hbm_ratio(trial: Trial) -> float:
    ours = {
        gpu
        for replica in trial.requests.replicas.values()
        if replica.node == trial.node
        for gpu in replica.gpus
    }
    readings = (
        series.within(trial.span).samples.values.get("hbm_bandwidth_ratio", np.zeros(0))
        for series in trial.series
        if series.key.id in ours
    )
    return max((float(np.nanmean(one)) for one in readings if not np.isnan(one).all()), default=math.nan)
