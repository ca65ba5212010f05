"""The agent's CPU and memory with 8 stand-in GPUs at 4 Hz, a scraped engine and 50 spans a second.

From the checkout: `.venv/bin/python benchmarks/agent_overhead.py [SECONDS [IDLE_PROCESSES]]`.
It exits with 1 if a target is missed.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tailgauge_agent.serving import listen, release

TARGET_CORE_PERCENT = 2
TARGET_MEGABYTES = 120
GPUS = 8
SPANS_PER_SECOND = 50
WARM_UP_SECONDS = 15

SUPPORT = Path(__file__).parents[1] / "tests/support"
GPM = "sm_percent 84\noccupancy_percent 18\ntensor_percent 7\ndram_percent 61\nnoise 0.2\n"
GPM += "pcie_tx_mib 12\npcie_rx_mib 29\nnvlink_rx_mib 9000\nnvlink_tx_mib 9000\n"
LATENCIES = ("time_to_first_token", "e2e", "time_in_queue", "time_in_model_prefill", "time_in_model_decode")


def start(
    stack: ExitStack, command: list[str], environment: dict[str, str] | None = None
) -> subprocess.Popen[str]:
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )
    stack.callback(process.wait)
    stack.callback(process.terminate)
    return process


def first_match(process: subprocess.Popen[str], pattern: str) -> re.Match[str]:
    return next(match for line in process.stdout or () if (match := re.search(pattern, line)))


def stand_in(folder: Path, worker_pids: list[str]) -> dict[str, str]:
    header = next(file for file in importlib.metadata.files("nvidia-nvml-dev") or () if file.name == "nvml.h")
    command = ["cc", "-O2", "-shared", "-fPIC", f"-I{Path(str(header.locate())).parent}"]
    subprocess.run([*command, SUPPORT / "nvml_stand_in.c", "-o", folder / "libnvidia-ml.so.1"], check=True)
    uses = "".join(
        f"pid{n} {pid}\npid{n}_gpu {n}\npid{n}_sm_percent 80\n" for n, pid in enumerate(worker_pids)
    )
    (folder / "state").write_text(f"gpus {GPUS}\n{GPM}{uses}")
    return {"LD_LIBRARY_PATH": str(folder), "NVML_STAND_IN_STATE": str(folder / "state")}


def usage(pid: int) -> tuple[float, int]:
    """CPU seconds and resident bytes of a process and its children."""
    tasks = list(Path(f"/proc/{pid}/task").iterdir())
    seconds = sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9
    resident = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    children = [usage(int(child)) for task in tasks for child in (task / "children").read_text().split()]
    return seconds + sum(child[0] for child in children), resident + sum(child[1] for child in children)


def send_spans(provider: TracerProvider, seconds: int) -> None:
    tracer, began = provider.get_tracer("vllm"), time.monotonic()
    for number in range(seconds * SPANS_PER_SECOND):
        time.sleep(max(began + number / SPANS_PER_SECOND - time.monotonic(), 0))
        span = tracer.start_span("llm_request", start_time=time.time_ns() - 10**9)
        span.set_attributes({f"gen_ai.latency.{name}": 0.5 + number % 97 / 1000 for name in LATENCIES})
        span.set_attributes(
            {f"gen_ai.usage.{kind}_tokens": 20 + number % 50 for kind in ("prompt", "completion")}
        )
        span.set_attributes(
            {f"gen_ai.request.{name}": 1 for name in ("max_tokens", "n", "temperature", "top_p")}
        )
        span.set_attribute("gen_ai.request.id", f"chatcmpl-{os.urandom(16).hex()}")
        span.end()


def main(seconds: int = 60, idle_processes: int = 0) -> bool:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for _ in range(idle_processes):
            stack.callback((idle := subprocess.Popen(["sleep", str(seconds + 300)])).wait)
            stack.callback(idle.kill)
        any_ports = ["--port=0", "--grpc-port=0"]
        up = [
            sys.executable,
            "-m",
            "tailgauge",
            "up",
            "--no-dashboard",
            f"--data-dir={folder}/data",
            *any_ports,
        ]
        collector = first_match(start(stack, up), r"Collector +(\S+)")[1]
        (folder / "vllm").symlink_to(SUPPORT / "stand_in_engine.py")
        serve = [sys.executable, f"{folder}/vllm", "serve", f"--port={release(listen('127.0.0.1', 0, ''))}"]
        engine = start(stack, [*serve, f"--workers={GPUS}"], {"OTEL_SERVICE_NAME": "benchmark"})
        environment = os.environ | stand_in(folder, first_match(engine, "workers(.*)")[1].split())
        run = [
            sys.executable,
            "-m",
            "tailgauge_agent",
            "run",
            f"--collector={collector}",
            f"--state-dir={folder}/agent",
        ]
        agent = start(stack, [*run, *any_ports], environment)
        grpc_address, http_url = first_match(agent, r"grpc://(\S+) or (\S+)/v1").groups()
        provider = TracerProvider(resource=Resource({"service.name": "benchmark"}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(grpc_address, insecure=True)))

        send_spans(provider, WARM_UP_SECONDS)
        (cpu_before, _), began = usage(agent.pid), time.monotonic()
        send_spans(provider, seconds)
        (cpu_after, resident_bytes), elapsed = usage(agent.pid), time.monotonic() - began
        provider.shutdown()
        time.sleep(2)

        # An agent that did less than it should would look cheap.
        metrics = httpx.get(f"{http_url}/metrics", trust_env=False).text
        [served] = httpx.get(f"{collector}/api/v1/summary", trust_env=False).json()["deployments"]
        assert metrics.count("tailgauge_gpu_hbm_bandwidth_ratio{") == GPUS
        assert "tailgauge_engine_output_tokens_per_second{" in metrics
        assert "tailgauge_agent_unbound_spans_total 0.0" in metrics
        assert served["requests"] == (WARM_UP_SECONDS + seconds) * SPANS_PER_SECOND
        processes = sum(1 for _ in Path("/proc").glob("[0-9]*"))

    percent, megabytes = 100 * (cpu_after - cpu_before) / elapsed, resident_bytes / 1e6
    print(f"Over {seconds} s, with {processes} processes on the machine:")
    print(f"CPU: {percent:.2f}% of one core (target {TARGET_CORE_PERCENT}%)")
    print(f"Resident: {megabytes:.0f} MB (target {TARGET_MEGABYTES} MB)")
    return percent <= TARGET_CORE_PERCENT and megabytes <= TARGET_MEGABYTES


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
