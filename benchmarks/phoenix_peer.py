"""Arize Phoenix on the same Postgres and the same spans. It keeps every attribute, so it does more."""

import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psycopg
from ingest_speed import just_ended, templates
from loading import Template

from tailgauge.store.embedded import embedded_postgres
from tailgauge_agent import serving
from tailgauge_agent.otlp.messages import Export, spans_of
from tailgauge_agent.otlp.over_http import PROTOBUF

_START_SECONDS = 180
_MOST_UNCOMMITTED = 5000  # It acknowledges before it commits, so the sender has to hold back by itself.
_QUIET = {
    "PHOENIX_HOST": "127.0.0.1",  # Its gRPC port listens on every address all the same.
    "PHOENIX_TELEMETRY_ENABLED": "false",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    "PHOENIX_ALLOWED_SANDBOX_PROVIDERS": "NONE",
}


def main(program: Path, seconds: float = 60) -> None:
    port, grpc_port = (serving.release(serving.listen("127.0.0.1", 0, "")) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder, embedded_postgres(Path(folder)) as postgres:
        settings = _QUIET | {
            "PHOENIX_PORT": str(port),
            "PHOENIX_GRPC_PORT": str(grpc_port),
            "PHOENIX_WORKING_DIR": folder,
            "PHOENIX_SQL_DATABASE_URL": postgres.url.partition("?")[0],
        }
        with (
            subprocess.Popen(
                [program, "serve"], env=os.environ | settings, stdout=subprocess.DEVNULL
            ) as peer,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
            psycopg.connect(postgres.url, autocommit=True) as connection,
        ):
            try:
                _wait_for(http, peer)
                rate = _committed_per_second(http, connection, seconds)
            finally:
                peer.kill()
    print(f"Arize Phoenix, HTTP to commit: {rate:,.0f} spans/s")


def _wait_for(http: httpx.Client, peer: subprocess.Popen[bytes]) -> None:
    for _ in range(_START_SECONDS):
        if peer.poll() is not None:
            break
        with suppress(httpx.TransportError):
            if http.get("/healthz").is_success:
                return
        time.sleep(1)
    raise TimeoutError("Phoenix did not start")


def _committed_per_second(
    http: httpx.Client, connection: psycopg.Connection[tuple[int]], seconds: float
) -> float:
    """Until the last span is there, so that one which it dropped cannot pass for slowness."""
    batch, sent, began = templates(2000)[0], 0, time.monotonic()
    while True:
        [(committed,)] = connection.execute("SELECT count(*) FROM spans")
        if (elapsed := time.monotonic() - began) > seconds and committed == sent:
            return committed / elapsed
        assert elapsed < 3 * seconds, f"Phoenix has stored {committed:,} spans of {sent:,}"
        if elapsed < seconds and sent - committed < _MOST_UNCOMMITTED:
            reply = http.post("/v1/traces", content=_unique(batch), headers={"Content-Type": PROTOBUF})
            reply.raise_for_status()
            sent += batch.count
        else:
            time.sleep(0.5)


def _unique(batch: Template) -> bytes:
    """Phoenix takes a span id that it has seen in another trace for a duplicate."""
    export = Export.FromString(just_ended(batch))
    for span in spans_of(export.resource_spans[0]):
        span.span_id = os.urandom(8)
    return export.SerializeToString()
