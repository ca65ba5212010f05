"""The engines that are running on this node, and which of them sent a span."""

import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tailgauge_agent.otlp.messages import Peer
from tailgauge_agent.protocol import DEFAULT_DEPLOYMENT, REPLICA_KEY
from tailgauge_agent.sources import sockets
from tailgauge_agent.sources.discovery import Discovery, Engine
from tailgauge_agent.sources.engine_kinds import OTHER, Kind
from tailgauge_agent.sources.gpus import GpuUse
from tailgauge_agent.sources.process_table import ProcessTable
from tailgauge_agent.sources.procfs import Procfs

_MAX_PEERS = 256


class Clues(NamedTuple):
    """What a resource and its spans say of their sender."""

    service: str
    kinds: Collection[Kind] = ()  # The engines that make spans of this shape.
    replica: str | None = None
    gpus: Collection[str] = ()
    pid: int | None = None
    pod: str | None = None
    pod_uid: str | None = None
    peer: Peer | None = None  # Where the connection came from.


class Binding(NamedTuple):
    deployment: str
    replica: str
    gpus: list[str]
    has_mixed_chunks: bool  # SGLang then makes tokens that end no step span.


class UnboundError(Exception):
    """Says why a span's engine is not known."""


class Engines:
    """The sampler refreshes it while receivers look things up. /proc can block, so no lock covers it."""

    def __init__(self, procfs: Procfs, discovery: Discovery, node: str) -> None:
        self._procfs, self._discovery, self._node = procfs, discovery, node
        self._lock = threading.Lock()
        self._running: dict[str, Engine] = {}
        self._last_ended: list[Engine] = []
        self._senders: dict[Peer, Engine] = {}
        self._table_version = -1

    def refresh(self, table: ProcessTable, gpu_uses: Iterable[GpuUse]) -> list[Engine]:
        if table.version != self._table_version:
            self._table_version = table.version
            running = {}
            for root, (kind, pids) in self._discovery.roots(table.processes).items():
                running[root.id] = engine = self._running.get(root.id) or self._discovery.describe(root, kind)
                if pids != engine.pids:
                    engine.pids, engine.inner_pids = pids, set(map(self._procfs.innermost_pid, pids))
            self._last_ended = [
                engine for key, engine in self._running.items() if key not in running
            ] or self._last_ended
            self._discovery.adopt_ray_workers(list(running.values()), table.processes)
            self._running = running
        for use in gpu_uses:
            for engine in self._running.values():
                if use.pid in engine.pids and use.gpu not in engine.gpus and not engine.gpus_declared:
                    engine.gpus = engine.gpus | {use.gpu}
        return list(self._running.values())

    def running(self) -> list[Engine]:
        return list(self._running.values())

    def bind(self, clues: Clues) -> Binding:
        # An engine flushes its last spans as it exits.
        matches = _fitting(list(self._running.values()), clues) or _fitting(self._last_ended, clues)
        if len(matches) > 1 and clues.peer:
            matches = self._connected_from(clues.peer, matches) or matches
        elif not matches and clues.peer and clues.kinds:
            # A name that was learned from a stray span gives way to the engine's own connection.
            misnamed = [engine for engine in list(self._running.values()) if engine.service_learned]
            matches = self._connected_from(clues.peer, misnamed)
        if not matches:
            raise UnboundError("no engine on this node fits it")
        if len(matches) > 1:
            raise UnboundError(f"{len(matches)} engines fit it; give each its own {REPLICA_KEY}")
        engine = matches[0]
        if engine.service is None and self._is_from_elsewhere(engine, clues):
            raise UnboundError("it came from an address that is neither this node's nor its engine's")
        with self._lock:
            if clues.kinds:
                engine.service_learned |= engine.service != clues.service
                engine.service = clues.service
                engine.replica = engine.replica or clues.replica or self._new_name(engine)
            # Start-up spans come before the GPUs are known, and must not fix the name.
            return self._binding(engine)

    def claim_deployment(self, engine: Engine, name: str) -> bool:
        """Returns whether an engine may send spans under this name. One without a name takes it for good."""
        if name in (engine.service, engine.renamed, engine.kind.service) or name.startswith(
            DEFAULT_DEPLOYMENT
        ):
            return True
        with self._lock:
            taken_names = {
                other.deployment
                for other in self._running.values()
                if other.renamed or (other.service and not other.service_learned)
            }
            if engine.service is not None or (name in taken_names and not engine.renamed):
                return False
            engine.service, engine.service_learned = name, True
        return True

    def bind_to(self, engine: Engine, clues: Clues) -> Binding:
        """As `bind`, for spans that are known to come from this engine."""
        with self._lock:
            if clues.kinds and engine.service is None:  # A default name is kept for good too.
                engine.service, engine.service_learned = clues.service, True
            if clues.kinds and not engine.replica:
                is_taken = any(other.replica == clues.replica for other in self._running.values())
                engine.replica = (not is_taken and clues.replica) or self._new_name(engine)
            return self._binding(engine)

    def _binding(self, engine: Engine) -> Binding:
        replica = engine.replica or self._new_name(engine)
        has_mixed_chunks = "--enable-mixed-chunk" in (engine.arguments or ())
        return Binding(engine.deployment, replica, sorted(engine.gpus), has_mixed_chunks)

    def _is_from_elsewhere(self, engine: Engine, clues: Clues) -> bool:
        if not clues.peer or (clues.pod and clues.pod == engine.place.get("pod")):
            return False
        address = sockets.plain_address(clues.peer[0].partition("%")[0])
        known = sockets.own_addresses(self._procfs, engine.root.pid) | sockets.own_addresses(
            self._procfs, "self"
        )
        return address.version == 4 and not address.is_loopback and bool(known) and address not in known

    def _connected_from(self, peer: Peer, engines: Sequence[Engine]) -> list[Engine]:
        """Twins that declare nothing still differ in who holds the other end of the connection."""
        if (known := self._senders.get(peer)) and known in engines:
            return [known]
        holders = []
        with suppress(ValueError):
            address = sockets.plain_address(peer[0])
            for engine in engines:
                links = {
                    one.link
                    for one in sockets.sockets_on(self._procfs, engine.root.pid, peer[1])
                    if one.address == address
                }
                if links and (
                    links & sockets.open_files(self._procfs, engine.pids)
                    or not (address.is_loopback or sockets.shares_our_network(self._procfs, engine.root.pid))
                ):
                    holders.append(engine)
        if len(holders) == 1:
            self._senders = dict(list(self._senders.items())[-_MAX_PEERS:]) | {peer: holders[0]}
        return holders

    def _new_name(self, engine: Engine) -> str:
        """A name that is the same after a restart of the engine or the agent, whoever speaks first."""
        name = "/".join([self._node, *(gpu[:12] for gpu in sorted(engine.gpus)[:1])])
        others = [other for other in self._running.values() if other is not engine]
        twins = [
            other
            for other in others
            if sorted(other.gpus)[:1] == sorted(engine.gpus)[:1] and other.kind == engine.kind
        ]
        twins = [twin for twin in twins if twin.service is None or twin.deployment == engine.deployment]
        if not twins:
            return name
        if pod := engine.place.get("pod"):
            name = f"{name}/{pod}"
        elif engine.ports and all(twin.ports != engine.ports for twin in twins):
            name = f"{name}:{engine.ports[0]}"
        else:
            return f"{name}/{engine.root.pid}"
        return f"{name}/{engine.root.pid}" if any(other.replica == name for other in others) else name


def _fitting(engines: Sequence[Engine], clues: Clues) -> list[Engine]:
    def same(said: object, known: object) -> bool:
        return said is None or known is None or said == known

    possible = [
        engine
        for engine in engines
        if (not clues.kinds or engine.kind in (*clues.kinds, OTHER))
        and (clues.pid is None or clues.pid in engine.inner_pids)
        and same(clues.replica, engine.replica)
        and same(clues.pod_uid, engine.place.get("pod_uid"))
        and same(clues.pod, engine.place.get("pod"))
        # One that has not said its name fits only a span of its own shape.
        and (
            engine.service == clues.service
            or (engine.service is None and bool(clues.kinds))
            or clues.service == engine.deployment
        )
    ]
    if not clues.service.startswith("unknown_service"):
        possible = [engine for engine in possible if engine.service == clues.service] or possible
    possible = [engine for engine in possible if engine.gpus & set(clues.gpus)] or possible
    return [engine for engine in possible if clues.replica and engine.replica == clues.replica] or possible
