"""Recognises a norm by what it computes, and gives it a fused `forward`."""

import copy
import inspect
from collections.abc import Callable
from numbers import Real
from types import NoneType
from typing import Any, NamedTuple

import torch

from fusetune_core.errors import InputError
from fusetune_kernels.ops.norm import reference
from fusetune_kernels.ops.norm.api import fused_layer_norm, is_widened, rms_norm
from fusetune_kernels.ops.norm.arguments import ROUNDINGS, Options
from fusetune_kernels.patching.classes import Different, Module, agree, compiling, disguised, has_settings, settings_of

Tensor = torch.Tensor

_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_EPS_TYPES: Any = (float, NoneType, Real)  # a float is a Real, but is quicker to recognise alone
_DTYPES = (  # of the input and of the parameters
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float16),
    (torch.bfloat16, torch.float32),
    (torch.float32, torch.bfloat16),
)
_ANY_WIDTH = (-1,)
_TRIAL_WIDTH = (1030,)  # no usual group size divides it


class Sum(NamedTuple):
    """Given to a patched RMSNorm in place of `a + b`. It then returns its output and that sum."""

    a: Any
    b: Any


class Recipe(NamedTuple):
    kernel: str
    rounding: str = "once"
    eps: str = "eps"  # the attribute that holds it
    own_shape: bool = True  # whether `normalized_shape` gives the axes, rather than the weight
    shape: tuple[int, ...] | None = None  # the weight's, when it was probed
    settings: tuple[tuple[str, Any], ...] = ()  # the module's other attributes then, which may choose its formula
    mixed: bool = True  # whether it is also the kernel's formula when the input and the weight differ in dtype


def looks_like_one(module: Module) -> bool:
    """Only picks what is worth probing and reporting."""
    if isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm):
        return True
    has_eps = any(hasattr(module, name) for name in _EPS_NAMES)
    return "norm" in type(module).__name__.lower() or (has_eps and hasattr(module, "weight"))


def recognise(module: Module) -> Recipe:
    forward = type(module).forward
    if getattr(forward, "__globals__", None) is vars(torch.nn.modules.normalization):  # no library has replaced it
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
    weight, bias = dict(module.named_parameters()).get("weight"), getattr(module, "bias", None)
    if eps is None or weight is None or torch.nn.parameter.is_lazy(weight) or weight.dim() == 0:
        raise Different("it has no weight or no epsilon to compare with")
    if not isinstance(bias, Tensor | None):
        raise Different("its bias is not a tensor")
    recipes = [Recipe("layer_norm", "once", eps, False)]
    if bias is None:
        recipes += [Recipe("rms_norm", rounding, eps, False) for rounding in ROUNDINGS]
    # ZeRO-3 keeps a parameter empty between calls.
    shape = tuple(weight.shape if weight.numel() else getattr(weight, "ds_shape", _ANY_WIDTH))
    alike: list[Recipe] = []
    for dtypes in _DTYPES:
        try:
            recipes = _survivors(module, recipes, _TRIAL_WIDTH if shape == _ANY_WIDTH else shape, *dtypes)
        except Exception as error:
            if dtypes[0] == dtypes[1]:  # a module that refuses mixed dtypes is never given them
                raise Different(f"it failed on a test input: {type(error).__name__}: {error}") from None
        alike = recipes if dtypes[0] == dtypes[1] else alike
    recipes = recipes or [recipe._replace(mixed=False) for recipe in alike]  # such as T5's
    if not recipes:
        raise Different("its results differ from those of RMSNorm and LayerNorm, in value or in rounding")
    settings = {name: value for name, value in settings_of(module).items() if name != eps}
    if bias is None and (hasattr(module, "bias") or recipes[0].kernel == "layer_norm"):
        settings["bias"] = None
    return recipes[0]._replace(shape=shape, settings=tuple(settings.items()))


def _survivors(
    module: Any, recipes: list[Recipe], shape: tuple[int, ...], dtype: torch.dtype, weight_dtype: torch.dtype
) -> list[Recipe]:
    """The recipes that agree with a copy of the module that has random parameters. Hooks are not run."""
    generator = torch.Generator().manual_seed(0)
    twin = copy.copy(module)
    for name in ("weight", "bias"):
        if (old := getattr(module, name, None)) is not None:  # `setattr` would reach the table that the two share
            vars(twin)[name] = torch.randn(
                old.shape if old.numel() else shape, generator=generator, dtype=torch.float32
            ).to(weight_dtype)
    rows = max(4, 256 // max(1, twin.weight.numel()))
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
    """A call that the probe says nothing of, or that the kernel refuses, goes to the module's own `forward`."""
    kernel, rounding, eps_name, own_shape, probed_shape, settings, mixed = recipe
    centered, probed = kernel == "layer_norm", original.forward

    def as_probed(module: Any, x: Tensor, weight: Any, eps: Any) -> bool:
        if eps is None or not isinstance(weight, Tensor) or (settings and not has_settings(module, settings)):
            return False
        if not mixed and x.dtype is not weight.dtype:
            return False
        if not x.is_cpu and is_widened(centered, x, rounding):  # autocast may or may not widen the module's formula
            return False
        return (
            weight.shape == probed_shape or probed_shape is None or (probed_shape == _ANY_WIDTH and weight.dim() == 1)
        )

    def fused(module: Any, x: Any, residual: Any = None) -> Any:
        """Returns None for a call that is not the kernel's."""
        if compiling() or original.forward is not probed:
            return None
        if isinstance(x, Tensor) and x.dtype is not torch.float64 and not x.is_nested:
            weight, eps = module.weight, getattr(module, eps_name)
            try:
                if isinstance(eps, _EPS_TYPES) and (own_shape or as_probed(module, x, weight, eps)):
                    shape = module.normalized_shape if own_shape else weight.shape
                    if centered:
                        return fused_layer_norm(x, shape, weight, getattr(module, "bias", None), eps)
                    return rms_norm(x, shape, weight, eps, residual, rounding)
            except InputError:
                if x.is_quantized:  # `convert` goes by a module's exact class, so it has left this one in floats
                    raise InputError("a patched norm cannot be quantized: call patch_model after `convert`") from None
        return None

    def run(module: Any, x: Any) -> Any:
        if type(x) is not Sum:
            out = fused(module, x)
            return original.forward(module, x) if out is None else out
        a, b = x
        # Other tensors, such as DTensors and nested ones, may need more of an addition than the kernel does.
        plain = type(a) is type(b) is Tensor and a.dtype is b.dtype and not (a.is_nested or b.is_nested)
        if plain and a.shape == b.shape and (both := fused(module, a, b)) is not None:
            return both
        total = a + b
        return run(module, total), total

    def forward(self: Any, x: Any = None, /, **named: Tensor) -> Any:
        if x is None:
            (x,) = named.values()
        return run(self, x)

    made: Any = disguised(forward, probed)
    if not centered:
        made.sum_taker = made  # a wrapper copies the attribute, but is not its value
    return made
