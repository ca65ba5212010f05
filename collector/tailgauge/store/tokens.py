"""Access tokens, by their digests. A revoked one stays on record."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from tailgauge.model.access import Holder, Token
from tailgauge.model.times import to_datetime
from tailgauge.store import tables
from tailgauge.store.database import lock
from tailgauge_agent.errors import NotFoundError, TailgaugeError

_TABLE = tables.table(
    "tokens",
    ["digest"],
    digest=sa.LargeBinary,
    name=sa.Text,
    role=sa.Text,
    tenant=sa.Text,
    created_at=tables.Instant,
    revoked_at=tables.Instant,
    suspended=sa.Boolean,
)
_IN_FORCE = _TABLE.c.revoked_at.is_(None)


def add_token(connection: sa.Connection, holder: Holder, digest: bytes, now_us: int) -> None:
    row = insert(_TABLE).values(digest=digest, created_at=now_us, **holder.model_dump(mode="json"))
    if not connection.scalar(row.on_conflict_do_nothing().returning(_TABLE.c.digest)):
        raise TailgaugeError(f"there is a token named {holder.name!r}; revoke it, or choose another name")


def supply_token(connection: sa.Connection, holder: Holder, digest: bytes, now_us: int) -> Token:
    """It takes the place of any other of that name. One that is on record stays as it is, also if revoked."""
    lock(connection, "tokens")
    namesakes = (_TABLE.c.name == holder.name) & (_TABLE.c.digest != digest) & _IN_FORCE
    connection.execute(sa.delete(_TABLE).where(namesakes))
    query = sa.select(_TABLE).where(_TABLE.c.digest == digest)
    if not connection.execute(query).first():
        add_token(connection, holder, digest, now_us)
    return _token(connection.execute(query).mappings().one())


def revoke_token(connection: sa.Connection, name: str, now_us: int) -> None:
    """Revoke the tokens of that name for good, whether they are in force or suspended."""
    revoking = sa.update(_TABLE).where(_TABLE.c.name == name, _IN_FORCE | _TABLE.c.suspended)
    if not connection.execute(revoking.values(revoked_at=now_us, suspended=False)).rowcount:
        # The name is not repeated, as it may be the token itself.
        raise NotFoundError("no token in force has that name; `tailgauge token list` shows them")


def suspend_tokens(connection: sa.Connection, now_us: int) -> None:
    """Revoke every token in force, in a way that `resume_token` can undo."""
    connection.execute(sa.update(_TABLE).where(_IN_FORCE).values(revoked_at=now_us, suspended=True))


def resume_token(connection: sa.Connection, digest: bytes) -> Token:
    """Put a suspended token back in force.

    It goes by the token and not by its name, which may have passed to a replacement after the backup.
    """
    lock(connection, "tokens")
    query = sa.select(_TABLE).where(_TABLE.c.digest == digest)
    if not (row := connection.execute(query).mappings().first()):
        raise NotFoundError(
            "that token is not on record, so it may be newer than the backup;"
            " make another with `tailgauge token create`"
        )
    token = _token(row)
    if token.suspended:
        if connection.scalar(sa.select(sa.exists().where(_TABLE.c.name == token.name, _IN_FORCE))):
            raise TailgaugeError(f"another token named {token.name!r} is in force, and has replaced this one")
        resuming = sa.update(_TABLE).where(_TABLE.c.digest == digest)
        connection.execute(resuming.values(revoked_at=None, suspended=False))
    elif token.revoked_at:
        raise TailgaugeError(f"the token {token.name!r} was revoked, and stays so")
    return token


def list_tokens(connection: sa.Connection) -> list[Token]:
    rows = connection.execute(sa.select(_TABLE).order_by(_TABLE.c.created_at, _TABLE.c.name)).mappings()
    return [_token(row) for row in rows]


def load_holders(connection: sa.Connection) -> dict[bytes, Holder]:
    rows = connection.execute(sa.select(_TABLE).where(_IN_FORCE)).mappings()
    return {row["digest"]: Holder.model_validate(dict(row)) for row in rows}


def _token(row: sa.RowMapping) -> Token:
    times = {key: row[key] and to_datetime(row[key]) for key in ("created_at", "revoked_at")}
    return Token.model_validate(dict(row) | times)
