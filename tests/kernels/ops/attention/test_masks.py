"""The sliding window and the key padding mask, against the whole score matrix in fp64."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from fusetune_core.types import Config
from fusetune_kernels.ops.attention import reference
from fusetune_kernels.ops.attention.description import KERNEL
from fusetune_kernels.runtime.devices import describe_device
from fusetune_kernels.runtime.dispatch import force
from support.attention import plain_attention, plain_packed, random_inputs, visible_keys, with_gradients
from support.targets import DEVICES

CPU, PASSES = torch.device("cpu"), ("forward", "backward")
SMALL = {"tile": 16, "step": 16, "kv_step": 16, "rows": 32, "keys": 48, "splits": 1}
PATTERNS = {
    "left": lambda key, keys: key >= keys * 0.45,
    "right": lambda key, keys: key < keys * 0.6,
    "gap": lambda key, keys: (key < keys * 0.15) | (key > keys * 0.75),
    "holes": lambda key, keys: torch.rand(keys) > 0.4,
    "all": lambda key, keys: key < 0,
    "none": lambda key, keys: key >= 0,
}

attend = partial(fk.flash_attention, return_lse=True)


def padding(patterns, keys, device=CPU):
    return torch.stack([PATTERNS[each](torch.arange(keys), keys) for each in patterns]).to(device)


def agree(inputs, ours=attend, theirs=plain_attention, lse_grad=False, **options):
    """Both outputs and all gradients. Ours are given NaN and inf in the padded keys, and in queries that see none."""
    q, k, v = inputs
    dout = torch.randn(*q.shape[:3], v.shape[3], dtype=q.dtype, device=q.device)
    dlse = torch.randn(q.shape[0], q.shape[2], q.shape[1], device=q.device) if lse_grad else None
    wanted = with_gradients(partial(theirs, **options), [t.double() for t in inputs], dout, dlse)
    if (mask := options.get("key_padding_mask")) is not None:
        q, k, v = (t.clone() for t in inputs)
        q[wanted[1][:, 0].isneginf()], k[mask == 0], v[mask == 0] = math.nan, math.nan, math.inf
    results = with_gradients(partial(ours, **options), [q, k, v], dout, dlse)
    tolerance = {torch.bfloat16: 6e-2, torch.float16: 8e-3}.get(q.dtype, 5e-5)
    assert_close(results, wanted, atol=tolerance, rtol=tolerance, check_dtype=False)
    assert all(each.is_contiguous() for each in results)
    assert not results[0][wanted[1][:, 0].isneginf()].any()
    assert mask is None or not any(grad[mask == 0].any() for grad in results[3:])


@pytest.mark.parametrize("peel", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "causal", "window"),
    [(70, 70, True, 40), (20, 75, False, 30), (50, 19, False, 3), (3, 99, True, 1)],
)
def test_windows(under, queries, keys, causal, window, peel):
    with under.using(SMALL | {"peel": peel, "keys": 48 if peel else 24}):
        agree(random_inputs(1, queries, keys, 1, 1, 16, 16, device=under.device), causal=causal, window=window)


@pytest.mark.parametrize(
    ("patterns", "causal", "window", "dtype"),
    [
        (("left", "gap"), True, None, torch.float32),
        (("right", "all"), False, None, torch.bfloat16),
        (("holes", "left"), False, 7, torch.float16),
        (("gap", "right"), True, 35, torch.float32),
    ],
)
def test_padding_with_grouped_heads(under, patterns, causal, window, dtype):
    inputs, mask = random_inputs(2, 40, 60, 2, 1, 16, 24, dtype=dtype, device=under.device), padding(patterns, 60)
    with under.using(SMALL | {"tile": 32, "peel": causal}):
        agree(inputs, causal=causal, window=window, key_padding_mask=mask.to(under.device))


@pytest.mark.parametrize(("queries", "heads", "window"), [(1, 1, None), (1, 3, 70), (3, 2, 40)])
def test_decoding_against_a_cache(under, queries, heads, window):
    q = torch.randn(3, queries, heads, 16, device=under.device)
    k, v = torch.randn(2, 3, 1, 128, 16, device=under.device).transpose(2, 3)[:, :, :100]
    mask = padding(("left", "gap", "all"), 128, under.device)[:, :100]
    with under.using({"splits": 2 if heads == 2 else 1, "tile": 64, "step": 32}):
        agree([q, k, v], causal=True, window=window, key_padding_mask=mask)


@pytest.mark.parametrize(("causal", "padded"), [(True, False), (False, True)])
def test_packed_sequences(under, causal, padded):
    q_ends, k_ends = [0, 1, 30, 30, 34, 50], [0, 20, 45, 48, 48, 60]
    inputs = random_inputs(1, 53, 64, 1, 1, 16, 16, device=under.device)
    ends, ends_k = (torch.tensor(each, device=under.device) for each in (q_ends, k_ends))
    ours, mask = partial(attend, cu_seqlens=ends, cu_seqlens_k=ends_k), padding(["holes"], 64, under.device)
    options = {"causal": causal, "window": 6, "key_padding_mask": mask if padded else None}
    with under.using(SMALL | {"tile": 32}):
        agree(inputs, ours, partial(plain_packed, q_ends=q_ends, k_ends=k_ends), lse_grad=True, **options)


@pytest.mark.parametrize("readable", [True, False], ids=["as on the CPU", "as on a GPU"])
def test_packed_sequences_with_no_batch_axis_in_fp64(monkeypatch, readable):
    monkeypatch.setattr(reference, "is_readable", lambda *ends: readable)
    inputs, ends, mask = random_inputs(1, 20, 20, 2, 1, 8, 8, dtype=torch.float64), [0, 7, 18], padding(["holes"], 20)
    results = attend(*(t[0] for t in inputs), cu_seqlens=torch.tensor(ends), window=3, key_padding_mask=mask[0])
    assert_close(results, [each[0] for each in plain_packed(*inputs, ends, ends, False, 3, mask)])


@pytest.mark.parametrize("cases", [40, pytest.param(400, marks=pytest.mark.full)])
def test_random_calls_and_configs(under, cases):
    choose = random.Random(cases).choice
    for _ in range(cases // 20 if under.interpreted else cases):
        lengths = (1, 2, 5, 17, 50, 70) + (() if under.interpreted else (130, 300))
        queries, keys, kv_heads, group = choose(lengths), choose(lengths), choose((1, 2)), choose((1, 2, 3))
        inputs = random_inputs(2, queries, keys, kv_heads * group, kv_heads, 16, 16, device=under.device)
        mask = choose((None, *[padding([choose(list(PATTERNS)) for _ in range(2)], keys, under.device)] * 2))
        params = {"rows": choose((16, 64, 256)), "keys": choose((24, 48, 96)), "splits": choose((1, group))}
        params |= {"tile": choose((32, 64)), "step": choose((16, 32)), "kv_step": 32, "peel": choose((False, True))}
        options = {
            "causal": choose((False, True)),
            "window": choose((None, 1, 4, 23, 64)),
            "scale": choose((0.2, -0.3)),
        }
        with under.using(params):
            agree(inputs, key_padding_mask=mask, **options)


def test_the_math_backend_over_several_blocks():
    with force(Config.of("torch", {"backend": "math"})):
        for queries, keys, causal in ((300, 350, True), (400, 100, False)):
            inputs, mask = random_inputs(2, queries, keys, 4, 2, 8, 8), padding(("left", "holes"), keys)
            agree(inputs, lse_grad=True, causal=causal, window=20, key_padding_mask=mask)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_query_that_sees_a_key_stays_nan(under):
    q, k, v = random_inputs(1, 20, 20, 1, 1, 16, 16, device=under.device)
    q[0, 15] = math.nan
    out = fk.flash_attention(q, k, v, causal=True, window=4, key_padding_mask=padding(["left"], 20, under.device))
    assert out.isnan().any(-1).flatten().nonzero().tolist() == [[15]]


def test_integer_and_strided_masks_are_read_on_every_call():
    inputs = random_inputs(2, 20, 20, 2, 1, 16, 16)
    for _ in range(2):
        mask = padding(("holes", "holes"), 20)
        for given in (mask, mask.long(), mask.byte(), mask.T.contiguous().T, mask[:1].expand(2, -1)):
            agree(inputs, key_padding_mask=given)


def test_torch_func_and_second_derivatives():
    inputs = random_inputs(2, 4, 5, 2, 1, 2, 2, dtype=torch.float64, requires_grad=True)
    mask, options = padding(("left", "gap"), 5), {"causal": True, "window": 2}
    function = partial(fk.flash_attention, key_padding_mask=mask, **options)
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    one_row = torch.func.grad(lambda q, k, v, real: fk.flash_attention(q, k, v, key_padding_mask=real, **options).sum())
    per_row = torch.func.vmap(one_row)(*(t.unsqueeze(1) for t in (*inputs, mask)))
    assert_close(per_row[:, 0], torch.autograd.grad(function(*inputs).sum(), inputs[0])[0])


def test_opcheck():
    args = (
        *random_inputs(2, 5, 6, 2, 1, 16, 16, requires_grad=True),
        None,
        None,
        padding(("left", "gap"), 6),
        True,
        None,
        3,
    )
    torch.library.opcheck(torch.ops.fusetune.masked_attention.default, args)
    plain = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
    out, lse = torch.ops.fusetune.masked_attention(*plain)
    torch.library.opcheck(torch.ops.fusetune.masked_attention_backward.default, (*plain, out, lse, out.flip(1), None))


def test_one_graph_serves_every_length_and_window():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, backend=counter, fullgraph=True, dynamic=True)
    for length, window in ((9, 4), (12, 5), (7, 30)):
        mask = padding(("left", "holes"), length).long()
        agree(
            random_inputs(2, length, length, 4, 4, 16, 16), compiled, causal=True, window=window, key_padding_mask=mask
        )
    assert counter.frame_count == 1


@pytest.mark.parametrize(("causal", "covering"), [(True, 6), (False, 9)])
def test_a_window_that_hides_nothing_is_the_same_problem_as_none(causal, covering):
    inputs = random_inputs(1, 9, 6, 1, 1, 16, 16)
    with fk.trace() as calls:
        for window in (None, covering, 10**30, covering - 1):
            fk.flash_attention(*inputs, causal=causal, window=window)
    plain, *same, narrower = (call.problem for call in calls)
    assert same == [plain, plain] and not {"window", "padded"} & set(plain.axes)
    assert narrower["window"] == covering - 1
    with pytest.raises(InputError, match="window must be above 0, or 0 for none, not -1"):
        KERNEL.problem({"window": -1})


def test_problems_round_trip_and_count_only_what_is_seen():
    for queries, keys, causal, window, padded in itertools.product((1, 9, 20), (8, 16), (0, 1), (0, 3, 12), (0, 1)):
        point = {"seq_len": queries, "kv_len": keys, "causal": causal, "window": window, "padded": padded}
        problem = KERNEL.problem(point | {"batch": 3, "heads": 1, "head_dim": 2})
        q, k, _, _, _, mask, options = args = KERNEL.make_inputs(problem, CPU)
        assert KERNEL.problem_for(*args) == KERNEL.problem(problem.axes) == problem
        visible = visible_keys(q, k, causal, options.window).expand(3, -1, -1) & (mask[:, None] if padded else True)
        assert KERNEL.flops(problem) == 8 * visible.sum()
        assert KERNEL.bytes(problem) == 8 * visible.any(1).sum() + 12 * 3 * queries + padded * 3 * keys


def test_a_backend_that_won_without_a_mask_is_not_used_with_one():
    flash, device = Config.of("torch", {"backend": "flash"}), describe_device(CPU)
    assert KERNEL.accepts(KERNEL.problem({}), device, flash)
    assert not KERNEL.accepts(KERNEL.problem({"window": 8}), device, flash)


@pytest.mark.parametrize("pass_", PASSES)
def test_pytorchs_gpu_backends_are_called_as_their_schemas_say(pass_):
    """On the meta device, which has no values, so nothing here can wait for them."""
    problem = KERNEL.problem({"pass": pass_, "seq_len": 40, "heads": 4, "kv_heads": 2, "window": 8, "padded": True})
    args, configs = KERNEL.make_inputs(problem, torch.device("meta")), KERNEL.baselines(problem, DEVICES["sm_90"])
    assert [config.params["backend"] for config in configs] == ["efficient", "math"]
    ours, theirs = ([(t.shape, t.dtype, t.stride()) for t in KERNEL.prepare(problem, c, *args)(*args)] for c in configs)
    assert ours == theirs
