"""Names an autotuned kernel, a launch's problem and a config, alike in every process and without importing anything."""

import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from fusetune_core.axes import dtype_name
from fusetune_core.types import Config, Environment, Problem, Scalar
from fusetune_kernels.external.configs import UNSET, keywords_of, scalar_of
from fusetune_kernels.fingerprint import fingerprint
from fusetune_kernels.kernel import compiler_version

LISTED, EXPANDED = "triton", "expanded"  # the implementations: the library's own configs, and those of --expand
LAUNCH_OPTIONS = ("num_warps", "num_stages")  # what --expand varies, and the interpreter ignores
_RESERVED = ("pass", "dtype", "dtypes", "strided", "footprint", *(f"dim{axis}" for axis in range(64)))


class Home(NamedTuple):
    """Where another process finds a kernel: an attribute of a module, which may have been the job's script."""

    module: str
    attribute: str
    file: str
    script: bool

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}"


def wrappers(kernel: Any) -> Iterator[Any]:
    """A kernel and what it wraps, outermost first: heuristics, the autotuner, and last the compiled function."""
    while any(kind.__name__ == "KernelInterface" for kind in type(kernel).__mro__):
        yield kernel
        kernel = vars(kernel).get("fn")


def home_of(tuner: Any) -> Home | None:
    """One function may be wrapped by two tuners, so it is the attribute that holds this tuner that names it."""
    function = list(wrappers(tuner))[-1].fn
    modules = [each for each in list(sys.modules.values()) if isinstance(each, ModuleType)]
    own = [each for each in modules if vars(each) is function.__globals__]
    for group in (own, modules):
        homes = [home for module in group for home in _homes(module, tuner)]
        if homes:
            return min(homes, key=lambda home: (home.attribute != function.__name__, home.script, home.name))
    return None


def _homes(module: ModuleType, tuner: Any) -> Iterator[Home]:
    names = vars(module).copy()
    if isinstance(file := names.get("__file__"), str):
        script, spec = names.get("__name__") in ("__main__", "__mp_main__"), names.get("__spec__")
        for attribute, value in names.items():
            if any(each is tuner for each in wrappers(value)):
                yield Home(spec.name if spec else Path(file).stem, attribute, str(Path(file).absolute()), script)


def environment_of(tuner: Any) -> Environment:
    """The source counts with its decorators, and with whatever it uses from its own package."""
    return Environment(fingerprint((), [tuner.base_fn]), str(torch.__version__), f"triton {compiler_version('triton')}")


def constants_of(tuner: Any) -> set[str]:
    parameters = inspect.signature(tuner.base_fn).parameters.items()
    return {name for name, parameter in parameters if "constexpr" in str(parameter.annotation)}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Triton also takes tuples, tensor descriptors and reinterpreted tensors."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, tuple):
        return [t for each in value for t in tensors_in(each)]
    return [base] if isinstance(base := getattr(value, "base", None), torch.Tensor) else []


def main_tensor(values: Mapping[str, Any]) -> torch.Tensor | None:
    """The first floating tensor, or failing that the first."""
    tensors = [t for value in values.values() for t in tensors_in(value)]
    return next((t for t in tensors if t.is_floating_point()), tensors[0] if tensors else None)


def arguments_of(tuner: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The kernel's arguments that a launch gives, in the order of its signature."""
    given = {**dict(zip(tuner.arg_names, args, strict=False)), **keywords}
    return {name: given[name] for name in tuner.arg_names if name in given}


def problem_of(name: str, tuner: Any, values: Mapping[str, Any]) -> Problem:
    """A library's key often leaves out the lengths, so the sizes come from the tensors too.

    Sizes: the main tensor's, the key's run-time integers, and `footprint`, which is all the tensors' elements over the
    main one's. Options: the constants, the rest of the key, each tensor's dtype, and which tensors are not contiguous.
    """
    main, constants = main_tensor(values), constants_of(tuner)
    assert main is not None
    footprint = sum(t.numel() for value in values.values() for t in tensors_in(value)) / max(main.numel(), 1)
    sizes: dict[str, Any] = {f"dim{axis}": size for axis, size in enumerate(main.shape)}
    sizes["footprint"] = float(f"{footprint:.3g}")
    options: dict[str, Any] = {}
    dtypes, strided = [], []
    for argument, value in values.items():
        value, axis = getattr(value, "value", value), argument.lower()  # tl.constexpr and enums
        while axis in _RESERVED or axis in sizes or axis in options:
            axis += "_"
        if tensors := tensors_in(value):
            dtypes += [dtype_name(t.dtype) for t in tensors]
            strided += [argument] * (not all(t.is_contiguous() for t in tensors))
        elif argument in constants or argument in tuner.keys:
            size = argument not in constants and type(value) is int and 0 <= value < 2**63
            (sizes if size else options)[axis] = value if size else _option(value)
        elif value is None:
            dtypes.append("none")
    options |= {"dtypes": "/".join(dtypes), "strided": "/".join(strided) or "none"}
    return Problem.of(name, "forward", dtype_name(main.dtype), sizes, options)


def _option(value: Any) -> Scalar:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return "none" if value is None else scalar_of(value)


def params_of(config: Any) -> Config:
    """A `triton.Config` as a table names it."""
    return Config.of(LISTED, {name: scalar_of(value) for name, value in keywords_of(config).items()})


def as_listed(config: Config) -> Config:
    """A stored config in the terms of `params_of`. In a space, every config has every parameter."""
    return Config(LISTED, tuple(pair for pair in config.values if pair[1] != UNSET))


def setting_of(config: Config) -> tuple[tuple[str, Scalar], ...]:
    """A config apart from its warps and stages."""
    return tuple(pair for pair in as_listed(config).values if pair[0] not in LAUNCH_OPTIONS)
