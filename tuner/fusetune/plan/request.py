"""Decides what a spec, a model and the flags together ask for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fusetune.plan.documents import Document
from fusetune.plan.grids import Found, Grid, check_flags, expand, flag_values, locate, names_file
from fusetune.plan.inputs import Input, ModelConfig, Recorded, read_input
from fusetune.plan.jobs import Job, Plan, check_size
from fusetune.plan.models import OF_THE_MODEL, Untraceable, model_calls, model_grids
from fusetune.plan.presets import presets_of
from fusetune.plan.recorded import plan_recorded
from fusetune.plan.specs import Spec, read_spec
from fusetune_core.errors import InputError, unknown
from fusetune_kernels.external.adopted.recorded import Choices, recorded_kernels, reference_to
from fusetune_kernels.registry import BUILT_IN, kernel_names


def make_plan(
    spec: str | None = None,
    *,
    kernels: Sequence[str] = (),
    axes: Mapping[str, Sequence[str]] | None = None,
    model: str | None = None,
    options: Sequence[str] = (),
    given: Input | None = None,
    choices: Choices | None = None,
) -> Plan:
    """The plan for a preset, a kernel, a spec file, a recording or a model's config.

    `kernels` keeps only those, and each of `axes` replaces that axis wherever a kernel has it. `options` are the
    caller's other flags, to suggest for a misspelled one. `given` is the file's content, if it was read already.
    """
    flags = axes or {}
    given = given or read_input(spec, model)
    if isinstance(given, Recorded):
        return _recorded(given, kernels, flags, options, choices or Choices())
    if choices not in (None, Choices()):
        raise InputError("--expand, --exclude and --include are for a recording of @triton.autotune launches")
    chosen = [locate(reference) for reference in kernels]
    notes: list[str] = []
    if isinstance(given, ModelConfig):
        try:
            return _traced(given, chosen, flags, options)
        except Untraceable as reason:
            notes.append(f"These problems are a guess from the names in the config, since {reason}.")
        read = Spec(model_grids(given, chosen or installed(notes), "seq_len" in flags))
    elif isinstance(given, Document):
        read = read_spec(given)
    elif spec is None:
        if not chosen:
            names = ", ".join(presets_of(installed(notes)))
            raise InputError(f"say what to tune: a preset ({names}), a spec file, a recording, --kernel or --model")
        read = Spec([Grid(found) for found in chosen])
    else:
        read = Spec(_named(spec, chosen, notes))
    grids = _only(read.grids, chosen, spec or str(model))
    check_flags([grid.found.kernel for grid in grids], flags, options)
    jobs = expand([grid.overridden(flags) for grid in grids])
    inputs = _inputs(given, [*chosen, *(grid.found for grid in read.grids)])
    return Plan(jobs, notes, strategy=read.strategy, seed=read.seed, budget=read.budget, inputs=inputs)


def _traced(
    given: ModelConfig, chosen: Sequence[Found], flags: Mapping[str, Sequence[str]], options: Sequence[str]
) -> Plan:
    """Flags that do not say how the model is called replace that axis, as they do in a spec."""
    notes: list[str] = []
    kernels = {found.kernel.name: found for found in chosen or installed(notes)}
    others = {name: values for name, values in flags.items() if name not in OF_THE_MODEL}
    check_flags([found.kernel for found in kernels.values()], others, options)
    calls, jobs = model_calls(given, flags), []
    for problem in (problem for problem in calls if problem.kernel in kernels):
        found = kernels[problem.kernel]
        grid = Grid(found, {name: [value] for name, value in problem.axes.items()}).overridden(others)
        changed = flag_values(found.kernel, others)
        jobs += [Job(found.reference, each) for each in (grid.problems() if changed else [problem])]
    # A kernel of the user's own is not in the patched model, but may know its shapes from the config.
    own = [
        found
        for name, found in kernels.items()
        if name not in BUILT_IN and found.kernel.from_model(given.language_config)
    ]
    jobs += expand([grid.overridden(flags) for grid in model_grids(given, own, "seq_len" in flags)]) if own else []
    if not jobs:
        raise Untraceable(f"the patched model makes no call to {' or '.join(kernels) if chosen else 'our kernels'}")
    check_size(len(jobs))
    return Plan(list(dict.fromkeys(jobs)), notes, inputs=_inputs(given, list(kernels.values())))


def _inputs(given: Input | None, kernels: Sequence[Found]) -> list[Path]:
    distinct = {found.reference: found for found in kernels}.values()
    return [*([given.path] if given else []), *(file for found in distinct for file in found.files)]


def installed(notes: list[str]) -> list[Found]:
    """Every kernel that loads. One package's broken kernel gets a note, and does not stop the others."""
    kernels = []
    for name in kernel_names():
        try:
            kernels.append(locate(name))
        except InputError as error:
            notes.append(f"Left out the kernel {name}: {error}")
    return kernels


def _named(spec: str, chosen: Sequence[Found], notes: list[str]) -> list[Grid]:
    if names_file(spec):
        return [Grid(locate(spec))]
    names = kernel_names()
    if spec in names or spec.strip().lower().replace("-", "_") in names:
        return [Grid(locate(spec))]
    presets = presets_of({found.kernel.name: found for found in (*installed(notes), *chosen)}.values())
    for name, grids in presets.items():
        if name.lower().replace("_", "-") == spec.strip().lower().replace("_", "-"):
            return grids
    if os.path.isfile(spec) or Path(spec).suffix:
        raise InputError(
            f"cannot tell what {spec!r:.200} is: a spec ends in .yaml, .yml or .toml, a recording in .jsonl, "
            "and a model's config.json goes after --model"
        )
    raise unknown("preset or kernel", spec, [*presets, *names])


def _only(grids: list[Grid], chosen: Sequence[Found], source: str) -> list[Grid]:
    held = dict.fromkeys(grid.found.kernel.name for grid in grids)
    wanted = {found.kernel.name for found in chosen}
    if missing := wanted - held.keys():
        raise InputError(f"{source} has no sweep of {min(missing)}. It has: {', '.join(held)}")
    return [grid for grid in grids if not wanted or grid.found.kernel.name in wanted]


def adopted_kernels(given: Recorded, choices: Choices, names: Sequence[str] = ()) -> list[Found]:
    """A recording's autotuned kernels. Each of `names` keeps those whose dotted name ends with it."""
    kernels = recorded_kernels(os.path.abspath(given.path), choices)
    for name in names:
        if not any(ends_with(each, name) for each in kernels):
            raise unknown(f"kernel in {given.path}:", name, [each.rpartition(".")[2] for each in kernels])
    kept = [each for each in kernels if not names or any(ends_with(each, name) for name in names)]
    return [Found(reference_to(given.path, name, choices), kernels[name]) for name in kept]


def ends_with(dotted: str, name: str) -> bool:
    return f".{dotted}".endswith(f".{name}")


def _recorded(
    given: Recorded, names: Sequence[str], flags: Mapping[str, Sequence[str]], options: Sequence[str], choices: Choices
) -> Plan:
    notes, adopted = list(given.notes), adopted_kernels(given, choices)
    kernels = [] if names else [*installed(notes), *adopted]
    for name in names:
        kernels += [found for found in adopted if ends_with(found.kernel.name, name)] or [locate(name)]
    check_flags([found.kernel for found in kernels], flags, options)
    plan = plan_recorded(given.calls, kernels, flags, chosen=bool(names), notes=notes)
    return replace(plan, inputs=_inputs(given, kernels))
