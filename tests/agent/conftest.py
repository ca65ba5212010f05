import pytest

from tests.support.proc import FakeProc


@pytest.fixture
def proc(tmp_path):
    return FakeProc(tmp_path / "proc")
