"""A recording's autotuned kernels as `Kernel`s, so that they are searched, stored and exported like any other."""

import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any
from urllib.parse import parse_qs, urlencode

from fusetune_core.axes import Axis
from fusetune_core.errors import InputError, unknown
from fusetune_core.listed import Listed
from fusetune_core.shapes import RECORDED, read_recording
from fusetune_core.space import Space
from fusetune_core.types import AUTOTUNE, Config, Device, Environment, Params, Problem
from fusetune_kernels.external.adopted import naming
from fusetune_kernels.external.adopted.replay import Replay
from fusetune_kernels.external.configs import UNSET
from fusetune_kernels.kernel import Implementation, Kernel

WARPS, STAGES = (1, 2, 4, 8, 16), (1, 2, 3, 4, 5)


@dataclass(frozen=True)
class Choices:
    """What the user asks of an audit and a sweep. An argument is named alone, or as KERNEL:ARGUMENT."""

    expand: bool = False
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class RecordedKernel(Kernel):
    """Its arguments are a launch's tensors. It has no reference: the tuner's audit has the configs check each other."""

    launches: Mapping[Problem, Sequence[Replay]] = field(default_factory=dict)  # the first of each is the one timed
    choices: Choices = Choices()

    def environment(self, device: Device) -> Environment:
        if "any" not in self._environments:
            self._environments["any"] = naming.environment_of(next(iter(self.launches.values()))[0].tuner)
        return self._environments["any"]

    def default(self, problem: Problem, device: Device) -> Config:
        """The baseline is what a job gets today, which is not the first config."""
        return Config(AUTOTUNE)

    def chosen(self, listed: Sequence[str]) -> set[str]:
        """The arguments of this kernel that a list of the user's names."""
        pairs = (each.rpartition(":") for each in listed)
        return {argument for kernel, _, argument in pairs if f".{self.name}".endswith(f".{kernel}") or not kernel}


def reference_to(path: str | os.PathLike[str], name: str, choices: Choices) -> str:
    """The text by which any process finds one kernel of a recording."""
    fields = {"file": os.fsencode(os.path.abspath(path)), "kernel": name, **vars(choices)}
    return RECORDED + urlencode(fields, doseq=True)


def from_reference(reference: str) -> RecordedKernel:
    fields = parse_qs(reference.removeprefix(RECORDED), errors="surrogateescape")
    choices = Choices(fields["expand"] == ["True"], *(tuple(fields.get(name, ())) for name in ("exclude", "include")))
    kernels = recorded_kernels(fields["file"][0], choices)
    if (name := fields["kernel"][0]) not in kernels:
        raise unknown(f"kernel in {fields['file'][0]}:", name, kernels)
    return kernels[name]


def recorded_kernels(path: str, choices: Choices) -> dict[str, RecordedKernel]:
    """Those that have a launch to repeat. Nothing is imported until one is run, or asked for its environment."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return _read(path, choices, status.st_size, status.st_mtime_ns)


@lru_cache(4)
def _read(path: str, choices: Choices, *version: int) -> dict[str, RecordedKernel]:
    with warnings.catch_warnings(action="ignore"):  # the command that named the file has told of any torn line
        recording = read_recording(path)
    by_name: dict[str, dict[Problem, list[Replay]]] = {}
    for problem, launches in recording.launches.items():
        try:
            by_name.setdefault(problem.kernel, {})[problem] = replays = [Replay(each) for each in launches]
            if not all(replay.configs and replay.names for replay in replays):
                raise ValueError("it has no config or no tensor")
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise InputError(f"{path}: the launch of {problem} is damaged: {type(error).__name__}: {error}") from None
    kernels = {name: _kernel(name, launches, choices) for name, launches in by_name.items()}
    for given in (*choices.exclude, *choices.include):
        names = [
            (kernel, replay.names)
            for kernel in kernels.values()
            for each in kernel.launches.values()
            for replay in each
        ]
        if not any(kernel.chosen([given]) & set(arguments) for kernel, arguments in names):
            raise unknown("tensor argument", given, sorted({name for _, arguments in names for name in arguments}))
    return kernels


def _kernel(name: str, launches: Mapping[Problem, Sequence[Replay]], choices: Choices) -> RecordedKernel:
    def listed(problem: Problem) -> list[Config]:
        return list(launches[problem][0].configs)

    def implementation(kind: str, configs: Any) -> Implementation:
        def prepare(problem: Problem, params: Params, *tensors: Any) -> Any:
            return launches[problem][0].bind(Config.of(kind, params), tensors)

        def default(problem: Problem, device: Device) -> Params:
            return padded(configs(problem))[0]

        return Implementation(
            kind, prepare, lambda problem, device: _space(configs(problem)), default, compiler="triton"
        )

    implementations = [implementation(naming.LISTED, listed)]
    if choices.expand:
        implementations.append(implementation(naming.EXPANDED, lambda problem: _expansions(listed(problem))))
    return RecordedKernel(
        name=name,
        axes=_axes(list(launches)),
        make_inputs=lambda problem, device: launches[problem][0].tensors(device),
        reference=partial(_no_reference, name),
        implementations=tuple(implementations),
        bytes=lambda problem: launches[problem][0].bytes,
        flops=lambda problem: 0,
        sources=(),
        repeatable=False,  # the audit has judged that, for the arguments that can be compared
        launches=launches,
        choices=choices,
    )


def _no_reference(name: str, *args: Any) -> None:
    raise InputError(f"{name} has no reference")


def padded(configs: Sequence[Config]) -> list[dict[str, Any]]:
    """The configs' parameters as a space holds them: each has every name."""
    unset = dict.fromkeys(sorted({name for config in configs for name in config.params}), UNSET)
    return [unset | config.params for config in configs]


def _space(configs: Sequence[Config]) -> Space | None:
    rows = padded(configs)
    return Listed.of(list(rows[0]), (tuple(row.values()) for row in rows)) if rows else None


def _expansions(listed: Sequence[Config]) -> list[Config]:
    settings, known = dict.fromkeys(map(naming.setting_of, listed)), set(listed)
    grid = itertools.product(settings, WARPS, STAGES)
    configs = (Config.of(naming.LISTED, dict(each, num_warps=warps, num_stages=stages)) for each, warps, stages in grid)
    return [config for config in configs if config not in known]


def _axes(problems: Sequence[Problem]) -> tuple[Axis, ...]:
    """Each takes its default from the first problem that has it."""
    axes = {"dtype": Axis("dtype", problems[0].dtype, "option", tuple(dict.fromkeys(p.dtype for p in problems)))}
    for problem in problems:
        for name, size in problem.sizes:
            axes.setdefault(name, Axis(name, float(size) if name == "footprint" else size))
        for name, value in problem.options:
            axes.setdefault(name, Axis(name, value, "option"))
    return tuple(axes.values())
