"""The commands for retention and backups, and their flags."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from tailgauge.cli.options import DEFAULT_URL, AsJson, ConfigFile, DatabaseUrl, DataDir, Url, command_group

commands = command_group()

BackupFile = Annotated[Path, typer.Argument(metavar="FILE", readable=False)]


@commands.command()
def retention(
    release: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID", help="Let retention drop what this hold keeps, or `all`. May be repeated."
        ),
    ] = None,
    url: Url = DEFAULT_URL,
    as_json: AsJson = False,
) -> None:
    """Show what is stored, for how long, what is held, and what is dropped next."""
    from tailgauge.cli.retention import run_retention

    run_retention(release or [], url, as_json)


@commands.command()
def backup(
    file: BackupFile, data_dir: DataDir = None, database_url: DatabaseUrl = None, config: ConfigFile = None
) -> None:
    """Write the whole database to a new file. The collector may be running."""
    from tailgauge.cli.own_database import reached
    from tailgauge.store.backups import back_up, check_target

    check_target(file)
    with reached(data_dir, database_url, config) as url:
        back_up(url, file)
    print(f"Wrote {file}, {file.stat().st_size / 1e6:,.1f} MB.")


@commands.command()
def restore(
    file: BackupFile, data_dir: DataDir = None, database_url: DatabaseUrl = None, config: ConfigFile = None
) -> None:
    """Fill a new data folder or an empty database from a backup."""
    from tailgauge.cli.own_database import reached
    from tailgauge.cli.tokens import run_suspend, supplied_tokens
    from tailgauge.store import backups
    from tailgauge.store.database import Database

    backups.check_backup(file)
    supplied = supplied_tokens()
    with reached(data_dir, database_url, config, may_be_new=True) as url:
        backups.restore(url, file)
        print(f"Restored {file}. Retention applies to it once a collector runs.")
        with closing(Database(url)) as database:
            run_suspend(database, supplied)
