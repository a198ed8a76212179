"""PyTorch's attention backends as candidates: its switches, and its CUDA operators, modelled on the CPU."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.types import Config
from fusetune_kernels.ops.attention import reference, sdpa
from fusetune_kernels.ops.attention import torch as candidate
from fusetune_kernels.ops.attention.arguments import Options
from fusetune_kernels.ops.attention.description import KERNEL
from fusetune_kernels.ops.attention.torch import operators
from support.attention import plain_attention, plain_packed, random_inputs, with_gradients
from support.targets import DEVICES
from support.user_kernels import load_table

ALL = ("flash", "cudnn", "efficient", "math")
SWITCHES = dict(
    zip(
        ALL,
        (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH),
        strict=True,
    )
)


def offered(arch="sm_90", **point):
    return tuple(each.params["backend"] for each in KERNEL.baselines(KERNEL.problem(point), DEVICES[arch]))


def without(name):
    return sdpa_kernel([backend for other, backend in SWITCHES.items() if other != name])


@pytest.mark.parametrize("name", ALL)
def test_a_backend_that_is_switched_off_is_not_offered(name):
    assert offered() == ALL
    with without(name):
        assert offered() == tuple(other for other in ALL if other != name)


def test_cudnn_is_not_offered_in_deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        assert offered() == ("flash", "efficient", "math")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("way", ["direct", "operator", "backward"])
@pytest.mark.parametrize(("name", "value_dim"), [("flash", 16), ("math", 16), ("math", 8)])
def test_a_table_entry_runs_only_while_its_backend_is_on(name, value_dim, way):
    """Each call is made twice, since the second takes a shortcut. With 8 channels, math is the only backend."""
    q, k, v = random_inputs(1, 8, 8, 2, 2, 16, value_dim, requires_grad=way == "backward")
    point = {"dtype": "fp32", "seq_len": 8, "heads": 2, "head_dim": 16, "value_dim": value_dim}
    entry = Config.of("torch", {"backend": name})

    def ran():
        with fk.trace() as calls:
            for _ in range(2):
                if way == "operator":
                    torch.ops.fusetune.attention(q, k, v, None, None, False, None)
                elif (out := fk.flash_attention(q, k, v)).requires_grad:
                    out.backward(torch.ones_like(out))
        return [call.config for call in calls if (call.problem.pass_ == "backward") == (way == "backward")]

    load_table(KERNEL, point | {"pass": "backward" if way == "backward" else "forward"}, entry)
    try:
        for _ in range(2):
            assert ran() == [entry] * 2
            with without(name):
                assert [config.implementation for config in ran()] == ["numba"] * 2
    finally:
        fk.load_configs(None)


def test_a_call_that_only_math_can_run_works_with_math_off():
    inputs = random_inputs(1, 5, 5, 2, 2, 16, 16, dtype=torch.float64)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert_close(fk.flash_attention(*inputs), plain_attention(*inputs)[0])


@pytest.mark.parametrize(
    ("arch", "version", "point", "expected"),
    [
        ("sm_90", 91000, {"head_dim": 256}, True),
        ("sm_90", 91000, {"head_dim": 256, "pass": "backward"}, True),
        ("sm_90", 91000, {"head_dim": 160}, True),
        ("sm_90", 91000, {"head_dim": 160, "pass": "backward"}, False),
        ("sm_90", 91000, {"head_dim": 264}, False),
        ("sm_90", 90800, {"head_dim": 256}, False),
        ("sm_80", 91000, {"head_dim": 256}, False),
        ("sm_100", 91100, {"head_dim": 192, "value_dim": 128}, True),
        ("sm_100", 91100, {"head_dim": 256}, False),
        ("sm_80", 90100, {"seq_len": 1, "kv_len": 512, "causal": True}, True),
        ("sm_90", 91000, {"seq_len": 8, "kv_len": 1}, False),
        ("gfx942", None, {}, False),
    ],
)
def test_cudnn_is_offered_where_torch_allows_it(monkeypatch, arch, version, point, expected):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    assert ("cudnn" in offered(arch, **point)) == expected


def test_torch_has_the_last_word_on_cudnn():
    """It refuses CPU tensors, which shows that the question is put as it expects."""
    with pytest.raises(RuntimeError, match="does not allow cuDNN"):
        candidate._require_cudnn(*random_inputs(1, 4, 2, 8, 8, 16, 16), False)


def test_packed_sequences_are_offered_flash_on_nvidia():
    packed = partial(offered, packed=True, batch=4)
    assert packed() == packed("sm_80") == ("flash", "math")
    assert packed("gfx942") == packed(dtype="fp32") == packed(value_dim=64) == packed(batch=65534) == ("math",)
    assert sdpa.default_backend(KERNEL.problem({"packed": True}), DEVICES["sm_90"]) == "flash"


def prepared(backend, args):
    problem = KERNEL.problem({"pass": "backward" if len(args) > 7 else "forward", "packed": args[3] is not None})
    return candidate.prepare(problem, {"backend": backend}, *args)


def misaligned(t):
    return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)


@pytest.mark.parametrize("shape", [(2, 6, 6, 4, 2, 16, 16), (2, 9, 6, 4, 4, 16, 8)])
@pytest.mark.parametrize("swap", [(0, 0), (1, 2), (0, 1), (2, 3)])
@pytest.mark.parametrize("scale", [0.3, -0.3])
def test_cudnns_backward_gets_out_and_dout_as_torchs_own_forward_lays_them_out(monkeypatch, shape, swap, scale):
    def backward(dout, q, k, v, out, lse, *, causal, scale):
        on_meta = (t.new_empty_strided(t.shape, t.stride(), device="meta") for t in (q, k, v))
        torchs = torch._scaled_dot_product_cudnn_attention(*on_meta, None, True)[0]
        assert out.stride() == dout.stride() == torchs.stride()
        assert [t.data_ptr() % 16 for t in (out, dout, lse)] == [0, 0, 0]
        q, k, v, out, dout = (t.transpose(1, 2) for t in (q, k, v, out, dout))
        grads = reference.backward(q, k, v, None, None, None, Options(causal, scale), out, lse, dout, None)
        return (each.transpose(1, 2) for each in grads)

    monkeypatch.setitem(operators.ON_CPU, "cudnn", (None, backward))
    inputs = [t.transpose(*swap).contiguous().transpose(*swap) for t in random_inputs(*shape)]
    dout = torch.randn(*inputs[0].shape[:3], shape[6])
    out, lse, *expected = with_gradients(partial(plain_attention, causal=True, scale=scale), inputs, dout)
    for stored in (torch.Tensor.contiguous, misaligned):
        args = *inputs, None, None, None, Options(True, scale), *(stored(t.float()) for t in (out, lse, dout)), None
        assert_close(prepared("cudnn", args)(*args), expected, atol=1e-4, rtol=1e-4)


def _checked_spans(q, k, q_ends, k_ends, longest_q, longest_k):
    """What the operator requires or takes on trust."""
    assert longest_q > 1
    for t, ends, longest in ((q, q_ends, longest_q), (k, k_ends, longest_k)):
        assert (t.dim(), t.stride(2), ends.dtype, ends.is_contiguous()) == (3, 1, torch.int32, True)
        assert 0 <= ends.min() <= ends.max() <= len(t) and 0 <= ends.diff().min() <= ends.diff().max() <= longest
    spans = zip(pairwise(q_ends.tolist()), pairwise(k_ends.tolist()), strict=True)
    return [(slice(*rows), slice(*keys)) for rows, keys in spans]


def _varlen_forward(q, k, v, q_ends, k_ends, longest_q, longest_k, dropout, causal, debug, *, scale):
    """It writes only the rows of sequences, and gives an lse of +inf where a row's sum is 0 or NaN."""
    assert scale > 0 and not dropout
    out, lse = torch.full_like(q, 77), q.new_full((q.shape[1], q.shape[0]), 77)
    for rows, keys in _checked_spans(q, k, q_ends, k_ends, longest_q, longest_k):
        part = reference.forward(q[None, rows], k[None, keys], v[None, keys], None, None, None, Options(causal, scale))
        out[rows], lse[:, rows] = part[0][0], part[1][0].nan_to_num(math.inf, math.inf, math.inf)
    return out, lse, None, None, None


def _varlen_backward(dout, q, k, v, out, lse, q_ends, k_ends, longest_q, longest_k, dropout, causal, *seeds, scale):
    assert lse.is_contiguous() and dout.stride(2) == 1 and not lse.isneginf().any()
    dq, dk, dv = (torch.full_like(t, 77) for t in (q, k, v))
    for rows, keys in _checked_spans(q, k, q_ends, k_ends, longest_q, longest_k):
        given = q[None, rows], k[None, keys], v[None, keys], None, None, None, Options(causal, scale)
        grads = reference.backward(*given, out[None, rows], lse[None, :, rows], dout[None, rows], None)
        dq[rows], dk[keys], dv[keys] = (each[0] for each in grads)
    return dq, dk, dv


@pytest.fixture
def varlen(monkeypatch):
    """Both passes of the packed candidate, on a model of the operator. `test_on_a_card.py` checks the schemas."""
    model = {"flash_attention_forward": _varlen_forward, "flash_attention_backward": _varlen_backward}
    monkeypatch.setattr(operators, "aten_operator", model.get)

    def run(inputs, q_ends, k_ends, form, dout):
        args = *inputs, torch.tensor(q_ends), torch.tensor(k_ends, dtype=torch.int32), None, form
        results = prepared("flash", args)(*args)
        args += (*results, dout, None)
        return *results, *prepared("flash", args)(*args)

    return run


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "q_ends", "k_ends"),
    [(20, [0, 1, 9, 9, 12, 17], [0, 5, 8, 11, 11, 14]), (20, [0, 20], [0, 18]), (1, [0, 0, 1], [0, 4, 9])],
)
def test_packed_flash_fills_the_padding_and_the_rows_without_keys(varlen, queries, q_ends, k_ends, causal):
    q, k, v = random_inputs(1, queries, 18, 4, 2, 16, 16)
    dout, exact = torch.randn(1, queries, 16, 4).mT, partial(plain_packed, q_ends=q_ends, k_ends=k_ends, causal=causal)
    results = varlen([-q, k.mT.contiguous().mT, v], q_ends, k_ends, Options(causal, -0.25), dout)
    out, lse, dq, dk, dv = with_gradients(exact, [q, k, v], dout)
    assert_close(results, (out, lse, -dq, dk, dv), atol=1e-4, rtol=1e-4, check_dtype=False)
    assert all(each.is_contiguous() for each in results)


def test_packed_flash_keeps_a_nan_query_nan(varlen):
    q, k, v = random_inputs(1, 6, 6, 1, 1, 16, 16)
    q[0, 1] = math.nan
    lse = varlen([q, k, v], [0, 4], [0, 4], Options(False), torch.ones_like(q))[1].flatten()
    assert lse.isnan().nonzero().tolist() == [[1]] and lse.isneginf().nonzero().tolist() == [[4], [5]]


@pytest.mark.parametrize("ends", [[0, 900, 3], [-5, 2, 1], [7, 2**31 - 1, -(2**31)]])
def test_packed_flash_never_passes_on_bad_cu_seqlens(varlen, ends):
    """The model asserts that the values that reach it rise within bounds."""
    inputs = random_inputs(1, 10, 10, 2, 2, 16, 16)
    assert varlen(inputs, ends, ends, Options(True), torch.ones_like(inputs[0]))[0].shape == inputs[0].shape
