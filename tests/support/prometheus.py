"""Runs a real Prometheus that holds given series, and a stand-in for one that fails."""

import gzip
import json
import shutil
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx2

from tailgauge.readers.prometheus.replies import parse_reply
from tests.support.prerequisites import ROOT, require
from tests.support.programs import eventually, free_port

# A real vLLM and node_exporter, scraped every 15 s.
CAPTURE = ROOT / "examples/vllm-cpu-prometheus/prometheus.json.gz"


def load_reply(path=CAPTURE):
    """Returns the raw series in a saved and gzipped reply of the query API."""
    return parse_reply(gzip.decompress(path.read_bytes()))


def format_reply(all_series):
    """Returns the series as the query API's reply to a query for raw samples."""
    result = [
        {
            "metric": {"__name__": series.name, **series.labels},
            "values": [[time_ms / 1000, repr(value)] for time_ms, value in _list_samples(series)],
        }
        for series in all_series
    ]
    document = {"status": "success", "data": {"resultType": "matrix", "result": result}}
    return json.dumps(document, separators=(",", ":")).encode()


def backfill(folder, all_series):
    """Adds the series to the storage in `folder / "data"`."""
    promtool = require(shutil.which("promtool"), "promtool")
    path = folder / "series.openmetrics"
    with path.open("w") as file:
        for series in all_series:
            labels = ",".join(
                f"{label}={json.dumps(value, ensure_ascii=False)}" for label, value in series.labels.items()
            )
            prefix = f"{series.name}{{{labels}}}" if labels else series.name
            # promtool rounds a time down, so the extra half of a millisecond keeps it exact.
            file.writelines(
                f"{prefix} {value!r} {time_ms / 1000:.3f}5\n" for time_ms, value in _list_samples(series)
            )
        file.write("# EOF\n")
    command = [promtool, "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=500h"]
    subprocess.run([*command, path, folder / "data"], check=True, capture_output=True)
    path.unlink()


@contextmanager
def running_prometheus(folder, all_series=(), *flags):
    """Runs a Prometheus with these series for the length of the block, and yields its URL.

    It scrapes nothing, unless `folder` has a prometheus.yml that says so.
    """
    program = require(shutil.which("prometheus"), "Prometheus")
    if all_series:
        backfill(folder, all_series)
    config = folder / "prometheus.yml"
    config.touch()
    address = f"127.0.0.1:{free_port()}"
    command = [
        program,
        f"--config.file={config}",
        f"--storage.tsdb.path={folder / 'data'}",
        "--storage.tsdb.retention.time=100y",
        f"--web.listen-address={address}",
        *flags,
    ]
    log = folder / "prometheus.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:

        def is_ready():
            assert process.poll() is None, log.read_text()
            with suppress(httpx2.HTTPError):
                return httpx2.get(f"http://{address}/-/ready", trust_env=False, verify=False).is_success

        try:
            eventually(is_ready)
            yield f"http://{address}"
        finally:
            process.kill()


class Response(NamedTuple):
    """What `serving_responses` sends. With `is_cut`, the connection closes halfway through the body."""

    status: int = 200
    body: bytes = b'{"status":"success","data":{"resultType":"matrix","result":[]}}'
    headers: tuple = ()
    is_cut: bool = False


@contextmanager
def serving_responses(respond, ssl_context=None):
    """Serves what `respond` returns for each request, and yields the URL and the list of the requests.

    It stands in for a proxy or a server that fails, which a real Prometheus cannot be made to do.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            response = respond(self)
            self.send_response(response.status)
            for name, value in (("Content-Length", len(response.body)), *response.headers):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body[: len(response.body) // 2] if response.is_cut else response.body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # A client that has given up closes its other connection.
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def _list_samples(series):
    return zip(series.time_unix_ms.tolist(), series.values.tolist(), strict=True)
