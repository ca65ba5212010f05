"""`[[destination]]`."""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from pydantic import SecretStr

from tailgauge.config import values
from tailgauge.config.mistakes import UnfitError
from tailgauge.config.secrets import header_value, read_secret, read_url
from tailgauge.config.table import Table
from tailgauge.model.config import Destination, DestinationKind

PAGERDUTY_URL = "https://events.pagerduty.com/v2/enqueue"

_MAKE_A_SECRET = "one with `echo whsec_$(openssl rand -base64 32)`, and give it to the receiver too"


def _signing_secrets(written: str) -> str:
    return " ".join(map(_signing_secret, written.split()))


def _signing_secret(written: str) -> str:
    key, encoded = b"", written.removeprefix("whsec_").rstrip("=")
    with suppress(ValueError):  # Some issuers leave the padding out.
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    if not written.startswith("whsec_") or not 24 <= len(key) <= 64:
        raise UnfitError("is not whsec_ and then base64 of 24 to 64 bytes", f"Make {_MAKE_A_SECRET}")
    return f"whsec_{base64.b64encode(key).decode()}"


class _SecretKey(NamedTuple):
    key: str
    tidy: Callable[[str], str]
    how_to_get: str | None  # None if it may be left out.


_SECRET_KEYS = {
    DestinationKind.WEBHOOK: _SecretKey("secret", _signing_secrets, f"make {_MAKE_A_SECRET}"),
    DestinationKind.PAGERDUTY: _SecretKey("routing_key", header_value, "it is an Events v2 integration key"),
    DestinationKind.ALERTMANAGER: _SecretKey("token", header_value, None),
}


def read_destinations(top: Table, with_secrets: bool) -> dict[str, Destination | None]:
    """By name. One that has a mistake is None, so that routes to it are not blamed as well."""
    destinations, lines = dict[str, Destination | None](), dict[str, int]()
    for table in top.tables("destination"):
        kind = table.get("kind", values.one_of(DestinationKind))
        _check_keys(table, kind)
        table.lacks(["kind"], values.suggestion(None, list(DestinationKind)))
        name = table.need("name", _name, '"on-call"')
        url, secret = _address(table, kind, with_secrets) if kind else (None, None)
        if name in lines:
            table.fault("name", f"is taken by the destination on line {lines[name]}", "Rename one")
        elif name:
            lines[name] = table.line
            destinations[name] = Destination(name, kind, url, secret) if kind and url else None
    return destinations


def _name(value: object) -> str:
    name = values.name(value)
    if re.fullmatch("[A-Za-z0-9]{32}", name):
        raise UnfitError("looks like a routing key, and names are shown", "Write a shorter name here")
    return name


def _check_keys(table: Table, kind: DestinationKind | None) -> None:
    own = [secret.key for owner, secret in _SECRET_KEYS.items() if kind in (owner, None)]
    misplaced = f"does not belong to kind {kind}", f"Use {own[0]}" if own else "Remove it"
    table.allow(("name", "kind", "url", *own), {secret.key: misplaced for secret in _SECRET_KEYS.values()})


def _address(
    table: Table, kind: DestinationKind, with_secrets: bool
) -> tuple[SecretStr | None, SecretStr | None]:
    url = read_url(table, with_secrets, is_credential=kind is DestinationKind.SLACK)
    if kind is DestinationKind.PAGERDUTY:
        url = url or SecretStr(PAGERDUTY_URL)
    else:
        table.lacks(["url"], 'Add one, such as url = { env = "NAME" }')
    if kind is DestinationKind.ALERTMANAGER and url:
        url = SecretStr(re.sub(r"(/+api/v2/alerts)?/*(?=\?|$)", "", url.get_secret_value(), count=1))
    if kind not in _SECRET_KEYS:
        return url, None
    key, tidy, how_to_get = _SECRET_KEYS[kind]
    if how_to_get:
        table.lacks([key], f'Add {key} = {{ env = "NAME" }}; {how_to_get}')
    return url, read_secret(table, key, tidy, with_secrets)
