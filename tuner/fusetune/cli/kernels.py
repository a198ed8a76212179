"""`tune kernels`: what can be tuned, and over which axes."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fusetune.cli.common import Json, print_json, print_table, say
from fusetune_core.types import spell

if TYPE_CHECKING:
    from fusetune_kernels.kernel import Kernel


def register(app: typer.Typer) -> None:
    app.command()(kernels)


def kernels(
    name: Annotated[
        str | None, typer.Argument(metavar="[KERNEL]", help="Only this one: a name or FILE.py:NAME.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the kernels, with their axes, implementations and presets."""
    from fusetune.plan.grids import locate
    from fusetune.plan.request import installed

    notes: list[str] = []
    found = [each.kernel for each in ([locate(name)] if name else installed(notes))]
    for note in notes:
        say(note, err=True)
    if as_json:
        print_json([_describe(kernel) for kernel in found])
        return
    for kernel in found:
        say(": ".join(filter(None, (kernel.name, kernel.summary))))
        say(f"Implementations: {', '.join(each.name for each in kernel.implementations)}")
        say(f"Presets: {', '.join(kernel.presets) or 'none'}")
        rows = [
            (
                f"--{axis.name.replace('_', '-')}",
                axis.role,
                spell(axis.default),
                ",".join(map(spell, axis.choices)),
                axis.help,
            )
            for axis in kernel.axes
        ]
        print_table(("flag", "role", "default", "choices", "meaning"), rows)


def _describe(kernel: "Kernel") -> dict[str, Any]:
    return {
        "name": kernel.name,
        "summary": kernel.summary,
        "implementations": [each.name for each in kernel.implementations],
        "presets": list(kernel.presets),
        "axes": [axis.to_json() for axis in kernel.axes],
    }
