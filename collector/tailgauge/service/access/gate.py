"""Checks a request's token before its route is chosen or its body is read."""

import math
from typing import Annotated

from anyio import CapacityLimiter, to_thread
from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tailgauge.model.access import ACT_AS_HEADER, Grant, Holder, TokenRole
from tailgauge.service.access.keyring import Keyring
from tailgauge.service.access.rules import Need, demand, need_of
from tailgauge_agent.credentials import DeniedError, bearer_token
from tailgauge_agent.errors import UnavailableError
from tailgauge_agent.origins import refusal

_ANYONE = Holder(name=None, role=TokenRole.ADMIN)
_KEY = "tailgauge.holder"
_MOST_WAITING = 64


class Gate:
    """Without a keyring no token is asked for."""

    def __init__(self, app: ASGIApp, keyring: Keyring | None) -> None:
        self._app, self._keyring = app, keyring
        self._threads = CapacityLimiter(_MOST_WAITING)  # Its own, so that wrong tokens starve no route.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        need = (
            Need.NOTHING if scope["type"] == "lifespan" else need_of(scope.get("method", ""), scope["path"])
        )
        if need is not Need.NOTHING:
            headers = Headers(scope=scope)
            try:
                holder = await self._holder(bearer_token(headers.get("authorization", "")), scope["path"])
                scope[_KEY] = holder = _narrowed(holder, headers.get(ACT_AS_HEADER))
                demand(holder, need)
            except DeniedError as error:
                app = refusal(scope, error.status, str(error))
            except UnavailableError as error:
                app = refusal(scope, 503, str(error))
        await app(scope, receive, send)

    async def _holder(self, secret: str, path: str) -> Holder:
        if not self._keyring:
            return _ANYONE
        if holder := self._keyring.at_hand(secret):
            return holder
        try:
            if secret and not self._threads.available_tokens:
                raise UnavailableError("has too many tokens to check")
            return await to_thread.run_sync(self._keyring.holder_of, secret, limiter=self._threads)
        except UnavailableError:
            # The metrics are how an operator learns that the database is down.
            if path == "/metrics" and (holder := self._keyring.at_hand(secret, math.inf)):
                return holder
            raise


def admit_sender(keyring: Keyring, authorization: str) -> None:
    """For gRPC, whose one method takes spans."""
    demand(keyring.holder_of(bearer_token(authorization)), Need.INGEST)


def _narrowed(holder: Holder, act_as: str | None) -> Holder:
    """The dashboard has one token for all who sign in by OIDC, and gives up what each may not do."""
    if act_as is None:
        return holder
    try:
        grant = Grant.from_header(act_as)
    except ValueError:
        raise DeniedError(f"{ACT_AS_HEADER} must be a role, or tenant:NAME") from None
    if not holder.covers(grant):
        raise DeniedError(f"a token whose role is {holder.label} cannot act as {grant.label}")
    return Holder(name=holder.name, role=grant.role, tenant=grant.tenant)


async def _caller(request: Request) -> Holder:
    holder: Holder = request.scope[_KEY]
    return holder


Caller = Annotated[Holder, Depends(_caller)]
