"""What can be shown about the Triton attention without a GPU: it compiles well, launches, and stays in bounds."""

import pytest
import torch

from fusetune_core.types import Config
from fusetune_kernels.ops.attention.description import KERNEL
from fusetune_kernels.ops.attention.spaces import shared_bytes
from support.implementations import HAS_GPU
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
