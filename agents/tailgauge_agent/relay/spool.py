"""A bounded queue on disk. What it has taken outlives a collector outage and the agent itself."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from tailgauge_agent.errors import UnavailableError

MAX_SPOOL_BYTES = 256 * 2**20

Kind = Literal["traces", "samples"]


class Entry(NamedTuple):
    id: int
    kind: Kind
    body: bytes  # Gzipped, as it is sent.


class Spool:
    def __init__(self, path: Path, max_bytes: int = MAX_SPOOL_BYTES) -> None:
        self.arrived = threading.Event()
        self.evicted_batches = 0
        self._path = path
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        with self._guard():
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.executescript("""
                PRAGMA journal_mode = WAL;
                CREATE TABLE IF NOT EXISTS entries (
                    id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL, body BLOB NOT NULL);
                CREATE INDEX IF NOT EXISTS entries_by_kind ON entries (kind, id);
            """)
            self.size_bytes: int = self._db.execute(
                "SELECT coalesce(sum(length(body)), 0) FROM entries"
            ).fetchone()[0]

    def put(self, kind: Kind, body: bytes) -> None:
        """When full, old samples make room. Spans never do, since their sender was told they are safe."""
        with self._guard():
            while self.size_bytes + len(body) > self._max_bytes:
                query = "SELECT id, kind, body FROM entries WHERE kind = 'samples' ORDER BY id LIMIT 1"
                if (oldest := self._db.execute(query).fetchone()) is None:
                    raise UnavailableError(
                        "the agent's spool is full of spans that the collector has not taken"
                    )
                self._delete(Entry(*oldest))
                self.evicted_batches += 1
            with self._db:
                self._db.execute("INSERT INTO entries (kind, body) VALUES (?, ?)", (kind, body))
            self.size_bytes += len(body)
        self.arrived.set()

    def oldest(self) -> Entry | None:
        with self._guard():
            row = self._db.execute("SELECT id, kind, body FROM entries ORDER BY id LIMIT 1").fetchone()
        return Entry(*row) if row else None

    def remove(self, entry: Entry) -> None:
        with self._guard():
            self._delete(entry)

    def close(self) -> None:
        with self._guard():
            self._db.close()

    def _delete(self, entry: Entry) -> None:
        with self._db:
            deleted = self._db.execute("DELETE FROM entries WHERE id = ?", (entry.id,)).rowcount
        self.size_bytes -= deleted * len(entry.body)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                raise UnavailableError(f"the agent cannot use its spool {self._path}: {error}") from None
