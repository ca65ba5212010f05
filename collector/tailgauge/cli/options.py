"""What several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:4318"

Url = Annotated[str, typer.Option(envvar="TAILGAUGE_URL", help="The collector.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Check = Annotated[bool, typer.Option("--check", help="Exit with 1 on a breach, 3 on too little data.")]
DataDir = Annotated[
    Path | None, typer.Option(help="Holds the embedded database. [default: ~/.local/share/tailgauge]")
]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar="TAILGAUGE_DATABASE_URL", help="Use this Postgres instead of the embedded one."
    ),
]
ConfigFile = Annotated[Path | None, typer.Option(readable=False, help="The collector's TOML file.")]


def command_group(help_text: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
