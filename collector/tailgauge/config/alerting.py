"""`[[route]]`, `[alerts]` and `[heartbeat]`."""

from collections.abc import Collection
from typing import Any

from tailgauge.config import values
from tailgauge.config.mistakes import UnfitError
from tailgauge.config.secrets import read_url
from tailgauge.config.table import Fields, Reader, Table
from tailgauge.model.alerts import LABELS, AlertName, Severity
from tailgauge.model.config import DEFAULT_SEVERITIES, AlertPolicy, Heartbeat, Route
from tailgauge.model.objectives import EACH

_OFF = "off"
_POLICY: Fields = {
    "min_requests": ("min_requests", values.count),
    "min_bad_requests": ("min_bad_requests", values.count),
    "resolve_after": ("resolve_after_seconds", values.duration("0s", "1d", "30s")),
    "agent_silent_after": ("agent_silent_after_seconds", values.duration("1s", "12h", "2m")),
    "deployment_silent_after": ("deployment_silent_after_seconds", values.duration("1s", "12h", "10m")),
}
_HEARTBEAT: Fields = {
    "interval": ("interval_seconds", values.duration("100ms", "1d", "1m")),
    "stalled_after": ("stalled_after_seconds", values.duration("1s", "1d", "5m")),
    "needs_data": ("needs_data", values.flag),
}
_GROUP_WAIT: Fields = {"group_wait": ("group_wait_seconds", values.duration("0s", "1h", "30s"))}


def read_policy(top: Table) -> AlertPolicy:
    table = top.table("alerts")
    table.allow((*_POLICY, "severity"))
    chosen = table.table("severity")
    chosen.allow(list(map(str, DEFAULT_SEVERITIES)))
    severities = dict(DEFAULT_SEVERITIES)
    for name in severities:
        if word := chosen.get(name, values.one_of((*Severity, _OFF))):
            severities[name] = None if word == _OFF else Severity(word)
    return AlertPolicy(severities, **table.fields(_POLICY))


def read_heartbeat(top: Table, with_secrets: bool) -> Heartbeat | None:
    table = top.table("heartbeat")
    table.allow(("url", *_HEARTBEAT))
    if isinstance(top.values.get("heartbeat"), dict):
        table.lacks(["url"], 'Add one, such as url = { env = "NAME" }')
    url, fields = read_url(table, with_secrets), table.fields(_HEARTBEAT)
    return Heartbeat(url, **fields) if url else None


def read_routes(top: Table, destinations: Collection[str]) -> tuple[Route, ...]:
    routes = []
    for table in top.tables("route"):
        table.allow(("to", "match", "group_by", *_GROUP_WAIT))
        table.lacks(["to"], 'Add the names of destinations, such as to = ["on-call"]')
        fields: dict[str, Any] = table.fields(_GROUP_WAIT)
        if "group_by" in table:
            fields["group_by"] = table.each("group_by", values.one_of(LABELS), may_be_empty=True)
        match = table.table("match")
        match.allow(LABELS)
        wanted = {label: match.each(label, _label_value(label)) for label in LABELS if label in match}
        routes.append(Route(table.each("to", _destination(destinations)), wanted, **fields))
    return tuple(routes)


def _destination(known: Collection[str]) -> Reader[str]:
    def read(value: object) -> str:
        if (name := values.name(value)) in known:
            return name
        mend = values.suggestion(name, known) if known else "Add a [[destination]] with that name"
        raise UnfitError("names no destination", mend)

    return read


def _label_value(label: str) -> Reader[str]:
    known = {"severity": Severity, "alertname": AlertName}.get(label)
    if known:
        return values.one_of(map(str, known))
    return _simulated if label == "simulated" else _exact_name


def _simulated(value: object) -> str:
    return values.one_of(("true", "false"))(str(value).lower() if isinstance(value, bool) else value)


def _exact_name(value: object) -> str:
    if (name := values.name(value)) == EACH:
        raise UnfitError("takes exact names, not patterns", "Leave the key out to match all")
    return name
