"""`tailgauge config check`: every mistake of a config file, or what it means."""

import sys
from collections.abc import Iterator
from pathlib import Path
from zoneinfo import ZoneInfo

from tailgauge.config.loading import ConfigError, load_config
from tailgauge.config.maintenance import WEEKDAYS
from tailgauge.config.mistakes import either
from tailgauge.config.warnings import warnings_about
from tailgauge.model.config import Config, Route
from tailgauge.model.objectives import EACH, Maintenance, Objective
from tailgauge.model.units import format_number, format_percent
from tailgauge_agent.errors import EXIT_BAD_INPUT


def run_check(path: Path, with_secrets: bool) -> int:
    try:
        config = load_config(path, with_secrets)
    except ConfigError as error:
        for mistake in error.mistakes:
            print(mistake.placed(path), file=sys.stderr)
        return EXIT_BAD_INPUT
    terms = config.terms
    sections = {
        "Objectives": [line for objective in terms.objectives for line in _objective(objective)],
        f"Maintenance, in {terms.zone}": [_window(one, ZoneInfo(terms.zone)) for one in terms.maintenance],
        "Destinations": [f"{one.name}: {one.kind}" for one in config.destinations],
        "Routes": list(_routes(config)),
        "Schedule": list(_schedule(config)),
        "Retention": [
            f"{kind.label.capitalize()}: {f'{days} days' if days else 'for ever'}."
            for kind, days in config.retention_days.items()
        ],
        "Warnings": warnings_about(config),
    }
    for title, lines in sections.items():
        if lines:
            print(title, *lines, sep="\n  ", end="\n\n")
    print("The file is valid." + ("" if with_secrets else " Its secrets were not read."))
    return 0


def _objective(objective: Objective) -> Iterator[str]:
    yield f"{objective.name}: {objective.description}"
    names = {"deployment": objective.deployment, "model": objective.model, "tenant": objective.tenant}
    subjects = [f"each {key}" if name == EACH else f"{key} {name}" for key, name in names.items() if name]
    facts = [
        f"For {' and '.join(subjects)}",
        f"by {objective.period_label}",
        objective.measured_at and f"measured at the {objective.measured_at}",
        objective.confidence_ratio and f"met only at {format_percent(objective.confidence_ratio)} confidence",
        objective.contractual and "contractual",
        objective.replaces_history and "replacing its past versions",
    ]
    yield f"  {', '.join(fact for fact in facts if isinstance(fact, str))}."
    if objective.credits:
        tiers = (
            f"{format_percent(tier.credit_ratio)} of the fee below {format_percent(tier.below_ratio)}"
            for tier in objective.credits
        )
        yield f"  Credits: {', '.join(tiers)}."


def _window(window: Maintenance, zone: ZoneInfo) -> str:
    """Without its reason, which may hold a link."""
    if weekly := window.weekly:
        days = " and ".join(WEEKDAYS[day].title() for day in weekly.weekdays)
        when = f"Every {days}, {weekly.start:%H:%M} to {weekly.end:%H:%M}"
        when += " the next day" * (weekly.end <= weekly.start)
    else:
        ends = filter(None, (window.start, window.end))
        when = " to ".join(f"{moment.astimezone(zone):%Y-%m-%d %H:%M %Z}" for moment in ends)
    return f"{when}, for {f'deployment {window.deployment}' if window.deployment else 'all deployments'}"


def _routes(config: Config) -> Iterator[str]:
    if config.destinations and not config.routes:
        yield "None, so all alerts go to every destination, but only critical ones to PagerDuty."
    for number, route in enumerate(config.routes, 1):
        yield f"{number}. {_route(route)}"


def _route(route: Route) -> str:
    wanted = " and ".join(f"{label} {either(values)}" for label, values in route.match.items())
    alerts = f"Alerts with {wanted}" if wanted else "All alerts"
    groups = f"grouped by {' and '.join(route.group_by)}" if route.group_by else "in one group"
    wait = f" after {_span(route.group_wait_seconds)}" if route.group_wait_seconds else ""
    return f"{alerts} go to {' and '.join(route.to)}, {groups}{wait}."


def _schedule(config: Config) -> Iterator[str]:
    schedule = config.schedule
    if schedule.weekly:
        tenants = [f"tenant {name}" for name in schedule.tenants]
        readers = " and ".join(["the fleet", *(["each tenant"] if EACH in schedule.tenants else tenants)])
        delay = _span(schedule.delay_seconds)
        yield f"A report for {readers}, {delay} after each week ends in {config.terms.zone}."
    else:
        yield "No weekly report."
    if config.heartbeat:
        yield f"A heartbeat every {_span(config.heartbeat.interval_seconds)}."


def _span(seconds: float) -> str:
    for unit_seconds, unit in ((3600, "h"), (60, "min")):
        if seconds and not seconds % unit_seconds:
            return f"{format_number(seconds / unit_seconds)} {unit}"
    return f"{format_number(seconds)} s"
