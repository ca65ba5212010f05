"""Writes the caveats on requests that objectives could not count, because they lack a name or were lost."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from tailgauge.analysis.slo.missing.estimate import MissingDataEstimator
from tailgauge.analysis.slo.reader import SliReader, count_failures, count_requests
from tailgauge.analysis.slo.views import SliViewSelector
from tailgauge.model.calendars import to_local_datetime
from tailgauge.model.names import OVERFLOW_NAME
from tailgauge.model.slo.objectives import WILDCARD
from tailgauge.model.slo.sli import CohortTotals
from tailgauge.model.slo.status import SloSubject
from tailgauge.model.telemetry.replicas import SYNTHETIC_SOURCES, Viewpoint
from tailgauge.model.times import TimeRange
from tailgauge.model.units import format_count

# A sentence names at most this many items, and only counts the rest.
MAX_LISTED_ITEMS = 4


def format_short_list(items: Sequence[str]) -> str:
    """Joins the first few items and counts the rest, as in "a, b, c, d and 3 more"."""
    listed = ", ".join(items[:MAX_LISTED_ITEMS])
    omitted = len(items) - MAX_LISTED_ITEMS
    return f"{listed} and {omitted} more" if omitted > 0 else listed


def count_requests_without_tenant(cohorts: Sequence[CohortTotals]) -> dict[str, int]:
    """Counts each deployment's requests that name no tenant, apart from canaries and benchmarks.

    It uses the view in which most requests name one, since an engine may not see the tenant at all.
    """
    labeled: Counter[tuple[str, Viewpoint]] = Counter()
    unlabeled: Counter[tuple[str, Viewpoint]] = Counter()
    for cohort in cohorts:
        if cohort.labels.source not in SYNTHETIC_SOURCES:
            counter = unlabeled if cohort.labels.tenant is None else labeled
            counter[cohort.labels.deployment, cohort.labels.viewpoint] += cohort.requests
    # A deployment's best view comes last, and so overwrites its others in the result.
    ranked_views = sorted({*labeled, *unlabeled}, key=lambda key: (labeled[key], unlabeled[key]))
    return {deployment: unlabeled[deployment, view] for deployment, view in ranked_views}


def list_fleet_caveats(
    reader: SliReader, estimator: MissingDataEstimator, time_range: TimeRange
) -> list[str]:
    """Tells the operator of each kind of request that no objective, or not the right one, could count."""
    all_cohorts = reader.read_cohort_totals(time_range, None, with_maintenance=True)
    counted_cohorts = SliViewSelector(reader).select(all_cohorts, None, time_range, SloSubject()).entries
    return [
        *_describe_requests_without_tenant(reader, all_cohorts, time_range),
        *_describe_untraced_requests(reader, all_cohorts, time_range),
        *_describe_lost_tenant_labels(reader, estimator, time_range),
        *_describe_requests_without_model(reader, counted_cohorts, time_range),
        *_describe_overflow(counted_cohorts),
        *_describe_losses(reader, time_range),
    ]


def list_tenant_caveats(
    reader: SliReader, time_range: TimeRange, tenant: str, used_deployments: Collection[str]
) -> list[str]:
    """Tells a tenant of requests that may be its own and were not counted, without others' numbers."""
    all_cohorts = reader.read_cohort_totals(time_range, None, with_maintenance=True)
    unlabeled_requests = count_requests_without_tenant(all_cohorts)
    affected = {deployment for deployment, requests in unlabeled_requests.items() if requests}
    warning = "If any were yours, they are not counted here."
    caveats = []
    if affected and not used_deployments:
        caveats.append(f"There were requests without a tenant. {warning}")
    elif affected_and_used := sorted(affected.intersection(used_deployments)):
        caveats.append(f"{format_short_list(affected_and_used)} had requests without a tenant. {warning}")
    untraced = set(reader.count_untraced_by_deployment(time_range))
    if untraced and not used_deployments:
        caveats.append(f"There were requests without a span, whose tenant is unknown. {warning}")
    elif untraced_and_used := sorted(untraced.intersection(used_deployments)):
        names = format_short_list(untraced_and_used)
        caveats.append(f"{names} had requests without a span, whose tenant is unknown. {warning}")

    tenant_cohorts = [cohort for cohort in all_cohorts if cohort.labels.tenant == tenant]
    selection = SliViewSelector(reader).select(tenant_cohorts, None, time_range, SloSubject(tenant=tenant))
    caveats += _describe_requests_without_model(reader, selection.entries, time_range)
    return caveats


def _uses_tenants(reader: SliReader, cohorts: Sequence[CohortTotals], time_range: TimeRange) -> bool:
    versions = reader.history.get_versions_during(time_range)
    has_tenant_objectives = any(version.objective.tenant for version in versions)
    return has_tenant_objectives or any(cohort.labels.tenant for cohort in cohorts)


def _describe_untraced_requests(
    reader: SliReader, cohorts: Sequence[CohortTotals], time_range: TimeRange
) -> Iterator[str]:
    untraced = reader.count_untraced_by_deployment(time_range).most_common()
    items = [f"{requests:,} in {deployment}" for deployment, requests in untraced if requests]
    if items and _uses_tenants(reader, cohorts, time_range):
        yield (
            "Requests that only an engine's metrics report count toward no tenant's objectives or credits:"
            f" {format_short_list(items)}."
        )


def _describe_requests_without_tenant(
    reader: SliReader, cohorts: Sequence[CohortTotals], time_range: TimeRange
) -> Iterator[str]:
    if not _uses_tenants(reader, cohorts, time_range):
        return
    unlabeled_requests = Counter(count_requests_without_tenant(cohorts)).most_common()
    if items := [f"{requests:,} in {deployment}" for deployment, requests in unlabeled_requests if requests]:
        listing = format_short_list(items)
        yield f"Requests without a tenant count toward no tenant's objectives or credits: {listing}."


def _describe_lost_tenant_labels(
    reader: SliReader, estimator: MissingDataEstimator, time_range: TimeRange
) -> Iterator[str]:
    starts = {
        deployment: to_local_datetime(periods[0].start_us, reader.history.zone)
        for (deployment, _), periods in estimator.find_unlabeled_periods(time_range).items()
    }
    if starts:
        items = [f"{name} from {start.day} {start:%b %H:%M %Z}" for name, start in sorted(starts.items())]
        yield (
            f"The tenant label went missing in {format_short_list(items)}."
            " Check the tap's --tenant-header, or whatever else sets tailgauge.tenant."
        )


def _describe_requests_without_model(
    reader: SliReader, cohorts: Sequence[CohortTotals], time_range: TimeRange
) -> Iterator[str]:
    versions = reader.history.get_versions_during(time_range)
    if not any(version.objective.model == WILDCARD for version in versions):
        return
    without_model = [cohort for cohort in cohorts if cohort.labels.model is None]
    if requests := count_requests(without_model):
        yield (
            "Objectives for each model leave out the requests that name none:"
            f" {requests:,}, of which {count_failures(without_model):,} failed."
        )


def _describe_overflow(cohorts: Sequence[CohortTotals]) -> Iterator[str]:
    if requests := count_requests(cohort for cohort in cohorts if OVERFLOW_NAME in cohort.labels):
        yield (
            f"{format_count(requests, 'request')} came past the limit on names of tenants, models or"
            f" deployments, and went under the name {OVERFLOW_NAME}."
        )


def _describe_losses(reader: SliReader, time_range: TimeRange) -> Iterator[str]:
    lost_requests: Counter[str] = Counter()
    for loss in reader.read_losses(time_range):
        lost_requests[loss.deployment or "an unknown deployment"] += loss.requests
    if any(requests > 0 for requests in lost_requests.values()):
        items = [f"{requests:,} of {deployment}" for deployment, requests in lost_requests.most_common()]
        listing = format_short_list(items)
        yield f"Some requests are not counted, as their spans were rejected or lost: {listing}."
