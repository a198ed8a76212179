"""What can be shown about the Triton attention without a GPU: it compiles well, launches, and stays in bounds."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.types import Config
from fusetune_kernels.ops.attention.description import KERNEL
from fusetune_kernels.ops.attention.spaces import shared_bytes
from support.attention import plain_attention, plain_packed, random_inputs, with_gradients
from support.implementations import HAS_GPU, Under
from support.interpreter import traffic
from support.targets import CI_TARGETS, DEVICES, SHARED_BYTES, count_variants, inspect, launches, sample_space

pytest.importorskip("triton")
interpreted = pytest.mark.skipif(HAS_GPU, reason="addresses are seen only in the interpreter")

PASSES = "forward", "backward"
LLAMA = {"heads": 32, "kv_heads": 8, "causal": True}
full = pytest.mark.full


def checked_launches(point, arch, params=None, calls=1):
    """The launches, whose shared memory must be within the bound that prunes the space."""
    problem = KERNEL.problem(point)
    params = params or KERNEL.default(problem, DEVICES[arch]).params
    launched = launches("attention", point, arch, params, calls)
    assert max(each.shared for each in launched) <= shared_bytes(problem, DEVICES[arch], params) <= SHARED_BYTES[arch]
    assert all(each.grid[1:] == (1, 1) for each in launched)
    return launched


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("arch", DEVICES)
def test_the_default_is_within_the_bound_on_shared_memory_and_copies_asynchronously(arch, pass_):
    for launched in checked_launches(LLAMA | {"pass": pass_}, arch):
        assert arch == "gfx942" or "cp.async.cg" in launched.assembly


def test_decoding_fills_the_card_and_reads_128_bits_with_heads_of_72():
    point = LLAMA | {"seq_len": 1, "kv_len": 8192, "head_dim": 72}
    attend, merge, *kept = checked_launches(point, "sm_90", calls=2)
    assert kept == [attend, merge]
    assert attend.grid[0] >= DEVICES["sm_90"].units
    assert "global.b16" not in attend.assembly
    assert [each.usage.spill_bytes for each in inspect("attention", point, "sm_90")] == [0, 0]


POINTS = [
    {"dtype": "fp16", "head_dim": 1024, "value_dim": 512, "seq_len": 512, "kv_len": 1024},
    {"packed": True, "batch": 5, "heads": 6, "kv_heads": 2, "head_dim": 48, "causal": True, "lse_grad": True},
    {"seq_len": 1, "kv_len": 1, "heads": 1, "head_dim": 16, "transpose": "strided", "grad_layout": "expanded"},
]


@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize(
    ("point", "arch"),
    [
        pytest.param(point, arch, marks=() if i == j else full)
        for i, point in enumerate(POINTS)
        for j, arch in enumerate(CI_TARGETS)
    ],
)
def test_sampled_configs_compile_and_fit(point, arch, pass_):
    point = point | {"pass": pass_}
    (params,) = sample_space("attention", point, DEVICES[arch], "triton", 1, seed=arch)
    launched = checked_launches(point, arch, params, calls=2)
    assert launched[: len(launched) // 2] == launched[len(launched) // 2 :]


@pytest.mark.parametrize(("pass_", "variants"), [("forward", 1), ("backward", 2)])
def test_a_thousand_lengths_compile_once_for_a_config(pass_, variants):
    point = LLAMA | {"pass": pass_}
    params = KERNEL.default(KERNEL.problem(point), DEVICES["sm_90"]).params
    points = [
        point | {"seq_len": n, "kv_len": n + n % 7, "batch": 1 + n % 3, "transpose": "1-2"} for n in range(2, 1002)
    ]
    assert count_variants("attention", points, params) == variants


@pytest.mark.parametrize("arch", DEVICES)
def test_the_default_changes_little_over_a_thousand_lengths(arch):
    defaults = [KERNEL.default(KERNEL.problem(LLAMA | {"seq_len": n}), DEVICES[arch]).params for n in range(1, 1001)]
    compiled_in = {tuple({**params, "splits": params["splits"] > 1}.values()) for params in defaults}
    assert len(compiled_in) + 2 <= 8  # one query drops the mask, and splits need their merge


def run(monkeypatch, point, params, change=lambda args: args):
    """What a call reads and writes, none of which may be outside its arguments and the tensors that it makes."""
    problem, made, new_empty = KERNEL.problem(point), [], torch.Tensor.new_empty
    args = change(KERNEL.make_inputs(problem, torch.device("cpu")))
    config = Config.of("triton", KERNEL.default(problem, DEVICES["sm_90"]).params | params)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **named: made.append(new_empty(*a, **named)) or made[-1])
    with traffic() as seen:
        KERNEL.prepare(problem, config, *args)(*args)
    assert seen.stray(*made, *(arg for arg in args if isinstance(arg, torch.Tensor))) == 0
    return problem, seen


@interpreted
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("peel", [False, True])
def test_ragged_tiles_stay_in_bounds(monkeypatch, pass_, peel):
    point = {"seq_len": 21, "kv_len": 43, "heads": 2, "kv_heads": 1, "head_dim": 70, "value_dim": 20, "causal": peel}
    params = {"tile": 32, "step": 32, "channels": 64, "splits": 2, "peel": peel}
    assert run(monkeypatch, point | {"pass": pass_, "lse_grad": True}, params)[1].stores


@interpreted
def test_decoding_reads_grouped_keys_once(monkeypatch):
    problem, seen = run(monkeypatch, {"seq_len": 1, "kv_len": 200, "heads": 8, "kv_heads": 2}, {"splits": 1})
    assert seen.moved_bytes() == KERNEL.bytes(problem)


@interpreted
@pytest.mark.parametrize("pass_", PASSES)
def test_hidden_tiles_are_not_read(monkeypatch, pass_):
    point = {"pass": pass_, "seq_len": 96, "heads": 1, "head_dim": 16, "dtype": "fp16"}
    params, key = {"tile": 16, "step": 16, "kv_step": 16, "splits": 1}, torch.arange(96)[None]

    def loads(more, mask=None):
        seen = run(monkeypatch, point | more, params, lambda args: (*args[:5], mask, *args[6:]))[1]
        return sum(size == 2 for _, size in seen.loads)  # of tiles, whether or not a mask empties them

    everything = loads({})
    assert loads({"causal": True, "window": 8}) < 0.5 * everything
    for mask in (key >= 64, (key < 16) | (key >= 80)):
        assert loads({"padded": True}, mask) < 0.5 * everything


@interpreted
def test_decoding_reads_only_its_window(monkeypatch):
    point = {"seq_len": 1, "kv_len": 500, "heads": 4, "kv_heads": 1, "window": 70}
    problem, seen = run(monkeypatch, point, {"splits": 1})
    assert seen.moved_bytes() == KERNEL.bytes(problem)


@interpreted
@pytest.mark.parametrize("masks", [{}, {"window": 5, "padded": True}], ids=["plain", "masked"])
@pytest.mark.parametrize("pass_", PASSES)
@pytest.mark.parametrize("ends", [[0, 900, 4], [-7, 3, 2**40], [19, 19, 19]])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_bad_cu_seqlens_stay_in_bounds(monkeypatch, ends, pass_, masks):
    point = {"pass": pass_, "packed": True, "batch": 2, "seq_len": 20, "heads": 1, "head_dim": 16, "causal": True}
    bad = torch.tensor(ends), torch.tensor(ends[::-1])
    assert run(monkeypatch, point | masks, {"tile": 16}, lambda args: (*args[:3], *bad, *args[5:]))[1].stores


SMALL = {"tile": 16, "step": 16, "kv_step": 16, "splits": 1}
attend = partial(fk.flash_attention, return_lse=True)


def results(params, inputs, dout, function=attend, **options):
    with Under("triton").using(SMALL | params):
        return with_gradients(partial(function, **options), inputs, dout)


def half_inputs(*shape):
    """q, k, v and dout."""
    inputs = random_inputs(*shape, dtype=torch.float16, device=Under("triton").device)
    return inputs, torch.randn_like(inputs[0][..., :1].expand(-1, -1, -1, shape[-1]))


def assert_right(found, inputs, dout, function=plain_attention, **options):
    wanted = with_gradients(partial(function, **options), [t.double() for t in inputs], dout)
    assert_close(found, wanted, atol=8e-3, rtol=8e-3, check_dtype=False)


@pytest.mark.parametrize(
    ("shape", "params", "ends"),
    [
        ((1, 18, 18, 3, 3, 16, 16), {}, None),
        pytest.param((3, 9, 19, 2, 1, 16, 80), {"splits": 2, "channels": 64}, None, marks=full),
        pytest.param((1, 24, 24, 3, 3, 16, 16), {}, [0, 3, 3, 22], marks=full),
    ],
)
def test_interleaving_heads_changes_no_bit(shape, params, ends):
    """Three heads of k and v in runs of two, so that the last run is short."""
    inputs, dout = half_inputs(*shape)
    options = {"causal": True, "cu_seqlens": ends and torch.tensor(ends, device=dout.device)}
    found = results(params | {"interleave": 2}, inputs, dout, **options)
    assert_right(
        found, inputs, dout, partial(plain_packed, q_ends=ends, k_ends=ends) if ends else plain_attention, causal=True
    )
    assert_close(found, results(params, inputs, dout, **options), atol=0, rtol=0)


@interpreted
@pytest.mark.parametrize("pass_", ["forward", pytest.param("backward", marks=full)])
def test_interleaved_heads_start_their_longest_tiles_first(monkeypatch, pass_):
    point = {"pass": pass_, "seq_len": 32, "heads": 5, "head_dim": 16, "causal": True, "dtype": "fp16"}
    seen = run(monkeypatch, point, SMALL | {"interleave": 4})[1]
    tiles = [int(at[0]) for at, size in seen.stores if size == 2]
    kernels = [(tiles, 1)] if pass_ == "forward" else [(tiles[:10], 1), (tiles[10::2], 0)]
    for written, longest in kernels:
        rows = [(at - min(written)) // 32 for at in written]
        order = [(row // 5 // 16, row % 5) for row in rows]
        assert order == [(tile, head) for run in (range(4), [4]) for tile in (longest, 1 - longest) for head in run]


@pytest.fixture
def fetched(monkeypatch):
    """The interpreter's loads through descriptors. A GPU reports none."""
    from triton.runtime.interpreter import InterpreterBuilder

    seen, load = [], InterpreterBuilder.create_descriptor_load
    monkeypatch.setattr(InterpreterBuilder, "create_descriptor_load", lambda *a, **k: seen.append(1) or load(*a, **k))
    return seen


@pytest.mark.parametrize(
    ("shape", "params", "options"),
    [
        ((2, 11, 37, 2, 1, 24, 40), {"loads": "specialised", "peel": False}, {"causal": True}),
        ((1, 35, 21, 2, 2, 16, 16), {"peel": True}, {"window": 18}),
        pytest.param((2, 21, 18, 4, 1, 40, 16), {"peel": True, "splits": 2}, {"causal": True}, marks=full),
        pytest.param((2, 1, 150, 4, 2, 72, 72), {"splits": 2, "step": 32}, {"window": 70}, marks=full),
        pytest.param((1, 50, 50, 2, 1, 8, 8), {"peel": False}, {"causal": True, "window": 20}, marks=full),
        pytest.param((1, 33, 47, 1, 1, 16, 16), {"peel": False, "kv_step": 32}, {"scale": -0.3}, marks=full),
    ],
)
def test_descriptors_give_the_right_values(fetched, shape, params, options):
    inputs, dout = half_inputs(*shape)
    found = results({"loads": "descriptors"} | params, inputs, dout, **options)
    assert fetched or HAS_GPU
    assert_right(found, inputs, dout, **options)


def test_descriptors_read_no_padding(fetched):
    (q, k, v), dout = half_inputs(2, 9, 45, 1, 1, 16, 16)
    key = torch.arange(45, device=q.device)
    mask = torch.stack([(key >= 5) & (key < 40), key % 7 > 0])
    spoilt = [q, *(t.masked_fill(~mask[..., None, None], math.nan) for t in (k, v))]
    found = results({"loads": "descriptors"}, spoilt, dout, key_padding_mask=mask)
    assert fetched or HAS_GPU
    assert_right(found, [q, k, v], dout, key_padding_mask=mask)


@pytest.mark.parametrize("params", [{"loads": "descriptors"}, pytest.param({"loads": "specialised"}, marks=full)])
def test_descriptors_read_no_other_sequence(fetched, params):
    (inputs, dout), ends = half_inputs(1, 44, 44, 1, 1, 16, 16), [0, 3, 3, 40]
    spoilt = [t.index_fill(1, torch.arange(40, 44, device=t.device), math.nan) for t in inputs]
    found = results(params | {"peel": False}, spoilt, dout, cu_seqlens=torch.tensor(ends, device=dout.device))
    assert fetched or HAS_GPU
    assert_right(found, inputs, dout, partial(plain_packed, q_ends=ends, k_ends=ends))


STORED = {
    "heads first": (lambda t: t.transpose(1, 2).contiguous().transpose(1, 2), True),
    "start of a cache": (lambda t: torch.cat([t, t * math.nan], 1)[:, : t.shape[1]], True),
    "channels apart, so copied": (lambda t: t.mT.contiguous().mT, True),
    "odd start": (lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape), False),
    "odd stride": (lambda t: torch.nn.functional.pad(t, (0, 3))[..., :-3], False),
    "expanded": (lambda t: t[:, :, :1].expand_as(t), False),
}


@pytest.mark.parametrize("layout", [each if "odd" in each else pytest.param(each, marks=full) for each in STORED])
def test_a_call_that_descriptors_cannot_describe_uses_pointers(fetched, layout):
    (inputs, dout), (store, described) = half_inputs(1, 5, 19, 2, 2, 16, 16), STORED[layout]
    params = {"loads": "descriptors", "copy": True}
    results(params, inputs, dout)  # an aligned call of the same shape comes first
    fetched.clear()
    inputs = [store(t) for t in inputs]
    assert_right(results(params, inputs, dout), inputs, dout)
    assert bool(fetched) == described or HAS_GPU


@interpreted
@pytest.mark.parametrize("pass_", PASSES)
def test_descriptors_stay_in_bounds(monkeypatch, fetched, pass_):
    point = {"pass": pass_, "seq_len": 7, "kv_len": 21, "heads": 2, "kv_heads": 1, "head_dim": 24, "value_dim": 8}
    run(monkeypatch, point, SMALL | {"loads": "descriptors"})
    assert fetched
