"""Health, and signing a browser in and out."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from fusetune.remote.tokens import digest
from fusetune_server import cookies
from fusetune_server.access import Caller, Db, Reader, holder

router = APIRouter()


class Health(BaseModel):
    status: str = "ok"


class SignIn(BaseModel):
    token: str = Field(max_length=200)


@router.get("/health", tags=["health"])
async def health() -> Health:
    """The process is up. Needs no token."""
    return Health()


@router.get("/health/ready", tags=["health"])
def ready(store: Db) -> Health:
    """The database answers too; 503 if it does not. Needs no token."""
    store.ping()
    return Health()


@router.get("/session", tags=["session"])
def whoami(caller: Reader) -> Caller:
    """The caller's name and role."""
    return caller


@router.post("/session", tags=["session"])
def sign_in(body: SignIn, request: Request, response: Response, store: Db) -> Caller:
    """Trades a token for a cookie, which lasts 30 days or until the token is revoked."""
    token_digest = digest(body.token)
    caller = holder(store.tokens.find(token_digest))
    cookies.sign_in(request, response, store, token_digest)
    return caller


@router.delete("/session", tags=["session"], status_code=204)
def sign_out(request: Request, response: Response, store: Db) -> None:
    """Ends the cookie's sign-in."""
    cookies.sign_out(request, response, store)
