"""The token that we show a collector, and the authority that vouches for its certificate."""

import os
import re
import ssl
from dataclasses import dataclass, field, replace
from pathlib import Path

from tailgauge_agent.errors import TailgaugeError

TOKEN_VARIABLE = "TAILGAUGE_TOKEN"
TOKEN_FILE_VARIABLE = f"{TOKEN_VARIABLE}_FILE"
CA_FILE_VARIABLE = "TAILGAUGE_CA_FILE"
ENCRYPTED_ELSEWHERE_VARIABLE = "TAILGAUGE_ENCRYPTED_ELSEWHERE"
ENCRYPTED_ELSEWHERE_HELP = "A proxy, service mesh or VPN encrypts the traffic, so tokens may use plain HTTP."
HOW_TO_STATE_ENCRYPTION = (
    "if a proxy, service mesh or VPN encrypts this traffic, say so with --encrypted-elsewhere"
    f" or {ENCRYPTED_ELSEWHERE_VARIABLE}=true"
)
HOW_TO_GIVE = f"give the token with --token-file or {TOKEN_VARIABLE}"

_TOKEN = re.compile(r"[\w.~+/=-]{1,512}", re.ASCII)
_MOST_BYTES = 4096


class DeniedError(TailgaugeError):
    """Nothing was read or stored, and the same request may pass with another token."""

    status = 403


class NoTokenError(DeniedError):
    """The token is missing, unknown or revoked."""

    status = 401


@dataclass(frozen=True)
class Credentials:
    token_file: Path | None = None
    ca_file: Path | None = None
    token: str | None = field(default=None, repr=False)
    encrypted_elsewhere: bool = False

    @classmethod
    def given(
        cls, token_file: Path | None = None, ca_file: Path | None = None, encrypted_elsewhere: bool = False
    ) -> "Credentials":
        """These settings, or else what the environment has."""
        found = cls(
            token_file or _path_in(TOKEN_FILE_VARIABLE),
            ca_file or _path_in(CA_FILE_VARIABLE),
            os.environ.get(TOKEN_VARIABLE, "").strip() or None,
            encrypted_elsewhere or environment_states_encryption(),
        )
        if found.token_file and not found.token_file.is_file():  # A pipe can be read only once.
            found = replace(found, token_file=None, token=found.current_token())
        found.current_token()
        return found

    def current_token(self) -> str | None:
        """The file is read each time, so that a new token needs no restart."""
        token = _read(self.token_file, "the token file") if self.token_file else self.token
        if token is not None and not is_token(token):
            source = self.token_file or TOKEN_VARIABLE
            raise TailgaugeError(f"{source} must hold one token, as `tailgauge token create` prints it")
        return token

    def trust(self) -> ssl.SSLContext | None:
        try:
            return ssl.create_default_context(cafile=self.ca_file) if self.ca_file else None
        except OSError as error:
            reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise TailgaugeError(f"cannot use the CA file {self.ca_file}: {reason}") from None


def environment_states_encryption() -> bool:
    """Whether the operator has stated, by the variable, that something else encrypts our traffic."""
    value = os.environ.get(ENCRYPTED_ELSEWHERE_VARIABLE, "").strip().lower()
    if value not in ("", "0", "false", "1", "true"):
        raise TailgaugeError(
            f"{ENCRYPTED_ELSEWHERE_VARIABLE} must be true or false; set it to true only if a proxy, service"
            " mesh or VPN encrypts this traffic, as tokens would otherwise travel in clear text"
        )
    return value in ("1", "true")


def is_token(text: str) -> bool:
    return bool(_TOKEN.fullmatch(text))


def bearer_token(authorization: str) -> str:
    """From an `Authorization` header. Empty if it has none."""
    scheme, _, token = authorization.strip().partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def secret_in(variable: str) -> str | None:
    """From the file that VARIABLE_FILE names, or else from the variable."""
    if path := _path_in(f"{variable}_FILE"):
        return _read(path, f"the file in {variable}_FILE")
    return os.environ.get(variable, "").strip() or None


def _path_in(variable: str) -> Path | None:
    return Path(text) if (text := os.environ.get(variable)) else None


def _read(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES).decode("utf-8-sig", "replace").strip()
    except OSError as error:
        # The path is not repeated, as it may be the secret itself in the wrong place.
        raise TailgaugeError(f"cannot read {what}: {error.strerror}") from None
