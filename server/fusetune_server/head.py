"""HEAD, wherever GET works."""

import anyio
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Head:
    """Answers HEAD by running the GET and dropping its body. The scope's `sent_method` keeps what the client asked."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "HEAD":
            await self._app(scope, receive, send)
            return

        async def without_body(message: Message) -> None:
            if message["type"] != "http.response.body":
                await send(message)
            elif not answering.cancel_called:
                await send({"type": "http.response.body"})
                if message.get("more_body"):  # the rest of a download may be a million rows
                    answering.cancel()

        with anyio.CancelScope() as answering:
            await self._app({**scope, "method": "GET", "sent_method": "HEAD"}, receive, without_body)
