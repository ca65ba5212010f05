"""OpenTelemetry's environment variables."""

from urllib.parse import unquote


def parse_pairs(text: str) -> dict[str, str]:
    """`name=value,name=value` with percent-encoded values, as resource attributes and headers are given."""
    pairs = (pair.partition("=") for pair in text.split(","))
    return {name.strip(): unquote(value).strip() for name, equals, value in pairs if equals}
