"""`tailgauge-agent doctor`: takes real readings for a second, and says what is missing and why."""

import os
import time
from typing import Any

from tailgauge_agent.protocol import Reading
from tailgauge_agent.sampler import HOST_INTERVAL_MS, Sampler
from tailgauge_agent.sources.engines import Engines
from tailgauge_agent.sources.gpus import Gpu
from tailgauge_agent.sources.procfs import Procfs

_HOST_NEEDS = {
    "cpu_busy_ratio": "/proc/stat cannot be read",
    "cpu_steal_ratio": "/proc/stat cannot be read",
    "cpu_pressure_ratio": "/proc/pressure/cpu cannot be read; boot the kernel with psi=1",
    "io_pressure_ratio": "/proc/pressure/io cannot be read; boot the kernel with psi=1",
}


def examine(node: str, procfs: Procfs) -> dict[str, Any]:
    sampler = Sampler(procfs, Engines(procfs, node))
    try:
        for pause_seconds in (0, HOST_INTERVAL_MS / 1000):
            time.sleep(pause_seconds)
            sampler.read_gpus()
            sampler.read_host()
        latest = {reading.id: reading for reading in sampler.take_readings()}
        gpus = [_gpu_report(gpu, latest[gpu.uuid]) for gpu in sampler.gpus.devices]
    finally:
        sampler.gpus.close()
    measured = dict(latest["host"].values) if "host" in latest else {}
    missing = {name: reason for name, reason in _HOST_NEEDS.items() if name not in measured}
    if not procfs.thread_times_ns(os.getpid()):
        missing["runqueue_wait_ratio"] = "this kernel has no /proc/PID/task/TID/schedstat"
    engines = [
        {"pid": engine.root.pid, "deployment": engine.deployment, "gpus": sorted(engine.gpus)}
        for engine in sampler.processes.watched
    ]
    host = {"measured": measured, "missing": missing}
    return {
        "node": node,
        "gpus": gpus,
        "gpu_problems": sampler.gpus.problems,
        "host": host,
        "engines": engines,
    }


def _gpu_report(gpu: Gpu, reading: Reading) -> dict[str, Any]:
    missing = dict(gpu.problems)
    if reason := missing.pop("gpm", None):
        missing["HBM bandwidth, SM and PCIe"] = f"GPM needs an H100 or later; the driver says: {reason}"
    if gpu.why_processes_hidden:
        missing["processes"] = f"not visible: {gpu.why_processes_hidden}"
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "measured": dict(reading.values),
        "missing": missing,
    }


def as_text(report: dict[str, Any]) -> str:
    lines = [f"Node {report['node']}"]
    if not report["gpus"]:
        lines.append("No GPU to read, so the agent reports the host only.")
    lines += [f"  {problem}" for problem in report["gpu_problems"]]
    parts = [(f"GPU {gpu['index']}: {gpu['model']}, {gpu['uuid']}", gpu) for gpu in report["gpus"]]
    for title, part in [*parts, ("Host", report["host"])]:
        lines.append(title)
        lines += [f"  ok       {name} = {value:g}" for name, value in part["measured"].items()]
        lines += [f"  missing  {name}: {reason}" for name, reason in part["missing"].items()]
    lines.append("Engines" if report["engines"] else "No vLLM process found.")
    for engine in report["engines"]:
        deployment = engine["deployment"] or "named by its first span"
        lines.append(
            f"  pid {engine['pid']}: deployment {deployment}, GPUs {' '.join(engine['gpus']) or 'not seen'}"
        )
    return "\n".join(lines)
