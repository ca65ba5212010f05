"""Folders that stand at the top of the repository and ship inside the wheel."""

from pathlib import Path


def bundled_folder(name: str) -> Path:
    package = Path(__file__).resolve().parent
    in_wheel = package / "_bundled" / name
    # An editable install runs from the checkout.
    return in_wheel if in_wheel.is_dir() else package.parents[1] / name
