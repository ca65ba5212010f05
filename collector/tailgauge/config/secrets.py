"""The formats of secrets and of URLs that may be secret, which are read from variables or files.

No message repeats the name of the variable or file, because a user may have pasted the secret there.
"""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from pydantic import SecretStr, ValidationInfo

from tailgauge.config.table import (
    ConfigTable,
    FileContext,
    IfMissing,
    LocatedError,
    MissingKeyError,
    RawTable,
    get_context,
)
from tailgauge.config.values import ValueFormat, contains_credential
from tailgauge.model.config_errors import InvalidValueError
from tailgauge_agent.shared.files import resolve_config_path
from tailgauge_agent.shared.http_client import is_valid_url
from tailgauge_agent.shared.text import decode_text

IF_URL_MISSING = IfMissing('Add one, such as url = { env = "NAME" }')

_PLACEHOLDER = SecretStr("not-read")  # Stands for a secret when secrets are skipped.
_MAX_FILE_BYTES = 64 * 1024
_SECRET_FORMS = '{ env = "NAME" } or { file = "path" }'


def secret(parse: Callable[[str], str]) -> ValueFormat:
    """The format of a secret. `parse` checks the text that was read, and returns the form to keep."""

    def validate(value: object, info: ValidationInfo) -> SecretStr:
        return read_secret(value, info, parse)

    return ValueFormat("a secret", validate)


def http_url(is_secret: bool = False, normalize: Callable[[str], str] = str) -> ValueFormat:
    """The format of a URL, which may be given as a secret. It must be, if it holds a credential."""

    def parse(value: object) -> str:
        if not isinstance(value, str) or not is_valid_url(value, ("http", "https")) or len(value.split()) > 1:
            raise InvalidValueError("is not an http or https URL", "Give the whole address, with no spaces")
        return normalize(value.strip())

    def validate(value: object, info: ValidationInfo) -> SecretStr:
        has_credential = isinstance(value, str) and contains_credential(value)
        if is_secret or has_credential or isinstance(value, dict):
            return read_secret(value, info, parse)
        return SecretStr(parse(value))

    return ValueFormat("a secret" if is_secret else "a URL, or a secret that holds one", validate)


def _parse_variable_name(value: object) -> str:
    # A webhook's signing secret can look like a variable's name.
    if not isinstance(value, str) or not re.fullmatch(r"(?!whsec_)[A-Za-z_]\w*", value.strip(), re.ASCII):
        raise InvalidValueError(
            "is not a variable's name", "Put the secret in a variable, and write its name here with no $"
        )
    return value.strip()


def _parse_file_name(value: object) -> str:
    # A URL here is probably the secret itself.
    if not isinstance(value, str) or not re.fullmatch(r"(?!\w+://)[^\0]+", value.strip()):
        raise InvalidValueError("is not a path", "Put the secret in a file, and write its path here")
    return value.strip()


class _SecretReference(ConfigTable):
    """Says where a secret is: `{ env = "NAME" }` or `{ file = "path" }`."""

    env: Annotated[str, ValueFormat("a variable's name", _parse_variable_name)] = ""
    file: Annotated[str, ValueFormat("a path", _parse_file_name)] = ""

    @classmethod
    def check_raw_table(cls, table: RawTable, context: FileContext) -> Iterator[LocatedError]:
        if "env" in table and "file" in table:
            yield LocatedError((), InvalidValueError("has both env and file", "Remove one of them"))
        elif "env" not in table and "file" not in table:
            yield LocatedError((), MissingKeyError(("env", "file"), f"Write it as {_SECRET_FORMS}"))


def read_secret(value: object, info: ValidationInfo, parse: Callable[[str], str]) -> SecretStr:
    """Returns the secret that a table such as `{ env = "NAME" }` refers to."""
    if not isinstance(value, dict):
        raise InvalidValueError(
            "is a secret, so it may not be written in this file", f"Write {info.field_name} = {_SECRET_FORMS}"
        )
    context = get_context(info)
    reference = _SecretReference.model_validate(value, context=context)
    if not context.with_secrets:
        return _PLACEHOLDER
    if reference.env:
        text = _read_variable(reference.env).strip()
    else:
        text = _read_file(resolve_config_path(context.path, reference.file)).strip()
    if not text:
        source = "variable" if reference.env else "file"
        raise InvalidValueError(f"names a {source} that is empty", "Put the secret in it")
    return SecretStr(parse(text))


def _read_variable(name: str) -> str:
    if name not in os.environ:
        raise InvalidValueError("names a variable that is not set", "Set it where tailgauge runs")
    return os.environ[name]


def _read_file(path: Path) -> str:
    try:
        # Reading a pipe or a device could block a reload forever.
        if path.stat().st_size > _MAX_FILE_BYTES or not path.is_file():
            raise InvalidValueError(
                "names something other than a small file", "Name a file that holds only the secret"
            )
        return decode_text(path.read_bytes())
    except OSError as error:
        raise InvalidValueError(
            f"names a file that cannot be read ({error.strerror})",
            "Check its permissions and its path, which starts from this file's folder",
        ) from None
    except UnicodeError:
        raise InvalidValueError("names a file that is not UTF-8 text", "Save it as UTF-8") from None
