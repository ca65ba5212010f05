"""Brings a database up to this release's schema."""

from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from tailgauge.bundled import bundled_folder
from tailgauge.store.database import Database, lock
from tailgauge_agent.errors import TailgaugeError


def migrate(database: Database) -> None:
    """All in one transaction, so an interrupted migration leaves the old schema whole."""
    config = Config()
    config.set_main_option("script_location", str(bundled_folder("migrations")).replace("%", "%%"))
    with database.transaction() as connection:
        if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) != "UTF8":
            raise TailgaugeError(f"the database's encoding is {encoding!s}; create it with ENCODING 'UTF8'")
        connection.exec_driver_sql("SET LOCAL lock_timeout = 0")  # Another collector may be migrating.
        lock(connection, "schema")
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise TailgaugeError(
                f"the database was made by a newer tailgauge; upgrade this one ({error})"
            ) from None
