"""The `tune` or `fusetune` command. A command's module has `register(app)`, and imports what is slow only when run."""

import atexit
import gc
import importlib
import pkgutil
import sys
from typing import Annotated

import typer

from fusetune import __version__
from fusetune.cli.commands import Commands
from fusetune.cli.common import say
from fusetune.cli.program import program_name
from fusetune.cli.streams import print_in_any_locale
from fusetune_core.errors import FusetuneError, InputError


def _print_version(asked: bool) -> None:
    if asked:
        say(f"{'tune (fusetune)' if program_name() == 'tune' else 'fusetune'} {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def build() -> typer.Typer:
    app = typer.Typer(
        cls=Commands,
        help="Measure fused kernels, pick the fastest correct configs, and export them for your jobs.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for module in pkgutil.iter_modules(__path__):
        if register := getattr(importlib.import_module(f"{__name__}.{module.name}"), "register", None):
            register(app)
    return app


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # its bindings print whatever was not freed as a leak
        gc.freeze()


def main() -> None:
    """Exit status: 0 done, 1 a check failed, 2 bad input, 130 interrupted."""
    # Commands load many long-lived objects, which the collector would walk again and again, and once more at exit.
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)
    print_in_any_locale()
    try:
        build()(prog_name=program_name())
    except FusetuneError as error:
        say(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
