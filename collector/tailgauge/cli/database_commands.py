"""The commands that change the database's schema, and their flags."""

from tailgauge.cli.options import ConfigFile, DatabaseUrl, DataDir, command_group

commands = command_group()


@commands.command()
def migrate(data_dir: DataDir = None, database_url: DatabaseUrl = None, config: ConfigFile = None) -> None:
    """Bring the database up to this release, as each collector does when it starts."""
    from tailgauge.cli.own_database import opened

    with opened(data_dir, database_url, config):
        print("The database is up to date.")
