"""Loopback servers for alerts to arrive at."""

import json
import shutil
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from tests.support.needs import need
from tests.support.programs import eventually, free_port

_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Received:
    method: str
    path: str
    headers: dict  # Names are in lower case.
    body: bytes
    status: int  # What the receiver was set to answer when this came.

    def json(self):
        return json.loads(self.body)


class Receiver:
    """Records each request as it comes. Set an attribute at any time to change the replies."""

    def __init__(self, url):
        self.url = url
        self.requests = []
        self.status, self.headers, self.body = 200, {}, b"ok"
        self.hanging = False  # Replies wait until it is false again.
        self.raw = None  # Chunks of bytes to write, 10 ms apart, in place of a reply.
        self.closed = threading.Event()

    def wait_for(self, count):
        eventually(lambda: len(self.requests) >= count)
        return list(self.requests)


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        receiver = self.server.receiver
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        status, reply_headers, reply_body = receiver.status, dict(receiver.headers), receiver.body
        receiver.requests.append(Received(self.command, self.path, headers, body, status))
        while receiver.hanging:
            if receiver.closed.wait(_POLL_SECONDS):
                return
        with suppress(OSError):  # The sender may have given up.
            if receiver.raw is not None:
                self.drip(receiver)
                return
            self.send_response(status)
            for name, value in (reply_headers | {"Content-Length": len(reply_body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(reply_body)

    def drip(self, receiver):
        for chunk in receiver.raw:
            self.wfile.write(chunk)
            if receiver.closed.wait(_POLL_SECONDS):
                return

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@contextmanager
def receiver(port=0, tls=None, host="127.0.0.1"):
    """Answers `200 ok`, which every kind of destination takes as delivered. `tls` is an SSLContext."""
    with ThreadingHTTPServer((host, port), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.receiver = Receiver(f"{'https' if tls else 'http'}://{host}:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        try:
            yield server.receiver
        finally:
            server.receiver.closed.set()
            server.shutdown()


class Alertmanager:
    def __init__(self, url):
        self.url = url

    def active(self):
        """Its alerts that are not resolved, as its API gives them."""
        return self._get("/api/v2/alerts").raise_for_status().json()

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self._get("/-/ready").is_success

    def _get(self, path):
        return httpx.get(self.url + path, trust_env=False, verify=False, timeout=30)


@contextmanager
def alertmanager(notify=None):
    """The real one. Given a receiver's URL, it tells that of each alert and resolve within a second."""
    program = need(shutil.which("prometheus-alertmanager"), "prometheus-alertmanager")
    config = {
        "route": {"receiver": "all", "group_by": ["..."], "group_wait": "0s", "group_interval": "200ms"},
        "receivers": [{"name": "all", "webhook_configs": [{"url": notify}] if notify else []}],
    }
    address = f"127.0.0.1:{free_port()}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.yml").write_text(json.dumps(config))
        command = [
            program,
            f"--config.file={folder / 'config.yml'}",
            f"--storage.path={folder / 'data'}",
            f"--web.listen-address={address}",
            "--cluster.listen-address=",
        ]
        with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
            try:
                server = Alertmanager(f"http://{address}")
                eventually(lambda: process.poll() is not None or server.is_ready())
                assert process.poll() is None, (folder / "log").read_text()
                yield server
            finally:
                process.kill()
