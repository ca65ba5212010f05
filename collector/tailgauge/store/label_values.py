"""The deployments, nodes, models and tenants that have been seen."""

import sqlalchemy as sa

from tailgauge.store import tables

_COLUMNS = {
    "deployment": [tables.replicas.c.deployment],
    "node": [tables.replicas.c.node, tables.series.c.node],
    "model": [tables.cohorts.c.model],
    "tenant": [tables.cohorts.c.tenant],
}


def load_label_values(connection: sa.Connection, label: str) -> set[str]:
    return {
        value
        for column in _COLUMNS[label]
        for value in connection.scalars(sa.select(column).distinct().where(column.is_not(None)))
    }
