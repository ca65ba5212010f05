"""A server's certificate."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from tailgauge_agent.credentials import HOW_TO_STATE_ENCRYPTION
from tailgauge_agent.errors import TailgaugeError


class Tls(NamedTuple):
    certificate: Path
    key: Path


def checked_tls(certificate: Path | None, key: Path | None) -> Tls | None:
    def refuse_passphrase() -> NoReturn:
        raise TailgaugeError(f"{key} has a passphrase; save it without one, with `openssl pkey`")

    if not (certificate or key):
        return None
    if not (certificate and key):
        raise TailgaugeError("TLS needs both --tls-cert and --tls-key")
    try:
        for path in (certificate, key):
            path.open("rb").close()
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_passphrase)
    except ssl.SSLError:
        raise TailgaugeError(f"{certificate} and {key} are not a PEM certificate and its key") from None
    except OSError as error:
        raise TailgaugeError(f"cannot read {error.filename}: {error.strerror}") from None
    return Tls(certificate, key)


def require_tls(host: str, has_tls: bool, encrypted_elsewhere: bool) -> None:
    """Refuse to take tokens in clear text on `host`, which is an address other than loopback."""
    if not (has_tls or encrypted_elsewhere):
        raise TailgaugeError(
            f"tokens would reach the address {host} in clear text; give --tls-cert and --tls-key, or,"
            f" {HOW_TO_STATE_ENCRYPTION}"
        )
