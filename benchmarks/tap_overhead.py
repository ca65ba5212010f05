"""What the tap adds to each chunk's arrival, and how far its records are from a server's script.

From the checkout: `.venv/bin/python benchmarks/tap_overhead.py [SECONDS [GAP_MS]]`.
Server, tap and client are three processes, and want a core each. It exits with 1 if a target is missed.
"""

import asyncio
import base64
import gc
import json
import os
import random
import re
import subprocess
import sys
import threading
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import numpy as np

from tailgauge_agent import protocol
from tailgauge_agent.otlp.messages import Export, scalars, spans_of

TARGET_MS = 2
OVERHEAD_STREAMS, MOST_STREAMS = 200, 500
TTFT_SECONDS = 0.2
TOKENS = 128
PROMPT_WORDS = 2048

ASK = {"messages": [{"role": "user", "content": "word " * PROMPT_WORDS}], "model": "scripted", "stream": True}
BODY = json.dumps(ASK).encode()
REQUEST = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)


class Load:
    """How long after its time in the script each chunk arrived."""

    def __init__(self, seconds: float, gap_seconds: float) -> None:
        self.gap_seconds = gap_seconds
        self.end_seconds = time.monotonic() + seconds
        self.first_late_seconds, self.late_seconds = array("d"), array("d")

    async def run(self, port: int, streams: int) -> "Load":
        draw = random.Random(1)

        async def one(delay_seconds: float) -> None:
            await asyncio.sleep(delay_seconds)
            loop = asyncio.get_running_loop()
            _, stream = await loop.create_connection(lambda: Stream(self), "127.0.0.1", port)
            await stream.closed.wait()

        request_seconds = TTFT_SECONDS + TOKENS * self.gap_seconds
        await asyncio.gather(*(one(draw.uniform(0, request_seconds)) for _ in range(streams)))
        return self


class Stream(asyncio.BufferedProtocol):
    buffer = bytearray(2**16)

    def __init__(self, load: Load) -> None:
        self.load, self.closed = load, asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.ask()

    def ask(self) -> None:
        self.chunks, self.due_seconds = 0, time.monotonic() + TTFT_SECONDS
        self.transport.write(REQUEST)

    def get_buffer(self, sizehint: int) -> bytearray:
        return self.buffer

    def buffer_updated(self, nbytes: int) -> None:
        now_seconds, load, data = time.monotonic(), self.load, self.buffer[:nbytes]
        for _ in range(data.count(b" word")):
            late = load.late_seconds if self.chunks else load.first_late_seconds
            late.append(now_seconds - self.due_seconds - self.chunks * load.gap_seconds)
            self.chunks += 1
        if data.endswith(b"0\r\n\r\n"):
            (self.ask if now_seconds < load.end_seconds else self.transport.close)()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()


class Sink(BaseHTTPRequestHandler):
    bodies: list[bytes] = []  # noqa: RUF012

    def do_POST(self) -> None:
        self.bodies.append(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def started(*arguments: str) -> Iterator[tuple[subprocess.Popen[str], int]]:
    with subprocess.Popen(
        [sys.executable, "-m", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=Path(__file__).parents[1],
    ) as process:
        try:
            line = process.stdout.readline() if process.stdout else ""
            yield process, int((re.findall(r"127.0.0.1:(\d+)", line) or sys.exit(line))[0])
        finally:
            process.terminate()


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def recorded_errors_seconds(gap_seconds: float) -> tuple[list[float], list[float]]:
    first, gaps = [], []
    for body in Sink.bodies:
        for span in spans_of(Export.FromString(body).resource_spans[0]):
            fields = scalars(span.attributes)
            first.append(abs(float(fields["gen_ai.latency.time_to_first_token"]) - TTFT_SECONDS))
            entries = base64.b64decode(str(fields[protocol.GAP_HISTOGRAM_KEY]))
            for bucket, count in protocol.HISTOGRAM_ENTRY.iter_unpack(entries):
                gaps += [abs(protocol.HISTOGRAM_GROWTH ** (bucket - 0.5) - gap_seconds)] * count
    Sink.bodies.clear()
    return first, gaps


def percentiles_ms(seconds: Any) -> Any:
    return 1000 * np.percentile(seconds, [50, 99])


def show(name: str, figures_ms: Any, judged: bool = False) -> bool:
    met = not judged or bool(figures_ms[1] < TARGET_MS)
    verdict = f"  target {TARGET_MS} ms: {'met' if met else 'MISSED'}" if judged else ""
    print(f"  {name:<28} P50 {figures_ms[0]:7.2f} ms  P99 {figures_ms[1]:7.2f} ms{verdict}")
    return met


def measure(streams: int, seconds: float, gap_seconds: float, server_port: int, sink_port: int) -> bool:
    direct = asyncio.run(Load(seconds, gap_seconds).run(server_port, streams))
    flags = [f"--upstream=http://127.0.0.1:{server_port}", f"--otlp-endpoint=http://127.0.0.1:{sink_port}"]
    with started("tailgauge_agent", "tap", "--port=0", *flags) as (tap, port):
        used_seconds = -cpu_seconds(tap.pid)
        tapped = asyncio.run(Load(seconds, gap_seconds).run(port, streams))
        used_seconds += cpu_seconds(tap.pid)
        peak_kib = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{tap.pid}/status").read_text())[0]
        tap.terminate()
        said = tap.communicate()[0]
    first_errors, gap_errors = recorded_errors_seconds(gap_seconds)
    chunks = len(tapped.first_late_seconds) + len(tapped.late_seconds)
    print(f"{streams} streams, {streams / gap_seconds:,.0f} chunks a second at most")
    print(f"  forwarding took {1e6 * used_seconds / chunks:.0f} CPU µs a chunk, {int(peak_kib) // 1024} MiB")
    met = [len(first_errors) + len(gap_errors) == chunks]
    print(f"  it recorded {len(first_errors) + len(gap_errors):,} of {chunks:,} chunks")
    for name, without, through in (
        ("first chunk", direct.first_late_seconds, tapped.first_late_seconds),
        ("later chunks", direct.late_seconds, tapped.late_seconds),
    ):
        show(f"{name} late, direct", percentiles_ms(without))
        added_ms = percentiles_ms(through) - percentiles_ms(without)
        met.append(show("  added by the tap", added_ms, streams == OVERHEAD_STREAMS))
    met.append(show("error of recorded TTFT", percentiles_ms(first_errors), judged=True))
    met.append(show("error of recorded gaps", percentiles_ms(gap_errors), judged=True))
    if percentiles_ms(direct.late_seconds)[1] > TARGET_MS:
        print("  Even without the tap this machine does not keep to the script, so the figures prove little.")
    print(*(f"  tap: {line}" for line in said.splitlines()), sep="\n")
    return all(met)


def main(seconds: float = 20, gap_ms: float = 25) -> int:
    gc.disable()
    script = [f"--ttft-seconds={TTFT_SECONDS}", f"--gap-seconds={gap_ms / 1000}", f"--tokens={TOKENS}"]
    with (
        HTTPServer(("127.0.0.1", 0), Sink) as sink,
        started("tests.support.scripted_server", *script) as (_, port),
    ):
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        met = [
            measure(streams, seconds, gap_ms / 1000, port, sink.server_port)
            for streams in (OVERHEAD_STREAMS, MOST_STREAMS)
        ]
        sink.shutdown()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(*map(float, sys.argv[1:3])))
