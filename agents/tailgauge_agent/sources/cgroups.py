"""What a process's cgroup tells: its container and pod, and the time lost to its own CPU quota."""

import re
from pathlib import Path, PurePosixPath

from tailgauge_agent.sources.procfs import Procfs, list_folder, read_text

_THROTTLED = re.compile(r"^throttled_(usec|time) (\d+)$", re.MULTILINE)
_UNITS_PER_SECOND = {"usec": 1e6, "time": 1e9}  # Version 2, version 1.
# systemd's layout writes the uid with underscores. A static pod's has no separators.
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
_CONTAINER = re.compile(r"[/-]([0-9a-f]{64})(?:\.scope|/|$)", re.MULTILINE)


class Cgroups:
    def __init__(self, procfs: Procfs, pod_logs: Path = Path("/var/log/pods")) -> None:
        self._procfs, self._pod_logs = procfs, str(pod_logs)
        self._v1_mount: str | None = None
        self._v2_mount: str | None = None
        for line in procfs.read("mounts", whole=True).splitlines():
            _, path, kind, options, *_ = line.split()
            if kind == "cgroup2":
                self._v2_mount = self._v2_mount or path
            elif kind == "cgroup" and "cpu" in options.split(","):
                self._v1_mount = self._v1_mount or path

    def labels(self, pid: int) -> dict[str, str]:
        membership = self._procfs.read(f"{pid}/cgroup")
        labels = {"container": found[1][:12]} if (found := _CONTAINER.search(membership)) else {}
        if found := _POD_UID.search(membership):
            labels["pod_uid"] = uid = found[1].replace("_", "-")
            # The kubelet's log folders give names without any access to the API server.
            for folder in list_folder(self._pod_logs):
                if folder.endswith(f"_{uid}") and folder.count("_") == 2:
                    labels["namespace"], labels["pod"], _ = folder.split("_")
        return labels

    def quota_files(self, pid: int) -> tuple[str, ...]:
        """The `cpu.stat` of the process's cgroup and of its parents, as a limit may sit on any."""
        mount, path = self._v1_mount or self._v2_mount, self._cpu_cgroup(pid)
        if mount is None or path is None:
            return ()
        if ".." in path.parts:
            # It is outside our cgroup namespace, but its container has its own cgroup mounted.
            return (
                f"{self._procfs.root}/{pid}/root/sys/fs/cgroup/{'cpu/' if self._v1_mount else ''}cpu.stat",
            )
        return tuple(f"{mount}{group}/cpu.stat" for group in (path, *path.parents))

    def _cpu_cgroup(self, pid: int) -> PurePosixPath | None:
        wanted = "cpu" if self._v1_mount else ""
        for line in self._procfs.read(f"{pid}/cgroup").splitlines():
            _, controllers, path = line.split(":", 2)
            if wanted in controllers.split(","):
                return PurePosixPath(path)
        return None


def throttled_seconds(quota_files: tuple[str, ...]) -> float | None:
    """A running total. A cgroup that cannot be given a quota has no such line, and so has lost nothing."""
    stats = [read_text(path) for path in quota_files]
    if not stats or not stats[0]:
        return None
    found = _THROTTLED.findall("\n".join(stats))
    # A privileged container's mount shows the root cgroup, which says nothing of its own.
    if not found and "/root/sys/" in quota_files[0]:
        return None
    return sum(int(count) / _UNITS_PER_SECOND[unit] for unit, count in found)
