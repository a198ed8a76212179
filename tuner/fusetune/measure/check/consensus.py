"""Has configs check each other where there is no reference: tensors in, a verdict out. It launches nothing itself."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch

from fusetune.measure.check.tensors import same_bits
from fusetune_core.types import Config

Tensor = torch.Tensor
Member = TypeVar("Member")
Mode = Literal["values", "sum", "max", "min", "none"]

PEAK = 8  # the largest error may be this many times the typical one that is allowed
_GROSS = 0.1  # a relative difference that no slip in rounding explains


@dataclass(frozen=True)
class Rule:
    """How one argument is compared: value by value, by a reduction of what was written, or not at all."""

    name: str
    tolerance: float  # relative, for the root mean square
    zeroed: bool  # the job gave it as zeros, so leaving a value alone is the same as writing 0
    mode: Mode = "values"
    why: str = ""  # why it is not compared value by value

    def objection(self, before: Tensor, actual: Tensor, agreed: Tensor) -> str | None:
        """Says how `actual` differs from `agreed` by more than rounding. Both started as `before`."""
        if self.mode == "none" or actual is agreed or same_bits(actual, agreed):
            return None
        if self.mode != "values":
            ours, theirs = (_numbers(t[written(before, t)]) for t in (actual, agreed))
            if _reductions_agree(self.mode, ours, theirs, self.tolerance):
                return None
            return f"the {self.mode} of what it writes to {self.name} differs from the other configs'"
        ours, theirs = written(before, actual), written(before, agreed)
        a, b = (_numbers(t) for t in (actual, agreed))
        if self.zeroed:
            a, b = a.where(ours, 0), b.where(theirs, 0)
        # A value that one side never wrote must not hide among larger ones.
        apart = ~torch.isclose(a, b, rtol=min(PEAK * self.tolerance, 0.5), atol=0, equal_nan=True)
        for count, what in (
            (int((apart & theirs & ~ours).sum()), "leaves {} unwritten"),
            (int((apart & ours & ~theirs).sum()), "writes {} that the other configs leave alone"),
        ):
            if count > self._by_chance(actual):
                return "it " + what.format(f"{count:,} of the {actual.numel():,} values of {self.name}")
        return self._difference(a[ours | theirs], b[ours | theirs])

    def _by_chance(self, t: Tensor) -> int:
        """A result may equal the value that it replaces. In a half dtype, that is common."""
        return t.numel() // (200 if t.element_size() < 4 else 1_000_000) if t.is_floating_point() else 0

    def _difference(self, a: Tensor, b: Tensor) -> str | None:
        finite = a.isfinite() & b.isfinite()
        if count := int((~finite & (a != b) & ~(a.isnan() & b.isnan())).sum()):
            return f"{count:,} values of {self.name} are NaN or infinite unlike the other configs', or the reverse"
        typical, largest = relative_error(a[finite], b[finite])
        if typical > self.tolerance or largest > PEAK * self.tolerance:
            return (
                f"{self.name} differs from the other configs' by {typical:.2g} typically and {largest:.2g} at most, "
                f"and rounding explains {self.tolerance:.2g} and {PEAK * self.tolerance:.2g}"
            )
        return None


def written(before: Tensor, after: Tensor) -> Tensor:
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[before.element_size()]
    return before.view(bits) != after.view(bits)


def _numbers(t: Tensor) -> Tensor:
    return t.float() if t.is_floating_point() and t.element_size() <= 4 else t.double()


def relative_error(a: Tensor, b: Tensor) -> tuple[float, float]:
    """The root mean square of the difference over that of the values, and the same for the largest of each."""
    if not a.numel() or not (scale := float(torch.maximum(a.abs().max(), b.abs().max()))):
        return 0.0, 0.0
    a, b = a / scale, b / scale
    return float((a - b).norm() / torch.maximum(a.norm(), b.norm())), float((a - b).abs().max())


def _reductions_agree(mode: str, a: Tensor, b: Tensor, tolerance: float) -> bool:
    if not (a.numel() and b.numel()):
        return False
    x, y = (float(getattr(t.double(), mode)()) for t in (a, b))
    return x == y or abs(x - y) <= tolerance * (abs(x) + 4 * float(a.double().norm()) * (mode == "sum"))


def groups(members: Collection[Member], agree: Callable[[Member, Member], bool]) -> list[list[Member]]:
    """The largest first. Each member joins the first group whose first member it agrees with."""
    found: list[list[Member]] = []
    for member in members:
        if group := next((group for group in found if agree(member, group[0])), None):
            group.append(member)
        else:
            found.append([member])
    return sorted(found, key=len, reverse=True)


def classify(
    rule: Rule, before: Tensor, results: Mapping[Config, Tensor], alone: bool, is_read_by: Callable[[Config], bool]
) -> tuple[Mode, str]:
    """Whether an argument rightly depends on the config. `alone` says that no other argument is written by them all.

    A fault must not pass for such an argument, so each kind is recognised by something that a fault does not have.
    """
    found = groups(results, lambda a, b: rule.objection(before, results[a], results[b]) is None)
    if len(found) == 1:
        return "values", ""
    leaders = [results[group[0]] for group in found]
    places = [written(before, t) for t in leaders]
    if not alone and (idle := [group for group, mask in zip(found, places, strict=True) if not mask.any()]):
        # Scratch may reuse an input, but then it takes all of it. A few changed values in an input are a stray write.
        if all(mask.float().mean() < 0.5 for mask in places) and is_read_by(idle[0][0]):
            return "values", ""
        return "none", "only some configs write it, as they would scratch"
    parameter = _parameter_behind(found)
    for (a, in_a), (b, in_b) in itertools.combinations(list(zip(leaders, places, strict=True))[:4], 2):
        ours, theirs, common = _numbers(a[in_a]), _numbers(b[in_b]), in_a & in_b
        if not common.any() or relative_error(_numbers(a[common]), _numbers(b[common]))[0] < _GROSS:
            continue
        uneven = abs(len(ours) - len(theirs)) > 0.1 * len(ours)
        if uneven or (parameter and not _shuffled(ours, theirs, rule.tolerance)):
            modes: tuple[Mode, ...] = ("sum", "max", "min") if uneven else ("sum",)
            for mode in modes:
                if _reductions_agree(mode, ours, theirs, rule.tolerance):
                    return mode, f"it holds partial results, so only their {mode} is compared"
        if uneven and parameter:
            return "none", f"each {parameter} writes another number of values, as for partial results"
    return "values", ""


def _shuffled(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return len(a) == len(b) and relative_error(a.sort().values, b.sort().values)[0] <= tolerance


def _parameter_behind(found: Sequence[Sequence[Config]]) -> str | None:
    """A parameter of which no two values give the same result. A fault would leave the other values agreeing."""
    for name in found[0][0].params:
        values = [{config.params.get(name) for config in group} for group in found]
        if all(len(each) == 1 for each in values) and len(set().union(*values)) > 1:
            return name
    return None
