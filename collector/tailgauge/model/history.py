"""The terms through time: which version of an objective, and which maintenance, holds when."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple
from zoneinfo import ZoneInfo

from tailgauge.model.calendars import days_in, on_the_clock, period_ending
from tailgauge.model.objectives import Maintenance, Objective, Terms
from tailgauge.model.times import DAY_US, MINUTE_US, PLAUSIBLE, Range, to_unix_us


class Change(NamedTuple):
    id: int
    since_us: int  # A whole minute.
    terms: Terms


@dataclass(frozen=True, eq=False)
class Version:
    objective: Objective
    number: int
    in_force: Range
    written_us: int
    takes_over_us: int | None = None  # From one that promised the same, whose time and budget it carries on.


class Window(NamedTuple):
    """One occurrence of a maintenance window."""

    span: Range
    reason: str
    deployment: str | None
    declared_afterwards: bool

    def applies_to(self, deployment: str | None) -> bool:
        return self.deployment in (None, deployment)


class History:
    def __init__(self, changes: Sequence[Change]) -> None:
        self.changes = list(changes) or [Change(0, PLAUSIBLE.start_us, Terms())]

    @property
    def latest(self) -> Terms:
        return self.changes[-1].terms

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.latest.zone)

    def until(self, change_id: int) -> "History":
        return History([change for change in self.changes if change.id <= change_id])

    def terms_at(self, unix_us: int) -> Terms:
        return [self.changes[0], *(one for one in self.changes if one.since_us <= unix_us)][-1].terms

    @cached_property
    def versions(self) -> list[Version]:
        """An objective's first version also judges all that came before it. A later one does not."""
        by_name: dict[str, list[Version]] = {}
        for _, since_us, terms in self.changes:
            written, ended = {one.name: one for one in terms.objectives}, []
            for name, versions in by_name.items():
                last = versions[-1]
                if last.in_force.end_us == PLAUSIBLE.end_us and not _same(written.get(name), last.objective):
                    versions[-1] = replace(last, in_force=Range(last.in_force.start_us, since_us))
                    ended.append(versions[-1])
            for name, objective in written.items():
                earlier = by_name.setdefault(name, [])
                number = earlier[-1].number + 1 if earlier else 1
                alike = (
                    one for one in ended if one.objective.name == name or one.objective.name not in written
                )
                before = next((one for one in alike if _promise(one.objective) == _promise(objective)), None)
                if earlier and earlier[-1].in_force.end_us == PLAUSIBLE.end_us:
                    if objective.replaces_history:
                        by_name[name] = [replace(earlier[-1], in_force=PLAUSIBLE, takes_over_us=None)]
                elif objective.replaces_history or not (earlier or before):
                    by_name[name] = [Version(objective, number, PLAUSIBLE, since_us)]
                elif before:
                    goes_on = Range(before.in_force.start_us, PLAUSIBLE.end_us)
                    earlier.append(Version(objective, number, goes_on, since_us, since_us))
                else:
                    earlier.append(Version(objective, number, Range(since_us, PLAUSIBLE.end_us), since_us))
        order = {one.name: place for place, one in enumerate(self.latest.objectives)}
        found = [one for versions in by_name.values() for one in versions if one.in_force.length_us]
        return sorted(found, key=lambda one: order.get(one.objective.name, len(order)))

    @property
    def current(self) -> list[Version]:
        return [version for version in self.versions if version.in_force.end_us == PLAUSIBLE.end_us]

    def during(self, span: Range) -> list[Version]:
        """Of versions that promise the same, only the last to begin before the range's end."""
        begun = [
            one
            for one in self.versions
            if one.in_force.overlaps(span) and (one.takes_over_us or 0) < span.end_us
        ]
        taken_over = {(one.takes_over_us, _promise(one.objective)) for one in begun}
        return [one for one in begun if (one.in_force.end_us, _promise(one.objective)) not in taken_over]

    def budget_range(self, version: Version, end_us: int) -> Range:
        """The objective's period up to `end_us`. A new version starts a new budget."""
        end_us = min(end_us, version.in_force.end_us)
        period = period_ending(version.objective.period, end_us, self.zone)
        return Range(period.outer(MINUTE_US).start_us, end_us).cut_to(version.in_force)

    def to_count(self, span: Range) -> list[Objective]:
        """With those that were replaced outright, as issued reports still go by them."""
        written = [one for change in self.changes for one in change.terms.objectives]
        replaced = {one.name for one in written if one.replaces_history}
        wanted = [version.objective for version in self.during(span)]
        return [one for one in (*wanted, *(old for old in written if old.name in replaced)) if one.is_tallied]

    def maintenance(self, span: Range) -> list[Window]:
        """Those that the terms of the time declared, and today's dated ones. Cut to the range."""
        starts_us = [PLAUSIBLE.start_us, *(change.since_us for change in self.changes[1:]), PLAUSIBLE.end_us]
        declared_us: dict[Maintenance, int] = {}
        reaches: dict[Maintenance, list[Range]] = {}
        reasons: dict[Maintenance, str] = {}
        for change, in_force in zip(self.changes, map(Range, starts_us, starts_us[1:]), strict=False):
            for entry, reason in {_unworded(one): one.reason for one in change.terms.maintenance}.items():
                declared_us.setdefault(entry, change.since_us)
                reasons[entry], ranges = reason, reaches.setdefault(entry, [])
                if ranges and ranges[-1].end_us == in_force.start_us:
                    ranges[-1] = Range(ranges[-1].start_us, in_force.end_us)
                else:
                    ranges.append(in_force)
        reaches |= {_unworded(entry): [PLAUSIBLE] for entry in self.latest.maintenance if not entry.weekly}
        windows = []
        for entry, ranges in reaches.items():
            for reach in (cut for one in ranges if (cut := one.cut_to(span)).length_us):
                for whole in self._occurrences(entry, reach):
                    late = declared_us[entry] > whole.start_us + MINUTE_US
                    if (part := whole.cut_to(reach)).length_us:
                        windows.append(Window(part, reasons[entry], entry.deployment, late))
        return sorted(windows, key=lambda window: window.span)

    def _occurrences(self, entry: Maintenance, near: Range) -> Iterator[Range]:
        if entry.start and entry.end:
            yield Range(to_unix_us(entry.start), to_unix_us(entry.end)).outer(MINUTE_US)
        elif weekly := entry.weekly:
            written = [one.terms for one in self.changes if entry in map(_unworded, one.terms.maintenance)]
            for day, part in days_in(near.widened(2 * DAY_US), self.zone).items():
                if day.weekday() in weekly.weekdays:
                    then = self.terms_at(part.start_us)
                    zone = ZoneInfo((then if then in written else written[0]).zone)
                    last_day = day + timedelta(days=weekly.end <= weekly.start)
                    start_us = on_the_clock(day, zone, weekly.start)
                    yield Range(start_us, max(on_the_clock(last_day, zone, weekly.end), start_us))


def _same(one: Objective | None, other: Objective) -> bool:
    return one is not None and one.model_copy(update={"replaces_history": other.replaces_history}) == other


def _promise(objective: Objective) -> str:
    details = {"name", "min_requests", "confidence_ratio", "credits", "period", "replaces_history"}
    return objective.model_dump_json(exclude=details)


def _unworded(entry: Maintenance) -> Maintenance:
    return entry.model_copy(update={"reason": ""})
