"""Which parts of two runs are compared: the one of each, or the load levels that they share."""

import re
from collections.abc import Sequence

from tailgauge.analysis.comparing import compare
from tailgauge.model.comparisons import Comparisons, Evidence
from tailgauge_agent.errors import TailgaugeError

_BEFORE_LEVEL = re.compile(r"^.*?(@|, )")


def level_of(name: str) -> str:
    return _BEFORE_LEVEL.sub("", name)


def compare_runs(ours: Sequence[Evidence], theirs: Sequence[Evidence], mend: str) -> Comparisons:
    """`mend` says how to choose a part."""
    pairs = _paired(ours, theirs, mend)
    only_a, only_b = (
        [one.side.name for one in sides if not any(one is pair[place] for pair in pairs)]
        for place, sides in enumerate((ours, theirs))
    )
    return Comparisons(comparisons=[compare(*pair) for pair in pairs], only_in_a=only_a, only_in_b=only_b)


def _paired(
    ours: Sequence[Evidence], theirs: Sequence[Evidence], mend: str
) -> list[tuple[Evidence, Evidence]]:
    if len(ours) == len(theirs) == 1:
        return [(ours[0], theirs[0])]
    levels = [{level_of(one.side.name): one for one in sides} for sides in (ours, theirs)]
    shared = sorted(levels[0].keys() & levels[1].keys(), key=naturally)
    if not shared or [len(one) for one in levels] != [len(ours), len(theirs)]:
        names = ["; ".join(one.side.name for one in sides) for sides in (ours, theirs)]
        raise TailgaugeError(f"{mend}, as A has {names[0]}, and B has {names[1]}")
    return [(levels[0][key], levels[1][key]) for key in shared]


def naturally(level: str) -> tuple[list[float], str]:
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", level.replace(",", ""))], level
