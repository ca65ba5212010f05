"""Withholds "met" where what is missing from the counts could use up the budget, and says why."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

from tailgauge.analysis.sla.measuring import Measured
from tailgauge.analysis.sla.missing import Missing
from tailgauge.analysis.sla.verdicts import Judged, allowed_bad
from tailgauge.model.calendars import local
from tailgauge.model.names import OVERFLOW_NAME
from tailgauge.model.objectives import Objective
from tailgauge.model.standings import Verdict
from tailgauge.model.times import SECOND_US
from tailgauge.model.units import counted, format_duration


def could_use_up_budget(objective: Objective, measured: Measured, missing: Missing) -> bool:
    """Whether the objective would be breached if all that is missing had been bad."""
    more_bad = round(missing.most_bad(measured))
    return more_bad > 0 and measured.bad + more_bad > allowed_bad(objective, measured.total + more_bad)


def judge_with_missing(
    objective: Objective,
    measured: Measured,
    judged: Judged,
    missing: Missing,
    zone: ZoneInfo,
    for_tenant: bool,
) -> Judged:
    """Turns "met" into "too little data" if need be. A breach stays a breach."""
    if not (findings := " ".join(_describe(missing, measured, zone, for_tenant))):
        return judged
    if judged.verdict is not Verdict.MET:
        return judged._replace(reason=f"{judged.reason} {findings}")
    if could_use_up_budget(objective, measured, missing):
        doubt = "That could use up the error budget, so the objective cannot be called met."
        return Judged(Verdict.TOO_LITTLE_DATA, f"{findings} {doubt} Of what was seen: {judged.reason}")
    return judged._replace(
        reason=f"{judged.reason} {findings} That is too little to use up the error budget."
    )


def _describe(missing: Missing, measured: Measured, zone: ZoneInfo, for_tenant: bool) -> Iterator[str]:
    """A tenant is told no counts, as they may be of other customers' requests."""
    if periods := missing.unmonitored:
        total = format_duration(sum(period.length_us for period in periods) / SECOND_US)
        start = local(max(periods, key=lambda period: period.length_us).start_us, zone)
        when = f"from {start.day} {start:%b %H:%M %Z}"
        if len(periods) > 1:
            when = f"in {len(periods):,} periods, the longest {when}"
        [name, *others] = missing.gaps
        which = f"{len(missing.gaps):,} deployments were" if others else f"Deployment {name} was"
        yield f"{which} unmonitored for {total}, {when}."
    if missing.lost_requests:
        requests = "some requests" if for_tenant else counted(missing.lost_requests, "request")
        yield f"The spans of {requests} that may belong here were rejected or lost."
    if missing.spanless_requests > missing.lost_requests:
        requests = "some requests" if for_tenant else counted(missing.spanless_requests, "request")
        yield f"The engine finished {requests} that may belong here and left no span."
    for bad, where in (
        (missing.bad_without_tenant, "named no tenant at a time when the tenant label had gone missing"),
        (missing.bad_in_overflow, f"came past the limit on names, and went under {OVERFLOW_NAME}"),
    ):
        if bad:
            noun = f"bad {measured.counted.removesuffix('s')}"
            yield f"{f'Some {noun}s' if for_tenant else counted(bad, noun)} that may belong here {where}."
