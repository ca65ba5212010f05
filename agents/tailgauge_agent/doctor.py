"""`tailgauge-agent doctor`: takes real readings for a few seconds, and says what is missing and why."""

import os
import time
from collections.abc import Mapping
from typing import Any

import httpx

from tailgauge_agent.config import Config
from tailgauge_agent.credentials import Credentials
from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.otlp.over_http import PROTOBUF
from tailgauge_agent.protocol import REPLICA_KEY, Reading
from tailgauge_agent.relay.clock import NOTABLE_OFFSET_SECONDS, measure_offset
from tailgauge_agent.sampler import Sampler
from tailgauge_agent.sources import memory_probe, sockets
from tailgauge_agent.sources.discovery import Engine
from tailgauge_agent.sources.procfs import Procfs
from tailgauge_agent.urls import collector_session, denial, shown_url, unreachable

_SAMPLE_SECONDS = 2.4  # Rates need two reads of each source.

Part = dict[str, Any]  # With `measured`, and `missing` with a reason for each.


def examine(config: Config, procfs: Procfs) -> dict[str, Any]:
    sampler = Sampler(config, procfs)
    with sampler.running():
        time.sleep(max(_SAMPLE_SECONDS, 3 * config.gpu_interval_ms / 1000))
        sampler.gpus.wait_for_verdict()
        sampler.take_readings()
        devices, gpu_problems = sampler.gpus.devices, sampler.gpus.problems
    latest = {(reading.scope, reading.id): reading for reading in sampler.latest()}
    nvml_problems = {device["id"]: device["problems"] for device in devices}
    not_visible = {"processes": "not visible: dcgm-exporter does not list them"}
    gpus = [
        {"uuid": gpu, "labels": dict(reading.labels)} | _part(reading, nvml_problems.get(gpu, not_visible))
        for (scope, gpu), reading in latest.items()
        if scope == "gpu"
    ]
    report = {
        "node": config.node,
        "instance": sampler.host.labels.get("instance"),
        "memory_probe": {"buffer_bytes": sampler.memory_probe.buffer_bytes} if sampler.memory_probe else None,
        "gpus": gpus,
        "gpu_problems": gpu_problems,
        "host": _part(latest.get(("host", "host")), _host_problems(sampler, procfs)),
        "engines": [_engine(engine, sampler, procfs, latest) for engine in sampler.processes.watched],
        "unused_engine_rules": [config.engine.index(rule) + 1 for rule in sampler.discovery.unused_rules],
    }
    if config.dcgm_url:
        report["dcgm_exporter"] = {"measured": {}, "missing": sampler.dcgm.problems}
    if config.collector:
        report["collector"] = _collector(config.collector, config.credentials())
    return report


def _part(reading: Reading | None, problems: Mapping[str, str]) -> Part:
    measured = dict(sorted(reading.values.items())) if reading else {}
    return {
        "measured": measured,
        "missing": {name: why for name, why in problems.items() if name not in measured},
    }


def _host_problems(sampler: Sampler, procfs: Procfs) -> dict[str, str]:
    problems = sampler.host.problems | sampler.fabric.problems
    if sampler.memory_probe:
        problems |= sampler.memory_probe.problems
    else:
        problems[memory_probe.METRIC] = "the probe is off; on a rented machine, give --probe-memory"
    if "instance" not in sampler.host.labels:
        problems["instance"] = "neither cloud-init nor DMI shows this machine's id; give --instance"
    if not procfs.thread_times_ns(os.getpid(), [os.getpid()]):
        problems["runqueue_wait_ratio"] = "this kernel has no /proc/PID/task/TID/schedstat"
    if not procfs.sees_host_pids():
        problems["processes"] = (
            "not visible: /proc shows only some; run with hostPID or --pid=host, without hidepid"
        )
    return problems


def _engine(
    engine: Engine, sampler: Sampler, procfs: Procfs, latest: Mapping[tuple[str, str], Reading]
) -> Part:
    endpoint = sampler.endpoints.by_engine.get(engine)
    problems = dict(endpoint.problems) if endpoint else {}
    root = latest.get(("process", engine.root.id))
    if root and "cpu_throttled_ratio" not in root.values:
        problems["cpu_throttled_ratio"] = "its cgroup cannot be read"
    others = (other for other in sampler.processes.watched if other is not engine)
    has_twin = any((other.kind, other.service) == (engine.kind, engine.service) for other in others)
    if has_twin and not engine.replica and not sockets.open_files(procfs, engine.pids):
        problems["binding"] = (
            f"ambiguous: its twin's spans look the same; set {REPLICA_KEY}, or grant CAP_SYS_PTRACE"
        )
    facts = {
        "kind": engine.kind.name,
        "pid": engine.root.pid,
        "processes": len(engine.pids),
        "deployment": engine.deployment,
    }
    return (
        facts
        | (endpoint.identity if endpoint else {})
        | engine.place
        | {"gpus": sorted(engine.gpus)}
        | _part(latest.get(("engine", engine.root.id)), problems)
    )


def _collector(url: str, credentials: Credentials) -> Part:
    with collector_session(url, 5, credentials) as session:
        try:
            offset, refusal = measure_offset(session), _refusal(session)
        except UnavailableError as error:
            return {
                "url": shown_url(session),
                "measured": {},
                "missing": {"clock_offset_seconds": str(error)},
            }
    measured = {
        "clock_offset_seconds": round(offset.seconds, 4) or 0.0,
        "round_trip_seconds": round(2 * offset.error_seconds, 4),
    }
    apart = abs(offset.seconds) >= NOTABLE_OFFSET_SECONDS
    missing = (
        {"synchronised clocks": "this node's incidents will be misplaced by the offset"} if apart else {}
    )
    return {"url": shown_url(session), "measured": measured, "missing": missing | refusal}


def _refusal(session: httpx.Client) -> dict[str, str]:
    """An export without spans tries the token, and stores nothing."""
    try:
        denied = denial(session, session.post("/v1/traces", headers={"Content-Type": PROTOBUF}))
    except httpx.HTTPError as error:
        raise unreachable(session, error) from None
    return {"access": str(denied)} if denied else {}


def as_text(report: dict[str, Any]) -> str:
    lines = [f"Node {report['node']}" + (f", instance {report['instance']}" if report["instance"] else "")]

    def section(title: str, part: Part) -> None:
        lines.append(title)
        lines.extend(f"  ok       {name} = {value:g}" for name, value in part["measured"].items())
        lines.extend(f"  missing  {name}: {reason}" for name, reason in part["missing"].items())

    if not report["gpus"]:
        lines.append("No GPU to read, so the agent reports the host only.")
    lines += [f"  {problem}" for problem in report["gpu_problems"]]
    for gpu in report["gpus"]:
        section(
            f"{gpu['uuid']}: {', '.join(f'{name}={value}' for name, value in gpu['labels'].items())}", gpu
        )
    section("Host", report["host"])
    if probe := report["memory_probe"]:
        lines.append(f"  The memory probe is on, with a buffer of {probe['buffer_bytes'] // 2**20} MiB.")
    for engine in report["engines"]:
        gpus = " ".join(engine["gpus"]) or "not seen"
        processes = f"pid {engine['pid']}" + (
            f" and {engine['processes'] - 1} more" if engine["processes"] > 1 else ""
        )
        names = ", ".join(
            f"{name} {engine[name]!r}" for name in ("deployment", "model", "config") if name in engine
        )
        section(f"Engine {engine['kind']}, {processes}: {names}, GPUs {gpus}", engine)
    if not report["engines"]:
        lines.append("No engine found. Name one under [[engine]] in the config file if there should be.")
    lines += [
        f"The config file's engine {number} fits no running engine."
        for number in report["unused_engine_rules"]
    ]
    if "dcgm_exporter" in report:
        section(
            "dcgm-exporter" + ("" if report["dcgm_exporter"]["missing"] else ": ok"), report["dcgm_exporter"]
        )
    if "collector" in report:
        section(f"Collector {report['collector']['url']}", report["collector"])
    return "\n".join(lines)
