from contextlib import ExitStack

import pytest

from tests.faults.rig import Rig
from tests.faults.senders import sending

pytest.register_assert_rewrite("tests.faults.audit")


@pytest.fixture
def rig(tmp_path):
    with ExitStack() as stack:
        yield Rig(tmp_path, stack)


@pytest.fixture
def senders(rig):
    with sending(rig.collectors) as started:
        yield started
