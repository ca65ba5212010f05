"""Condenses a long history into a few hours that have all of its usual loads, to learn a baseline from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tailgauge.model.arrays import Ints
from tailgauge.model.telemetry.samples import Samples, Series, concatenate_samples
from tailgauge.model.times import MINUTE_US, TimeRange

# A block outlasts a burst, and is a multiple of the usual scrape intervals, so that blocks join exactly.
_BLOCK_MS = 10 * MINUTE_US // 1000
_BLOCK_COUNT = 12
# The very busiest and idlest blocks are left out, as they are likely to hold an incident.
_LOAD_QUANTILES = np.linspace(0.03, 0.97, _BLOCK_COUNT)


def condense(
    node_series: Sequence[Series], engines: Sequence[Series], segments: Sequence[TimeRange]
) -> list[Series]:
    """Return the series with each long segment replaced by some of its blocks, which are moved to its start.

    The blocks are in order of their load, so that the traffic rises steadily, as it does in a morning.
    """
    moves: list[tuple[TimeRange, int]] = []  # Each has a time range, and the milliseconds to move it by.
    for segment in segments:
        first_block = -(-segment.start_us // 1000 // _BLOCK_MS)
        blocks = _choose_blocks(engines, first_block, segment.end_us // 1000 // _BLOCK_MS)
        if blocks is None:
            moves.append((segment, 0))
            continue
        moves.append((TimeRange(segment.start_us, first_block * _BLOCK_MS * 1000), 0))
        for position, block in enumerate(blocks.tolist(), first_block):
            time_range = TimeRange(block * _BLOCK_MS * 1000, (block + 1) * _BLOCK_MS * 1000)
            moves.append((time_range, (position - block) * _BLOCK_MS))

    condensed = []
    for series in node_series:
        parts = [_move(series.samples, time_range, shift_ms) for time_range, shift_ms in moves]
        if any(map(len, parts)):
            condensed.append(replace(series, samples=concatenate_samples(parts)))
    return condensed


def _choose_blocks(engines: Sequence[Series], first_block: int, stop_block: int) -> Ints | None:
    """Return the numbers of some blocks with traffic, or None if the segment is short enough as it is."""
    block_count = stop_block - first_block
    if block_count <= _BLOCK_COUNT:
        return None
    tokens = np.zeros(block_count)
    for engine in engines:
        samples = engine.samples
        offsets = (samples.time_unix_ms - 1) // _BLOCK_MS - first_block
        rates = samples.values.get("output_tokens_per_second", np.zeros(len(samples), np.float32))
        is_inside = (offsets >= 0) & (offsets < block_count)
        tokens += np.bincount(
            offsets[is_inside], np.nan_to_num(rates * samples.interval_ms)[is_inside], block_count
        )
    if not tokens.any():
        return np.array([first_block])
    by_load = np.argsort(tokens, kind="stable")[np.count_nonzero(tokens == 0) :]
    if len(by_load) > _BLOCK_COUNT:
        by_load = by_load[np.round(_LOAD_QUANTILES * (len(by_load) - 1)).astype(int)]
    return by_load + first_block


def _move(samples: Samples, time_range: TimeRange, shift_ms: int) -> Samples:
    first, stop = np.searchsorted(samples.time_unix_ms, np.array(time_range) // 1000, side="right")
    part = samples[first:stop]
    return replace(part, time_unix_ms=part.time_unix_ms + shift_ms)
