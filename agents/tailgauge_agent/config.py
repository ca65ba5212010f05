"""The agent's settings: flags, over a config file, over the defaults."""

import codecs
import os
import socket
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tailgauge_agent.credentials import Credentials
from tailgauge_agent.errors import TailgaugeError
from tailgauge_agent.protocol import AGENT_GRPC_PORT, AGENT_HTTP_PORT
from tailgauge_agent.serving import user_data_folder
from tailgauge_agent.urls import is_url


@dataclass(frozen=True)
class EngineRule:
    """An `[[engine]]` table. The first three choose the engine, and the rest override what is found."""

    process: str | None = None
    port: int | None = None
    pod_prefix: str | None = None
    deployment: str | None = None
    replica: str | None = None
    gpus: list[str] = field(default_factory=list)
    metrics_url: str | None = None


@dataclass(frozen=True)
class Config:
    collector: str | None = None
    token_file: Path | None = None
    ca_file: Path | None = None
    encrypted_elsewhere: bool = False
    node: str = field(default_factory=socket.gethostname)
    instance: str | None = None
    state_dir: Path = field(default_factory=lambda: user_data_folder("tailgauge-agent"))
    host: str = "127.0.0.1"
    port: int = AGENT_HTTP_PORT
    grpc_port: int = AGENT_GRPC_PORT
    sender_token_file: Path | None = None
    sender_namespace: Sequence[str] = ()
    gpu_interval_ms: int = 250
    spool_mib: int = 256
    dcgm_url: str | None = None
    forward_to: str | None = None
    probe_memory: bool = False
    engine: list[EngineRule] = field(default_factory=list)

    def credentials(self) -> Credentials:
        return Credentials.given(self.token_file, self.ca_file, self.encrypted_elsewhere)


Check = tuple[Callable[[Any], bool], str]


def _between(low: int, high: int) -> Check:
    return lambda value: type(value) is int and low <= value <= high, f"a whole number from {low} to {high}"


def _url(example: str, *schemes: str) -> Check:
    return lambda value: isinstance(value, str) and is_url(value, schemes), f"a URL such as {example}"


_NAME: Check = (
    lambda value: isinstance(value, str) and bool(value.strip()) and value.isprintable(),
    "a name",
)
_PATH: Check = (lambda value: isinstance(value, Path) or _NAME[0](value), "a file's path")
_SWITCH: Check = (lambda value: isinstance(value, bool), "true or false, without quotes")
_PATHS = ("state_dir", "token_file", "ca_file", "sender_token_file")
_SETTINGS: dict[str, Check] = {
    "collector": _url("http://127.0.0.1:4318", "http", "https"),
    "token_file": _PATH,
    "ca_file": _PATH,
    "encrypted_elsewhere": _SWITCH,
    "node": _NAME,
    "instance": (_NAME[0], 'an id in text, such as "i-0a1b2c3d"'),
    "state_dir": (_PATH[0], "a folder's path"),
    "host": (_NAME[0], "an address such as 127.0.0.1"),
    "port": _between(0, 65535),
    "grpc_port": _between(0, 65535),
    "sender_token_file": _PATH,
    "sender_namespace": (
        lambda value: isinstance(value, list | tuple) and all(map(_NAME[0], value)),
        'a list of Kubernetes namespaces, such as ["inference"]',
    ),
    "gpu_interval_ms": _between(125, 10_000),  # GPM needs more than 100 ms, with room for jitter.
    "spool_mib": _between(1, 2**20),
    "dcgm_url": _url("http://127.0.0.1:9400/metrics", "http", "https"),
    "forward_to": _url(
        "grpc://127.0.0.1:4317 or http://127.0.0.1:4318/v1/traces", "http", "https", "grpc", "grpcs"
    ),
    "probe_memory": _SWITCH,
    "engine": (
        lambda value: isinstance(value, list) and all(isinstance(one, dict) for one in value),
        "tables written as [[engine]]",
    ),
}
_RULE: dict[str, Check] = {
    "process": _NAME,
    "port": _between(1, 65535),
    "pod_prefix": _NAME,
    "deployment": _NAME,
    "replica": _NAME,
    "gpus": (
        lambda value: (
            isinstance(value, list)
            and all(isinstance(one, str) and one.startswith(("GPU-", "MIG-")) for one in value)
        ),
        'a list of UUIDs such as ["GPU-5f1c..."]; `nvidia-smi -L` prints them',
    ),
    "metrics_url": _url("http://127.0.0.1:8000/metrics", "http", "https"),
}


def load_config(path: Path | None, flags: Mapping[str, object]) -> Config:
    """Flags that are no settings, or were not given, are passed over."""
    settings = _checked(read_toml(path), _SETTINGS, lambda key: f"{path}: {key}") if path else {}
    if path:
        settings |= {key: path_from(path, settings[key]) for key in _PATHS if key in settings}
    settings["engine"] = [
        _rule(table, f"{path}: engine {number}") for number, table in enumerate(settings.get("engine", []), 1)
    ]
    given = {key: value for key, value in flags.items() if key in _SETTINGS and value not in (None, ())}
    given |= {key: Path(str(given[key])) for key in _PATHS if key in given}
    return Config(**settings | _checked(given, _SETTINGS, lambda key: f"--{key.replace('_', '-')}"))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(raw.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise TailgaugeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise TailgaugeError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise TailgaugeError(f"{path} is not valid TOML: {error}") from None
    except (RecursionError, ValueError):
        raise TailgaugeError(f"a value in {path} is far too long or too deeply nested") from None


def path_from(config_file: Path, written: str) -> Path:
    return config_file.parent / os.path.expanduser(written)  # noqa: PTH111 (Path's raises for an unknown user)


def _rule(table: dict[str, Any], where: str) -> EngineRule:
    rule = EngineRule(**_checked(table, _RULE, lambda key: f"{where}: {key}"))
    if not (rule.process or rule.port or rule.pod_prefix):
        raise TailgaugeError(f"{where} must say which engine it means, by process, port or pod_prefix")
    return rule


def _checked(
    table: Mapping[str, Any], checks: Mapping[str, Check], name: Callable[[str], str]
) -> dict[str, Any]:
    for key, value in table.items():
        if key not in checks:
            raise TailgaugeError(f"{name(key)} is not a setting; these are: {', '.join(checks)}")
        is_good, wanted = checks[key]
        if not is_good(value):
            # A URL may hold a password.
            raise TailgaugeError(
                f"{name(key)} must be {wanted}" + ("" if "@" in str(value) else f", not {value!r}")
            )
    return {key: value.strip() if isinstance(value, str) else value for key, value in table.items()}
