"""Sound inputs, damaged at random. Random bytes alone would seldom get past a parser's first line."""

import copy
import math
import os
import re

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

ODD_NUMBERS = [0, -1, 1, 0.5, 2**31, 2**63 - 1, 2**63, 2**64, -(2**63), 10**18, 10**40, 10**400, 1e-320, 1e15]
ODD_NUMBERS += [1e38, 1e300, -1e300, math.nan, math.inf, -math.inf]
ODD_TEXTS = [
    "",
    " ",
    "\x00",
    "a\x00b",
    "\ud800",
    "x" * 300,
    "9" * 5000,
    "²",
    "٣",
    "nan",
    "1e999",
    "-1",
    "%s",
    "../",
]
ODD_TEXTS += [
    "0001-01-01T00:00:00+23:59",
    "9999-12-31T23:59:59-23:59",
    "9999-W53",
    "0000-01",
    "99991231-235959",
]
ODD_VALUES = [
    *ODD_NUMBERS,
    *ODD_TEXTS,
    None,
    True,
    [],
    {},
    [None],
    [[]],
    {"": {}},
    ["\ud800"],
    [1e300, 1e300],
]
ODD_BYTES = [str(one).encode(errors="surrogatepass") for one in (*ODD_NUMBERS, *ODD_TEXTS)]
ODD_BYTES += [
    b"\xff",
    b"\xff" * 10,
    b"\n",
    b"\r",
    b'"',
    b"\\",
    b",",
    b"\t",
    b"{",
    b"}",
    b"[" * 2000,
    b"#",
    b"=",
]

SEED = int(os.environ.get("TAILGAUGE_FUZZ_SEED", "0"))


def quick_and_long(quick, long):
    return pytest.mark.parametrize("rounds", [quick, pytest.param(long, marks=pytest.mark.long)])


def fuzz(rounds, attempt):
    """Gives `attempt` a source of chance each round, and returns how often it gave something true."""
    results = []

    @seed(SEED)
    @settings(max_examples=rounds, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True))
    def one_round(chance):
        results.append(bool(attempt(chance)))

    one_round()
    return sum(results)


def spoiled(document, chance):
    """With a few values replaced, removed or repeated, at any depth."""
    document = copy.deepcopy(document)
    places = list(_places(document))
    for holder, key in chance.sample(places, min(chance.randint(1, 3), len(places))):
        if key not in (holder if isinstance(holder, dict) else range(len(holder))):
            continue
        if (draw := chance.random()) < 0.1:
            del holder[key]
        elif draw < 0.2 and isinstance(holder, list):
            holder.append(copy.deepcopy(holder[key]))
        else:
            alike = ODD_TEXTS if isinstance(holder[key], str) else ODD_NUMBERS
            holder[key] = copy.deepcopy(chance.choice(alike if draw < 0.7 else ODD_VALUES))
    return document


def damaged(content, chance):
    """With a few words or bytes replaced, or a part cut out or repeated."""
    for _ in range(chance.randint(1, 3)):
        start, draw = chance.randrange(len(content) + 1), chance.random()
        end, new = start + chance.randrange(40), b""
        if draw < 0.5 and (words := list(re.finditer(rb"[\w.]+", content))):
            (start, end), new = chance.choice(words).span(), chance.choice(ODD_BYTES)
        elif draw < 0.85:
            end, new = start + 1, chance.randbytes(1)
        elif draw < 0.92:
            new = content[start:end] * 2
        content = content[:start] + new + content[end:]
    return content


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
