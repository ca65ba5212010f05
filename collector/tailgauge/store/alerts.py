"""Alerts, silences, and when each agent and deployment was last heard."""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.alert_state import Heard, Tracked
from tailgauge.model.alerts import AlertName, NewSilence, Silence
from tailgauge.model.times import to_datetime, to_unix_us
from tailgauge.store import tables
from tailgauge.store.database import upsert

_ALERTS, _SILENCES, _WATCHED = tables.alerts, tables.silences, tables.watched


def load_alerts(
    connection: sa.Connection, resolved_since_us: int | None = None, names: Iterable[AlertName] = AlertName
) -> list[Tracked]:
    """The firing ones, and those resolved since. The newest come first."""
    wanted: sa.ColumnElement[bool] = _ALERTS.c.resolved_at.is_(None)
    if resolved_since_us is not None:
        wanted |= _ALERTS.c.resolved_at >= resolved_since_us
    query = sa.select(_ALERTS.c.state).where(wanted, _ALERTS.c.name.in_(list(names)))
    states = connection.scalars(query.order_by(_ALERTS.c.started_at.desc(), _ALERTS.c.id))
    return [Tracked.model_validate_json(state) for state in states]


def save_alert(connection: sa.Connection, tracked: Tracked) -> None:
    alert = tracked.alert
    row = {
        "id": alert.id,
        "key": tracked.key,
        "name": alert.name,
        "started_at": to_unix_us(alert.started_at),
        "resolved_at": alert.resolved_at and to_unix_us(alert.resolved_at),
        "state": tracked.model_dump_json(),
    }
    upsert(connection, _ALERTS, [row])


def load_silences(connection: sa.Connection, now_us: int) -> list[Silence]:
    rows = connection.execute(
        sa.select(_SILENCES).where(_SILENCES.c.end_time > now_us).order_by(_SILENCES.c.id)
    )
    return [
        Silence(
            id=row.id,
            start=to_datetime(row.start_time),
            end=to_datetime(row.end_time),
            match=row.match,
            comment=row.comment,
        )
        for row in rows
    ]


def add_silence(connection: sa.Connection, silence: NewSilence, now_us: int) -> Silence:
    values = {"match": silence.match, "comment": silence.comment, "end_time": to_unix_us(silence.end)}
    added = connection.execute(
        sa.insert(_SILENCES).values(start_time=now_us, **values).returning(_SILENCES.c.id)
    )
    return Silence(id=added.scalar_one(), start=to_datetime(now_us), **dict(silence))


def end_silence(connection: sa.Connection, silence_id: int, now_us: int) -> None:
    connection.execute(sa.update(_SILENCES).where(_SILENCES.c.id == silence_id).values(end_time=now_us))


def save_heard(connection: sa.Connection, heard: Sequence[Heard], watch: bool) -> None:
    """Without `watch`, only those that are watched already."""
    for kind, name, at_us, simulated in sorted(heard):
        changes = {
            "last_time": sa.func.greatest(_WATCHED.c.last_time, to_datetime(at_us)),
            "simulated": simulated,
        }
        if watch:
            new = insert(_WATCHED).values(kind=kind, name=name, last_time=at_us, simulated=simulated)
            connection.execute(new.on_conflict_do_update(index_elements=_WATCHED.primary_key, set_=changes))
        else:
            connection.execute(
                sa.update(_WATCHED).where(_WATCHED.c.kind == kind, _WATCHED.c.name == name).values(changes)
            )


def load_heard(connection: sa.Connection, kinds: Iterable[str]) -> list[Heard]:
    query = sa.select(_WATCHED).where(_WATCHED.c.kind.in_(list(kinds)))
    return [Heard(*row) for row in connection.execute(query)]


def forget_heard(connection: sa.Connection, before_us: int) -> None:
    connection.execute(sa.delete(_WATCHED).where(_WATCHED.c.last_time < before_us))
