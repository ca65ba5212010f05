"""Squares a fresh analysis with the incidents on record, so that each is there once and keeps its id."""

from collections.abc import Mapping, Sequence

from tailgauge.model.causes import Cause
from tailgauge.model.incidents import Finding, Revision
from tailgauge.model.times import Range, to_datetime


def revise(
    stored: Mapping[int, Finding],
    fresh: Sequence[Finding],
    zone: Range,
    read_from_us: int = 0,
    unjudged: Sequence[Range] = (),
) -> list[Revision]:
    """Only `zone` is open to revision: what lies before it was settled with the data of its own time.

    The analysis saw nothing before `read_from_us`, and had no baseline in the `unjudged` ranges.
    """
    heirs = {key: _heir(old, fresh) for key, old in stored.items()}
    revisions = []
    for place, finding in enumerate(fresh):
        same = [key for key, heir in heirs.items() if heir == place]
        if not any(one.seen.overlaps(zone) for one in (finding, *(stored[key] for key in same))):
            continue
        same.sort(key=lambda key: (stored[key].incident.cause is not finding.incident.cause, key))
        if same:
            finding = _with_settled_parts(finding, [stored[key] for key in same], zone, read_from_us)
        revisions.append(Revision(same[0] if same else None, finding))
        revisions += [Revision(key, None) for key in same[1:]]
    for key, old in stored.items():
        if heirs[key] is not None or old.seen.end_us > zone.end_us:
            continue
        if zone.start_us <= old.seen.start_us and not any(span.overlaps(old.seen) for span in unjudged):
            revisions.append(Revision(key, None))
        elif old.incident.end is None:
            revisions.append(Revision(key, old.closed()))
    return revisions


def _heir(old: Finding, fresh: Sequence[Finding]) -> int | None:
    """The fresh finding that carries it on: best one of the same cause, then the one that overlaps most."""

    def likeness(place: int) -> tuple[bool, int]:
        incident, seen = fresh[place]
        overlap_us = min(seen.end_us, old.seen.end_us) - max(seen.start_us, old.seen.start_us)
        return incident.cause is old.incident.cause, overlap_us

    # Refusals go on beside whatever else is wrong.
    refused = old.incident.cause is Cause.RATE_LIMITED
    overlapping = [
        place
        for place, (incident, seen) in enumerate(fresh)
        if seen.overlaps(old.seen) and (incident.cause is Cause.RATE_LIMITED) == refused
    ]
    return max(overlapping, key=likeness, default=None)


def _with_settled_parts(
    finding: Finding, on_record: Sequence[Finding], zone: Range, read_from_us: int
) -> Finding:
    """A long incident outgrows the data that one analysis reads."""
    spans = [old.seen for old in on_record]
    start_us = min([finding.seen.start_us, *(old.start_us for old in spans if old.start_us < zone.start_us)])
    end_us = max([finding.seen.end_us, *(old.end_us for old in spans if old.end_us > zone.end_us)])
    earliest = min(on_record, key=lambda old: old.seen)
    # Only an analysis that saw it begin can say what came with it.
    blind = earliest.seen.start_us < read_from_us and earliest.incident.cause is not Cause.UNEXPLAINED
    told = earliest.incident if blind else finding.incident
    is_open = (
        finding.incident.end is None
        if end_us == finding.seen.end_us
        else any(old.incident.end is None for old in on_record)
    )
    times = {"start": to_datetime(start_us), "end": None if is_open else to_datetime(end_us)}
    return Finding(told.model_copy(update=times), Range(start_us, end_us))
