"""`Kernel`: describes an operation to the tuner, and is the one way to call it."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from fusetune_core.axes import Axis, dtype_name
from fusetune_core.errors import InputError, unknown
from fusetune_core.space import Space
from fusetune_core.types import TORCH, Config, Device, Environment, Params, Problem
from fusetune_kernels._torch_compat import autocast_off, size_hint
from fusetune_kernels.fingerprint import fingerprint, hash_bytes
from fusetune_kernels.hooks import Hooks
from fusetune_kernels.runtime import generic_operator, inference, operators, shortcuts
from fusetune_kernels.runtime.routes import route

Launch = Callable[..., Any]
Sweep = Mapping[str, Sequence[Any]]  # axis name to values; every combination is a point

REFERENCE = Config("reference")  # what a call runs where no implementation can


@dataclass(frozen=True)
class Implementation:
    """One way to run a kernel.

    `prepare(problem, params, *args)` returns `launch(*args)`, which allocates and returns the outputs: a tensor, or a
    tuple of tensors and Nones. `prepare` may read the arguments' shapes, strides, dtypes and devices, and the values of
    those that are not tensors. Its result is kept for later calls that agree in those, so it must hold no tensor.
    `space` returns None for a problem that this implementation cannot run.
    """

    name: str
    prepare: Callable[..., Launch]
    space: Callable[[Problem, Device], Space | None] = lambda problem, device: Space()
    default: Callable[[Problem, Device], Params] = lambda problem, device: {}
    devices: tuple[str, ...] | None = None  # torch device types; None for all
    compiler: str | None = None  # the package that it needs, whose version is part of the environment
    sources: tuple[Path, ...] = ()  # files that only the devices where it runs depend on

    def runs_on(self, device: Device) -> bool:
        here = self.devices is None or device.kind in self.devices
        return here and (self.compiler is None or compiler_version(self.compiler) is not None)


@dataclass(frozen=True, eq=False)
class Kernel:
    """An operation, described once. `kernel(*args)` runs it with the config that the loaded table gives.

    Its arguments are tensors, None, and values that cannot change, such as numbers and tuples.

    axes: what a sweep varies. `dtype` and `pass` are axes too; without them they are fp32 and forward.
    make_inputs(problem, torch_device): signed random arguments from torch's global generator. It must work on the meta
        device, which is how memory is estimated.
    reference(problem, *args): the outputs in plain PyTorch. It is also called with floating tensors widened to fp64.
    implementations: the first that can run a problem gives its default config.
    bytes, flops: the least that one call must move and compute.
    sources: the files whose code, on every device, decides whether stored timings are stale.
    normalize(point): collapses axes that the pass cannot see, and raises InputError for an impossible point.
    compare(actual, expected): replaces the usual check. It is given each output and the reference's in the problem's
        own dtype, and raises AssertionError.
    mutates: positions of the arguments that a call updates in place. Those arguments count as outputs.
    repeatable: False waives the rule that two runs agree bit for bit.
    presets: this kernel's share of each named sweep.
    from_model(config): the sweeps that a Hugging Face `config.json` implies, over the axes that it fixes.
    added_axes: options that the kernel gained after results were stored. A problem names one only where it differs
        from its default, so stored problems stay the same problems; read it with `problem.axes.get`.
    describe(*args): validates a call, and returns its value on each axis. Without it, the call must have the shapes and
        dtypes that `make_inputs` gives at some point, and its tensors are copied into those layouts if they differ.
    outputs(*args): empty tensors like the outputs, for torch.compile. Without it the reference is traced for them.
    backward(ctx, *grads): the gradients of the arguments, as in `torch.autograd.Function`. It may call this kernel with
        the arguments of its backward pass. Without it the reference is run again and differentiated.
    setup_context(ctx, args, outputs): saves what `backward` needs. Without it, that is each tensor among the arguments.
    hooks: for built-in operations only.
    """

    name: str
    axes: tuple[Axis, ...]
    make_inputs: Callable[[Problem, torch.device], tuple[Any, ...]]
    reference: Callable[..., Any]
    implementations: tuple[Implementation, ...]
    bytes: Callable[[Problem], int]
    flops: Callable[[Problem], int]
    sources: tuple[Path, ...]
    summary: str = ""
    normalize: Callable[[dict[str, Any]], dict[str, Any]] = lambda point: point
    compare: Callable[[torch.Tensor, torch.Tensor], None] | None = None
    mutates: tuple[int, ...] = ()
    repeatable: bool = True
    presets: Mapping[str, Sequence[Sweep]] = field(default_factory=dict)
    from_model: Callable[[Mapping[str, Any]], Sequence[Sweep]] = lambda config: ()
    added_axes: tuple[str, ...] = ()
    describe: Callable[..., Params] | None = None
    outputs: Callable[..., Any] | None = None
    backward: Callable[..., Any] | None = None
    setup_context: Callable[..., None] | None = None
    hooks: Hooks = field(default_factory=Hooks, repr=False)
    built_in: bool = field(init=False, repr=False)
    handle: str = field(init=False, repr=False)  # how a graph names it

    def __post_init__(self) -> None:
        object.__setattr__(self, "built_in", self.hooks.formula is not None)
        object.__setattr__(self, "handle", generic_operator.enrol(self))
        operators.register(self)

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling() or (shortcut := shortcuts.known.get(self)) is None:
            return route(self, args)
        return shortcut.call(self, args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel":
        return self  # like a function: a copy of a model calls the same kernel

    def call_reference(self, *args: Any) -> Any:
        """The call in plain PyTorch, which autograd, torch.func and any tensor subclass can see through."""
        if self.hooks.formula is None:
            with autocast_off():  # as its implementations run
                return self.reference(self.problem_for(*args), *args)
        return self.hooks.formula(*args)

    def problem_for(self, *args: Any) -> Problem:
        """The problem that a call is. While a graph is traced, its sizes may be symbolic."""
        found = inference.describe(self, *args) if self.describe is None else self.describe(*args)
        point = {axis.name: axis.default for axis in self.axes} | dict(found)
        if self.built_in:
            return self.problem_of(point)
        problem = self.problem_of(self.normalize({name: _plain(value) for name, value in point.items()}))
        traced: Any = {name: value for name, value in point.items() if isinstance(value, torch.SymInt | torch.SymFloat)}
        sizes, options = (tuple((k, traced.get(k, v)) for k, v in each) for each in (problem.sizes, problem.options))
        return replace(problem, sizes=sizes, options=options) if traced else problem

    def updated(self, *args: Any) -> list[torch.Tensor]:
        """The tensors that this call updates in place."""
        return [args[at] for at in self.mutates if args[at] is not None]

    def axis(self, name: str) -> Axis:
        for axis in self.axes:
            if axis.name == name:
                return axis
        raise unknown(f"{self.name} axis", name, (axis.name for axis in self.axes))

    def problem(self, point: Params) -> Problem:
        """The problem at one point of a sweep, as the user spelled it. Axes left out take their defaults."""
        given = {name: self.axis(name).parse(value) for name, value in point.items()}
        return self.problem_of(self.normalize({axis.name: axis.default for axis in self.axes} | given))

    def problem_of(self, values: Params) -> Problem:
        """The problem with exactly these values, one for each axis. A real call may have values that no sweep has."""
        implied = [name for name in self.added_axes if name not in values or values[name] == self.axis(name).default]
        rest = [axis for axis in self.axes if axis.name not in ("pass", "dtype", *implied)]
        sizes = {axis.name: values[axis.name] for axis in rest if axis.role == "size"}
        options = {axis.name: values[axis.name] for axis in rest if axis.role != "size"}
        return Problem.of(self.name, values.get("pass", "forward"), values.get("dtype", "fp32"), sizes, options)

    def implementation(self, name: str) -> Implementation:
        for implementation in self.implementations:
            if implementation.name == name:
                return implementation
        raise unknown(f"{self.name} implementation", name, (each.name for each in self.implementations))

    def spaces(self, problem: Problem, device: Device) -> dict[str, Space]:
        """The space of each implementation that can run this problem here, in order of preference."""
        spaces = {each.name: each.space(problem, device) for each in self.implementations if each.runs_on(device)}
        return {name: space for name, space in spaces.items() if space is not None}

    def defaults(self, problem: Problem, device: Device) -> list[Config]:
        """Each usable implementation's default config. The first is the kernel's default."""
        names = self.spaces(problem, device)
        if not names:
            raise InputError(f"no implementation can run {problem} on {device}")
        return [Config.of(name, self.implementation(name).default(problem, device)) for name in names]

    def fallbacks(self, problem: Problem, device: Device) -> list[Config]:
        """What a call tries in turn, after any config from the table."""
        return self.defaults(problem, device) if self.spaces(problem, device) else [REFERENCE]

    def default(self, problem: Problem, device: Device) -> Config:
        return self.defaults(problem, device)[0]

    def baselines(self, problem: Problem, device: Device) -> list[Config]:
        """PyTorch's own candidates."""
        return [Config.of(TORCH, params) for params in self.spaces(problem, device).get(TORCH, ())]

    def accepts(self, problem: Problem, device: Device, config: Config) -> bool:
        space = self.spaces(problem, device).get(config.implementation)
        return space is not None and config.params in space

    def prepare(self, problem: Problem, config: Config, *args: Any) -> Launch:
        if config is REFERENCE:
            return self.call_reference
        return self.implementation(config.implementation).prepare(problem, config.params, *args)

    def environment(self, device: Device) -> Environment:
        """The software behind this device's timings. Other devices' implementations are no part of it."""
        if device.kind not in self._environments:
            here = [each for each in self.implementations if each.runs_on(device)]
            files = [*self.sources, *(path for each in here for path in each.sources)]
            source = fingerprint(files, [self.make_inputs, *(each.default for each in here)])
            compilers = sorted({each.compiler for each in here if each.compiler})
            versions = ", ".join(f"{name} {compiler_version(name)}" for name in compilers)
            self._environments[device.kind] = Environment(source, str(torch.__version__), versions)
        return self._environments[device.kind]

    def changes_since(self, stored: Environment, device: Device) -> str:
        """Why a result from `stored` is stale; empty if it is not."""
        current = self.environment(device)
        if stored.source != current.source and stored.source == self._text_hash:
            stored = replace(stored, source=current.source)
        return stored.changes(current)

    @cached_property
    def _environments(self) -> dict[str, Environment]:
        return {}

    @cached_property
    def _text_hash(self) -> str:
        """What the first tables hold as the source: a hash of the files, comments and all."""
        return hash_bytes(self.sources)


def _plain(value: Any) -> Any:
    """An axis's value as a problem holds it."""
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return value.item() if hasattr(value, "item") else size_hint(value)


@cache
def compiler_version(package: str) -> str | None:
    if importlib.util.find_spec(package) is None:
        return None
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # ROCm and nightly builds ship Triton under other names
        return str(importlib.import_module(package).__version__)
