"""The retention that was last configured, so that a start without the config file drops nothing sooner."""

from collections.abc import Mapping

import sqlalchemy as sa

from tailgauge.model.retention import Data
from tailgauge.store import tables
from tailgauge.store.database import upsert

_TABLE = tables.table("retention", ["kind"], kind=sa.Text, days=sa.Integer)


def save_retention(connection: sa.Connection, days: Mapping[Data, int | None]) -> None:
    upsert(connection, _TABLE, [{"kind": kind.value, "days": own} for kind, own in days.items()])


def load_retention(connection: sa.Connection) -> dict[Data, int | None]:
    return {Data(kind): days for kind, days in connection.execute(sa.select(_TABLE))}
