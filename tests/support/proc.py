"""A /proc tree written by the test, and the agent's view of it."""

import shutil
import socket
import sys

from tailgauge_agent.sources.cgroups import Cgroups
from tailgauge_agent.sources.discovery import Discovery
from tailgauge_agent.sources.engines import Engines
from tailgauge_agent.sources.gpus import GpuUse
from tailgauge_agent.sources.processes import Processes
from tailgauge_agent.sources.procfs import Procfs

POD_UID = "0f3c1a52-7d0e-4c1b-9a55-3e2f6b7c8d90"
CONTAINER = "ab12cd34ef56" + "0" * 52


class FakeProc:
    def __init__(self, root):
        self.root = root
        self.procfs = Procfs(root)
        self.rules = []
        self.engines = None
        self._seconds = 100
        self.process(1, "systemd", parent=0)
        self.link("self/ns/net", "net:[1]")

    def scan(self, gpus=None, uses=()):
        """One second later. `gpus` says which pid is on which GPU."""
        if not self.engines:
            cgroups = Cgroups(self.procfs, self.root / "pod-logs")
            self.engines = Engines(self.procfs, Discovery(self.procfs, cgroups, self.rules), "gpu-07")
            self.processes = Processes(self.procfs, cgroups, self.engines, 1000)
        self._seconds += 1
        uses = [*uses, *(GpuUse(gpu, pid, {}) for gpu, pid in (gpus or {}).items())]
        return self.processes.read(self._seconds, self._seconds * 1000, uses)

    def found(self):
        self.scan()
        return self.processes.watched

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(target)

    def process(
        self, pid, name, parent=1, ticks=0, start=500, arguments=(), environment=None, inner_pid=None
    ):
        fields = ["S", parent, *[0] * 9, ticks, 0, *[0] * 6, start, 0]
        self.write(f"{pid}/stat", f"{pid} ({name}) {' '.join(map(str, fields))}\n")
        self.write(f"{pid}/cmdline", "\0".join(arguments))
        self.write(
            f"{pid}/environ", "\0".join(f"{key}={value}" for key, value in (environment or {}).items())
        )
        self.write(f"{pid}/status", f"Name:\t{name}\nNSpid:\t{pid}\t{inner_pid or ''}\n")

    def vllm(self, pid, service=None, flags=(), **options):
        """An API server, and its engine core at the next pid."""
        environment = options.pop("environment", {}) | ({"OTEL_SERVICE_NAME": service} if service else {})
        arguments = ["/opt/env/bin/python3", "/opt/env/bin/vllm", "serve", "model", *flags]
        self.process(pid, "vllm", arguments=arguments, environment=environment, **options)
        self.process(pid + 1, "VLLM::EngineCor", parent=pid)

    def thread(self, pid, thread, run_seconds, wait_seconds):
        self.write(
            f"{pid}/task/{thread}/schedstat", f"{int(run_seconds * 1e9)} {int(wait_seconds * 1e9)} 9\n"
        )

    def in_pod(self, pid, name, uid=POD_UID):
        self.write(f"{pid}/cgroup", f"0::/kubepods/burstable/pod{uid}/{CONTAINER}\n")
        (self.root / f"pod-logs/prod_{name}_{uid}").mkdir(parents=True, exist_ok=True)

    def socket(self, pid, address, port, state="0A", owned=True, pod_ip=None):
        """The one TCP socket in the process's namespace, which is the host's unless it has a `pod_ip`."""
        word = int.from_bytes(socket.inet_aton(address), sys.byteorder)
        self.write(
            f"{pid}/net/tcp",
            f"  sl local\n 0: {word:08X}:{port:04X} 00000000:0000 {state} 0 0 0 0 0 777{pid}\n",
        )
        self.link(f"{pid}/fd/3", f"socket:[777{pid}]" if owned else "/dev/null")
        self.link(f"{pid}/ns/net", f"net:[{pid if pod_ip else 1}]")
        local = "".join(f"  |-- {one}\n     /32 host LOCAL\n" for one in ("127.0.0.1", pod_ip) if one)
        self.write(f"{pid}/net/fib_trie", f"Main:\n{local}")

    def end(self, *pids):
        for pid in pids:
            shutil.rmtree(self.root / str(pid))
