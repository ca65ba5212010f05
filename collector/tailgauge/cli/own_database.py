"""For commands that work on the database itself, and not through a collector."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tailgauge.cli.settings import load_settings
from tailgauge.store.database import Database
from tailgauge.store.embedded import cluster_in, embedded_postgres, running_url
from tailgauge.store.restored_access import finish_restore
from tailgauge.store.schema import migrate
from tailgauge_agent import serving
from tailgauge_agent.errors import TailgaugeError


@contextmanager
def reached(
    data_dir: Path | None, database_url: str | None, config: Path | None, may_be_new: bool = False
) -> Iterator[str]:
    """The URL of the database that `up` would use. An embedded one that is not running is started."""
    flags = {"data_dir": data_dir, "database_url": database_url}
    settings = load_settings(config, flags, serving.user_data_folder("tailgauge"), demo=False)
    is_new = not settings.database_url and not cluster_in(settings.data_dir).is_dir()
    if is_new and not may_be_new:
        raise TailgaugeError(f"there is no data folder with a database at {settings.data_dir}")
    with ExitStack() as stack:
        if not (url := settings.database_url or running_url(settings.data_dir)):
            stack.enter_context(serving.own_folder(settings.data_dir, "--data-dir"))
            url = stack.enter_context(embedded_postgres(settings.data_dir)).url
        if is_new:  # A mistyped folder would otherwise go unnoticed.
            print(f"Started a new data folder, {settings.data_dir}.", file=sys.stderr)
        yield url


@contextmanager
def opened(
    data_dir: Path | None, database_url: str | None, config: Path | None, may_be_new: bool = False
) -> Iterator[Database]:
    with reached(data_dir, database_url, config, may_be_new) as url, closing(Database(url)) as database:
        migrate(database)
        finish_restore(database)
        yield database
