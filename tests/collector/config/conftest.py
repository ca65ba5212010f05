import re

import pytest

from tailgauge.config.loading import ConfigError, load_config
from tests.support.needs import ROOT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tailgauge.toml"


@pytest.fixture
def load(path):
    def load(text, with_secrets=True):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, with_secrets)

    return load


@pytest.fixture
def mistakes(load):
    def mistakes(text, with_secrets=True):
        with pytest.raises(ConfigError) as raised:
            load(text, with_secrets)
        return raised.value.mistakes

    return mistakes


@pytest.fixture(scope="session")
def full_example():
    """The example file with all of its keys uncommented."""
    text = (ROOT / "examples/tailgauge.toml").read_text()
    return re.sub(r"^# (?=\w+ =|\[)", "", text, flags=re.MULTILINE)
