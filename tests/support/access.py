"""Tokens, certificates, and a collector that asks for both."""

import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import httpx
import trustme

from tailgauge.model.access import Grant, Holder, digest_of, new_secret
from tailgauge.service.access.gate import admit_sender
from tailgauge.service.access.keyring import Keyring
from tailgauge.service.app import build_app
from tailgauge.store.tokens import add_token
from tailgauge_agent import serving
from tailgauge_agent.otlp.over_grpc import serve_grpc
from tailgauge_agent.tls import Tls
from tests.support.programs import free_port

KINDS = ("ingest", "tenant:acme", "read", "admin")


def make_token(database, kind, name=None):
    secret = new_secret()
    with database.transaction() as connection:
        add_token(connection, Holder(name=name or kind, **dict(Grant.parse(kind))), digest_of(secret), 1)
    return secret


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def certificates(folder, name="127.0.0.1"):
    authority, tls = trustme.CA(), Tls(folder / "tls.crt", folder / "tls.key")
    issued = authority.issue_cert(name)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(tls.certificate)
    issued.private_key_pem.write_to_path(tls.key)
    return tls, folder / "ca.pem"


@contextmanager
def guarded(watch, tls=None):
    """The keyring's clock can be moved on by `late_seconds`."""
    parts = SimpleNamespace(late_seconds=0, tokens={kind: make_token(watch.database, kind) for kind in KINDS})
    keyring = Keyring(watch.database, lambda: time.monotonic() + parts.late_seconds)
    parts.app = build_app(
        watch.database, watch.ingest, watch.worker, watch.metrics, watch.compliance, keyring
    )
    listener, grpc_port = serving.listen("127.0.0.1", 0, ""), free_port()
    parts.url = serving.url_to_dial("127.0.0.1", serving.port_of(listener), "https" if tls else "http")
    parts.grpc = f"127.0.0.1:{grpc_port}"
    with (
        serving.serve_http(parts.app, listener, tls),
        serve_grpc("127.0.0.1", grpc_port, watch.ingest.delivery, tls, partial(admit_sender, keyring)),
        httpx.Client(base_url=parts.url, timeout=60, verify=False) as parts.http,
    ):
        yield parts
