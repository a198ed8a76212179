"""The kernels that the conformance suite runs: every built-in one, as the registry finds them, and users' own."""

import runpy
from pathlib import Path

import torch

import fusetune_kernels as fk
from fusetune_kernels.registry import BUILT_IN, find_kernel

EXAMPLE = Path(__file__).parents[2] / "examples/described_kernel.py"


def memory(t):
    """What a kernel that takes a pointer sees: the stored floats in their order, whatever torch's flags say."""
    assert t.data_ptr() or not t.numel()
    return t.new_empty(0).set_(t.untyped_storage(), t.storage_offset(), t.shape)


def described(name, make_inputs, reference, launch, **more):
    """A kernel with only the fields that tuning needs, so that its calls are named from `make_inputs`."""
    space, default = fk.Space({"block": [1, 2]}), {"block": 1}
    own = fk.Implementation("pointers", lambda *_: launch, lambda *_: space, lambda *_: default, ("cpu",))
    axes = more.pop("axes", (fk.Axis("rows", 8), fk.Axis("columns", 4)))
    return fk.Kernel(name, axes, make_inputs, reference, (own,), lambda p: 1, lambda p: 1, (Path(__file__),), **more)


def _pair(problem, device):
    return *(torch.randn(problem["rows"], problem["columns"], device=device) for _ in range(2)), 0.5


def _reference_in_place(problem, x, y, scale):
    x.add_(y, alpha=scale)


def _add_in_place(x, y, scale):
    memory(x).add_(memory(y), alpha=scale)


USERS = {
    "with a backward pass": runpy.run_path(str(EXAMPLE))["swish"],
    "with two outputs": described(
        "two_outputs",
        _pair,
        lambda problem, x, y, scale: (x.sin() * y * scale, None, x.sum(1)),
        lambda x, y, scale: (memory(x).sin() * memory(y) * scale, None, memory(x).sum(1)),
    ),
    "in place": described(
        "in_place",
        _pair,
        _reference_in_place,
        _add_in_place,
        mutates=(0,),
    ),
}
NAMES = (*BUILT_IN, *USERS)
VARIANTS = {"pair": ("rope", {"key_heads": 2})}  # calls with other arguments and results than the kernel's usual


class Subject:
    """A small call as a function from its floating tensors to its results, by the kernel and by its reference.

    `inputs` are the tensors that the kernel's own backward pass gives a gradient for, and those that it updates.
    """

    def __init__(self, name, device="cpu"):
        name, point = VARIANTS.get(name, (name, {}))
        self.kernel = kernel = USERS.get(name) or find_kernel(name)
        small = {axis.name: min(axis.default, 4) for axis in kernel.axes if axis.role == "size" and axis.default > 1}
        fp32 = {axis.name: "fp32" for axis in kernel.axes if axis.name == "dtype"}
        self.args = kernel.make_inputs(
            kernel.problem(small | fp32 | point), torch.device(device if name in BUILT_IN else "cpu")
        )
        floating = [at for at, arg in enumerate(self.args) if torch.is_tensor(arg) and arg.is_floating_point()]
        self.places = [at for at in floating if self._is_covered(at)]
        self.inputs = [self.args[at] for at in self.places]
        self.differentiable = not kernel.mutates

    def _is_covered(self, at):
        args = [arg.detach().requires_grad_() if i == at else arg for i, arg in enumerate(self.args)]
        return (self.kernel.hooks.differentiable or (lambda *args: True))(*args)

    def _call(self, function, inputs, copy):
        args = list(self.args)
        for at, t in zip(self.places, inputs, strict=True):
            args[at] = t.clone() if copy and at in self.kernel.mutates else t
        results = function(*args)
        results = results if isinstance(results, tuple) else (results,)
        public = 1 if self.kernel.name == "cross_entropy" else 2  # in training, the rest are for the backward pass
        kept = [each for each in results[: public if self.kernel.hooks.training else None] if each is not None]
        return (*kept, *self.kernel.updated(*args))

    def ours(self, *inputs, copy=True):
        return self._call(self.kernel, inputs, copy)

    def theirs(self, *inputs):
        return self._call(self.kernel.call_reference, inputs, True)

    def leaves(self, dtype=None):
        return [t.detach().to(dtype or t.dtype, copy=True).requires_grad_(self.differentiable) for t in self.inputs]


def loss(results):
    return sum((each * torch.arange(each.numel(), device=each.device).view(each.shape).cos()).sum() for each in results)


def gradients(function, inputs, **options):
    return torch.autograd.grad(loss(function(*inputs)), inputs, **options)


def agree(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, check_layout=False)
