"""Making tokens: by command, or from the secrets that a collector starts with."""

import logging
import sys
import time
from pathlib import Path

from rich.table import Table

from tailgauge.cli.dashboard_start import LEAST_SECRET_CHARACTERS, short_secret
from tailgauge.cli.terminal import terminal
from tailgauge.model.access import Holder, TokenRole, Tokens, digest_of, new_secret
from tailgauge.model.names import clean_name
from tailgauge.service.access.keyring import TRUSTED_SECONDS
from tailgauge.store import tokens
from tailgauge.store.database import Database
from tailgauge.store.restored_access import withdraw_access
from tailgauge_agent.credentials import Credentials, is_token, secret_in
from tailgauge_agent.errors import TailgaugeError

log = logging.getLogger(__name__)

_SUPPLIED = "supplied-"
_HOW_TO_RESUME = (
    "If you know that a token was never revoked, put it back in force with `tailgauge token resume FILE`,"
    " where FILE holds the token. Otherwise replace it."
)


def checked_holder(name: str, role: str, tenant: str | None) -> Holder:
    if not clean_name(name) or name.strip().startswith(_SUPPLIED):
        raise TailgaugeError(f"a token's name cannot be blank, or begin with {_SUPPLIED!r}")
    if tenant is not None and role != TokenRole.READ:
        raise TailgaugeError("--tenant goes with --role read only")
    # An unset shell variable must not make a token for the whole fleet.
    if tenant is not None and not clean_name(tenant):
        raise TailgaugeError("--tenant is blank; leave it out for the whole fleet")
    return Holder(name=clean_name(name), role=TokenRole(role), tenant=tenant and clean_name(tenant))


def run_create(database: Database, holder: Holder) -> None:
    secret = new_secret()
    with database.transaction() as connection:
        tokens.add_token(connection, holder, digest_of(secret), _now_us())
    print(f"Made the token {holder.name!r} ({holder.label}). It is shown only this once.", file=sys.stderr)
    print(secret)


def run_list(database: Database, as_json: bool) -> None:
    with database.snapshot() as connection:
        found = tokens.list_tokens(connection)
    if as_json:
        print(Tokens(tokens=found).model_dump_json(indent=2))
    elif not found:
        print("There is no token. Make one with `tailgauge token create NAME --role ROLE`.")
    else:
        table = Table("Name", "Role", "Made (UTC)", "Revoked (UTC)", box=None, pad_edge=False)
        for one in found:
            made, revoked = (f"{at:%Y-%m-%d %H:%M}" if at else "" for at in (one.created_at, one.revoked_at))
            table.add_row(one.name, one.label, made, revoked + " (suspended)" * one.suspended)
        terminal().print(table)


def run_revoke(database: Database, name: str) -> None:
    with database.transaction() as connection:
        tokens.revoke_token(connection, clean_name(name), _now_us())
    print(f"Revoked. Every collector refuses it within {TRUSTED_SECONDS} s.")


def run_suspend(database: Database, supplied: dict[TokenRole, str]) -> None:
    """Suspend the tokens on record, and also the supplied ones, which may be newer than the backup."""
    with database.transaction() as connection:
        withdraw_access(connection)
        for role, secret in supplied.items():
            tokens.supply_token(connection, _supplied_holder(role), digest_of(secret), _now_us())
        tokens.suspend_tokens(connection, _now_us())
        names = sorted({token.name for token in tokens.list_tokens(connection) if token.suspended})
    if names:
        print(
            "A backup cannot know what was revoked after it was made, so everyone is signed out and these"
            f" tokens are suspended: {', '.join(names)}.\n{_HOW_TO_RESUME}\n"
            "Agents keep their spools until their token works."
        )
    else:
        print("There is no token to suspend.")


def run_resume(database: Database, token_file: Path) -> None:
    secret = Credentials.given(token_file).current_token() or ""
    with database.transaction() as connection:
        token = tokens.resume_token(connection, digest_of(secret))
    print(f"The token {token.name!r} ({token.label}) is in force.")


def supplied_tokens() -> dict[TokenRole, str]:
    found = {role: secret for role in TokenRole if (secret := secret_in(_variable(role))) is not None}
    for role, secret in found.items():
        if len(secret) < LEAST_SECRET_CHARACTERS or not is_token(secret):
            raise short_secret(_variable(role))
    if len(set(found.values())) < len(found):
        raise TailgaugeError(f"{', '.join(map(_variable, found))} must differ from each other")
    return found


def record_supplied(database: Database, supplied: dict[TokenRole, str]) -> None:
    with database.transaction() as connection:
        for role, secret in supplied.items():
            token = tokens.supply_token(connection, _supplied_holder(role), digest_of(secret), _now_us())
            if token.suspended:
                log.warning(
                    "The token in %s is suspended since a restore. %s", _variable(role), _HOW_TO_RESUME
                )
            elif token.revoked_at:
                log.warning("the token in %s was revoked, and stays so; supply a new one", _variable(role))
            elif (token.role, token.tenant) != (role, None):
                raise TailgaugeError(f"{_variable(role)} holds the token {token.name!r} ({token.label})")


def demand_a_token(database: Database, why: str, where: str) -> None:
    """`where` is the flags that lead `token create` to this database."""
    with database.snapshot() as connection:
        if tokens.load_holders(connection):
            return
        # It must start, as in a cluster its container is where the operator runs `token resume`.
        if any(token.suspended for token in tokens.list_tokens(connection)):
            log.warning("Every token is suspended since a restore. %s", _HOW_TO_RESUME)
        else:
            raise TailgaugeError(
                f"{why} needs authentication, and there is no token yet; make one with"
                f" `tailgauge token create admin --role admin{where}` and start again,"
                f" or supply one in {_variable(TokenRole.ADMIN)}"
            )


def _supplied_holder(role: TokenRole) -> Holder:
    return Holder(name=f"{_SUPPLIED}{role}", role=role)


def _variable(role: TokenRole) -> str:
    return f"TAILGAUGE_{role.upper()}_TOKEN"


def _now_us() -> int:
    return time.time_ns() // 1000
