"""What attention's optional Triton designs compile to, and that the space holds them. `-m full` takes every case."""

import pytest

from fusetune_kernels.ops.attention.description import KERNEL
from fusetune_kernels.ops.attention.spaces import ADDED, shared_bytes, triton_space
from support.targets import DEVICES, SHARED_BYTES, Described, inspect, launches

pytest.importorskip("triton")

LLAMA, BACKWARD = {"heads": 32, "kv_heads": 8, "causal": True}, {"pass": "backward"}
DESCRIPTORS, SPECIALISED = {"loads": "descriptors"}, {"loads": "specialised", "peel": False}
TENSOR_CORES = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def config(point, arch, params):
    return KERNEL.default(KERNEL.problem(point), DEVICES[arch]).params | params


def offered(point, arch, params):
    return config(point, arch, params) in triton_space(KERNEL.problem(point), DEVICES[arch])


def compiled(point, arch, params):
    """The launches of a config that the space must hold, and whose shared memory it must bound."""
    assert offered(point, arch, params)
    params = config(point, arch, params)
    launched, bound = (
        inspect("attention", point, arch, params),
        shared_bytes(KERNEL.problem(point), DEVICES[arch], params),
    )
    assert max(each.shared for each in launched) <= bound <= SHARED_BYTES[arch]
    return launched


@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize("point", [LLAMA, LLAMA | BACKWARD, {"dtype": "fp32"}], ids=str)
def test_the_default_is_the_design_that_a_stored_config_means(point, arch):
    default = config(point, arch, {})
    assert ADDED | default == default | ADDED
    stored = {name: value for name, value in default.items() if name not in ADDED}
    assert stored in triton_space(KERNEL.problem(point), DEVICES[arch])


@pytest.mark.parametrize(
    ("point", "arch", "params"),
    [
        ({}, "sm_90", {"interleave": 4}),
        (LLAMA, "sm_80", DESCRIPTORS),
        (LLAMA, "gfx942", DESCRIPTORS),
        ({"head_dim": 36}, "sm_90", DESCRIPTORS),
        ({"head_dim": 256}, "sm_90", DESCRIPTORS | {"channels": 128}),
        ({"transpose": "2-3"}, "sm_90", DESCRIPTORS | {"copy": False}),
        (LLAMA, "sm_90", SPECIALISED),
        (LLAMA, "sm_100", SPECIALISED | {"peel": True}),
        (LLAMA | {"packed": True}, "sm_100", SPECIALISED),
        ({"value_dim": 256}, "sm_100", SPECIALISED | {"tile": 128, "step": 128, "stages": 2, "warps": 8}),
        (LLAMA | BACKWARD, "sm_100", SPECIALISED | {"step": 32, "kv_step": 64, "stages": 2}),
    ],
    ids=str,
)
def test_a_design_is_left_out_where_it_would_fail_or_change_nothing(point, arch, params):
    assert not offered(point, arch, params)


@pytest.mark.parametrize(
    ("arch", "head_dim", "tile", "step", "stages", "warps"),
    [
        *((arch, *each) for arch in ("sm_90", "sm_100") for each in [(64, 128, 128, 3, 4), (256, 64, 32, 3, 4)]),
        *((arch, 128, 128, 64, 3, 8) for arch in ("sm_80", "sm_90", "sm_100")),
        ("sm_80", 64, 128, 64, 3, 4),
        ("sm_80", 192, 128, 32, 2, 8),
        ("sm_80", 256, 32, 64, 3, 4),
        ("sm_100", 192, 128, 128, 1, 8),
        ("gfx942", 128, 64, 64, 2, 8),
    ],
)
def test_the_space_holds_flex_attentions_forward_tiles(arch, head_dim, tile, step, stages, warps):
    assert offered({"head_dim": head_dim}, arch, {"tile": tile, "step": step, "stages": stages, "warps": warps})


@pytest.mark.parametrize(
    ("point", "arch", "params"),
    [
        (LLAMA, "sm_90", {"tile": 128, "step": 128, "stages": 3, "warps": 8}),
        full(LLAMA, "sm_100", {"tile": 128, "step": 128, "stages": 3, "warps": 8}),
        full({"head_dim": 256}, "sm_80", {"tile": 32, "step": 64, "stages": 3, "warps": 4}),
        full({"dtype": "fp32"}, "sm_90", {"tile": 32, "step": 64, "stages": 3, "warps": 4}),
    ],
    ids=str,
)
def test_the_bound_on_shared_memory_is_tight_for_large_tiles(point, arch, params):
    (launched,) = compiled(point, arch, params | {"splits": 1})
    assert shared_bytes(KERNEL.problem(point), DEVICES[arch], config(point, arch, params)) - launched.shared <= 3072


@pytest.mark.full
def test_the_bound_on_shared_memory_counts_the_loop_that_skips_padding():
    compiled(LLAMA | {"padded": True}, "sm_80", {"tile": 128, "step": 64, "stages": 2, "warps": 8})


@pytest.mark.full
@pytest.mark.parametrize("arch", DEVICES)
@pytest.mark.parametrize("point", [LLAMA, LLAMA | BACKWARD], ids=str)
def test_interleaving_heads_spills_nothing(point, arch):
    for launched in compiled(point, arch, {"interleave": 16}):
        assert launched.usage.spill_bytes == 0
        assert TENSOR_CORES[arch] in launched.assembly and not launched.serialised


@pytest.mark.parametrize(
    ("point", "arch", "params"),
    [
        (LLAMA, "sm_90", {"step": 128, "interleave": 16}),
        full(LLAMA, "sm_100", {}),
        full(LLAMA | BACKWARD, "sm_90", {}),
        full(LLAMA | BACKWARD, "sm_100", {}),
        full(LLAMA | {"window": 512, "padded": True}, "sm_90", {}),
        full(LLAMA | {"packed": True, "batch": 4, "head_dim": 72}, "sm_100", {"peel": True}),
    ],
    ids=str,
)
def test_descriptors_replace_the_loops_copies(point, arch, params):
    for launched in compiled(point, arch, DESCRIPTORS | params):
        assert "cp.async.bulk.tensor" in launched.assembly
        assert "cp.async.cg" not in launched.assembly or launched.name == "attention_dk_dv"
        assert TENSOR_CORES[arch] in launched.assembly and not launched.serialised
        assert launched.usage.spill_bytes == 0


@pytest.mark.parametrize(
    ("point", "params"),
    [
        (LLAMA, {}),
        full(LLAMA | {"window": 512}, {}),
        full(LLAMA | BACKWARD, {"step": 32}),
        full({"head_dim": 64} | BACKWARD, {"tile": 128, "warps": 8}),
    ],
    ids=str,
)
def test_blackwell_gives_loads_and_products_their_own_warps(point, params):
    for launched in compiled(point, "sm_100", SPECIALISED | params):
        assert all(each in launched.assembly for each in ("setmaxnreg", "cp.async.bulk.tensor", "tcgen05.mma"))
        assert launched.usage.spill_bytes == 0 or point != LLAMA


@pytest.mark.full
def test_a_specialised_config_compiles_to_pointers_for_strides_that_no_descriptor_takes():
    params = config(LLAMA, "sm_100", SPECIALISED)
    (launched,) = launches("attention", LLAMA | {"kv_transpose": "strided"}, "sm_100", params)
    assert not any(isinstance(each, Described) for each in launched.arguments)
    assert "cp.async.bulk.tensor" not in launched.assembly and "setmaxnreg" not in launched.assembly
