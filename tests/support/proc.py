"""A /proc tree written by the test."""

import shutil

from tailgauge_agent.sources.procfs import Procfs


class FakeProc:
    def __init__(self, root):
        self.root = root
        self.procfs = Procfs(root)
        self.process(1, "systemd", parent=0)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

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

    def vllm(self, pid, service=None, **options):
        """An API server, and its engine core at the next pid."""
        environment = options.pop("environment", {}) | ({"OTEL_SERVICE_NAME": service} if service else {})
        arguments = ["/opt/env/bin/python3", "/opt/env/bin/vllm", "serve", "model"]
        self.process(pid, "vllm", arguments=arguments, environment=environment, **options)
        self.process(pid + 1, "VLLM::EngineCor", parent=pid)

    def thread(self, pid, thread, run_seconds, wait_seconds):
        self.write(
            f"{pid}/task/{thread}/schedstat", f"{int(run_seconds * 1e9)} {int(wait_seconds * 1e9)} 9\n"
        )

    def end(self, *pids):
        for pid in pids:
            shutil.rmtree(self.root / str(pid))
