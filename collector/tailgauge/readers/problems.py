"""Words for what a reader could not use."""

from collections import Counter
from collections.abc import Sequence

from tailgauge.model.skips import Skip

_NAMED_PER_REASON = 5


def describe_problems(skips: Sequence[Skip], impossible_fields: Counter[str]) -> list[str]:
    subjects: dict[str, list[str]] = {}
    for skip in skips:
        if skip.faulty:
            subjects.setdefault(skip.reason, []).append(skip.subject)
    lines = []
    for reason, all_subjects in subjects.items():
        distinct = list(dict.fromkeys(all_subjects))
        more = ", ..." if len(distinct) > _NAMED_PER_REASON else ""
        lines.append(
            f"skipped {len(all_subjects)} as {reason!r}: {', '.join(distinct[:_NAMED_PER_REASON])}{more}"
        )
    if impossible_fields:
        fields = ", ".join(f"{name} ({count})" for name, count in impossible_fields.items())
        lines.append(f"impossible values were taken as unknown: {fields}")
    return lines
