"""Who is calling, and what they may do. Routes take `Db`, and one of `Reader`, `Submitter` or `Publisher`."""

import getpass
import ipaddress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from fusetune.remote.tokens import ROLES, digest
from fusetune.store import Store, Token
from fusetune_server import cookies

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")

_bearer = HTTPBearer(auto_error=False, scheme_name="token", description="A token from `tune token create`.")


@dataclass(frozen=True)
class Caller:
    """A token's name and role. With no tokens in use, the user who started the server, who may do everything."""

    name: str
    role: str
    has_token: bool

    def may(self, role: str) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


def is_loopback(host: str) -> bool:
    """By its spelling alone: asking DNS is what a rebinding attack hopes for."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def unauthorized(message: str) -> HTTPException:
    return HTTPException(401, message, headers={"WWW-Authenticate": "Bearer"})


async def _store(request: Request) -> Store:
    return request.app.state.store


Db = Annotated[Store, Depends(_store)]


def holder(token: Token | None) -> Caller:
    if token is None or token.revoked is not None:
        raise unauthorized("this token is unknown or was revoked")
    return Caller(token.name, token.role, has_token=True)


def identify(
    request: Request, store: Db, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Caller:
    """Once a database has had a token, every caller needs one: a server on loopback may stand behind a proxy."""
    tokens = {token.hash: token for token in store.tokens.all()}
    if not (request.app.state.public or tokens):
        caller = _local_user(request)
    elif bearer is not None:
        caller = holder(tokens.get(digest(bearer.credentials)))
    elif token_digest := cookies.token_hash(request, store):
        caller = holder(tokens.get(token_digest))
    else:
        raise unauthorized("this server needs a token: set FUSETUNE_TOKEN, or send `Authorization: Bearer TOKEN`")
    request.state.caller = caller
    return caller


def _local_user(request: Request) -> Caller:
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if not is_loopback(name) or any(header in request.headers for header in _PROXY_HEADERS):
        raise HTTPException(
            403,
            "without tokens this server answers only direct requests to localhost or a loopback address. "
            "To reach it by another name or through a proxy, make a token with `tune token create`",
        )
    try:
        return Caller(getpass.getuser(), ROLES[-1], has_token=False)
    except (KeyError, OSError):  # a container's user may have no name
        return Caller("local", ROLES[-1], has_token=False)


class _Needs:
    def __init__(self, role: str) -> None:
        self._role = role

    async def __call__(self, caller: Annotated[Caller, Depends(identify)]) -> Caller:
        if not caller.may(self._role):
            raise HTTPException(403, f"this needs the role {self._role}, and {caller.name} has {caller.role}")
        return caller


Reader = Annotated[Caller, Depends(identify)]
Submitter = Annotated[Caller, Depends(_Needs("submit"))]
Publisher = Annotated[Caller, Depends(_Needs("publish"))]
