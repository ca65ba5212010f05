"""Takes the verdict "met" back if missing data could have used up the error budget, and says why."""

from collections.abc import Iterator
from zoneinfo import ZoneInfo

from tailgauge.analysis.slo.measurement import SliMeasurement
from tailgauge.analysis.slo.missing.estimate import MissingData
from tailgauge.analysis.slo.verdicts import ReasonedVerdict, compute_allowed_bad
from tailgauge.model.calendars import to_local_datetime
from tailgauge.model.names import OVERFLOW_NAME
from tailgauge.model.slo.objectives import Objective
from tailgauge.model.slo.status import Verdict
from tailgauge.model.times import SECOND_US
from tailgauge.model.units import format_count, format_duration


def allow_for_missing_data(
    objective: Objective,
    measurement: SliMeasurement,
    result: ReasonedVerdict,
    missing_data: MissingData,
    zone: ZoneInfo,
    for_tenant: bool,
) -> ReasonedVerdict:
    """Adds what is missing to the reason, and turns "met" into "too little data" if it could matter.

    A breach stays a breach. With `for_tenant`, the reason gives no numbers of missing requests, because they
    may be other tenants' requests.
    """
    sentences = [
        *_describe_unmonitored_time(missing_data, zone),
        *_describe_missing_requests(missing_data, measurement, for_tenant),
    ]
    if not sentences:
        return result
    description = " ".join(sentences)
    if result.verdict is not Verdict.MET:
        return result.add_reason(description)
    if not _could_use_up_budget(objective, measurement, missing_data):
        return result.add_reason(f"{description} That is too little to use up the error budget.")
    reason = (
        f"{description} That could use up the error budget, so the objective cannot be called met."
        f" Of what was seen: {result.reason}"
    )
    return ReasonedVerdict(Verdict.TOO_LITTLE_DATA, reason)


def _could_use_up_budget(
    objective: Objective, measurement: SliMeasurement, missing_data: MissingData
) -> bool:
    """Returns whether the objective would be breached if everything that is missing had been bad."""
    more_bad = missing_data.estimate_max_bad(measurement)
    allowed_bad = compute_allowed_bad(objective, measurement.total + more_bad)
    return more_bad > 0 and measurement.bad + measurement.undecided + more_bad > allowed_bad


def _describe_unmonitored_time(missing_data: MissingData, zone: ZoneInfo) -> Iterator[str]:
    periods = missing_data.unmonitored
    if not periods:
        return
    duration = format_duration(sum(period.length_us for period in periods) / SECOND_US)
    longest_period = max(periods, key=lambda period: period.length_us)
    start = to_local_datetime(longest_period.start_us, zone)
    when = f"from {start.day} {start:%b %H:%M %Z}"
    if len(periods) > 1:
        when = f"in {len(periods):,} periods, the longest {when}"
    deployments = list(missing_data.gaps)
    if len(deployments) == 1:
        yield f"Deployment {deployments[0]} was unmonitored for {duration}, {when}."
    else:
        yield f"{len(deployments):,} deployments were unmonitored for {duration}, {when}."


def _describe_missing_requests(
    missing_data: MissingData, measurement: SliMeasurement, for_tenant: bool
) -> Iterator[str]:
    """Yields a sentence for each way in which requests are missing, other than unmonitored time."""

    def format_requests(count: int) -> str:
        return "some requests" if for_tenant else format_count(count, "request")

    def format_bad(count: int) -> str:
        noun = f"bad {measurement.counted.removesuffix('s')}"
        return f"Some {noun}s" if for_tenant else format_count(count, noun)

    if missing_data.lost_requests:
        requests = format_requests(missing_data.lost_requests)
        yield f"The spans of {requests} that may belong here were rejected or lost."
    if missing_data.spanless_requests > missing_data.lost_requests:
        requests = format_requests(missing_data.spanless_requests)
        yield f"The engine finished {requests} that may belong here and left no span."
    if missing_data.unscraped_requests:
        duration = format_duration(missing_data.unscraped_seconds)
        yield f"Single replicas were down or not scraped for {duration} in all."
    if missing_data.unjudged_requests:
        requests = format_requests(missing_data.unjudged_requests)
        yield (
            f"For {requests} that may belong here there are no spans, and the engine's metrics"
            f" {missing_data.metrics_obstacle}."
        )
    if missing_data.bad_without_tenant:
        bad = format_bad(missing_data.bad_without_tenant)
        yield f"{bad} that may belong here named no tenant at a time when the tenant label had gone missing."
    if missing_data.bad_in_overflow:
        bad = format_bad(missing_data.bad_in_overflow)
        yield f"{bad} that may belong here came past the limit on names, and went under {OVERFLOW_NAME}."
