"""Connections, transactions and locks."""

import select
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

import psycopg
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import Insert, insert

from tailgauge.model.names import stable_id
from tailgauge.store.partitions import Partitions
from tailgauge.store.turns import YieldingConnection
from tailgauge_agent.errors import TailgaugeError, UnavailableError

# An exporter has 10 s for all its tries, so a refusal has to come well inside that.
_WAIT_SECONDS = 4
# A collector whose machine has died says no goodbye, and its locks would stop the others for hours.
_ABANDONED_SECONDS = 60
_POOLER_CHECKS = 5  # A busy pooler can give two clients different sessions a few times by chance.
_USUAL = "READ COMMITTED"
# Each transaction sets what it relies on, as the server, database or role may be configured otherwise.
# Nothing is set for the session, which a pooler such as PgBouncer shares with other clients.
_TRANSACTION_SETTINGS = "; ".join(
    f"SET LOCAL {setting}"
    for setting in (
        # Citus commits on its workers, which must not answer before their disks do either.
        "citus.propagate_set_commands = 'local'",
        "synchronous_commit = on",
        "extra_float_digits = 1",  # Below 1, floats are sent rounded.
        "citus.propagate_set_commands = 'none'",
        "DateStyle = 'ISO, YMD'",
        "IntervalStyle = postgres",
        "TimeZone = 'UTC'",
        "search_path = DEFAULT",  # pg_dump leaves it empty on a pooled connection.
        f"lock_timeout = '{_WAIT_SECONDS}s'",
    )
)
_URL_EXAMPLE = "postgresql://user:password@host:5432/tailgauge"


class BadValueError(UnavailableError):
    """The database would not take a value, so trying again will not help."""


class Database:
    def __init__(self, url: str) -> None:
        try:
            parsed = sa.make_url(url)
            if parsed.get_backend_name() not in ("postgresql", "postgres"):
                raise ValueError
            defaults = {"connect_timeout": str(_WAIT_SECONDS), "application_name": "tailgauge"}
            defaults |= {"client_encoding": "utf8"}
            # A server that vanishes must not hold a request for the kernel's quarter of an hour.
            defaults |= {"tcp_user_timeout": "10000", "keepalives_idle": "4", "keepalives_interval": "2"}
            self._engine = sa.create_engine(
                parsed.set(drivername="postgresql+psycopg", query=defaults | dict(parsed.query)),
                isolation_level=_USUAL,
                pool_size=10,
                pool_use_lifo=True,  # Each server process has to fault in the shared pages that it uses.
                pool_timeout=_WAIT_SECONDS,
                hide_parameters=True,
                # A prepared statement lives in the session, so behind a pooler the names would collide.
                connect_args={"prepare_threshold": None},
            )
        except (sa.exc.ArgumentError, ValueError):
            # The URL is not repeated, as it may hold a password.
            raise TailgaugeError(f"the database URL must look like {_URL_EXAMPLE}") from None
        self.url, self._partitions = url, Partitions()
        sa.event.listen(self._engine, "do_connect", _connect)
        sa.event.listen(self._engine, "checkout", _check)

    @contextmanager
    def transaction(self, isolation: str = _USUAL) -> Iterator[sa.Connection]:
        """Commits on the way out. Any failure of the database becomes `UnavailableError`."""
        try:
            options: dict[str, Any] = {} if isolation == _USUAL else {"isolation_level": isolation}
            with self._engine.connect().execution_options(**options) as connection, connection.begin():
                settings = _TRANSACTION_SETTINGS
                if isolation == _USUAL:  # A snapshot is idle while a report is worked out.
                    settings += f"; SET LOCAL idle_in_transaction_session_timeout = '{_ABANDONED_SECONDS}s'"
                connection.exec_driver_sql(settings)
                yield connection
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, psycopg.Error) as error:
            self._partitions.forget()  # One of them may have been dropped.
            reason = str(getattr(error, "orig", error)).strip().partition("\n")[0]
            kind = (
                BadValueError if isinstance(error, sa.exc.DataError | psycopg.DataError) else UnavailableError
            )
            raise kind(f"cannot use the database: {reason}") from error

    def snapshot(self) -> AbstractContextManager[sa.Connection]:
        """For reads that must agree with each other."""
        return self.transaction("REPEATABLE READ")

    def prepare(self, table: sa.Table, times_us: Iterable[int]) -> None:
        """Make the partitions for these times. Call it outside the transaction that writes the rows."""
        if missing := self._partitions.missing(table, times_us):
            with self.transaction() as connection:
                lock(connection, "schema")
                for partition in missing:
                    partition.create(connection)
            self._partitions.remember(missing)

    def ping(self) -> None:
        """Raise `UnavailableError` unless the database answers and takes writes."""
        with self.transaction() as connection:
            if connection.exec_driver_sql("SHOW transaction_read_only").scalar() == "on":
                raise UnavailableError("cannot use the database: it is read-only, as a standby is")

    def close(self) -> None:
        self._engine.dispose()


def check_own_session(url: str) -> None:
    """Refuse a pooler in transaction mode, through which `pg_dump` and `pg_restore` lose their settings."""
    backends = set()
    with closing(Database(url)) as first, closing(Database(url)) as second:
        for client in [first, second] * _POOLER_CHECKS:
            with client.transaction() as connection:
                backends.add((client, connection.scalar(sa.select(sa.func.pg_backend_pid()))))
    if not len(backends) == len({pid for _, pid in backends}) == 2:
        raise TailgaugeError(
            "this database is behind a pooler in transaction mode, such as PgBouncer, through which backups"
            " cannot be made or restored; give the --database-url of Postgres itself"
        )


def _connect(_: sa.Dialect, __: object, arguments: list[Any], options: dict[str, Any]) -> YieldingConnection:
    return YieldingConnection.connect(*arguments, **options)


def _check(connection: YieldingConnection, *_: object) -> None:
    """An idle connection has nothing to read until it ends. Looking is much quicker than a ping."""
    watched = select.poll()
    if not connection.closed:
        watched.register(connection.fileno(), select.POLLIN)
    if connection.closed or watched.poll(0):
        raise sa.exc.DisconnectionError


def lock(connection: sa.Connection, *name: object) -> None:
    """Held to the end of the transaction, against every collector on this database."""
    connection.exec_driver_sql("SELECT pg_advisory_xact_lock(%s::int8)", (stable_id("tailgauge", *name),))


def insert_new(connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        connection.execute(insert(table).on_conflict_do_nothing(), _in_key_order(table, rows))


def upsert(connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        statement: Insert = insert(table)
        changes = {
            column.name: statement.excluded[column.name] for column in table.c if not column.primary_key
        }
        statement = statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
        connection.execute(statement, _in_key_order(table, rows))


def upsert_from(connection: sa.Connection, table: sa.Table, names: list[str], source: Any) -> None:
    """A row that would not change is not written."""
    statement = insert(table).from_select(names, source)
    changes = {column.name: statement.excluded[column.name] for column in table.c if not column.primary_key}
    changed = sa.tuple_(*(table.c[name] for name in changes)).is_distinct_from(sa.tuple_(*changes.values()))
    connection.execute(
        statement.on_conflict_do_update(index_elements=table.primary_key, set_=changes, where=changed)
    )


def favour_large_reads(connection: sa.Connection) -> None:
    """A week's histograms would be sorted on disk, and compiling the queries costs more than it saves."""
    connection.exec_driver_sql("SET LOCAL work_mem = '64MB'; SET LOCAL jit = off")


def _in_key_order(table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Writers that take rows in one order cannot deadlock."""
    return sorted(rows, key=lambda row: [row[column.name] for column in table.primary_key])
