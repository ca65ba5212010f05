"""`tailgauge certify`, and its flags."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tailgauge.cli.options import AsJson, command_group

commands = command_group()


def _option(metavar: str, help_text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help_text, readable=False)


@commands.command()
def certify(
    context: typer.Context,
    endpoint: Annotated[str, typer.Argument(metavar="URL", help="An OpenAI-compatible or Ollama server.")],
    model: Annotated[str | None, _option("NAME", "[default: the server's only one]")] = None,
    api: Annotated[
        Literal["chat", "completions", "ollama", "ollama-generate"] | None,
        typer.Option(help="[default: by the URL's path, or chat]"),
    ] = None,
    key_env: Annotated[
        str | None, _option("NAME", "The variable that holds the key. [default: TAILGAUGE_API_KEY]")
    ] = None,
    concurrency: Annotated[str | None, _option("N,...", "Streams. [default: 1,10,50,200,500]")] = None,
    rate: Annotated[str | None, _option("N,...", "Instead: requests a second, in Poisson arrivals.")] = None,
    trace: Annotated[
        Path | None, _option("FILE", "Replay these arrivals and lengths, at their own pace or each --rate.")
    ] = None,
    prompt_tokens: Annotated[
        str | None, _option("N,...", "One length, or several such as 2k,4k,8k,16k. [default: 2048]")
    ] = None,
    output_tokens: Annotated[str | None, _option("N", "[default: 512]")] = None,
    requests: Annotated[
        int | None, _option("N", "Measured at each level. [default: enough for a verdict, 2 a stream]")
    ] = None,
    warmup: Annotated[
        int | None, _option("N", "Unmeasured, before each level. [default: 1 a stream]")
    ] = None,
    level_time: Annotated[
        str | None, _option("TIME", "After this, a level measures no new request. [default: 30m]")
    ] = None,
    max_time: Annotated[str | None, _option("TIME", "After this, the run is cut off. [default: 3h]")] = None,
    timeout: Annotated[
        str | None, _option("TIME", "A request that takes longer fails. [default: 5m]")
    ] = None,
    tolerance: Annotated[str, _option("TIME", "The client's own error that a verdict can bear.")] = "2ms",
    config: Annotated[Path | None, _option("FILE", "Judge by this file's objectives.")] = None,
    preset: Annotated[str | None, _option("NAME", "Judge by ready-made limits, such as chat.")] = None,
    deployment: Annotated[
        str | None, _option("NAME", "What the endpoint is. [default: the config's only one, or the model]")
    ] = None,
    tenant: Annotated[str | None, _option("NAME", "Leave out the objectives of other tenants.")] = None,
    output: Annotated[
        Path | None, _option("PATH", "Write PATH.json and PATH.html. [default: certificate-DATE-TIME]")
    ] = None,
    as_json: AsJson = False,
    canary: Annotated[
        str | None, _option("TIME", "Instead of a sweep: one small request so often, until stopped.")
    ] = None,
    verdict_every: Annotated[str | None, _option("TIME", "For --canary. [default: 10m]")] = None,
    url: Annotated[
        str | None, _option("URL", "Also give this collector the certificate, or a canary's spans.", "--url")
    ] = None,
) -> None:
    """Sweep an endpoint with rising load, and judge each level by the objectives."""
    from tailgauge.cli.certifying import run_certify
    from tailgauge.cli.certifying_flags import Flags

    raise typer.Exit(run_certify(Flags.model_validate(context.params)))
