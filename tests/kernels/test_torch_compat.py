"""Every private name of torch is in one module, exists in this torch, and has a public way that works."""

import re
import subprocess
import sys
from pathlib import Path

import torch

from fusetune_kernels import _torch_compat

ROOT = Path(__file__).parents[2]
PRIVATE = re.compile(r"\b(torch|aten|forward_ad)(\.[a-z]\w*)*\._(?!_)|from torch\S* import _")


def test_no_other_module_names_one():
    files = (path for root in ("kernels", "tuner", "server", "dashboards") for path in (ROOT / root).rglob("*.py"))
    assert [path.name for path in files if PRIVATE.search(path.read_text())] == ["_torch_compat.py"]


def test_this_torch_has_them_all():
    assert set(_torch_compat.MISSING) <= (set() if torch.cuda.is_available() else {"_C._cuda_getDevice"})
    assert _torch_compat.dual_level() == eval(_torch_compat.DUAL_LEVEL, {"forward_ad": torch.autograd.forward_ad}) == -1


WITHOUT = """
import importlib.util, sys, torch
from torch.testing import assert_close

# The module, loaded as if this torch had none of its private names.
spec = importlib.util.spec_from_file_location("fusetune_kernels._torch_compat", sys.argv[1])
compat = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
text = open(sys.argv[1]).read().replace('path.split(".")', '["absent"]').replace('"_current_level"', '"absent"')
exec(text, vars(compat))
assert len(compat.MISSING) > 15

import fusetune_kernels as fk

x, weight = torch.randn(2, 3, 2, 8, requires_grad=True), torch.randn(8)
ours, theirs = lambda x: fk.fused_layer_norm(x, 8, weight), lambda x: torch.layer_norm(x, (8,), weight)
for use in (
    lambda f: f(x),
    lambda f: f((-x)._neg_view()),
    lambda f: torch.autograd.grad(f(x).sin().sum(), x),
    lambda f: torch.autograd.grad(f(x).sgn().sum(), x)[0] + 0,
    lambda f: torch.func.vmap(f)(x),
    lambda f: torch.func.jvp(f, (x,), (x.cos(),)),
):
    assert_close(use(ours), use(theirs))
with fk.trace() as calls, torch.autocast("cpu"):
    fk.flash_attention(x, x, x).sum().backward()
    fk.update_kronecker_factors([torch.eye(2), torch.eye(8)], x[0, 0], 0.9)
assert [call.config.implementation for call in calls] == ["numba"] * 3, calls
"""


def test_the_kernels_work_without_them():
    done = subprocess.run([sys.executable, "-c", WITHOUT, _torch_compat.__file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
