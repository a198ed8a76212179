"""`tune serve`."""

from typing import Annotated

import typer

from fusetune.cli.common import DEFAULT_DB, Db, say


def register(app: typer.Typer) -> None:
    @app.command()
    def serve(
        db: Db = DEFAULT_DB,
        host: Annotated[str, typer.Option(help="Address to listen on. Any but loopback needs tokens.")] = "127.0.0.1",
        port: Annotated[int, typer.Option(min=0, max=65535, help="Port to listen on; 0 takes a free one.")] = 8000,
        root_path: Annotated[
            str,
            typer.Option(
                envvar="FUSETUNE_ROOT_PATH",
                metavar="PATH",
                help="The prefix that a proxy serves it under, such as /team/tuning. The proxy may strip it or not.",
            ),
        ] = "",
    ) -> None:
        """Serve the dashboard and the JSON API."""
        from fusetune_server.serving import serve

        serve(db, host, port, announce=lambda line: say(line, verbatim=True), root_path=root_path)
