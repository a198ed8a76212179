"""`patch_model`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fusetune_core.errors import unknown
from fusetune_kernels.ops.norm.api import FusedLayerNorm, FusedRMSNorm
from fusetune_kernels.patching import attention, glu, norms, residual, rope
from fusetune_kernels.patching import loss as losses
from fusetune_kernels.patching.classes import Different, Module, is_patched, patch, probing
from fusetune_kernels.patching.report import Patched

KERNELS = ("rms_norm", "layer_norm", "rope", "glu", "swiglu", "geglu", "attention", "residual", losses.KERNEL)
_KINDS: dict[Any, set[str]] = {rope: {"rope"}, norms: {"rms_norm", "layer_norm"}, glu: {"glu", "swiglu", "geglu"}}


def patch_model(model: torch.nn.Module, *, only: str | Iterable[str] | None = None, loss: bool = False) -> Patched:
    """Swaps the fused kernels into `model`, in place, and returns what it swapped.

    It covers norms and their residual adds, RoPE, gated MLPs and a transformers model's attention. With `loss`, a
    language model that is given labels computes its loss without the logits, and returns None for them.

    A module is swapped only if it gives the kernel's results, rounding included, on test inputs. Parameters, hooks and
    state-dict keys stay as they are, and so does every other model. `only` names the kernels to use.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    wanted = KERNELS[:-1] if only is None else (only,) if isinstance(only, str) else tuple(only)
    for name in wanted:
        if name not in KERNELS:
            raise unknown("kernel", name, KERNELS)
    kinds = [kind for kind, kernels in _KINDS.items() if kernels.intersection(wanted)]
    report = Patched()
    with probing():
        for name, module in _unpatched(model, report):
            if kind := next((kind for kind in kinds if kind.looks_like_one(module)), None):
                with _reporting(report, name):
                    recipe = kind.recognise(module)
                    if recipe.kernel in wanted or (kind is glu and recipe.function in wanted):
                        patch(module, kind.make_forward, recipe)
                        report[name] = recipe.kernel
        if "residual" in wanted:
            _swap_residuals(model, report)
        if "attention" in wanted:
            attention.swap(model, report)
        if loss or losses.KERNEL in wanted:
            _swap_losses(model, report)
    return report


def _swap_residuals(model: Module, report: Patched) -> None:
    for name, module in _unpatched(model, report):
        if recipe := residual.recognise(module):
            with _reporting(report, name):
                patch(module, residual.make_forward, recipe)
                report.residuals += [_joined(name, norm) for norm in recipe.norms]


def _swap_losses(model: Module, report: Patched) -> None:
    """Reports under the name of the head."""
    models = [(name, module) for name, module in model.named_modules() if losses.looks_like_one(module)]
    heads = [(name, module, head) for name, module in models if (head := losses.head_of(module))]
    for name, module, head in heads:
        if not is_patched(module):
            with _reporting(report, _joined(name, head)):
                patch(module, losses.make_forward, losses.recognise(module, head))
                report[_joined(name, head)] = losses.KERNEL
    if not heads:
        why = "its loss does not go from a language-model head through transformers' loss_function"
        where = report.limits if "" in report else report.skipped
        where[""] = f"{where['']}; {why}" if "" in where else why


def _unpatched(model: Module, report: Patched) -> Iterator[tuple[str, Module]]:
    scripts: list[str] = []  # the outermost ones, which are reported
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            if not any(name.startswith(f"{each}.".lstrip(".")) for each in scripts):
                scripts.append(name)
                report.skipped[name] = "it is TorchScript, whose code cannot be changed"
        elif not is_patched(module) and not isinstance(module, FusedRMSNorm | FusedLayerNorm):
            yield name, module


@contextlib.contextmanager
def _reporting(report: Patched, name: str) -> Iterator[None]:
    try:
        yield
    except Different as reason:
        report.skipped[name] = str(reason)


def _joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child
