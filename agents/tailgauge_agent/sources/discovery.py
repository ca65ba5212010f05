"""Finds the engines among a node's processes, and what each says about itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tailgauge_agent.config import EngineRule
from tailgauge_agent.otlp.variables import parse_pairs
from tailgauge_agent.protocol import DEFAULT_DEPLOYMENT, DEPLOYMENT_KEY, GPUS_KEY, REPLICA_KEY
from tailgauge_agent.sources.cgroups import Cgroups
from tailgauge_agent.sources.engine_kinds import (
    OTHER,
    Kind,
    flag_value,
    is_python,
    launched_kind,
    split_launch,
    titled_kind,
)
from tailgauge_agent.sources.procfs import Process, Procfs

_KERNEL_NAME_CHARACTERS = 15
_MPI_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "hydra_pmi_proxy")
_RAY_WORKER = "ray::RayWorker"


@dataclass(eq=False)
class Engine:
    kind: Kind
    root: Process
    place: dict[str, str]  # Its container and pod.
    service: str | None  # The deployment that its spans declare. None until its environment or a span tells.
    renamed: str | None  # By the config file.
    replica: str | None
    gpus: set[str]  # Never shrinks: spans still arrive while an engine shuts down.
    gpus_declared: bool
    ports: tuple[int, ...]
    metrics_url: str | None  # From the config file.
    port_given: bool
    arguments: list[str] | None = field(repr=False)  # After its launcher, if known. They may hold secrets.
    service_learned: bool = False  # From a span, which may have been another program's.
    pids: set[int] = field(default_factory=set)
    inner_pids: set[int] = field(default_factory=set)  # As its container numbers them, and so its spans.

    @property
    def deployment(self) -> str:
        return self.renamed or self.service or self.kind.service or DEFAULT_DEPLOYMENT

    @property
    def labels(self) -> dict[str, str]:
        return {"deployment": self.deployment} | ({"replica": self.replica} if self.replica else {})


class Discovery:
    def __init__(self, procfs: Procfs, cgroups: Cgroups, rules: Sequence[EngineRule]) -> None:
        self.unused_rules = list(rules)
        self._procfs, self._cgroups, self._rules = procfs, cgroups, rules
        self._kinds: dict[tuple[int, int, str], Kind | None] = {}

    def roots(self, processes: Mapping[int, Process]) -> dict[Process, tuple[Kind, set[int]]]:
        """Each engine's first process, with its kind and the pids of its whole tree."""
        known, self._kinds = self._kinds, {}
        children: dict[int, list[int]] = {}
        kinds: dict[int, Kind] = {}
        for pid, process in processes.items():
            if process.in_kernel:
                continue
            children.setdefault(process.parent_pid, []).append(pid)
            # Reading every command line each time would cost more than the rest of a scan.
            key = (pid, process.start_ticks, process.name)
            self._kinds[key] = kind = known[key] if key in known else self._launched(process)
            parent = processes.get(process.parent_pid)
            if kind:
                # The ranks that an MPI launcher starts are one engine.
                kinds[parent.pid if parent and parent.name in _MPI_LAUNCHERS else pid] = kind
            elif kind := titled_kind(process.name):
                # An engine inside another program. An orphan's parent is a reaper, which may own everything.
                kinds.setdefault(parent.pid if parent and self._can_embed(parent) else pid, kind)
        trees = {pid: _tree(pid, children) for pid in kinds}
        nested = {pid for root, tree in trees.items() for pid in tree if pid != root}
        return {processes[pid]: (kind, trees[pid]) for pid, kind in kinds.items() if pid not in nested}

    def describe(self, root: Process, kind: Kind) -> Engine:
        arguments, place = self._procfs.arguments(root.pid), self._cgroups.labels(root.pid)
        # Setting a title wipes a process's own environment, and its parent's is the next best.
        environment = self._procfs.environment(root.pid) or (
            self._procfs.environment(root.parent_pid)
            if titled_kind(root.name) and root.parent_pid > 1
            else {}
        )
        declared = parse_pairs(environment.get("OTEL_RESOURCE_ATTRIBUTES", ""))
        port = flag_value(arguments, kind.port_flags) or environment.get("LLAMA_ARG_PORT", "")
        ports = (int(port),) if port.isdecimal() and len(port) <= 5 else kind.ports
        rule = next((rule for rule in self._rules if _fits(rule, root, ports, place)), EngineRule())
        self.unused_rules = [unused for unused in self.unused_rules if unused is not rule]
        services = (
            declared.get(DEPLOYMENT_KEY),
            flag_value(arguments, ["--otlp-service-name"]),
            environment.get("OTEL_SERVICE_NAME", "").strip(),
            declared.get("service.name"),
        )
        gpus = declared.get(GPUS_KEY, "").split() or rule.gpus
        return Engine(
            kind=kind,
            root=root,
            place=place,
            service=next(filter(None, services), None),
            renamed=None if services[0] else rule.deployment,
            replica=declared.get(REPLICA_KEY) or rule.replica,
            gpus=set(gpus),
            gpus_declared=bool(gpus),
            ports=ports,
            metrics_url=rule.metrics_url,
            port_given=port.isdecimal() or rule.port is not None,
            arguments=_engine_arguments(root, arguments),
        )

    def adopt_ray_workers(self, engines: Sequence[Engine], processes: Mapping[int, Process]) -> None:
        """Ray's workers descend from its daemon. They belong to the only engine in their container."""
        owned = {pid for engine in engines for pid in engine.pids}
        for pid, process in processes.items():
            if process.name.startswith(_RAY_WORKER) and pid not in owned:
                container = self._cgroups.labels(pid).get("container")
                hosts = [
                    engine for engine in engines if container and engine.place.get("container") == container
                ]
                if len(hosts) == 1:
                    hosts[0].pids = hosts[0].pids | {pid}

    def _can_embed(self, parent: Process) -> bool:
        return parent.name.startswith("ray::") or is_python(self._procfs.arguments(parent.pid)[0])

    def _launched(self, process: Process) -> Kind | None:
        named = any(
            rule.process and rule.process[:_KERNEL_NAME_CHARACTERS] == process.name for rule in self._rules
        )
        return launched_kind(self._procfs.arguments(process.pid)) or (OTHER if named else None)


def _engine_arguments(root: Process, arguments: Sequence[str]) -> list[str] | None:
    """None under a title, and for an engine inside another program, whose settings are in its code."""
    starts = range(len(arguments) if root.name in _MPI_LAUNCHERS else 1)
    return next((launch[1] for start in starts if (launch := split_launch(arguments[start:]))), None)


def _fits(rule: EngineRule, root: Process, ports: tuple[int, ...], place: Mapping[str, str]) -> bool:
    return (
        (rule.process is None or rule.process[:_KERNEL_NAME_CHARACTERS] == root.name)
        and (rule.port is None or rule.port in ports)
        and (rule.pod_prefix is None or place.get("pod", "").startswith(rule.pod_prefix))
    )


def _tree(root_pid: int, children: Mapping[int, list[int]]) -> set[int]:
    tree, waiting = set(), [root_pid]
    while waiting:
        if (pid := waiting.pop()) not in tree:
            tree.add(pid)
            waiting += children.get(pid, [])
    return tree
