"""RoPE's values, gradients and layouts under every implementation, against formulas written out here."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from support.targets import sample_space

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ENDS = [0, 400, 542, 711, 727, 752, 1270, 1426, 1450, 1954, 2044, 2048]


def expected_rope(t, freqs, interleaved=False):
    rot = freqs.shape[-1]
    x, freqs = t[..., :rot], freqs[: len(t)]
    if interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-x[..., rot // 2 :], x[..., : rot // 2]), -1)
    return torch.cat((x * freqs.cos().to(t.dtype) + turned * freqs.sin().to(t.dtype), t[..., rot:]), -1)


def expected_packed(t, ends, freqs, offsets=None):
    offsets = offsets or [0] * (len(ends) - 1)
    spans = zip(itertools.pairwise(ends), offsets, strict=True)
    return torch.cat([*(expected_rope(t[a:b, None], freqs[at:])[:, 0] for (a, b), at in spans), t[ends[-1] :]])


def stored_swapped(t, axes):
    return t if axes is None else t.transpose(*axes).contiguous().transpose(*axes)


def agree(ours, theirs, t, dense=True):
    """Compares outputs and input gradients, and returns ours."""
    t, grad, results = t.detach().requires_grad_(), torch.randn(t.shape, dtype=t.dtype, device=t.device), []
    for function in (ours, theirs):
        out = function(t)
        results.append((out, *(torch.autograd.grad(out, t, grad) if dense else torch.autograd.grad(out.sum() * 2, t))))
    assert_close(*results)
    return results[0]


def check_matrix(device, dtype, shape, fraction, swap):
    t = stored_swapped(torch.rand(shape, dtype=dtype, device=device), swap)
    freqs = torch.rand(shape[0], 1, 1, int(shape[3] * fraction), device=device)
    cos, sin = freqs.cos(), freqs.sin()
    for transposed, dense in itertools.product((False, True), repeat=2):
        for variant in (
            lambda t, flag=transposed: fk.fused_apply_rotary_pos_emb(t, freqs, flag),
            lambda t, flag=transposed: fk.fused_apply_rotary_pos_emb_cached(t, cos, sin, flag),
            lambda t, flag=transposed: fk.fused_apply_rotary_pos_emb_cached(t, cos.to(dtype), sin.to(dtype), flag),
        ):
            for result in agree(variant, lambda t: expected_rope(t, freqs), t, dense):
                assert result.transpose(0, 1).is_contiguous() is transposed


def check_packed_matrix(device, dtype, ends, heads, dim, fraction, swap):
    t = stored_swapped(torch.rand(ends[-1], heads, dim, dtype=dtype, device=device), swap)
    freqs = torch.rand(ends[-1], 1, 1, int(dim * fraction), device=device)
    cu_seqlens = torch.tensor(ends, dtype=torch.int32, device=device)
    for dense in (True, False):
        ours = lambda t: fk.fused_apply_rotary_pos_emb_thd(t, cu_seqlens, freqs)  # noqa: E731
        agree(ours, lambda t: expected_packed(t, ends, freqs), t, dense)


@pytest.mark.parametrize("swap", [None, (0, 1), (2, 3)])
@pytest.mark.parametrize("fraction", [0.5, 1.0])
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("dtype", DTYPES)
class TestMatrix:
    def test_small(self, under, dtype, dim, fraction, swap):
        with under.using({"tokens": 4, "heads": 16} if under.interpreted else {}):
            check_matrix(under.device, dtype, (3 if under.interpreted else 37, 2, 9, dim), fraction, swap)

    @pytest.mark.full
    @pytest.mark.parametrize("seq", [2048, 4096])
    def test_full(self, under, dtype, dim, fraction, swap, seq):
        if under.interpreted:
            pytest.skip("the interpreter would take hours")
        check_matrix(under.device, dtype, (seq, 2, 64, dim), fraction, swap)


@pytest.mark.parametrize("swap", [None, (1, 2)])
@pytest.mark.parametrize("fraction", [0.5, 1.0])
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("dtype", DTYPES)
class TestPackedMatrix:
    def test_small(self, under, dtype, dim, fraction, swap):
        with under.using({"tokens": 16, "heads": 16} if under.interpreted else {}):
            check_packed_matrix(under.device, dtype, [end // 64 for end in ENDS], 9, dim, fraction, swap)

    @pytest.mark.full
    def test_full(self, under, dtype, dim, fraction, swap):
        if under.interpreted:
            pytest.skip("the interpreter would take hours")
        check_packed_matrix(under.device, dtype, ENDS, 64, dim, fraction, swap)


@pytest.mark.parametrize("heads", [3, 6, 12])
@pytest.mark.parametrize("layout", ["0-1", "2-3"])
def test_every_config_gives_the_same_bits(under, heads, layout):
    t = stored_swapped(torch.randn(5, 2, heads, 64, device=under.device).bfloat16(), tuple(map(int, layout[::2])))
    freqs = torch.randn(5, 1, 1, 32, device=under.device) * 50
    point = {"seq_len": 5, "batch": 2, "heads": 8, "head_dim": 64, "rotary_fraction": 0.5, "transpose": layout}
    name = {"cpu": "numba"}.get(under.role, under.role)
    for params in sample_space("rope", point, under.hardware, name, 6 if under.role == "triton" else 1000):
        with under.using(params):
            out = fk.fused_apply_rotary_pos_emb(t, freqs)
        assert torch.equal(out, expected_rope(t, freqs)), params
        assert out.stride() == (2 * heads * 64, heads * 64, 64, 1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "rot"), [(2, 2), (7, 4), (80, 20), (96, 96), (130, 118), (1100, 1040)])
def test_odd_sizes_and_any_strides(under, dim, rot, interleaved):
    t = torch.randn(4, 3, 7, 2 * dim + 1, device=under.device).half()[1:, ::2, 2:, 1::2]
    freqs = (torch.randn(9, 1, 1, 2 * rot, device=under.device) * 9)[1::2, ..., ::2]
    for each in (t, t.contiguous()):
        ours = lambda t: fk.fused_apply_rotary_pos_emb(t, freqs, interleaved=interleaved)  # noqa: E731
        agree(ours, lambda t: expected_rope(t, freqs, interleaved), each)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_angles_of_other_dtypes(under, dtype):
    t, freqs = torch.randn(3, 2, 2, 32, device=under.device), torch.randn(3, 1, 1, 32, device=under.device).to(dtype)
    assert_close(fk.fused_apply_rotary_pos_emb(t, freqs), expected_rope(t, freqs))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_large_angle_keeps_its_precision(under, autocast):
    t = torch.ones(1, 1, 1, 2, dtype=torch.bfloat16, device=under.device)
    with torch.autocast(under.device.type, enabled=autocast):
        out = fk.fused_apply_rotary_pos_emb(t, torch.full((1, 1, 1, 2), 100001.0, device=under.device))
    assert out.dtype == torch.bfloat16
    assert out.flatten().tolist() == pytest.approx([0.25, -1.39], abs=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e3, 1e5, 1e6, 1e9])
def test_cpu_cosines_and_sines_round_exactly_as_torchs(dtype, scale):
    freqs = torch.randn(8192, 1, 1, 128) * scale
    t = torch.zeros(8192, 1, 2, 128, dtype=dtype)
    t[:, :, 0, :64] = t[:, :, 1, 64:] = 1
    assert torch.equal(fk.fused_apply_rotary_pos_emb(t, freqs), expected_rope(t, freqs))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_spread_as_in_torch(under, dtype):
    t, freqs = torch.randn(3, 1, 2, 48, dtype=dtype), torch.randn(3, 1, 1, 32)
    t[0, 0, 0, :3] = t[0, 0, 1, -3:] = torch.tensor([float("nan"), float("inf"), torch.finfo(dtype).max])
    freqs[1, ..., 0], freqs[2, ..., 5] = float("inf"), torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    t, freqs = t.to(under.device), freqs.to(under.device)
    assert_close(fk.fused_apply_rotary_pos_emb(t, freqs), expected_rope(t, freqs), equal_nan=True)


def test_packed_slice_with_an_empty_sequence_and_padding(under):
    t, freqs = torch.randn(12, 80, device=under.device)[:, 64:].unsqueeze(1), torch.randn(5, 1, 1, 16).to(under.device)
    for ends in ([0, 4, 4, 9], [0], [0, 0]):
        ours = lambda t, e=ends: fk.fused_apply_rotary_pos_emb_thd(t, torch.tensor(e).to(under.device), freqs)  # noqa: E731
        agree(ours, lambda t, e=ends: expected_packed(t, e, freqs), t)


def test_offsets_and_per_batch_angles(under):
    t, freqs = torch.randn(4, 3, 2, 32, device=under.device), torch.randn(12, 1, 1, 16, device=under.device)
    starts = [5, 0, 8]
    offsets, each = torch.tensor(starts).to(under.device), torch.cat([freqs[at : at + 4] for at in starts], 1)
    agree(lambda t: fk.fused_apply_rotary_pos_emb(t, freqs, offsets=8), lambda t: expected_rope(t, freqs[8:]), t)
    agree(lambda t: fk.fused_apply_rotary_pos_emb(t, freqs, offsets=offsets), lambda t: expected_rope(t, each), t)
    agree(lambda t: fk.fused_apply_rotary_pos_emb(t, each), lambda t: expected_rope(t, each), t)
    ends = torch.tensor([0, 3, 7, 11], device=under.device)
    agree(
        lambda t: fk.fused_apply_rotary_pos_emb_thd(t, ends, freqs, offsets=offsets),
        lambda t: expected_packed(t, ends.tolist(), freqs, starts),
        t.flatten(0, 1),
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [4, 24, 64])
def test_2d(under, dtype, dim):
    by_row, by_column = torch.randn(2, 1, 5, 1, dim // 2, device=under.device)

    def theirs(t):
        image = t.unflatten(1, (3, 4))  # batch, row, column, heads, dim
        rows = expected_rope(image[..., : dim // 2].transpose(0, 1), by_row.transpose(0, 1)[:, None]).transpose(0, 1)
        columns = expected_rope(image[..., dim // 2 :].transpose(0, 2), by_column.transpose(0, 1)[:, None])
        return torch.cat((rows, columns.transpose(0, 2)), -1).flatten(1, 2)

    tables = by_row.cos(), by_row.sin(), by_column.cos(), by_column.sin()
    t = torch.randn(2, 12, 3, dim, dtype=dtype, device=under.device)
    out, _ = agree(lambda t: fk.fused_apply_rotary_pos_emb_2d(t, 3, 4, *tables), theirs, t)
    assert out.is_contiguous()


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 0, 3, 8), (2, 2, 0, 8), (2, 2, 3, 8)])
@pytest.mark.parametrize("rot", [0, 4])
def test_empty(under, shape, rot):
    t, freqs = torch.randn(shape, device=under.device), torch.randn(2, 1, 1, rot, device=under.device)
    agree(lambda t: fk.fused_apply_rotary_pos_emb(t, freqs), lambda t: expected_rope(t, freqs), t)


def test_second_derivative_and_learned_angles(under):
    t, freqs = (torch.randn(s, device=under.device, requires_grad=True) for s in ((3, 2, 2, 8), (3, 1, 1, 6)))
    results = []
    for function in (fk.fused_apply_rotary_pos_emb, expected_rope):
        (first,) = torch.autograd.grad(function(t, freqs.detach()).pow(3).sum(), t, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), t)
        results.append((second, torch.autograd.grad(function(t, freqs).pow(3).sum(), (t, freqs))))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_angles_cached_under_inference_mode_can_be_trained_with(under):
    t = torch.randn(3, 2, 2, 8, device=under.device)
    with torch.inference_mode():
        freqs = torch.randn(3, 1, 1, 8, device=under.device)
        assert_close(fk.fused_apply_rotary_pos_emb(t, freqs), expected_rope(t, freqs))
    agree(lambda t: fk.fused_apply_rotary_pos_emb(t, freqs), lambda t: expected_rope(t, freqs), t)


def test_vmap_and_forward_mode():
    t, freqs = torch.randn(2, 3, 2, 2, 8), torch.randn(3, 1, 1, 8)
    expected = torch.stack([expected_rope(each, freqs) for each in t])
    assert_close(torch.vmap(lambda t: fk.fused_apply_rotary_pos_emb(t, freqs))(t), expected)
    assert_close(torch.func.jvp(lambda t: fk.fused_apply_rotary_pos_emb(t, freqs), (t[0],), (t[1],)), tuple(expected))


def test_offsets_past_two_to_the_31(under):
    storage = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=under.device)  # only two of its pages are touched
    freqs = torch.randn(3, 1, 1, 16, device=under.device)
    for axis in range(3):
        t = storage.as_strided([3 if i == axis else 1 for i in range(3)] + [16], (2**30, 2**30, 2**30, 1)).normal_()
        assert_close(fk.fused_apply_rotary_pos_emb(t, freqs), expected_rope(t, freqs))


@pytest.mark.parametrize(
    ("freqs", "message"),
    [
        (torch.zeros(3, 1, 1, 8), "3 positions but t needs 4"),
        (torch.zeros(4, 1, 1, 5), "must be even, but freqs has 5"),
        (torch.zeros(4, 1, 1, 10), "10 channels but the head dimension is only 8"),
        (torch.zeros(4, 8), r"freqs must be \(positions, 1 or 2, 1, rot\), not \(4, 8\)"),
        (torch.zeros(4, 1, 1, 8, device="meta"), "freqs is on meta but t is on cpu"),
        (torch.zeros(4, 1, 1, 8, dtype=torch.int64), "freqs must be a floating-point tensor"),
    ],
)
def test_bad_angles(freqs, message):
    with pytest.raises(InputError, match=message):
        fk.fused_apply_rotary_pos_emb(torch.zeros(4, 2, 3, 8), freqs)


@pytest.mark.parametrize(
    ("ends", "message"),
    [([1, 4], "rise from 0"), ([0, 5, 3], "rise from 0"), ([0, 4, 9], "at most the 8 tokens"), ([0, 7], "needs 7")],
)
def test_bad_cu_seqlens_after_good_ones(ends, message):
    t, freqs = torch.zeros(8, 1, 4), torch.zeros(6, 1, 1, 4)
    fk.fused_apply_rotary_pos_emb_thd(t, torch.arange(len(ends)), freqs)
    with pytest.raises(InputError, match=message):
        fk.fused_apply_rotary_pos_emb_thd(t, torch.tensor(ends), freqs)
