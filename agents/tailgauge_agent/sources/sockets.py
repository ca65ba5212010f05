"""A process's TCP sockets, in whichever network namespace it is."""

import re
import sys
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from tailgauge_agent.sources.procfs import Procfs

Address = IPv4Address | IPv6Address
_ESTABLISHED, _LISTENING = "01", "0A"
_LOCAL_ADDRESS = re.compile(r"\|-- (\S+)\n\s+/32 host LOCAL")


class Socket(NamedTuple):
    address: Address
    port: int
    listening: bool
    link: str  # As it appears under /proc/PID/fd.
    remote_port: int
    established: bool


def plain_address(address: str | bytes) -> Address:
    parsed = ip_address(address)
    return getattr(parsed, "ipv4_mapped", None) or parsed


def sockets_on(procfs: Procfs, pid: int, port: int) -> Iterator[Socket]:
    """Those with this local port in the process's namespace, whoever owns them."""
    for table in ("tcp", "tcp6"):
        for line in procfs.read(f"{pid}/net/{table}", whole=True).splitlines():
            if f":{port:04X} " in line and (fields := line.split())[1].endswith(f":{port:04X}"):
                raw = bytes.fromhex(fields[1].partition(":")[0])
                # The kernel prints each 32-bit word in the machine's own byte order.
                words = (
                    int.from_bytes(raw[at : at + 4]).to_bytes(4, sys.byteorder)
                    for at in range(0, len(raw), 4)
                )
                yield Socket(
                    plain_address(b"".join(words)),
                    port,
                    listening=fields[3] == _LISTENING,
                    link=f"socket:[{fields[9]}]",
                    remote_port=int(fields[2].partition(":")[2], 16),
                    established=fields[3] == _ESTABLISHED,
                )


def open_files(procfs: Procfs, pids: Iterable[int]) -> set[str]:
    """Empty if we may not look, as at another user's process without CAP_SYS_PTRACE."""
    return {link for _, link in descriptors(procfs, pids)}


def descriptors(procfs: Procfs, pids: Iterable[int]) -> Iterator[tuple[str, str]]:
    """Yields the path under /proc of each open descriptor that we may look at, and what it leads to."""
    paths = (f"{pid}/fd/{number}" for pid in pids for number in procfs.numbered(f"{pid}/fd"))
    return ((path, link) for path in paths if (link := procfs.link(path)))


def own_addresses(procfs: Procfs, pid: int | str) -> set[Address]:
    """The IPv4 addresses of the process's namespace, without loopback."""
    found = map(ip_address, _LOCAL_ADDRESS.findall(procfs.read(f"{pid}/net/fib_trie", whole=True)))
    return {address for address in found if not address.is_loopback}


def main_address(procfs: Procfs, pid: int) -> Address | None:
    """Of a pod with several interfaces, the address nearest its default gateway: the others may be RDMA's."""
    routes = (line.split() for line in procfs.read(f"{pid}/net/route", whole=True).splitlines()[1:])
    default = next((route[2] for route in routes if route[1] == "00000000"), "00000000")
    gateway = int.from_bytes(int(default, 16).to_bytes(4, sys.byteorder))
    return min(own_addresses(procfs, pid), key=lambda address: int(address) ^ gateway, default=None)


def shares_our_network(procfs: Procfs, pid: int) -> bool:
    if theirs := procfs.link(f"{pid}/ns/net"):
        return theirs == procfs.link("self/ns/net")
    return own_addresses(procfs, pid) == own_addresses(procfs, "self")
