"""Linear cross-entropy against PyTorch's two steps, under every implementation."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusetune_kernels as fk
from fusetune.measure.check.watch import Allocations
from fusetune.measure.check.workload import Workload
from fusetune_core.errors import InputError
from fusetune_core.types import Config
from fusetune_kernels.ops.cross_entropy.arguments import Options
from fusetune_kernels.ops.cross_entropy.description import KERNEL
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.dispatch import force
from support.implementations import Under

CPU = torch.device("cpu")
ours = fk.fused_linear_cross_entropy
has_operator = pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="this PyTorch lacks it")


def theirs(x, weight, target, bias=None, softcap=None, **options):
    logits = functional.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = functional.cross_entropy(logits.view(-1, len(weight)), target.flatten().long(), **options)
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def draw(device=CPU, tokens=(2, 5), hidden=24, vocabulary=53, dtype=torch.float32):
    """x, weight, target and bias. Every fourth target is ignored."""
    x, weight, bias = torch.randn(*tokens, hidden), torch.randn(vocabulary, hidden) / 3, torch.randn(vocabulary)
    target = torch.randint(vocabulary, tokens)
    target.view(-1)[1::4] = -100
    x, weight, bias = (t.to(device, dtype).requires_grad_() for t in (x, weight, bias))
    return x, weight, target.to(device), bias


def results(function, args, scale=1.0, **options):
    loss = function(*args, **options)
    grad = scale * torch.randn(loss.shape, generator=torch.Generator().manual_seed(1)).to(loss)
    return loss, *torch.autograd.grad(loss, [t for t in args if t is not None and t.requires_grad], grad)


def agree(args, scale=1.0, **options):
    """Half gradients are sums of rounded terms, so they are held to a few units in the last place of the largest."""
    found, expected = (results(function, args, scale, **options) for function in (ours, theirs))
    if args[0].dtype.itemsize > 2:
        return assert_close(found, expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    eps = torch.finfo(args[0].dtype).eps
    assert_close(found[0], expected[0], rtol=eps / 2, atol=eps / 2)
    for each, wanted in zip(found[1:], expected[1:], strict=True):
        assert_close(each, wanted, rtol=0, atol=3 * eps * float(wanted.abs().max()))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"softcap": 3.0, "label_smoothing": 1}], ids=str)
def test_values_and_gradients(under, reduction, options):
    with under.using({"chunk": 4}):
        agree(draw(under.device), reduction=reduction, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.full)], ids=str)
@pytest.mark.parametrize("widen", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_half_precision(under, dtype, widen, reduction):
    with under.using({"chunk": 4, "widen": widen and under.device == CPU}):
        agree(draw(under.device, dtype=dtype), reduction=reduction)


@pytest.mark.parametrize("widen", [False, True])
def test_logits_are_rounded_as_linear_rounds_them(under, widen):
    """The logits are 257 and 256, which bf16 cannot tell apart."""
    x, weight = (torch.tensor(v, device=under.device).bfloat16() for v in ([[1.0, 1]], [[256.0, 1], [256, 0]]))
    with under.using({"widen": widen and under.device == CPU}):
        assert ours(x, weight, torch.tensor([0], device=under.device)).item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("widen", [False, True])
def test_the_weights_gradient_is_summed_in_fp32(under, widen):
    """The first chunk gives 512, to which bf16 could add none of the eight ones that follow."""
    x = torch.tensor([[1024.0]] + [[2.0]] * 8, device=under.device).bfloat16()
    weight = x.new_zeros(2, 1).requires_grad_()
    with under.using({"chunk": 1, "widen": widen and under.device == CPU}):
        ours(x, weight, torch.zeros(9, dtype=torch.long, device=under.device), reduction="sum").backward()
    assert weight.grad.flatten().tolist() == [-520, 520]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_with_a_loss_scale_does_not_underflow(under, reduction):
    """Unscaled, the gradient of a class that is never the target is below fp16's least value."""
    x, weight, target, _ = draw(under.device, (8,), 16, 1000, torch.float16)
    x, weight, target = (x / 1024).detach().requires_grad_(), weight, target.clamp(max=3)
    bias = torch.full_like(weight[:, 0], -8.0).index_fill(0, torch.arange(4, device=under.device), 0).detach()
    found = []
    for function, dtype in ((ours, torch.float16), (theirs, torch.float64)):
        leaf = weight.detach().to(dtype).requires_grad_()
        loss = function(x.detach().to(dtype), leaf, target, bias.to(dtype), reduction=reduction)
        (65536 * loss.mean()).backward()
        found.append(leaf.grad[4:].double())
    assert found[1].abs().median() / 65536 < 2**-25
    assert (found[0] - found[1]).norm() < 0.005 * found[1].norm()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_every_target_ignored_or_none_at_all(under, reduction, smoothing):
    x, weight, target, bias = draw(under.device, (3,))
    agree((x, weight, torch.full_like(target, -100), bias), reduction=reduction, label_smoothing=smoothing)
    agree(draw(under.device, (2, 0)), reduction=reduction, label_smoothing=smoothing)


def test_unusual_shapes_and_targets(under):
    x, weight, target, bias = draw(under.device, (4,))
    agree((x, weight, target.clamp(min=0).int(), None), ignore_index=0)
    agree((x, weight, target.clamp(min=0).to(torch.uint8), None))
    agree((x, weight, target[:1].expand(4), None))
    agree((x[0], weight, target[0], bias), reduction="none")
    agree(draw(under.device, (3,), vocabulary=1))
    agree(draw(under.device, (3,), hidden=0))
    agree(draw(under.device, (3,), dtype=torch.float64), softcap=2.0)


def test_a_vocabulary_of_50257(under):
    x, weight, target, bias = draw(under.device, (3,), 8, 50257)
    target[0] = 50256
    agree((x, weight, target, bias), label_smoothing=0.1)


@pytest.mark.parametrize("cap", [0.01, 30.0, 1e6])
def test_any_soft_cap_keeps_fp32s_accuracy(under, cap):
    x, weight, target, bias = draw(under.device, (4,))
    agree((3 * x, weight, target, bias), softcap=cap, reduction="none")


def test_large_masked_and_nan_logits(under):
    x, weight, target, bias = draw(under.device, (4,), vocabulary=300)
    target = target.clamp(min=290)
    with under.using({"block": 256}):
        agree((x, weight, target, bias.detach().index_fill(0, torch.arange(280, device=x.device), -math.inf)))
    assert_close(ours(1e4 * x, weight, target), theirs(1e4 * x, weight, target))
    poisoned = x.detach().index_fill(0, torch.tensor([2], device=x.device), math.nan)
    assert ours(poisoned, weight, target, reduction="none").isnan().tolist() == [False, False, True, False]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_twice_and_a_loss_changed_in_place(under, reduction):
    args, found = draw(under.device, (4,)), []
    for function in (ours, theirs):
        x, weight = (t.detach().requires_grad_() for t in args[:2])
        loss = function(x, weight, args[2], reduction=reduction)
        loss /= 2
        for _ in range(2):
            (3 * loss).sum().backward(retain_graph=True)
        found.append((x.grad, weight.grad))
    assert_close(*found)


def test_a_weight_tied_to_the_embedding(under):
    _, weight, target, _ = draw(under.device, (6,))
    ids = torch.randint(len(weight), (6,), device=under.device)
    assert_close(
        *(torch.autograd.grad(f(functional.embedding(ids, weight), weight, target), weight) for f in (ours, theirs))
    )


def test_autocast_casts_as_linear_does(under):
    args = draw(under.device, (4,))
    with torch.autocast(under.device.type, torch.bfloat16), fk.trace() as calls:
        found, expected = results(ours, args), results(theirs, args)
        assert ours(args[0].double(), args[1].double(), args[2]).dtype == torch.float64
    assert calls[0].problem.dtype == "bf16"
    assert_close(found, expected, rtol=0.01, atol=0.01)


def matmuls(args, reduction="mean"):
    """A step's products, in units of one over all the tokens, and the bytes that it saves beyond its arguments."""
    x, weight, target, _ = args
    flags = x.requires_grad, weight.requires_grad, False
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t), fk.trace() as calls:
        loss = ours(x, weight, target, reduction=reduction).sum()
        if loss.requires_grad:
            loss.backward()
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **rest: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter, torch.no_grad():
        for call in calls:
            grad = torch.ones(target.shape) if call.problem.pass_ == "backward" else None
            given = x, weight, None, target, grad, Options(-100, reduction, 0.0, None, *flags, call.problem["training"])
            KERNEL.prepare(call.problem, call.config, *given)(*given)
    extra = sum(t.nbytes for t in saved if not any(t is each for each in args))
    return counter.get_total_flops() / (2 * x.numel() * len(weight)), extra


@pytest.mark.parametrize("role", ["cpu", "torch"])
def test_no_product_or_gradient_is_computed_in_vain(role):
    x, weight, some, _ = draw(tokens=(16,))
    every = some.clamp(min=0)
    with Under(role).using({"chunk": 4}):
        assert matmuls((x, weight, every, None)) == (3, x.nbytes + weight.nbytes)
        assert matmuls((x, weight, some, None))[0] == 3 * 0.75
        assert matmuls((x, weight.detach(), every, None)) == (2, x.nbytes)
        assert matmuls((x.detach(), weight, every, None)) == (2, weight.nbytes)
        assert matmuls((x, weight, every, None), "none") == (4, 0)
        with torch.no_grad():
            assert matmuls((x, weight, every, None)) == (1, 0)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_no_default_holds_half_of_the_logits(dtype):
    problem = KERNEL.problem({"dtype": dtype, "tokens": 1024, "hidden_size": 4, "vocab_size": 512, "training": True})
    args = KERNEL.make_inputs(problem, CPU)
    for config in KERNEL.defaults(problem, describe_device(CPU)):
        with Allocations() as seen:
            KERNEL.prepare(problem, config, *args)(*args)
        assert 4 * config.params["chunk"] * 512 / 2 <= seen.peak < 4 * 1024 * 512 / 2, config


@pytest.mark.parametrize("point", [{"training": True}, {"pass": "backward", "frozen": True}], ids=str)
@pytest.mark.parametrize("dtype", ["fp32", "bf16", pytest.param("fp16", marks=pytest.mark.full)])
def test_every_cpu_config_passes_the_tuners_check(dtype, point):
    sizes = {"tokens": 300, "hidden_size": 24, "vocab_size": 70}
    problem = KERNEL.problem({"dtype": dtype, "biased": True} | sizes | point)
    workload = Workload(KERNEL, problem, CPU, 1, lambda: None)
    for name, space in KERNEL.spaces(problem, describe_device(CPU)).items():
        for params in space:
            assert workload.check(Config.of(name, params), lambda: None).repeatable


@has_operator
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_pytorchs_operator_as_the_config(reduction):
    x, weight, target, bias = args = draw()
    expected = results(theirs, args, reduction=reduction)
    with force(Config.of("torch", {"chunk": 4, "widen": False, "operator": True})):
        agree(args, reduction=reduction)
        agree((x, weight, torch.full_like(target, -100), bias), reduction=reduction)
        compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
        for function in (compiled, lambda *args, **options: checkpoint(ours, *args, use_reentrant=False, **options)):
            assert_close(results(function, args, reduction=reduction), expected)
        with torch.inference_mode():
            assert_close(ours(x.clone(), weight, target, bias, reduction=reduction), expected[0])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_with_every_option(reduction):
    options = {"reduction": reduction, "label_smoothing": 0.1, "softcap": 4.0, "ignore_index": -100}
    compiled = torch.compile(lambda *args: ours(*args, **options), backend="aot_eager", fullgraph=True, dynamic=True)
    for args in (draw(), draw(tokens=(3, 7))):
        assert_close(results(compiled, args), results(theirs, args, **options))


@pytest.mark.parametrize("wrong", [53, -1, 2**40])
def test_a_target_out_of_range_is_an_error_on_the_cpu(wrong):
    x, weight, target, _ = draw()
    ours(x, weight, target)  # so that the next call takes the shortcut
    target[1, 2] = wrong
    for call in (lambda: ours(x, weight, target), lambda: torch.func.grad(lambda x: ours(x, weight, target))(x)):
        with pytest.raises((InputError, IndexError), match=f"(?i)target {wrong} is out of"):
            call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 5, 23)}, r"x must be \(\.\.\., 24\)"),
        ({"x": torch.ones(2, 5, 24, dtype=torch.long)}, "x must be an fp32"),
        ({"weight": torch.ones(0, 24)}, "at least one class"),
        ({"weight": torch.ones(53, 24).half()}, "weight is torch.float16 but x is torch.float32"),
        ({"bias": torch.ones(52)}, r"bias must be \(53,\)"),
        ({"target": torch.ones(10, dtype=torch.long)}, r"target must be \(2, 5\)"),
        ({"target": torch.ones(2, 5)}, "class indices"),
        ({"target": torch.ones(2, 5, dtype=torch.long, device="meta")}, "target is on meta"),
        ({"reduction": "average"}, "reduction must be"),
        ({"label_smoothing": 1.5}, "label_smoothing must be from 0 to 1"),
        ({"softcap": 0}, "softcap must be a positive"),
        ({"ignore_index": None}, "ignore_index must be a whole number"),
        ({"ignore_index": 2**63}, "64 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, message):
    with pytest.raises(InputError, match=message):
        ours(**dict(zip(("x", "weight", "target", "bias"), draw(), strict=True)) | change)
