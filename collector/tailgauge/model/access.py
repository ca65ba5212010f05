"""Tokens, and what their holders may do."""

import hashlib
import secrets
from datetime import datetime
from enum import StrEnum
from urllib.parse import quote, unquote

from pydantic import BaseModel, ConfigDict, Field

from tailgauge.model.names import clean_name

ACT_AS_HEADER = "Tailgauge-Act-As"
SESSION_HEADER = "Tailgauge-Session"
START_SESSION_PATH = "/api/internal/sessions"
END_SESSION_PATH = "/api/internal/sessions/end"
MAX_SESSION_SECONDS = 7 * 86_400


class TokenRole(StrEnum):
    INGEST = "ingest"
    READ = "read"
    ADMIN = "admin"


class Grant(BaseModel):
    model_config = ConfigDict(frozen=True)

    role: TokenRole
    tenant: str | None = None  # Only with `read`.

    @classmethod
    def parse(cls, text: str) -> "Grant":
        """A role, or `tenant:NAME`. Raises ValueError."""
        kind, colon, tenant = text.partition(":")
        if kind == "tenant" and colon and clean_name(tenant):
            return cls(role=TokenRole.READ, tenant=clean_name(tenant))
        return cls(role=TokenRole(text))

    @classmethod
    def from_header(cls, text: str) -> "Grant":
        return cls.parse(unquote(text))

    @property
    def header(self) -> str:
        return quote(f"tenant:{self.tenant}" if self.tenant else self.role, safe=":")

    @property
    def label(self) -> str:
        return f"read, tenant {self.tenant} only" if self.tenant else self.role.value

    def covers(self, other: "Grant") -> bool:
        if self.role is TokenRole.ADMIN:
            return True
        return self.role is other.role and self.tenant in (None, other.tenant)


class Holder(Grant):
    name: str | None  # The token's. None where the collector asks for no token.


class Token(Grant):
    name: str
    created_at: datetime
    revoked_at: datetime | None
    suspended: bool = False  # Revoked by a restore, which `tailgauge token resume` can undo.


class Tokens(BaseModel):
    tokens: list[Token]


class NewSession(BaseModel):
    lifetime_seconds: int = Field(gt=0, le=MAX_SESSION_SECONDS)


class SessionId(BaseModel):
    """Names one sign-in to the dashboard. It grants nothing without a token."""

    id: str = Field(max_length=256)


def new_secret() -> str:
    return f"tg_{secrets.token_urlsafe(32)}"


def digest_of(secret: str) -> bytes:
    """A fast hash is enough, as a token is random and no password. Digests are stored: never change this."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()
