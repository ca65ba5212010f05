"""The replicas and cohorts that requests refer to, and how many of them there may be."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from tailgauge.model.requests import Arrivals
from tailgauge.store import tables
from tailgauge.store.cohorts import save_cohorts
from tailgauge.store.database import insert_new

MOST_REPLICAS = 1_000_000  # Each pod that ever ran is one.
MOST_COHORTS = 2_000_000
# Far lower, so that one runaway label leaves room for the new pods and outcomes of all the known names.
MOST_NAMES = {"deployment": 10_000, "node": 100_000, "model": 10_000, "tenant": 100_000}

_KNOWN = """SELECT ARRAY(SELECT replica_id FROM replicas WHERE replica_id = ANY(%s::int8[])),
    ARRAY(SELECT cohort_id FROM cohorts WHERE cohort_id = ANY(%s::int8[]))"""


def save_names(connection: sa.Connection, requests: Arrivals) -> dict[int, str]:
    """Gives the ids for which there is no room, each with the reason. Known names always pass."""
    wanted = (tables.array_of(requests.replicas), tables.array_of(requests.cohorts))
    replicas, cohorts = connection.exec_driver_sql(_KNOWN, wanted).one()
    new_replicas = {key: requests.replicas[key] for key in requests.replicas.keys() - replicas}
    new_cohorts = {key: requests.cohorts[key] for key in requests.cohorts.keys() - cohorts}
    what = "combinations of model, tenant, prompt length and outcome"
    refused = _over(connection, tables.replicas, new_replicas, MOST_REPLICAS, "replicas")
    refused |= _over(connection, tables.cohorts, new_cohorts, MOST_COHORTS, what)
    rows = [{"replica_id": key, **asdict(one)} for key, one in new_replicas.items() if key not in refused]
    insert_new(connection, tables.replicas, rows)
    save_cohorts(connection, (one for key, one in new_cohorts.items() if key not in refused))
    return refused


def _over(
    connection: sa.Connection, table: sa.Table, new: Mapping[int, Any], most: int, what: str
) -> dict[int, str]:
    if not new:
        return {}
    rows = len(new) + (connection.scalar(sa.select(sa.func.count()).select_from(table)) or 0)
    refused: dict[int, str] = {}
    for label, most_names in MOST_NAMES.items():
        if label in table.c and rows > most_names:
            names = {key: name for key, one in new.items() if (name := getattr(one, label))}
            unfit = _without_room(connection, table.c[label], set(names.values()), most_names)
            refused |= {key: _reason(most_names, f"{label}s") for key, name in names.items() if name in unfit}
    return refused if rows - len(refused) <= most else dict.fromkeys(new, _reason(most, what)) | refused


def _without_room(connection: sa.Connection, column: sa.Column[str], names: set[str], most: int) -> set[str]:
    known = sa.select(column).distinct().where(column == sa.any_(sa.literal(list(names), ARRAY(sa.Text))))
    if not (new := names and names - set(connection.scalars(known))):
        return set()
    room = most - (connection.scalar(sa.select(sa.func.count(column.distinct()))) or 0)
    return set(sorted(new)[max(room, 0) :])


def _reason(most: int, what: str) -> str:
    return f"span with a new name, past the limit of {most:,} {what}"
