"""Finds the engine or the tap that holds the other end of a connection to the agent."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tailgauge_agent.otlp.messages import Peer
from tailgauge_agent.sources import sockets
from tailgauge_agent.sources.discovery import Engine
from tailgauge_agent.sources.procfs import Procfs
from tailgauge_agent.sources.tap_discovery import TapProcess

LocalSender = Engine | TapProcess

# Reading the kernel's table of sockets takes milliseconds, and SGLang sends many batches a second.
_REMEMBERED_SECONDS = 4
_MAX_REMEMBERED = 256


class _Owner(NamedTuple):
    sender: LocalSender
    path: str  # Under /proc. While it still leads to `link`, the connection is still the sender's.
    link: str | None
    found_seconds: float


class ConnectionOwners:
    def __init__(self, procfs: Procfs, senders: Callable[[], Sequence[LocalSender]]) -> None:
        """Where two of the `senders` share a process, the earlier one owns its connections."""
        self._procfs, self._senders = procfs, senders
        self._remembered: dict[tuple[Peer, int], _Owner] = {}

    def find(self, peer: Peer, agent_port: int) -> LocalSender | None:
        key = ((peer[0], peer[1]), agent_port)
        owner = self._remembered.get(key)
        is_fresh = owner and time.monotonic() - owner.found_seconds < _REMEMBERED_SECONDS
        if owner and is_fresh and self._procfs.link(owner.path) == owner.link:
            return owner.sender
        if owner := self._search(peer, agent_port):
            self._remembered = dict(list(self._remembered.items())[-_MAX_REMEMBERED:]) | {key: owner}
        return owner.sender if owner else None

    def _search(self, peer: Peer, agent_port: int) -> _Owner | None:
        address = sockets.plain_address(peer[0].partition("%")[0])
        in_own_pod = []
        for sender in self._senders():
            pids = sorted(sender.pids)
            pid = next((pid for pid in pids if self._procfs.process(pid)), None)
            if pid is None:
                continue
            shares_our_network = sockets.shares_our_network(self._procfs, pid)
            if address.is_loopback and not shares_our_network:  # Each pod has a loopback of its own.
                continue
            links = {
                socket.link
                for socket in sockets.sockets_on(self._procfs, pid, peer[1])
                if socket.address == address and socket.remote_port == agent_port and socket.established
            }
            if not links:
                continue
            may_look = False
            for path, link in sockets.descriptors(self._procfs, pids):
                if link in links:
                    return _Owner(sender, path, link, time.monotonic())
                may_look = True
            if not (may_look or shares_our_network or self._shares_network_of_init(pid)):
                path = f"{pid}/fd/0"
                in_own_pod.append(_Owner(sender, path, self._procfs.link(path), time.monotonic()))
        # Without CAP_SYS_PTRACE we see a pod's sockets, and not which of its processes holds each.
        return in_own_pod[0] if len(in_own_pod) == 1 else None

    def _shares_network_of_init(self, pid: int) -> bool:
        return sockets.own_addresses(self._procfs, pid) == sockets.own_addresses(self._procfs, 1)
