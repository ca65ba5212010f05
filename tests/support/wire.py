"""Protobuf written by hand, for messages that the library would not make, or not quickly."""


def field(number, content):
    size, prefix = len(content), b""
    while size > 127:
        size, prefix = size >> 7, prefix + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + prefix + bytes([size]) + content


def of_spans(fields):
    """An export with one resource and one scope, which holds these fields."""
    return field(1, field(2, fields))
