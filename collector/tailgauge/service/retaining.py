"""Drops what is past its retention."""

from tailgauge.model.config import Config
from tailgauge.store.database import Database


def enforce_retention(database: Database, config: Config, now_us: int) -> None:
    pass
