"""Tensors whose memory is not simply their values: as inputs, as gradients, and as they come back from being saved."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from fusetune_core.errors import InputError
from support.conformance import agree, gradients, loss


def _offset(t):
    return torch.cat((t.new_zeros(1), t.flatten()))[1:].view(t.shape)


def _overlapping(t):
    return t.flatten().as_strided(t.shape, [1] * t.dim())


def _inference(t):
    with torch.inference_mode():
        return t.clone()


SAME_VALUES = {
    "negative bit": lambda t: torch.complex(t, -t).conj().imag,
    "negative bit, dense": lambda t: (-t)._neg_view(),
    "axes reversed": lambda t: t.permute([*range(t.dim())][::-1]).contiguous().permute([*range(t.dim())][::-1]),
    "gaps": lambda t: torch.stack((t, t + 1), -1)[..., 0],
    "unaligned": _offset,
    "sparse": lambda t: t.to_sparse(),
    "compressed": lambda t: (t + 1e-30).to_sparse_csr() if t.dim() > 1 else t,
    "mkldnn": lambda t: t.to_mkldnn() if t.is_cpu and torch.backends.mkldnn.is_available() else t,
    "inference": _inference,
}
OTHER_VALUES = {
    "no memory": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype, device=t.device),
    "expanded": lambda t: t.flatten()[0].expand(t.shape),
    "overlapping": _overlapping,
}
KINDS = SAME_VALUES | OTHER_VALUES


def dense(t):
    return torch.zeros(t.shape, dtype=t.dtype, device=t.device) + t.to_dense()


@pytest.mark.parametrize("kind", KINDS)
def test_each_input(subject, under, kind):
    subject.ours(*subject.inputs)  # so that a shortcut for the plain call exists
    for at, place in enumerate(subject.places):
        inputs = [t.clone() for t in subject.inputs]
        inputs[at] = KINDS[kind](inputs[at])
        if place in subject.kernel.mutates and kind not in ("negative bit", "axes reversed", "gaps", "unaligned"):
            continue  # PyTorch cannot update those either
        expected = subject.theirs(*map(dense, inputs))
        agree(subject.ours(*inputs, copy=False), expected)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("compressed", "mkldnn")])  # autograd refuses
def test_incoming_gradients(trainable, under, kind):
    inputs = trainable.leaves()
    ours, theirs = trainable.ours(*inputs), trainable.theirs(*inputs)
    plain = [torch.randn_like(each) for each in ours]
    torch.autograd.grad(ours, inputs, plain, retain_graph=True)
    grads = [KINDS[kind](each) for each in plain]
    before = [dense(each) for each in grads]
    agree(torch.autograd.grad(ours, inputs, grads), torch.autograd.grad(theirs, inputs, before))
    agree([dense(each) for each in grads], before)


@pytest.mark.parametrize("kind", [kind for kind in SAME_VALUES if kind != "inference"])
def test_saved_tensors(trainable, under, kind):
    inputs = trainable.leaves()
    expected = gradients(trainable.theirs, inputs)
    agree(gradients(trainable.ours, inputs), expected)
    with saved_tensors_hooks(lambda t: t.detach(), lambda t: SAME_VALUES[kind](t) if t.is_floating_point() else t):
        results = trainable.ours(*inputs)
    agree(torch.autograd.grad(loss(results), inputs), expected)


def test_saved_tensors_that_come_back_in_another_dtype(trainable):
    inputs = trainable.leaves()
    with saved_tensors_hooks(lambda t: t.detach().half(), lambda t: t):
        results = trainable.ours(*inputs)
    try:
        found = torch.autograd.grad(loss(results), inputs)
    except InputError:
        return
    torch.testing.assert_close(found, gradients(trainable.theirs, inputs), rtol=0.1, atol=0.5)


def test_the_gradient_of_a_step_function(trainable, under):
    inputs = trainable.leaves()
    for grad in torch.autograd.grad(trainable.ours(*inputs)[0].sgn().sum(), inputs):
        assert not dense(grad).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(trainable, reentrant):
    inputs = trainable.leaves()
    loss(checkpoint(trainable.ours, *inputs, use_reentrant=reentrant)).backward()
    agree([t.grad for t in inputs], list(gradients(trainable.theirs, inputs)))


def test_an_input_that_changed_after_it_was_saved_is_never_read(trainable):
    inputs = trainable.leaves()
    expected, results = gradients(trainable.theirs, inputs), trainable.ours(*inputs)
    with torch.no_grad():
        inputs[0].add_(torch.randn_like(inputs[0]))
    try:
        agree(torch.autograd.grad(loss(results), inputs), expected)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)


def test_one_tensor_given_twice(trainable):
    first = trainable.leaves()[0]

    def twice(function):
        return lambda t: function(*(t if each.shape == t.shape else each for each in trainable.inputs))

    for _ in range(2):
        agree(gradients(twice(trainable.ours), [first]), gradients(twice(trainable.theirs), [first]))
        agree(trainable.ours(*trainable.inputs), trainable.theirs(*trainable.inputs))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_is_refused(subject, layout):
    subject.ours(*subject.inputs)
    for at, t in enumerate(subject.inputs):
        inputs = list(subject.inputs)
        inputs[at] = torch.nested.nested_tensor(list(torch.atleast_2d(t)), layout=layout)
        with pytest.raises(InputError, match="nested"):
            subject.ours(*inputs, copy=False)


def test_meta_tensors_give_the_shapes(subject):
    expected = subject.theirs(*subject.inputs)
    subject.args = [arg.to("meta") if torch.is_tensor(arg) else arg for arg in subject.args]
    found = subject.ours(*(t.to("meta") for t in subject.inputs))
    assert [(t.shape, t.dtype, t.is_meta) for t in found] == [(t.shape, t.dtype, True) for t in expected]


def test_an_update_is_seen_by_autograd(subject):
    if subject.differentiable:
        pytest.skip("it updates nothing")
    inputs, weight = [t.clone() for t in subject.inputs], torch.ones((), requires_grad=True)
    product = (inputs[0] * weight).sum()
    subject.ours(*inputs, copy=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_an_update_whose_arguments_overlap(subject):
    if subject.differentiable:
        pytest.skip("it updates nothing")
    buffer = torch.randn(sum(t.numel() for t in subject.inputs))
    results = []
    for function in (subject.kernel, subject.kernel.call_reference):
        memory = buffer.clone()
        inputs = [memory[3 * at :][: t.numel()].view(t.shape) for at, t in enumerate(subject.inputs)]
        try:
            subject._call(function, inputs, False)
        except RuntimeError as error:  # PyTorch refuses some overlaps itself
            results.append(str(error) and torch.zeros(1))
        else:
            results.append(memory)
    agree(*results)
