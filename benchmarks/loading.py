"""What the benchmarks of scale share: a collector in a process of its own, and a cheap sender."""

import gzip
import http.client
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psycopg

from tailgauge.store.embedded import running_url
from tailgauge_agent.otlp.messages import Export, set_attribute, spans_of

_CONFIG = """
objective = [
  { name = "chat", preset = "chat", contractual = true },
  { name = "goodput", kind = "goodput", ttft = "2s", tpot = "50ms", tenant = "*" },
]
"""
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)
# What vLLM writes besides the attributes that the simulator has.
_UNREAD: dict[str, float] = {
    "gen_ai.latency.time_in_model_inference": 1.7,
    "gen_ai.request.top_p": 1.0,
    "gen_ai.request.max_tokens": 512,
    "gen_ai.request.temperature": 0.7,
    "gen_ai.request.n": 1,
}


@dataclass
class Collector:
    pid: int
    port: int
    grpc_port: int
    database_url: str

    def __post_init__(self) -> None:
        self._connections = threading.local()

    def post(self, path: str, body: bytes, content_type: str, gzipped: bool = False) -> int:
        """Until it is taken, as an exporter would. Gives the number of refusals."""
        headers = {"Content-Type": content_type} | ({"Content-Encoding": "gzip"} if gzipped else {})
        body = gzip.compress(body, 1) if gzipped else body
        for refusals in range(60):
            status, content = self.ask("POST", path, body, headers)
            if status == 200:
                return refusals
            assert status == 503, content
            time.sleep(1)
        raise TimeoutError("the collector refused a batch for a minute")

    def ask(self, method: str, path: str, body: bytes | None = None, headers: Any = ()) -> tuple[int, bytes]:
        for is_last in (False, True):
            if not (connection := getattr(self._connections, "own", None)):
                connection = self._connections.own = http.client.HTTPConnection(
                    "127.0.0.1", self.port, timeout=60
                )
            try:
                connection.request(method, path, body, dict(headers))
                response = connection.getresponse()
                return response.status, response.read()
            except ConnectionError:  # It was idle for too long.
                self._connections.own = None
                if is_last:
                    raise
        raise AssertionError

    def metric(self, name: str) -> float:
        found = re.search(rf"^{re.escape(name)} (\S+)", self.ask("GET", "/metrics")[1].decode(), re.MULTILINE)
        return float(found[1]) if found else 0

    def sql(self, query: str) -> list[tuple[Any, ...]]:
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else []

    def size_bytes(self, function: str, relation: str) -> int:
        return int(self.sql(f"SELECT sum({function}(relid)) FROM pg_partition_tree('{relation}')")[0][0] or 0)

    @property
    def peak_megabytes(self) -> float:
        return sum(int(re.findall(r"VmHWM:\s+(\d+)", one)[0]) for one in self._read("status")) / 1000

    @property
    def cpu_seconds(self) -> float:
        ticks = (int(field) for one in self._read("stat") for field in one.rpartition(")")[2].split()[11:13])
        return sum(ticks) / os.sysconf("SC_CLK_TCK")

    def _read(self, name: str) -> list[str]:
        """Of the collector and its helper."""
        found = subprocess.run(["pgrep", "-P", str(self.pid), "-f", "service.helper"], capture_output=True)
        return [
            Path(f"/proc/{pid}/{name}").read_text() for pid in (self.pid, *map(int, found.stdout.split()))
        ]


@contextmanager
def collector() -> Iterator[Collector]:
    """With its own Postgres, objectives to count, and all its background work."""
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "tailgauge.toml")).write_text(_CONFIG)
        command = [sys.executable, "-m", "tailgauge", "up", f"--data-dir={folder}", f"--config={config}"]
        command += ["--port=0", "--grpc-port=0", "--no-dashboard"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout
                ports = re.findall(
                    r"127\.0\.0\.1:(\d+)", process.stdout.readline() + process.stdout.readline()
                )
                yield Collector(process.pid, int(ports[0]), int(ports[1]), running_url(Path(folder)) or "")
            finally:
                process.send_signal(signal.SIGINT)


class Template:
    """A batch of simulated spans that gets new ids each time, at little cost to the shared cores."""

    def __init__(self, export: Export) -> None:
        spans = [span for part in export.resource_spans for span in spans_of(part)]
        for span in spans:
            for key, value in _UNREAD.items():
                set_attribute(span, key, value)
        self.count, self.body = len(spans), export.SerializeToString()
        places, at = [], 0
        for span in spans:
            at = self.body.index(span.trace_id, at)
            start_at = self.body.index(span.start_time_unix_nano.to_bytes(8, "little"), at)
            places.append((at, start_at, self.body.index(b"chatcmpl-", at) + 9))
        self._traces, self._starts, self._names = (
            np.array(places, np.int32).reshape(-1, 3, 1).transpose(1, 0, 2)
        )
        self._lengths_ns = np.array([one.end_time_unix_nano - one.start_time_unix_nano for one in spans])

    def fresh(self, ends_ns: Any = None) -> bytes:
        body, draw = np.frombuffer(self.body, np.uint8).copy(), np.random.default_rng()
        body[self._traces + np.arange(16)] = draw.integers(0, 256, (self.count, 16), np.uint8)
        body[self._names + np.arange(32)] = _HEX[draw.integers(0, 16, (self.count, 32), np.uint8)]
        if ends_ns is not None:
            for offset, times_ns in ((0, ends_ns - self._lengths_ns), (9, ends_ns)):
                body[self._starts + offset + np.arange(8)] = (
                    times_ns.astype("<u8").view(np.uint8).reshape(-1, 8)
                )
        return body.tobytes()
