"""The collector as one running thing: HTTP, gRPC and the background work over a migrated database."""

import socket
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from tailgauge.service.access.gate import admit_sender
from tailgauge.service.access.keyring import Keyring
from tailgauge.service.app import build_app
from tailgauge.service.compliance import Compliance
from tailgauge.service.ingest import Ingest
from tailgauge.service.live_config import LiveConfig
from tailgauge.service.metrics import Metrics
from tailgauge.service.tuning import tune_process
from tailgauge.service.worker import Worker
from tailgauge.store.database import Database
from tailgauge_agent.otlp.over_grpc import serve_grpc
from tailgauge_agent.serving import background, is_exposed, serve_http
from tailgauge_agent.tls import Tls


@dataclass(frozen=True)
class Doors:
    """How the collector may be reached. The default suits loopback alone."""

    keyring: Keyring | None = None
    allowed_hosts: Collection[str] = ()
    tls: Tls | None = None
    private: socket.socket | None = None  # On loopback and without TLS, for the programs that `up` starts.


@contextmanager
def run_collector(
    database: Database,
    listener: socket.socket,
    host: str,
    grpc_port: int,
    config: LiveConfig | None = None,
    dashboard_url: str | None = None,
    trace_url: str | None = None,
    doors: Doors | None = None,
) -> Iterator[None]:
    tune_process()
    doors = doors or Doors()
    metrics = Metrics()
    ingest, worker = Ingest(database, metrics), Worker(database, metrics)
    compliance = Compliance(database, ingest, worker, metrics, config, dashboard_url, trace_url)
    keyring, names = doors.keyring, doors.allowed_hosts
    app = build_app(database, ingest, worker, metrics, compliance, keyring, names, is_exposed(listener))
    with (
        background("tokens", keyring.run) if keyring else nullcontext(),
        closing(worker.helper),
        compliance.running(),
        background("worker", worker.run),
        serve_grpc(
            host,
            grpc_port,
            ingest.delivery,
            doors.tls,
            partial(admit_sender, keyring) if keyring else None,
            ingest.admission,
        ),
        serve_http(app, listener, doors.tls, doors.private),
    ):
        yield
