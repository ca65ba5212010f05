"""Defines the flags that several commands share, and the kind of group that every command belongs to."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tailgauge_agent.shared.credentials import (
    CA_FILE_VARIABLE,
    ENCRYPTED_ELSEWHERE_HELP,
    ENCRYPTED_ELSEWHERE_VARIABLE,
    TOKEN_FILE_VARIABLE,
)

DEFAULT_URL = "http://127.0.0.1:4318"
DATABASE_URL_VARIABLE = "TAILGAUGE_DATABASE_URL"

CollectorUrlOption = Annotated[
    str, typer.Option(metavar="URL", envvar="TAILGAUGE_URL", help="The collector's URL.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
CheckOption = Annotated[
    bool, typer.Option("--check", help="Exit with 1 on a breach, and with 3 if there is too little data.")
]
DataDirOption = Annotated[
    Path | None,
    typer.Option(help="The folder of the embedded Postgres. [default: ~/.local/share/tailgauge]"),
]
DatabaseUrlOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL", envvar=DATABASE_URL_VARIABLE, help="Use this Postgres instead of the embedded one."
    ),
]
ConfigFileOption = Annotated[
    Path | None,
    typer.Option(readable=False, help="The collector's config file, which may name the database."),
]


def _make_environment_option(flag: str, variable: str, help_text: str, metavar: str | None = "FILE") -> Any:
    """Returns a flag that sets an environment variable while the command runs.

    `CollectorClient` reads its credentials from the environment, so no command has to pass them on.
    """

    def set_variable(context: typer.Context, value: object) -> None:
        if value in (None, False):
            return
        previous_value = os.environ.get(variable, "")
        os.environ[variable] = str(value)
        context.call_on_close(lambda: os.environ.update({variable: previous_value}))

    return typer.Option(flag, metavar=metavar, callback=set_variable, expose_value=False, help=help_text)


EncryptedElsewhereOption = Annotated[
    bool,
    _make_environment_option(
        "--encrypted-elsewhere", ENCRYPTED_ELSEWHERE_VARIABLE, ENCRYPTED_ELSEWHERE_HELP, metavar=None
    ),
]

# Typer builds flags only from a function's parameters. This command is never run: its flags are copied.
_credential_flags = typer.Typer(add_completion=False)


@_credential_flags.command()
def _declare_credential_flags(
    token_file: Annotated[
        str | None,
        _make_environment_option(
            "--token-file",
            TOKEN_FILE_VARIABLE,
            "A file that holds a token for the collector. [default: the token in $TAILGAUGE_TOKEN]",
        ),
    ] = None,
    ca_file: Annotated[
        str | None,
        _make_environment_option(
            "--ca-file", CA_FILE_VARIABLE, "Trust these PEM certificates for an HTTPS collector."
        ),
    ] = None,
    encrypted_elsewhere: EncryptedElsewhereOption = False,
) -> None: ...


class _CommandGroup(TyperGroup):
    """Adds the flags for a token and a CA to each command that takes `--url`, so that none can lack them."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for command in self.commands.values():
            flags = {flag for parameter in command.params for flag in parameter.opts}
            if "--url" in flags and "--token-file" not in flags:
                command.params += typer.main.get_command(_credential_flags).params


def make_command_group(help_text: str | None = None) -> typer.Typer:
    """Returns an empty group of commands, with plain-text help and errors."""
    return typer.Typer(
        cls=_CommandGroup,
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
