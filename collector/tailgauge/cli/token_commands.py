"""`tailgauge token`, and its flags."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tailgauge.cli.options import AsJson, ConfigFile, DatabaseUrl, DataDir, command_group

commands = command_group("Make, list and revoke access tokens, in the database itself.")

Name = Annotated[str, typer.Argument(help="Says whose it is, such as gpu-nodes.")]


@commands.command()
def create(
    name: Name,
    role: Annotated[Literal["ingest", "read", "admin"], typer.Option(help="What it may do.")],
    tenant: Annotated[str | None, typer.Option(help="For read: only this tenant's own figures.")] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    config: ConfigFile = None,
) -> None:
    """Print a new token. Only its hash is kept, so it cannot be shown again."""
    from tailgauge.cli.own_database import opened
    from tailgauge.cli.tokens import checked_holder, run_create

    holder = checked_holder(name, role, tenant)
    with opened(data_dir, database_url, config, may_be_new=True) as database:
        run_create(database, holder)


@commands.command("list")
def list_(
    as_json: AsJson = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    config: ConfigFile = None,
) -> None:
    """Show each token's name and role."""
    from tailgauge.cli.own_database import opened
    from tailgauge.cli.tokens import run_list

    with opened(data_dir, database_url, config) as database:
        run_list(database, as_json)


@commands.command()
def revoke(
    name: Name, data_dir: DataDir = None, database_url: DatabaseUrl = None, config: ConfigFile = None
) -> None:
    """End a token, on every collector."""
    from tailgauge.cli.own_database import opened
    from tailgauge.cli.tokens import run_revoke

    with opened(data_dir, database_url, config) as database:
        run_revoke(database, name)


@commands.command()
def suspend(data_dir: DataDir = None, database_url: DatabaseUrl = None, config: ConfigFile = None) -> None:
    """Suspend every token and sign everyone out, after a restore with tools other than tailgauge's."""
    from tailgauge.cli.own_database import opened
    from tailgauge.cli.tokens import run_suspend, supplied_tokens

    supplied = supplied_tokens()
    with opened(data_dir, database_url, config) as database:
        run_suspend(database, supplied)


@commands.command()
def resume(
    file: Annotated[Path, typer.Argument(readable=False, help="Holds the token, as --token-file does.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
    config: ConfigFile = None,
) -> None:
    """Put a token that a restore suspended back in force. Do so only if it was never revoked."""
    from tailgauge.cli.own_database import opened
    from tailgauge.cli.tokens import run_resume

    with opened(data_dir, database_url, config) as database:
        run_resume(database, file)
