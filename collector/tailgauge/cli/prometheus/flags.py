"""Declares the flags with which `analyze` and `import` read a Prometheus."""

from pathlib import Path
from typing import Annotated

import typer

TOKEN_VARIABLE = "TAILGAUGE_PROMETHEUS_TOKEN"
PASSWORD_VARIABLE = "TAILGAUGE_PROMETHEUS_PASSWORD"

PrometheusOption = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="Read the engines' metrics from this Prometheus, Mimir, Thanos or VictoriaMetrics.",
    ),
]
LastOption = Annotated[
    str | None,
    typer.Option(
        metavar="DURATION", help="How much of Prometheus's history to read, such as 6h or 7d. [default: 1d]"
    ),
]
FromOption = Annotated[
    str | None, typer.Option("--from", metavar="TIME", help="Read Prometheus from this time, in RFC 3339.")
]
ToOption = Annotated[
    str | None,
    typer.Option("--to", metavar="TIME", help="Read Prometheus up to this time, in RFC 3339. [default: now]"),
]
SelectorOption = Annotated[
    str | None,
    typer.Option(
        metavar="MATCHERS", help="""Read only the engines with these labels, as in 'namespace="llm"'."""
    ),
]
TokenFileOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        readable=False,
        envvar=f"{TOKEN_VARIABLE}_FILE",
        show_envvar=False,
        help=f"A file that holds a bearer token for Prometheus. [default: the token in ${TOKEN_VARIABLE}]",
    ),
]
UserOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=f"The user for Prometheus's basic authentication. The password is in ${PASSWORD_VARIABLE}, or"
        f" in the file that ${PASSWORD_VARIABLE}_FILE names.",
    ),
]
CaFileOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", readable=False, help="Trust these PEM certificates for an HTTPS Prometheus."
    ),
]
HeaderOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="HEADER",
        help="A header to send to Prometheus, as in 'X-Scope-OrgID: team-a', or @FILE for a file with one on"
        " each line. It can be given several times.",
    ),
]
