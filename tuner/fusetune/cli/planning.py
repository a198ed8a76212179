"""The arguments of every command that takes a spec. Axis flags depend on the kernel, so they arrive as plain words."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fusetune.cli.common import say

if TYPE_CHECKING:
    from fusetune.plan import Plan
    from fusetune.plan.inputs import Recorded
    from fusetune.plan.trust import Trust
    from fusetune_kernels.external.adopted.recorded import Choices

ANY_FLAG = {"ignore_unknown_options": True}  # the command's context_settings

AXES_HELP = """\b
Every axis is a flag that takes a list; `tune kernels` shows them all:
  --dtype bf16,fp16          --pass forward,backward
  --seq-len 2048,4096        --batch 2
  --heads 64                 --head-dim 128,256
  --rotary-fraction 0.5,1    --transpose none,0-1,2-3
A flag replaces that axis in a preset, spec or model, and filters a recording."""

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SPEC",
        help="A preset such as demo, a kernel, FILE.py:NAME, a YAML or TOML spec, or a recorded shapes.jsonl.",
        show_default=False,
    ),
]
Kernels = Annotated[
    list[str] | None,
    typer.Option(
        "--kernel", metavar="NAMES", help="Kernels, by name or as FILE.py:NAME. With a SPEC, keep only these."
    ),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="MODEL", help="Tune the calls of a Hugging Face model: a folder, config.json or hub name."
    ),
]
Expand = Annotated[
    bool, typer.Option("--expand", help="For a library's kernels, also try warps and stages beyond its own list.")
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="ARGUMENTS", help="Tensors that configs need not agree on, as NAME or KERNEL:NAME."),
]
Include = Annotated[
    list[str] | None,
    typer.Option(metavar="ARGUMENTS", help="Tensors that configs must agree on, even if they look like scratch."),
]
Trusted = Annotated[
    list[str] | None,
    typer.Option(
        "--trust", metavar="NAMES", help="Packages and FILE.py that the launches in a server's list may import."
    ),
]


def kernel_references(kernels: list[str] | None) -> list[str]:
    return [name.strip() for listed in kernels or () for name in listed.split(",") if name.strip()]


def plan_from(context: typer.Context, words: list[str] | None, kernels: list[str] | None, model: str | None) -> "Plan":
    """The plan that the command line asks for. Its notes are printed."""
    from fusetune.plan.inputs import Recorded, read_input, refuse_huge_grid
    from fusetune.plan.parsing import parse_words

    spec, axes = parse_words(words or ())
    references = kernel_references(kernels)
    given = read_input(spec, model)
    refuse_huge_grid(given, axes, references)

    from fusetune.plan.request import make_plan  # loads torch

    named = [given.path] if given else []
    if isinstance(given, Recorded) and given.untrusted:
        given = _trusted(context, given)
    options, choices = options_of(context), choices_of(context)
    plan = make_plan(spec, kernels=references, axes=axes, model=model, options=options, given=given, choices=choices)
    for note in plan.notes:
        say(note, err=True)
    return replace(plan, inputs=[*named, *plan.inputs])


def _trusted(context: typer.Context, given: "Recorded") -> "Recorded":
    from fusetune.plan.inputs import read_recorded
    from fusetune.plan.trust import write_trusted

    if "trust" not in context.params:
        return given
    notes = write_trusted(given.path, copy := scratch_folder(context) / given.path.name, trust_of(context))
    trusted = read_recorded(copy)
    return replace(trusted, notes=notes + trusted.notes)


def options_of(context: typer.Context) -> list[str]:
    return [name for param in context.command.params for name in param.opts if name.startswith("--")]


def choices_of(context: typer.Context) -> "Choices":
    from fusetune_kernels.external.adopted.recorded import Choices

    lists = (tuple(kernel_references(context.params.get(name))) for name in ("exclude", "include"))
    return Choices(context.params.get("expand", False), *lists)


def trust_of(context: typer.Context) -> "Trust":
    from fusetune.plan.trust import Trust

    return Trust(kernel_references(context.params["trust"]))


def scratch_folder(context: typer.Context) -> Path:
    """A new folder, which is removed when the command ends."""
    return Path(context.with_resource(tempfile.TemporaryDirectory(prefix="fusetune-")))
