"""Whatever PyTorch's utilities do to a norm module, a patched or fused one gives the plain one's result."""

import copy
import io
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from fusetune_kernels.export import decompose

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

WIDTH = 8
X = torch.randn(3, 5, WIDTH, generator=torch.Generator().manual_seed(1))


def build(fused=False):
    if fused:
        norms = fk.FusedRMSNorm(WIDTH, None), fk.FusedLayerNorm(WIDTH), fk.FusedRMSNorm(WIDTH, rounding="llama")
    else:
        norms = nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH), LlamaRMSNorm(WIDTH)
    return randomized(nn.Sequential(nn.Linear(WIDTH, WIDTH), *norms))


def randomized(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def patched(model):
    fk.patch_model(model)
    return model


def ours(how):
    return build(fused=True) if how == "fused" else patched(build())


def step(model, x=X):
    """The output and every gradient."""
    parameters = list(model.parameters())
    x = x.to(parameters[0].dtype, copy=True).requires_grad_()
    out = model(x)
    return out, torch.autograd.grad(out, [x, *parameters], out.detach().sin(), allow_unused=True)


def same(actual, expected):
    assert_close(actual, expected, rtol=2e-4, atol=2e-4)


def forward_calls(calls):
    return sum(call.problem.pass_ == "forward" for call in calls)


# Utilities that change a model, or make another. Each may come before or after `patch_model`.


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def on_each_norm(change):
    def apply(model):
        for norm in model[1:]:
            change(norm)
        return model

    return apply


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(model):
    state = model.state_dict()
    model.to("meta").load_state_dict(state, assign=True)
    return model


def hook(norm):
    norm.register_forward_pre_hook(lambda module, args: (args[0] + 1,))
    norm.register_forward_hook(lambda module, args, out: out * 2)
    norm.register_full_backward_hook(lambda module, grads, _: (grads[0] * 3,))


def setting_eps(value):
    return on_each_norm(lambda norm: setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", value))


def setting(name, value, norms=(1, 2)):
    def apply(model):
        for at in norms:
            setattr(model[at], name, copy.deepcopy(value))
        return model

    return apply


def over_two_axes(model):
    for norm in model[1:3]:
        norm.normalized_shape, norm.weight = (5, WIDTH), nn.Parameter(X[0].clone())
    model[2].bias = None
    return model


add_parametrization = on_each_norm(lambda norm: parametrize.register_parametrization(norm, "weight", Doubled()))
remove_parametrization = on_each_norm(lambda norm: parametrize.remove_parametrizations(norm, "weight"))
add_pruning = on_each_norm(lambda norm: prune.l1_unstructured(norm, "weight", 0.25))

CHANGES = {
    "parametrize": add_parametrization,
    "parametrize and copy": lambda model: copy.deepcopy(add_parametrization(model)),
    "weight_norm": on_each_norm(lambda norm: parametrizations.weight_norm(norm, dim=None)),
    "weight_norm by hook": on_each_norm(lambda norm: nn.utils.weight_norm(norm, dim=None)),
    "spectral_norm": on_each_norm(parametrizations.spectral_norm),
    "spectral_norm by hook": on_each_norm(nn.utils.spectral_norm),
    "prune": add_pruning,
    "deepcopy": copy.deepcopy,
    "save": saved_and_loaded,
    "assign": assigned,
    "to_empty": lambda model: randomized(model.to("meta").to_empty(device="cpu")),
    "half and back": lambda model: model.half().float(),
    "hooks": on_each_norm(hook),
    "patch again": patched,
    "eps of NumPy": setting_eps(np.float32(0.25)),
    "eps an integer": setting_eps(1),
    "eps None": setting("eps", None, [1]),
    "no weight": setting("weight", None),
    "no bias": setting("bias", None, [2]),
    "shape a list": setting("normalized_shape", [WIDTH]),
    "shape of NumPy": setting("normalized_shape", (np.int64(WIDTH),)),
    "two axes": over_two_axes,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("how", ["patched first", "patched last", "fused"])
def test_a_changed_model(how, change):
    expected = step(CHANGES[change](build()))
    model = patched(CHANGES[change](build())) if how == "patched last" else CHANGES[change](ours(how))
    with fk.trace() as calls:
        same(step(model), expected)
    assert forward_calls(calls) >= (2 if how == "patched last" else 3)  # a reparametrized LlamaRMSNorm is not probed
    json.dumps([call.problem.axes for call in calls])


@pytest.mark.parametrize("how", ["patched", "fused"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_another_dtype(how, dtype):
    for theirs, norm in zip(build().to(dtype)[1:], ours(how).to(dtype)[1:], strict=True):
        tolerance = {"rtol": 1e-6, "atol": 1e-6} if dtype is torch.float64 else {}  # Llama's norm works in fp32
        assert_close(norm(X.to(dtype)), theirs(X.to(dtype)), **tolerance)


@pytest.mark.parametrize(
    ("add", "remove"),
    [(add_parametrization, remove_parametrization), (add_pruning, on_each_norm(lambda n: prune.remove(n, "weight")))],
)
@pytest.mark.parametrize("at", range(3))
def test_patching_outlasts_a_reparametrization(add, remove, at):
    steps, model = [add, remove], build()
    for each in (*steps[:at], patched, *steps[at:]):
        model = each(model)
    with fk.trace() as calls:
        same(step(saved_and_loaded(model)), step(remove(add(build()))))
    assert forward_calls(calls) >= 2


def test_patching_a_parametrized_model_leaves_its_copy_alone():
    model = add_parametrization(build()[:3])
    twin = copy.deepcopy(model)
    remove_parametrization(patched(model))
    with fk.trace() as calls:
        same(twin(X), model(X))
    assert len(calls) == 2


@pytest.mark.parametrize(
    "change",
    [
        setting_eps(torch.tensor(0.25)),
        setting_eps(-1e-3),
        setting("weight", nn.Parameter(X[0].clone()), [3]),  # it broadcasts, and the norm stays over one axis
        setting("weight", nn.Parameter(torch.tensor([2.0])), [3]),
        setting("weight", nn.Parameter(torch.tensor(2.0)), [3]),
    ],
)
def test_what_the_kernel_cannot_do_stays_with_the_module(change):
    same(step(change(patched(build()))), step(change(build())))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting_eps(torch.tensor(0.25)), "eps must be"),
        (setting_eps(-1e-3), "eps must be"),
        (setting("weight", nn.Parameter(X[0].clone()), [3]), r"weight is \(5, 8\) but normalized_shape is \(8,\)"),
    ],
)
def test_a_fused_module_names_what_the_kernel_cannot_do(change, message):
    with pytest.raises(InputError, match=message):
        change(build(fused=True))(X)


class Configurable(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.eps, self.offset = nn.Parameter(X[0, 0].clone()), None, 1e-6, 0.0

    def forward(self, x):
        out = nn.functional.rms_norm(x.float(), x.shape[-1:], None, self.eps or 0.5)
        out = out if self.weight is None else out * (self.offset + self.weight)
        return (out if self.bias is None else out + self.bias).to(x.dtype)


@pytest.mark.parametrize(
    ("name", "value"), [("offset", 1.0), ("bias", nn.Parameter(X[1, 0].clone())), ("weight", None), ("eps", None)]
)
def test_an_attribute_that_changes_the_formula(name, value):
    theirs, norm = Configurable(), Configurable()
    assert fk.patch_model(norm) == {"": "rms_norm"}
    for each in (theirs, norm):
        setattr(each, name, value)
    same(norm(X), theirs(X))


# Utilities that run a model in some other way.


def by_functional_call(model):
    state = {name: (each.detach() + 1).requires_grad_() for name, each in model.named_parameters()}
    out = torch.func.functional_call(model, state, X)
    return out, torch.autograd.grad(out, list(state.values()), X)


def as_an_ensemble(model):
    state = torch.func.stack_module_state([model, copy.deepcopy(model).half().float()])
    base = copy.deepcopy(model).to("meta")
    out = torch.vmap(lambda *state: torch.func.functional_call(base, state, X))(*state)
    return out, torch.autograd.grad(out, list(state[0].values()), out.detach().sin())


def as_replicas(model):
    """What DataParallel does for each GPU: a replica's parameters are plain attributes."""
    out = X
    for module in model:
        replica = module._replicate_for_data_parallel()
        for name, parameter in module.named_parameters():
            setattr(replica, name, parameter.clone())
        out = replica(out)
    return out, torch.autograd.grad(out, list(model.parameters()), X)


def checkpointed(model, reentrant):
    out = checkpoint(model, X.clone().requires_grad_(), use_reentrant=reentrant)
    out.backward(X)
    return out, [each.grad for each in model.parameters()]


def through_a_file(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(model, strict):
    program = torch.export.export(model, (X,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict)
    return step(program.module(), X[:2])


def nested(model, layout):
    with torch.no_grad():
        x = torch.nested.nested_tensor([X[0], X[1, :2]], layout=layout)
        return model[2](x if layout is torch.strided else model[1](x)).unbind()


RUNS = {
    "functional_call": by_functional_call,
    "ensemble": as_an_ensemble,
    "replicas": as_replicas,
    "checkpoint": lambda model: checkpointed(model, False),
    "reentrant checkpoint": lambda model: checkpointed(model, True),
    "meta": lambda model: torch.tensor(model.to("meta")(X.to("meta")).shape),
    "quantize_dynamic": lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear})(X),
    "jit.trace": lambda model: step(through_a_file(torch.jit.trace(model, X, check_trace=False)), X[:2]),
    "jit.script": lambda model: step(through_a_file(torch.jit.script(model))),
    "fx": lambda model: step(saved_and_loaded(torch.fx.symbolic_trace(model))),
    "fx of each norm": lambda model: [torch.fx.symbolic_trace(norm)(X) for norm in model[1:]],
    "export": lambda model: exported(model, False),
    "strict export": lambda model: exported(model, True),
    "nested": lambda model: nested(model, torch.strided),
    "jagged": lambda model: nested(model, torch.jagged),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("how", ["patched", "fused"])
def test_another_way_to_run(how, run):
    model = ours(how)
    same(RUNS[run](model), RUNS[run](build()))


@pytest.mark.parametrize("how", ["patched", "fused"])
def test_a_trace_passes_its_own_check(how):
    same(torch.jit.trace(ours(how), X)(X), build()(X))


@pytest.mark.parametrize("how", ["patched", "fused"])
def test_dynamic_shapes_compile_to_one_graph(how):
    torch.compiler.reset()
    graphs = []
    model = torch.compile(
        ours(how), backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    for x in (X, X[:2, :4].contiguous()):
        with fk.trace() as calls:
            same(step(model, x), step(build(), x))
        assert forward_calls(calls) == (3 if how == "fused" else 0)  # a patched norm is left to the compiler
    assert len(graphs) == 1
    same(step(torch.compile(ours(how), backend="aot_eager", dynamic=True, fullgraph=True)), step(build()))


@pytest.mark.parametrize("patch_first", [True, False])
def test_modules_that_compile_themselves(patch_first):
    torch.compiler.reset()
    model = patched(build()) if patch_first else build()
    on_each_norm(lambda norm: norm.compile(backend="aot_eager"))(model)(X)
    same(step(patched(model)), step(build()))
    with fk.trace() as calls:
        same(step(model), step(build()))
    assert forward_calls(calls) == 0


def test_a_compiled_model_sees_a_later_change():
    torch.compiler.reset()
    model, theirs = patched(build()), build()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for change in (
        setting_eps(0.5),
        setting("variance_epsilon", torch.tensor(2.0), [3]),
        setting("variance_epsilon", np.float64(0.25), [3]),
        setting("variance_epsilon", np.float32(0.75), [3]),
        setting("variance_epsilon", 0.125, [3]),
        setting("weight", nn.Parameter(X[0].clone()), [3]),
    ):
        change(model)
        same(compiled(X), change(theirs)(X))


@pytest.mark.parametrize("how", ["patched", "fused"])
def test_an_exported_model_decomposes_to_plain_operators(how):
    def operators(program):
        return {str(node.target) for node in program.graph.nodes if "fusetune" in str(node.target)}

    program = torch.export.export(ours(how), (X,))
    assert operators(program) == {"fusetune.rms_norm.default", "fusetune.layer_norm.default"}
    plain = decompose(program)
    assert operators(plain) == set()
    same(plain.module()(X), build()(X))


def test_arguments_keep_their_names():
    for name, norm, theirs in zip(("x", "input", "hidden_states"), patched(build())[1:], build()[1:], strict=True):
        shapes = {name: {0: torch.export.Dim("batch")}}
        program = torch.export.export(norm, (), {name: X}, dynamic_shapes=shapes)
        for each in (norm, program.module(), torch.fx.symbolic_trace(norm), torch.jit.script(norm)):
            same(each(**{name: X}), theirs(X))


def test_scripting_leaves_the_model_patched_and_is_reported_if_it_came_first():
    model = patched(build())
    scripted = torch.jit.script(model)
    with fk.trace() as calls:
        same(scripted(X), model(X))
    assert len(calls) == 3
    for each in (scripted, torch.jit.trace(build(), X)):
        report = fk.patch_model(nn.Sequential(each, nn.LayerNorm(WIDTH)))
        assert (report, list(report.skipped)) == ({"1": "layer_norm"}, ["0"])


@pytest.mark.parametrize("rounding", ["once", "llama", "gemma"])
@pytest.mark.parametrize("affine", [True, False])
def test_a_scripted_fused_norm_keeps_its_rounding(rounding, affine):
    norm, x = randomized(fk.FusedRMSNorm(WIDTH, elementwise_affine=affine, rounding=rounding)), X.bfloat16()
    scripted = torch.jit.script(norm.bfloat16())
    assert (scripted(x) == norm(x)).float().mean() > 0.98
    with pytest.raises(torch.jit.Error, match="add the residual to x"):
        scripted(x, x)


@pytest.mark.parametrize("fused", [fk.FusedRMSNorm, fk.FusedLayerNorm])
def test_skip_init(fused):
    norm = nn.utils.skip_init(fused, WIDTH)
    norm.reset_parameters()
    same(norm(X), fused(WIDTH)(X))


def test_lazy_modules_are_left_alone():
    model = nn.Sequential(nn.LazyInstanceNorm1d(track_running_stats=False), nn.LazyBatchNorm1d(), nn.LayerNorm(WIDTH))
    assert fk.patch_model(model) == {"2": "layer_norm"}
    assert model(X).shape == X.shape


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_static_quantization_must_come_first():
    def quantized(model):
        model.qconfig = torch.ao.quantization.default_qconfig
        torch.ao.quantization.prepare(model.eval(), inplace=True)(X)
        return torch.ao.quantization.convert(model)

    def wrapped():
        return torch.ao.quantization.QuantWrapper(build()[2])

    same(patched(quantized(wrapped()))(X), quantized(wrapped())(X))
    with pytest.raises(InputError, match="call patch_model after `convert`"):
        quantized(patched(wrapped()))(X)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("how", ["patched", "fused"])
@pytest.mark.parametrize("hooked", [False, True])  # a hook makes each layer call its norms, on nested tensors
def test_the_fast_path_of_an_encoder(how, hooked):
    def run(norm, finish):
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
        layer.norm1, layer.norm2 = norm(WIDTH), norm(WIDTH)
        if hooked:
            layer.norm1.register_forward_hook(lambda *_: None)
        encoder = finish(randomized(nn.TransformerEncoder(layer, 2, norm(WIDTH))).eval())
        with torch.no_grad():
            return encoder(X, src_key_padding_mask=torch.arange(5) >= torch.tensor([[5], [2], [3]]))

    same(run(fk.FusedLayerNorm if how == "fused" else nn.LayerNorm, patched), run(nn.LayerNorm, lambda model: model))
