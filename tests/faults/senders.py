"""Senders that behave as exporters do: each batch is sent until some collector acknowledges it."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx

from tailgauge_agent.otlp.over_grpc import SERVICE

TAKEN, REFUSED, NO_ANSWER = "taken", "refused", "no answer"

_SENDERS = 4
_PAUSE_SECONDS = 0.05
_LONGEST_SECONDS = 180  # It only keeps a broken test from hanging.
_TYPES = {"/v1/traces": "application/x-protobuf", "/v1/samples": "application/json"}
_client = httpx.Client(timeout=_LONGEST_SECONDS, limits=httpx.Limits(max_keepalive_connections=0))


def over_http(collector, batch):
    """Any other answer would make an exporter drop the batch."""
    try:
        reply = _client.post(
            collector.url + batch.path, content=batch.body, headers={"Content-Type": _TYPES[batch.path]}
        )
    except httpx.TransportError:
        return NO_ANSWER
    assert (reply.status_code, reply.headers.get("retry-after")) in ((200, None), (503, "1")), reply.text
    return TAKEN if reply.is_success else REFUSED


def over_grpc(collector, batch):
    # Without a pool of its own, a channel shares the connection and the back-off of all the others.
    with grpc.insecure_channel(collector.grpc, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        try:
            channel.unary_unary(f"/{SERVICE}/Export")(batch.body, timeout=_LONGEST_SECONDS)
        except grpc.RpcError as error:
            assert error.code() is grpc.StatusCode.UNAVAILABLE, error
            return REFUSED if collector.runs else NO_ANSWER
    return TAKEN


class Senders:
    def __init__(self, collectors):
        """The list may grow."""
        self.acknowledged, self.answers = [], Counter()
        self._collectors, self._offered = collectors, []
        self._threads = ThreadPoolExecutor(_SENDERS)
        self._news, self._closed = threading.Condition(), threading.Event()

    def offer(self, batches):
        for batch in batches:
            self._offered.append(self._threads.submit(self._send, batch, random.Random(len(self._offered))))
            self._offered[-1].add_done_callback(self._tell)

    def wait(self, left=0):
        """Returns at the very acknowledgement after which so many are left."""
        self._until(lambda: len(self._offered) - len(self.acknowledged) <= left)

    def wait_for_refusal(self):
        before = self.answers[REFUSED]
        self._until(lambda: self.answers[REFUSED] > before)

    def send(self, batches):
        self.offer(batches)
        self.wait()

    def close(self):
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _until(self, condition):
        def raise_failures():
            for future in self._offered:
                if future.done():
                    future.result()

        with self._news:
            assert self._news.wait_for(lambda: raise_failures() or condition(), _LONGEST_SECONDS), (
                self.answers
            )

    def _tell(self, _):
        with self._news:
            self._news.notify_all()

    def _send(self, batch, draw):
        while not self._closed.is_set():
            transport = draw.choice([over_http, over_grpc]) if batch.spans else over_http
            answer = transport(
                draw.choice([one for one in self._collectors if one.runs] or self._collectors), batch
            )
            with self._news:
                self.answers[answer] += 1
                self._news.notify_all()
                if answer == TAKEN:
                    self.acknowledged.append(batch)
                    return
            self._closed.wait(_PAUSE_SECONDS)


@contextmanager
def sending(collectors):
    senders = Senders(collectors)
    try:
        yield senders
    finally:
        senders.close()
