"""The recorder in a process of its own.

In a thread, encoding a batch would hold the interpreter's lock against every open stream.
"""

import logging
import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO, cast

from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.serving import log_to_stderr
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.proxy.losses import MOST_WAITING_SPANS, Losses
from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.proxy.watch import Trace

_FLUSH_SECONDS = 8
_RESTART_SECONDS = 1
_READY = b"ready\n"


class RecorderProcess:
    def __init__(self, settings: Settings) -> None:
        self.recorded = self.delivered = 0
        self._settings = settings
        self._losses = Losses()
        self._closed = False
        self._queued = self._fed = 0  # Each is written by one thread.
        self._waiting: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._start()
        self._feeding = threading.Thread(target=self._feed, name="feed", daemon=True)
        self._feeding.start()

    def record(self, call: Call, ids: Trace) -> None:
        self.recorded += 1
        rest = pickle.dumps((call, ids))
        # The thread is only for a full pipe, as streams wait while it holds the interpreter's lock.
        if self._queued == self._fed:
            with suppress(OSError, ValueError):
                rest = rest[os.write(self._pipe.fileno(), rest) :]
        if not rest:
            return
        if self._waiting.qsize() < MOST_WAITING_SPANS:
            self._queued += 1
            self._waiting.put(rest)
        else:
            self._losses.add(1, "the process that sends them cannot keep up")

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._waiting.put(None)
        self._feeding.join(_FLUSH_SECONDS)
        self.process.kill()
        self.process.wait()

    def _start(self) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._pipe, answers = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        os.set_blocking(self._pipe.fileno(), False)
        self._send(pickle.dumps(self._settings))
        if (answer := answers.readline()) != _READY:
            self.process.communicate()
            raise TailgaugeError(answer.decode() or "the process that sends spans did not start")
        self._counting = threading.Thread(target=self._count, args=[answers], name="count", daemon=True)
        self._counting.start()

    def _send(self, rest: bytes) -> None:
        writable = select.poll()
        writable.register(self._pipe, select.POLLOUT)
        while rest and writable.poll():
            with suppress(BlockingIOError):
                rest = rest[os.write(self._pipe.fileno(), rest) :]

    def _feed(self) -> None:
        while item := self._waiting.get():
            try:
                self._send(item)
            except (OSError, ValueError):
                self._losses.add(1, "the process that sends them died with what it held; starting another")
                self._let_go()
                time.sleep(_RESTART_SECONDS)
                with suppress(TailgaugeError, OSError):
                    self._start()
            self._fed += 1
        self._let_go()

    def _let_go(self) -> None:
        with suppress(OSError):
            self._pipe.close()
        self._counting.join()

    def _count(self, answers: IO[bytes]) -> None:
        with answers:
            for line in answers:
                self.delivered += int(line) if line.strip().isdigit() else 0


def _record_until_the_pipe_closes() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals us too, while streams still finish.
    log_to_stderr()
    # The exporter's messages can quote a server or a URL's password. The recorder reports losses itself.
    logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)
    from tailgauge_agent.taps.proxy.recorder import Recorder  # Only this process needs the SDK.

    def tell(news: object) -> None:
        with suppress(OSError):  # If the tap was killed, what it had recorded still goes out.
            os.write(sys.stdout.fileno(), f"{news}\n".encode())

    try:
        recorder = Recorder(pickle.load(sys.stdin.buffer), tell)
    except TailgaugeError as error:
        tell(error)
        return
    tell(_READY.decode().strip())
    os.nice(10)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            recorder.record(*pickle.load(sys.stdin.buffer))
    recorder.close()


if __name__ == "__main__":
    _record_until_the_pipe_closes()
