"""`[server]`, and the tables that may stand beside it."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from tailgauge.config.table import Table
from tailgauge.config.values import holds_credential
from tailgauge_agent.config import path_from
from tailgauge_agent.urls import is_url

TABLES = (
    *("server", "sla", "objective", "maintenance", "destination"),
    *("route", "alerts", "heartbeat", "reports", "costs", "retention"),
)


def _public_url(url: str) -> str:
    if not is_url(url, ("http", "https")) or holds_credential(url):
        raise ValueError("it must be an http or https URL with no password")
    return url.strip()


Port = Annotated[int, Field(ge=0, le=65535, strict=True, description="a whole number from 0 to 65535")]
Switch = Annotated[bool, Field(description="true or false")]


class Settings(BaseModel):
    """A description is the mend for a bad value."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    data_dir: Path = Field(description="a folder's path, in quotes")
    database_url: Annotated[str, Field(min_length=1)] | None = Field(
        None, description='a URL such as "postgresql://user:password@host:5432/name"'
    )
    host: str = Field("127.0.0.1", min_length=1, description='an address such as "127.0.0.1"')
    port: Port = 4318
    grpc_port: Port = 4317
    dashboard_port: Port = 8501
    dashboard_url: Annotated[str, AfterValidator(_public_url)] | None = Field(
        None, description="an http or https URL with no password, as every alert shows it"
    )
    trace_url: Annotated[str, Field(pattern=r"\{trace_id\}"), AfterValidator(_public_url)] | None = Field(
        None, description="an http or https URL with {trace_id} in it, and no password"
    )
    dashboard: Switch = True
    agent: Switch = False


def read_server(top: Table, ignored: Collection[str] = ()) -> dict[str, Any]:
    """The settings that the file gives. The values of `ignored` keys are not looked at."""
    top.allow(TABLES, dict.fromkeys(Settings.model_fields, ("is outside any table", "Put it under [server]")))
    table = top.table("server")
    table.allow(Settings.model_fields)
    given = {key: table.values[key] for key in Settings.model_fields if key in table and key not in ignored}
    try:
        Settings.model_validate({"data_dir": Path()} | given)
    except ValidationError as error:
        unfit = [str(problem["loc"][0]) for problem in error.errors()]
    else:
        unfit = []
    if not re.match(r"postgres(ql)?(\+\w+)?://", str(given.get("database_url", "postgres://"))):
        unfit.append("database_url")
    if isinstance(data_dir := given.get("data_dir"), str):
        if "\0" in data_dir:
            unfit.append("data_dir")
        else:
            given["data_dir"] = path_from(top.source.path, data_dir)
    for key in unfit:
        table.fault(key, "cannot be used", f"Write {Settings.model_fields[key].description}")
    return given
