"""Recognises an attention module's RoPE by what it computes, and points that one module at the fused kernel.

transformers shares one `apply_rotary_pos_emb` among all the models of a family, so it must stay as it is. The patched
class gets a copy of `forward` whose code reads another global name instead.
"""

import ast
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusetune_core.errors import InputError
from fusetune_kernels.ops.rope import reference
from fusetune_kernels.ops.rope.api import rotate_pair
from fusetune_kernels.ops.rope.arguments import Options
from fusetune_kernels.patching import source
from fusetune_kernels.patching.classes import Different, Module, agree, probing, redecorated, switch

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


_probed: dict[Any, Recipe | None] = {}  # by function, since a library may replace a file's at any time


def looks_like_one(module: Module) -> bool:
    return any(name.startswith("apply_") and "rot" in name for name in source.names_in(type(module).forward))


def recognise(module: Module) -> Recipe:
    forward = inspect.unwrap(type(module).forward)
    function = forward.__globals__.get(_NAME)
    if _NAME not in forward.__code__.co_names or function is None or hasattr(module, _NAME):
        raise Different(f"it does not call its file's {_NAME}")
    _require_a_call(module)
    if (recipe := _probe(function)) is None:
        raise Different(f"its {_NAME} differs from RoPE on (q, k, cos, sin), in value or in rounding")
    return recipe


def _require_a_call(module: Module) -> None:
    try:
        nodes = list(source.Reading(module).reached())
    except Different:  # the swap itself needs no source
        return
    calls = [node for node in nodes if isinstance(node, ast.Call) and source.is_name(node.func, _NAME)]
    if not any(source.is_name(node, _NAME) for node in nodes):
        raise Different(f"with its settings, it never calls {_NAME}")
    if calls and not any(map(_gives_four_arguments, calls)):
        raise Different(f"it calls {_NAME} with other arguments than (q, k, cos, sin)")


def _gives_four_arguments(call: ast.Call) -> bool:
    return not call.keywords and (len(call.args) == 4 or any(isinstance(each, ast.Starred) for each in call.args))


def _probe(function: Callable[..., Any]) -> Recipe | None:
    if function not in _probed:
        with probing():
            pairing = next((each for each in (False, True) if _same(function, each, 16)), None)
            _probed[function] = None if pairing is None else Recipe(pairing, _same(function, pairing, 4))
    return _probed[function]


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


def _fused(space: dict[str, Any], recipe: Recipe) -> Callable[..., Any]:
    interleaved, partial, _ = recipe

    def apply(*args: Any, **named: Any) -> Any:
        own = space[_NAME]
        if len(args) == 4 and not named and _probed.get(own) == recipe and _as_probed(partial, *args):
            q, k, cos, sin = args
            if q.dtype != cos.dtype:  # under autocast the tables are fp32, and so is the model's product
                q, k = q.float(), k.float()
            try:
                return rotate_pair(q, k, cos, sin, interleaved)
            except InputError:  # the model's own function may accept more
                pass
        return own(*args, **named)

    return apply


def make_forward(original: Any, recipe: Recipe) -> Callable[..., Any]:
    space = getattr(inspect.unwrap(original.forward), "__globals__", {})
    if _NAME not in space:
        raise Different(f"it does not call its file's {_NAME}")
    _probe(space[_NAME])
    name = f"_fusetune_rope_{recipe.interleaved:d}{recipe.partial:d}"
    space.setdefault(name, _fused(space, recipe))

    def renamed(function: Any) -> tuple[Any, Any]:
        names = tuple(name if each == _NAME else each for each in function.__code__.co_names)
        return function.__code__.replace(co_names=names), function.__closure__

    return switch(original, redecorated(original.forward, renamed))
