"""Squares a fresh analysis with the incidents on record, so that each is there once and keeps its id."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Finding, Revision
from tailgauge.model.times import Range, to_datetime


@dataclass(frozen=True)
class Reach:
    """What an analysis is in a position to revise."""

    zone: Range  # Near the new data. What lies outside was settled with the data of its own time.
    judged: Sequence[Range]  # Where it had data and a baseline, and saw what came before.
    had_samples: bool = True

    def saw_it_begin(self, old: Finding) -> bool:
        lost_its_evidence = not self.had_samples and old.incident.cause.kind.is_outside
        seen = any(span.start_us <= old.seen.start_us < span.end_us for span in self.judged)
        return seen and not (lost_its_evidence and old.incident.cause is not Cause.RATE_LIMITED)


def revise(stored: Mapping[int, Finding], fresh: Sequence[Finding], reach: Reach) -> list[Revision]:
    heirs = {key: _heir(old, fresh) for key, old in stored.items()}
    revisions: list[Revision] = []
    for place, finding in enumerate(fresh):
        same = {key: stored[key] for key, heir in heirs.items() if heir == place}
        if any(one.seen.overlaps(reach.zone) for one in (finding, *same.values())):
            revisions += _carried_on(finding, same, reach)
    for key, old in stored.items():
        if heirs[key] is not None or old.seen.end_us > reach.zone.end_us:
            continue
        if reach.zone.start_us <= old.seen.start_us and reach.saw_it_begin(old):
            revisions.append(Revision(key, None))
        elif old.incident.end is None:
            revisions.append(Revision(key, old.closed()))
    return revisions


def _heir(old: Finding, fresh: Sequence[Finding]) -> int | None:
    """The fresh finding that carries it on: best one that says the same, then the one that overlaps most."""

    def likeness(place: int) -> tuple[bool, bool, int]:
        incident, seen = fresh[place].incident, fresh[place].seen
        overlap_us = min(seen.end_us, old.seen.end_us) - max(seen.start_us, old.seen.start_us)
        return incident.cause is old.incident.cause, incident.culprit == old.incident.culprit, overlap_us

    # Refusals go on beside whatever else is wrong.
    refused = old.incident.cause is Cause.RATE_LIMITED
    overlapping = [
        place
        for place, one in enumerate(fresh)
        if one.seen.overlaps(old.seen) and (one.incident.cause is Cause.RATE_LIMITED) == refused
    ]
    return max(overlapping, key=likeness, default=None)


def _carried_on(finding: Finding, on_record: Mapping[int, Finding], reach: Reach) -> Iterator[Revision]:
    """Only an analysis that saw an incident begin may say anew what it was. Any other extends or ends it."""
    told, (start_us, end_us), is_open = finding.incident, finding.seen, finding.incident.end is None
    keys = []
    for key, old in sorted(on_record.items(), key=lambda pair: pair[1].seen, reverse=True):
        outlasts = old.seen.end_us > max(reach.zone.end_us, end_us)
        if reach.saw_it_begin(old):
            keys.append(key)
        elif outlasts or (not reach.had_samples and old.incident.end and old.incident.cause.kind.is_outside):
            return
        elif _goes_on(old, finding) and (old.incident.end is None or not keys):
            told, start_us = old.incident, old.seen.start_us
            keys.append(key)
        elif old.incident.end is None:
            start_us = max(start_us, min(reach.zone.start_us, old.seen.end_us), old.seen.start_us + 1)
            yield Revision(key, old._replace(seen=Range(old.seen.start_us, start_us)).closed())
        else:
            start_us = max(start_us, old.seen.end_us)
        if outlasts:
            end_us, is_open = old.seen.end_us, old.incident.end is None
    keys.sort(key=lambda key: (on_record[key].incident.cause is not told.cause, key))
    if start_us < end_us:
        times = {"start": to_datetime(start_us), "end": None if is_open else to_datetime(end_us)}
        yield Revision(
            keys[0] if keys else None, Finding(told.model_copy(update=times), Range(start_us, end_us))
        )
        yield from (Revision(key, None) for key in keys[1:])


def _goes_on(old: Finding, fresh: Finding) -> bool:
    was, now = old.incident, fresh.incident
    if now.cause is Cause.UNEXPLAINED:  # With no quiet time in view, some evidence cannot be found again.
        return was.cause not in fresh.cleared and not was.cause.follows_traffic
    names = {(one.name, one.pod) for one in (was.culprit, now.culprit) if one}
    return now.cause is was.cause and len(names) < 2
