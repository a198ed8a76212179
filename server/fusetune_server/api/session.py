"""Health, and signing a browser in and out."""

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from fusetune.remote.tokens import digest
from fusetune_server.access import SESSION_SECONDS, Caller, Db, Reader, cookie_name, holder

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
    """Trades a token for a cookie, which lasts 30 days or until the server restarts."""
    token_digest = digest(body.token)
    caller = holder(store, token_digest)
    https = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    key = request.app.state.sessions.begin(token_digest)
    # Lax, so that a link in a chat opens its page. No GET changes anything, and Guards checks where writes come from.
    path = request.scope["root_path"] or "/"
    response.set_cookie(
        cookie_name(request), key, SESSION_SECONDS, path=path, secure=https, httponly=True, samesite="lax"
    )
    return caller


@router.delete("/session", tags=["session"], status_code=204)
async def sign_out(request: Request, response: Response) -> None:
    """Ends the cookie's session."""
    request.app.state.sessions.end(request.cookies.get(cookie_name(request), ""))
    response.delete_cookie(cookie_name(request), path=request.scope["root_path"] or "/")
