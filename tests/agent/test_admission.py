"""What does not fit is refused in a way that exporters retry, and its room is given back."""

import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import grpc
import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.otlp import admission, over_grpc
from tailgauge_agent.otlp.admission import Admission
from tailgauge_agent.otlp.messages import ExportReply
from tailgauge_agent.otlp.over_http import PROTOBUF, traces_endpoint
from tests.support.payloads import export, span
from tests.support.programs import eventually, free_port, serving_app

MEGABYTE = 2**20


def body(size_bytes=0):
    return export([span(extra={"padding": "x" * size_bytes})]).SerializeToString()


class Store:
    """Holds each batch until it is opened."""

    def __init__(self):
        self.entered, self.open = [], threading.Event()

    def __call__(self, delivery):
        self.entered.append(len(delivery.body))
        assert self.open.wait(90)
        return ExportReply()


@contextmanager
def threads_on(store, count):
    with ThreadPoolExecutor(count) as threads:
        try:
            yield threads
        finally:
            store.open.set()


@pytest.fixture
def door(monkeypatch):
    monkeypatch.setattr(admission, "LONGEST_WAIT_SECONDS", 90)  # However slow the machine.
    store, refusals = Store(), []
    endpoint = traces_endpoint(store, Admission(lambda: refusals.append(1)))
    app = Starlette(routes=[Route("/", endpoint, methods=["POST"])])
    with serving_app(app) as url, httpx.Client(headers={"Content-Type": PROTOBUF}, timeout=90) as http:
        yield SimpleNamespace(store=store, refusals=refusals, post=lambda sent: http.post(url, content=sent))


def test_bodies_beyond_the_room_get_503_and_the_room_comes_back(door, monkeypatch):
    monkeypatch.setattr(admission, "MOST_WAITING_BYTES", 5 * MEGABYTE // 2)
    with threads_on(door.store, 2) as threads:
        held = [threads.submit(door.post, body(MEGABYTE)) for _ in range(2)]
        eventually(lambda: len(door.store.entered) == 2)
        refused = door.post(body(MEGABYTE))

    assert (refused.status_code, refused.headers["retry-after"], len(door.refusals)) == (503, "1", 1)
    assert [one.result().status_code for one in held] == [200, 200]
    assert door.post(b"\xff" * 2 * MEGABYTE).status_code == 400
    assert door.post(body(2 * MEGABYTE)).status_code == 200


def test_a_compressed_body_takes_the_room_of_what_it_unpacks_to(door, monkeypatch):
    monkeypatch.setattr(admission, "_MOST_AT_WORK_BYTES", MEGABYTE)
    with threads_on(door.store, 1) as threads:
        held = threads.submit(door.post, gzip.compress(body(2 * MEGABYTE)))  # Too large, so it goes alone.
        eventually(lambda: door.store.entered)
        monkeypatch.setattr(admission, "LONGEST_WAIT_SECONDS", 0.05)
        refused = door.post(body())

    assert (held.result().status_code, refused.status_code, len(door.store.entered)) == (200, 503, 1)


def test_a_batch_that_waited_too_long_for_a_thread_is_not_worked_on(door, monkeypatch):
    monkeypatch.setattr(admission, "LONGEST_WAIT_SECONDS", -1)
    door.store.open.set()

    assert (door.post(body()).status_code, door.store.entered) == (503, [])


def test_a_turn_is_given_back_after_a_failure_and_saturation_follows_the_turns(monkeypatch):
    clock = SimpleNamespace(seconds=time.monotonic())
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    gate = Admission()

    def turn(megabytes):
        return gate.turn(megabytes * MEGABYTE, clock.seconds - admission.LONGEST_WAIT_SECONDS)

    with pytest.raises(ZeroDivisionError), turn(16):
        raise ZeroDivisionError
    with turn(5), turn(5), turn(5):
        with pytest.raises(UnavailableError), turn(5):
            pass
        clock.seconds += 30
        busy = gate.saturation()
    clock.seconds += 30

    assert (round(busy, 2), round(gate.saturation(), 2)) == (1, 0)


def over_grpc_to(port, sent):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)]) as channel:
        return channel.unary_unary(f"/{over_grpc.SERVICE}/Export").future(sent, timeout=90).code()


def test_a_grpc_body_is_not_parsed_until_there_is_room(monkeypatch):
    monkeypatch.setattr(admission, "LONGEST_WAIT_SECONDS", 0)
    gate, port = Admission(), free_port()

    with over_grpc.serve_grpc("127.0.0.1", port, Store(), admission=gate):
        with gate.turn(16 * MEGABYTE, time.monotonic()):
            assert over_grpc_to(port, b"\xff") is grpc.StatusCode.UNAVAILABLE
        assert over_grpc_to(port, b"\xff") is grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("limit", [{"_WAIT_SECONDS": 0}, {"_ADMITTED": 4}], ids=["waiting", "admitted"])
def test_grpc_calls_beyond_its_places_get_unavailable(monkeypatch, limit):
    for name, value in limit.items():
        monkeypatch.setattr(over_grpc, name, value)
    store, port = Store(), free_port()
    call = partial(over_grpc_to, port, body())

    with over_grpc.serve_grpc("127.0.0.1", port, store):
        with threads_on(store, 10) as threads:
            held = [threads.submit(call) for _ in range(4)]
            eventually(lambda: len(store.entered) == 4)
            refused = {one.result() for one in as_completed([threads.submit(call) for _ in range(6)])}

        assert (refused, len(store.entered)) == ({grpc.StatusCode.UNAVAILABLE}, 4)
        assert {*(one.result() for one in held), call()} == {grpc.StatusCode.OK}
