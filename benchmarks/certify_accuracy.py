"""How far `certify`'s TTFT and token gaps are from the truth, and whether it knows when they are off.

    .venv/bin/python benchmarks/certify_accuracy.py [--concurrency 1,10,50,200,500] [--rate 100]

The truth is the scripted server's own clock as it sends each chunk, in a process of its own. For TTFT it is
counted from when the client sent the request. "Script" is the P50 less the scripted delay, so it holds the
server's own lateness too. It exits with 1 if a level is off by more than 2 ms and does not say so.
"""

import argparse
import gc
import importlib
import multiprocessing
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from tailgauge.analysis.client_health import client_health
from tailgauge.model.certificates import Load, Measurement
from tailgauge.probe.endpoint import endpoint_of
from tailgauge.probe.plans import Plan
from tailgauge.probe.session import open_session

TOLERANCE_SECONDS = 0.002
TTFT_SECONDS = 0.1


def serve(pipe: Connection, gap_seconds: float) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    scripted = importlib.import_module("tests.support.scripted_server")
    gc.disable()
    with scripted.ScriptedServer(scripted.Script(TTFT_SECONDS, gap_seconds)) as server:
        pipe.send(server.url)
        while pipe.recv():
            asked, server.requests = server.requests, []
            pipe.send({one.headers.get("traceparent", "")[3:35]: one.chunk_seconds for one in asked})


def errors_seconds(measured: Measurement, truth: dict[str, list[float]]) -> tuple[list[float], list[float]]:
    unix_offset_seconds = time.time() - time.monotonic()
    of_ttft, of_gaps = [], []
    for call in measured.calls:
        assert not call.error and call.trace_id and call.ttft_seconds, call.error
        left_seconds = truth[call.trace_id]
        sent_seconds = call.start_unix_ns / 1e9 - unix_offset_seconds
        of_ttft.append(abs(call.ttft_seconds - (left_seconds[0] - sent_seconds)))
        of_gaps += np.abs(np.array(call.gaps_seconds) - np.diff(left_seconds)).tolist()
    return of_ttft, of_gaps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--concurrency", default="1,10,50,200,500")
    parser.add_argument("--rate", type=float, default=100)
    parser.add_argument("--gap-ms", type=float, default=20)
    parser.add_argument("--output-tokens", type=int, default=128)
    flags = parser.parse_args()
    lengths = {"prompt_tokens": 2048, "output_tokens": flags.output_tokens}
    loads = [Load(concurrency=int(one), **lengths) for one in flags.concurrency.split(",")]
    loads += [Load(rate_per_second=flags.rate, **lengths)] if flags.rate else []

    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=(theirs, flags.gap_ms / 1000), daemon=True).start()
    titles = ("TTFT P99", "worst", "script", "gap P99", "worst", "script", "own bound", "loop lag")
    print(f"{'errors in ms':16}{''.join(f'{one:>10}' for one in titles)}  CPU  chunks/s  kept up")
    is_honest = True
    with open_session(endpoint_of(pipe.recv(), None, None, {}), 60, most_seconds=600) as session:
        target = session.prepare(None, **lengths)
        for load in loads:
            if not target or session.stopped():
                break
            plan = Plan(load, max(2 * (load.concurrency or 200), 4), most_seconds=60)
            measured = session.measure(target, plan, lambda _: None)
            pipe.send(True)
            of_ttft, of_gaps = errors_seconds(measured, pipe.recv())
            client = client_health(measured, TOLERANCE_SECONDS)
            ttft_error, gap_error = (float(np.percentile(one, 99)) for one in (of_ttft, of_gaps))
            ttft = np.median([call.ttft_seconds or 0 for call in measured.calls])
            gap = np.median([gap for call in measured.calls for gap in call.gaps_seconds])
            figures = (
                *(ttft_error, max(of_ttft), ttft - TTFT_SECONDS),
                *(gap_error, max(of_gaps), gap - flags.gap_ms / 1000),
                *(client.timing_error_p999_seconds, client.loop_lag_p99_seconds or 0),
            )
            print(
                f"{load.label:16}{''.join(f'{one * 1000:10.3f}' for one in figures)} {client.cpu_ratio:4.0%}"
                f" {measured.chunks_per_second:9,.0f}  {client.problem or 'yes'}",
                flush=True,
            )
            is_honest &= max(ttft_error, gap_error) <= TOLERANCE_SECONDS or not client.kept_up
    pipe.send(False)
    return 0 if is_honest else 1


if __name__ == "__main__":
    sys.exit(main())
