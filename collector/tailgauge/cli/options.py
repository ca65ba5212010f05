"""What several commands share."""

from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:4318"

Url = Annotated[str, typer.Option(envvar="TAILGAUGE_URL", help="The collector.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Check = Annotated[bool, typer.Option("--check", help="Exit with 1 on a breach, 3 on too little data.")]


def command_group(help_text: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=help_text,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
