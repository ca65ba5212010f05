"""The settings of `up` and `demo`: flags, over a config file, over the defaults."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tailgauge_agent.config import path_from, read_toml
from tailgauge_agent.errors import TailgaugeError

Port = Annotated[int, Field(ge=0, le=65535, strict=True)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    data_dir: Path
    database_url: Annotated[str, Field(min_length=1)] | None = None
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Port = 4318
    grpc_port: Port = 4317
    dashboard_port: Port = 8501
    dashboard: bool = True
    agent: bool = False


def load_settings(config: Path | None, flags: dict[str, Any], default_data_dir: Path, demo: bool) -> Settings:
    from_file = _server_table(config) if config else {}
    if demo:  # A shared config must not put simulated requests among real ones.
        from_file = {
            key: value for key, value in from_file.items() if key not in ("data_dir", "database_url")
        }
    given = {key: value for key, value in flags.items() if value is not None}
    try:
        return Settings.model_validate({"data_dir": default_data_dir} | from_file | given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        where = f"--{key.replace('_', '-')}" if key in given else f"{config}: server.{key}"
        if problem["type"] == "extra_forbidden":
            raise TailgaugeError(
                f"{where} is not a setting; these are: {', '.join(Settings.model_fields)}"
            ) from None
        raise TailgaugeError(f"{where}: {problem['msg']}") from None


def _server_table(config: Path) -> dict[str, Any]:
    document = read_toml(config)
    table = document.pop("server", {})
    if document or not isinstance(table, dict):
        raise TailgaugeError(
            f"{config}: {next(iter(document), 'server')!r} is not known; settings go under [server]"
        )
    if isinstance(data_dir := table.get("data_dir"), str):
        table["data_dir"] = path_from(config, data_dir)
    return table
