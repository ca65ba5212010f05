"""The steps of `tailgauge-agent verify`, in order."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tailgauge_agent.commands.verify import checks, loads
from tailgauge_agent.commands.verify.checks import Check, Verdict
from tailgauge_agent.commands.verify.child_process import ChildProcess
from tailgauge_agent.commands.verify.gpu_observer import GpuObserver, Observation, sample_gpus
from tailgauge_agent.commands.verify.loads import Load
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_agent.sources.gpu.nvml_supervisor import NvmlSupervisor

_METRICS_BY_COPY = {
    Load.MEMORY_COPY: "hbm_bytes_per_second",
    Load.HOST_TO_GPU: "pcie_rx_bytes_per_second",
    Load.GPU_TO_HOST: "pcie_tx_bytes_per_second",
}
# The first report after a load starts is partly about the time before. The driver takes up to a second more
# to account a process's activity.
_SKIPPED_REPORTS_FOR_RATES = 1
_SKIPPED_REPORTS_FOR_PROCESSES = 2
_SHARED_OBSERVATION_FACTOR = 4  # The shares of two busy processes are noisy, so they are read for longer.


def verify_gpu(device_number: int, seconds: float, force: bool, can_see_host_pids: bool) -> list[Check]:
    """Run each load for about `seconds` on the GPU that CUDA numbers so, and print each check as it is made.

    Raises if the GPU may be in use, unless `force` is set.
    """
    results = []
    with open_gpu(device_number, force, can_see_host_pids) as (supervisor, gpu, first):
        print(f"Checking {gpu.describe()}", flush=True)
        started_at = time.monotonic()
        earlier_call_times = supervisor.call_times
        for check in _run_loads(gpu, first, device_number, round(seconds)):
            print(check, flush=True)
            results.append(check)
        elapsed_seconds = time.monotonic() - started_at
        results.append(checks.check_call_times(earlier_call_times, supervisor.call_times, elapsed_seconds))
        print(results[-1])
    return results


@contextmanager
def open_gpu(
    device_number: int, force: bool, can_see_host_pids: bool
) -> Iterator[tuple[NvmlSupervisor, GpuObserver, ChildProcess]]:
    """Find a GPU in both CUDA and NVML, with a load process that has not touched it yet.

    Raises if the GPU may be in use, unless `force` is set.
    """
    with (
        sample_gpus(can_see_host_pids) as (supervisor, readings),
        _start_load_process("the load process", device_number) as process,
    ):
        gpu = GpuObserver(supervisor, readings, process.receive()["uuid"])
        if not force:
            gpu.require_idle()
        yield supervisor, gpu, process


def _start_load_process(name: str, device_number: int) -> ChildProcess:
    # The driver would keep the compiled kernel under the home folder.
    return ChildProcess(name, loads.__name__, device_number, environment={"CUDA_CACHE_DISABLE": "1"})


def _run_loads(
    gpu: GpuObserver, first: ChildProcess, device_number: int, report_count: int
) -> Iterator[Check]:
    for load, metric in _METRICS_BY_COPY.items():
        first.ask({"load": load})
        observation = gpu.observe(_SKIPPED_REPORTS_FOR_RATES, report_count)
        yield checks.check_rate(load, metric, first.ask({"load": None})["bytes_per_second"], observation)

    with _start_load_process("the second load process", device_number) as second:
        try:
            second.receive()
            second.ask({"load": None})
        except TailgaugeError as error:  # As on a GPU whose compute mode is exclusive.
            yield checks.check_gpu_activity(Load.BUSY_KERNEL, _observe_busy(gpu, [first], report_count))
            yield Check(Verdict.MISSING, "two processes", str(error))
        else:
            yield from _run_two_processes(gpu, first, second, report_count)


def _run_two_processes(
    gpu: GpuObserver, first: ChildProcess, second: ChildProcess, report_count: int
) -> Iterator[Check]:
    observation = _observe_busy(gpu, [first], report_count)
    yield checks.check_gpu_activity(Load.BUSY_KERNEL, observation)
    yield checks.check_process_list([first.pid, second.pid], observation)
    yield checks.check_process_activity("first process busy", {first.pid: 1, second.pid: 0}, observation)

    observation = _observe_busy(gpu, [second], report_count)
    yield checks.check_process_activity("second process busy", {first.pid: 0, second.pid: 1}, observation)

    # The GPU gives two processes equal time slices in turn.
    observation = _observe_busy(gpu, [first, second], _SHARED_OBSERVATION_FACTOR * report_count)
    yield checks.check_process_activity("both processes busy", {first.pid: 0.5, second.pid: 0.5}, observation)


def _observe_busy(gpu: GpuObserver, processes: list[ChildProcess], report_count: int) -> Observation:
    for process in processes:
        process.ask({"load": Load.BUSY_KERNEL})
    observation = gpu.observe(_SKIPPED_REPORTS_FOR_PROCESSES, report_count)
    for process in processes:
        process.ask({"load": None})
    return observation
