"""Ranks the processes that could be the culprit of contention, and finds where one took over from another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tailgauge.analysis.array_math import average_known
from tailgauge.analysis.diagnosis.causes.detector import CauseEvidence
from tailgauge.analysis.diagnosis.replica.counters import NodeCounters
from tailgauge.analysis.diagnosis.replica.node_series import is_from_prometheus
from tailgauge.model.arrays import Floats, Mask
from tailgauge.model.diagnosis.causes import ResponsibleParty
from tailgauge.model.diagnosis.incidents import Culprit
from tailgauge.model.telemetry.samples import Series

# A summary lists possible culprits after these words. Evidence bundles find the names by them.
POSSIBLE_CULPRITS_LEAD = "any of these may be the cause: "

# A job has a turn as the culprit if it leads for this many contended windows in a row.
_MIN_TURN_WINDOWS = 3
# One job took over from another if each used under this share, in the other's turn, of what it used in its
# own.
_MAX_IDLE_USE_RATIO = 1 / 4


@dataclass(frozen=True)
class CulpritCandidate:
    """One foreign job and its use of a resource. A job is a node's processes with one name and pod."""

    culprit: Culprit  # The job's process whose use rose most.
    processes: Sequence[Series]
    node: str
    responsible: ResponsibleParty
    use: Floats  # The job's total, in each window.
    use_during: float  # Its mean in the contended windows.
    baseline_use: float  # Its mean in the quiet windows.

    @property
    def rise(self) -> float:
        return self.use_during - self.baseline_use


def name_culprit(evidence: CauseEvidence, candidate: CulpritCandidate | None) -> CauseEvidence:
    """Return the evidence with the candidate as its culprit, or unchanged if there is no candidate."""
    if candidate is None:
        return evidence
    return replace(evidence, culprit=candidate.culprit, responsible=candidate.responsible)


def rank_candidates(
    counters: NodeCounters,
    processes: Iterable[Series],
    metric: str,
    contended_windows: Mask,
    quiet_windows: Mask,
) -> list[CulpritCandidate]:
    """Group processes into jobs, and list first the job whose metric rose most from the quiet windows."""
    jobs: dict[tuple[str | None, ...], list[Series]] = {}
    for process in processes:
        labels = process.labels
        job_key = (
            process.key.node,
            labels.get("name", process.key.id),
            labels.get("pod"),
            labels.get("deployment"),
        )
        jobs.setdefault(job_key, []).append(process)

    candidates = []
    for workers in jobs.values():
        # An agent reports every process that is active, so a process without a sample was idle.
        worker_uses = [np.nan_to_num(counters.read_use(worker, metric)) for worker in workers]
        baseline_uses = [float(np.nan_to_num(average_known(use[quiet_windows]))) for use in worker_uses]
        rises = [
            use[contended_windows].mean() - baseline_use
            for use, baseline_use in zip(worker_uses, baseline_uses, strict=True)
        ]
        leader = workers[int(np.argmax(rises))]
        job_use = np.sum(worker_uses, axis=0)
        candidate = CulpritCandidate(
            culprit=_to_culprit(leader),
            processes=workers,
            node=leader.key.node,
            responsible=_infer_responsible_party(leader, counters),
            use=job_use,
            use_during=float(job_use[contended_windows].mean()),
            baseline_use=sum(baseline_uses),
        )
        candidates.append(candidate)
    return sorted(candidates, key=lambda candidate: -candidate.rise)


def split_at_handovers(
    run: slice, contended_windows: Mask, candidates: Sequence[CulpritCandidate]
) -> list[slice]:
    """Cut a run wherever one job stopped and another took over, so that each gets a separate incident."""
    if len(candidates) < 2:
        return [run]
    rises = np.array([candidate.use - candidate.baseline_use for candidate in candidates])
    windows = np.flatnonzero(contended_windows)
    leaders = rises[:, windows].argmax(axis=0)
    changes_of_leader = np.flatnonzero(np.diff(leaders)) + 1
    # Each turn is an array of positions in `windows` and `leaders`.
    turns = [
        turn
        for turn in np.split(np.arange(len(windows)), changes_of_leader)
        if len(turn) >= _MIN_TURN_WINDOWS
    ]
    cuts = []
    for old_turn, new_turn in pairwise(turns):
        old_job = rises[leaders[old_turn[0]]]
        new_job = rises[leaders[new_turn[0]]]
        before = windows[old_turn]
        after = windows[new_turn]
        has_old_job_stopped = old_job[after].mean() < _MAX_IDLE_USE_RATIO * old_job[before].mean()
        has_new_job_started = new_job[before].mean() < _MAX_IDLE_USE_RATIO * new_job[after].mean()
        if has_old_job_stopped and has_new_job_started:
            cuts.append(int(after[0]))
    return [slice(start, stop) for start, stop in pairwise([run.start, *cuts, run.stop])]


def get_pid(process: Series) -> str:
    """Return a process's pid: from its label, or else from its series id, which is "pid:start time"."""
    return process.labels.get("pid", process.key.id.partition(":")[0])


def _to_culprit(process: Series) -> Culprit:
    labels = process.labels
    return Culprit(
        pid=None if is_from_prometheus(process) else get_pid(process),  # Prometheus knows only containers.
        name=labels.get("name"),
        pod=labels.get("pod"),
        deployment=labels.get("deployment"),
    )


def _infer_responsible_party(process: Series, counters: NodeCounters) -> ResponsibleParty:
    """A process is ours if it shares the replica's namespace or, outside Kubernetes, is a monitored engine.

    In a shared cluster, an engine in another namespace belongs to another team.
    """
    namespace = process.labels.get("namespace")
    replica_namespaces = {series.labels.get("namespace") for series in counters.replica_processes} - {None}
    is_ours = namespace in replica_namespaces or (process.labels.get("deployment") and not namespace)
    return ResponsibleParty.US if is_ours else ResponsibleParty.UNKNOWN
