"""`patch_model`."""

from collections.abc import Iterable
from typing import Any

import torch

from fusetune_core.errors import unknown
from fusetune_kernels.ops.norm.api import FusedLayerNorm, FusedRMSNorm
from fusetune_kernels.patching import norms, rope
from fusetune_kernels.patching.classes import Different, is_patched, patch

KERNELS = ("rms_norm", "layer_norm", "rope")


class Patched(dict[str, str]):
    """The kernel that each swapped module now uses, by module name. `skipped` says why others were left alone."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[str, str] = {}

    def __str__(self) -> str:
        kernels = list(self.values())
        swapped = ", ".join(f"{kernels.count(kernel)} {kernel}" for kernel in dict.fromkeys(kernels)) or "nothing"
        return "\n".join([f"swapped {swapped}", *(f"left {name} alone: {why}" for name, why in self.skipped.items())])


def patch_model(model: torch.nn.Module, *, only: str | Iterable[str] | None = None) -> Patched:
    """Swaps the fused kernels in for the norms and RoPE of `model`, in place, and returns what it swapped.

    A module is swapped only if it gives the kernel's results, rounding included, on test inputs. Parameters, hooks and
    state-dict keys stay as they are, and so does every other model. `only` names the kernels to use.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    wanted = KERNELS if only is None else (only,) if isinstance(only, str) else tuple(only)
    for name in wanted:
        if name not in KERNELS:
            raise unknown("kernel", name, KERNELS)
    kinds: list[Any] = [rope] * ("rope" in wanted) + [norms] * any(name != "rope" for name in wanted)
    report = Patched()
    scripts: list[str] = []  # the outermost ones, which are reported
    # The probes are small CPU computations, whatever modes the caller has switched on.
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
    ):
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                if not any(name.startswith(f"{each}.".lstrip(".")) for each in scripts):
                    scripts.append(name)
                    report.skipped[name] = "it is TorchScript, whose code cannot be changed"
                continue
            kind = next((kind for kind in kinds if kind.looks_like_one(module)), None)
            if kind is None or is_patched(module) or isinstance(module, FusedRMSNorm | FusedLayerNorm):
                continue
            try:
                if "forward" in vars(module):
                    raise Different("another library has replaced its forward; call patch_model before that")
                recipe = kind.recognise(module)
                if recipe.kernel in wanted:
                    patch(module, kind.make_forward, recipe)
                    report[name] = recipe.kernel
            except Different as reason:
                report.skipped[name] = str(reason)
    return report
