"""Tracks the engines that run on this node, and binds each span to the engine that sent it.

A span does not say which process or GPUs it came from. Binding finds the engine, so that the agent can write
the engine's deployment, replica and GPUs on the span. When several engines fit, it reports that and does not
guess.
"""

import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tailgauge_agent.shared.engines.identity import derive_deployment_name
from tailgauge_agent.shared.engines.registry import OTHER_ENGINE
from tailgauge_agent.shared.engines.sglang import has_mixed_chunks
from tailgauge_agent.shared.engines.spec import EngineSpec
from tailgauge_agent.shared.otlp.messages import PeerAddress
from tailgauge_agent.shared.protocol import DEFAULT_DEPLOYMENT, REPLICA_KEY
from tailgauge_agent.sources.engine.command_line import find_engine_by_ray_title
from tailgauge_agent.sources.engine.discovery import EngineDiscovery, RunningEngine
from tailgauge_agent.sources.engine.tap_links import TapLinker
from tailgauge_agent.sources.gpu.nvml_supervisor import GpuUse
from tailgauge_agent.sources.host import sockets
from tailgauge_agent.sources.host.procfs import ProcessStat, Procfs

_MAX_REMEMBERED_PEERS = 256  # Connections whose engine is known without reading /proc again.
_GPU_NAME_CHARACTERS = 12  # So much of a GPU's UUID goes into a replica's name.


class BindingHints(NamedTuple):
    """What a resource, its spans and its connection show about their sender."""

    service_name: str
    # The engines that make spans of this shape. Empty for other spans, such as an engine's start-up spans.
    kinds: Collection[EngineSpec] = ()
    replica: str | None = None
    gpus: Collection[str] = ()
    pid: int | None = None  # As the sender's own container numbers it.
    pod: str | None = None
    pod_uid: str | None = None
    peer: PeerAddress | None = None  # Where the connection came from.


class EngineBinding(NamedTuple):
    """What the agent writes on the spans of one engine."""

    deployment: str
    replica: str
    gpus: list[str]
    has_mixed_chunks: bool  # SGLang then makes tokens that end no step span, so its steps overstate gaps.


class UnboundSpanError(Exception):
    """The engine that sent a span is not known. The message says why."""


class EngineBinder:
    """The node's running engines.

    One thread refreshes them while the receivers' threads bind spans. A read of /proc can block,
    so no lock is held during one. Instead, a refresh replaces each collection and never changes it in place.
    The lock only keeps two receivers from naming engines at the same time.
    """

    def __init__(self, procfs: Procfs, discovery: EngineDiscovery, node: str) -> None:
        # Workers that Ray or MPI started, whose replica is unknown. They count as no engine's processes.
        self.unassigned_workers: list[RunningEngine] = []
        self.taps = discovery.taps
        self._tap_linker = TapLinker(procfs)
        self._procfs = procfs
        self._discovery = discovery
        self._node = node
        self._naming_lock = threading.Lock()
        self._running: dict[str, RunningEngine] = {}  # By the id of the root process.
        self._last_ended: list[RunningEngine] = []
        self._engine_by_peer: dict[PeerAddress, RunningEngine] = {}
        self._described: dict[str, RunningEngine] = {}  # Also the workers that are part of another engine.

    def refresh(self, processes: Mapping[int, ProcessStat]) -> None:
        """Updates the engines and the taps from the node's processes."""
        trees = sorted(
            self._discovery.find_trees(processes), key=lambda tree: (tree.is_detached_worker, tree.root.pid)
        )
        described = {}
        pids_by_engine: dict[RunningEngine, set[int]] = {}
        unassigned_workers = []
        for tree in trees:
            engine = self._described.get(tree.root.id) or self._discovery.describe(tree, processes)
            described[tree.root.id] = engine
            owner = _find_owner(engine, pids_by_engine) if tree.is_detached_worker else engine
            if owner:
                pids_by_engine.setdefault(owner, set()).update(tree.pids)
            else:
                unassigned_workers.append(engine)

        for engine, pids in pids_by_engine.items():
            engine.ranks_by_pid = self._discovery.find_ranks(pids, processes)
            if pids != engine.pids:
                engine.container_pids = set(map(self._procfs.read_container_pid, pids))
                engine.pids = pids
        # This comes before the engines are published, so that none is sampled under another name first.
        self.taps.update(processes)
        self._tap_linker.refresh(self.taps.running, list(pids_by_engine))
        if ended := [engine for root_id, engine in self._running.items() if root_id not in described]:
            self._last_ended = ended
        self._described = described
        self._running = {engine.root_process.id: engine for engine in pids_by_engine}
        self.unassigned_workers = unassigned_workers

    def add_gpus(self, gpu_uses: Iterable[GpuUse]) -> None:
        """Adds the GPUs that the engines' processes use to those engines."""
        for use in gpu_uses:
            for engine in self._running.values():
                if use.pid in engine.pids and use.gpu not in engine.gpus and not engine.has_declared_gpus:
                    engine.gpus = engine.gpus | {use.gpu}

    def derive_names(self, engine: RunningEngine, model: str | None) -> None:
        """Names the samples of an engine whose metrics can make a deployment, in case it sends no spans.

        The replica gets the name that its spans would. It keeps that, unless its GPUs were not yet known.
        """
        if engine.derived_deployment is None:
            pod, namespace = map(engine.container_labels.get, ("pod", "namespace"))
            engine.derived_deployment = derive_deployment_name(engine.kind.name, model, pod, namespace)
        if engine.replica or engine.tap_deployment:
            return
        if not (engine.derived_replica or "").startswith(self._name_place(engine)):
            name = self._make_replica_name(engine)
            is_taken = any(other.derived_replica == name for other in self.list_running())
            engine.derived_replica = f"{name}/{engine.root_process.pid}" if is_taken else name

    def list_running(self) -> list[RunningEngine]:
        return list(self._running.values())

    def bind(self, hints: BindingHints) -> EngineBinding:
        """Finds the one engine that fits the hints, or raises `UnboundSpanError`."""
        engine = self._find_engine(hints)
        if engine.service_name is None and self._is_from_another_machine(engine, hints):
            raise UnboundSpanError("it came from an address that is neither this node's nor its engine's")
        with self._naming_lock:
            # Only a request's span fixes the names. Start-up spans come before the engine has its GPUs,
            # which are part of the replica's name.
            if hints.kinds:
                engine.is_service_name_from_span |= engine.service_name != hints.service_name
                engine.service_name = hints.service_name
                engine.replica = engine.replica or hints.replica or self._make_replica_name(engine)
            return self._build_binding(engine)

    def bind_to(self, engine: RunningEngine, hints: BindingHints) -> EngineBinding:
        """Like `bind`, for spans that are known to come from this engine because it holds their connection.

        The engine keeps the first names that it gets, and cannot take another engine's replica name.
        """
        with self._naming_lock:
            if hints.kinds and engine.service_name is None:
                engine.service_name = hints.service_name
                engine.is_service_name_from_span = True
            if hints.kinds and not engine.replica:
                is_taken = any(other.replica == hints.replica for other in self._running.values())
                if hints.replica and not is_taken:
                    engine.replica = hints.replica
                else:
                    engine.replica = self._make_replica_name(engine)
            return self._build_binding(engine)

    def find_deployment_behind_tap(self, hints: BindingHints) -> str | None:
        """Returns the deployment of the engine behind a tap that was given none, unless it is in doubt."""
        deployments = {
            engine.deployment
            for engine in self._tap_linker.list_engines_behind(hints.service_name)
            if not self._is_from_another_machine(engine, hints)
        }
        return deployments.pop() if len(deployments) == 1 else None

    def claim_deployment(self, engine: RunningEngine, name: str) -> bool:
        """Returns whether an engine may send spans under this deployment name.

        An engine that has no name yet takes this one permanently, unless another engine is known to have it.
        """
        engine_names = (engine.service_name, engine.configured_deployment, engine.kind.default_service_name)
        if name in engine_names or name.startswith(DEFAULT_DEPLOYMENT):
            return True
        with self._naming_lock:
            if engine.service_name is not None:
                return False
            taken_names = {
                other.deployment
                for other in self._running.values()
                if other.configured_deployment or (other.service_name and not other.is_service_name_from_span)
            }
            if name in taken_names and not engine.configured_deployment:
                return False
            engine.service_name = name
            engine.is_service_name_from_span = True
        return True

    def _find_engine(self, hints: BindingHints) -> RunningEngine:
        # An engine flushes its last spans as it exits, so they may arrive after it has gone.
        matches = _select_matching(self.list_running(), hints) or _select_matching(self._last_ended, hints)
        if len(matches) > 1 and hints.peer:
            matches = self._select_connected(hints.peer, matches) or matches
        elif not matches and hints.peer and hints.kinds:
            # The engine may have got a wrong name from a stray span. Its own connection corrects that.
            named_by_span = [engine for engine in self.list_running() if engine.is_service_name_from_span]
            matches = self._select_connected(hints.peer, named_by_span)
        matches = [engine for engine in matches if not engine.is_worker] or matches
        if not matches:
            raise UnboundSpanError("no engine on this node fits it")
        if len(matches) > 1:
            raise UnboundSpanError(f"{len(matches)} engines fit it; give each its own {REPLICA_KEY}")
        return matches[0]

    def _build_binding(self, engine: RunningEngine) -> EngineBinding:
        engine.keeps_default_deployment = True  # Its samples must have the name that its spans have.
        return EngineBinding(
            deployment=engine.deployment,
            replica=engine.replica or self._make_replica_name(engine),
            gpus=sorted(engine.gpus),
            has_mixed_chunks=has_mixed_chunks(engine.arguments or ()),
        )

    def _is_from_another_machine(self, engine: RunningEngine, hints: BindingHints) -> bool:
        """Whether the span's connection provably comes from neither this node nor the engine's pod."""
        if not hints.peer or (hints.pod and hints.pod == engine.container_labels.get("pod")):
            return False
        host_without_zone = hints.peer[0].partition("%")[0]
        address = sockets.parse_address(host_without_zone)
        engine_addresses = sockets.read_local_addresses(self._procfs, engine.root_process.pid)
        local_addresses = engine_addresses | sockets.read_local_addresses(self._procfs, "self")
        if address.version != 4 or address.is_loopback or not local_addresses:
            return False  # Only IPv4 addresses can be read, so nothing is proved about any other.
        return address not in local_addresses

    def _select_connected(self, peer: PeerAddress, engines: Sequence[RunningEngine]) -> list[RunningEngine]:
        """Returns the engines that hold the other end of a connection.

        That tells identical engines apart even if their spans declare nothing.
        """
        remembered = self._engine_by_peer.get(peer)
        if remembered and remembered in engines:
            return [remembered]
        connected = []
        with suppress(ValueError):  # The peer may not be an IP address.
            address = sockets.parse_address(peer[0])
            for engine in engines:
                if self._holds_connection(engine, address, peer[1]):
                    connected.append(engine)
        if len(connected) == 1:
            recent_peers = list(self._engine_by_peer.items())[-_MAX_REMEMBERED_PEERS:]
            self._engine_by_peer = dict(recent_peers) | {peer: connected[0]}
        return connected

    def _holds_connection(self, engine: RunningEngine, address: sockets.IpAddress, port: int) -> bool:
        root_pid = engine.root_process.pid
        socket_links = {
            socket.link
            for socket in sockets.find_sockets_on_port(self._procfs, root_pid, port)
            if socket.address == address
        }
        if not socket_links:
            return False
        if socket_links & sockets.list_open_files(self._procfs, engine.pids):
            return True
        # The engine's open files may be hidden. But if it has a network of its own, the address is enough.
        return not address.is_loopback and not sockets.is_in_agent_network(self._procfs, root_pid)

    def _name_place(self, engine: RunningEngine) -> str:
        return f"{self._node}/{min(engine.gpus)[:_GPU_NAME_CHARACTERS]}" if engine.gpus else self._node

    def _make_replica_name(self, engine: RunningEngine) -> str:
        """Returns a name such as "gpu-07/GPU-1a2b3c4d", from the node and the engine's first GPU.

        The name should be the same after a restart of the engine or the agent, whichever engine sends first.
        So engines that would share a name add their pod or their port, and only as a last resort their pid.
        """
        first_gpu = min(engine.gpus, default=None)
        name = self._name_place(engine)
        others = [other for other in self._running.values() if other is not engine]
        siblings = [
            other
            for other in others
            if other.kind == engine.kind
            and not other.is_worker
            and min(other.gpus, default=None) == first_gpu
            and (other.service_name is None or other.deployment == engine.deployment)
        ]
        if not siblings:
            return name
        if pod := engine.container_labels.get("pod"):
            name = f"{name}/{pod}"
        elif engine.ports and all(sibling.ports != engine.ports for sibling in siblings):
            name = f"{name}:{engine.ports[0]}"
        else:
            return f"{name}/{engine.root_process.pid}"
        if any(other.replica == name for other in others):
            return f"{name}/{engine.root_process.pid}"
        return name


def _find_owner(worker: RunningEngine, engines: Collection[RunningEngine]) -> RunningEngine | None:
    """Returns the engine on this node that a detached worker is part of, or None if that is unknown.

    The first worker of a replica whose server is elsewhere stands for that replica itself.
    """
    for engine in engines:
        if worker.replica and (engine.deployment, engine.replica) == (worker.deployment, worker.replica):
            return engine
    if container := worker.container_labels.get("container"):
        servers = [
            engine
            for engine in engines
            if engine.container_labels.get("container") == container and not engine.is_worker
        ]
        if len(servers) == 1 and find_engine_by_ray_title(worker.root_process.name):
            return servers[0]
    return worker if worker.replica else None


def _select_matching(engines: Sequence[RunningEngine], hints: BindingHints) -> list[RunningEngine]:
    """Returns the engines that could have sent the span, narrowed down to the likeliest where possible."""
    matches = [engine for engine in engines if _could_be_sender(engine, hints)]
    if not hints.service_name.startswith(DEFAULT_DEPLOYMENT):
        matches = [engine for engine in matches if engine.service_name == hints.service_name] or matches
    matches = [engine for engine in matches if engine.gpus & set(hints.gpus)] or matches
    if hints.replica:
        matches = [engine for engine in matches if engine.replica == hints.replica] or matches
    return matches


def _could_be_sender(engine: RunningEngine, hints: BindingHints) -> bool:
    if hints.kinds and engine.kind not in (*hints.kinds, OTHER_ENGINE):
        return False
    if hints.pid is not None and hints.pid not in engine.container_pids:
        return False
    if (
        _conflict(hints.replica, engine.replica)
        or _conflict(hints.pod_uid, engine.container_labels.get("pod_uid"))
        or _conflict(hints.pod, engine.container_labels.get("pod"))
    ):
        return False
    if hints.service_name in (engine.service_name, engine.deployment):
        return True
    # An engine whose name is not known yet fits any name, but only on a span of the engine's own shape.
    return engine.service_name is None and bool(hints.kinds)


def _conflict(declared: str | None, actual: str | None) -> bool:
    """Whether both values are known, and they differ."""
    return declared is not None and actual is not None and declared != actual
