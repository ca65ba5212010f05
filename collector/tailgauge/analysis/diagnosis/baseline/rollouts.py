"""Finds a deployment's rollouts, from the labels of its engines and the comparisons of its replicas.

The labels show a rollout as soon as an engine has been replaced. How fast the new setup is follows minutes
later, from each replica's `Redeploy`.
"""

import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailgauge.analysis.diagnosis.baseline.comparison import MAX_REPLACEMENT_US, describe_comparison
from tailgauge.model.diagnosis.baselines import Redeploy
from tailgauge.model.diagnosis.rollouts import EngineRecord, Rollout
from tailgauge.model.diagnosis.setups import ReplicaSetup, summarize_changes
from tailgauge.model.telemetry.replicas import Replica, make_engine_replica
from tailgauge.model.telemetry.samples import Series
from tailgauge.model.times import MINUTE_US, TimeRange, to_datetime, to_unix_us
from tailgauge_agent.shared.protocol import DEFAULT_DEPLOYMENT

# Two scrapes of a slow Prometheus. Times that are closer than this are taken for the same.
_TOLERANCE_US = 2 * MINUTE_US


class _Run(NamedTuple):
    """One engine, from its start to its end."""

    replica: Replica
    setup: ReplicaSetup
    time_range: TimeRange


@dataclass(eq=False)
class _Change:
    """What is known of one rollout so far."""

    changes: list[str]
    starts_us_by_replica: dict[str, int]
    replacements: list[tuple[_Run, _Run]] = field(default_factory=list)  # Each is the old run and the new.
    redeploys: list[Redeploy] = field(default_factory=list)

    def leads_between(self, old: _Run, new: _Run) -> bool:
        """Whether it is from the setup of the old run to that of the new."""
        first_old, first_new = self.replacements[0]
        return not first_old.setup.differs_from(old.setup) and not first_new.setup.differs_from(new.setup)

    def is_under_way(self, time_us: int) -> bool:
        starts_us = self.starts_us_by_replica.values()
        return min(starts_us) - _TOLERANCE_US <= time_us <= max(starts_us) + MAX_REPLACEMENT_US


def list_engine_records(all_series: Iterable[Series]) -> list[EngineRecord]:
    """Return what `find_rollouts` needs of the engines among these series."""
    return [
        EngineRecord(series.key.node, series.labels, series.time_range)
        for series in all_series
        if series.key.scope == "engine" and len(series.samples)
    ]


def find_rollouts(engines: Iterable[EngineRecord], redeploys: Iterable[Redeploy]) -> list[Rollout]:
    """Return the rollouts of all deployments, the oldest first.

    A redeploy that no engine's labels show, such as a move to other GPUs, makes a rollout too.
    """
    runs_by_deployment: dict[tuple[str, bool], list[_Run]] = {}
    for node, labels, time_range in engines:
        replica = make_engine_replica(node, labels)
        run = _Run(replica, ReplicaSetup.from_labels(labels), time_range)
        runs_by_deployment.setdefault((replica.deployment, replica.simulated), []).append(run)
    changes_by_deployment = {
        deployment: _find_changes(_merge_repeated_runs(runs))
        for deployment, runs in runs_by_deployment.items()
    }
    for redeploy in sorted(redeploys, key=lambda redeploy: redeploy.at):
        _add_redeploy(
            changes_by_deployment.setdefault((redeploy.deployment, redeploy.simulated), []), redeploy
        )
    rollouts = [
        _build_rollout(change, *deployment)
        for deployment, changes in changes_by_deployment.items()
        for change in changes
    ]
    return sorted(rollouts, key=lambda rollout: (rollout.at, rollout.deployment))


def _merge_repeated_runs(runs: Sequence[_Run]) -> list[_Run]:
    """Return the runs by their start, with one for an engine that has several ranks or two origins.

    The agent's labels win, and a Prometheus adds the image.
    """
    runs_by_place: dict[str | None, list[_Run]] = {}
    for run in sorted(runs, key=lambda run: run.setup.origin is not None):
        known_runs = runs_by_place.setdefault(run.replica.pod or run.replica.node, [])
        for position, known in enumerate(known_runs):
            is_same_engine = (
                abs(known.time_range.start_us - run.time_range.start_us) <= _TOLERANCE_US
                and known.time_range.overlaps(run.time_range)
                and (known.replica == run.replica or known.setup.origin != run.setup.origin)
                and not known.setup.differs_from(run.setup)
            )
            if is_same_engine:
                end_us = max(known.time_range.end_us, run.time_range.end_us)
                setup = known.setup.fill_unknowns_from(run.setup)
                known_runs[position] = _Run(
                    known.replica, setup, TimeRange(known.time_range.start_us, end_us)
                )
                break
        else:
            known_runs.append(run)
    merged_runs = [run for known_runs in runs_by_place.values() for run in known_runs]
    return sorted(merged_runs, key=lambda run: (run.time_range, run.replica.label))


def _find_changes(runs: Sequence[_Run]) -> list[_Change]:
    """Group the runs that replaced one with another setup, by the two setups and by time."""
    changes: list[_Change] = []
    for old, new in _pair_runs(runs):
        if not new.setup.differs_from(old.setup):
            continue
        start_us = new.time_range.start_us
        change = next((change for change in reversed(changes) if change.leads_between(old, new)), None)
        # Going back to the earlier setup ends a rollout, so a second attempt is another one.
        if change is None or not change.is_under_way(start_us) or _is_reverted(change, changes):
            change = _Change(new.setup.list_changes_from(old.setup), {})
            changes.append(change)
        change.starts_us_by_replica.setdefault(new.replica.label, start_us)
        change.replacements.append((old, new))
    return [change for change in changes if not _is_scaling(change, runs)]


def _is_reverted(change: _Change, changes: Sequence[_Change]) -> bool:
    """Whether a later change has replaced any of the engines that this one started."""
    new_runs = [new for _, new in change.replacements]
    return any(
        old in new_runs for later in changes[changes.index(change) + 1 :] for old, _ in later.replacements
    )


def _pair_runs(runs: Sequence[_Run]) -> list[tuple[_Run, _Run]]:
    """Return each run that has ended with the run that took its place, in the order of the new runs.

    A replica's next run comes first. A new pod takes the place of one that ended about when it started, and
    in a rolling update that is a little later.
    """
    last_end_us = max(run.time_range.end_us for run in runs)
    predecessors: dict[int, int] = {}  # Both are positions in `runs`.
    latest_by_replica: dict[Replica, int] = {}
    for position, run in enumerate(runs):
        if run.replica in latest_by_replica:
            earlier = runs[latest_by_replica[run.replica]]
            if earlier.time_range.end_us <= run.time_range.start_us + _TOLERANCE_US:
                predecessors[position] = latest_by_replica[run.replica]
        latest_by_replica[run.replica] = position

    def get_end_us(position: int) -> int:
        return runs[position].time_range.end_us

    unpaired = sorted(set(range(len(runs))).difference(predecessors.values()), key=get_end_us)
    unpaired = [position for position in unpaired if get_end_us(position) < last_end_us - _TOLERANCE_US]
    served_until_us = 0
    for position, run in enumerate(runs):
        start_us = run.time_range.start_us
        # After a time without any engine, the last ones to have run are those that are replaced.
        earliest_us = min(start_us, served_until_us) - MAX_REPLACEMENT_US
        served_until_us = max(served_until_us, run.time_range.end_us)
        if position in predecessors:
            continue
        first = bisect_left(unpaired, earliest_us, key=get_end_us)
        last = bisect_right(unpaired, start_us + MAX_REPLACEMENT_US, key=get_end_us)
        candidates = [candidate for candidate in unpaired[first:last] if _may_replace(run, runs[candidate])]
        if candidates:
            predecessors[position] = min(candidates, key=lambda other: _rank_predecessor(runs[other], run))
            unpaired.remove(predecessors[position])
    return [(runs[predecessors[position]], runs[position]) for position in sorted(predecessors)]


def _may_replace(new: _Run, old: _Run) -> bool:
    # The replicas of an unnamed deployment could be anything, so only those of one place are related.
    if new.replica.deployment.startswith(DEFAULT_DEPLOYMENT) and new.replica.label != old.replica.label:
        return False
    if old.time_range.start_us > new.time_range.start_us - _TOLERANCE_US:
        return False
    # One with the same setup that is still running is a sibling. It may be due for the next rollout.
    return (
        new.setup.differs_from(old.setup) or old.time_range.end_us <= new.time_range.start_us + _TOLERANCE_US
    )


def _rank_predecessor(old: _Run, new: _Run) -> tuple[bool, int]:
    return old.setup.origin != new.setup.origin, abs(old.time_range.end_us - new.time_range.start_us)


def _is_scaling(change: _Change, runs: Sequence[_Run]) -> bool:
    """Whether both setups ran side by side before and after, so that one only grew as the other shrank."""
    if any(old.replica == new.replica for old, new in change.replacements):
        return False
    old, new = change.replacements[0]

    def was_running(setup: ReplicaSetup, time_us: int) -> bool:
        return any(
            run.time_range.start_us <= time_us <= run.time_range.end_us and not run.setup.differs_from(setup)
            for run in runs
        )

    last_end_us = max(replaced.time_range.end_us for replaced, _ in change.replacements)
    before_us = new.time_range.start_us - _TOLERANCE_US
    return was_running(new.setup, before_us) and was_running(old.setup, last_end_us + _TOLERANCE_US)


def _add_redeploy(changes: list[_Change], redeploy: Redeploy) -> None:
    """Add a replica's comparison to the rollout that it belongs to, or else begin one with it."""
    at_us = to_unix_us(redeploy.at)
    matches = [
        change
        for change in changes
        if change.is_under_way(at_us)
        and (change.changes == redeploy.changes or _is_same_start(change, redeploy))
    ]
    if not matches:
        matches = [_Change(redeploy.changes, {})]
        changes += matches
    matches[-1].starts_us_by_replica.setdefault(redeploy.replica, at_us)
    matches[-1].redeploys.append(redeploy)


def _is_same_start(change: _Change, redeploy: Redeploy) -> bool:
    """Whether the redeploy's baseline began during one of the runs that the change started."""
    at_us = to_unix_us(redeploy.at)
    return any(
        new.replica.label == redeploy.replica
        and new.time_range.start_us - _TOLERANCE_US <= at_us < new.time_range.end_us
        for _, new in change.replacements
    )


def _build_rollout(change: _Change, deployment: str, simulated: bool) -> Rollout:
    redeploys = sorted(change.redeploys, key=lambda redeploy: redeploy.tpot_ratio)
    slower_count = sum(redeploy.regression for redeploy in redeploys)
    is_regression = 2 * slower_count > len(redeploys)
    typical = redeploys[(len(redeploys) - 1) // 2] if redeploys else None
    ttft_ratios = [redeploy.ttft_ratio for redeploy in redeploys if redeploy.ttft_ratio is not None]
    ttft_ratio = statistics.median_low(ttft_ratios) if ttft_ratios else None

    if typical is None:
        summary = (
            f"A rollout ({summarize_changes(change.changes)}) has not been compared with what ran before."
            " That takes a few minutes of undisturbed traffic, at a load that both setups have seen."
        )
    else:
        summary = describe_comparison(change.changes, is_regression, typical.tpot_ratio, ttft_ratio)
        if len(redeploys) > 1 and slower_count:
            summary += f" Of {len(redeploys)} compared replicas, {slower_count} became slower."
    starts_us = change.starts_us_by_replica.values()
    return Rollout(
        deployment=deployment,
        at=to_datetime(min(starts_us)),
        last_at=to_datetime(max(starts_us)),
        changes=change.changes,
        replicas=list(change.starts_us_by_replica),
        compared_replicas=len(redeploys),
        tpot_ratio=typical.tpot_ratio if typical else None,
        tpot_ratio_interval=typical.tpot_ratio_interval if typical else None,
        ttft_ratio=ttft_ratio,
        regression=is_regression,
        summary=summary,
        simulated=simulated,
    )
