"""A stand-in OpenID provider, which signs in whoever its `claims` say."""

import base64
import hashlib
import secrets
import time
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode

from joserfc import jwt
from joserfc.jwk import RSAKey
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse
from starlette.routing import Route

from tests.support.programs import serving_app

CLIENT_ID, CLIENT_SECRET = "tailgauge", "the-clients-secret"


@contextmanager
def provider():
    key, asked = RSAKey.generate_key(2048, {"kid": "one"}), {}
    state = SimpleNamespace(claims={}, signing_key=key)

    async def metadata(request):
        ends = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
        return JSONResponse(
            {"issuer": state.url} | {name: f"{state.url}/{path}" for name, path in ends.items()}
        )

    async def keys(request):
        return JSONResponse({"keys": [key.as_dict(private=False)]})

    async def authorize(request):
        asked[code := secrets.token_hex()] = given = request.query_params
        return RedirectResponse(
            f"{given['redirect_uri']}?{urlencode({'code': code, 'state': given['state']})}"
        )

    async def token(request):
        form = dict(parse_qsl((await request.body()).decode()))
        given = asked.pop(form["code"])
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
        client = base64.b64decode(request.headers["authorization"].split()[1]).decode()
        if (challenge.decode().rstrip("="), client) != (
            given["code_challenge"],
            f"{CLIENT_ID}:{CLIENT_SECRET}",
        ):
            return JSONResponse({"error": "invalid_grant"}, 400)
        now = int(time.time())
        claims = {"iss": state.url, "aud": CLIENT_ID, "iat": now, "exp": now + 600, "nonce": given["nonce"]}
        signed = jwt.encode({"alg": "RS256", "kid": "one"}, claims | state.claims, state.signing_key)
        return JSONResponse({"access_token": "unused", "token_type": "Bearer", "id_token": signed})

    routes = [
        Route("/.well-known/openid-configuration", metadata),
        Route("/keys", keys),
        Route("/authorize", authorize),
        Route("/token", token, methods=["POST"]),
    ]
    with serving_app(Starlette(routes=routes)) as state.url:
        yield state
