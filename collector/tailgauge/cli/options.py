"""What several commands share."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tailgauge_agent.credentials import (
    CA_FILE_VARIABLE,
    ENCRYPTED_ELSEWHERE_HELP,
    ENCRYPTED_ELSEWHERE_VARIABLE,
    TOKEN_FILE_VARIABLE,
)

DEFAULT_URL = "http://127.0.0.1:4318"
DATABASE_URL_VARIABLE = "TAILGAUGE_DATABASE_URL"

Url = Annotated[str, typer.Option(envvar="TAILGAUGE_URL", help="The collector.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Check = Annotated[bool, typer.Option("--check", help="Exit with 1 on a breach, 3 on too little data.")]
DataDir = Annotated[
    Path | None, typer.Option(help="Holds the embedded database. [default: ~/.local/share/tailgauge]")
]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar=DATABASE_URL_VARIABLE, help="Use this Postgres instead of the embedded one."
    ),
]
ConfigFile = Annotated[Path | None, typer.Option(readable=False, help="The collector's TOML file.")]


def _variable_option(flag: str, variable: str, help_text: str, metavar: str | None = "FILE") -> Any:
    """Make a flag that sets the variable while the command runs, which is where a `Client` looks."""

    def set_variable(context: typer.Context, value: object) -> None:
        if value not in (None, False):
            before, os.environ[variable] = os.environ.get(variable, ""), str(value)
            context.call_on_close(lambda: os.environ.update({variable: before}))

    return typer.Option(flag, metavar=metavar, callback=set_variable, expose_value=False, help=help_text)


_credentials = typer.Typer(add_completion=False)


@_credentials.command()
def _credential_flags(
    token_file: Annotated[
        str | None,
        _variable_option(
            "--token-file", TOKEN_FILE_VARIABLE, "Holds the collector's token. [default: $TAILGAUGE_TOKEN]"
        ),
    ] = None,
    ca_file: Annotated[
        str | None,
        _variable_option(
            "--ca-file", CA_FILE_VARIABLE, "Trust these PEM certificates for an HTTPS collector."
        ),
    ] = None,
    encrypted_elsewhere: Annotated[
        bool,
        _variable_option(
            "--encrypted-elsewhere", ENCRYPTED_ELSEWHERE_VARIABLE, ENCRYPTED_ELSEWHERE_HELP, None
        ),
    ] = False,
) -> None: ...


class _Group(TyperGroup):
    """Each command that takes `--url` gets the flags for a token and a CA, so that none can lack them."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for command in self.commands.values():
            flags = {flag for parameter in command.params for flag in parameter.opts}
            if "--url" in flags and "--token-file" not in flags:
                command.params += typer.main.get_command(_credentials).params


def command_group(help_text: str | None = None) -> typer.Typer:
    return typer.Typer(
        cls=_Group,
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
