"""The config in force. The file is read again when it changes, and a bad one leaves the old one standing."""

import logging
from dataclasses import replace
from pathlib import Path

from tailgauge.config.loading import load_config
from tailgauge.model.config import Config
from tailgauge.store.database import Database
from tailgauge.store.retention import load_retention, save_retention
from tailgauge.store.terms import record_terms
from tailgauge_agent.errors import TailgaugeError

log = logging.getLogger(__name__)


class LiveConfig:
    def __init__(self, path: Path | None = None, heartbeat: bool = True) -> None:
        """Without a file, the objectives and the retention on record stay, and nobody is notified."""
        self.path, self._heartbeat = path, heartbeat
        self.problem: str | None = None
        self._last_read = self._in_force = self._contents()
        self.current = self._load(path) if path else Config()

    def record(self, database: Database, now_us: int) -> None:
        if self.path:
            _save(database, self.current, now_us)
        else:
            with database.transaction() as connection:
                record_terms(connection, None, now_us)
            self.follow_retention(database)

    def follow_retention(self, database: Database) -> None:
        """Without a file, it is what another collector has put on record."""
        if not self.path:
            with database.snapshot() as connection:
                days = {**self.current.retention_days, **load_retention(connection)}
            self.current = replace(self.current, retention_days=days)

    def reload(self, database: Database, now_us: int) -> None:
        before, self._last_read = self._last_read, self._contents()
        # An editor that saves in place leaves the file empty for a moment, and that is a valid config.
        if not self.path or before != self._last_read:
            return
        try:
            config = self._load(self.path)  # Every time, as a secret's file may have been rotated.
        except TailgaugeError as error:
            if self.problem != str(error):
                log.error("the config was not reloaded, and the old one stays in force: %s", error)
            self.problem = str(error)
            return
        if self._contents() != before:
            return
        if (config.terms, config.retention_days) != (self.current.terms, self.current.retention_days):
            _save(database, config, now_us)
        if config != self.current or self.problem or before != self._in_force:
            log.info("the config was reloaded; changes to [server] wait for a restart")
        self.current, self.problem, self._in_force = config, None, before

    def _load(self, path: Path) -> Config:
        config = load_config(path)
        return config if self._heartbeat else replace(config, heartbeat=None)

    def _contents(self) -> bytes | None:
        try:
            return self.path.read_bytes() if self.path else None
        except OSError:
            return None


def _save(database: Database, config: Config, now_us: int) -> None:
    with database.transaction() as connection:
        record_terms(connection, config.terms, now_us)
        save_retention(connection, config.retention_days)
