"""Carries out `tailgauge config check`: prints a config file's errors, or describes a valid file in words."""

import sys
from collections.abc import Iterator
from pathlib import Path
from zoneinfo import ZoneInfo

from tailgauge.config.errors import ConfigError, join_with_or
from tailgauge.config.loader import load_config
from tailgauge.config.tables.maintenance import WEEKDAYS
from tailgauge.config.warnings import find_config_warnings
from tailgauge.destinations.registry import DESTINATION_KINDS
from tailgauge.model.config import AlertRoute, CollectorConfig, FollowedPrometheus
from tailgauge.model.slo.objectives import WILDCARD, MaintenanceEntry, Objective, ObjectiveKind
from tailgauge.model.units import format_number, format_percent
from tailgauge_agent.shared.errors import EXIT_BAD_INPUT


def run_check(path: Path, with_secrets: bool) -> int:
    """Checks the file, prints the result, and returns the exit code. No URL or secret is printed."""
    try:
        config = load_config(path, with_secrets)
    except ConfigError as error:
        for problem in error.problems:
            print(problem.format_with_location(path), file=sys.stderr)
        return EXIT_BAD_INPUT

    policy = config.slo_policy
    zone = ZoneInfo(policy.zone)
    sections = {
        "Prometheus": [_describe_server(server) for server in config.prometheus_servers],
        "Objectives": [line for objective in policy.objectives for line in _describe_objective(objective)],
        f"Maintenance, in {policy.zone}": [_describe_window(window, zone) for window in policy.maintenance],
        "Destinations": [f"{destination.name}: {destination.kind}" for destination in config.destinations],
        "Routes": list(_describe_routes(config)),
        "Schedule": list(_describe_schedule(config)),
        "Retention": list(_describe_retention(config)),
        "Warnings": find_config_warnings(config),
    }
    for title, lines in sections.items():
        if lines:
            print(title, *lines, sep="\n  ", end="\n\n")
    print("The file is valid." if with_secrets else "The file is valid. Its secrets were not read.")
    return 0


def _describe_server(server: FollowedPrometheus) -> str:
    engines = f"the engines with {server.source.selector}" if server.source.selector else "all engines"
    since, delay = map(_format_exact_duration, (server.since_seconds, server.delay_seconds))
    return f"{server.name}: {engines}, from {since} back, and then {delay} behind the present."


def _describe_objective(objective: Objective) -> Iterator[str]:
    """Yields lines on what the objective promises, what it covers, what data it needs, and any credits."""
    yield f"{objective.name}: {objective.description}"

    names = {"deployment": objective.deployment, "model": objective.model, "tenant": objective.tenant}
    subjects = [f"each {key}" if name == WILDCARD else f"{key} {name}" for key, name in names.items() if name]
    facts = [f"For {' and '.join(subjects)}", f"by {objective.period_label}"]
    if objective.measured_at:
        facts.append(f"measured at the {objective.measured_at}")
    if objective.confidence_ratio:
        facts.append(f"met only at {format_percent(objective.confidence_ratio)} confidence")
    if objective.contractual:
        facts.append("contractual")
    if objective.replaces_history:
        facts.append("replacing its past versions")
    yield f"  {', '.join(facts)}."

    yield f"  {_describe_needs(objective)}"
    if objective.credits:
        tiers = (
            f"{format_percent(tier.credit_ratio)} of the fee below {format_percent(tier.below_ratio)}"
            for tier in objective.credits
        )
        yield f"  Credits: {', '.join(tiers)}."


def _describe_needs(objective: Objective) -> str:
    """Says how far an engine's metrics can judge the objective, where there are no spans."""
    if obstacle := objective.metrics_obstacle:
        return f"It needs spans, as an engine's metrics {obstacle}."
    if objective.kind is ObjectiveKind.AVAILABILITY:
        return "An engine's metrics or spans can show a breach. To be met, it needs the tap or a gateway."
    if objective.kind is ObjectiveKind.TAIL_RATIO or len(objective.limits_seconds) > 1:
        return "Without spans, it is judged by bounds from the engine's histograms."
    [limit_seconds] = objective.limits_seconds.values()
    edge = f"{limit_seconds:.9g} s"
    return f"Without spans, it is exact if the engine has a bucket edge at {edge}, and else judged by bounds."


def _describe_window(window: MaintenanceEntry, zone: ZoneInfo) -> str:
    """Says when a maintenance window is and what it covers. Its reason is left out, as it may hold a link."""
    weekly = window.weekly
    if weekly:
        days = " and ".join(WEEKDAYS[day].title() for day in weekly.weekdays)
        when = f"Every {days}, {weekly.start:%H:%M} to {weekly.end:%H:%M}"
        if weekly.end <= weekly.start:
            when += " the next day"
    else:
        local_times = [moment.astimezone(zone) for moment in (window.start, window.end) if moment]
        when = " to ".join(f"{moment:%Y-%m-%d %H:%M %Z}" for moment in local_times)
    scope = f"deployment {window.deployment}" if window.deployment else "all deployments"
    return f"{when}, for {scope}"


def _describe_routes(config: CollectorConfig) -> Iterator[str]:
    if config.destinations and not config.routes:
        pagers = [kind.title for kind in DESTINATION_KINDS.values() if kind.traits.critical_only_by_default]
        exception = f"only critical ones to {join_with_or(pagers)}"
        yield f"None, so all alerts go to every destination, but {exception}."
    for number, route in enumerate(config.routes, 1):
        yield f"{number}. {_describe_route(route)}"


def _describe_route(route: AlertRoute) -> str:
    conditions = " and ".join(f"{label} {join_with_or(values)}" for label, values in route.match.items())
    alerts = f"Alerts with {conditions}" if conditions else "All alerts"
    grouping = f"grouped by {' and '.join(route.group_by)}" if route.group_by else "in one group"
    wait = f" after {_format_exact_duration(route.group_wait_seconds)}" if route.group_wait_seconds else ""
    return f"{alerts} go to {' and '.join(route.to)}, {grouping}{wait}."


def _describe_schedule(config: CollectorConfig) -> Iterator[str]:
    schedule = config.report_schedule
    if schedule.weekly:
        tenants = [f"tenant {name}" for name in schedule.tenants]
        if WILDCARD in schedule.tenants:
            tenants = ["each tenant"]
        audiences = " and ".join(["the fleet", *tenants])
        delay = _format_exact_duration(schedule.delay_seconds)
        yield f"A report for {audiences}, {delay} after each week ends in {config.slo_policy.zone}."
    else:
        yield "No weekly report."
    if config.heartbeat:
        yield f"A heartbeat every {_format_exact_duration(config.heartbeat.interval_seconds)}."


def _describe_retention(config: CollectorConfig) -> Iterator[str]:
    for kind, days in config.retention_days.items():
        limit = f"{days} days" if days else "forever"
        yield f"{kind.label.capitalize()}: {limit}."


def _format_exact_duration(seconds: float) -> str:
    """Uses the largest unit that needs no rounding, so that the user sees the value that they wrote."""
    for unit_seconds, unit in ((86_400, "d"), (3600, "h"), (60, "min")):
        if seconds and not seconds % unit_seconds:
            return f"{format_number(seconds / unit_seconds)} {unit}"
    return f"{format_number(seconds)} s"
