import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def need(found, what):
    """Skips without a tool, except in CI, which installs them all."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def outside_data(relative_path):
    path = ROOT.parent / "shared/data" / relative_path
    if not path.exists():
        pytest.skip(f"{relative_path} is data that this repository does not ship")
    return path
