"""`tailgauge-agent verify`: its checks, and whole runs over the stand-ins for CUDA and NVML."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tailgauge_agent.commands.verify import checks
from tailgauge_agent.commands.verify.child_process import ChildProcess
from tailgauge_agent.commands.verify.gpu_observer import Observation
from tailgauge_agent.commands.verify.loads import SPIN_KERNEL_PTX
from tailgauge_agent.commands.verify.runner import open_gpu, verify_gpu
from tailgauge_agent.shared.errors import TailgaugeError
from tailgauge_agent.sources.gpu.nvml_supervisor import NvmlCallTime
from tests.support.agent.cuda import CUDA_STAND_IN_SOURCE, install_gpu
from tests.support.programs import assert_one_line_error, is_alive, run

CHECK_NAMES = [
    "memory copy",
    "host to GPU",
    "GPU to host",
    "busy kernel",
    "process list",
    "first process busy",
    "second process busy",
    "both processes busy",
    "NVML calls",
]


def observe(medians=(), activity_by_pid=(), problems=(), hidden_reason=None):
    return Observation(dict(medians), dict(activity_by_pid), dict(problems), hidden_reason)


@pytest.mark.parametrize(
    ("observation", "verdict", "text"),
    [
        (observe({"rate": 55e9}), "ok", "moved 50.0 GB/s, and rate read 55.0 GB/s"),
        (observe({"rate": 25e9}), "WRONG", "read 25.0 GB/s"),
        (observe({"rate": 100e9}), "WRONG", "read 100.0 GB/s"),
        (observe({"rate": 0}), "WRONG", "read 0.0 GB/s"),
        (observe(problems={"rate": "Not Supported"}), "missing", "rate read nothing (Not Supported)"),
        (
            observe(problems={"rates (GPM)": "No Permission", "power": "x"}),
            "missing",
            "(GPM): No Permission)",
        ),
    ],
)
def test_a_rate_is_held_against_what_was_moved(observation, verdict, text):
    check = checks.check_rate("copy", "rate", 50e9, observation)

    assert check.verdict == verdict
    assert text in check.details


@pytest.mark.parametrize(
    ("medians", "verdict"),
    [
        ({"sm_active_ratio": 0.97}, "ok"),
        ({"gpu_busy_time_ratio": 1}, "ok"),
        ({"sm_active_ratio": 0.01, "gpu_busy_time_ratio": 1}, "WRONG"),
        ({}, "missing"),
    ],
)
def test_a_busy_gpu_must_read_as_busy(medians, verdict):
    assert checks.check_gpu_activity("kernel", observe(medians)).verdict == verdict


@pytest.mark.parametrize(
    ("listed", "hidden_reason", "verdict", "text"),
    [
        ([7, 8], None, "ok", "pids 7 and 8 had the GPU open, and NVML listed 7, 8"),
        ([7], None, "WRONG", "NVML listed 7"),
        ([], None, "WRONG", "NVML listed none"),
        ([907, 908], "no hostPID", "missing", "907, 908. Per-process readings are not visible: no hostPID"),
        # A driver may list this container's processes, and still leave out all others.
        ([7, 8], "no hostPID", "missing", "not visible"),
    ],
)
def test_both_processes_must_be_listed(listed, hidden_reason, verdict, text):
    observation = observe(activity_by_pid=dict.fromkeys(listed), hidden_reason=hidden_reason)

    check = checks.check_process_list([7, 8], observation)

    assert check.verdict == verdict
    assert text in check.details


@pytest.mark.parametrize(
    ("activity_by_pid", "hidden_reason", "verdict", "text"),
    [
        ({7: 0.95, 8: 0}, None, "ok", "pid 7 used 100% and read 95%; pid 8 used 0% and read 0%"),
        ({7: 0, 8: 0.95}, None, "WRONG", "pid 7 used 100% and read 0%"),
        ({7: 1, 8: 1}, None, "WRONG", "pid 8 used 0% and read 100%"),
        ({7: 0, 8: 0}, None, "WRONG", "read 0%"),
        ({7: 0.5, 8: None}, None, "WRONG", "read 50%"),
        ({7: 0, 8: 0}, "all read 0", "missing", "not visible: all read 0"),
        ({7: None, 8: None}, None, "missing", "read nothing"),
        ({907: 1}, "no hostPID", "missing", "pid 907, which is not one of these, read 100%"),
    ],
)
def test_each_process_must_read_its_own_share(activity_by_pid, hidden_reason, verdict, text):
    observation = observe(activity_by_pid=activity_by_pid, hidden_reason=hidden_reason)

    check = checks.check_process_activity("first", {7: 1, 8: 0}, observation)

    assert check.verdict == verdict
    assert text in check.details


@pytest.mark.parametrize(
    ("first_ratio", "second_ratio", "verdict"),
    [(0.25, 0.75, "ok"), (0.99, 0, "WRONG"), (0.25, 0.25, "WRONG")],
)
def test_two_busy_processes_must_both_show_but_need_not_read_alike(first_ratio, second_ratio, verdict):
    observation = observe(activity_by_pid={7: first_ratio, 8: second_ratio})

    assert checks.check_process_activity("both", {7: 0.5, 8: 0.5}, observation).verdict == verdict


@pytest.mark.parametrize(
    ("times", "verdict", "text"),
    [
        (NvmlCallTime(100, 0.2, 0.004), "ok", "100     2.000     4.000  nvmlGpmSampleGet"),
        (NvmlCallTime(100, 6, 0.07), "SLOW", "took 60.0% of the time"),
        (NvmlCallTime(100, 2, 1.5), "SLOW", "nvmlGpmSampleGet once took 1.5 s"),
        (None, "missing", "none was timed"),
    ],
)
def test_slow_calls_fail_but_a_slow_start_does_not(times, verdict, text):
    before = {"nvmlInit": NvmlCallTime(1, 9, 9)}

    check = checks.check_call_times(before, before | ({"nvmlGpmSampleGet": times} if times else {}), 10)

    assert check.verdict == verdict
    assert text in check.details


@pytest.mark.parametrize(
    ("verdicts", "exit_code"),
    [(["ok"], 0), (["ok", "missing"], 3), (["WRONG", "missing"], 1), (["ok", "SLOW"], 1)],
)
def test_the_worst_verdict_decides_the_exit_code(verdicts, exit_code):
    assert checks.choose_exit_code(checks.Check(verdict, "", "") for verdict in verdicts) == exit_code


@pytest.mark.parametrize(
    ("program", "text"),
    [
        ("raise SystemExit(4)", "exited with 4"),
        ("import os; os.kill(os.getpid(), 9)", "was killed by signal 9"),
        ("""print('a library says hello'); print('{"error": "no GPU"}')""", "the child: no GPU"),
    ],
)
def test_a_child_that_fails_is_reported_with_the_reason(tmp_path, program, text):
    (tmp_path / "child.py").write_text(program)

    with (
        ChildProcess("the child", "child", environment={"PYTHONPATH": str(tmp_path)}) as child,
        pytest.raises(TailgaugeError, match=text),
    ):
        child.watch(60)


def test_a_child_that_hangs_is_reported_and_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("tailgauge_agent.commands.verify.child_process._EXIT_WAIT_SECONDS", 0.2)
    (tmp_path / "child.py").write_text("import time; time.sleep(60)")

    with (
        ChildProcess("the child", "child", environment={"PYTHONPATH": str(tmp_path)}) as child,
        pytest.raises(TailgaugeError, match=r"did not answer in 0\.1 s"),
    ):
        child.receive(0.1)

    assert not is_alive(child.pid)


def test_the_kernel_and_the_stand_in_agree_with_the_cuda_toolkit(tmp_path):
    header = Path("/usr/local/cuda/include/cuda.h")
    if not (header.exists() and shutil.which("ptxas")):
        pytest.skip("needs the CUDA toolkit")
    (tmp_path / "spin.ptx").write_text(SPIN_KERNEL_PTX)

    subprocess.run(["ptxas", "-arch=sm_90", "spin.ptx"], cwd=tmp_path, check=True)
    subprocess.run(["cc", "-fsyntax-only", "-Werror", "-include", header, CUDA_STAND_IN_SOURCE], check=True)

    assert (tmp_path / "elf.o").stat().st_size


def test_a_gpu_that_an_idle_engine_holds_is_left_untouched(tmp_path, nvml, monkeypatch):
    notes = install_gpu(tmp_path, nvml, monkeypatch, {"pid0": 4120})

    error = assert_one_line_error(run("tailgauge-agent", "verify"))

    assert "is in use (pid 4120 has it open)" in error
    assert "--force" in error
    assert [path.name for path in notes.iterdir()] == ["base"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("nvml_state", "cuda_settings", "gpu", "text"),
    [
        ({"sm_percent": 40}, {}, 0, "it is 40% busy"),
        ({"gpm_error": 3, "busy_percent": 70}, {}, 0, "it is 70% busy"),
        ({"memory_bytes": 2**36}, {}, 0, "64.0 GiB of its memory are taken"),
        ({"memory_error": 4}, {}, 0, "may be in use"),
        ({"mig": 1, "slot0_instance": 1, "pid0": 4120, "pid0_gpu": 100}, {}, 0, "pid 4120 has it open"),
        ({"init_error": 9}, {}, 0, "needs a GPU: NVML did not start"),
        ({"gpus": 2, "lost_gpu": 0}, {}, 0, "NVML does not list CUDA's GPU .* GPU 0 cannot be opened"),
        ({}, {}, 3, "there is no GPU 3: CUDA sees 1"),
        ({}, {"init_error": 803}, 0, r"cuInit failed with an error \(803\)"),
    ],
)
def test_a_gpu_that_is_in_use_or_absent_is_refused(
    tmp_path, nvml, monkeypatch, nvml_state, cuda_settings, gpu, text
):
    install_gpu(tmp_path, nvml, monkeypatch, nvml_state, **cuda_settings)

    with pytest.raises(TailgaugeError, match=text), open_gpu(gpu, force=False, can_see_host_pids=False):
        pass


@pytest.mark.long
@pytest.mark.parametrize(
    ("nvml_state", "cuda_settings", "can_see_host_pids", "verdicts"),
    [
        ({}, {}, True, ["ok"] * 9),
        # This GPU is in use, and the readings are half of the truth.
        (
            {"memory_bytes": 2**36, "call_ms": 40},
            {"read_ratio": 0.5},
            True,
            [*["WRONG"] * 4, "ok", *["WRONG"] * 3, "SLOW"],
        ),
        # A GPU without GPM, from inside a container whose pids NVML does not use.
        (
            {"gpm_error": 3, "busy_percent": 100},
            {"pid_offset": 5000000},
            False,
            [*["missing"] * 3, "ok", *["missing"] * 4, "ok"],
        ),
    ],
)
def test_a_whole_run_gives_each_check_its_verdict(
    tmp_path, nvml, monkeypatch, capsys, nvml_state, cuda_settings, can_see_host_pids, verdicts
):
    notes = install_gpu(tmp_path, nvml, monkeypatch, nvml_state, **cuda_settings)

    results = verify_gpu(0, 1, force=bool(nvml_state), can_see_host_pids=can_see_host_pids)

    assert [(check.name, check.verdict) for check in results] == list(zip(CHECK_NAMES, verdicts, strict=True))
    assert "nvmlDeviceGetProcessUtilization" in capsys.readouterr().out
    assert [is_alive(int(note.name)) for note in notes.glob("[0-9]*")] == [False, False]


@pytest.mark.long
def test_a_gpu_that_takes_only_one_process_still_gets_the_other_checks(tmp_path, nvml, monkeypatch):
    install_gpu(tmp_path, nvml, monkeypatch, exclusive=1)

    result = run("tailgauge-agent", "verify", "--seconds=1")

    assert (result.returncode, result.stderr) == (3, "")
    assert "ok       busy kernel" in result.stdout
    assert "missing  two processes: " in result.stdout
    assert "cuDevicePrimaryCtxRetain failed with CUDA_ERROR_DEVICE_UNAVAILABLE (46)" in result.stdout


@pytest.mark.long
def test_a_driver_that_fails_during_a_load_ends_the_run(tmp_path, nvml, monkeypatch):
    install_gpu(tmp_path, nvml, monkeypatch)

    with open_gpu(0, force=True, can_see_host_pids=True) as (_, gpu, _):
        nvml.set(every_error=18, init_error=18)
        with pytest.raises(TailgaugeError, match=r"NVML stopped reporting .* version mismatch"):
            gpu.observe(skipped_reports=0, report_count=60)
