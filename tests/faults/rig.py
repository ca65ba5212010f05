"""Real collectors on a Postgres of their own, and the ways to hurt them."""

import os
import signal
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import psycopg

from tailgauge.store.embedded import embedded_postgres
from tests.support.compliance import webhook, write_config
from tests.support.programs import Program, alive, eventually, free_port, running
from tests.support.receivers import receiver

TTFT_LIMIT_SECONDS = 0.125  # Some of the simulated requests meet it, and some do not.

_CONFIG = f"""
[[objective]]
name = "first-token"
kind = "latency"
metric = "ttft"
limit = "{TTFT_LIMIT_SECONDS * 1000:.0f}ms"
period = "week"
contractual = true

# Half of a node's data can look like these, and which alert it becomes would depend on the order.
[alerts.severity]
suspected_contention = "off"
hardware = "off"
engine_stall = "off"
"""


def _zone():
    """One in which no week ends while the test runs."""
    now = datetime.now(UTC)
    return "Etc/GMT-12" if (now.weekday() * 24 + now.hour + 3) % (7 * 24) < 6 else "UTC"


class Collector:
    def __init__(self, program, port, grpc_port):
        self.program, self.url, self.grpc = program, f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
        self.pid, self._is_frozen = program.process.pid, False

    @property
    def runs(self):
        return self.program.process.poll() is None and not self._is_frozen

    def ready(self):
        assert self.program.collector == self.url
        return self

    def kill(self):
        self.program.process.kill()
        self.program.process.wait()

    def freeze(self, is_frozen=True):
        self._is_frozen = is_frozen
        os.kill(self.pid, signal.SIGSTOP if is_frozen else signal.SIGCONT)

    def get(self, path, **parameters):
        return httpx.get(self.url + path, params=parameters, timeout=120)

    def metric(self, name):
        [line] = [one for one in self.get("/metrics").text.splitlines() if one.startswith(f"{name} ")]
        return float(line.split()[-1])


class Rig:
    # Holding it stops each batch with its rows written and not committed.
    LAST_WRITE = "LOCK analysis_queue IN SHARE MODE"

    def __init__(self, folder, stack, data_folder=None):
        self._folder, self._stack, self._data_folder = folder, stack, data_folder or folder
        self.postgres = stack.enter_context(embedded_postgres(self._data_folder))
        assert self.sql("SELECT current_setting('fsync'), current_setting('synchronous_commit')") == [
            ("on", "on")
        ]
        self.hook = stack.enter_context(receiver())
        self._config = write_config(folder, f'[sla]\nzone = "{_zone()}"\n{_CONFIG}{webhook(self.hook.url)}')
        self.collectors = []

    def launch(self, database_url=None):
        """It is not ready yet."""
        ports, name = (free_port(), free_port()), f"collector-{len(self.collectors)}"
        flags = [f"--config={self._config}", f"--port={ports[0]}", f"--grpc-port={ports[1]}"]
        environment = {
            "TAILGAUGE_DATABASE_URL": f"{database_url or self.postgres.url}&application_name={name}"
        }
        program = self._stack.enter_context(
            running(self._folder, "tailgauge", "collector", *flags, environment=environment)
        )
        self.collectors.append(collector := Collector(program, *ports))
        self._stack.callback(collector.kill)
        return collector

    def start(self, count=1):
        """All at once."""
        return [one.ready() for one in [self.launch() for _ in range(count)]]

    def connect(self, **options):
        return psycopg.connect(self.postgres.url, **options)

    def sql(self, query, *values):
        with self.connect(autocommit=True) as connection:
            cursor = connection.execute(query, values or None)
            return cursor.description and cursor.fetchall()

    @contextmanager
    def holding(self, statement):
        """A transaction that keeps its locks until the block ends, and is rolled back."""
        connection = self.connect()
        try:
            connection.execute(statement)
            yield connection
        finally:
            connection.close()

    def wait_until_blocked(self, collector, words=""):
        """In a statement that has these words."""
        query = """SELECT 1 FROM pg_stat_activity
            WHERE application_name = %s AND wait_event_type = 'Lock' AND strpos(query, %s) > 0"""
        eventually(lambda: self.sql(query, f"collector-{self.collectors.index(collector)}", words))

    def leader(self):
        """A row does not name its process, but the transaction that waits to write it does."""
        with self.holding("SELECT FROM collectors ORDER BY joined_at, id LIMIT 1 FOR UPDATE"):
            query = """SELECT application_name FROM pg_stat_activity
                WHERE wait_event = 'transactionid' AND query LIKE 'INSERT INTO collectors%'"""
            [(name,)] = eventually(lambda: self.sql(query))
        return self.collectors[int(name.removeprefix("collector-"))]

    @property
    def postgres_log(self):
        return (self._data_folder / "postgres.log").read_text(errors="replace")

    def postgres_pids(self):
        """The postmaster's first."""
        pid = int((self._data_folder / "postgres/postmaster.pid").read_text().split()[0])
        return [pid, *Program(SimpleNamespace(pid=pid), None).descendants()]

    def kill_postgres(self):
        """Every process of it, so that none can write out what it holds."""
        os.kill(self.postgres_pids()[0], signal.SIGSTOP)  # Or it would start more.
        for pid in reversed(pids := self.postgres_pids()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        eventually(lambda: not self.postgres.running and not any(map(alive, pids)))
