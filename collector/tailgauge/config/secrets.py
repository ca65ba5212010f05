"""Secrets and URLs, from variables or files. No message repeats their names, which may be pasted secrets."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from pydantic import SecretStr

from tailgauge.config.document import decode
from tailgauge.config.mistakes import UnfitError
from tailgauge.config.table import Table
from tailgauge.config.values import holds_credential
from tailgauge_agent.config import path_from
from tailgauge_agent.urls import is_url

PLACEHOLDER = SecretStr("not-read")

_MAX_FILE_BYTES = 64 * 1024
_FORMS = '{ env = "NAME" } or { file = "path" }'


def read_secret(table: Table, key: str, tidy: Callable[[str], str], with_secrets: bool) -> SecretStr | None:
    """`tidy` checks what was read, and returns what to keep."""
    if key not in table:
        return None
    if not isinstance(table.values[key], dict):
        table.fault(key, "is a secret, so it may not stand in this file", f"Write {key} = {_FORMS}")
        return None
    reference = table.table(key)
    reference.allow(("env", "file"))
    if reference.lacks(("env", "file"), f"Write {key} = {_FORMS}"):
        return None
    if "env" in reference and "file" in reference:
        table.fault(key, "has both env and file", "Remove one of them")
        return None
    variable, file = reference.get("env", _variable_name), reference.get("file", _file_name)
    if not with_secrets or not (variable or file):
        return PLACEHOLDER
    try:
        found = _from_variable(variable) if variable else _from_file(path_from(table.source.path, str(file)))
        if not found.strip():
            raise UnfitError(
                f"names a {'variable' if variable else 'file'} that is empty", "Put the secret in it"
            )
        return SecretStr(tidy(found.strip()))
    except UnfitError as unfit:
        table.fault(key, unfit.problem, unfit.mend)
        return None


def read_url(table: Table, with_secrets: bool, is_credential: bool = False) -> SecretStr | None:
    written = table.values.get("url")
    if is_credential or isinstance(written, dict) or (isinstance(written, str) and holds_credential(written)):
        return read_secret(table, "url", _url, with_secrets)
    url = table.get("url", _url)
    return SecretStr(url) if url else None


def header_value(secret: str) -> str:
    if not re.fullmatch("[!-~]+", secret):
        raise UnfitError(
            "holds a space, a line break or a character outside ASCII",
            'Keep only the secret itself in its variable or file, with no "Bearer" before it',
        )
    return secret


def _url(value: object) -> str:
    if not isinstance(value, str) or not is_url(value, ("http", "https")) or len(value.split()) > 1:
        raise UnfitError("is not an http or https URL", "Give the whole address, with no spaces")
    return value.strip()


def _variable_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(?!whsec_)[A-Za-z_]\w*", value.strip(), re.ASCII):
        raise UnfitError(
            "is not a variable's name", "Put the secret in a variable, and write its name here with no $"
        )
    return value.strip()


def _file_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"(?!\w+://)[^\0]+", value.strip()):
        raise UnfitError("is not a path", "Put the secret in a file, and write its path here")
    return value.strip()


def _from_variable(name: str) -> str:
    if name not in os.environ:
        raise UnfitError("names a variable that is not set", "Set it where tailgauge runs")
    return os.environ[name]


def _from_file(path: Path) -> str:
    try:
        # A pipe or a device could hold a reload for ever.
        if path.stat().st_size > _MAX_FILE_BYTES or not path.is_file():
            raise UnfitError("names something other than a small file", "Name a file that holds only it")
        return decode(path.read_bytes())
    except OSError as error:
        raise UnfitError(
            f"names a file that cannot be read ({error.strerror})",
            "Check its permissions and its path, which starts from this file's folder",
        ) from None
    except UnicodeError:
        raise UnfitError("names a file that is not UTF-8 text", "Save it as UTF-8") from None
