"""The vLLM servers on this node: their processes and GPUs, and which of them sent a span."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from urllib.parse import unquote

from tailgauge_agent.protocol import DEFAULT_DEPLOYMENT, DEPLOYMENT_KEYS, GPUS_KEY, REPLICA_KEY
from tailgauge_agent.sources.gpus import GpuUse
from tailgauge_agent.sources.procfs import Process, Procfs

_WORKER_TITLE = "VLLM::"


@dataclass
class Engine:
    root: Process
    own_pid: int  # The root's pid inside its container, which is what spans carry.
    deployment: str | None  # None until its environment or its first span tells.
    replica: str | None
    gpus: set[str]  # Never shrinks: spans still arrive while an engine shuts down.
    pids: set[int] = field(default_factory=set)

    @property
    def labels(self) -> dict[str, str]:
        labels = {"deployment": self.deployment or DEFAULT_DEPLOYMENT}
        return labels | {"replica": self.replica} if self.replica else labels


class UnboundError(Exception):
    """Says why a span's engine is not known."""


class Engines:
    """The sampler refreshes it while receivers look things up."""

    def __init__(self, procfs: Procfs, node: str) -> None:
        self._procfs = procfs
        self._node = node
        self._lock = threading.Lock()
        self._running: dict[str, Engine] = {}
        self._last_ended: list[Engine] = []
        self._launchers: dict[tuple[str, str], bool] = {}

    def refresh(self, processes: Mapping[int, Process], gpu_uses: Iterable[GpuUse]) -> list[Engine]:
        roots = self._roots(processes)
        uses = list(gpu_uses)
        with self._lock:
            alive = {process.id for process in processes.values()}
            if ended := [self._running.pop(key) for key in list(self._running) if key not in alive]:
                self._last_ended = ended
            for root in roots:
                if root.id not in self._running:
                    self._running[root.id] = self._describe(root)
            for engine in self._running.values():
                engine.pids = _tree(engine.root.pid, processes)
                engine.gpus |= {use.gpu for use in uses if use.pid in engine.pids}
            return list(self._running.values())

    def bind(self, deployment: str, replica: str | None, pid: int | None) -> tuple[str, list[str]]:
        """The replica name and GPUs of the one engine that fits what a span declares."""
        with self._lock:
            matches = _matching(self._running.values(), deployment, replica, pid)
            # An engine flushes its last spans as it exits.
            matches = matches or _matching(self._last_ended, deployment, replica, pid)
            if not matches:
                raise UnboundError("no vLLM process on this node fits it")
            if len(matches) > 1:
                raise UnboundError(f"{len(matches)} engines fit it; give each its own {REPLICA_KEY}")
            engine = matches[0]
            engine.deployment = deployment
            engine.replica = engine.replica or replica or self._new_name(engine)
            return engine.replica, sorted(engine.gpus)

    def _new_name(self, engine: Engine) -> str:
        """A name that survives restarts, unless it is taken."""
        name = "/".join([self._node, *(gpu[:12] for gpu in sorted(engine.gpus)[:1])])
        taken = any(
            (other.deployment, other.replica) == (engine.deployment, name) for other in self._running.values()
        )
        return f"{name}/{engine.root.pid}" if taken else name

    def _roots(self, processes: Mapping[int, Process]) -> list[Process]:
        # Reading every command line each second would cost more than the rest of a scan.
        known, self._launchers = self._launchers, {}
        roots = {}
        for process in processes.values():
            key = (process.id, process.name)
            self._launchers[key] = (
                known[key] if key in known else _launches_vllm(self._procfs.arguments(process.pid))
            )
            if self._launchers[key]:
                roots[process.pid] = process
            elif process.name.startswith(_WORKER_TITLE):
                # vLLM inside another program. An orphan's parent is a reaper, which may own the whole node.
                parent = processes.get(process.parent_pid)
                root = parent if parent and _is_python(self._procfs.arguments(parent.pid)[0]) else process
                roots[root.pid] = root
        nested = {pid for root in roots for pid in _tree(root, processes) - {root}}
        return [root for pid, root in roots.items() if pid not in nested]

    def _describe(self, root: Process) -> Engine:
        environment = self._procfs.environment(root.pid)
        pairs = (pair.partition("=") for pair in environment.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","))
        declared = {key.strip(): unquote(value).strip() for key, _, value in pairs}
        if service := environment.get("OTEL_SERVICE_NAME", "").strip():
            declared["service.name"] = service
        return Engine(
            root=root,
            own_pid=self._procfs.innermost_pid(root.pid),
            deployment=next((declared[key] for key in DEPLOYMENT_KEYS if declared.get(key)), None),
            replica=declared.get(REPLICA_KEY) or None,
            gpus=set(declared.get(GPUS_KEY, "").split()),
        )


def _matching(
    engines: Iterable[Engine], deployment: str, replica: str | None, pid: int | None
) -> list[Engine]:
    fitting = [engine for engine in engines if pid in (None, engine.own_pid, *engine.pids)]
    fitting = [engine for engine in fitting if replica is None or engine.replica in (replica, None)]
    named = [engine for engine in fitting if engine.deployment == deployment]
    fitting = named or [engine for engine in fitting if engine.deployment is None]
    return [engine for engine in fitting if replica and engine.replica == replica] or fitting


def _is_python(program: str) -> bool:
    return PurePosixPath(program).name.startswith("python")


def _launches_vllm(arguments: list[str]) -> bool:
    """`vllm serve`, run directly or by Python, or `python -m vllm.entrypoints...`."""
    program, *rest = arguments
    if _is_python(program):
        program, *rest = [argument for argument in rest if not argument.startswith("-")] or [""]
    return program.startswith("vllm.entrypoints.") or (PurePosixPath(program).name, rest[:1]) == (
        "vllm",
        ["serve"],
    )


def _tree(root_pid: int, processes: Mapping[int, Process]) -> set[int]:
    tree = generation = {root_pid}
    while generation:
        generation = {
            process.pid for process in processes.values() if process.parent_pid in generation
        } - tree
        tree = tree | generation
    return tree
