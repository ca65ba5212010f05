import pytest

from tests.support.programs import ANY_PORTS, running


@pytest.mark.long
def test_other_users_can_read_nothing_in_a_data_folder_that_existed(tmp_path):
    (folder := tmp_path / "data").mkdir(0o755)
    for name in ("postgres.log", "dashboard.log"):
        (folder / name).touch(0o644)

    with running(
        tmp_path, "tailgauge", "up", f"--data-dir={folder}", *ANY_PORTS, "--dashboard-port=0"
    ) as program:
        assert program.dashboard

    modes = {path.name: path.stat().st_mode & 0o077 for path in folder.iterdir()}
    assert {"postgres", "postgres.password", "postgres.log", "dashboard.log"} <= set(modes)
    assert [name for name, mode in modes.items() if mode] == []
