"""The replicas and cohorts that requests refer to, and how many of them there may be."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from tailgauge.model.requests import Arrivals
from tailgauge.store import tables
from tailgauge.store.cohorts import save_cohorts
from tailgauge.store.database import insert_new

MOST_REPLICAS = 100_000
MOST_COHORTS = 1_000_000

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
    if not new or len(new) + (connection.scalar(sa.select(sa.func.count()).select_from(table)) or 0) <= most:
        return {}
    return dict.fromkeys(new, f"span with a new name, past the limit of {most:,} {what}")
