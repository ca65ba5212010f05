import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg
import pytest

from tailgauge.store import binaries
from tailgauge.store.embedded import embedded_postgres
from tailgauge_agent.errors import TailgaugeError
from tests.support.needs import need

AS_NOBODY = """
import os, pathlib, pwd, sys
import encodings.idna, psycopg
from tailgauge.store.embedded import embedded_postgres

nobody = pwd.getpwnam("nobody")
os.setgroups([]), os.setgid(nobody.pw_gid), os.setuid(nobody.pw_uid)
with embedded_postgres(pathlib.Path(sys.argv[1])) as postgres:
    print(psycopg.connect(postgres.url).execute("SELECT 6 * 7").fetchone()[0])
"""


def query(postgres, text):
    with psycopg.connect(postgres.url) as connection:
        return (cursor := connection.execute(text)).description and cursor.fetchone()[0]


@pytest.fixture(params=["installed", "bundled"])
def source(request, monkeypatch):
    monkeypatch.delenv(binaries.CHOICE_VARIABLE, raising=False)
    if request.param == "bundled":
        monkeypatch.setattr(binaries, "_installed", list)  # A machine without Postgres.
    elif not list(binaries._installed()):
        need(False, "Postgres installed on the machine")
    return request.param


def test_data_survives_a_restart_in_a_private_folder_with_an_awkward_name(tmp_path, source):
    folder = tmp_path / "it's my data $HOME"
    folder.mkdir(mode=0o700)
    assert ("pixeltable" in str(binaries.find_binaries(None))) == (source == "bundled")

    with embedded_postgres(folder) as postgres:
        query(postgres, "CREATE TABLE kept AS SELECT 42")
    assert not postgres.running
    with embedded_postgres(folder) as postgres:
        assert query(postgres, "TABLE kept") == 42

    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert stat.S_IMODE((folder / "postgres.password").stat().st_mode) == 0o600


def test_it_is_durable_on_loopback_and_needs_its_password(postgres):
    settings = [
        query(postgres, f"SHOW {name}") for name in ("listen_addresses", "unix_socket_directories", "fsync")
    ]

    assert settings == ["127.0.0.1", "", "on"]
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(postgres.url, password="wrong")


def test_root_can_use_bundled_programs_that_nobody_else_can_reach(tmp_path, monkeypatch):
    if os.geteuid():
        pytest.skip("needs root")
    monkeypatch.setenv(binaries.CHOICE_VARIABLE, "bundled")
    private = binaries.copy_bundled(binaries.find_binaries(None), tmp_path / "site")
    tmp_path.chmod(0o700)
    monkeypatch.setattr(binaries, "_bundled", lambda: [private])

    with embedded_postgres(tmp_path) as postgres:
        program = Path(query(postgres, "SELECT setting FROM pg_config WHERE name = 'BINDIR'"))
        assert program.exists()

    assert not program.exists()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_an_ordinary_user_can_run_it(source):
    if os.geteuid():
        pytest.skip("all these tests already run as an ordinary user")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o777)
        found = binaries.find_binaries(None)
        choice = binaries.copy_bundled(found, Path(folder, "site")) or found
        environment = os.environ | {binaries.CHOICE_VARIABLE: str(choice), "HOME": folder}

        result = subprocess.run(
            [sys.executable, "-c", AS_NOBODY, folder], env=environment, capture_output=True, text=True
        )

    assert result.stdout == "42\n", result.stderr


def test_data_of_another_major_version_is_refused_by_name(tmp_path):
    (tmp_path / "postgres").mkdir()
    (tmp_path / "postgres/PG_VERSION").write_text("99\n")

    with pytest.raises(TailgaugeError, match="made by Postgres 99"), embedded_postgres(tmp_path):
        pass
