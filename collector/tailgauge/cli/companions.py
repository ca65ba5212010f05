"""The programs that `up` runs beside the collector: the dashboard, and an agent if asked for."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tailgauge.children import last_words, start_child, stop_child
from tailgauge.cli.dashboard_start import COMMAND, address_of, environment_for
from tailgauge.model.dashboard import DashboardSettings
from tailgauge_agent.credentials import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.private_files import open_private
from tailgauge_agent.serving import port_of

_START_SECONDS = 90


@dataclass
class Companion:
    title: str
    address: str
    command: list[str]
    claims: list[socket.socket]  # Its ports, held by us until it starts.
    ready_url: str
    log: Path | None = None  # None shares our terminal.
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    _process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        for claim in self.claims:
            claim.close()
        if self.log:
            self.log.unlink(missing_ok=True)
        with open_private(self.log) if self.log else nullcontext() as log:
            environment = os.environ | self.environment
            self._process = start_child(self.command, signal.SIGTERM, stdout=log, stderr=log, env=environment)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        # Its certificate need not name the address that we dial, and nothing secret is sent.
        with httpx.Client(trust_env=False, verify=False) as session:
            while self.running and time.monotonic() < deadline:
                try:
                    session.get(self.ready_url).raise_for_status()
                    return
                except httpx.HTTPError:
                    time.sleep(0.1)
        reason = f": {last_words(self.log.read_text(errors='replace'))} (see {self.log})" if self.log else ""
        raise TailgaugeError(f"the {self.title.lower()} did not start{reason}")

    def stop(self) -> None:
        if self._process:
            stop_child(self._process, signal.SIGTERM)


def dashboard_companion(
    claim: socket.socket,
    collector_url: str,
    data_dir: Path,
    settings: DashboardSettings | None = None,
    token: str = "",
) -> Companion:
    settings = settings or DashboardSettings(port=port_of(claim))
    url, log = address_of(settings), data_dir / "dashboard.log"
    environment = environment_for(settings, collector_url) | _only(token)
    return Companion("Dashboard", url, COMMAND, [claim], f"{url}/_stcore/health", log, environment)


def agent_companion(claims: list[socket.socket], collector_url: str, data_dir: Path, token: str) -> Companion:
    http_port, grpc_port = map(port_of, claims)
    command = [sys.executable, "-P", "-m", "tailgauge_agent", "run", f"--collector={collector_url}"]
    command += [f"--state-dir={data_dir / 'agent'}", f"--port={http_port}", f"--grpc-port={grpc_port}"]
    address = f"grpc://127.0.0.1:{grpc_port} (point engines here)"
    ready_url = f"http://127.0.0.1:{http_port}/metrics"
    return Companion("Agent", address, command, claims, ready_url, environment=_only(token))


def _only(token: str) -> dict[str, str]:
    """A token that the user has set is for some other collector, or has another role."""
    return {TOKEN_VARIABLE: token, TOKEN_FILE_VARIABLE: ""}
