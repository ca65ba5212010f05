"""A bounded queue on disk. What it has taken outlives a collector outage and the agent itself."""

import gzip
import logging
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.loss_reports import LossKey, build_loss_report
from tailgauge_agent.private_files import make_private, open_private

log = logging.getLogger(__name__)

Kind = Literal["traces", "samples"]

_SCHEMA = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = 4194304;
    CREATE TABLE IF NOT EXISTS entries (
        id INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT NOT NULL, items INTEGER NOT NULL, body BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS entries_by_kind ON entries (kind, id);
    CREATE TABLE IF NOT EXISTS dropped (
        kind TEXT, reason TEXT, items INTEGER NOT NULL, PRIMARY KEY (kind, reason));
    CREATE TABLE IF NOT EXISTS losses (
        resource BLOB, minute INTEGER, requests INTEGER NOT NULL, PRIMARY KEY (resource, minute));
"""
_COLUMNS = "id, kind, items, body"
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_MAX_LOSSES_IN_A_REPORT = 500


def packed(body: bytes) -> bytes:
    return gzip.compress(body, 1)


class Entry(NamedTuple):
    id: int
    kind: Kind
    items: int  # Spans or samples.
    body: bytes  # Gzipped, as it is sent.


class Spool:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self.arrived = threading.Event()
        self._path = path
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._losses: dict[LossKey, int] = {}  # Those not yet reported. On a full disk they are only here.
        with self._guard():
            try:
                self._open()
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode not in _DAMAGED:
                    raise
                self._start_anew(error)

    def put(self, kind: Kind, items: int, body: bytes) -> None:
        """When full, old samples make room. Spans never do, since their sender was told they are safe."""
        with self._guard():
            while self.size_bytes + len(body) > self._max_bytes or not self._insert(kind, items, body):
                query = f"SELECT {_COLUMNS} FROM entries WHERE kind = 'samples' ORDER BY id LIMIT 1"
                if len(body) > self._max_bytes or (oldest := self._db.execute(query).fetchone()) is None:
                    self._count(kind, "spool_full", items)
                    if kind == "samples":
                        return
                    raise UnavailableError("the spool or its disk is full, and holds only spans")
                self._delete(Entry(*oldest), "spool_full")
        self.arrived.set()

    def record_losses(self, losses: Mapping[LossKey, int]) -> None:
        """Adds requests whose spans will never be sent. A full spool has room for these counts."""
        with self._lock:
            for key, count in losses.items():
                self._losses[key] = self._losses.get(key, 0) + count
            rows = [(*key, self._losses[key]) for key in losses]
            with suppress(sqlite3.Error), self._db:
                self._db.executemany("INSERT OR REPLACE INTO losses VALUES (?, ?, ?)", rows)
        self.arrived.set()

    def queue_loss_report(self) -> None:
        """Turns recorded losses into a batch for the collector, in one transaction so none counts twice."""
        with self._guard():
            if not self._losses:
                return
            losses = dict(list(self._losses.items())[:_MAX_LOSSES_IN_A_REPORT])
            body = packed(build_loss_report(losses).SerializeToString())
            try:
                with self._db:
                    self._db.executemany("DELETE FROM losses WHERE resource = ? AND minute = ?", losses)
                    self._db.execute(
                        "INSERT INTO entries (kind, items, body) VALUES ('traces', 0, ?)", [body]
                    )
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                    raise
                return  # Sending will make room.
            self.size_bytes += len(body)
            self._losses = {key: count for key, count in self._losses.items() if key not in losses}

    def count_spans(self) -> int:
        query = "SELECT coalesce(sum(items), 0) FROM entries WHERE kind = 'traces'"
        with self._guard():
            return int(self._db.execute(query).fetchone()[0])

    def oldest(self) -> Entry | None:
        with self._guard():
            row = self._db.execute(f"SELECT {_COLUMNS} FROM entries ORDER BY id LIMIT 1").fetchone()
        return Entry(*row) if row else None

    def spans_from(self, first: Entry, max_bytes: int) -> list[Entry]:
        """`first`, and as many of the batches of spans behind it as fit."""
        query = f"SELECT {_COLUMNS} FROM entries WHERE kind = 'traces' AND id > ? ORDER BY id"
        entries, size_bytes = [first], len(first.body)
        with self._guard(), closing(self._db.execute(query, (first.id,))) as rows:
            for entry in map(Entry._make, rows):
                if (size_bytes := size_bytes + len(entry.body)) > max_bytes:
                    break
                entries.append(entry)
        return entries

    def remove_sent(self, entries: Sequence[Entry]) -> None:
        query = "DELETE FROM entries WHERE id = ?"
        with self._guard():
            with self._db:
                freed = sum(self._db.execute(query, (one.id,)).rowcount * len(one.body) for one in entries)
            self.size_bytes -= freed

    def remove(self, entry: Entry, dropped_because: str | None = None) -> None:
        with self._guard():
            self._delete(entry, dropped_because)

    def close(self) -> None:
        with self._guard():
            self._db.close()

    def _open(self) -> None:
        self._keep_files_private()
        self._db = sqlite3.connect(self._path, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self.size_bytes: int = self._db.execute(
            "SELECT coalesce(sum(length(body)), 0) FROM entries"
        ).fetchone()[0]
        # By kind and reason. It is stored, so a restart does not hide a loss.
        self.dropped = {
            (kind, reason): items for kind, reason, items in self._db.execute("SELECT * FROM dropped")
        }
        for resource, minute, requests in self._db.execute("SELECT * FROM losses"):
            self._losses[LossKey(resource, minute)] = requests

    def _keep_files_private(self) -> None:
        """SQLite gives a new log the mode of its database. Files that are already there keep their own."""
        try:
            open_private(self._path).close()
            for path in (f"{self._path}-wal", f"{self._path}-shm", self._path.with_suffix(".damaged")):
                make_private(Path(path))
        except OSError as error:
            raise UnavailableError(
                f"cannot use {error.filename} and keep other users from reading it: {error.strerror}"
            ) from None

    def _start_anew(self, error: sqlite3.Error) -> None:
        """A damaged file must not keep a node dark. It is kept, as what it holds may be saved by hand."""
        self._db.close()
        aside = self._path.replace(self._path.with_suffix(".damaged"))
        log.error("the spool is damaged (%s); it is now %s, and a new one is begun", error, aside)
        self._open()

    def _insert(self, kind: Kind, items: int, body: bytes) -> bool:
        """False if the disk is full."""
        # Waiting for the disk is worth it only for what will be acknowledged.
        self._db.execute(f"PRAGMA synchronous = {'FULL' if kind == 'traces' else 'NORMAL'}")
        try:
            with self._db:
                self._db.execute(
                    "INSERT INTO entries (kind, items, body) VALUES (?, ?, ?)", (kind, items, body)
                )
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # Even deleting needs room in the log.
            return False
        finally:
            self._db.execute("PRAGMA synchronous = NORMAL")
        self.size_bytes += len(body)
        return True

    def _delete(self, entry: Entry, dropped_because: str | None) -> None:
        with self._db:
            deleted = self._db.execute("DELETE FROM entries WHERE id = ?", (entry.id,)).rowcount
        self.size_bytes -= deleted * len(entry.body)
        if deleted and dropped_because:
            self._count(entry.kind, dropped_because, entry.items)

    def _count(self, kind: Kind, reason: str, items: int) -> None:
        total = self.dropped.get((kind, reason), 0) + items
        self.dropped = self.dropped | {(kind, reason): total}
        with suppress(sqlite3.OperationalError), self._db:  # On a full disk it is counted in memory.
            self._db.execute("INSERT OR REPLACE INTO dropped VALUES (?, ?, ?)", (kind, reason, total))

    @contextmanager
    def _guard(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                if getattr(error, "sqlite_errorcode", None) in _DAMAGED:
                    self._start_anew(error)
                raise UnavailableError(f"cannot use the spool {self._path}: {error}") from None
