import pytest

from tailgauge_agent.sources.engines import Engines
from tailgauge_agent.sources.gpus import GpuUse
from tailgauge_agent.sources.host import Host
from tailgauge_agent.sources.processes import Processes


def test_host_ratios_come_from_the_change_in_totals(proc):
    host = Host(proc.procfs)
    proc.write("stat", "cpu 100 0 100 700 50 0 0 50 0 0\ncpu0 1\ncpu1 1\n")
    proc.write("pressure/cpu", "some avg10=99.00 avg60=0.00 avg300=0.00 total=1000000\nfull total=0\n")
    assert host.read(1) == {}

    proc.write("stat", "cpu 260 0 140 840 70 0 0 90 55 0\ncpu0 1\ncpu1 1\n")
    proc.write("pressure/cpu", "some avg10=99.00 avg60=0.00 avg300=0.00 total=1500000\nfull total=0\n")

    # There is no pressure/io, so no such ratio.
    assert host.read(2) == {"cpu_busy_ratio": 0.5, "cpu_steal_ratio": 0.1, "cpu_pressure_ratio": 0.25}
    assert host.labels == {"cpus": "2"}


def second_scan(proc, change, gpu_uses=()):
    processes = Processes(proc.procfs, Engines(proc.procfs, "node"), 1000)
    processes.read(0, 1, gpu_uses)
    change()
    return processes.read(1000, 1, gpu_uses)


def test_wait_is_that_of_the_busiest_thread(proc):
    proc.vllm(100, "chat")
    for thread in (101, 102, 103):
        proc.thread(101, thread, 0, 0)

    def second_passes():
        proc.thread(101, 101, 0.01, 0.9)
        proc.thread(101, 102, 0.55, 0.4)
        proc.thread(101, 104, 7.0, 7.0)  # A new thread has no earlier figure.

    core = next(reading for reading in second_scan(proc, second_passes) if reading.id == "101:500")

    assert core.values["runqueue_wait_ratio"] == 0.4
    assert core.labels == {"pid": "101", "name": "VLLM::EngineCor", "deployment": "chat"}


def test_heavy_processes_are_named_and_idle_ones_left_out(proc):
    proc.process(7, "sshd")
    proc.process(8, "a) b (c", ticks=1000)

    def second_passes():
        proc.process(8, "a) b (c", ticks=1150)
        proc.process(9, "newcomer", ticks=30, arguments=["newcomer", "--password=secret"])

    assert [(reading.labels, reading.values) for reading in second_scan(proc, second_passes)] == [
        ({"pid": "8", "name": "a) b (c"}, {"cpu_cores": 1.5}),
        ({"pid": "9", "name": "newcomer"}, {"cpu_cores": 0.3}),
    ]


def test_a_process_has_one_series_per_gpu_even_if_proc_hides_it(proc):
    uses = [GpuUse("GPU-a", 77, {"sm_active_ratio": 0.5}), GpuUse("GPU-b", 77, {"sm_active_ratio": 0.1})]

    readings = second_scan(proc, lambda: None, uses)

    assert [(reading.id, reading.labels["gpu"], reading.values) for reading in readings] == [
        ("77:0", "GPU-a", {"sm_active_ratio": 0.5}),
        ("77:0", "GPU-b", {"sm_active_ratio": 0.1}),
    ]


@pytest.mark.parametrize(
    ("mount", "membership", "line"),
    [
        ("cgroup2 rw", "0::/pod/app", "throttled_usec 300000"),
        ("cgroup rw,cpu,cpuacct", "3:cpuset:/\n2:cpu,cpuacct:/pod/app\n0::/", "throttled_time 300000000"),
    ],
)
def test_a_quota_on_a_parent_cgroup_is_seen(proc, mount, membership, line):
    proc.vllm(100)
    proc.write("mounts", f"cgroup {proc.root}/cg {mount} 0 0\n")
    proc.write("100/cgroup", membership)
    proc.write("cg/pod/app/cpu.stat", "nr_periods 0\n")

    readings = second_scan(proc, lambda: proc.write("cg/pod/cpu.stat", f"nr_throttled 3\n{line}\n"))

    assert readings[0].values["cpu_throttled_ratio"] == 0.3
    assert "cpu_throttled_ratio" not in readings[1].values  # Its cgroup cannot be read.
