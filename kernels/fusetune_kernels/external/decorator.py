"""`@fk.autotune`: describes a user's Triton kernel or plain function to the tuner."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fusetune_core.axes import Axis
from fusetune_core.errors import InputError, unknown
from fusetune_core.space import Space
from fusetune_core.types import TORCH, Device, Params, Problem, Scalar
from fusetune_kernels.external.configs import Configs
from fusetune_kernels.external.problems import Key, Problems, torch_dtype
from fusetune_kernels.external.tuned import Tuned
from fusetune_kernels.kernel import Implementation, Kernel


def autotune(
    configs: Space | Sequence[Any],
    key: Key,
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., None] | None = None,
    post_hook: Callable[..., None] | None = None,
    *,
    axes: Mapping[str, Scalar] | Sequence[Axis],
    make_inputs: Callable[..., Any],
    reference: Callable[..., Any],
    call: Callable[..., Any] | None = None,
    default: Any = None,
    flops: Callable[..., int] | None = None,
    compare: Callable[[torch.Tensor, torch.Tensor], None] | None = None,
    mutates: Sequence[int] | None = None,
    repeatable: bool | None = None,
    name: str | None = None,
    sources: Iterable[str | os.PathLike[str]] = (),
    warmup: int | None = None,
    rep: int | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Any], Tuned]:
    """Takes the place of `@triton.autotune`, or decorates a plain function whose keywords are to be tuned.

    A call never times anything: it takes its config from the loaded table, or else `default` (the first config).

    configs: a list of `triton.Config` or dicts, or an `fk.Space`.
    key: the arguments that tell problems apart, or a function of the call's arguments that returns them by name.
    prune_configs_by: `early_config_prune` is obeyed. The search does the work of `perf_model` and `top_k`.
    reset_to_zero, restore_value: arguments that the kernel updates. One with the name of a parameter of `call`, with
        or without `_ptr`, is made afresh for each trial; `mutates` gives their positions instead.
    pre_hook, post_hook, warmup, rep, use_cuda_graph, do_bench, cache_results: accepted and unused. They control
        Triton's own timing. A `triton.Config`'s `pre_hook` does run, before each launch.
    axes: a default for each name in the key, and for `dtype`.
    make_inputs(**axes, dtype, device): signed random arguments for `call` and `reference`.
    call: the function that allocates the outputs and launches this kernel. A plain function is its own.
    flops(**axes), compare, repeatable, sources: as in `fk.Kernel`. The defining file is always a source, and
        `reset_to_zero` waives repeatability, since it goes with atomic sums.
    """

    def decorate(fn: Any) -> Tuned:
        triton = hasattr(fn, "arg_names") and hasattr(fn, "run")
        plain = _plain_function(fn)
        if triton and call is None:
            raise InputError("a Triton kernel needs `call`: the function that allocates its outputs and launches it")
        signature = inspect.signature(plain)
        listed = Configs("triton" if triton else "function", configs, default)
        prune = (prune_configs_by or {}).get("early_config_prune")
        if prune and not listed.listed:
            raise InputError("early_config_prune needs a list of configs: give an fk.Space a constraint instead")
        updated = [*(reset_to_zero or ()), *(restore_value or ())]
        for argument in updated:
            if argument not in signature.parameters:
                raise unknown("argument", argument, signature.parameters)
        problems = Problems(signature, key, axes, _from_heuristics(fn))
        names = list(signature.parameters)
        updates = [*updated, *(names[at] for at in mutates or () if call is None and at < len(names))]
        tuned = Tuned(fn, names, listed, problems, prune, None if call else reference, updates)
        functools.update_wrapper(tuned, plain, updated=())

        @functools.wraps(make_inputs, updated=())
        def inputs(problem: Problem, device: torch.device) -> tuple[Any, ...]:
            made = make_inputs(**problems.named(problem), dtype=torch_dtype(problem.dtype), device=device)
            return tuple(made) if isinstance(made, tuple | list) else (made,)

        def count_bytes(problem: Problem) -> int:
            given, outputs = inputs(problem, torch.device("meta")), None
            with contextlib.suppress(Exception):  # a reference that needs values leaves its outputs uncounted
                outputs = reference(*given)
            tensors = (*given, *(outputs if isinstance(outputs, tuple | list) else (outputs,)))
            return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))

        own = Implementation(
            listed.default.implementation,
            functools.partial(tuned.prepare, call or tuned),
            lambda problem, device: listed.space,
            functools.partial(_constant, listed.default.params),
            devices=("cuda",) if triton else None,
            compiler="triton" if triton else "numba" if hasattr(fn, "py_func") else None,
        )
        file = Path(plain.__code__.co_filename).absolute()
        description = Kernel(
            name=name or plain.__name__,
            axes=problems.axes,
            make_inputs=inputs,
            reference=functools.wraps(reference, updated=())(lambda problem, *args: reference(*args)),
            implementations=(own,) if call else (own, Implementation(TORCH, lambda *_: reference)),
            bytes=count_bytes,
            flops=lambda problem: int(flops(**problems.named(problem))) if flops else 0,
            sources=(*[file] * file.is_file(), *(file.parent / source for source in sources)),
            summary=(inspect.getdoc(plain) or "").partition("\n")[0],
            compare=compare,
            mutates=_positions(updated, call or plain) if mutates is None else tuple(mutates),
            repeatable=not reset_to_zero if repeatable is None else repeatable,
        )
        tuned.attach(description)
        return tuned

    return decorate


def _constant(params: Params, problem: Problem, device: Device) -> Params:
    return params


def _plain_function(fn: Any) -> Any:
    """The Python function inside Triton's, Numba's or any well-mannered wrapper."""
    while not inspect.isfunction(fn):
        if hasattr(fn, "configs"):
            raise InputError("@fk.autotune takes the place of @triton.autotune: remove that")
        inner = getattr(fn, "fn", None) or getattr(fn, "__wrapped__", None)
        if inner is None:
            raise InputError(f"@fk.autotune decorates a Triton kernel or a function, not {fn!r:.50}")
        fn = inner
    return inspect.unwrap(fn)


def _from_heuristics(fn: Any) -> set[str]:
    """The arguments that `@triton.heuristics` fills in below the decorator."""
    return {*getattr(fn, "values", ()), *_from_heuristics(fn.fn)} if hasattr(fn, "fn") else set()


def _positions(arguments: Sequence[str], call: Callable[..., Any]) -> tuple[int, ...]:
    def bare(name: str) -> str:
        return name.lower().removesuffix("_ptr")

    wanted = set(map(bare, arguments))
    return tuple(
        i for i, name in enumerate(inspect.signature(call).parameters if wanted else ()) if bare(name) in wanted
    )
