"""The recorder in a process of its own.

In a thread, encoding a batch would hold the interpreter's lock against every open stream.
"""

import os
import pickle
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, cast

from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.serving import log_to_stderr
from tailgauge_agent.taps.calls import Call
from tailgauge_agent.taps.proxy.losses import Losses
from tailgauge_agent.taps.proxy.settings import Settings
from tailgauge_agent.taps.proxy.watch import Trace

_FLUSH_SECONDS = 8
_RESTART_SECONDS = 1
_MAX_WAITING_SPANS = 16_384
_MINUTE_NS = 60 * 10**9
# The child answers in lines of one of these words and a count of spans.
_READY, _SPOOLED, _DELIVERED = "ready", "spooled", "delivered"


class RecorderProcess:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.delivered = 0
        self._settings, self._folder = settings, folder
        self._losses = Losses()
        self._closed = False
        self._queued = self._fed = 0  # Each is written by one thread.
        self._waiting: queue.SimpleQueue[tuple[int | None, bytes] | None] = queue.SimpleQueue()
        # The end times of the calls that the child was given and has not spooled, and of those that are lost.
        self._unspooled_ns: deque[int] = deque()
        self._lost_ns: Counter[int] = Counter()
        self._lost_lock = threading.Lock()
        self.recorded = self._start()  # An earlier tap may have left spans in the spool.
        self._feeding = threading.Thread(target=self._feed, name="feed", daemon=True)
        self._feeding.start()

    def record(self, call: Call, ids: Trace) -> None:
        self.recorded += 1
        message = pickle.dumps((call, ids))
        # The thread is only for a full pipe, as streams wait while it holds the interpreter's lock.
        if self._queued == self._fed:
            self._unspooled_ns.append(call.end_unix_ns)
            with suppress(OSError, ValueError):
                message = message[os.write(self._pipe.fileno(), message) :]
            if message:
                self._queued += 1
                self._waiting.put((None, message))
        elif self._waiting.qsize() < _MAX_WAITING_SPANS:
            self._queued += 1
            self._waiting.put((call.end_unix_ns, message))
        else:
            self._note_lost([call.end_unix_ns], "the process that sends them cannot keep up")

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._waiting.put(None)
        self._feeding.join(_FLUSH_SECONDS)
        self.process.kill()
        self.process.wait()

    def _start(self) -> int:
        """Starts the child, and returns how many spans it found in the spool."""
        command = [sys.executable, "-P", "-m", __name__]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self._pipe, answers = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        os.set_blocking(self._pipe.fileno(), False)
        self._send(pickle.dumps((self._settings, self._folder)))
        answer = answers.readline().decode()
        if not answer.startswith(_READY):
            self.process.communicate()
            raise TailgaugeError(answer or "the process that sends spans did not start")
        self._counting = threading.Thread(target=self._count, args=[answers], name="count", daemon=True)
        self._counting.start()
        return int(answer.split()[1])

    def _send(self, rest: bytes) -> None:
        writable = select.poll()
        writable.register(self._pipe, select.POLLOUT)
        while rest and writable.poll():
            with suppress(BlockingIOError):
                rest = rest[os.write(self._pipe.fileno(), rest) :]

    def _feed(self) -> None:
        """Passes on what did not fit in the pipe. An item without a time is the rest of a message."""
        while item := self._waiting.get():
            end_ns, message = item
            if end_ns is not None:
                self._unspooled_ns.append(end_ns)
            try:
                self._send(message)
                self._send_losses()
            except (OSError, ValueError):
                self._restart()
            self._fed += 1
        if self.process.poll() is not None:
            self._restart()
        with suppress(OSError, ValueError):
            self._send_losses()
        self._let_go()

    def _restart(self) -> None:
        self._let_go()
        self._note_lost(self._unspooled_ns, "the process that sends them died with them; starting another")
        self._unspooled_ns.clear()
        time.sleep(_RESTART_SECONDS)
        with suppress(TailgaugeError, OSError, ValueError):
            self._start()
            self._send_losses()

    def _note_lost(self, ends_ns: Collection[int], reason: str) -> None:
        with self._lost_lock:
            self._lost_ns.update(end_ns - end_ns % _MINUTE_NS for end_ns in ends_ns)
        self._losses.add(len(ends_ns), reason)

    def _send_losses(self) -> None:
        with self._lost_lock:
            lost_ns = self._lost_ns.copy()
        if lost_ns:
            self._send(pickle.dumps(lost_ns))
            with self._lost_lock:
                self._lost_ns -= lost_ns

    def _let_go(self) -> None:
        with suppress(OSError):
            self._pipe.close()
        self._counting.join()

    def _count(self, answers: IO[bytes]) -> None:
        with answers:
            for word, count in (line.decode().split() for line in answers):
                if word == _DELIVERED:
                    self.delivered += int(count)
                else:
                    for _ in range(int(count)):
                        self._unspooled_ns.popleft()


def _record_until_the_pipe_closes() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals us too, while streams still finish.
    log_to_stderr()
    from tailgauge_agent.taps.proxy.recorder import Recorder  # Only this process needs the spool.

    is_ready = threading.Event()

    def tell(*words: object) -> None:
        with suppress(OSError):  # If the tap was killed, what it had recorded still goes out.
            os.write(sys.stdout.fileno(), f"{' '.join(map(str, words))}\n".encode())

    def tell_delivered(count: int) -> None:
        is_ready.wait()  # An earlier tap's spans can be delivered before the first answer is written.
        tell(_DELIVERED, count)

    try:
        settings, folder = pickle.load(sys.stdin.buffer)
        recorder = Recorder(settings, folder, partial(tell, _SPOOLED), tell_delivered)
    except TailgaugeError as error:
        tell(error)
        return
    tell(_READY, recorder.inherited_spans)
    is_ready.set()
    os.nice(10)
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            message = pickle.load(sys.stdin.buffer)
            if isinstance(message, Counter):
                recorder.record_losses(message)
            else:
                recorder.record(*message)
    recorder.close()


if __name__ == "__main__":
    _record_until_the_pipe_closes()
