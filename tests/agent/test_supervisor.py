"""The NVML child as a real process, under its supervisor."""

import os
import signal
import subprocess
from unittest.mock import Mock

import pytest

from tailgauge_agent.serving import background
from tailgauge_agent.sources import gpus as supervisor
from tests.support.nvml import BUSY, GPU_0, GPU_1
from tests.support.programs import alive, eventually


@pytest.fixture
def children(monkeypatch, nvml):
    for name, value in nvml.environment.items():
        monkeypatch.setenv(name, value)
    started, start = [], supervisor.Gpus._start
    monkeypatch.setattr(supervisor.Gpus, "_start", lambda self: started.append(start(self)) or started[-1])
    monkeypatch.setattr(supervisor, "_FIRST_RETRY_SECONDS", 0.2)
    return started


@pytest.fixture
def gpus(children, nvml):
    nvml.set(gpus=2, **BUSY)
    supervised = supervisor.Gpus(250, True, lambda reading: None)
    with background("gpus", supervised.run):
        eventually(lambda: supervised.devices)
        yield supervised
    assert not any(alive(child.pid) for child in children)


def test_a_hung_gpu_is_reported_and_left_out_while_the_other_goes_on(gpus, nvml, caplog):
    nvml.set(gpus=2, hang_on_gpu=0, **BUSY)

    eventually(lambda: [device["id"] for device in gpus.devices] == [GPU_1])

    assert "the driver hung on GPU 0" in caplog.text
    assert gpus.problems == ["GPU 0 is left out for now, as the driver hung on it"]


def test_after_a_driver_upgrade_a_new_process_takes_over(gpus, nvml, children):
    nvml.set(gpus=2, every_error=18, init_error=18)
    eventually(lambda: "version mismatch" in str(gpus.problems))
    assert gpus.devices == gpus.uses == []

    nvml.set(driver=595.12, **BUSY)

    assert eventually(lambda: gpus.devices)[0]["labels"]["driver"] == "595.12.01"
    assert gpus.restarts == len(children) - 1 >= 1


def test_a_crashed_child_is_replaced(gpus, children, caplog):
    os.kill(children[0].pid, signal.SIGKILL)

    eventually(lambda: gpus.restarts and gpus.devices)

    assert "the GPU sampler crashed" in caplog.text
    assert gpus.devices[0]["id"] == GPU_0


def test_a_child_that_cannot_be_killed_gets_no_replacement_beside_it(monkeypatch):
    """Only a real driver can put a process in that state, so here the process is a mock."""
    stuck = Mock(**{"poll.return_value": None, "wait.side_effect": subprocess.TimeoutExpired("", 1)})
    start = Mock(return_value=stuck)
    monkeypatch.setattr(supervisor.Gpus, "_start", start)
    monkeypatch.setattr(supervisor, "_messages", lambda *_: iter([{"hung_on": None}]))
    monkeypatch.setattr(supervisor, "_FIRST_RETRY_SECONDS", 0.01)
    supervised = supervisor.Gpus(250, True, print)

    with background("gpus", supervised.run):
        eventually(lambda: stuck.poll.call_count >= 2)

    assert (start.call_count, supervised.problems) == (1, ["the driver hung"])
