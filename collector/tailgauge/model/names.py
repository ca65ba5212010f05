"""Users' names, made safe to store and print, and the ids derived from them."""

import hashlib
import json
import re

from tailgauge_agent.redaction import redact_secrets

MAX_NAME_CHARACTERS = 256
# Takes the place of a deployment, model, tenant or node that arrives past the limit on distinct names.
OVERFLOW_NAME = "(overflow)"

# Postgres refuses NUL, terminals obey the other controls, and UTF-8 cannot hold a lone surrogate.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def clean_name(text: str) -> str:
    """Returns a name as it is stored and looked up: cleaned, and without a password or a query string."""
    return clean_text(redact_secrets(text))


def clean_text(text: str) -> str:
    """Makes one line safe to store and print. Links in it stay whole, so use it for comments."""
    text = _UNSAFE.sub("\ufffd", text.strip())
    if len(text) <= MAX_NAME_CHARACTERS:
        return text
    # Long names that differ only at the end must stay different.
    suffix = "…" + hashlib.blake2b(text.encode(), digest_size=4).hexdigest()
    return text[: MAX_NAME_CHARACTERS - len(suffix)] + suffix


def clean_lines(text: str) -> str:
    return "\n".join(_UNSAFE.sub("\ufffd", line.expandtabs(4)) for line in text.strip().splitlines())


def stable_id(*parts: object) -> int:
    """A 64-bit id on which all collectors agree without asking. Ids are stored: never change this."""
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)


def place_of(deployment: str, replica: str) -> str:
    return deployment if replica == deployment else f"{deployment} on {replica}"
