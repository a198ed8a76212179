"""Has a transformers language model compute its loss from the hidden states, without the logits.

In the model's `forward`, the head's call gives `Logits`, which only notes what is done to it. The loss function's call
then runs the fused kernel, or computes the real logits if the kernel cannot give the same loss.
"""

import ast
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fusetune_kernels.ops.cross_entropy.api import fused_linear_cross_entropy
from fusetune_kernels.patching import source
from fusetune_kernels.patching.classes import Different, Function, Module, agree, is_watched, switch

Tensor = torch.Tensor

KERNEL = "cross_entropy"
_LINEAR = torch.nn.Linear.forward
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CASTS = ("float", "contiguous")


class Recipe(NamedTuple):
    head: str  # the attribute that holds it
    loss_function: Function
    kernel: str = KERNEL


class Logits:
    """`head(x)`, and the steps applied to it since. They come to `scale * z`, or `scale * tanh(inner * z)`."""

    def __init__(self, head: Any, x: Tensor, steps: Any = (), scale: float = 1.0, inner: float | None = None) -> None:
        self.head, self.x, self.steps, self.scale, self.inner = head, x, steps, scale, inner

    def computed(self) -> Any:
        logits = self.head(self.x)
        for step, *args in self.steps:
            logits = step(logits, *args)
        return logits

    def _then(self, step: tuple[Any, ...], scale: float, inner: float | None) -> "Logits":
        return Logits(self.head, self.x, (*self.steps, step), scale, inner)

    def __mul__(self, by: Any) -> Any:
        if isinstance(by, int | float) and by > 0:
            return self._then((operator.mul, by), self.scale * by, self.inner)
        return self.computed() * by

    __rmul__ = __mul__

    def __truediv__(self, by: Any) -> Any:
        if isinstance(by, int | float) and by > 0:
            return self._then((operator.truediv, by), self.scale / by, self.inner)
        return self.computed() / by

    def tanh(self) -> Any:
        return self._then((torch.tanh,), 1.0, self.scale) if self.inner is None else self.computed().tanh()

    def contiguous(self) -> "Logits":
        return self

    def float(self) -> "Logits":
        return self._then((Tensor.float,), self.scale, self.inner)


def _causal_loss(
    cross_entropy: Function,
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, around a function that takes the place of `F.cross_entropy`."""
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = cross_entropy(logits, shift_labels.reshape(-1), ignore_index=ignore_index, reduction=reduction)
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)


def _fused(logits: Logits, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    weight, bias = logits.head.weight, logits.head.bias
    x = logits.x.reshape(-1, weight.shape[1]).to(weight.device)
    scale, softcap = (logits.scale, None) if logits.inner is None else (logits.inner * logits.scale, logits.scale)
    if abs(scale - 1) > 1e-12:
        x, bias = x * scale, None if bias is None else bias * scale
    return fused_linear_cross_entropy(
        x, weight, target.to(x.device), bias, ignore_index=ignore_index, reduction=reduction, softcap=softcap
    )


def _is_causal_loss(function: Function) -> bool:
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(2, 5, 7, generator=generator) * 9, torch.randint(7, (2, 5), generator=generator)
    cases: list[dict[str, Any]] = [{}, {"num_items_in_batch": 3}, {"shift_labels": labels.flip(1)}, {"ignore_index": 2}]
    try:
        for case in cases:
            given = labels.masked_fill(labels == labels[0, 2], case.get("ignore_index", -100))
            expected = _causal_loss(F.cross_entropy, logits.view(-1, 7), given, 7, **case)
            if not agree(function(logits=logits, labels=given, vocab_size=7, **case), expected):
                return False
    except Exception:
        return False
    return True


def _why_not(head: Any) -> str | None:
    if type(head) is not torch.nn.Linear or type(head).forward is not _LINEAR:
        return f"it is a {type(head).__name__} with code of its own, not a plain Linear"
    if is_watched(head) or getattr(getattr(head, "_hf_hook", None), "offload", False):
        return "it has hooks, or another library has wrapped it"
    weight = head.weight
    if type(weight) not in (torch.nn.Parameter, Tensor) or weight.dtype not in _DTYPES or weight.dim() != 2:
        return "its weight is quantised, sharded or in fp64"
    return None


def looks_like_one(module: Module) -> bool:
    return hasattr(type(module), "get_output_embeddings") and "loss_function" in source.names_in(type(module).forward)


def head_of(module: Any) -> str | None:
    head = module.get_output_embeddings()
    return next((name for name, child in module.named_children() if child is head), None)


def recognise(module: Any, head: str) -> Recipe:
    if why := _why_not(getattr(module, head)):
        raise Different(why)
    if not _is_causal_loss(module.loss_function):
        raise Different("the model's loss function is not the cross-entropy of the next token")
    return Recipe(head, module.loss_function)


def _operand(node: Any) -> list[Any]:
    """Where the logits may be, if `node` is a step that `Logits` can note."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div):
        return [node.left, node.right] if isinstance(node.op, ast.Mult) else [node.left]
    if isinstance(node, ast.Attribute) and node.attr in (*_CASTS, "tanh"):
        return [node.value]
    if isinstance(node, ast.Call) and not node.keywords:
        if ast.unparse(node.func) == "torch.tanh":
            return node.args[:1]
        return [node.func] if isinstance(node.func, ast.Attribute) and not node.args else []
    return []


def _edit(tree: ast.FunctionDef, head: str) -> None:
    parents: dict[Any, Any] = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    heads = [node for node in parents if source.attribute_called(node, tree) == head]
    losses = [node for node in parents if source.attribute_called(node, tree) == "loss_function"]
    if len(heads) != 1 or len(heads[0].args) != 1 or heads[0].keywords or len(losses) != 1:
        raise Different("the model does not call it, and its loss function, exactly once")
    if "labels" not in (each.arg for each in (*tree.args.args, *tree.args.kwonlyargs)):
        raise Different("the model takes no labels")
    tanhs: list[Any] = []

    def last_step(node: Any) -> Any:
        while node in _operand(parents[node]):
            node = parents[node]
            if isinstance(node, ast.Call) and node.args:
                tanhs.append(node)
        return node

    name = source.assigned(parents[last_step(heads[0])])
    uses = [node for node in parents if name and source.is_name(node, name) and isinstance(node.ctx, ast.Load)]
    given = [*losses[0].args[:1], *(each.value for each in losses[0].keywords if each.arg == "logits")]
    returned: list[Any] = []
    for use in (each for each in uses if each not in given):
        parent = parents[use]
        if isinstance(parent, ast.Tuple) or (isinstance(parent, ast.keyword) and parent.arg == "logits"):
            while not isinstance(parent, ast.stmt):
                parent = parents[parent]
            if isinstance(parent, ast.Return) or source.assigned(parent) in ("output", "outputs"):
                returned.append(use)
                continue
        if source.assigned(parents[last_step(use)]) != name:
            raise Different("the model does more with the logits than scale them, cap them and return them")
    changed = any(isinstance(node, ast.AugAssign) and source.is_name(node.target, name or "") for node in parents)
    if changed or not any(each in uses for each in given):
        raise Different("the logits do not go straight to the model's loss function")

    function = losses[0].func
    for node in tanhs:
        node.func, node.args = ast.Attribute(node.args[0], "tanh", ast.Load()), []
    for use in returned:
        source.substitute(tree, use, source.call("returned", use))
    labels = ast.Name("labels", ast.Load())
    source.substitute(tree, heads[0], source.call("logits", heads[0].func, heads[0].args[0], labels, function))
    source.substitute(tree, losses[0], source.call("loss", function, *losses[0].args, keywords=losses[0].keywords))


def _returned(logits: Any) -> Any:
    return None if isinstance(logits, Logits) else logits


def _loss(function: Function, /, *args: Any, **named: Any) -> Any:
    deferred = isinstance(args[0] if args else named["logits"], Logits)
    return _causal_loss(_fused, *args, **named) if deferred else function(*args, **named)


def make_forward(original: Any, recipe: Recipe) -> Function:
    probed = recipe.loss_function

    def logits(head: Any, x: Any, labels: Any, function: Function) -> Any:
        if isinstance(labels, Tensor) and function is probed and _why_not(head) is None:
            return Logits(head, x)
        return head(x)

    fused = source.rewritten(
        original.forward, lambda tree: _edit(tree, recipe.head), logits=logits, loss=_loss, returned=_returned
    )
    return switch(original, fused, when_compiled=True)
