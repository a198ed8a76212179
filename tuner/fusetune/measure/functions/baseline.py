"""The first candidate's results, and how far another's may be from them."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fusetune.measure.check.expected import Expected, Outputs, distance, identical, outputs_of, widen
from fusetune.measure.check.tensors import Args, Copy, Tensor, tensors_in
from fusetune.measure.failures import explain
from fusetune_core.types import Problem
from fusetune_kernels._torch_compat import not_compiling, pytree

Check = bool | Callable[[Tensor, Tensor], object]

_UNRELATED = 0.3  # two results whose typical difference is this share of their size are not one result, rounded


def as_tensors(outputs: list[Any]) -> list[Any]:
    """Arrays as tensors, then one tensor of all the floats, and one of the text of whatever must match exactly."""
    kept: list[Any] = []
    floats, exact = [], []
    for each in outputs:
        if isinstance(each, Tensor):
            kept.append(each.to_dense())
        elif isinstance(each, np.ndarray) and each.dtype.kind in "biufc":
            kept.append(torch.from_numpy(each.copy()))
        elif isinstance(each, numbers.Integral | np.bool_ | str | bytes):
            exact.append(each.item() if isinstance(each, np.generic) else each)
        elif isinstance(each, numbers.Real):
            floats.append(float(each))
        elif dataclasses.is_dataclass(each):
            kept += as_tensors(outputs_of(pytree.tree_leaves(vars(each)), ()))
        else:
            kept.append(each)
    if floats:
        kept.append(torch.tensor(floats, dtype=torch.float64))
    if exact:
        kept.append(torch.frombuffer(bytearray(ascii(exact), "ascii"), dtype=torch.uint8))
    return kept


def _apart(a: Outputs, b: Outputs) -> bool:
    if len(a) != len(b):
        return True
    for x, y in zip(a, b, strict=True):
        if isinstance(x, Tensor) and x.numel() and (x.is_floating_point() or x.is_complex()):
            if not isinstance(y, Tensor) or x.shape != y.shape:
                return True
            wide = y.to(torch.promote_types(y.dtype, torch.float64))
            if distance(x, wide)[1] > _UNRELATED * max(distance(torch.zeros_like(x), wide)[1], 1e-6):
                return True
    return False


class Baseline(Expected):
    """`check` says how to compare the next outputs. `unchecked` says why the usual way proves little, if it does.

    The tolerance comes from the first candidate's own error, against itself in fp64. If it does not work in fp64, that
    error is taken to be how far its results move when each input moves by one rounding.
    """

    def __init__(self, call: Callable[..., Any], problem: Problem, args: Args) -> None:
        self._call, self._problem, self._accepted, self._own_check = call, problem, (), None
        self.check: Check = True
        used = Copy(args, ()).args
        result = call(*used)
        self.mutates = tuple(at for at, each in enumerate(args) if not identical(*map(tensors_in, (each, used[at]))))
        self._own = own = self._outputs(result, used)
        tensors = [each if isinstance(each, Tensor) else None for each in own]
        self._forms = [None if each is None else (each.shape, each.dtype, each.device) for each in tensors]
        self.largest_bytes = max((each.nbytes for each in tensors_in(own)), default=0)
        self.total_bytes = sum(each.nbytes for each in tensors_in(own))
        self._targets = [None] * len(own)
        self.unchecked = ""
        if strange := [each for each in own if each is not None and not isinstance(each, Tensor)]:
            self.unchecked = f"the first candidate returns a {type(strange[0]).__name__}, which cannot be compared"
        elif not tensors_in(own):
            self.unchecked = "the first candidate returns nothing, and changes no argument"
        if _apart(own, self._reference(Copy(args, ()).args)):
            self.unchecked = "the first candidate's results differ from call to call"
        else:
            with not_compiling():  # for fp64, which would take as long again
                bounds = zip(tensors, *self._exact(args), strict=True)
            self._targets = [self._bound(*each, args) for each in bounds]

    def _outputs(self, result: Any, args: Args) -> list[Any]:
        """Copies, since a candidate may return one buffer every time."""
        found = as_tensors(outputs_of(result, tensors_in([args[at] for at in self.mutates])))
        return [each.clone() if isinstance(each, Tensor) else each for each in found]

    def _reference(self, args: Args) -> list[Any]:
        return self._outputs(self._call(*args), args)

    def _exact(self, args: Args) -> tuple[list[Any], list[float]]:
        try:
            exact = self._reference(widen(args))
            if not _apart(self._own, exact):
                return exact, self._spreads(args, [each if isinstance(each, Tensor) else None for each in exact])
        except Exception:  # it holds weights of one dtype, or has no code for fp64
            pass
        moved = Copy(args, ()).args
        for tensor in tensors_in(moved):
            if tensor.is_floating_point() and tensor.itemsize > 1 and 0 not in tensor.stride():
                step = torch.randn(tensor.shape, device=tensor.device).sign_().mul_(torch.finfo(tensor.dtype).eps)
                tensor.detach().addcmul_(tensor.detach(), step.to(tensor.dtype))
        near = self._reference(moved)
        return self._own if _apart(self._own, near) else near, [0.0] * len(self._own)

    def objection(self, outputs: Outputs) -> str | None:
        if isinstance(self.check, bool):
            why = super().objection(outputs) if self.check else None
            return why and why.replace("the fp64 reference", "the reference").replace("reference", "first candidate")
        if len(outputs) != len(self._own):
            return f"it gave {len(outputs)} outputs, and the first candidate gave {len(self._own)}"
        for at, pair in enumerate(zip(outputs, self._own, strict=True)):
            try:
                if (verdict := self.check(*pair)) is not None and not verdict:  # type: ignore[arg-type]
                    return f"output {at}: the check returned {verdict}"
            except AssertionError as error:
                return f"output {at}: {' '.join(str(error).split()) or explain(error)}"
        return None


class NoBaseline:
    """Stands in while the first candidate has not run, and for good if it fails."""

    largest_bytes = total_bytes = 0
    mutates: tuple[int, ...] = ()
    check: Check = True
    unchecked = "the first candidate failed"

    def objection(self, outputs: Outputs) -> str | None:
        return "nothing to compare with" if self.check is True else None
