"""Every way that autograd, torch.func, tracing and export call an operator."""

import io

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fusetune_kernels as fk
from fusetune_kernels.export import decompose
from support.conformance import agree, gradients, loss

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def on_first(function, inputs):
    return lambda x: function(x, *inputs[1:])


def scalar(function, inputs):
    return lambda x: loss(function(x, *inputs[1:]))


def _forward_mode(function, inputs):
    with forward_ad.dual_level():
        return [
            forward_ad.unpack_dual(y).tangent for y in function(*(forward_ad.make_dual(t, t.cos()) for t in inputs))
        ]


def _second_order(function, inputs):
    inputs = [t.clone().requires_grad_() for t in inputs]
    first = torch.autograd.grad(loss([y.square() for y in function(*inputs)]), inputs, create_graph=True)
    return torch.autograd.grad(loss(first), inputs, allow_unused=True, materialize_grads=True)


def _batched_gradients(function, inputs):
    x = inputs[0].clone().requires_grad_()
    y = function(x, *inputs[1:])[0]
    return torch.autograd.grad(y, x, torch.stack((y.detach(), y.detach().cos())), is_grads_batched=True)


def _vmap_of_backward(function, inputs):
    x = inputs[0].clone().requires_grad_()
    y = function(x, *inputs[1:])[0]
    grads = torch.stack((y.detach(), y.detach().cos()))
    return func.vmap(lambda grad: torch.autograd.grad(y, x, grad, retain_graph=True))(grads)


def _tangent_in_backward(function, inputs):
    x = inputs[0].clone().requires_grad_()
    y = function(x, *inputs[1:])[0]
    with forward_ad.dual_level():
        (grad,) = torch.autograd.grad(y, x, forward_ad.make_dual(y.detach(), y.detach().cos()))
        return forward_ad.unpack_dual(grad).tangent


def _last_alone(function, inputs):
    last = inputs[-1].clone().requires_grad_()
    return gradients(lambda t: function(*inputs[:-1], t), [last])


def _on_meta_by_default(function, inputs):
    with torch.device("meta"):
        return function(*inputs)


DERIVATIVES = {
    "grad": lambda f, x: func.grad(scalar(f, x))(x[0]),
    "jvp": lambda f, x: func.jvp(f, tuple(x), tuple(t.cos() for t in x)),
    "jacrev": lambda f, x: func.jacrev(on_first(f, x))(x[0]),
    "jacfwd": lambda f, x: func.jacfwd(on_first(f, x))(x[0]),
    "hessian": lambda f, x: func.hessian(scalar(f, x))(x[0]),
    "vmap of grad": lambda f, x: func.vmap(func.grad(scalar(f, x)))(torch.stack((x[0], -x[0]))),
    "forward mode": _forward_mode,
    "second order": _second_order,
    "batched gradients": _batched_gradients,
    "vmap of backward": _vmap_of_backward,
    "a tangent in backward": _tangent_in_backward,
    "the last input alone": _last_alone,
}
CALLS = {
    "vmap": lambda f, x: func.vmap(f)(*(torch.stack((t, t.cos())) for t in x)),
    "functionalize": lambda f, x: func.functionalize(f)(*x),
    "inference mode": lambda f, x: torch.inference_mode()(f)(*x),
    "another default device": _on_meta_by_default,
}


def _exported(function, inputs, strict=False):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Module(function), tuple(inputs), strict=strict), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


GRAPHS = {
    "jit.trace": lambda f, x: torch.jit.trace(f, tuple(x), check_trace=False),
    "make_fx": lambda f, x: make_fx(f)(*x),
    "export": _exported,
    "strict export": lambda f, x: _exported(f, x, strict=True),
    "compile": lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True),
    "dynamic compile": lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True),
}


@pytest.mark.parametrize("how", DERIVATIVES)
def test_derivatives(trainable, how):
    trainable.ours(*trainable.inputs)
    if (trainable.kernel.name, how) == ("glu", "a tangent in backward"):
        trainable.args = *trainable.args[:-1], "gelu"  # PyTorch's own SiLU refuses it
    expected = DERIVATIVES[how](trainable.theirs, trainable.inputs)
    agree(DERIVATIVES[how](trainable.ours, trainable.inputs), expected)
    # A graph calls the operator, and not the code that routes an eager call.
    graph = make_fx(lambda *inputs: trainable.ours(*inputs))(*trainable.leaves())
    assert "fusetune" in graph.code
    agree(DERIVATIVES[how](graph, trainable.inputs), expected)


@pytest.mark.parametrize("how", CALLS)
def test_calls(subject, how):
    subject.ours(*subject.inputs)
    expected = CALLS[how](subject.theirs, subject.inputs)
    agree(CALLS[how](subject.ours, subject.inputs), expected)
    if how == "functionalize" and subject.kernel.mutates:
        return  # PyTorch refuses, in so many words, every custom operator that updates an argument
    agree(CALLS[how](make_fx(lambda *inputs: subject.ours(*inputs))(*subject.inputs), subject.inputs), expected)


@pytest.mark.parametrize("how", GRAPHS)
def test_a_graph_runs_the_kernel_on_new_inputs(subject, how):
    graph = GRAPHS[how](lambda *inputs: subject.ours(*inputs), subject.leaves())
    inputs = [t.detach().cos().requires_grad_(subject.differentiable) for t in subject.inputs]
    with fk.trace() as calls:
        results = graph(*inputs)
    assert [call.problem.kernel for call in calls] == [subject.kernel.name]
    agree(tuple(results), subject.theirs(*inputs))
    if subject.differentiable:
        agree(torch.autograd.grad(loss(results), inputs), gradients(subject.theirs, inputs))


def test_a_graph_made_for_inference_can_be_trained(trainable):
    with torch.no_grad():
        graph = _exported(trainable.ours, trainable.inputs)
    inputs = trainable.leaves()
    agree(gradients(graph, inputs), gradients(trainable.theirs, inputs))


def test_a_transform_inside_a_compiled_function(trainable):
    def per_sample(function):
        return func.vmap(func.grad(scalar(function, trainable.inputs)))

    batch = torch.stack((trainable.inputs[0], trainable.inputs[0].cos()))
    compiled = torch.compile(per_sample(trainable.ours), backend="aot_eager", fullgraph=True)
    agree(compiled(batch), per_sample(trainable.theirs)(batch))


def test_an_exported_program_decomposes_into_pytorchs_operators(subject):
    program = torch.export.export(Module(subject.ours), tuple(subject.inputs))
    assert "fusetune" in program.graph_module.code
    plain = decompose(program)
    assert "torch.ops.fusetune" not in plain.graph_module.code
    agree(plain.module()(*subject.inputs), subject.theirs(*subject.inputs))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fusetune":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def test_opcheck(subject, under):
    inputs = subject.leaves()
    with Operators() as seen:
        results = subject.ours(*inputs)
        if subject.differentiable:
            loss(results).backward()
    (operator, args), *backward = seen.calls
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(operator, args, test_utils=checks)
    for operator, args in backward:
        with torch.no_grad():
            torch.library.opcheck(operator, args, test_utils=checks[::2])


def test_gradcheck(trainable):
    if not trainable.kernel.built_in:
        pytest.skip("its inputs are fp32 alone")
    trainable.args = [a.double() if torch.is_tensor(a) and a.is_floating_point() else a for a in trainable.args]
    inputs, options = trainable.leaves(torch.float64), {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(trainable.ours, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(trainable.ours, inputs, **options)
