"""The commands that change the database's schema, and their flags."""

from typing import Annotated

import typer

from tailgauge.cli.options import ConfigFile, DatabaseUrl, DataDir, command_group

commands = command_group()


@commands.command()
def migrate(data_dir: DataDir = None, database_url: DatabaseUrl = None, config: ConfigFile = None) -> None:
    """Bring the database up to this release, as each collector does when it starts."""
    from tailgauge.cli.own_database import opened

    with opened(data_dir, database_url, config, may_be_new=True):
        print("The database is up to date.")


@commands.command()
def distribute(
    database_url: DatabaseUrl = None,
    config: ConfigFile = None,
    shards: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Of each table. [default: 4 for each worker]")
    ] = None,
) -> None:
    """Spread the large tables, with their rows, over the workers of a Citus cluster."""
    from tailgauge.cli.own_database import opened
    from tailgauge.store import citus

    with opened(None, database_url, config) as database:
        for name in citus.distribute(database, shards):
            print(f"Moved {name}.", flush=True)
    print("The large tables are distributed.")
