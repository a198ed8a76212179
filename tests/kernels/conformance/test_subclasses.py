"""Tensor subclasses: ones that only watch, ones that wrap other tensors, and ones with no memory."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import fusetune_kernels as fk
from support.conformance import agree, gradients, loss


class Tagged(torch.Tensor):
    pass


class Halved(torch.Tensor):
    """Stores half of each value, and knows only PyTorch's own operators, as a quantised weight does."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        made = torch.Tensor._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype)
        made.stored = values.detach() / 2
        return made

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        assert operator.namespace == "aten"
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].stored * 2)
        args, kwargs = tree_map_only(cls, lambda t: t.stored * 2, (args, kwargs or {}))
        return operator(*args, **kwargs)


def test_a_subclass_that_only_watches_keeps_its_class_and_runs_the_kernel(subject):
    inputs = subject.leaves()
    for _ in range(2):
        with fk.trace() as calls:
            results = subject.ours(*(t.as_subclass(Tagged) for t in inputs))
        assert len(calls) == 1 and {type(each) for each in results} == {Tagged}
        agree([each.as_subclass(torch.Tensor) for each in results], list(subject.theirs(*inputs)))
    if subject.differentiable:
        agree(torch.autograd.grad(loss(results), inputs), gradients(subject.theirs, inputs))


def test_parameters(subject):
    inputs = [torch.nn.Parameter(t, subject.differentiable) for t in subject.inputs]
    for _ in range(2):
        agree(subject.ours(*inputs), subject.theirs(*inputs))


def test_a_wrapper_as_each_input(subject):
    expected = subject.theirs(*subject.inputs)
    subject.ours(*subject.inputs)
    for at, place in enumerate(subject.places):
        if place not in subject.kernel.mutates:
            agree(subject.ours(*(Halved(t) if i == at else t for i, t in enumerate(subject.inputs))), expected)


@pytest.mark.parametrize("wrap", [Halved, lambda t: t.as_subclass(Tagged)], ids=["wrapper", "watcher"])
def test_as_a_gradient(trainable, wrap):
    inputs = trainable.leaves()
    ours, theirs = trainable.ours(*inputs), trainable.theirs(*inputs)
    grads = [torch.randn_like(each) for each in ours]
    agree(torch.autograd.grad(ours, inputs, [wrap(each) for each in grads]), torch.autograd.grad(theirs, inputs, grads))


def test_fake_tensors_have_the_real_results_layout(subject):
    expected = subject.ours(*subject.inputs)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        found = subject.ours(*map(mode.from_tensor, subject.inputs))
    assert [(t.shape, t.stride(), t.dtype) for t in found] == [(t.shape, t.stride(), t.dtype) for t in expected]
