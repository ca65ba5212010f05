"""Removes passwords and query strings from names, as a model or a deployment may be named by its URL."""

import re

# After "://": anything up to the last "@" of the host part. A password may also hold an unescaped "/", "?"
# or "#", which shows in a ":" that is not followed by a port.
_USER_INFO = re.compile(r"://(?:[^\s/?#:\[]*+:(?!\d{1,5}(?:[/?#]|$))(?:(?!://).)*@|[^\s/?#]*@)")
# Without a scheme, only "user:password@host" before a port or a path. "user:ann@example.com" is a tenant,
# and "llama3:8b@sha256:1f2e" is a model.
_BARE_USER_INFO = re.compile(r"(?<![^\s/])[^\s/:@]++:[^\s/]+@(?=[\w.-]++(?:/|:\d{1,5}(?:[/?]|$)))")
# In a URL, whatever follows "?" or "#". Elsewhere only parameters, so that "team #2" and "who?" stay.
_URL_QUERY = re.compile(r"(://(?:(?!://)[^\s?#])*+)[?#]\S*")
_PARAMETERS = re.compile(r"(?<=\S)\?[^\s=?]++=\S*")


def may_hold_secrets(text: str) -> bool:
    """A quick test for many names at once. If it is false, `redact_secrets` changes none of them."""
    return "@" in text or "?" in text or "#" in text


def redact_secrets(name: str) -> str:
    """Returns the name without the user, password, query string and fragment of any URL in it."""
    if "@" in name:
        name = _BARE_USER_INFO.sub("", _USER_INFO.sub("://", name))
    if "?" in name or "#" in name:
        name = _PARAMETERS.sub("", _URL_QUERY.sub(r"\1", name))
    return name
