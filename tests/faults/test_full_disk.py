"""Postgres runs out of room under load, and gets it back."""

import errno
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from tailgauge_agent.errors import TailgaugeError
from tests.faults.audit import assert_whole
from tests.faults.rig import Rig
from tests.faults.senders import sending
from tests.faults.traffic import last_week, lately
from tests.support.needs import need
from tests.support.programs import eventually

pytestmark = pytest.mark.long

_DISK_MEGABYTES = 160


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = ["mount", "-t", "tmpfs", "-o", f"size={_DISK_MEGABYTES}m", "tmpfs", disk]
    if (mount := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"cannot mount a small disk here: {mount.stderr.strip()}")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@contextmanager
def filled(disk):
    with (ballast := disk / "ballast").open("wb", buffering=0) as file, pytest.raises(OSError) as full:
        for _ in range(_DISK_MEGABYTES):
            file.write(bytes(2**20))
    assert full.value.errno == errno.ENOSPC
    yield
    ballast.unlink()


def use_up_the_log(rig):
    """A table that cannot grow fails one statement. A log that cannot stops the server."""
    with pytest.raises(psycopg.Error):
        for _ in range(_DISK_MEGABYTES):
            rig.sql("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 1000000))")


def revive(rig):
    """As `tailgauge up` or a service manager would."""

    def answers():
        with suppress(TailgaugeError):
            if not rig.postgres.running:
                rig.postgres.start()
        return rig.collectors[0].get("/readyz").is_success

    eventually(answers)


@pytest.mark.parametrize("stops_postgres", [False, True])
def test_a_full_disk(tmp_path, small_disk, stops_postgres):
    with ExitStack() as stack:
        rig = Rig(tmp_path, stack, small_disk)
        senders, batches = stack.enter_context(sending(rig.collectors)), [last_week(), *lately()]
        rig.start()
        senders.offer(batches[:60])
        senders.wait(left=20)

        with filled(small_disk):
            if stops_postgres:
                use_up_the_log(rig)
            senders.offer(batches[60:])
            senders.wait_for_refusal()
        revive(rig)
        senders.wait()

        assert_whole(rig, senders.acknowledged)
        assert ("automatic recovery" in rig.postgres_log) or not stops_postgres


def test_a_limit_on_the_size_of_files(rig, senders):
    """It needs no privilege, and fails writes in the kernel as a quota does."""
    prlimit = need(shutil.which("prlimit"), "prlimit")
    batches = [last_week(), *lately()]
    rig.start()
    senders.offer(batches[:60])
    senders.wait(left=20)

    pids = rig.postgres_pids()
    owner = Path(f"/proc/{pids[0]}").stat()
    as_postgres = {"user": owner.st_uid, "group": owner.st_gid} if os.geteuid() == 0 else {}
    for pid in pids:  # A backend may have ended meanwhile. New ones inherit the postmaster's limit.
        subprocess.run(
            [prlimit, f"--pid={pid}", "--fsize=65536"],
            check=pid == pids[0],
            capture_output=True,
            **as_postgres,
        )
    senders.offer(batches[60:])
    senders.wait_for_refusal()
    eventually(lambda: not rig.postgres.running)
    assert "File too large" in rig.postgres_log
    revive(rig)
    senders.wait()

    assert_whole(rig, senders.acknowledged)
