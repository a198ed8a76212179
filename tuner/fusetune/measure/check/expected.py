"""A problem's reference outputs, and the tolerance for a correct kernel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusetune.measure.check.tensors import Args, Copy, Tensor, map_tensors, same_bits, tensors_in
from fusetune.measure.failures import explain
from fusetune_core.types import Problem
from fusetune_kernels._torch_compat import pytree
from fusetune_kernels.kernel import Kernel
from fusetune_kernels.runtime.devices import DTYPES

Outputs = Sequence[Tensor | None]

MULTIPLE = 4  # of the error of PyTorch's own result
_CHUNK = 1 << 20  # elements compared at once
_LONGEST_ROW = 1 << 18  # a longer axis is taken to be a batch, not a sum
_FEW = 32  # so few outputs may all be near zero by chance


def widen(args: Args) -> Args:
    """A copy in fp64, which the reference may update in place."""

    def widened(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return map_tensors(widened, args)


def outputs_of(result: Any, updated: Sequence[Tensor]) -> list[Any]:
    """What a call returned, then the arguments that it updated in place and did not return."""
    returned = [] if result is None else pytree.tree_leaves(result)
    rest = [each for each in updated if not any(isinstance(r, Tensor) and r.is_set_to(each) for r in returned)]
    return [each.detach() if isinstance(each, Tensor) else each for each in (*returned, *rest)]


def identical(a: Outputs, b: Outputs) -> bool:
    return len(a) == len(b) and all(
        same_bits(x, y) if isinstance(x, Tensor) and isinstance(y, Tensor) else x is y
        for x, y in zip(a, b, strict=True)
    )


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    first = tensors[0]
    if first.numel() <= _CHUNK:
        yield tensors
        return
    axis = max((axis for axis in range(first.dim()) if first.shape[axis] > 1), key=first.stride)
    step = max(_CHUNK * first.shape[axis] // first.numel(), 1)
    for piece in zip(*(tensor.split(step, axis) for tensor in tensors), strict=True):
        yield from _pieces(*piece)


def distance(actual: Tensor, exact: Tensor) -> tuple[float, float, int]:
    """The largest and the root-mean-square error, and how many values differ in being NaN or infinite."""
    largest, squares, unbounded = 0.0, 0.0, 0
    for ours, true in _pieces(actual, exact):
        error = (ours.to(true.dtype) - true).abs_()
        worst = float(error.max())
        if not math.isfinite(worst):
            finite = error.isfinite()
            agreed = (ours == true.to(ours.dtype)) | (ours.isnan() & true.isnan())
            unbounded += int((~(finite | agreed)).sum())
            worst = float(error.masked_fill_(~finite, 0).max())
        largest = max(largest, worst)
        squares += float(torch.linalg.vector_norm(error.div_(worst or 1))) ** 2 * worst * worst
    return largest, math.sqrt(squares / actual.numel()), unbounded


@dataclass(frozen=True)
class _Bound:
    exact: Tensor
    largest: float
    typical: float  # root mean square: the largest error alone would hide a fault among small values

    def objection(self, actual: Tensor) -> str | None:
        largest, typical, unbounded = distance(actual, self.exact)
        if unbounded:
            return (
                f"{unbounded:,} of {actual.numel():,} values are NaN or infinite unlike the reference's, or the "
                "reverse. Outputs start as NaN, so they may never have been written"
            )
        for name, error, allowed in (("largest", largest, self.largest), ("typical", typical, self.typical)):
            if error > allowed:
                return f"its {name} error against the fp64 reference is {error:.3g}, and {allowed:.3g} is allowed"
        return None


class Expected:
    """The reference's outputs for one set of arguments."""

    def __init__(self, kernel: Kernel, problem: Problem, args: Args) -> None:
        self._kernel, self._problem, self._own_check = kernel, problem, kernel.compare
        own = self._reference(Copy(args, kernel.mutates).args)
        if not tensors_in(own) or not all(each is None or isinstance(each, Tensor) for each in own):
            raise TypeError("the reference must return a tensor, or a tuple of tensors and Nones")
        self._forms = [None if each is None else (each.shape, each.dtype, each.device) for each in own]
        self.largest_bytes = max(each.nbytes for each in tensors_in(own))
        self.total_bytes = sum(each.nbytes for each in tensors_in(own))
        self._targets: list[Any] = own
        if kernel.compare is None:
            exact = self._reference(widen(args))
            spreads = self._spreads(args, exact)
            self._targets = [self._bound(*each, args) for each in zip(own, exact, spreads, strict=True)]
        self._accepted: Outputs = ()

    def _reference(self, args: Args) -> list[Any]:
        """A reference may update the arguments in `mutates`, or leave them alone and return their new values."""
        writable = tensors_in([args[position] for position in self._kernel.mutates])
        before = [tensor.detach().clone() for tensor in writable]
        result = self._kernel.reference(self._problem, *args)
        in_place = result is None or not identical(before, writable)
        return outputs_of(result, writable if in_place else ())

    def _spreads(self, args: Args, exact: Outputs) -> list[float]:
        """For an output of few values, the size of the terms that cancelled in it: how far jittered inputs move it."""
        spreads, jitter = [0.0] * len(exact), 2.0**-20
        few = [at for at, e in enumerate(exact) if e is not None and e.is_floating_point() and 0 < e.numel() < _FEW]
        for _ in range(3 if few else 0):
            moved = widen(args)
            for tensor in tensors_in(moved):
                if tensor.is_floating_point():
                    tensor.detach().mul_(torch.randn_like(tensor).mul_(jitter).add_(1))
            again = self._reference(moved)
            for at in few:
                spreads[at] = max(spreads[at], distance(again[at], exact[at])[0] / jitter)  # type: ignore[arg-type]
        return spreads

    def _bound(self, own: Tensor | None, exact: Tensor, spread: float, args: Args) -> _Bound | Tensor | None:
        if own is None or not (own.is_floating_point() or own.is_complex()) or own.numel() == 0:
            return own
        exact = exact.to(torch.float32 if own.itemsize < 4 else torch.promote_types(own.dtype, torch.float64))
        own_largest, own_typical, _ = distance(own, exact)
        largest, typical, _ = distance(own.new_zeros(()).expand(own.shape), exact)
        if largest < 1e-12:  # zero but for rounding, which is as large as the terms: those of a standard normal
            largest = typical = 1.0
        # Adding n terms one after another errs by about sqrt(n) ulps of the accumulator; PyTorch's tree, by about one.
        inputs = tensors_in(args)
        terms = max(
            (max(t.numel() // own.numel(), min(max(t.shape, default=1), _LONGEST_ROW)) for t in inputs), default=1
        )
        ulp = max(torch.finfo(dtype).eps for dtype in (own.dtype, DTYPES.get(self._problem.dtype, own.dtype)))
        summing = 2 * math.sqrt(terms) * min(ulp, torch.finfo(torch.float32).eps)
        return _Bound(
            exact,
            MULTIPLE * own_largest + (3 * ulp + summing) * max(largest, spread),
            MULTIPLE * own_typical + (1.5 * ulp + summing) * max(typical, spread),
        )

    def objection(self, outputs: Outputs) -> str | None:
        """Returns why the outputs are wrong, or None. The last correct ones are cached: most configs give the same."""
        if len(outputs) != len(self._forms):
            return f"it gave {len(outputs)} outputs, and the reference gave {len(self._forms)}"
        for at, (actual, form) in enumerate(zip(outputs, self._forms, strict=True)):
            got = (actual.shape, actual.dtype, actual.device) if isinstance(actual, Tensor) else type(actual).__name__
            if form is not None and got != form:
                return f"output {at} is {got}, and the reference's is {form}"
        if identical(outputs, self._accepted):
            return None
        for at, (actual, target) in enumerate(zip(outputs, self._targets, strict=True)):
            if actual is not None and target is not None and (why := self._compare(actual, target)):
                return f"output {at}: {why}"
        self._accepted = ()  # freed before its successor is made
        self._accepted = map_tensors(Tensor.clone, list(outputs))
        return None

    def _compare(self, actual: Tensor, target: _Bound | Tensor) -> str | None:
        if isinstance(target, _Bound):
            return target.objection(actual)
        if self._own_check is None:
            differing = int((actual != target).sum())
            return f"{differing:,} of {actual.numel():,} values differ from the reference's" if differing else None
        try:
            self._own_check(actual, target)
        except AssertionError as error:
            return " ".join(str(error).split()) or explain(error)
        return None
