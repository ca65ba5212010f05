"""The collectors on one database. Each analyses its share of the replicas, and the oldest checks for alerts.

Two may disagree for a moment. That repeats some work, which does no harm.
"""

import secrets

from tailgauge.store import collectors
from tailgauge.store.analysis_queue import Share
from tailgauge.store.collectors import Collector
from tailgauge.store.database import Database


class Crew:
    def __init__(self, database: Database) -> None:
        self._database, self._id = database, secrets.token_hex(8)
        self._seen: tuple[Share, list[Collector]] = (Share(0, 1), [])

    @property
    def share(self) -> Share:
        return self._seen[0]

    @property
    def others(self) -> list[Collector]:
        return self._seen[1]

    @property
    def leads(self) -> bool:
        return self.share.place == 0

    def check_in(self, analysed_until_us: int, stored_us: int | None) -> None:
        with self._database.transaction() as connection:
            alive = collectors.check_in(
                connection, Collector(self._id, analysed_until_us, stored_us), collectors.GONE_AFTER_US
            )
        place = [one.id for one in alive].index(self._id)
        self._seen = Share(place, len(alive)), alive[:place] + alive[place + 1 :]

    def leave(self) -> None:
        with self._database.transaction() as connection:
            collectors.check_out(connection, self._id)
