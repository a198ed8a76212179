"""Finds `act(gate) * up` in an MLP's code, and replaces that one product. The projections are called as before."""

import ast
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fusetune_core.errors import InputError
from fusetune_kernels.ops.glu.api import geglu, swiglu
from fusetune_kernels.patching import source
from fusetune_kernels.patching.classes import (
    Different,
    Function,
    Module,
    agree,
    has_settings,
    is_watched,
    settings_of,
    switch,
)

Tensor = torch.Tensor

_ACTIVATION = re.compile(r"(^|[._])act(ivation)?(_|\d|$)|silu|gelu|swish|nonlin", re.IGNORECASE)
_FORMULAS: dict[str | None, Function] = {  # by GELU's `approximate`
    None: F.silu,
    "none": F.gelu,
    "tanh": partial(F.gelu, approximate="tanh"),
}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Recipe(NamedTuple):
    function: str
    approximate: str | None
    method: str
    expression: str  # how the source names the activation
    activation: Any  # its class, or the function itself
    settings: tuple[tuple[str, Any], ...]
    keywords: tuple[tuple[str, Any], ...]
    kernel: str = "glu"


class _Product(NamedTuple):
    node: ast.BinOp
    activated: ast.Call
    factor: ast.expr  # `activated`, or a variable that holds its result
    up: ast.expr


def _method(module: Any) -> str:
    """transformers' experts hold their weights in one tensor, and its batched implementations call `_apply_gate`."""
    experts = getattr(vars(module).get("config"), "_experts_implementation", None)
    batched = experts in ("auto", "grouped_mm", "batched_mm") and getattr(module, "has_gate", True)
    return "_apply_gate" if batched and hasattr(module, "_apply_gate") else "forward"


def looks_like_one(module: Module) -> bool:
    if not any(map(_ACTIVATION.search, source.names_in(getattr(type(module), _method(module))))):
        return False
    if sum(1 for name, _ in module.named_parameters() if not name.endswith("bias")) < 2:
        return False
    try:
        return any(_products(source.tree_of(getattr(type(module), _method(module)))))
    except Different:
        return any("gate" in name for name, _ in module.named_children())


def _products(tree: ast.FunctionDef) -> Iterator[_Product]:
    names = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
    held = {  # variables that are set once, from a fresh tensor, and read once
        name: statement.value
        for statement in tree.body
        if isinstance(statement, ast.Assign) and (name := source.assigned(statement)) and names.count(name) == 2
        if isinstance(statement.value, ast.Call) and all(isinstance(each, ast.Call) for each in statement.value.args)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            for factor, up in ((node.left, node.right), (node.right, node.left)):
                call = held.get(factor.id) if isinstance(factor, ast.Name) else factor
                if (
                    isinstance(call, ast.Call)
                    and _is_activation(call)
                    and isinstance(up, ast.Call | ast.Name | ast.Subscript)
                ):
                    yield _Product(node, call, factor, up)
                    break


def _is_activation(call: ast.Call) -> bool:
    simple = len(call.args) == 1 and not isinstance(call.args[0], ast.Starred)
    constant = all(each.arg and isinstance(each.value, ast.Constant) for each in call.keywords)
    return simple and constant and _ACTIVATION.search(ast.unparse(call.func)) is not None


def _keywords(call: ast.Call) -> tuple[tuple[str, Any], ...]:
    return tuple((str(each.arg), ast.literal_eval(each.value)) for each in call.keywords)


def recognise(module: Module) -> Recipe:
    reading = source.Reading(module, method := _method(module))
    reached = set(reading.reached())
    call = next((each.activated for each in _products(reading.tree) if each.node in reached), None)
    if call is None:
        raise Different("with its settings, it never multiplies by its activation")
    activation, keywords = reading.value(call.func), _keywords(call)
    if not callable(activation):
        raise Different("its activation is chosen during the call")
    kind, settings, function = activation, {}, activation
    if isinstance(activation, Module):
        if is_watched(activation) or activation.state_dict():
            raise Different("its activation has hooks or weights")
        kind, settings, function = type(activation), settings_of(activation), activation.forward
    for approximate, formula in _FORMULAS.items():
        if _same(partial(function, **dict(keywords)), formula):
            name = "swiglu" if approximate is None else "geglu"
            return Recipe(name, approximate, method, ast.unparse(call.func), kind, tuple(settings.items()), keywords)
    raise Different("its activation differs from SiLU and GELU, in value or in rounding")


def _same(function: Function, formula: Function) -> bool:
    values = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0.1], [1], [3], [300]])
    try:
        for dtype in _DTYPES:
            x = values.to(dtype, copy=True).requires_grad_()
            theirs, ours = function(x), formula(x)
            slopes = [torch.autograd.grad(y.sum(), x)[0] for y in (theirs, ours)]
            if not (agree(theirs, ours) and agree(*slopes)):
                return False
    except Exception:
        return False
    return True


def make_forward(original: Any, recipe: Recipe) -> Function:
    _, approximate, method, expression, kind, settings, keywords, _ = recipe
    fused = swiglu if approximate is None else partial(geglu, approximate=approximate)
    probed, named = getattr(kind, "forward", None), dict(keywords)

    def as_probed(activation: Any) -> bool:
        if type(activation) is not kind:
            return activation is kind
        return kind.forward is probed and not is_watched(activation) and has_settings(activation, settings)

    def product(activation: Any, gate: Any, up: Any) -> Any:
        dense = isinstance(gate, Tensor) and isinstance(up, Tensor) and not (gate.is_nested or up.is_nested)
        if (
            dense
            and gate.dtype is up.dtype
            and up.dtype in _DTYPES
            and gate.shape == up.shape
            and as_probed(activation)
        ):
            try:
                return fused(gate, up)
            except InputError:  # the model's own operators may accept more
                pass
        return activation(gate, **named) * up

    def up_first(up: Any, activation: Any, gate: Any) -> Any:
        return product(activation, gate, up)

    def edit(tree: ast.FunctionDef) -> None:
        for node, call, factor, up in reversed(list(_products(tree))):
            if (ast.unparse(call.func), _keywords(call)) == (expression, keywords):
                gate = call.args[0] if factor is call else factor
                if factor is not call:
                    source.substitute(tree, call, call.args[0])
                if (
                    factor is node.left
                ):  # the operands are evaluated in their own order, as they may draw random numbers
                    source.substitute(tree, node, source.call("product", call.func, gate, up))
                else:
                    source.substitute(tree, node, source.call("up_first", up, call.func, gate))

    return switch(
        original, source.rewritten(getattr(original, method), edit, product=product, up_first=up_first), method
    )
