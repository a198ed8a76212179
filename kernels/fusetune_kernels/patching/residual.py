"""Finds a sum that goes straight into a patched RMSNorm, and has the norm's kernel do the addition too."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from fusetune_kernels.patching import source
from fusetune_kernels.patching.classes import Different, Function, Module, is_watched, switch
from fusetune_kernels.patching.norms import Sum

_NORMED = "_fusetune_normed"
_CONDITIONAL = ast.IfExp | ast.BoolOp | ast.Lambda | ast.comprehension | ast.NamedExpr


class Recipe(NamedTuple):
    norms: tuple[str, ...]  # the attributes that hold them


def _takes_a_sum(norm: Any) -> bool:
    forward = getattr(type(norm), "forward", None)
    return forward is not None and getattr(forward, "sum_taker", None) is forward and not is_watched(norm)


def recognise(module: Module) -> Recipe | None:
    norms = [name for name, child in module.named_children() if _takes_a_sum(child)]
    if not set(norms) & set(source.names_in(type(module).forward)):
        return None
    try:
        reading = source.Reading(module)
    except Different:
        return None
    reached = set(reading.reached())
    found = {name for total, _, name in _sums(reading.tree) if total in reached and name in norms}
    return Recipe(tuple(sorted(found))) if found else None


def _sums(tree: ast.FunctionDef) -> Iterator[tuple[Any, Any, str]]:
    """`h = a + b`, then any `other = h`, then a statement whose first call is `self.NAME(h)`."""
    for block in source.blocks(tree):
        for at, total in enumerate(block):
            name = source.assigned(total)
            if not (name and isinstance(total.value, ast.BinOp) and isinstance(total.value.op, ast.Add)):
                continue
            later = (
                each for each in block[at + 1 :] if not (source.assigned(each) and source.is_name(each.value, name))
            )
            user = next(later, None)
            if not isinstance(user, ast.Assign | ast.Return) or any(
                isinstance(n, _CONDITIONAL) for n in ast.walk(user)
            ):
                continue
            calls = [node for node in ast.walk(user) if isinstance(node, ast.Call)]
            if not calls or not all(calls[-1] in ast.walk(each) for each in calls):
                continue
            first, norm = calls[-1], source.attribute_called(calls[-1], tree)
            if norm and len(first.args) == 1 and source.is_name(first.args[0], name) and not first.keywords:
                yield total, first, norm


def _add_and_norm(norm: Any, a: Any, b: Any) -> tuple[Any, Any]:
    if not is_compiling() and _takes_a_sum(norm):  # torch.export keeps the modules' calls
        return norm.forward(Sum(a, b))
    total = a + b
    return norm(total), total


def make_forward(original: Any, recipe: Recipe) -> Function:
    def edit(tree: ast.FunctionDef) -> None:
        for at, (total, call, norm) in enumerate(list(_sums(tree))):
            if norm in recipe.norms:
                source.substitute(tree, call, ast.Name(f"{_NORMED}{at}", ast.Load()))
                total.targets = [ast.Tuple([ast.Name(f"{_NORMED}{at}", ast.Store()), *total.targets], ast.Store())]
                total.value = source.call("add_and_norm", call.func, total.value.left, total.value.right)

    return switch(original, source.rewritten(original.forward, edit, add_and_norm=_add_and_norm))
