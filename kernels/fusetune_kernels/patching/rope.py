"""Recognises an attention module's RoPE by what it computes, and points that one module at the fused kernel.

transformers shares one `apply_rotary_pos_emb` among all the models of a family, so it must stay as it is. The patched
class gets a copy of `forward` whose code reads another global name instead.
"""

import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch

from fusetune_core.errors import InputError
from fusetune_kernels.ops.rope import reference
from fusetune_kernels.ops.rope.api import rotate_heads_first
from fusetune_kernels.ops.rope.arguments import Options
from fusetune_kernels.patching.classes import Different, Module, agree

Tensor = torch.Tensor

_NAME = "apply_rotary_pos_emb"
_PROBES = (  # the dtype of q and k, the tables' dtype, and the tables' batch size
    (torch.float32, torch.float32, 2),
    (torch.bfloat16, torch.bfloat16, 2),
    (torch.float16, torch.float16, 1),
    (torch.bfloat16, torch.float32, 1),
)


class Recipe(NamedTuple):
    interleaved: bool
    partial: bool  # whether channels past the tables' width pass through
    kernel: str = "rope"


def looks_like_one(module: Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and any(name.startswith("apply_") and "rot" in name for name in code.co_names)


def recognise(module: Module) -> Recipe:
    forward = inspect.unwrap(type(module).forward)
    function = forward.__globals__.get(_NAME)
    if _NAME not in forward.__code__.co_names or function is None or hasattr(module, _NAME):
        raise Different(f"it does not call its file's {_NAME}")
    for interleaved in (False, True):
        if _same(function, interleaved, 16):
            return Recipe(interleaved, _same(function, interleaved, 4))
    raise Different(f"its {_NAME} differs from RoPE on (q, k, cos, sin), in value or in rounding")


def _same(function: Callable[..., Any], interleaved: bool, rot: int) -> bool:
    generator, options = (
        torch.Generator().manual_seed(0),
        Options("bhsd", "interleaved" if interleaved else "half", True),
    )
    for dtype, table_dtype, entries in _PROBES:
        shapes = (2, 6, 5, 16), (2, 3, 5, 16), (entries, 5, rot), (entries, 5, rot)
        q, k, cos, sin = (torch.randn(shape, generator=generator).to(table_dtype) for shape in shapes)
        q, k = q.to(dtype), k.to(dtype)
        expected = [reference.rope(t.to(table_dtype), cos, sin, None, None, options) for t in (q, k)]
        try:
            if not all(agree(*pair) for pair in zip(function(q, k, cos, sin), expected, strict=True)):
                return False
        except Exception:
            return False
    return True


def _as_probed(partial: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """False for a call that leans on broadcasting or type promotion in a way that the probe did not."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        return False  # such as torch.fx's proxies
    q_shape, k_shape, table = q.shape, k.shape, cos.shape
    return (
        (len(q_shape), len(k_shape), len(table)) == (4, 4, 3)
        and q_shape[2] == k_shape[2] == table[1]
        and (partial or q_shape[3] == table[2])
        and (table[0] == 1 or table[0] == q_shape[0] == k_shape[0])
        and q.dtype == k.dtype
        and (q.dtype == cos.dtype or (cos.dtype == torch.float32 and q.dtype != torch.float64))
    )


def _fused(original: Callable[..., Any], interleaved: bool, partial: bool) -> Callable[..., Any]:
    def apply(*args: Any, **named: Any) -> Any:
        if len(args) == 4 and not named and _as_probed(partial, *args):
            q, k, cos, sin = args
            if q.dtype != cos.dtype:  # under autocast the tables are fp32, and so is the model's product
                q, k = q.float(), k.float()
            try:
                return rotate_heads_first(q, cos, sin, interleaved), rotate_heads_first(k, cos, sin, interleaved)
            except InputError:  # the model's own function may accept more
                return original(*args)
        return original(*args, **named)

    return apply


def make_forward(original: Any, recipe: Recipe) -> Callable[..., Any]:
    space = inspect.unwrap(original.forward).__globals__
    name = f"_fusetune_rope_{id(space[_NAME])}_{recipe.interleaved:d}{recipe.partial:d}"
    space.setdefault(name, _fused(space[_NAME], recipe.interleaved, recipe.partial))
    return _renamed(original.forward, name)


def _renamed(function: Any, name: str) -> FunctionType:
    """A copy of `function`, inside copies of its decorators, that reads the global `name` in place of ours."""
    code, cells, inner = function.__code__, function.__closure__, getattr(function, "__wrapped__", None)
    if inner is None:
        code = code.replace(co_names=tuple(name if each == _NAME else each for each in code.co_names))
    elif any(cell.cell_contents is inner for cell in cells or ()):
        new_inner = _renamed(inner, name)
        cells = tuple(CellType(new_inner) if cell.cell_contents is inner else cell for cell in cells)
    else:
        raise Different("its forward has a decorator that cannot be copied")
    made = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__, made.__annotations__ = function.__kwdefaults__, function.__annotations__
    made.__dict__.update(function.__dict__, **({} if inner is None else {"__wrapped__": new_inner}))
    return made
