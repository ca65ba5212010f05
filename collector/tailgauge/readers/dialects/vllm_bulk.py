"""`vllm.read` for many ordinary spans at once. A test holds the two alike."""

from typing import NamedTuple

import numpy as np

from tailgauge.model.arrays import Floats, Ints, Mask
from tailgauge.model.names import clean_name
from tailgauge.model.requests import SPAN_KEY_FACTORS
from tailgauge.model.times import Range
from tailgauge.readers.dialects import reading, vllm
from tailgauge.readers.fields import LEAST_NUMBER, MAX_SECONDS, MAX_TOKENS
from tailgauge.readers.flat import FlatSpans
from tailgauge_agent import protocol
from tailgauge_agent.redaction import may_hold_secrets

# With the status and the resource, these decide all that a request is filed under.
FILING_KEYS = (*reading.OUTCOME_KEYS, *reading.MODEL_KEYS, protocol.TENANT_KEY)
_SECONDS = (vllm.E2E_KEY, vllm.TTFT_KEY, vllm.QUEUE_KEY, vllm.PREFILL_KEY, vllm.DECODE_KEY)
_COUNTS = (*vllm.PROMPT_KEYS, *vllm.OUTPUT_KEYS, *vllm.CACHED_KEYS, vllm.SEQUENCES_KEY)
KEYS = (*FILING_KEYS, *_SECONDS, *_COUNTS, vllm.REQUEST_ID_KEY)


class Bulk(NamedTuple):
    """By span. The columns mean nothing where it is not `ordinary`."""

    ordinary: Mask
    ends_us: Ints
    span_keys: Ints
    request_ids: list[str | None]
    measures: dict[str, Floats]


def read(flat: FlatSpans, plausible: Range) -> Bulk:
    numbers, odd = flat.numbers([*_SECONDS, *_COUNTS])
    odd |= (numbers < 0).any(axis=0)
    seconds, counts = numbers[: len(_SECONDS)], numbers[len(_SECONDS) :]
    odd |= ((counts > MAX_TOKENS) | (counts > np.floor(counts))).any(axis=0)
    numbers[numbers < LEAST_NUMBER] = 0
    ends_us, duration = flat.ends_ns // 1000, (flat.ends_ns - flat.starts_ns) / 1e9
    odd |= (ends_us < plausible.start_us) | (ends_us >= plausible.end_us) | (flat.starts_ns < 0)
    e2e, ttft, queue, prefill, decode = seconds
    e2e = _first(e2e, duration)
    whole = np.maximum(e2e, duration)
    odd |= (duration < 0) | (whole > MAX_SECONDS)
    numbers[:, odd] = e2e[odd] = whole[odd] = 0  # Infinities would only make warnings.
    odd |= (seconds[1:] > np.where(whole > 0, reading.with_slack(whole), MAX_SECONDS)).any(axis=0)
    numbers[:, odd] = 0
    prompt, output, cached = (_first(counts[row], counts[row + 1]) for row in (0, 2, 4))
    decode = _first(decode, _difference(e2e, ttft))
    tokens = output / np.where(counts[-1] > 0, counts[-1], 1)
    tpot = decode / np.where(tokens > 1, tokens - 1, np.nan)
    measures = {
        "duration_seconds": duration,
        "e2e_seconds": e2e,
        "ttft_seconds": ttft,
        "tpot_seconds": np.where(tpot >= reading.LEAST_TPOT_SECONDS, tpot, np.nan),
        "queue_seconds": queue,
        "prefill_seconds": _first(prefill, _difference(ttft, queue)),
        "decode_seconds": decode,
        "prompt_tokens": prompt,
        "output_tokens": output,
        "cached_tokens": cached,
    }
    texts, odd_text = flat.texts(vllm.REQUEST_ID_KEY)
    span_keys, blank = _span_keys(flat)
    ordinary = flat.are_named(protocol.VLLM_REQUEST_SPAN) & ~(flat.odd | odd | odd_text | blank)
    return Bulk(ordinary, ends_us, span_keys, _cleaned(texts), measures)


def _first(values: Floats, otherwise: Floats) -> Floats:
    return np.where(np.isnan(values), otherwise, values)


def _difference(whole: Floats, part: Floats) -> Floats:
    return np.where(part <= whole, whole - part, np.nan)


def _span_keys(flat: FlatSpans) -> tuple[Ints, Mask]:
    """As `requests.span_key`, and which spans have an id of zeros."""
    high, low = flat.trace_ids.view(">u8").astype(np.uint64).reshape(-1, 2).T
    own = flat.span_ids.view(">u8").astype(np.uint64)
    mixed = high * np.uint64(SPAN_KEY_FACTORS[0]) + low * np.uint64(SPAN_KEY_FACTORS[1])
    return (mixed ^ own).view(np.int64), (own == 0) | (high | low == 0)


def _cleaned(texts: list[str]) -> list[str | None]:
    joined = "".join(texts)
    if joined.isprintable() and " " not in joined and not may_hold_secrets(joined):
        return [text or None for text in texts]
    return [clean_name(text) or None for text in texts]
