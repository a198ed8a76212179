"""Attention's values and gradients under every implementation, against the whole score matrix in fp64."""

import math
import random
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.types import Config
from fusetune_kernels.ops.attention import reference
from fusetune_kernels.runtime.dispatch import force
from support.attention import (
    plain_attention,
    plain_packed,
    random_inputs,
    visible_keys,
    with_gradients,
)
from support.targets import sample_space

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
# batch, queries, keys, heads, kv heads, head size, value size
SHAPES = {
    "square": (2, 70, 70, 1, 1, 64, 64),
    "grouped": (1, 37, 150, 6, 2, 32, 32),
    "more queries": (1, 90, 21, 2, 1, 16, 16),
    "odd sizes": (1, 19, 45, 2, 2, 19, 37),
    "one token": (1, 1, 200, 6, 2, 72, 80),
    "two tokens": (1, 2, 131, 2, 2, 128, 128),
    "wide": (1, 18, 35, 1, 1, 1024, 512),
    "wide values": (1, 18, 20, 2, 1, 24, 300),
}

attend = partial(fk.flash_attention, return_lse=True)


def quickly(under, dtype, **params):
    """The interpreter's time goes by the number of tiles, and the default ones for fp32 are small."""
    larger = {"tile": 64, "step": 64, "kv_step": 64, "channels": 256, "splits": 1}
    return under.using((larger if under.interpreted and dtype != torch.bfloat16 else {}) | params)


def agree(inputs, ours=attend, theirs=plain_attention, dout=None, lse_grad=False, **options):
    """Compares both outputs and all three gradients, checks that nothing given was changed, and returns ours."""
    q, v = inputs[0], inputs[2]
    dout = torch.randn_like(q.new_empty(*q.shape[:3], v.shape[3])) if dout is None else dout
    dlse = torch.randn(q.shape[0], q.shape[2], q.shape[1], device=q.device) if lse_grad else None
    before = [t.clone() for t in (*inputs, dout)]
    results = with_gradients(partial(ours, **options), inputs, dout, dlse)
    wanted = with_gradients(partial(theirs, **options), [t.double() for t in inputs], dout, dlse)
    tolerance = TOLERANCES[q.dtype]
    for name, actual, expected in zip(("out", "lse", "dq", "dk", "dv"), results, wanted, strict=True):
        assert (actual.dtype, actual.is_contiguous()) == (torch.float32 if name == "lse" else q.dtype, True)
        size = max(1, expected.nan_to_num(0, 0, 0).abs().max().item() / 4)
        allowed = min(tolerance, 1e-3) if name == "lse" else tolerance
        assert_close(actual.double(), expected, atol=allowed * size, rtol=allowed, msg=lambda m, n=name: f"{n}: {m}")
    assert_close([*inputs, dout], before, atol=0, rtol=0)
    return results


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients(under, dtype, shape, causal):
    with quickly(under, dtype):
        agree(random_inputs(*SHAPES[shape], dtype=dtype, device=under.device), causal=causal)


@pytest.mark.full
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(2, 512, 1024, 8, 8, 1024, 512), (1, 2048, 2048, 8, 2, 128, 128)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_real_sizes(under, dtype, shape, causal):
    if under.interpreted:
        pytest.skip("the interpreter would take hours")
    agree(random_inputs(*shape, dtype=dtype, device=under.device), causal=causal)


@pytest.mark.parametrize("shape", [(1, 130, 130, 2, 2, 64, 64), (1, 48, 200, 4, 2, 128, 128)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_errors_are_at_most_twice_pytorchs(under, dtype, shape):
    def pytorch(q, k, v):
        heads_first = (t.transpose(1, 2) for t in (q, k, v))
        out = scaled_dot_product_attention(*heads_first, visible_keys(q, k, True), enable_gqa=True)
        return out.transpose(1, 2), out

    inputs = random_inputs(*shape, dtype=dtype, device=under.device)
    dout = torch.randn_like(inputs[0])
    exact = with_gradients(partial(plain_attention, causal=True), [t.double() for t in inputs], dout)
    with quickly(under, dtype):
        ours, theirs = with_gradients(partial(attend, causal=True), inputs, dout), with_gradients(pytorch, inputs, dout)
    for i in (0, 2, 3, 4):
        assert (ours[i] - exact[i]).norm() <= 2 * (theirs[i] - exact[i]).norm()
        assert (ours[i] - exact[i]).abs().max() <= 2 * (theirs[i] - exact[i]).abs().max()


@pytest.mark.parametrize(
    "shape",
    [(1, 75, 141, 6, 2, 40, 136), (1, 100, 60, 2, 1, 136, 16), (2, 1, 270, 7, 1, 16, 80), (1, 2, 140, 3, 3, 8, 16)],
)
def test_sampled_configs_are_right(under, shape):
    names = "batch", "seq_len", "kv_len", "heads", "kv_heads", "head_dim", "value_dim"
    point = dict(zip(names, shape, strict=True)) | {"dtype": "fp16", "causal": True}
    inputs = random_inputs(*shape, dtype=torch.float16, device=under.device)
    name, count = {"triton": ("triton", 2), "cpu": ("numba", 12), "torch": ("torch", 4)}[under.role]
    forward, backward = (
        sample_space("attention", point | {"pass": each}, under.hardware, name, count)
        for each in ("forward", "backward")
    )
    for i in range(max(len(forward), len(backward))):
        with under_each_pass(name, forward[i % len(forward)], backward[i % len(backward)]):
            agree(inputs, causal=True)


def under_each_pass(name, forward, backward):
    return force(lambda kernel, p: Config.of(name, backward if p.pass_ == "backward" else forward))


@pytest.mark.parametrize("peel", [False, True])
@pytest.mark.parametrize("shape", [(1, 3, 150, 4, 2, 16, 32), (1, 70, 20, 2, 1, 16, 16), (1, 40, 97, 2, 1, 16, 16)])
def test_split_work_gives_the_same_results_every_time(under, shape, peel):
    """Some of the forward splits get no keys. The backward ones share a group's heads, or its rows."""
    inputs = random_inputs(*shape, device=under.device)
    dout = torch.randn(*inputs[0].shape[:3], shape[6], device=under.device)
    with under.using({"splits": 2, "peel": peel, "tile": 32, "step": 16, "kv_step": 16, "rows": 16, "threads": 2}):
        first = agree(inputs, dout=dout, causal=True)
        if under.role == "cpu" or (under.role == "triton" and not under.interpreted):
            assert_close(agree(inputs, dout=dout, causal=True), first, atol=0, rtol=0)


def stored(t, layout):
    if layout == "strided":
        return torch.stack((t, t), -1).flatten(-2)[..., ::2]
    if layout == "offset":  # a slice of a fused projection, off by one element
        return torch.nn.functional.pad(t, (1, 2))[..., 1:-2]
    if layout == "expanded":
        return t[:1, :, :1].expand_as(t)
    return t.transpose(*layout).contiguous().transpose(*layout)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("layout", [(0, 1), (1, 2), (2, 3), (1, 3), "strided", "offset", "expanded"])
def test_any_strides(under, layout, queries):
    q, k, v = random_inputs(2, queries, 24, 2, 2, 16, 16, dtype=torch.float16, device=under.device)
    with under.using({"copy": False}):
        agree([stored(t, layout) for t in (q, k, v)], dout=stored(torch.randn_like(q), layout), causal=True)
    agree([q, k, stored(v, layout)], dout=q.new_full((), 0.5).expand_as(q))


@pytest.mark.parametrize("window", [None, 9])
def test_a_query_whose_heads_overlap_its_channels(under, window):
    """PyTorch's backends lay their result out by sorting q's strides, which here would make it overlap too."""
    q = torch.randn(4000, device=under.device).as_strided((1, 40, 2, 16), (0, 16, 1, 1))
    with quickly(under, torch.float32):
        agree([q, *random_inputs(1, 40, 40, 2, 2, 16, 16, device=under.device)[1:]], window=window)


def test_overlapping_and_odd_strides(under):
    memory, choose = torch.randn(40_000, device=under.device), random.Random(0).choice

    def overlapping(*shape):
        strides = [choose((0, 1, 1, 2, 7, 16, 16, 17, 32, 300)) for _ in range(3)]
        return memory.as_strided(shape, (*strides, choose((1, 1, 1, 1, 0, 3))), choose((0, 1, 4)))

    with quickly(under, torch.float32):
        for _ in range(1 if under.interpreted else 60):
            batch, queries, keys, kv_heads = choose((1, 2)), choose((1, 5, 40)), choose((1, 9, 70)), choose((1, 2))
            q, dout = (overlapping(batch, queries, 2, 16) for _ in range(2))
            k, v = (overlapping(batch, keys, kv_heads, 16) for _ in range(2))
            agree([q, k, v], dout=dout, causal=choose((False, True)))


def _a_nan_stays_in_its_sequence(dtype, device, causal):
    """Rows 4 to 7 are another sequence, and rows 8 and 9 are padding."""
    clean = torch.randn(4, 10, 2, 16, dtype=dtype, device=device)
    run = partial(attend, causal=causal, cu_seqlens=torch.tensor([0, 4, 8], device=device))
    expected = with_gradients(run, clean[:3], clean[3])
    for rows, kept in ((slice(4, 10), [0, 1, 2, 3, 8, 9]), (slice(0, 4), [4, 5, 6, 7, 8, 9])):
        for which in (0, 1, 2, 3):  # q, k, v and the incoming gradient
            spoilt = clean.clone()
            spoilt[which, rows] = math.nan
            results = with_gradients(run, spoilt[:3], spoilt[3])
            for at, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
                assert_close(*((t.T if at == 1 else t)[kept] for t in (ours, theirs)))
            assert results[4 if which == 3 else 0][rows][:4].isnan().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_in_its_packed_sequence(under):
    _a_nan_stays_in_its_sequence(torch.float32, under.device, causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("readable", [True, False], ids=["as on the CPU", "as on a GPU"])
def test_a_nan_stays_in_its_packed_sequence_in_fp64(monkeypatch, readable, causal):
    monkeypatch.setattr(reference, "is_readable", lambda *ends: readable)
    _a_nan_stays_in_its_sequence(torch.float64, "cpu", causal)
    inputs, ends = random_inputs(1, 10, 10, 4, 2, 16, 16, dtype=torch.float64), [0, 3, 3, 8]
    ours = partial(attend, cu_seqlens=torch.tensor(ends), causal=causal)
    theirs = partial(plain_packed, q_ends=ends, k_ends=ends, causal=causal)
    assert_close(with_gradients(ours, inputs, inputs[0]), with_gradients(theirs, inputs, inputs[0]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q_ends", "k_ends"), [([0, 35, 35, 36, 75], None), ([0, 1, 40, 40, 44, 80], [0, 33, 50, 61, 61, 70]), ([0], None)]
)
def test_packed_sequences(under, q_ends, k_ends, causal):
    """Among them are empty sequences, queries with no keys, keys with no queries, and padding."""
    inputs = random_inputs(1, 80, 80 if k_ends is None else 77, 4, 2, 16, 24, device=under.device)
    given = {"cu_seqlens": torch.tensor(q_ends, dtype=torch.int32, device=under.device)}
    if k_ends:
        given["cu_seqlens_k"] = torch.tensor(k_ends, device=under.device)
    theirs = partial(plain_packed, q_ends=q_ends, k_ends=k_ends or q_ends)
    with quickly(under, torch.float32, rows=32, splits=1 + causal):
        out, lse, *_ = agree(inputs, partial(attend, **given), theirs, lse_grad=causal, causal=causal)
        assert_close(attend(*(t[0] for t in inputs), causal=causal, **given), (out[0], lse[0]))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_in_half_precision(under, causal):
    """On a GPU, PyTorch's candidate for these is its variable-length flash operator."""
    q_ends, k_ends = [0, 1, 20, 20, 24, 30], [0, 13, 20, 25, 25, 33]
    inputs = random_inputs(1, 34, 37, 2, 1, 16, 16, dtype=torch.float16, device=under.device)
    ends, ends_k = (torch.tensor(each, device=under.device) for each in (q_ends, k_ends))
    ours, theirs = (
        partial(attend, cu_seqlens=ends, cu_seqlens_k=ends_k),
        partial(plain_packed, q_ends=q_ends, k_ends=k_ends),
    )
    with quickly(under, torch.float16):
        agree(inputs, ours, theirs, causal=causal)


@pytest.mark.parametrize("shape", ["grouped", "more queries"])
def test_a_loss_on_lse_has_a_gradient(under, shape):
    inputs = random_inputs(*SHAPES[shape], device=under.device)
    agree(inputs, lse_grad=True, causal=True)
    q, k, v = (t.requires_grad_() for t in inputs)
    ours, theirs = (torch.autograd.grad(f(q, k, v)[1].sum(), (q, k)) for f in (attend, plain_attention))
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_queries_before_every_key(under):
    q, k = torch.zeros(1, 5, 1, 16, device=under.device), torch.randn(1, 2, 1, 16, device=under.device)
    v = torch.tensor([1.0, 2.0], device=under.device).view(1, 2, 1, 1).repeat(1, 1, 1, 16)
    out, lse, *grads = agree([q, k, v], causal=True)
    assert out[0, :, 0, 0].tolist() == [0, 0, 0, 1, 1.5]
    assert lse.flatten().tolist() == pytest.approx([-math.inf] * 3 + [0, math.log(2)])
    undefined = torch.zeros_like(lse).masked_fill(lse.isinf(), math.nan)  # as from (lse - lse.detach()).exp()
    grads += with_gradients(partial(attend, causal=True), [q, k, v], torch.ones_like(out), undefined)[2:]
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(3, 3), (2, 7), (20, 20), (20, 70), (70, 70), (1, 600)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_query_stays_nan_and_alone(under, queries, keys, causal):
    q, k, v = random_inputs(1, queries, keys, 2, 1, 16, 16, device=under.device)
    expected = fk.flash_attention(q, k, v, causal=causal)
    q[0, queries // 2, 1, 5] = expected[0, queries // 2, 1] = math.nan
    out, lse = attend(q, k, v, causal=causal)
    assert_close(out, expected, equal_nan=True)
    assert (~lse.isfinite()).nonzero().tolist() == [[0, 1, queries // 2]]


@pytest.mark.parametrize("scale", [0, -1, 0.3])
@pytest.mark.parametrize(("queries", "keys"), [(20, 20), (3, 70)])
def test_any_scale(under, queries, keys, scale):
    agree(random_inputs(1, queries, keys, 2, 1, 16, 16, device=under.device), causal=True, scale=scale)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("shift", [-300.0, 300.0])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_far_from_zero(under, queries, shift):
    q, k, v = random_inputs(1, queries, 45, 1, 1, 16, 16, device=under.device)
    q[..., 0], k[..., 0] = 4, shift
    ours, theirs = (with_gradients(f, [q, k, v], q) for f in (attend, plain_attention))
    assert_close(ours, theirs, atol=2e-2, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads", "value_dim"])
def test_empty_tensors(under, empty):
    sizes = {"batch": 2, "queries": 3, "keys": 4, "heads": 2, "dim": 16, "value_dim": 16} | {empty: 0}
    inputs = random_inputs(**sizes, kv_heads=sizes["heads"], device=under.device)
    dout = torch.ones(sizes["batch"], sizes["queries"], sizes["heads"], sizes["value_dim"], device=under.device)
    out, lse, *grads = with_gradients(attend, inputs, dout)
    assert (out.shape, lse.shape) == (dout.shape, (sizes["batch"], sizes["heads"], sizes["queries"]))
    assert [grad.shape for grad in grads] == [t.shape for t in inputs]
    assert not any(t.any() for t in (out, *grads))
    assert lse.isfinite().all() if empty == "value_dim" else (lse == -math.inf).all()


def test_autocast_gives_the_dtype_that_pytorch_gives(under):
    q, k, v = random_inputs(1, 8, 8, 2, 2, 16, 16, device=under.device, requires_grad=True)
    with torch.autocast(under.device.type, torch.bfloat16):
        out, lse = attend(q, k.bfloat16(), v)
        assert (out.dtype, lse.dtype) == (scaled_dot_product_attention(q, k, v).dtype, torch.float32)
        out.sum().backward()
    assert_close((out, lse), attend(q.bfloat16(), k.bfloat16(), v.bfloat16()), atol=0, rtol=0)
    assert q.grad.dtype == torch.float32


def test_inference_mode_and_the_tensors_made_in_it(under):
    with torch.inference_mode():
        q, k, v = random_inputs(1, 8, 8, 2, 2, 16, 16, device=under.device)
        expected = fk.flash_attention(q, k, v)
    out = fk.flash_attention(q := q.clone().requires_grad_(), k, v)
    out.sum().backward()
    assert_close(out, expected)
    assert q.grad.any()


def test_second_derivatives_are_right(under):
    inputs = random_inputs(1, 9, 6, 4, 2, 16, 16, device=under.device, requires_grad=True)

    def penalty(function):
        grads = torch.autograd.grad(function(*inputs, causal=True)[0].square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    assert_close(penalty(attend), penalty(plain_attention), atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("queries", [1, 20])
def test_offsets_past_2_to_the_31(under, queries):
    """Only the pages that are touched take memory on the CPU."""
    if under.role == "torch":
        pytest.skip("the offsets are PyTorch's own")
    far = torch.empty(2**31 + 4096, dtype=torch.float16, device=under.device)
    q, k, v = random_inputs(2, queries, 3, 1, 1, 16, 16, dtype=torch.float16, device=under.device)
    q = far.as_strided(q.shape, (2**31, 16, 16, 1), 1024).copy_(q)
    k = far.as_strided(k.shape, (16, 2**30 + 16, 16, 1)).copy_(k)
    agree([q, k, v])
