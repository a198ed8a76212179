"""The norms and RoPE on DTensors, on four real gloo ranks."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.errors import InputError
from support.norms import rms_formula, with_gradients
from support.ranks import mesh, on_ranks

CLOSE = {"rtol": 1e-4, "atol": 1e-4}  # gradients are summed in another order


@pytest.fixture(scope="module", autouse=True)
def _compiled_once():
    """Fills Numba's disk cache, so that the ranks do not all compile."""
    x = torch.randn(2, 1, 1, 4, requires_grad=True)
    fk.fused_layer_norm(fk.fused_rms_norm_fn(fk.fused_apply_rotary_pos_emb(x, x.detach()), None), 4).sum().backward()


def spread(tensor, placements):
    grid = mesh(4) if len(placements) == 1 else mesh(2, 2)
    return distribute_tensor(tensor.detach(), grid, placements, src_data_rank=None)


def counted(function):
    with CommDebugMode() as mode:
        result = function()
    return result, mode.get_total_counts()


def rms_norm_by_sequence(needs_gradient):
    x, weight, grad = torch.randn(4, 4, 4), torch.randn(4), torch.randn(4, 4, 4)
    expected = with_gradients(rms_formula, [x, weight], [grad])
    x, weight = spread(x, [Shard(1)]).requires_grad_(needs_gradient), spread(weight, [Replicate()]).requires_grad_()
    with fk.trace() as calls:
        out, forward = counted(lambda: fk.fused_rms_norm_fn(x, weight))
        _, backward = counted(lambda: out.backward(spread(grad, [Shard(1)])))
    assert (forward, backward, out.placements, weight.grad.placements) == (0, 0, (Shard(1),), (Partial(),))
    assert_close((out.full_tensor(), weight.grad.full_tensor()), (expected[0], expected[2]))
    if needs_gradient:
        assert_close(x.grad.full_tensor(), expected[1])
    return [(call.config.implementation, call.problem["seq_len"] * call.problem["batch"]) for call in calls]


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_rms_norm_by_sequence_runs_the_local_kernel_and_no_collective(needs_gradient):
    assert on_ranks(4, rms_norm_by_sequence, needs_gradient) == [[("numba", 4)] * 2] * 4


def check_module(kinds, placements, first, affine):
    x, grad = torch.randn(20, 5, 10) + 3, torch.randn(20, 5, 10)
    ours, theirs = (kind(x.shape[first:], eps=1e-5, elementwise_affine=affine) for kind in kinds)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    sharded = spread(x, placements).requires_grad_()
    distribute_module(ours, sharded.device_mesh)
    within = [p.is_shard() and p.dim % 3 >= first for p in placements]
    x.requires_grad_()
    for incoming in (None, grad):  # the second backward accumulates
        (out, forward), expected = counted(lambda: ours(sharded)), theirs(x)
        if incoming is None:
            _, backward = counted(lambda out=out: out.sum().backward())
            expected.sum().backward()
        else:
            _, backward = counted(lambda out=out: out.backward(spread(grad, placements)))
            expected.backward(grad)
        assert (forward, backward, out.placements) == (sum(within), sum(within), sharded.placements)
        assert_close((out.full_tensor(), sharded.grad.full_tensor()), (expected, x.grad), **CLOSE)
        for mine, whole in zip(ours.parameters(), theirs.parameters(), strict=True):
            partial = [p.is_shard() and not inside for p, inside in zip(placements, within, strict=True)]
            assert [p.is_partial() for p in mine.grad.placements] == partial
            assert_close(mine.grad.full_tensor(), whole.grad, **CLOSE)


def modules(name, placements):
    kinds = (fk.FusedRMSNorm, nn.RMSNorm) if name == "rms_norm" else (fk.FusedLayerNorm, nn.LayerNorm)
    for first, affine in itertools.product(range(3), (True, False) if len(placements) == 1 else (True,)):
        check_module(kinds, placements, first, affine)


@pytest.mark.parametrize(
    ("name", "placements"),
    [
        *(("layer_norm", [Shard(axis)]) for axis in (0, 1, 2, -1)),
        ("layer_norm", [Shard(0), Shard(2)]),
        ("layer_norm", [Shard(1), Shard(1)]),
        ("layer_norm", [Replicate(), Shard(1)]),
        ("rms_norm", [Shard(1)]),
        ("rms_norm", [Shard(1), Shard(2)]),
    ],
    ids=str,
)
def test_values_gradients_and_collectives(name, placements):
    on_ranks(4, modules, name, placements)


def unusual_arguments():
    x, residual, grad, weight = *torch.randn(3, 6, 10), torch.randn(10)

    def function(x, weight, residual):
        return sum(fk.fused_rms_norm_fn(x, weight, residual=residual, rounding="gemma"))

    expected = with_gradients(function, [x, weight, residual], [grad])
    partial = DTensor.from_local(x / 4, mesh(4), [Partial()])
    for given in (
        [spread(x, [Shard(0)]), weight, spread(residual, [Shard(1)])],
        [spread(x, [Shard(0)]), spread(weight, [Shard(0)]), residual],
        [spread(x, [Shard(1)]), spread(weight, [Shard(0)]), spread(residual, [Shard(1)])],
        [spread(x, [Shard(1)]), weight, residual],
        [partial, spread(weight, [Replicate()]), residual],
    ):
        results = with_gradients(function, given, [spread(grad, [Replicate()])])
        assert_close([r.full_tensor() if isinstance(r, DTensor) else r for r in results], list(expected), **CLOSE)

    far = fk.fused_layer_norm(spread(torch.tensor([10010.0, 10011.0, 10012.0]), [Shard(0)]), 3).full_tensor()
    assert far.tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)
    with pytest.raises(InputError, match="weight is a DTensor, so x must be one too"):
        fk.fused_rms_norm_fn(x, spread(weight, [Replicate()]))
    with pytest.raises(InputError, match=r"weight is \(9,\) but x, of shape \(6, 10\)"):
        fk.fused_rms_norm_fn(spread(x, [Shard(1)]), weight[:9])
    with pytest.raises(InputError, match="weight is on DeviceMesh"):
        fk.fused_rms_norm_fn(spread(x, [Shard(0)]), spread(weight, [Replicate()] * 2))
    leaf = spread(x, [Shard(1)]).requires_grad_()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(fk.fused_layer_norm(leaf, 10).sum(), leaf, create_graph=True)


def test_residuals_and_arguments_in_other_placements():
    on_ranks(4, unusual_arguments)


def compiled():
    def function(x, weight, freqs):
        return fk.fused_apply_rotary_pos_emb(fk.fused_rms_norm_fn(x, weight), freqs)

    x, grad, weight, freqs = *torch.randn(2, 8, 2, 2, 8), torch.randn(8), torch.randn(8, 1, 1, 8)
    expected = with_gradients(lambda x, w: function(x, w, freqs), [x, weight], [grad])
    traced, given = torch.compile(function, backend="aot_eager", fullgraph=True), spread(x, [Shard(0)])
    tensors, grads = [given, spread(weight, [Replicate()])], [spread(grad, [Shard(0)])]
    results = with_gradients(lambda x, w: traced(x, w, freqs), tensors, grads)
    assert_close([each.full_tensor() for each in results], list(expected), **CLOSE)


def test_sharded_calls_compile_as_one_graph():
    on_ranks(4, compiled)


def check_rope(function, t, placements, collectives):
    grad = torch.randn_like(t)
    expected = with_gradients(function, [t], [grad])
    given, incoming = spread(t, placements), spread(grad, placements)
    results, count = counted(lambda: with_gradients(function, [given], [incoming]))
    assert_close([each.full_tensor() for each in results], list(expected), rtol=0, atol=0)
    assert (count > 0) is collectives
    assert collectives or results[0].placements == given.placements


def rope(placements):
    t, freqs, each = torch.randn(5, 3, 6, 8), torch.randn(14, 1, 1, 4), torch.randn(5, 3, 1, 8)
    offsets, moves = torch.tensor([9, 0, 2]), Shard(3) in placements
    cos, sin = (spread(table, [Replicate()] * len(placements)) for table in (each.cos(), each.sin()))

    def cached(t):
        tables = (cos, sin) if isinstance(t, DTensor) else (each.cos(), each.sin())
        return fk.fused_apply_rotary_pos_emb_cached(t, *tables)

    check_rope(lambda t: fk.fused_apply_rotary_pos_emb(t, freqs, True, offsets=3), t, placements, moves)
    check_rope(lambda t: fk.fused_apply_rotary_pos_emb(t, freqs, offsets=offsets), t, placements, moves)
    check_rope(cached, t, placements, moves)
    tables = torch.randn(4, 1, 3, 1, 4)
    check_rope(lambda t: fk.fused_apply_rotary_pos_emb_2d(t, 1, 3, *tables), t, placements, moves)
    if not moves:
        ends, packed = torch.tensor([0, 2, 2, 12], dtype=torch.int32), torch.randn(14, 3, 8)
        starts, split = torch.tensor([1, 0, 4]), [Shard(min(p.dim, 1)) if p.is_shard() else p for p in placements]
        check_rope(lambda t: fk.fused_apply_rotary_pos_emb_thd(t, ends, freqs, offsets=starts), packed, split, False)
    learned = [
        with_gradients(fk.fused_apply_rotary_pos_emb, [move(t), freqs], [move(t.cos())])[2]
        for move in (lambda t: t, lambda t: spread(t, placements))
    ]
    assert_close(*learned, **CLOSE)


@pytest.mark.parametrize(
    "placements", [[Shard(0)], [Shard(1)], [Shard(3)], [Shard(0), Shard(0)], [Shard(2), Shard(0)]], ids=str
)
def test_rope_shards_keep_their_global_positions(placements):
    on_ranks(4, rope, placements)


class Block(nn.Module):
    """Takes (seq, batch, 16). With `fused` false it uses nothing of ours."""

    def __init__(self):
        super().__init__()
        self.fused = True
        self.first, self.second = fk.FusedRMSNorm(16), fk.FusedLayerNorm(16)
        self.q, self.k, self.v, self.o, self.up, self.down = (nn.Linear(16, 16, bias=False) for _ in range(6))

    def rotate(self, t):
        freqs = torch.outer(torch.arange(8.0), torch.tensor([1.0, 0.1, 1.0, 0.1]))[:, None, None]
        if self.fused:
            return fk.fused_apply_rotary_pos_emb(t, freqs)
        return t * freqs.cos() + torch.cat((-t[..., 2:], t[..., :2]), -1) * freqs.sin()

    def forward(self, x):
        h = self.first(x) if self.fused else nn.RMSNorm.forward(self.first, x)
        q, k, v = (project(h).unflatten(-1, (-1, 4)) for project in (self.q, self.k, self.v))
        heads = [self.rotate(q), self.rotate(k), v]
        q, k, v = ((t.to_local() if isinstance(t, DTensor) else t).permute(1, 2, 0, 3) for t in heads)
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).permute(2, 0, 1, 3).flatten(2))
        h = self.second(x) if self.fused else nn.LayerNorm.forward(self.second, x)
        return x + self.down(F.gelu(self.up(h)))


def train():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

    grid, model = mesh(2, 2, names=("dp", "tp")), nn.Sequential(Block(), Block())
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    plain = copy.deepcopy(model)
    for at, block in enumerate(model):
        plain[at].fused = False
        plan = {name: SequenceParallel(sequence_dim=0) for name in ("first", "second")}
        plan |= {
            name: ColwiseParallel(input_layouts=Shard(0), use_local_output=False) for name in ("q", "k", "v", "up")
        }
        plan |= {name: RowwiseParallel(output_layouts=Shard(0)) for name in ("o", "down")}
        model[at] = checkpoint_wrapper(parallelize_module(block, grid["tp"], plan))
        fully_shard(model[at], mesh=grid["dp"])
    fully_shard(model, mesh=grid["dp"])
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in (model, plain)]
    start, (dp, tp) = [each.detach().clone() for each in plain.parameters()], grid.get_coordinate()
    with fk.trace() as calls:
        for x, target in torch.randn(3, 2, 8, 4, 16):
            own_x, own_target = (each.chunk(2, 0)[tp].chunk(2, 1)[dp].contiguous() for each in (x, target))
            (F.mse_loss(model(own_x), own_target) / 2).backward()  # FSDP averages over dp; tp's halves add up
            F.mse_loss(plain(x), target).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    for ours, theirs, before in zip(model.parameters(), plain.parameters(), start, strict=True):
        assert_close(ours.full_tensor(), theirs)
        assert (theirs - before).abs().max() > 2e-4
    return sorted({(call.problem.kernel, call.problem.pass_, call.config.implementation) for call in calls})


def test_training_under_fsdp2_sequence_parallelism_and_checkpointing():
    used = sorted(itertools.product(("rms_norm", "layer_norm", "rope"), ("forward", "backward"), ["numba"]))
    assert on_ranks(4, train) == [used] * 4
