"""How long `tailgauge analyze` takes, and how that grows: `.venv/bin/python benchmarks/analyze_speed.py`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tailgauge.simulator.conditions import CALM, Conditions
from tailgauge.simulator.fleet import CHAT, LLAMA_8B
from tailgauge.simulator.node import Node
from tailgauge.simulator.spec import NodeSpec
from tailgauge_agent.otlp.messages import count_spans

NODES = 6
START = 1_790_000_000


def twice_an_hour(unix_seconds: float) -> Conditions:
    minute = (unix_seconds - START) / 60 % 60
    return (
        Conditions(gpu_share_lost=0.3)
        if 20 <= minute < 22
        else Conditions(load_factor=2)
        if 40 <= minute < 41
        else CALM
    )


def measure(folder: Path, hours: int) -> None:
    requests = samples = 0
    with (folder / "spans").open("wb") as spans_file, (folder / "samples").open("w") as samples_file:
        for number in range(NODES):
            node = Node(
                NodeSpec(f"node-{number}", "chat", LLAMA_8B, CHAT, twice_an_hour, request_ids=True), START
            )
            for until in range(START + 30, START + 3600 * hours + 1, 30):
                export, batch = node.advance(until)
                body = export.SerializeToString()
                spans_file.write(len(body).to_bytes(4) + body)
                samples_file.write(json.dumps(batch) + "\n")
                requests += count_spans(export)
                samples += sum(len(series["time_unix_ms"]) for series in batch["series"])
    command = [
        sys.executable,
        "-m",
        "tailgauge",
        "analyze",
        "--json",
        str(folder / "spans"),
        str(folder / "samples"),
    ]
    began = time.perf_counter()
    with (folder / "summary").open("wb") as output, subprocess.Popen(command, stdout=output) as process:
        peak_kib = os.wait4(process.pid, 0)[2].ru_maxrss
    seconds, incidents = (
        time.perf_counter() - began,
        json.loads((folder / "summary").read_text())["incidents"],
    )
    print(
        f"{requests:,} requests, {samples:,} samples: {seconds:.1f} s,"
        f" {peak_kib / 1024:,.0f} MB, {len(incidents)} incidents"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for length_hours in (1, 10):
            measure(Path(scratch), length_hours)
