"""Squares a fresh analysis with the incidents on record, so that each is there once and keeps its id."""

from collections.abc import Mapping, Sequence

from tailgauge.model.incidents import Finding, Revision
from tailgauge.model.times import Range, to_datetime


def revise(stored: Mapping[int, Finding], fresh: Sequence[Finding], zone: Range) -> list[Revision]:
    """Only `zone` is open to revision: what lies before it was settled with the data of its own time."""
    unmatched = dict(stored)
    revisions = []
    for finding in fresh:
        same = [key for key, old in unmatched.items() if old.seen.overlaps(finding.seen)]
        if not (finding.seen.overlaps(zone) or any(unmatched[key].seen.overlaps(zone) for key in same)):
            continue
        if same:
            finding = _with_settled_parts(finding, [unmatched.pop(key).seen for key in same], zone)
        revisions.append(Revision(same[0] if same else None, finding))
        revisions += [Revision(key, None) for key in same[1:]]
    for key, old in unmatched.items():
        if zone.start_us <= old.seen.start_us and old.seen.end_us <= zone.end_us:
            revisions.append(Revision(key, None))
        elif old.incident.end is None and old.seen.end_us <= zone.end_us:
            revisions.append(Revision(key, old.closed()))
    return revisions


def _with_settled_parts(finding: Finding, on_record: Sequence[Range], zone: Range) -> Finding:
    """A long incident outgrows the data that one analysis reads."""
    start_us = min(
        [finding.seen.start_us, *(old.start_us for old in on_record if old.start_us < zone.start_us)]
    )
    end_us = max([finding.seen.end_us, *(old.end_us for old in on_record if old.end_us > zone.end_us)])
    times = {"start": to_datetime(start_us), "end": finding.incident.end and to_datetime(end_us)}
    return Finding(finding.incident.model_copy(update=times), Range(start_us, end_us))
