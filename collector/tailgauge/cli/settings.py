"""The settings of the commands that serve: flags, over a config file, over the defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tailgauge.config.document import open_document
from tailgauge.config.server import Settings, read_server
from tailgauge_agent.credentials import environment_states_encryption
from tailgauge_agent.errors import TailgaugeError

__all__ = ["Settings", "load_settings"]


def load_settings(
    config: Path | None,
    flags: dict[str, Any],
    default_data_dir: Path,
    demo: bool,
    names: Mapping[str, str] | None = None,
) -> Settings:
    """`names` has the flags that are not called as their settings are."""
    given = {key: value for key, value in flags.items() if value is not None}
    if environment_states_encryption():
        given["encrypted_elsewhere"] = True
    # A shared config must not put simulated requests among real ones.
    ignored = [*given, "data_dir", "database_url"] if demo else list(given)
    from_file = {}
    if config:
        with open_document(config) as top:
            from_file = read_server(top, ignored)
    try:
        return Settings.model_validate({"data_dir": default_data_dir} | from_file | given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        flag = {"allowed_hosts": "--allow-host", **(names or {})}.get(key, f"--{key.replace('_', '-')}")
        raise TailgaugeError(f"{flag}: {problem['msg'].removeprefix('Value error, ')}") from None
