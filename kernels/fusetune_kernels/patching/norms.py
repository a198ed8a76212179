"""Recognises a norm by what it computes, and gives it a fused `forward`."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusetune_kernels.ops.norm import reference
from fusetune_kernels.ops.norm.api import fused_layer_norm, rms_norm
from fusetune_kernels.ops.norm.arguments import ROUNDINGS, Options
from fusetune_kernels.patching.classes import Different, Module, agree

Tensor = torch.Tensor

_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_DTYPES = (  # of the input and of the parameters
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
)


class Recipe(NamedTuple):
    kernel: str
    rounding: str = "once"
    eps: str = "eps"  # the attribute that holds it
    own_shape: bool = True  # whether `normalized_shape` gives the axes, rather than the weight


def looks_like_one(module: Module) -> bool:
    """Only picks what is worth probing and reporting."""
    if isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm):
        return True
    has_eps = any(hasattr(module, name) for name in _EPS_NAMES)
    return "norm" in type(module).__name__.lower() or (has_eps and hasattr(module, "weight"))


def recognise(module: Module) -> Recipe:
    forward = type(module).forward
    if forward is torch.nn.LayerNorm.forward:
        return Recipe("layer_norm")
    if forward is torch.nn.RMSNorm.forward:
        return Recipe("rms_norm")
    if len(inspect.signature(forward).parameters) != 2:
        raise Different("its forward takes more than the input")
    extra = {name for name, _ in (*module.named_parameters(), *module.named_buffers())} - {"weight", "bias"}
    if extra or next(module.children(), None) is not None:
        raise Different("it holds more than a weight and a bias")
    eps = next((name for name in _EPS_NAMES if isinstance(getattr(module, name, None), float)), None)
    weight = module._parameters.get("weight")
    if eps is None or weight is None or weight.dim() == 0:
        raise Different("it has no weight or no epsilon to compare with")
    recipes = [Recipe("layer_norm", "once", eps, False)]
    if getattr(module, "bias", None) is None:
        recipes += [Recipe("rms_norm", rounding, eps, False) for rounding in ROUNDINGS]
    for dtypes in _DTYPES:
        try:
            recipes = _survivors(module, recipes, *dtypes)
        except Exception as error:
            if dtypes[0] == dtypes[1]:  # a module that refuses mixed dtypes is never given them
                raise Different(f"it failed on a test input: {type(error).__name__}: {error}") from None
    if not recipes:
        raise Different("its results differ from those of RMSNorm and LayerNorm, in value or in rounding")
    return recipes[0]


def _survivors(module: Any, recipes: list[Recipe], dtype: torch.dtype, weight_dtype: torch.dtype) -> list[Recipe]:
    """The recipes that agree with a copy of the module that has random parameters. Hooks are not run."""
    generator, shape = torch.Generator().manual_seed(0), tuple(module.weight.shape)
    twin = copy.copy(module)
    twin._parameters = {
        name: None if old is None else torch.randn(old.shape, generator=generator, dtype=torch.float32).to(weight_dtype)
        for name, old in module._parameters.items()
    }
    rows = max(4, 256 // module.weight.numel())
    for training, lead in ((True, (4, rows)), (False, (4, 2, rows))):
        twin.training = training
        # A mean shows whether it is subtracted, tiny rows show where epsilon goes, and large ones show any clamping.
        scales = torch.tensor([1, 1e-3, 0.03, 300]).view(4, *[1] * (len(lead) + len(shape) - 1))
        x = ((torch.randn(*lead, *shape, generator=generator) + 0.5) * scales).to(dtype).requires_grad_()
        actual = type(module).forward(twin, x)
        recipes = [recipe for recipe in recipes if _same(actual, _expected(twin, recipe, x), x, scales)]
    return recipes


def _expected(module: Any, recipe: Recipe, x: Tensor) -> Tensor:
    centered = recipe.kernel == "layer_norm"
    options = Options(centered, tuple(module.weight.shape), getattr(module, recipe.eps), recipe.rounding, False)
    return reference.forward(x, module.weight, getattr(module, "bias", None), reference.moments(x, options), options)


def _same(actual: Any, expected: Tensor, x: Tensor, scales: Tensor) -> bool:
    if not agree(actual, expected):
        return False
    if x.dtype != torch.float32:
        return True
    theirs, ours = (
        torch.autograd.grad(y, x, expected.detach().sin(), retain_graph=True)[0] for y in (actual, expected)
    )
    return torch.allclose(theirs * scales, ours * scales, rtol=0.02, atol=0.02)


def make_forward(original: Any, recipe: Recipe) -> Callable[..., Any]:
    kernel, rounding, eps, own_shape = recipe

    def forward(self: Any, x: Any = None, /, **named: Tensor) -> Any:
        if x is None:
            (x,) = named.values()
        if x.dtype is torch.float64 or x.is_nested:  # the probe says nothing of these
            return original.forward(self, x)
        weight = self.weight
        shape = self.normalized_shape if own_shape else weight.shape
        if kernel == "rms_norm":
            return rms_norm(x, shape, weight, getattr(self, eps), None, rounding)
        return fused_layer_norm(x, shape, weight, getattr(self, "bias", None), getattr(self, eps))

    return forward
