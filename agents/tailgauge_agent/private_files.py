"""Files that only their owner can read, whatever the umask and the folder's mode."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_OWNER_ONLY = 0o600


def open_private(path: Path) -> BinaryIO:
    """Opens a file for appending, and creates it if need be."""
    make_private(path)
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, _OWNER_ONLY), "ab")


def make_private(path: Path) -> None:
    """Takes other users' access to the file away, if it exists."""
    with suppress(FileNotFoundError):
        path.chmod(_OWNER_ONLY)
