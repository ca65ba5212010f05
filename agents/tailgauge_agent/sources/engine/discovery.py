"""Finds the engines among a node's processes, and reads what each one declares about itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tailgauge_agent.config import EngineRule
from tailgauge_agent.otel_environment import parse_otel_pairs
from tailgauge_agent.shared.engines.registry import OTHER_ENGINE
from tailgauge_agent.shared.engines.spec import EngineSpec
from tailgauge_agent.shared.engines.tensorrt_llm import DISAGGREGATED_MPI_COMMAND, MPI_WRAPPER
from tailgauge_agent.shared.protocol import DEFAULT_DEPLOYMENT, DEPLOYMENT_KEY, GPUS_KEY, REPLICA_KEY
from tailgauge_agent.sources.engine.command_line import (
    find_engine_by_mpi_worker,
    find_engine_by_ray_title,
    find_engine_by_title,
    find_flag_value,
    find_rank_in_title,
    is_python,
    parse_engine_launch,
    read_flags,
)
from tailgauge_agent.sources.engine.multi_node import LaunchFacts, find_placement
from tailgauge_agent.sources.engine.tap_discovery import TapDiscovery
from tailgauge_agent.sources.host.cgroups import CgroupReader
from tailgauge_agent.sources.host.process_table import iter_ancestors
from tailgauge_agent.sources.host.procfs import ProcessStat, Procfs

_MAX_PROCESS_NAME_CHARACTERS = 15  # The kernel cuts a process's name to this length.
_MAX_PORT_DIGITS = 5
_SERVICE_NAME_FLAGS = ("--otlp-service-name",)
_TRACING_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "TAILGAUGE_TOKEN_GAPS")
_MPI_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "hydra_pmi_proxy")
_RAY_PROCESS_PREFIX = "ray::"
_RAY_DAEMON = "raylet"


@dataclass(eq=False)
class RunningEngine:
    """One engine that runs on this node: a server's first process and all of its workers.

    On the other nodes of a replica that has several, it is only workers.
    """

    kind: EngineSpec
    root_process: ProcessStat
    container_labels: dict[str, str]  # Its container and its pod, if it has them.
    # The deployment name that its spans carry. None until its environment or one of its spans shows it.
    service_name: str | None
    configured_deployment: str | None  # The name that the agent's config file gives it instead.
    replica: str | None
    gpus: set[str]  # UUIDs. The set never shrinks, because spans still arrive while an engine shuts down.
    has_declared_gpus: bool  # The user named its GPUs, so those that it is seen to use are not added.
    ports: tuple[int, ...]  # The ports on which its metrics may be.
    metrics_url: str | None  # From the agent's config file.
    has_explicit_port: bool  # The user chose its port, as opposed to leaving the engine's default.
    # The arguments after its launcher, or None if they cannot be seen. They may hold secrets.
    arguments: list[str] | None = field(repr=False)
    is_worker: bool = False  # It works for a head elsewhere, which has the requests and the metrics.
    node_count: int | None = None  # Set if its launch shows that its replica has several nodes.
    # If so, `service_name` is less certain, because that span may have been another program's.
    is_service_name_from_span: bool = False
    tap_deployment: str | None = None  # That of the tap in front of it, for use if it has no name of its own.
    # The names for the samples of an engine that sends no spans and that nobody has named.
    derived_deployment: str | None = None
    derived_replica: str | None = None
    # Set if it may send spans, or if other nodes must arrive at the same name. No derived one is used then.
    keeps_default_deployment: bool = False
    pids: set[int] = field(default_factory=set)
    # The same processes, by the pids that they have inside their container. Its spans give these.
    container_pids: set[int] = field(default_factory=set)
    ranks_by_pid: dict[int, str] = field(default_factory=dict)  # The data-parallel ranks that are known.

    @property
    def deployment(self) -> str:
        """The deployment of its spans, if it sends any."""
        return self._given_deployment or self.kind.default_service_name or DEFAULT_DEPLOYMENT

    @property
    def _given_deployment(self) -> str | None:
        return self.configured_deployment or self.service_name or self.tap_deployment

    @property
    def has_tracing_flag(self) -> bool:
        """Whether its command line turns tracing on. A file of options may do so too, which is not read."""
        return self.kind.spans is not None and any(
            "trace" in flag for flag in read_flags(self.arguments or ())
        )

    @property
    def labels(self) -> dict[str, str]:
        """The labels that tie samples to this engine's replica."""
        derived_deployment = None if self.keeps_default_deployment else self.derived_deployment
        labels = {"deployment": self._given_deployment or derived_deployment or self.deployment}
        if replica := self.replica or self.derived_replica:
            labels["replica"] = replica
        return labels

    def get_process_labels(self, pid: int) -> dict[str, str]:
        """Returns the labels for the samples of one of its processes."""
        labels = self.labels
        if rank := self.ranks_by_pid.get(pid):
            labels["rank"] = rank
        if self.is_worker:
            labels["remote_worker"] = "true"
        return labels


class ProcessTree(NamedTuple):
    """A process that stands for an engine or for one of its workers, with all of its descendants."""

    root: ProcessStat
    kind: EngineSpec
    pids: set[int]
    is_detached_worker: bool  # Ray or MPI has started it, so it does not descend from its server.


class _CommandLine(NamedTuple):
    """What a process's name and command line show."""

    launched_kind: EngineSpec | None = None  # The engine whose server it starts.
    detached_kind: EngineSpec | None = None  # The engine whose detached worker it is.
    titled_kind: EngineSpec | None = None  # The engine that has given it its title.
    rank: str | None = None
    can_embed_engine: bool = False


class EngineDiscovery:
    """Recognizes engines by their command lines and process titles, and by the config file's rules."""

    def __init__(self, procfs: Procfs, cgroups: CgroupReader, rules: Sequence[EngineRule]) -> None:
        self.unused_rules = list(rules)  # The rules that have matched no engine so far.
        self.taps = TapDiscovery(procfs, cgroups)
        self._procfs = procfs
        self._cgroups = cgroups
        self._rules = rules
        # By pid, start time and name. Reading every command line at each scan would cost more than the rest
        # of the scan.
        self._command_lines: dict[tuple[int, int, str], _CommandLine] = {}

    def find_trees(self, processes: Mapping[int, ProcessStat]) -> list[ProcessTree]:
        """Returns the process trees of the engines and of the detached workers.

        An engine that another engine has started, such as Ollama's llama-server, is part of the outer one.
        """
        user_processes = [process for process in processes.values() if not process.is_kernel_thread]
        previous = self._command_lines
        self._command_lines = {}
        for process in user_processes:
            key = _get_key(process)
            self._command_lines[key] = previous.get(key) or self._read_command_line(process)
        child_pids: dict[int, list[int]] = {}
        for process in user_processes:
            child_pids.setdefault(process.parent_pid, []).append(process.pid)
        trees = [
            ProcessTree(root, kind, _collect_tree(root.pid, child_pids), self._is_detached(root))
            for root, kind in self._find_kinds_by_root(user_processes, processes).items()
        ]
        descendants = {pid for tree in trees for pid in tree.pids if pid != tree.root.pid}
        return [tree for tree in trees if tree.root.pid not in descendants]

    def find_ranks(self, pids: set[int], processes: Mapping[int, ProcessStat]) -> dict[int, str]:
        """Returns the data-parallel rank of each process whose title, or nearest such ancestor's, has one."""
        ranks_by_pid = {}
        for pid in pids:
            lineage = (processes[pid], *iter_ancestors(processes[pid], processes))
            if rank := next(
                filter(None, (self._get_command_line(process).rank for process in lineage)), None
            ):
                ranks_by_pid[pid] = rank
        return ranks_by_pid

    def describe(self, tree: ProcessTree, processes: Mapping[int, ProcessStat]) -> RunningEngine:
        """Reads a new engine's command line and environment, and applies the first rule that matches it.

        What the engine declares for OpenTelemetry wins over the rule, and the rule over its launch.
        """
        root = tree.root
        kind = tree.kind
        arguments = self._procfs.read_arguments(root.pid)
        container_labels = self._cgroups.read_labels(root.pid)
        environment = self._read_environment(tree, processes)
        declared = parse_otel_pairs(environment.get("OTEL_RESOURCE_ATTRIBUTES", ""))

        port_text = _find_port_text(kind, arguments, environment)
        is_port = port_text.isdecimal() and len(port_text) <= _MAX_PORT_DIGITS
        ports = (int(port_text),) if is_port else kind.default_ports
        if tree.is_detached_worker:
            ports = ()
        rule = self._take_matching_rule(root, ports, container_labels)
        engine_arguments = _find_engine_arguments(root, arguments)
        placement = find_placement(
            LaunchFacts(
                kind=kind,
                arguments=engine_arguments or [],
                environment=environment,
                namespace=container_labels.get("namespace"),
                is_detached_worker=tree.is_detached_worker,
                shares_pod_with_ray=self._shares_pod_with_ray(container_labels, processes),
                mpi_environments=self._read_mpi_environments(tree, processes),
            )
        )

        declared_deployment = declared.get(DEPLOYMENT_KEY)
        service_name = (
            declared_deployment
            or find_flag_value(arguments, _SERVICE_NAME_FLAGS)
            or environment.get("OTEL_SERVICE_NAME", "").strip()
            or declared.get("service.name")
        )
        gpus = declared.get(GPUS_KEY, "").split() or rule.gpus
        engine = RunningEngine(
            kind=kind,
            root_process=root,
            container_labels=container_labels,
            service_name=service_name or None,
            configured_deployment=None if declared_deployment else rule.deployment,
            replica=declared.get(REPLICA_KEY) or rule.replica or placement.replica,
            gpus=set(gpus),
            has_declared_gpus=bool(gpus),
            ports=ports,
            metrics_url=rule.metrics_url,
            has_explicit_port=port_text.isdecimal() or rule.port is not None,
            arguments=engine_arguments,
            is_worker=placement.is_worker,
            node_count=placement.node_count,
        )
        engine.keeps_default_deployment = (
            engine.has_tracing_flag
            or any(variable in environment for variable in _TRACING_VARIABLES)
            or engine.is_worker
            or bool(engine.replica)
        )
        return engine

    def _get_command_line(self, process: ProcessStat) -> _CommandLine:
        return self._command_lines.get(_get_key(process), _CommandLine())

    def _is_detached(self, process: ProcessStat) -> bool:
        return self._get_command_line(process).detached_kind is not None

    def _find_kinds_by_root(
        self, user_processes: Sequence[ProcessStat], processes: Mapping[int, ProcessStat]
    ) -> dict[ProcessStat, EngineSpec]:
        """Returns each process that stands for an engine or a detached worker, with that engine's kind."""
        kinds_by_root: dict[ProcessStat, EngineSpec] = {}
        for process, command_line in zip(user_processes, self._command_lines.values(), strict=True):
            parent = processes.get(process.parent_pid)
            if command_line.detached_kind:
                kinds_by_root[process] = command_line.detached_kind
            elif command_line.launched_kind:
                # The ranks that an MPI launcher starts are together one engine.
                root = parent if parent and parent.name in _MPI_LAUNCHERS else process
                kinds_by_root[root] = command_line.launched_kind
            elif command_line.titled_kind:
                # A worker also reveals an engine that is embedded in another program. But an orphaned
                # worker's parent is a reaper such as init, which must not be taken for the engine.
                root = parent if parent and self._get_command_line(parent).can_embed_engine else process
                kinds_by_root.setdefault(root, command_line.titled_kind)
        return kinds_by_root

    def _read_command_line(self, process: ProcessStat) -> _CommandLine:
        arguments = self._procfs.read_arguments(process.pid)
        launched_kind = None
        if launch := parse_engine_launch(arguments):
            launched_kind = launch.kind
        elif any(rule.process and _is_named(process, rule.process) for rule in self._rules):
            launched_kind = OTHER_ENGINE
        return _CommandLine(
            launched_kind=launched_kind,
            detached_kind=find_engine_by_ray_title(process.name) or find_engine_by_mpi_worker(arguments),
            titled_kind=find_engine_by_title(process.name),
            rank=find_rank_in_title(arguments[0]),
            can_embed_engine=process.name.startswith(_RAY_PROCESS_PREFIX) or is_python(arguments[0]),
        )

    def _read_environment(self, tree: ProcessTree, processes: Mapping[int, ProcessStat]) -> Mapping[str, str]:
        root = tree.root
        environment = self._procfs.read_environment(root.pid)
        if root.name in _MPI_LAUNCHERS:
            # The variables that `mpirun -x` sets are only in its ranks.
            rank_environments = self._read_mpi_environments(tree, processes)
            return environment | dict(rank_environments[0]) if rank_environments else environment
        # Setting a process's title wipes its environment from /proc. Its parent's is the next best thing.
        has_title = find_engine_by_title(root.name) or find_engine_by_ray_title(root.name)
        if not environment and has_title and root.parent_pid > 1:
            return self._procfs.read_environment(root.parent_pid)
        return environment

    def _read_mpi_environments(
        self, tree: ProcessTree, processes: Mapping[int, ProcessStat]
    ) -> list[Mapping[str, str]]:
        """Returns the environments that an MPI job has given to the tree's ranks. It may have none."""
        root = tree.root
        if root.name in _MPI_LAUNCHERS:
            ranks = [processes[pid] for pid in sorted(tree.pids) if processes[pid].parent_pid == root.pid]
            ranks = [
                rank
                for rank in ranks
                if self._get_command_line(rank).launched_kind
                and DISAGGREGATED_MPI_COMMAND not in self._procfs.read_arguments(rank.pid)
            ]
        elif tree.is_detached_worker:
            ranks = [root]
        else:
            ranks = [parent for parent in iter_ancestors(root, processes) if _is_named(parent, MPI_WRAPPER)]
        return [self._procfs.read_environment(rank.pid) for rank in ranks]

    def _shares_pod_with_ray(
        self, container_labels: Mapping[str, str], processes: Mapping[int, ProcessStat]
    ) -> bool:
        pod_uid = container_labels.get("pod_uid")
        return pod_uid is not None and any(
            process.name == _RAY_DAEMON and self._cgroups.read_labels(process.pid).get("pod_uid") == pod_uid
            for process in processes.values()
        )

    def _take_matching_rule(
        self, root: ProcessStat, ports: tuple[int, ...], container_labels: Mapping[str, str]
    ) -> EngineRule:
        """Returns the first rule that matches and marks it as used, or else returns an empty rule."""
        for rule in self._rules:
            if (
                (rule.process is None or _is_named(root, rule.process))
                and (rule.port is None or rule.port in ports)
                and (rule.pod_prefix is None or container_labels.get("pod", "").startswith(rule.pod_prefix))
            ):
                self.unused_rules = [unused for unused in self.unused_rules if unused is not rule]
                return rule
        return EngineRule()


def _get_key(process: ProcessStat) -> tuple[int, int, str]:
    """Returns a key that changes when the pid is reused, or when the process gets another name."""
    return process.pid, process.start_ticks, process.name


def _is_named(process: ProcessStat, name: str) -> bool:
    return process.name == name[:_MAX_PROCESS_NAME_CHARACTERS]


def _find_port_text(kind: EngineSpec, arguments: Sequence[str], environment: Mapping[str, str]) -> str:
    """Returns the port that a flag or a variable sets, unchecked, or "" if none does."""
    settings = [find_flag_value(arguments, kind.port_flags)]
    settings += [environment.get(variable) for variable in kind.port_variables]
    return next(filter(None, settings), "")


def _find_engine_arguments(root: ProcessStat, arguments: Sequence[str]) -> list[str] | None:
    """Returns the arguments after the engine's launcher, or None if the command line has no launcher.

    That is so when a process title has overwritten the command line, and for an engine that is embedded in
    another program, whose settings are in that program's code.
    """
    # After an MPI launcher's own flags, the engine's command may begin at any word.
    possible_starts = range(len(arguments)) if root.name in _MPI_LAUNCHERS else [0]
    for start in possible_starts:
        if launch := parse_engine_launch(arguments[start:]):
            return launch.arguments
    return None


def _collect_tree(root_pid: int, child_pids: Mapping[int, list[int]]) -> set[int]:
    """Returns the pids of a process and all its descendants."""
    tree: set[int] = set()
    pending_pids = [root_pid]
    while pending_pids:
        pid = pending_pids.pop()
        if pid not in tree:
            tree.add(pid)
            pending_pids += child_pids.get(pid, [])
    return tree
