"""A decorated kernel: in a job its calls take their configs from the table, and in a trial from the tuner."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any

import torch

from fusetune_core.errors import InputError
from fusetune_core.types import TORCH, Config, Device, Params, Problem
from fusetune_kernels._torch_compat import deterministic, is_zero_tensor, untraced
from fusetune_kernels.external.adopted.naming import tensors_in
from fusetune_kernels.external.configs import Choice, Configs
from fusetune_kernels.external.problems import Problems
from fusetune_kernels.kernel import Kernel, Launch
from fusetune_kernels.runtime import dispatch
from fusetune_kernels.runtime.tensors import is_lazy, materialized, span, tensors_among

_compiling, _threads = torch.compiler.is_compiling, torch.get_num_threads


@dataclass
class _Trial:
    kernel: "Tuned"
    problem: Problem
    params: Params
    launch: Launch | None = None


_trial: ContextVar[_Trial | None] = ContextVar("fusetune_trial", default=None)


@dataclass(frozen=True, eq=False)
class _Launches(Kernel):
    """The kernel as dispatch sees it. It takes a call's main tensor, its positional arguments and its keywords."""

    tuned: Any = None

    def problem_for(self, *args: Any) -> Problem:
        return self.tuned.problem_for(*args[1:])

    def updated(self, *args: Any) -> list[torch.Tensor]:
        return self.tuned.updated(*args[1:])

    def fallbacks(self, problem: Problem, device: Device) -> list[Config]:
        return self.tuned.fallbacks()

    def accepts(self, problem: Problem, device: Device, config: Config) -> bool:
        return self.tuned.accepts(config)

    def prepare(self, problem: Problem, config: Config, *args: Any) -> Launch:
        return self.tuned.bind(config)


class Tuned:
    """Stands in for a Triton kernel, as `kernel[grid](...)`, or for a plain function, as `kernel(...)`."""

    best_config: Any  # as in Triton: the config of the latest launch

    def __init__(
        self,
        fn: Any,
        arg_names: Sequence[str],
        configs: Configs,
        problems: Problems,
        prune: Callable[..., Sequence[Any]] | None,
        stand_in: Callable[..., Any] | None,
        updates: Sequence[str],
    ) -> None:
        self.fn, self.arg_names, self.configs = fn, list(arg_names), configs.given
        self._configs, self._problems, self._prune, self._stand_in = configs, problems, prune, stand_in
        self._triton, self._updates = configs.default.implementation == "triton", updates
        jit = fn
        while not hasattr(jit, "constexprs") and hasattr(jit, "fn"):
            jit = jit.fn
        self._constants = tuple(getattr(jit, "constexprs", ()))
        self._usable = threading.local()  # the configs open to the call that this thread is choosing for

    def attach(self, description: Kernel) -> None:
        self.description = description
        same = {field.name: getattr(description, field.name) for field in fields(Kernel) if field.init}
        self._launches = _Launches(**same, tuned=self)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if not self._triton:
            raise TypeError(f"{self.description.name} is a plain function, so it takes no grid")
        return functools.partial(self.run, grid=grid, warmup=False)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if self._triton:
            raise TypeError(f"launch a Triton kernel with its grid: {self.description.name}[grid](...)")
        return self.run(*args, **keywords)

    def run(self, *args: Any, **keywords: Any) -> Any:
        """Triton's own way in, which `@triton.heuristics` calls."""
        if _compiling():
            return _untraced(self.run, args, keywords)
        key, main, lazy = self._key(args, keywords)
        if lazy:
            named = {name: self._readable(name, arg) for name, arg in keywords.items()}
            return self.run(*map(self._readable, (*self.arg_names, *[""] * len(args)), args), **named)
        trial = _trial.get()
        if trial is not None and trial.kernel is self:
            if trial.launch is None:
                trial.launch = self._for_trial(trial, args, keywords)
            return trial.launch(None, args, keywords)
        return dispatch.run(self._launches, key, (main, args, keywords), safeguarded=False)

    def _key(self, args: tuple[Any, ...], keywords: Params) -> tuple[tuple[Any, ...], torch.Tensor, bool]:
        """Returns all that may decide whether a config compiles, the main tensor, and whether any tensor is lazy."""
        given = (*args, *map(keywords.get, self.arg_names[len(args) :])) if keywords else args
        tensors, lazy = [], False
        for arg in given:
            if type(arg) is not int and arg is not None:
                if isinstance(arg, torch.Tensor):
                    tensors.append(arg)
                    lazy = lazy or arg.is_neg() or arg.is_conj() or is_zero_tensor(arg)
                else:
                    tensors += tensors_in(arg)
        if not tensors:
            raise TypeError(f"{self.description.name} needs a tensor among its arguments")
        for main in tensors:  # the first floating one sets the dtype
            if main.is_floating_point():
                break
        else:
            main = tensors[0]
        key = [self, self._problems.key(args, keywords), _threads(), deterministic(), main.is_cpu or main.device]
        for at in self._constants:
            key.append(given[at] if at < len(given) else None)
        for t in tensors:
            key.append(t.dtype)
        return (*key, len(args), *keywords), main, lazy

    def _readable(self, name: str, arg: Any) -> Any:
        """A tensor whose memory holds its values. It keeps its strides, which the call may have passed too."""
        if not isinstance(arg, torch.Tensor) or not is_lazy(arg):
            return arg
        if is_zero_tensor(arg):
            return arg.new_zeros(span(arg) // arg.element_size()).as_strided(arg.shape, arg.stride())
        if self._triton or name in self._updates:  # it may be an output, so a copy will not do
            raise InputError(f"{name} is negated or conjugated by a flag: pass `{name}.resolve_neg().resolve_conj()`")
        return materialized(arg)

    def problem_for(self, args: tuple[Any, ...], keywords: Params) -> Problem:
        key, main, _ = self._key(args, keywords)
        if twice := sorted(self._configs.space.parameters.keys() & {*keywords, *self.arg_names[: len(args)]}):
            raise TypeError(f"{', '.join(twice)} comes from the config, so a call must not pass it")
        self._usable.configs = self._configs.open_to(self._prune, self._named(args), keywords)
        if not self._usable.configs:
            raise ValueError(f"early_config_prune left {self.description.name} no config")
        return self._problems.problem(self.description.name, key[1], main.dtype)

    def _named(self, args: tuple[Any, ...]) -> dict[str, Any]:
        return dict(zip(self.arg_names, args, strict=False))

    def updated(self, args: tuple[Any, ...], keywords: Params) -> list[torch.Tensor]:
        return tensors_among(map({**self._named(args), **keywords}.get, self._updates))

    def fallbacks(self) -> list[Config]:
        """Like Triton, goes on down a list of configs when one does not fit the device. The reference comes last."""
        return [*self._usable.configs, *[Config(TORCH)] * (self._stand_in is not None)]

    def accepts(self, config: Config) -> bool:
        if config.implementation != self._configs.default.implementation:
            return config == Config(TORCH) and self._stand_in is not None
        return config in self._usable.configs if self._configs.listed else config.params in self._configs.space

    def bind(self, config: Config) -> Launch:
        if config.implementation == TORCH and (stand_in := self._stand_in):
            (given, chosen), run = Choice(None, {}), stand_in
        else:
            choice = self._usable.configs.get(config) or self._configs.listed.get(config)
            (given, chosen), run = choice or self._configs.from_space(config), self.fn.run if self._triton else self.fn
        pre_hook = getattr(given, "pre_hook", None)
        for_hook = {**given.all_kwargs(), **chosen} if pre_hook else {}

        def launch(main: Any, args: tuple[Any, ...], keywords: Params) -> Any:
            self.best_config = given
            if pre_hook is not None:
                pre_hook({**self._named(args), **keywords, **for_hook})
            return run(*args, **keywords, **chosen)

        return launch

    def prepare(self, call: Callable[..., Any], problem: Problem, params: Params, *inputs: Any) -> Launch:
        """For the tuner: runs the user's `call`, with this config forced on the launches inside it."""
        trial = _Trial(self, problem, params)

        def launch(*inputs: Any) -> Any:
            token = _trial.set(trial)
            try:
                result = call(*inputs)
            finally:
                _trial.reset(token)
            if trial.launch is None:
                raise InputError(f"`call` never launched {self.description.name}, so no config would matter")
            return result

        return launch

    def _for_trial(self, trial: _Trial, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Launch:
        launched = self.problem_for(args, keywords)
        if launched != trial.problem:
            raise InputError(f"the inputs made for {trial.problem} led to a launch of {launched}")
        config = Config.of(self._configs.default.implementation, trial.params)
        if not self.accepts(config):
            raise InputError(f"{config} is not among the configs, or early_config_prune drops it for {launched}")
        return self.bind(config)


@untraced
def _untraced(run: Callable[..., Any], args: tuple[Any, ...], keywords: Params) -> Any:
    """A traced lookup would freeze one table's choice into the graph."""
    return run(*args, **keywords)
