"""Repeats one recorded launch, on seeded data, with any of its configs."""

import copy
import inspect
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from fusetune_core.errors import InputError
from fusetune_core.types import Config
from fusetune_kernels.external.adopted import naming
from fusetune_kernels.external.adopted.configs import Args, Keywords, expanded, launcher, pruned
from fusetune_kernels.external.adopted.importing import find_attribute, find_tuner
from fusetune_kernels.kernel import Launch

Tensor = torch.Tensor

SCALE = 0.1  # of the random values. Standard normal ones overflow in a recurrence or a triangular solve


class Pruned(Exception):
    """The library does not allow this config for this launch, here."""


class Replay:
    """A launch as a function of its tensors. Only `tuner`, and what uses it, imports the library."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._data, self.home = data, naming.Home(*(data[field] for field in naming.Home._fields))
        self.names: list[str] = [each["name"] for each in data["tensors"]]
        self.zeroed: list[bool] = [each.get("zero", False) for each in data["tensors"]]
        self.indices: list[bool] = ["values" in each for each in data["tensors"]]
        self.configs = {Config.of(naming.LISTED, each["params"]): each for each in data["configs"]}
        self.bytes = sum(
            t.nbytes for t in self._views([torch.empty(n, dtype=torch.uint8, device="meta") for n in data["storages"]])
        )

    @cached_property
    def tuner(self) -> Any:
        return find_tuner(self.home)

    @cached_property
    def source(self) -> str:
        return inspect.getsource(self.tuner.base_fn)

    def _views(self, storages: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(
            storages[0]
            .new_empty(0, dtype=getattr(torch, each["dtype"]))
            .set_(storages[each["storage"]].untyped_storage(), each["offset"], each["shape"], each["strides"])
            for each in self._data["tensors"]
        )

    def tensors(self, device: torch.device) -> tuple[Tensor, ...]:
        """Random floats, the recorded indices, zeros for integer outputs, and 0 or 1 for bytes."""
        storages = [torch.zeros(size, dtype=torch.uint8, device=device) for size in self._data["storages"]]
        tensors = self._views(storages)
        if device.type == "meta":
            return tensors
        for storage, t in {each["storage"]: t for each, t in zip(self._data["tensors"], tensors, strict=True)}.items():
            whole = storages[storage][: len(storages[storage]) // t.element_size() * t.element_size()]
            if t.is_floating_point() and len(whole):
                whole.view(t.dtype).copy_(SCALE * torch.randn(len(whole) // t.element_size(), device=device))
            elif t.dtype in (torch.int8, torch.uint8):
                whole.random_(2)
        for each, t in zip(self._data["tensors"], tensors, strict=True):
            if each.get("values"):
                values = torch.tensor(each["values"], dtype=t.dtype, device=device).view(t.shape)
                once = tuple(slice(1) if stride == 0 else slice(None) for stride in t.stride())
                t[once].copy_(values[once])
        # As after Triton's own timing: this zeroes the arguments in `reset_to_zero`, or runs the tuner's own hook.
        first = next(iter(self.configs))
        args, keywords = self._launch(tensors, first)
        named = {**dict(zip(self.tuner.arg_names, args, strict=False)), **keywords, **self._rebuilt(first).all_kwargs()}
        self.tuner.pre_hook(dict.fromkeys(self.tuner.reset_to_zero) | named, reset_only=True)
        return tensors

    def _launch(self, tensors: Sequence[Tensor], config: Config) -> tuple[Args, Keywords]:
        values = [(name, _decode(value, tensors)) for name, value in self._data["arguments"].items()]
        positional, grid = self._data["positional"], tuple(self._recorded(config)["grid"])
        return tuple(value for _, value in values[:positional]), dict(values[positional:], grid=grid, warmup=False)

    def _recorded(self, config: Config) -> Any:
        alike = (
            each for listed, each in self.configs.items() if naming.setting_of(listed) == naming.setting_of(config)
        )
        if (found := self.configs.get(naming.as_listed(config)) or next(alike, None)) is None:
            raise Pruned("the job's library did not allow it for this launch")
        return found

    def _rebuilt(self, config: Config) -> Any:
        import triton

        recorded = self._recorded(config)
        options = {name: value for name, value in naming.as_listed(config).values if name not in recorded["kwargs"]}
        hooks = {each.pre_hook for each in self.tuner.configs}
        made = triton.Config({name: _decode(value, ()) for name, value in recorded["kwargs"].items()}, **options)
        made.pre_hook = hooks.pop() if recorded["pre_hook"] and len(hooks) == 1 else None
        return made

    def _live(self, config: Config, tensors: Sequence[Tensor]) -> Any:
        """A library's list can depend on the card, so a recorded config may have to be made again."""
        tuner, given, listed = self.tuner, self._launch(tensors, config), naming.as_listed(config)
        allowed = pruned(tuner, *given)
        found = (
            expanded(tuner, allowed, config, *given)
            if config.implementation == naming.EXPANDED
            else allowed.get(listed)
        )
        if (
            found is None
            and config.implementation == naming.LISTED
            and listed not in map(naming.params_of, tuner.configs)
        ):
            made = self._rebuilt(config)
            if (made.pre_hook is not None) == self._recorded(config)["pre_hook"]:
                found = pruned(tuner, *given, [made]).get(listed)
        if found is None:
            raise Pruned("the library's pruner drops it here")
        return found

    def bind(self, config: Config, tensors: Sequence[Tensor]) -> Launch:
        import triton

        device = tensors[0].device  # a kernel that makes its descriptors on the device needs scratch memory for them
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
        launch = launcher(self.tuner, self._live(config, tensors))

        def replay(*tensors: Tensor) -> None:
            launch(*self._launch(tensors, config))

        return replay

    def tritons_choice(self, configs: Sequence[Config], tensors: Sequence[Tensor]) -> tuple[Config, float]:
        """The config that Triton's own timing picks among these, and the seconds that it takes to pick it."""
        started, times = time.perf_counter(), {}
        for config in configs if len(configs) > 1 else ():
            tuner, (args, keywords) = copy.copy(self.tuner), self._launch(tensors, config)
            tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
            times[config] = tuner._bench(*args, config=self._live(config, tensors), **keywords)
        return min(times, key=times.__getitem__, default=configs[0]), time.perf_counter() - started


def _decode(value: Any, tensors: Sequence[Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    import triton
    from triton.tools.tensor_descriptor import TensorDescriptor

    ((kind, inner),) = value.items()
    match kind:
        case "tensor":
            return tensors[inner]
        case "tuple":
            return tuple(_decode(each, tensors) for each in inner)
        case "float":
            return float(inner)
        case "torch_dtype":
            return getattr(torch, inner)
        case "dtype":
            return triton.language.dtype(inner)
        case "constexpr":
            return triton.language.constexpr(_decode(inner, tensors))
        case "reinterpret":
            return triton.reinterpret(*(_decode(each, tensors) for each in inner))
        case "descriptor":
            fields = {name: _decode(each, tensors) for name, each in inner.items()}
            return TensorDescriptor(
                **{name: list(each) if type(each) is tuple else each for name, each in fields.items()}
            )
        case "function":
            return find_attribute(naming.Home(**inner))
    raise InputError(f"the recording holds an argument of the unknown kind {kind!r:.50}: upgrade fusetune")
