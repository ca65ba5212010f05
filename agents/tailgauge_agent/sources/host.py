"""How busy and how contended the whole machine is."""

import re

from tailgauge_agent.sources.procfs import Procfs

_PRESSURE_FILES = {"cpu_pressure_ratio": "pressure/cpu", "io_pressure_ratio": "pressure/io"}
_IDLE, _IOWAIT, _STEAL = 3, 4, 7  # Columns of the cpu line in /proc/stat.


class Host:
    def __init__(self, procfs: Procfs) -> None:
        self.labels: dict[str, str] = {}
        self._procfs = procfs
        self._ticks: list[int] = []
        self._stalled_us: dict[str, int] = {}

    def read(self, elapsed_seconds: float) -> dict[str, float]:
        """Ratios since the last call. The first call gives none."""
        values = self._cpu_ratios() | self._pressure_ratios(elapsed_seconds)
        return {name: round(min(value, 1.0), 4) for name, value in values.items() if value >= 0}

    def _cpu_ratios(self) -> dict[str, float]:
        lines = [line for line in self._procfs.read("stat").splitlines() if line.startswith("cpu")]
        before, self._ticks = self._ticks, [int(field) for field in lines[0].split()[1:9]] if lines else []
        if len(before) <= _STEAL or len(self._ticks) <= _STEAL:
            return {}
        self.labels = {"cpus": str(len(lines) - 1)}
        spent = [now - then for now, then in zip(self._ticks, before, strict=True)]
        if (total := sum(spent)) <= 0:
            return {}
        busy = total - spent[_IDLE] - spent[_IOWAIT] - spent[_STEAL]
        return {"cpu_busy_ratio": busy / total, "cpu_steal_ratio": spent[_STEAL] / total}

    def _pressure_ratios(self, elapsed_seconds: float) -> dict[str, float]:
        before, self._stalled_us = self._stalled_us, {}
        for name, path in _PRESSURE_FILES.items():
            # The kernel's own averages lag by tens of seconds, so take the change of the total.
            if match := re.match(r"some .*total=(\d+)", self._procfs.read(path)):
                self._stalled_us[name] = int(match[1])
        return {
            name: (total_us - before[name]) / 1e6 / elapsed_seconds
            for name, total_us in self._stalled_us.items()
            if name in before
        }
