"""Gated activations and residual adds, which are found inside a module's own code."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusetune_kernels as fk
from support.models import kernels, same

X = torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(0))


class MLP(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.gate, self.up, self.act = nn.Linear(16, 16), nn.Linear(16, 16), act or nn.SiLU()

    def forward(self, x):
        return self.act(self.gate(x)) * self.up(x)


class Functional(MLP):
    def forward(self, x):
        return F.dropout(self.up(x)) * F.gelu(F.dropout(self.gate(x)), approximate="tanh")


class InSteps(MLP):
    def forward(self, x):
        gate = self.act(self.gate(x))
        up = self.up(x)
        return gate * up + super().forward(x)


class Broadcast(MLP):
    def forward(self, x):
        return self.act(self.gate(x.mean(1, keepdim=True))) * self.up(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm, self.mlp = nn.Linear(16, 16), nn.RMSNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        x = x + self.mix(x)
        return x + self.mlp(self.norm(x))


class EditsItsSum(Block):
    def forward(self, x):
        x = x + self.mix(x)
        return x.mul_(2) + self.norm(x)


def compared(module, plain):
    results = []
    with fk.trace() as calls:
        for each in (module, plain):
            torch.manual_seed(0)
            out = each(x := X.clone().requires_grad_())
            results.append((out, torch.autograd.grad(out, [x, *each.parameters()], X)))
    same(*results)
    return calls


@pytest.mark.parametrize("make", [MLP, lambda: MLP(nn.GELU()), lambda: MLP(F.silu), Functional, InSteps])
def test_gated_activations(make):
    module = copy.deepcopy(plain := make())
    assert fk.patch_model(module) == {"": "glu"}
    for each in (module, pickle.loads(pickle.dumps(module))):
        assert kernels(compared(each, plain)) == {"glu"}


@pytest.mark.parametrize("act", [nn.ReLU(), nn.SiLU(inplace=True), lambda x: F.silu(x.clamp(max=7)), nn.PReLU()])
def test_other_activations_are_reported(act):
    report = fk.patch_model(MLP(act))
    assert (report, list(report.skipped)) == ({}, [""])


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: setattr(mlp, "act", nn.ReLU()),
        lambda mlp: setattr(mlp.act, "approximate", "tanh"),
        lambda mlp: mlp.act.register_forward_hook(lambda module, args, out: out + 1),
    ],
)
def test_a_later_change_to_the_activation_is_followed(change):
    module = copy.deepcopy(plain := MLP(nn.GELU()))
    fk.patch_model(module)
    change(module), change(plain)
    assert compared(module, plain) == []


def test_a_gate_that_broadcasts_stays_with_the_module():
    module = copy.deepcopy(plain := Broadcast())
    fk.patch_model(module)
    assert compared(module, plain) == []


def test_code_without_source_is_reported():
    space = {"MLP": MLP}
    exec("class Typed(MLP):\n    def forward(self, x): return self.act(self.gate(x)) * self.up(x)", space)
    assert "source" in fk.patch_model(space["Typed"]()).skipped[""]


def test_a_residual_add_goes_into_the_norm_until_the_norm_has_a_hook():
    module = copy.deepcopy(plain := Block())
    assert fk.patch_model(module).residuals == ["norm"]
    assert compared(module, plain)[0].problem.axes["residual"]
    for each in (module, plain):
        each.norm.register_forward_pre_hook(lambda norm, args: (args[0] + 1,))
    assert not compared(module, plain)[0].problem.axes["residual"]


def test_a_sum_that_is_touched_before_its_norm_is_left_alone():
    assert fk.patch_model(EditsItsSum()).residuals == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.fx.symbolic_trace,
        torch.jit.script,
        lambda module: torch.jit.trace(module, X),
        lambda module: torch.export.export(module, (X,)).module(),
        lambda module: torch.export.export(module, (X,), strict=True).module(),
    ],
    ids=["fx", "script", "trace", "export", "strict export"],
)
def test_rewritten_modules_become_a_graph(convert):
    module = copy.deepcopy(plain := nn.Sequential(Block(), MLP()))
    fk.patch_model(module)
    same(convert(module)(X), plain(X))
