"""A replica's baselines, and which of them each stretch of its data belongs to."""

import math
from collections.abc import Sequence

from tailgauge.analysis.case import Stretch
from tailgauge.analysis.memory import OF_TRAFFIC
from tailgauge.model.baselines import Baseline
from tailgauge.model.times import MINUTE_US


class Lineage(dict[int, Baseline]):
    """By the time since which each applies."""

    def __init__(self, stored: Sequence[Baseline]) -> None:
        super().__init__((baseline.since_unix_us, baseline) for baseline in stored)

    def key_for(self, stretch: Stretch) -> int:
        """Rolling back to an earlier setup brings its baseline back, unless there was a reset since."""
        setup, (start_us, end_us) = stretch.setup, stretch.span
        resets_us = [key for key, one in self.items() if one.from_reset]
        after_us = max((key for key in resets_us if key <= start_us), default=0)
        before_us = min((key for key in resets_us if key > start_us), default=math.inf)

        def fits(one: Baseline) -> bool:
            if one.pinned:
                return not setup.differs_from(one.setup)
            maybe_replaced = stretch.started_unix_us and not (setup.processes or setup.config)
            return setup.continues(one.setup) and not (
                maybe_replaced and one.since_unix_us < start_us - MINUTE_US
            )

        fitting = [key for key, one in self.items() if after_us <= key < before_us and fits(one)]
        begun = [key for key in fitting if key < end_us]
        key = max(begun) if begun else min(fitting, default=start_us + (start_us in self))
        known = self.get(key) or Baseline(since_unix_us=key)
        changes = {"setup": setup.completed_by(known.setup)}
        # So that the store can tell which is in use.
        later_us = max((one.chosen_unix_us for other, one in self.items() if other != key), default=0)
        chosen = {"chosen_unix_us": start_us} if known.chosen_unix_us <= later_us < start_us else {}
        self[key] = known.model_copy(update=changes | chosen)
        return key

    def before(self, baseline: Baseline) -> Baseline | None:
        """The learned one that it follows."""
        earlier = [key for key, one in self.items() if key < baseline.since_unix_us and not one.learning]
        return self[max(earlier)] if earlier and not baseline.from_reset else None


def with_levels_of(baseline: Baseline, other: Baseline) -> Baseline:
    """With the other's idea of a quiet node."""
    levels = {name: level for name, level in other.levels.items() if not name.startswith(OF_TRAFFIC)}
    return baseline.model_copy(update={"levels": baseline.levels | levels})
