"""Decides in which order replicas are analyzed. That matters once there is no time for all in one pass."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, zip_longest

from tailgauge.analysis.diagnosis.triage import Triage, TriageSample
from tailgauge.model.diagnosis.causes import Cause
from tailgauge.model.diagnosis.incidents import Incident
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, to_unix_us
from tailgauge.store.diagnosis.analysis_queue import RECENT_DATA_US, AnalysisJob

# A replica can jump the queue this soon after its last analysis: if it looks unusual, or if it has an
# incident.
_OUTLIER_INTERVAL_US = 4 * SECOND_US
_OPEN_INCIDENT_INTERVAL_US = 20 * SECOND_US
# While an unexplained incident is younger than this, a few more seconds of data may well reveal its cause.
_MAX_AWAITING_CAUSE_US = MINUTE_US
# A replica that has not been analyzed for this long is forgotten, and so counts as having waited longest.
_HISTORY_US = HOUR_US


class AnalysisScheduler:
    """Remembers when each replica was last analyzed, and orders jobs so that the urgent ones come first."""

    def __init__(self) -> None:
        self._last_analyzed_us: dict[int, int] = {}
        self._triage = Triage()

    def record_analyzed(self, replica_ids: Iterable[int], now_us: int) -> None:
        self._last_analyzed_us = {
            replica_id: time_us
            for replica_id, time_us in self._last_analyzed_us.items()
            if time_us > now_us - _HISTORY_US
        }
        self._last_analyzed_us |= dict.fromkeys(replica_ids, now_us)

    def order_jobs(
        self,
        jobs: Sequence[AnalysisJob],
        settled_ids: Collection[int],
        triage_samples: Mapping[int, TriageSample] | None,
        open_incidents: Mapping[int, Sequence[Incident]],
        now_us: int,
    ) -> list[AnalysisJob]:
        """Return the jobs in the order in which to do them: one for each replica, and then the backlog.

        A replica's first job is its newest, if its id is among those with a settled baseline. Otherwise it is
        its oldest, from which the baseline has to be learned. The mappings are by replica id.
        """
        oldest_first = sorted(jobs, key=lambda job: job.time_range)
        first_jobs = {job.replica_id: job for job in reversed(oldest_first)}
        first_jobs |= {job.replica_id: job for job in oldest_first if job.replica_id in settled_ids}
        backlog = [job for job in oldest_first if job != first_jobs[job.replica_id]]
        # Alerts depend on the recent past, and not on imported history.
        recent_us = now_us - RECENT_DATA_US
        backlog.sort(
            key=lambda job: not (job.replica_id in settled_ids and job.time_range.end_us > recent_us)
        )
        replica_ids = self._order_replicas(list(first_jobs), triage_samples, open_incidents, now_us)
        return [first_jobs[replica_id] for replica_id in replica_ids] + backlog

    def _order_replicas(
        self,
        replica_ids: Sequence[int],
        triage_samples: Mapping[int, TriageSample] | None,
        open_incidents: Mapping[int, Sequence[Incident]],
        now_us: int,
    ) -> list[int]:
        """Interleave three queues: outliers, replicas with an open incident, and all by their time waiting.

        They take turns, so that no number of urgent replicas can keep the others waiting forever.
        """
        waited_us = {
            replica_id: now_us - self._last_analyzed_us.get(replica_id, 0) for replica_id in replica_ids
        }
        longest_waiting = sorted(replica_ids, key=lambda replica_id: -waited_us[replica_id])

        scores = {} if triage_samples is None else self._triage.score_outliers(replica_ids, triage_samples)
        scores = {
            replica_id: score for replica_id, score in scores.items() if replica_id not in open_incidents
        }
        for replica_id in longest_waiting:
            if _is_awaiting_cause(open_incidents.get(replica_id, ()), now_us):
                scores[replica_id] = math.inf
        outliers = [replica_id for replica_id in scores if waited_us[replica_id] > _OUTLIER_INTERVAL_US]
        outliers.sort(key=lambda replica_id: -scores[replica_id])

        with_incident = [
            replica_id
            for replica_id in longest_waiting
            if replica_id in open_incidents and waited_us[replica_id] > _OPEN_INCIDENT_INTERVAL_US
        ]
        turns = chain.from_iterable(zip_longest(outliers, with_incident, longest_waiting))
        return [replica_id for replica_id in dict.fromkeys(turns) if replica_id is not None]


def _is_awaiting_cause(incidents: Iterable[Incident], now_us: int) -> bool:
    return any(
        incident.cause is Cause.UNEXPLAINED and now_us - to_unix_us(incident.start) < _MAX_AWAITING_CAUSE_US
        for incident in incidents
    )
