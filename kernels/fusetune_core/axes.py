"""The axes that a kernel is swept over, and how their values may be spelled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from fusetune_core.errors import InputError, unknown
from fusetune_core.fields import Limits, Name, Record
from fusetune_core.types import PASSES, Scalar, spell

_DTYPES = {
    "fp32": ("float32", "float", "f32"),
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half", "f16"),
    "fp64": ("float64", "double", "f64"),
}
_DTYPE_ALIASES = {alias: name for name, aliases in _DTYPES.items() for alias in aliases}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def dtype_name(given: object) -> str:
    """One name for `BF16`, `bfloat16` and `torch.bfloat16`. Other dtypes keep torch's name."""
    name = str(given).strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


@dataclass(frozen=True)
class Axis(Record):
    """One thing that a sweep varies.

    A `size` is a positive number, whole if its default is, and lookup may use the nearest measured value. An
    `option` or a `layout` must match exactly, and is one of `choices` if there are any. Layouts give the same values
    from differently arranged memory, so their times can be compared.
    """

    name: Name
    default: Scalar
    role: Literal["size", "option", "layout"] = "size"
    choices: Annotated[tuple[Scalar, ...], Limits(max_length=1000)] = ()
    help: str = ""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(data["name"], data["default"], data["role"], tuple(data["choices"]), data["help"])

    def parse(self, given: object) -> Scalar:
        """The value that a flag or a spec means by `given`."""
        text = "none" if given is None else str(given).strip().lower()
        if isinstance(self.default, bool):
            if text not in _BOOLEANS:
                raise unknown(self.name, given, ("false", "true"))
            return _BOOLEANS[text]
        if self.choices:
            spelled = {spell(choice).lower(): choice for choice in self.choices}
            for form in (text, dtype_name(text)):
                if form in spelled:
                    return spelled[form]
            raise unknown(self.name, given, spelled)
        return str(given).strip() if isinstance(self.default, str) else self._number(text)

    def _number(self, text: str) -> int | float:
        whole, positive = isinstance(self.default, int), self.role == "size"
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not abs(value) <= 2**53 or (whole and not value.is_integer()) or (positive and value <= 0):
            kind = f"{'positive ' * positive}{'whole ' * whole}number"
            raise InputError(f"{self.name} must be a {kind} up to 2**53, not {text!r:.50}")
        return int(value) if whole else value


DTYPE = Axis("dtype", "bf16", "option", ("fp32", "bf16", "fp16"), "element type of the main input")
PASS = Axis("pass", "forward", "option", PASSES, "forward and backward are tuned separately")
