"""Runs `tailgauge up` and `demo` as real processes, to check how they start, stop and restart."""

import os
import signal
import socket

import httpx2
import pytest

from tailgauge.cli.serve.demo import CAPTURE_DEPLOYMENT
from tests.support.payloads import document, span
from tests.support.programs import (
    ANY_PORTS,
    assert_one_line_error,
    eventually,
    free_port,
    is_alive,
    run,
    running,
)


def make_flags(tmp_path):
    return ["--data-dir", tmp_path / "my data", *ANY_PORTS, "--dashboard-port=0"]


def get_summary(program):
    return httpx2.get(f"{program.collector}/api/v1/summary", timeout=60).json()


def send_span(program):
    return httpx2.post(f"{program.collector}/v1/traces", json=document([span()]), timeout=60).status_code


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_stopping_leaves_no_process_and_the_data_is_there_afterwards(tmp_path, stop_signal):
    with running(tmp_path, "tailgauge", "up", *make_flags(tmp_path)) as program:
        assert send_span(program) == 200
        children = program.descendants()
        assert len(children) > 3

        status = program.stop(stop_signal)

    if stop_signal == signal.SIGINT:
        assert (status, [pid for pid in children if is_alive(pid)]) == (0, [])
        assert "Traceback" not in program.output
    with running(tmp_path, "tailgauge", "up", "--no-dashboard", *make_flags(tmp_path)) as program:
        assert get_summary(program)["deployments"][0]["requests"] == 1
    assert not any(map(is_alive, children))


@pytest.mark.long
def test_ctrl_c_during_the_first_start_leaves_a_folder_that_works(tmp_path):
    with running(tmp_path, "tailgauge", "up", "--no-dashboard", *make_flags(tmp_path)) as program:
        eventually((tmp_path / "my data/postgres.password").exists)
        assert program.stop() == 0
        assert "Traceback" not in program.output

    with running(tmp_path, "tailgauge", "up", "--no-dashboard", *make_flags(tmp_path)) as program:
        assert send_span(program) == 200


@pytest.mark.long
def test_a_second_start_on_one_folder_is_rejected_and_a_dead_postgres_comes_back(tmp_path):
    with running(tmp_path, "tailgauge", "up", "--no-dashboard", *make_flags(tmp_path)) as program:
        assert send_span(program) == 200
        assert "already in use" in assert_one_line_error(run("tailgauge", "up", *make_flags(tmp_path)))

        postmaster = int((tmp_path / "my data/postgres/postmaster.pid").read_text().split()[0])
        os.kill(postmaster, signal.SIGQUIT)
        program.find("(Postgres stopped)")

        eventually(lambda: send_span(program) == 200)
        assert get_summary(program)["deployments"][0]["requests"] == 2


@pytest.mark.long
def test_an_outside_database_from_a_config_file(tmp_path, database_url, sql):
    config = tmp_path / "tailgauge.toml"
    config.write_text(
        f'[server]\ndatabase_url = "{database_url}"\ndata_dir = "here"\ndashboard = false\nport = 1\n',
        "utf-8-sig",
    )

    with running(tmp_path, "tailgauge", "up", "--config", config, *ANY_PORTS) as program:
        assert send_span(program) == 200
        assert program.descendants() == set()

    assert sql("SELECT count(*) FROM requests") == [(1,)]
    assert (tmp_path / "here").is_dir()


@pytest.mark.parametrize(
    "flag",
    ["--port", *(pytest.param(flag, marks=pytest.mark.long) for flag in ("--grpc-port", "--dashboard-port"))],
)
def test_a_taken_port_gets_one_line(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = assert_one_line_error(run("tailgauge", "up", *make_flags(tmp_path), f"{flag}={port}"))

    assert f"port {port} is already in use on 127.0.0.1; choose another with {flag}" in error


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "Connection refused"),
        ("mysql://me:hunter2@127.0.0.1/db", "must look like"),
    ],
)
def test_an_unreachable_database_gets_one_line_without_its_password(tmp_path, url, words):
    error = assert_one_line_error(
        run("tailgauge", "up", *make_flags(tmp_path), "--database-url", url.format(port=free_port()))
    )

    assert words in error
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[server]\nprot = 1", "server.prot is not a setting"),
        ("[server]\nport = 99999", "server.port"),
        ("port = 1", "under [server]"),
        ("[server\n", "bad.toml:1: this is not valid TOML"),
    ],
)
@pytest.mark.long
def test_a_bad_config_gets_one_line(tmp_path, text, words):
    (tmp_path / "bad.toml").write_text(text)

    assert words in assert_one_line_error(run("tailgauge", "up", "--config", tmp_path / "bad.toml"))


def count_requests(program):
    return {deployment["name"]: deployment["requests"] for deployment in get_summary(program)["deployments"]}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    with running(folder, "tailgauge", "demo", "--no-dashboard", *make_flags(folder)) as program:
        first = get_summary(program)
        before = {deployment["name"]: deployment["requests"] for deployment in first["deployments"]}
        eventually(lambda: count_requests(program)["chat"] > before["chat"])
    return folder, first, before


@pytest.mark.long
def test_the_demo_starts_with_incidents_and_goes_on_live(demo):
    _, first, _ = demo

    causes = {(incident["deployment"], incident["cause"]) for incident in first["incidents"]}
    assert causes >= {
        ("chat", "gpu_neighbor"),
        ("code-assist", "own_load"),
        ("translate", "cpu_neighbor"),
        (CAPTURE_DEPLOYMENT, "cpu_neighbor"),
    }
    assert [rollout["changes"] for rollout in first["rollouts"]] == [["--max-num-seqs 256 to 64"]]
    assert "jitter" in {incident["symptom"] for incident in first["incidents"]}
    assert [deployment["name"] for deployment in first["deployments"] if not deployment["simulated"]] == [
        CAPTURE_DEPLOYMENT
    ]


@pytest.mark.long
def test_the_demo_repeats_nothing_after_a_restart(demo):
    folder, _, before = demo

    with running(folder, "tailgauge", "demo", "--no-dashboard", *make_flags(folder)) as program:
        after = count_requests(program)

    assert after[CAPTURE_DEPLOYMENT] == 487
    assert after["chat"] < 1.2 * before["chat"]
