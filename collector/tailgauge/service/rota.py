"""The order in which replicas are analysed. It matters once there is no time for all in one pass."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, zip_longest

from tailgauge.analysis.triage import Glance, Triage
from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Incident
from tailgauge.model.times import HOUR_US, MINUTE_US, SECOND_US, to_unix_us
from tailgauge.store.analysis_queue import Job

_AGAIN_US = 4 * SECOND_US  # How soon a replica that looks odd is analysed again,
_FOLLOW_US = 20 * SECOND_US  # and one with an open incident.
_YOUNG_US = MINUTE_US  # For so long, a few more seconds of data may well give an incident its cause.


class Rota:
    def __init__(self) -> None:
        self._served_us: dict[int, int] = {}
        self._triage = Triage()

    def served(self, replica_ids: Iterable[int], now_us: int) -> None:
        self._served_us = {key: at_us for key, at_us in self._served_us.items() if at_us > now_us - HOUR_US}
        self._served_us |= dict.fromkeys(replica_ids, now_us)

    def in_order(
        self,
        jobs: Sequence[Job],
        settled: Collection[int],
        glances: Mapping[int, Glance] | None,
        in_trouble: Mapping[int, Sequence[Incident]],
        now_us: int,
    ) -> list[Job]:
        """A replica's newest data comes first, unless its normal has yet to be learned from its oldest."""
        jobs = sorted(jobs, key=lambda job: job.span)
        urgent = {job.replica_id: job for job in reversed(jobs)}
        urgent |= {job.replica_id: job for job in jobs if job.replica_id in settled}
        backlog = [job for job in jobs if urgent[job.replica_id] != job]
        rested_us = {key: now_us - self._served_us.get(key, 0) for key in urgent}
        by_rest = sorted(urgent, key=lambda key: -rested_us[key])
        odd = {} if glances is None else self._triage.odd_ones(urgent, glances)
        odd = {key: oddness for key, oddness in odd.items() if key not in in_trouble}
        odd |= {key: math.inf for key in by_rest if _awaits_a_cause(in_trouble.get(key, ()), now_us)}
        new = sorted((key for key in odd if rested_us[key] > _AGAIN_US), key=lambda key: -odd[key])
        known = [key for key in by_rest if key in in_trouble and rested_us[key] > _FOLLOW_US]
        # In turns, so that no number of odd ones can keep the others waiting for ever.
        turns = chain.from_iterable(zip_longest(new, known, by_rest))
        return [urgent[key] for key in dict.fromkeys(turns) if key is not None] + backlog


def _awaits_a_cause(incidents: Iterable[Incident], now_us: int) -> bool:
    return any(
        one.cause == Cause.UNEXPLAINED and now_us - to_unix_us(one.start) < _YOUNG_US for one in incidents
    )
