"""Congestion and errors of the node's InfiniBand and RoCE ports, added up."""

from pathlib import Path

from tailgauge_agent.sources.procfs import read_text
from tailgauge_agent.sources.totals import Totals

_CONGESTION, _ERRORS = "fabric_congestion_per_second", "fabric_errors_per_second"
_BYTES_PER_WORD = 4
_COUNTERS = {
    "hw_counters/np_cnp_sent": (_CONGESTION, 1),
    "hw_counters/rp_cnp_handled": (_CONGESTION, 1),
    "hw_counters/np_ecn_marked_roce_packets": (_CONGESTION, 1),
    "counters/port_xmit_discards": (_CONGESTION, 1),
    "hw_counters/out_of_buffer": (_ERRORS, 1),
    "hw_counters/packet_seq_err": (_ERRORS, 1),
    "hw_counters/local_ack_timeout_err": (_ERRORS, 1),
    # It counts clock ticks, which would drown the events above.
    "counters/port_xmit_wait": ("fabric_transmit_waits_per_second", 1),
    "counters/port_xmit_data": ("fabric_tx_bytes_per_second", _BYTES_PER_WORD),
    "counters/port_rcv_data": ("fabric_rx_bytes_per_second", _BYTES_PER_WORD),
}


class Fabric:
    def __init__(self, sys_root: Path = Path("/sys")) -> None:
        self.problems: dict[str, str] = {}
        self._devices = sys_root / "class/infiniband"
        self._totals: Totals[tuple[str, str]] = Totals()
        self._read_at = 0.0

    def read(self, now: float) -> dict[str, float]:
        elapsed_seconds, self._read_at = now - self._read_at, now
        ports = [str(port) for port in self._devices.glob("*/ports/*")]
        # A file may hold "N/A (no PMA)", or fail to read.
        texts = {(port, file): read_text(f"{port}/{file}").strip() for port in ports for file in _COUNTERS}
        totals = {key: int(text) for key, text in texts.items() if text.isdecimal()}
        why_none = (
            "its ports' counters cannot be read" if ports else "this node has no InfiniBand or RoCE port"
        )
        self.problems = {} if totals else {_CONGESTION: why_none}
        values: dict[str, float] = {}
        for (_, file), increase in self._totals.increases(totals).items():
            name, factor = _COUNTERS[file]
            values[name] = values.get(name, 0) + increase * factor / elapsed_seconds
        return values
