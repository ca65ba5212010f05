"""doctor, record and verify, as processes."""

import json
import shutil

import pytest
from starlette.responses import JSONResponse, PlainTextResponse

from tests.support.exporters import http_exporter, sdk_spans
from tests.support.needs import ROOT
from tests.support.nvml import BUSY, GPU_0
from tests.support.payloads import json_lines
from tests.support.programs import (
    ANY_PORTS,
    free_port,
    one_line_error,
    run,
    running,
    serving_app,
    stand_in_engine,
)


def doctor(nvml, *flags):
    result = run("tailgauge-agent", "doctor", *flags, environment=nvml.environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_doctor_shows_gpus_engines_and_the_clock_with_a_reason_for_each_gap(tmp_path, nvml, collector):
    (tmp_path / "agent.toml").write_text(f'collector = "{collector.url}"\n[[engine]]\nprocess = "absent"\n')
    with stand_in_engine(tmp_path) as engine:
        nvml.set(pid0=engine.worker, celsius=511, **BUSY)
        report = json.loads(doctor(nvml, "--json", "--config", tmp_path / "agent.toml"))

    [gpu] = report["gpus"]
    assert gpu["measured"]["hbm_bandwidth_ratio"] == 0.61
    assert "impossible value 511" in gpu["missing"]["temperature_celsius"]
    [found] = [one for one in report["engines"] if one["pid"] == engine.pid]
    assert (found["kind"], found["gpus"], found["measured"]["requests_running"]) == ("vllm", [GPU_0], 7)
    assert (found["model"], len(found["config"])) == ("stand-in", 12)
    assert abs(report["collector"]["measured"]["clock_offset_seconds"]) < 1
    assert report["unused_engine_rules"] == [1]


def test_doctor_without_a_driver_says_so_and_warns_of_a_clock_that_is_off(nvml):
    nvml.set(init_error=9)

    with serving_app(JSONResponse({"time_unix_ms": 1.7e12})) as url:
        text = doctor(nvml, "--collector", url, "--dcgm-url", f"http://127.0.0.1:{free_port()}")

    for words in (
        "No GPU to read",
        "Driver Not Loaded",
        "ok       cpu_busy_ratio",
        "missing  synchronised clocks",
        "does not answer",
        "missing  probe_memory_bytes_per_second: the probe is off",
    ):
        assert words in text


def test_doctor_shows_the_probe_and_the_instance_of_the_config_file_unless_a_flag_overrides(tmp_path, nvml):
    (tmp_path / "agent.toml").write_text('probe_memory = true\ninstance = "i-0a1b"\n')

    text = doctor(nvml, "--config", tmp_path / "agent.toml")

    for words in ("instance i-0a1b", "The memory probe is on", "ok       probe_memory_bytes_per_second"):
        assert words in text
    assert "the probe is off" in doctor(nvml, "--config", tmp_path / "agent.toml", "--no-probe-memory")


def test_a_recording_has_the_probe_and_the_instance_on_the_host_series(tmp_path, nvml):
    flags = ["--output", tmp_path / "out", "--seconds=1", "--probe-memory", "--instance=i-0a1b", *ANY_PORTS]

    assert run("tailgauge-agent", "record", *flags, environment=nvml.environment).returncode == 0

    [host] = [
        one for one in json_lines(tmp_path / "out/samples.jsonl.gz")[0]["series"] if one["id"] == "host"
    ]
    assert host["labels"]["instance"] == "i-0a1b"
    assert any(host["values"]["probe_memory_bytes_per_second"])


def test_dcgm_exporter_fills_in_only_what_nvml_lacks(nvml):
    nvml.set(gpm_error=3)
    page = "".join(
        f'DCGM_FI_{name}{{UUID="{GPU_0}"}} {value}\n'
        for name, value in (("PROF_DRAM_ACTIVE", 0.4), ("DEV_SM_CLOCK", 7))
    )

    with serving_app(PlainTextResponse(page)) as url:
        [gpu] = json.loads(doctor(nvml, "--json", "--dcgm-url", url))["gpus"]

    assert (gpu["measured"]["hbm_bandwidth_ratio"], gpu["measured"]["sm_clock_mhz"]) == (0.4, 1980)


def test_record_writes_files_that_analyze_reads_and_never_overwrites_them(tmp_path, nvml):
    nvml.set(**BUSY)
    flags = ["record", "--output", tmp_path / "my run", *ANY_PORTS]
    with running(tmp_path, "tailgauge-agent", *flags, environment=nvml.environment) as program:
        for _ in range(2):
            http_exporter(program).export(sdk_spans(3, {"service.name": "recorded"}))
        assert program.stop() == 0

    result = run("tailgauge", "analyze", *(tmp_path / "my run").iterdir())
    assert "Recorded 6 spans" in program.output
    assert result.stderr == ""
    assert "recorded: 6 requests" in result.stdout
    assert GPU_0 in result.stdout
    assert "already holds a recording" in one_line_error(run("tailgauge-agent", *flags))


def verify(tmp_path, nvml, shown, *flags):
    shutil.copy(ROOT / "tests/support/stand_in_torch.py", tmp_path / "torch.py")
    environment = nvml.environment | {"PYTHONPATH": str(tmp_path), "STAND_IN_TORCH_SHOWN": str(shown)}
    return run("tailgauge-agent", "verify", "--seconds=1", *flags, environment=environment)


@pytest.mark.parametrize(("shown", "status", "verdict"), [(1, 0, "ok"), (0.5, 1, "WRONG")])
@pytest.mark.long
def test_verify_compares_each_reading_with_what_was_moved(tmp_path, nvml, shown, status, verdict):
    nvml.set(sm_percent=0)

    result = verify(tmp_path, nvml, shown)

    assert (result.returncode, [line.split()[0] for line in result.stdout.splitlines()]) == (
        status,
        [verdict] * 3,
    )


@pytest.mark.parametrize(
    ("state", "flags", "words"),
    [(BUSY, [], "is in use"), ({"init_error": 9}, [], "needs a GPU"), ({}, ["--gpu=3"], "no GPU 3")],
)
def test_verify_refuses_a_gpu_that_is_busy_or_absent(tmp_path, nvml, state, flags, words):
    nvml.set(**state)

    assert words in one_line_error(verify(tmp_path, nvml, 1, *flags))
