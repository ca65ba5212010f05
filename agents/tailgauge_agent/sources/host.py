"""How busy and how contended the whole machine is: CPUs, pressure and disks."""

import re
from pathlib import Path

from tailgauge_agent.sources.procfs import Procfs, list_folder
from tailgauge_agent.sources.totals import Totals

_PRESSURES = ("cpu", "io", "memory")
_IDLE, _IOWAIT, _STEAL = 3, 4, 7  # Columns of the cpu line in /proc/stat.
_SOME_TOTAL = re.compile(r"some .*total=(\d+)")
# These repeat the work of the disks beneath them, or have none.
_NOT_DISKS = ("loop", "ram", "zram", "dm-", "md", "sr", "nbd")
_DISK_COLUMNS = {"reads": 3, "read_sectors": 5, "read_ms": 6, "writes": 7, "write_sectors": 9, "write_ms": 10}
_SECTOR_BYTES = 512


class Host:
    def __init__(self, procfs: Procfs, sys_root: Path = Path("/sys"), instance: str | None = None) -> None:
        self.labels = {"processes_visible": str(procfs.sees_host_pids()).lower()}
        self.labels |= {"instance": instance} if instance else {}
        self.problems: dict[str, str] = {}
        self._procfs = procfs
        self._disks = {name for name in list_folder(f"{sys_root}/block") if not name.startswith(_NOT_DISKS)}
        self._ticks: list[int] = []
        self._stalled_us: Totals[str] = Totals()
        self._disk_totals: Totals[tuple[str, str]] = Totals()

    def read(self, elapsed_seconds: float) -> dict[str, float]:
        """Since the last call. The first call gives nothing."""
        ratios = self._cpu_ratios() | self._pressure_ratios(elapsed_seconds)
        return {name: min(value, 1.0) for name, value in ratios.items()} | self._disk_rates(elapsed_seconds)

    def _cpu_ratios(self) -> dict[str, float]:
        text = self._procfs.read("stat")
        before, self._ticks = self._ticks, [int(field) for field in text.partition("\n")[0].split()[1:9]]
        if len(self._ticks) <= _STEAL:
            self.problems["cpu_busy_ratio"] = "/proc/stat cannot be read"
        if len(before) <= _STEAL or len(self._ticks) <= _STEAL:
            return {}
        self.labels = self.labels | {"cpus": str(text.count("\ncpu"))}
        spent = [now - then for now, then in zip(self._ticks, before, strict=True)]
        if (total := sum(spent)) <= 0:
            return {}
        busy = total - spent[_IDLE] - spent[_IOWAIT] - spent[_STEAL]
        return {"cpu_busy_ratio": busy / total, "cpu_steal_ratio": spent[_STEAL] / total}

    def _pressure_ratios(self, elapsed_seconds: float) -> dict[str, float]:
        totals_us = {}
        for resource in _PRESSURES:
            # The kernel's own averages lag by tens of seconds, so take the change of the total.
            if match := _SOME_TOTAL.match(self._procfs.read(f"pressure/{resource}")):
                totals_us[f"{resource}_pressure_ratio"] = int(match[1])
            else:
                self.problems[f"{resource}_pressure_ratio"] = f"no /proc/pressure/{resource}; boot with psi=1"
        return {
            name: us / 1e6 / elapsed_seconds for name, us in self._stalled_us.increases(totals_us).items()
        }

    def _disk_rates(self, elapsed_seconds: float) -> dict[str, float]:
        rows = [
            row
            for line in self._procfs.read("diskstats", whole=True).splitlines()
            if len(row := line.split()) > 10
        ]
        totals = {
            (row[2], name): int(row[column])
            for row in rows
            if row[2] in self._disks
            for name, column in _DISK_COLUMNS.items()
        }
        if not totals:
            self.problems["disk_io_seconds"] = "/proc/diskstats and /sys/block list no disk"
        done = self._disk_totals.increases(totals)
        disks = [disk for disk in self._disks if all((disk, name) in done for name in _DISK_COLUMNS)]
        if not disks:
            return {}
        values = {
            f"disk_{way}_bytes_per_second": sum(done[disk, f"{way}_sectors"] for disk in disks)
            * _SECTOR_BYTES
            / elapsed_seconds
            for way in ("read", "write")
        }
        # The slowest disk's time per I/O. Busy time says little of an NVMe drive, which does many at once.
        seconds_per_io = [
            (done[disk, "read_ms"] + done[disk, "write_ms"]) / 1000 / count
            for disk in disks
            if (count := done[disk, "reads"] + done[disk, "writes"])
        ]
        return values | ({"disk_io_seconds": max(seconds_per_io)} if seconds_per_io else {})
