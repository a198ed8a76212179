"""Writes down what is needed to repeat a launch in another process. No floating tensor's values are ever written."""

import contextlib
import inspect
import math
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from fusetune_core.shapes import MAX_LAUNCHES, launch_line
from fusetune_core.types import Problem
from fusetune_kernels.external.adopted import naming
from fusetune_kernels.external.adopted.configs import Args, Keywords, pruned
from fusetune_kernels.runtime.record import Recorder
from fusetune_kernels.runtime.tensors import is_lazy, is_plain, span

Tensor = torch.Tensor

MAX_INDICES = 65_536  # values of index tensors, in one launch
MAX_PROBLEMS = 1024  # for each kernel, in one process
INDEX_DTYPES = (torch.bool, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64)
_SLACK = 64 << 20  # bytes of a storage outside its tensors that are still repeated
_ADDRESSES = 1 << 40  # no index is this large


class Unrepeatable(Exception):
    """A launch cannot be recorded. The message says why."""


def _reason(error: Exception) -> str:
    return (str(error) if isinstance(error, Unrepeatable | ValueError) else f"{type(error).__name__}: {error}")[:1000]


class Capture:
    """Records one tuner's distinct launches."""

    def __init__(self, tuner: Any, name: str, home: naming.Home | None) -> None:
        self._tuner, self._name, self._home = tuner, name, home
        self._seen: dict[Problem, set[Hashable]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def around(self, recorder: Recorder, args: Args, keywords: Keywords) -> Iterator[None]:
        """Looks at the tensors before the launch and after it, to tell the indices that it reads from its outputs."""
        values = naming.arguments_of(self._tuner, args, keywords)
        problem = naming.problem_of(self._name, self._tuner, values)
        if not self._is_new(problem, values):
            yield
            return
        try:
            launch: _Launch | str = _Launch(self._tuner, self._home, args, keywords)
        except Exception as error:  # recording must never stop the job
            launch = _reason(error)
        yield
        try:
            recorder.append(launch_line(problem, launch if isinstance(launch, str) else launch.finish()))
        except Exception as error:
            recorder.append(launch_line(problem, _reason(error)))

    def _is_new(self, problem: Problem, values: Keywords) -> bool:
        tensors = [t for value in values.values() for t in naming.tensors_in(value)]
        if any(t.is_cuda for t in tensors) and torch.cuda.is_current_stream_capturing():
            return False  # reading a tensor would end the capture. The job's warm-up has made the same launch
        places: dict[int, int] = {}
        sharing = [places.setdefault(t.untyped_storage().data_ptr(), at) for at, t in enumerate(tensors) if is_plain(t)]
        integers = [value for value in values.values() if type(value) in (int, bool)]
        identity = *((t.shape, t.stride()) for t in tensors), *sharing, *integers
        with self._lock:
            if problem not in self._seen and len(self._seen) >= MAX_PROBLEMS:
                return False
            seen = self._seen.setdefault(problem, set())
            if identity in seen or len(seen) >= MAX_LAUNCHES:
                return False
            seen.add(identity)
        return True


class _Launch:
    def __init__(self, tuner: Any, home: naming.Home | None, args: Args, keywords: Keywords) -> None:
        if home is None:
            raise Unrepeatable(
                "no attribute of a module with a file holds this kernel, so no other process can find it"
            )
        self._tensors: list[tuple[str, Tensor]] = []
        given = {**dict(zip(tuner.arg_names, args, strict=False)), **keywords}
        grid, self._updated = given.pop("grid"), {*tuner.restore_value}
        del given["warmup"]
        self._data = {
            **home._asdict(),
            "positional": len(args),
            "arguments": {name: self._encode(name, value) for name, value in given.items()},
            "configs": [self._config(tuner, each, grid, given) for each in pruned(tuner, args, keywords).values()],
        }
        self._before = [t.clone() if t.dtype in INDEX_DTYPES else None for _, t in self._tensors]
        self._zero = [t.dtype.itemsize > 1 and t.is_floating_point() and not t.any() for _, t in self._tensors]

    def _config(self, tuner: Any, config: Any, grid: Any, given: Keywords) -> dict[str, Any]:
        """A grid that is a function also sees the kernel's defaults, and the heuristics below the tuner."""
        if callable(grid):
            meta = {**given, **config.all_kwargs()}
            try:
                for wrapper in naming.wrappers(tuner.fn):
                    for name, heuristic in vars(wrapper).get("values", {}).items():
                        meta[name] = heuristic(dict(meta))
                parameters = inspect.signature(tuner.base_fn).parameters.items()
                grid = grid({name: p.default for name, p in parameters if p.default is not p.empty} | meta)
            except Exception as error:
                raise Unrepeatable(f"its grid fails for {config}: {type(error).__name__}: {error}") from None
        return {
            "params": naming.params_of(config).params,
            "kwargs": {name: self._encode(name, value) for name, value in config.kwargs.items()},
            "pre_hook": config.pre_hook is not None,
            "grid": [int(size) for size in grid],
        }

    def _encode(self, name: str, value: Any) -> Any:
        kind = type(value).__name__
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, float):
            return {"float": repr(float(value))}
        if isinstance(value, Tensor):
            if is_lazy(value) or value.is_meta or (not value.data_ptr() and value.numel()):
                raise Unrepeatable(f"{name} is not a plain, dense tensor")
            self._tensors.append((name, value.detach()))
            return {"tensor": len(self._tensors) - 1}
        if type(value) in (tuple, list, torch.Size):
            return {"tuple": [self._encode(f"{name}[{at}]", each) for at, each in enumerate(value)]}
        if isinstance(value, torch.dtype):
            return {"torch_dtype": str(value).removeprefix("torch.")}
        module = type(value).__module__
        if module.startswith("triton."):
            if kind == "constexpr":
                return {"constexpr": self._encode(name, value.value)}
            if kind == "dtype":
                return {"dtype": value.name}
            if kind == "TensorWrapper":
                return {"reinterpret": [self._encode(name, value.base), self._encode(name, value.dtype)]}
            if kind == "TensorDescriptor" and module == "triton.tools.tensor_descriptor":
                return {"descriptor": {field: self._encode(name, each) for field, each in vars(value).items()}}
            if kind in ("JITFunction", "InterpretedFunction") and (home := naming.home_of(value)):
                return {"function": home._asdict()}
        if module == "numpy" and value.shape == ():
            return self._encode(name, value.item())
        raise Unrepeatable(f"{name} is a {kind}, which cannot be written to a file")

    def finish(self) -> dict[str, Any]:
        tensors, storages, indices = [], _storages([t for _, t in self._tensors]), 0
        for (name, t), before, zero in zip(self._tensors, self._before, self._zero, strict=True):
            place, start, _ = storages[t.untyped_storage().data_ptr()]
            entry = {"name": name, "storage": place, "offset": max(t.storage_offset() - start // t.element_size(), 0)}
            entry |= {"shape": list(t.shape), "strides": list(t.stride()), "dtype": str(t.dtype).removeprefix("torch.")}
            if zero:
                entry["zero"] = True
            # An integer output may hold anything before the launch, even the bytes of a floating tensor.
            if before is not None and (name in self._updated or torch.equal(before, t)):
                if (indices := indices + t.numel()) > MAX_INDICES:
                    raise Unrepeatable(f"with {name}, its index tensors hold over {MAX_INDICES:,} values")
                entry["values"] = values = [int(value) for value in before.flatten().tolist()]
                if values and all(_ADDRESSES <= value < 1 << 48 for value in values):
                    raise Unrepeatable(f"{name} seems to hold addresses, which mean nothing in another process")
            tensors.append(entry)
        return self._data | {"storages": [size for _, _, size in storages.values()], "tensors": tensors}


def _storages(tensors: list[Tensor]) -> dict[int, tuple[int, int, int]]:
    """Each storage's number, first byte and size. A kernel may reach past its view, but not very far."""
    found: dict[int, tuple[int, int, int]] = {}
    for address in dict.fromkeys(t.untyped_storage().data_ptr() for t in tensors):
        views = [t for t in tensors if t.untyped_storage().data_ptr() == address]
        whole, starts = views[0].untyped_storage().nbytes(), [int(t.storage_offset()) * t.element_size() for t in views]
        first, last = min(starts) // 4096 * 4096, max(start + span(t) for start, t in zip(starts, views, strict=True))
        found[address] = (
            (len(found), 0, whole) if whole - (last - first) <= _SLACK else (len(found), first, last - first)
        )
    return found
