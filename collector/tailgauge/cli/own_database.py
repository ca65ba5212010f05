"""For commands that work on the database itself, and not through a collector."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tailgauge.cli.settings import load_settings
from tailgauge.store.database import Database
from tailgauge.store.embedded import embedded_postgres, running_url
from tailgauge.store.schema import migrate
from tailgauge_agent import serving
from tailgauge_agent.errors import TailgaugeError


def check_exists(data_dir: Path | None, database_url: str | None) -> None:
    """For commands that would find nothing in a new database."""
    if data_dir and not database_url and not data_dir.is_dir():
        raise TailgaugeError(f"there is no data folder {data_dir}")


@contextmanager
def reached(data_dir: Path | None, database_url: str | None, config: Path | None) -> Iterator[str]:
    """The URL of the database that `up` would use. An embedded one that is not running is started."""
    flags = {"data_dir": data_dir, "database_url": database_url}
    settings = load_settings(config, flags, serving.user_data_folder("tailgauge"), demo=False)
    with ExitStack() as stack:
        if not (url := settings.database_url or running_url(settings.data_dir)):
            stack.enter_context(serving.own_folder(settings.data_dir, "--data-dir"))
            url = stack.enter_context(embedded_postgres(settings.data_dir)).url
        yield url


@contextmanager
def opened(data_dir: Path | None, database_url: str | None, config: Path | None) -> Iterator[Database]:
    with reached(data_dir, database_url, config) as url, closing(Database(url)) as database:
        migrate(database)
        yield database
