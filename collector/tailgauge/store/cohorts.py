"""The models, tenants, prompt lengths and outcomes that requests are filed under."""

from collections.abc import Iterable
from dataclasses import asdict, fields

import sqlalchemy as sa

from tailgauge.model.requests import Cohort, Outcome, Vantage
from tailgauge.store import tables
from tailgauge.store.database import insert_new

_TABLE = tables.cohorts


def save_cohorts(connection: sa.Connection, cohorts: Iterable[Cohort]) -> None:
    insert_new(connection, _TABLE, [{"cohort_id": one.id, **asdict(one)} for one in cohorts])


def load_cohorts(connection: sa.Connection, ids: list[int]) -> dict[int, Cohort]:
    query = sa.select(_TABLE.c.cohort_id, *(_TABLE.c[field.name] for field in fields(Cohort)))
    found = connection.execute(query.where(tables.among(_TABLE.c.cohort_id, ids)))
    return {
        key: Cohort(model, tenant, band, Outcome(outcome), Vantage(vantage), failure)
        for key, model, tenant, band, outcome, vantage, failure in found
    }


def cohorts_of(connection: sa.Connection, model: str | None, tenant: str | None) -> list[int] | None:
    """None stands for all."""
    tests = [
        _TABLE.c[key] == name for key, name in (("model", model), ("tenant", tenant)) if name is not None
    ]
    return list(connection.scalars(sa.select(_TABLE.c.cohort_id).where(*tests))) if tests else None
