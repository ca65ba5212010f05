"""Spans as columns, read from protobuf's wire format with no Python object made for a field.

All spans are walked in step, one field at a time. They must have parsed, so they are sound. A span with
anything unusual, in its content or in how it is written, is marked `odd`, for the plain reader.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tailgauge.model.arrays import Floats, Ints, Mask

# A field's first byte has its number and its form.
_TRACE_ID, _SPAN_ID, _NAME, _START, _END, _ATTRIBUTE, _STATUS = 0x0A, 0x12, 0x2A, 0x39, 0x41, 0x4A, 0x7A
_KEY, _VALUE, _CODE = 0x0A, 0x12, 0x18
_STRING, _INTEGER, _DOUBLE = 0x0A, 0x18, 0x21
_SIZED, _UNKNOWN = -1, -2
# By that byte, how many follow. The small numbers are the kind and the counts of what was dropped.
_FOLLOWING = np.full(256, _UNKNOWN)
_FOLLOWING[[_TRACE_ID, _SPAN_ID, 0x1A, 0x22, _NAME, _ATTRIBUTE, 0x5A, 0x6A, _STATUS]] = _SIZED
_FOLLOWING[[_START, _END, 0x30, 0x50, 0x60, 0x70, 0x85]] = 8, 8, 1, 1, 1, 1, 5

_MOST_FIELDS = 64
_KEY_BYTES = 48
_PADDING_BYTES = 512  # Reads go past the end by what one byte can say.
_KEY_MASKS = np.array([b"\xff" * (length + 1) for length in range(_KEY_BYTES)])
_MIXERS = np.array([pow(0x9E3779B97F4A7C15, power, 2**64) for power in range(_KEY_BYTES // 8)], np.uint64)
_VARINT_SHIFTS = np.array([0, 7, 14, 21])


class FlatSpans:
    """Only the attributes in `keys` can be asked for."""

    def __init__(self, spans: Sequence[bytes], keys: tuple[str, ...]) -> None:
        self._content = b"".join([*spans, bytes(_PADDING_BYTES)])
        self._bytes = np.frombuffer(self._content, np.uint8)
        self.odd: Mask = np.zeros(len(spans), bool)
        owners, tags, starts, sizes = self._walk(np.fromiter(map(len, spans), np.int64, len(spans)))

        def field(tag: int) -> tuple[Ints, Ints]:
            found, chosen = np.zeros((2, len(spans)), np.int64), np.flatnonzero(tags == tag)
            found[0, owners[chosen]], found[1, owners[chosen]] = starts[chosen], sizes[chosen]
            self.odd |= np.bincount(owners[chosen], minlength=len(spans)) > 1
            return found[0], found[1]

        def fixed(tag: int, size_bytes: int) -> NDArray[Any]:
            at, size = field(tag)
            self.odd |= size != size_bytes
            return self._read(at, size_bytes)

        self.trace_ids, self.span_ids = fixed(_TRACE_ID, 16), fixed(_SPAN_ID, 8)
        self.starts_ns, self.ends_ns = (fixed(tag, 8).view("<i8") for tag in (_START, _END))
        self._names, (at, size) = field(_NAME), field(_STATUS)
        self.odd |= (size > 0) & ((size != 2) | (self._bytes[at] != _CODE))
        self.statuses: list[int] = (self._bytes[at + 1] * (size > 0)).tolist()
        self._rows = {key: row for row, key in enumerate(keys)}
        chosen = np.flatnonzero(tags == _ATTRIBUTE)
        self._starts, self._sizes = self._values(keys, owners[chosen], starts[chosen], sizes[chosen])

    def are_named(self, name: str) -> Mask:
        (at, size), wanted = self._names, name.encode()
        return np.asarray((size == len(wanted)) & (self._read(at, len(wanted)) == np.void(wanted)))

    def has(self, key: str) -> Mask:
        return np.asarray(self._starts[self._rows[key]] > 0)

    def encoded(self, key: str) -> list[bytes]:
        """Equal where the values are, and empty where it is absent or has no value."""
        starts, sizes = self._starts[self._rows[key]], self._sizes[self._rows[key]]
        return self._slices(starts - 1, sizes + (sizes > 0))  # With the size, as a value may end in zeros.

    def numbers(self, keys: Sequence[str]) -> tuple[Floats, Mask]:
        """A row for each key, with NaN where it is absent, and the spans that have no plain number in one."""
        rows = [self._rows[key] for key in keys]
        present = self._starts[rows] > 0
        starts, sizes = self._starts[rows][present], self._sizes[rows][present]
        kinds, words = self._bytes[starts], self._read(starts + 1, 8)
        found = np.where((kinds == _DOUBLE) & (sizes == 9), words.view("<f8"), np.nan)
        whole = np.flatnonzero((kinds == _INTEGER) & (sizes > 1) & (sizes <= 5))
        digits = words[whole].view(np.uint8).reshape(-1, 8)[:, :4].astype(np.int64)
        # A varint ends with its first byte under 128, which must be the value's last.
        inside = np.arange(4) < sizes[whole, None] - 1
        is_alone = (inside & (digits < 128)).sum(axis=1) == 1
        found[whole[is_alone]] = (((digits & 127) << _VARINT_SHIFTS) * inside).sum(axis=1)[is_alone]
        numbers = np.full(present.shape, np.nan)
        numbers[present] = found
        return numbers, (present & np.isnan(numbers)).any(axis=0)

    def texts(self, key: str) -> tuple[list[str], Mask]:
        """Empty where it is absent, and the spans where it is no string, or ends in a NUL."""
        starts, sizes = self._starts[self._rows[key]], self._sizes[self._rows[key]]
        fits = (self._bytes[starts] == _STRING) & (self._bytes[starts + 1] == sizes - 2)
        fits &= (sizes == 2) | (self._bytes[starts + sizes - 1] > 0)
        return list(map(bytes.decode, self._slices(starts + 2, (sizes - 2) * fits))), (starts > 0) & ~fits

    def _walk(self, lengths: Ints) -> tuple[Ints, ...]:
        """For every field: its span, its first byte, and the start and size of its content."""
        owners, ends = np.arange(len(lengths)), np.cumsum(lengths)
        at, found = ends - lengths, []
        for _ in range(_MOST_FIELDS):
            if not (going := at < ends).all():
                owners, at, ends = owners[going], at[going], ends[going]
            tags, first, second = self._bytes[at], self._bytes[at + 1], self._bytes[at + 2].astype(np.int64)
            following, is_long = _FOLLOWING[tags], first >= 128
            is_sized = following == _SIZED
            sizes = np.where(is_sized, (first & 127) + (second << 7) * is_long, following)
            starts = at + 1 + is_sized + (is_sized & is_long)
            lost = (following == _UNKNOWN) | (is_long & np.where(is_sized, second >= 128, following < 8))
            if lost.any():
                self.odd[owners[lost]] = True
                tags, sizes = tags * ~lost, np.where(lost, ends - starts, sizes)
            found.append((owners, tags, starts, sizes))
            if not len(at := starts + sizes):
                break
        self.odd[owners[at < ends]] = True
        return tuple(map(np.concatenate, zip(*found, strict=True)))

    def _values(self, keys: tuple[str, ...], owners: Ints, starts: Ints, sizes: Ints) -> tuple[Ints, Ints]:
        """By key and span, the start and size of the value. A key that repeats keeps its last."""
        marks, rows, spellings = _key_table(keys)
        lengths = self._bytes[starts + 1].astype(np.int64)
        # The value's field, and the size of its content.
        at, left = starts + 2 + lengths, sizes - lengths - 4
        first, second = self._bytes[at + 1], self._bytes[at + 2].astype(np.int64)
        is_short = (first == left) & (first < 128)
        is_long = (first >= 128) & (second < 128) & ((first & 127) + (second << 7) == left - 1)
        # One key and then one value, or a second key could hide behind the first.
        is_pair = (self._bytes[starts] == _KEY) & (lengths < 128) & (self._bytes[at] == _VALUE)
        spelled = _words(self._read(starts + 1, _KEY_BYTES))
        spelled &= _words(_KEY_MASKS[np.minimum(lengths, _KEY_BYTES - 1)])
        row = rows[np.minimum(np.searchsorted(marks, spelled @ _MIXERS), len(marks) - 1)]
        is_key, is_plain = spelled.view(spellings.dtype)[:, 0] == spellings[row], is_pair & is_short
        self.odd[owners[~(is_plain | (is_pair & is_long & ~is_key))]] = True
        found, chosen = np.zeros((2, len(keys), len(self.odd)), np.int64), np.flatnonzero(is_key & is_plain)
        found[0, row[chosen], owners[chosen]] = at[chosen] + 2
        found[1, row[chosen], owners[chosen]] = self._bytes[at[chosen] + 1]
        return found[0], found[1]

    def _read(self, starts: Ints, size_bytes: int) -> NDArray[Any]:
        everywhere: NDArray[Any] = np.ndarray(
            len(self._content) - size_bytes, f"V{size_bytes}", self._content, strides=(1,)
        )
        return everywhere[starts]

    def _slices(self, starts: Ints, sizes: Ints) -> list[bytes]:
        """Without any zeros at their ends."""
        width = max(int(sizes.max(initial=0)), 1)
        cells = self._read(starts, width).view(np.uint8).reshape(-1, width)
        cells *= np.arange(width, dtype=np.uint8) < sizes.astype(np.uint8)[:, None]
        found: list[bytes] = cells.view(f"S{width}").ravel().tolist()
        return found


def _words(keys: NDArray[Any]) -> NDArray[np.uint64]:
    return keys.view(np.uint64).reshape(-1, _KEY_BYTES // 8)


@cache
def _key_table(keys: tuple[str, ...]) -> tuple[NDArray[np.uint64], Ints, NDArray[Any]]:
    """A key with its length is found by a hash, and then compared whole."""
    spellings = np.array([bytes([len(key)]) + key.encode() for key in keys], f"S{_KEY_BYTES}")
    marks = _words(spellings) @ _MIXERS
    assert len(set(marks.tolist())) == len(keys) and max(map(len, keys)) < _KEY_BYTES - 1
    return np.sort(marks), np.argsort(marks), spellings
