"""The collector as one running thing: HTTP, gRPC and the background work over a migrated database."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from tailgauge.service.app import build_app
from tailgauge.service.compliance import Compliance
from tailgauge.service.ingest import Ingest
from tailgauge.service.live_config import LiveConfig
from tailgauge.service.metrics import Metrics
from tailgauge.service.worker import Worker
from tailgauge.store.database import Database
from tailgauge_agent.otlp.over_grpc import serve_grpc
from tailgauge_agent.serving import background, serve_http


@contextmanager
def run_collector(
    database: Database,
    listener: socket.socket,
    host: str,
    grpc_port: int,
    config: LiveConfig | None = None,
    dashboard_url: str | None = None,
    trace_url: str | None = None,
) -> Iterator[None]:
    metrics = Metrics()
    ingest, worker = Ingest(database, metrics), Worker(database, metrics)
    compliance = Compliance(database, ingest, worker, metrics, config, dashboard_url, trace_url)
    with (
        compliance.running(),
        background("worker", worker.run),
        serve_grpc(host, grpc_port, ingest.delivery),
        serve_http(build_app(database, ingest, worker, metrics, compliance), listener),
    ):
        yield
