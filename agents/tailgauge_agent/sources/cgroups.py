"""Time that a process lost to its own CPU quota, which would otherwise look like a neighbor."""

import re
from pathlib import Path, PurePosixPath

from tailgauge_agent.sources.procfs import Procfs, read_text

_THROTTLED = re.compile(r"^throttled_(usec|time) (\d+)$", re.MULTILINE)
_UNITS_PER_SECOND = {"usec": 1e6, "time": 1e9}  # Version 2, version 1.


class Cgroups:
    def __init__(self, procfs: Procfs) -> None:
        self._procfs = procfs
        self._v1_mount: Path | None = None
        self._v2_mount: Path | None = None
        for line in procfs.read("mounts").splitlines():
            _, path, kind, options, *_ = line.split()
            if kind == "cgroup2":
                self._v2_mount = Path(path)
            elif kind == "cgroup" and "cpu" in options.split(","):
                self._v1_mount = Path(path)

    def throttled_seconds(self, pid: int) -> float | None:
        """The running total over the process's cgroup and its parents, as a limit may sit on any."""
        mount, path = self._v1_mount or self._v2_mount, self._cpu_cgroup(pid)
        if mount is None or path is None or ".." in path.parts:
            return None
        stats = [read_text(mount / group.relative_to("/") / "cpu.stat") for group in (path, *path.parents)]
        if not stats[0]:
            return None
        # A cgroup that cannot be given a quota has no such line.
        found = _THROTTLED.findall("\n".join(stats))
        return sum(int(count) / _UNITS_PER_SECOND[unit] for unit, count in found)

    def _cpu_cgroup(self, pid: int) -> PurePosixPath | None:
        wanted = "cpu" if self._v1_mount else ""
        for line in self._procfs.read(f"{pid}/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if wanted in controllers.split(","):
                return PurePosixPath(path)
        return None
