"""Backups, through Postgres's own `pg_dump` and `pg_restore`."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from psycopg.conninfo import make_conninfo

from tailgauge.children import start_child, stop_child
from tailgauge.store.binaries import find_binaries
from tailgauge.store.collectors import is_any_running
from tailgauge.store.database import Database, check_own_session
from tailgauge.store.restored_access import MARKER_TABLE, finish_restore, mark_restore
from tailgauge.store.schema import migrate
from tailgauge_agent.errors import TailgaugeError

_VERSION_TABLE = "tailgauge_version"
_MAGIC = b"PGDMP"
_NEWER_MAJORS = 10
_NO_EXTENSIONS = "--extension=plpgsql"  # So that a backup from Citus restores without it.
_NO_MARKER = f"--exclude-table=*.{MARKER_TABLE}"
_PORTABLE = ("--no-owner", "--no-privileges", "--no-comments", "--no-tablespaces")


def back_up(url: str, path: Path) -> None:
    """One snapshot, so ingest can go on. The file appears only when it is whole."""
    check_target(path)
    major, is_ours = _inspect(url)
    if not is_ours:
        raise TailgaugeError("this database holds nothing of tailgauge's; check --data-dir or --database-url")
    _check_consistency(url)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tailgauge-backup-") as folder:
            (partial := Path(folder, "partial").absolute()).touch(0o600)
            _run(
                "pg_dump",
                major,
                url,
                ["--format=custom", "--compress=1", _NO_EXTENSIONS, _NO_MARKER, f"--file={partial}"],
            )
            _check_consistency(url)
            check_target(path)
            partial.rename(path)
    except OSError as error:
        raise TailgaugeError(f"cannot write {path}: {error.strerror}") from None


def restore(url: str, path: Path) -> None:
    """Restore in one transaction, migrate to this release, and withdraw the backup's tokens and sessions."""
    major, is_ours = _inspect(url)
    if is_ours:
        raise TailgaugeError(
            "this database has tailgauge's tables already, and restoring never overwrites;"
            " give a new --data-dir, or the --database-url of an empty database"
        )
    check_backup(path)
    if f" {_VERSION_TABLE} ".encode() not in _run(
        "pg_restore", major, None, ["--list", str(path.absolute())]
    ):
        raise TailgaugeError(f"{path} is a backup, but not of tailgauge")
    with closing(Database(url)) as database:
        mark_restore(database)
        _run("pg_restore", major, url, ["--single-transaction", *_PORTABLE, str(path.absolute())])
        migrate(database)
        finish_restore(database)
        with database.transaction() as connection:
            connection.exec_driver_sql("ANALYZE")  # A dump has no statistics.


def check_target(path: Path) -> None:
    if os.path.lexists(path):
        raise TailgaugeError(f"{path} exists already; choose another name")


def check_backup(path: Path) -> None:
    try:
        with path.open("rb") as file:
            is_dump = file.read(len(_MAGIC)) == _MAGIC
    except OSError as error:
        raise TailgaugeError(f"cannot read {path}: {error.strerror}") from None
    if not is_dump:
        raise TailgaugeError(f"{path} is not a file that `tailgauge backup` wrote")


def _check_consistency(url: str) -> None:
    """Refuse distributed tables that a collector may be writing to."""
    with closing(Database(url)) as database, database.transaction() as connection:
        if _is_distributed(connection) and is_any_running(connection):
            raise TailgaugeError(
                "Citus has no snapshot across its workers, so a backup made while a collector runs would lose"
                " or repeat requests; stop the collectors first, and agents will spool meanwhile"
            )


def _is_distributed(connection: sa.Connection) -> bool:
    """Whether `tailgauge distribute` has moved the first of its tables."""
    if not connection.scalar(sa.select(sa.func.to_regclass("pg_dist_partition"))):
        return False
    moved = "SELECT EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = 'replicas'::regclass)"
    return bool(connection.exec_driver_sql(moved).scalar())


def _inspect(url: str) -> tuple[int, bool]:
    """The server's major version, and whether the database has been migrated."""
    check_own_session(url)
    with closing(Database(url)) as database, database.transaction() as connection:
        query = sa.select(sa.func.current_setting("server_version_num"), sa.func.to_regclass(_VERSION_TABLE))
        version, table = connection.execute(query).one()
    return int(version) // 10_000, table is not None


def _run(name: str, major: int, url: str | None, arguments: list[str]) -> bytes:
    command, environment = [_program(name, major), *arguments], dict(os.environ)
    if url:
        parsed = sa.make_url(url)
        settings: dict[str, Any] = parsed.translate_connect_args(username="user", database="dbname") | {
            **parsed.query
        }
        # Every user of the machine can read a process's arguments.
        if password := settings.pop("password", None):
            environment["PGPASSWORD"] = password
        if "sslpassword" in settings:
            raise TailgaugeError(f"{name} would show `sslpassword` to others; put it in a libpq service file")
        command += ["--no-password", f"--dbname={make_conninfo(**settings)}"]
    child = start_child(
        command, signal.SIGTERM, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment
    )
    try:
        output, errors = child.communicate()
    finally:
        stop_child(child, signal.SIGTERM)
    if child.returncode:
        reason = errors.decode(errors="replace").strip().partition("\n")[0].removeprefix(f"{name}: error: ")
        raise TailgaugeError(f"{name} failed: {reason or f'exit status {child.returncode}'}")
    return output


def _program(name: str, major: int) -> str:
    """The oldest that is not older than the server, as a newer one writes what the server may not take."""
    for version in range(major, major + _NEWER_MAJORS):
        with suppress(TailgaugeError):
            if (path := find_binaries(version) / name).exists():
                return str(path)
    if on_path := shutil.which(name):
        return on_path
    raise TailgaugeError(
        f"{name} {major} or later is not on this machine; install Postgres's client programs"
    )
