"""Replaces `Autotuner.run`, so that every `@triton.autotune` launch takes its config from the loaded table."""

import copy
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch.compiler import is_compiling

from fusetune_core.errors import FusetuneError, InputError, unknown
from fusetune_core.startup import ON_MISS, hook_children, miss_rule
from fusetune_core.types import AUTOTUNE, Config, Device, Environment, Problem
from fusetune_kernels._torch_compat import deterministic, untraced
from fusetune_kernels.external.adopted import naming
from fusetune_kernels.external.adopted.capture import Capture
from fusetune_kernels.external.adopted.configs import Args, Keywords, expanded, is_interpreted, launcher, pruned
from fusetune_kernels.kernel import Kernel, Launch
from fusetune_kernels.runtime import dispatch, record, tables
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.tracing import observers

Tensor = torch.Tensor

_TRITONS = Config(AUTOTUNE)
_NUMBERS = (int, float, bool)
_MAX_LISTS = 64  # a library may give a tuner another list of configs for each call


@dataclass(frozen=True, eq=False)
class _Adopted(Kernel):
    """A tuner as dispatch sees it. It takes a launch's main tensor, its positional arguments and its keywords."""

    tuner: Any = None
    triton_run: Any = None
    telling: frozenset[str] = frozenset()  # the arguments whose values are part of the problem
    lists: list[Any] = field(default_factory=list)
    capture: Any = None
    call: Any = field(default_factory=threading.local)  # the launch that this thread is choosing for

    def problem_for(self, *given: Any) -> Problem:
        _, args, keywords = given
        self.call.listed = pruned(self.tuner, args, keywords)
        self.call.launch = args, keywords
        return naming.problem_of(self.name, self.tuner, naming.arguments_of(self.tuner, args, keywords))

    def environment(self, device: Device) -> Environment:
        if "any" not in self._environments:
            self._environments["any"] = naming.environment_of(self.tuner)
        return self._environments["any"]

    def updated(self, *given: Any) -> list[Tensor]:
        return []  # a config that fails does so before it is launched

    def fallbacks(self, problem: Problem, device: Device) -> list[Config]:
        only_one, on_miss = len(self.call.listed) == 1, miss_rule()
        takes_first = only_one or on_miss == "first" or (on_miss == "tune" and is_interpreted(self.tuner))
        return list(self.call.listed) if takes_first else [_TRITONS]

    def accepts(self, problem: Problem, device: Device, config: Config) -> bool:
        return self._live(config) is not None

    def _live(self, config: Config) -> Any:
        if config.implementation == naming.EXPANDED:
            return expanded(self.tuner, self.call.listed, config, *self.call.launch)
        return self.call.listed.get(naming.as_listed(config)) if config.implementation == naming.LISTED else None

    def prepare(self, problem: Problem, config: Config, *given: Any) -> Launch:
        if config != _TRITONS:
            launch = launcher(self.tuner, self._live(config))
            return lambda main, args, keywords: launch(args, keywords)
        device, loaded = describe_device(given[0].device), tables.loaded()
        if miss_rule() == "error":
            table = "no table is loaded" if loaded is None else f"{loaded.name} has no usable config on {device}"
            raise FusetuneError(f"{table} for {problem}. `tune record` and `tune run` add it")
        tuner = self.tuner
        allowed = [c for c in tuner.configs if not (loaded and loaded.bans(device).cover(problem, naming.params_of(c)))]
        if 0 < len(allowed) < len(tuner.configs):
            tuner = copy.copy(tuner)
            tuner.configs, tuner.cache = allowed, {}

        def tune(main: Tensor, args: Args, keywords: Keywords) -> Any:
            result = self.triton_run(tuner, *args, **keywords)
            self.tuner.best_config = tuner.best_config
            return result

        return tune


def _adopt(tuner: Any, triton_run: Callable[..., Any]) -> _Adopted:
    home, function = naming.home_of(tuner), tuner.base_fn
    name = home.name if home else f"{function.__module__}.{function.__qualname__}"
    unused: Any = None
    return _Adopted(
        *(name, (), unused, unused, (), unused, unused, ()),
        tuner=tuner,
        triton_run=triton_run,
        telling=frozenset((*tuner.keys, *naming.constants_of(tuner))),
        capture=Capture(tuner, name, home),
    )


def _summary(value: Any) -> Hashable:
    """What decides the problem, of an argument that is neither a tensor nor a number."""
    tensors = naming.tensors_in(value)
    return tuple([(t.shape, t.dtype, t.is_contiguous()) for t in tensors]) if tensors else value is None


def hooked(triton_run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the `Autotuner.run` that takes the place of Triton's own."""

    def run(tuner: Any, *args: Any, **keywords: Any) -> Any:
        if is_compiling():  # a traced lookup would freeze one table's choice into the graph
            return untraced_run(tuner, *args, **keywords)
        return choose(tuner, args, keywords)

    def choose(tuner: Any, args: Args, keywords: Keywords) -> Any:
        kernel = vars(tuner).get("_fusetune")
        if kernel is None or kernel.tuner is not tuner:
            kernel = tuner._fusetune = _adopt(tuner, triton_run)
        try:
            version = kernel.lists.index(tuner.configs)
        except ValueError:
            version = object()
            if len(kernel.lists) < _MAX_LISTS:
                kernel.lists.append(copy.copy(tuner.configs))
                version = kernel.lists.index(tuner.configs)
        key, telling, main = [kernel, version, deterministic(), *keywords], kernel.telling, None
        for name, value in chain(zip(tuner.arg_names, args), keywords.items()):  # noqa: B905 (strict= takes 0.2 µs)
            if type(value) in _NUMBERS:
                key.append(value if name in telling else 0)
            elif isinstance(value, Tensor):
                key.append((value.shape, value.dtype, value.is_contiguous()))
                main = value
            elif name != "grid":
                key.append(_summary(value) or (str(value) if name in telling else False))
        if main is None:
            main = naming.main_tensor(naming.arguments_of(tuner, args, keywords))
        if main is None or keywords.get("warmup"):
            return triton_run(tuner, *args, **keywords)
        key.append(main.get_device())
        if not observers and (known := dispatch.prepared.get(tuple(key))):
            return known.launch(main, args, keywords)
        with kernel.capture.around(record.recorder, args, keywords) if record.recorder else nullcontext():
            try:
                return dispatch.run(kernel, tuple(key), (main, args, keywords), safeguarded=False)
            finally:
                kernel.call.launch = None  # it would keep the tensors alive

    untraced_run = untraced(lambda tuner, *args, **keywords: choose(tuner, args, keywords))
    return run


def patch_triton(on_miss: str | None = None) -> None:
    """Makes every `@triton.autotune` kernel take its config from the loaded table, here and in child processes.

    For a launch that the table does not cover, `on_miss` is "tune" to let Triton benchmark as usual, "first" to take
    the first config, or "error" to raise. By default it stays as `tune exec` set it, or else is "tune".
    """
    on_miss = on_miss or miss_rule()
    if on_miss not in ON_MISS:
        raise unknown("on_miss", on_miss, ON_MISS)
    try:
        from triton.runtime.autotuner import Autotuner
    except ImportError:
        raise InputError("patch_triton needs Triton, which is not installed") from None
    from fusetune_kernels.backends.triton.interpreter import repair_if_on

    repair_if_on()
    if not hasattr(
        Autotuner, "_fusetune_hooked"
    ):  # under `tune exec` it already is, perhaps inside a library's wrapper
        Autotuner.run, Autotuner._fusetune_hooked = hooked(Autotuner.run), True
    hook_children(os.environ, on_miss)
    if tables.share_with_children not in tables.on_change:
        tables.on_change.append(tables.share_with_children)
    for forget in tables.on_change:  # earlier misses were settled under the old rule
        forget()
