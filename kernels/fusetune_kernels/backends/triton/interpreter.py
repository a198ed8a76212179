"""Makes Triton's interpreter compute what a GPU would, where it otherwise fails or silently gives garbage."""

import ast
import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl


def repair_if_on() -> None:
    if triton.knobs.runtime.interpret:
        importlib.import_module("triton.runtime.interpreter")  # under `tune exec`, this calls us again
        _repair()


@cache
def _repair() -> None:
    interpreter: Any = importlib.import_module("triton.runtime.interpreter")
    builder, truncate = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.cast_impl

    def cast(self: Any, source: Any, target: Any) -> Any:
        """It would round to bf16 towards zero, and take the bits of a bf16 value for an integer."""
        if tl.bfloat16 not in (source.dtype.scalar, target.scalar) or source.dtype.scalar == target.scalar:
            return truncate(self, source, target)
        wide = truncate(self, source, tl.float32)
        if target.scalar != tl.bfloat16:
            return truncate(self, wide, target)
        return interpreter.TensorHandle(torch.tensor(wide.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def widening(operation: Callable[..., Any]) -> Callable[..., Any]:
        """It would do arithmetic on the bits of bf16 values."""

        def widened(self: Any, *args: Any) -> Any:
            halves = [isinstance(arg, interpreter.TensorHandle) and arg.dtype.scalar == tl.bfloat16 for arg in args]
            if not any(halves):
                return operation(self, *args)
            result = operation(
                self, *(cast(self, a, tl.float32) if h else a for a, h in zip(args, halves, strict=True))
            )
            rounds = result.data.dtype.kind == "f" and (operation.__name__ != "create_dot" or halves[2])
            return cast(self, result, tl.bfloat16) if rounds else result

        return widened

    builder.cast_impl = cast
    for name in ("binary_op", "unary_op", "ternary_op", "create_dot"):
        setattr(builder, name, widening(getattr(builder, name)))
    interpreter.ASTTransformer.visit_For = _index_as_tensor


def _index_as_tensor(transformer: Any, loop: ast.For) -> Any:
    """A loop's index is a tensor when compiled, and would be a Python int here. An assignment converts it."""
    if isinstance(loop.target, ast.Name) and ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
        assignment = ast.parse(f"{loop.target.id} = {loop.target.id}").body[0]
        for node in ast.walk(assignment):
            ast.copy_location(node, loop.target)
        loop.body.insert(0, assignment)
    return transformer.generic_visit(loop)
