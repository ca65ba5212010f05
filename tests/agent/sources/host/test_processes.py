"""Which processes are reported, and their CPU use, run-queue wait, throttling and container labels."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from tailgauge_agent.sources.gpu.nvml_supervisor import GpuUse
from tailgauge_agent.sources.host import processes
from tailgauge_agent.sources.host.process_table import ProcessTable
from tailgauge_agent.sources.host.procfs import Procfs
from tests.support.agent.proc import CONTAINER, POD_UID
from tests.support.programs import eventually


def test_run_queue_wait_is_that_of_the_busiest_thread(proc):
    proc.add_vllm(100, "chat")
    for thread in (101, 102, 103):
        proc.set_thread_times(101, thread, 0, 0)
    proc.scan()
    proc.set_thread_times(101, 101, 0.01, 0.9)
    proc.set_thread_times(101, 102, 0.55, 0.4)
    proc.set_thread_times(101, 104, 7.0, 7.0)  # A new thread has no earlier figure.

    engine_core = next(reading for reading in proc.scan() if reading.id == "101:500")

    assert engine_core.values["runqueue_wait_ratio"] == 0.4
    assert engine_core.labels == {"pid": "101", "name": "VLLM::EngineCor", "deployment": "chat"}


def test_a_stall_of_one_busy_thread_is_not_hidden_by_another_that_spins(proc):
    proc.add_vllm(100)
    for thread in (101, 102):
        proc.set_thread_times(101, thread, 0, 0)
    proc.scan()
    proc.set_thread_times(101, 101, 0.95, 0.05)
    proc.set_thread_times(101, 102, 1.0, 0)

    assert proc.scan()[1].values["runqueue_wait_ratio"] == 0.05


def test_a_thread_that_becomes_the_busiest_is_followed(proc):
    proc.add_vllm(100)
    for second in range(25):
        for thread in range(101, 110):
            busy_seconds = {105: min(second, 5), 107: max(second - 5, 0)}.get(thread, 0)
            proc.set_thread_times(
                101, thread, busy_seconds * 0.6, busy_seconds * (0.3 if thread == 107 else 0.01)
            )
        readings = proc.scan()

    assert readings[1].values["runqueue_wait_ratio"] == pytest.approx(0.3, abs=1e-3)


def test_heavy_processes_are_named_without_their_arguments_and_idle_ones_left_out(proc):
    proc.add_process(7, "sshd")
    proc.scan()
    proc.add_process(
        9, "a) b (c", ticks=30, arguments=["newcomer", "--password=secret"], environment={"KEY": "secret"}
    )

    assert [(reading.labels, reading.values) for reading in proc.scan()] == [
        ({"pid": "9", "name": "a) b (c"}, {"cpu_cores": 0.3})
    ]


def scan_cores(proc, **options):
    """Scan, and return the cores of each reported process by its name."""
    return {reading.labels["name"]: reading.values.get("cpu_cores") for reading in proc.scan(**options)}


def test_each_short_burst_is_reported_in_its_second_beside_many_steady_processes(proc):
    burst_seconds = (12, 16, 30)
    cores = []
    for second in range(32):
        for pid in range(200, 240):
            proc.add_process(pid, f"steady-{pid}", ticks=(pid - 190) * second)
        proc.add_process(7, "indexer", ticks=3 * sum(second >= start for start in burst_seconds))
        cores_by_name = scan_cores(proc)
        cores.append(cores_by_name.get("indexer"))
        assert len(cores_by_name) <= 30

    assert [second for second, value in enumerate(cores) if value] == list(burst_seconds)
    assert cores[12:17] == [0.03, 0, 0, 0, 0.03]
    assert cores[27:30] == [None] * 3
    assert {f"steady-{pid}" for pid in range(230, 240)} <= cores_by_name.keys()


@pytest.mark.parametrize("is_caught_running", [False, True])
def test_a_short_lived_child_counts_as_its_parent(proc, is_caught_running):
    proc.add_process(7, "cron", child_ticks=1000)
    proc.scan()
    if is_caught_running:
        proc.add_process(8, "job", parent=7, ticks=3)
        assert scan_cores(proc) == {}
        proc.end_processes(8)
    proc.add_process(7, "cron", child_ticks=1005)

    assert scan_cores(proc) == {"cron": 0.05}


@pytest.mark.parametrize("ending", ["with its shell", "as an orphan", "as a zombie"])
def test_the_end_of_a_long_job_is_not_a_burst_of_whoever_waits_for_it(proc, ending):
    proc.add_process(7, "sshd")
    proc.add_process(8, "bash", parent=7)
    proc.add_process(9, "job", parent=8, ticks=90_000)
    proc.scan()
    if ending == "as a zombie":
        proc.write("9/stat", (proc.root / "9/stat").read_text().replace(" S ", " Z "))
        for _ in range(3):
            proc.scan()
    proc.end_processes(8, 9)
    if ending == "as an orphan":
        proc.add_process(1, "systemd", parent=0, child_ticks=90_000)
    else:
        proc.add_process(7, "sshd", child_ticks=90_001)

    assert scan_cores(proc) == {}


def test_a_zombie_that_outlives_its_parent_is_not_a_burst_of_whoever_adopts_it(proc):
    proc.add_process(8, "server")
    proc.add_process(9, "worker", parent=8, ticks=90_000)
    proc.scan()
    proc.write("9/stat", (proc.root / "9/stat").read_text().replace(" S ", " Z "))
    proc.scan()
    proc.end_processes(8)
    proc.scan()
    proc.end_processes(9)
    proc.add_process(1, "systemd", parent=0, child_ticks=90_000)

    assert scan_cores(proc) == {}


def test_the_agent_reports_itself_only_if_it_is_heavy(proc):
    cores = []
    for ticks in (0, 5, 35):
        proc.add_process(7, "tailgauge-agent", ticks=ticks)
        cores.append(scan_cores(proc, agent_pids=[7]))

    assert cores == [{}, {}, {"tailgauge-agent": 0.3}]


def test_samples_go_on_while_a_command_line_cannot_be_read(proc, monkeypatch):
    proc.add_vllm(100)
    proc.scan()
    # A pipe without a writer blocks its reader, as a process that is stuck in the GPU's driver does.
    proc.add_process(7, "nvidia-smi")
    (proc.root / "7/cmdline").unlink()
    os.mkfifo(proc.root / "7/cmdline")
    proc.add_vllm(200)
    proc.end_processes(101)
    monkeypatch.setattr(processes, "_MAX_DISCOVERY_WAIT_SECONDS", 0.01)

    for _ in range(3):
        assert [reading.labels["pid"] for reading in proc.scan()] == ["100"]

    (proc.root / "7/cmdline").write_text("")
    eventually(lambda: len(proc.find_engines()) == 2)


def test_a_reused_pid_is_another_process(proc):
    proc.add_process(7, "old", ticks=9000)
    uses = [GpuUse("GPU-a", 7, {})]
    proc.scan(uses=uses)
    proc.add_process(7, "new", ticks=20, start=900)

    assert [(reading.id, reading.values) for reading in proc.scan(uses=uses)] == [
        ("7:900", {"cpu_cores": 0.2})
    ]


def test_a_process_has_one_series_per_gpu_even_if_proc_hides_it(proc):
    uses = [GpuUse("GPU-a", 77, {"sm_active_ratio": 0.5}), GpuUse("GPU-b", 77, {"sm_active_ratio": 0.1})]

    assert [(reading.id, reading.labels["gpu"], reading.values) for reading in proc.scan(uses=uses)] == [
        ("77:0", "GPU-a", {"sm_active_ratio": 0.5}),
        ("77:0", "GPU-b", {"sm_active_ratio": 0.1}),
    ]


def test_a_process_that_has_exited_does_not_come_back_without_its_name(proc):
    proc.add_process(7, "engine", ticks=9000)
    uses = [GpuUse("GPU-a", 7, {"sm_active_ratio": 0.99})]
    assert [reading.labels["name"] for reading in proc.scan(uses=uses)] == ["engine"]

    shutil.rmtree(proc.root / "7")

    assert [proc.scan(uses=uses), proc.scan(uses=uses)] == [[], []]


POD_LABELS = {"container": CONTAINER[:12], "pod_uid": POD_UID, "pod": "embedder-0", "namespace": "prod"}
POD_SLICE = f"kubepods-burstable-pod{POD_UID.replace('-', '_')}.slice"


@pytest.mark.parametrize(
    ("cgroup", "labels"),
    [
        (
            f"0::/kubepods.slice/kubepods-burstable.slice/{POD_SLICE}/cri-containerd-{CONTAINER}.scope",
            POD_LABELS,
        ),
        (f"0::/../../{POD_SLICE}/crio-{CONTAINER}.scope", POD_LABELS),
        (f"4:cpu:/kubepods/pod{POD_UID}/{CONTAINER}\n0::/", POD_LABELS),
        (f"0::/system.slice/docker-{CONTAINER}.scope", {"container": CONTAINER[:12]}),
        ("0::/user.slice/session-3.scope", {}),
    ],
)
def test_container_and_pod_come_from_the_cgroup(proc, cgroup, labels):
    proc.add_process(7, "python")
    proc.put_in_pod(7, "embedder-0")
    proc.write("7/cgroup", cgroup)

    assert proc.scan({"GPU-a": 7})[0].labels == {"pid": "7", "name": "python", "gpu": "GPU-a"} | labels


# For each line of input, it uses 40 ms of CPU time: itself, or in a child if the line says so.
BURST_SCRIPT = """
import os, sys, time
print(flush=True)
for line in sys.stdin:
    child_pid = os.fork() if "fork" in line else None
    if child_pid:
        os.waitpid(child_pid, 0)
    else:
        end = time.process_time() + 0.04
        while time.process_time() < end:
            pass
        if child_pid == 0:
            os._exit(0)
    print(flush=True)
"""


@pytest.mark.parametrize("command", [b"spin\n", b"fork\n"])
def test_a_real_process_is_measured_in_the_very_scan_after_its_first_burst(command):
    with subprocess.Popen(
        [sys.executable, "-S", "-c", BURST_SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        table = ProcessTable(Procfs())
        cores = []
        for second in range(16):
            if second == 13:
                os.write(child.stdin.fileno(), command)
                child.stdout.readline()
                time.sleep(0.01)
            table.scan(second)
            cores.append(table.get_cpu_cores(child.pid))

    assert cores[0] is None
    assert 0.03 <= cores.pop(13) <= 0.06
    assert max(cores[1:]) < 0.005
