import pytest

from tests.support.receivers import receiver


@pytest.fixture
def server():
    with receiver() as running:
        yield running
