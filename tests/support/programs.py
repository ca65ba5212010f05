"""The product's commands as real processes."""

import itertools
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

from tailgauge_agent import serving
from tests.support.needs import ROOT

ANY_PORTS = ["--port=0", "--grpc-port=0"]

# Each of pytest's workers has a thousand of its own. They are shuffled, as two runs may share a machine.
_FIRST_PORT = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12)
_ports = itertools.cycle(random.SystemRandom().sample(range(_FIRST_PORT, _FIRST_PORT + 1000), 1000))


def eventually(probe, seconds=90):
    """The first true result of `probe`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := probe()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


def free_port():
    """A port below those that the kernel hands out, so that no connection takes it before it is used."""
    for port in itertools.islice(_ports, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def command_line(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def run(name, *arguments, environment=None):
    env = os.environ | (environment or {})
    return subprocess.run(
        command_line(name, *arguments), capture_output=True, text=True, env=env, timeout=120
    )


def one_line_error(result):
    assert result.returncode == 2, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


class Program:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def find(self, pattern):
        def probe():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not exited, self.output
            return match

        return eventually(probe)[1]

    @property
    def collector(self):
        return self.find(r"Collector +(http://\S+)")

    @property
    def dashboard(self):
        return self.find(r"Dashboard +(http://\S+)")

    def descendants(self):
        pids = [int(folder.name) for folder in Path("/proc").glob("[0-9]*")]
        parents = {pid: int(fields[1]) for pid in pids if (fields := _stat(pid))}
        tree = {self.process.pid}
        while more := {pid for pid, parent in parents.items() if parent in tree} - tree:
            tree |= more
        return tree - {self.process.pid}

    def stop(self, how=signal.SIGINT):
        os.killpg(self.process.pid, how)  # As a terminal does.
        return self.process.wait(60)


def _stat(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None


def alive(pid):
    return bool(fields := _stat(pid)) and fields[0] != "Z"


@contextmanager
def running(folder, name, *arguments, environment=None):
    log = folder / f"{name}-{time.monotonic_ns()}.log"
    with log.open("w") as output:
        env = os.environ | (environment or {})
        process = subprocess.Popen(
            command_line(name, *arguments), stdout=output, stderr=output, env=env, start_new_session=True
        )
    program = Program(process, log)
    try:
        yield program
    finally:
        if process.poll() is None:
            program.stop()


@contextmanager
def serving_app(app):
    listener = serving.listen("127.0.0.1", 0, "")
    url = f"http://127.0.0.1:{serving.port_of(listener)}"
    with serving.serve_http(app, listener):
        yield url


@contextmanager
def stand_in_engine(folder):
    """A process that looks like vLLM, with nothing to tell it from its twins."""
    if not (folder / "vllm").exists():
        (folder / "vllm").symlink_to(Path(__file__).with_name("stand_in_engine.py"))
    command = [sys.executable, folder / "vllm", "serve", f"--port={free_port()}"]
    environment = {"PYTHONPATH": str(ROOT), "OTEL_SERVICE_NAME": folder.name}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:

        def send_span(url):
            print(url, file=process.stdin, flush=True)
            assert "SUCCESS" in process.stdout.readline()

        yield SimpleNamespace(
            pid=process.pid, worker=int(process.stdout.readline().split()[1]), send_span=send_span
        )
