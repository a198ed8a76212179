"""What every kernel's default config compiles to at typical shapes. `-m full` takes each shape to every target."""

import re

import pytest

from fusetune_kernels.registry import find_kernel
from support.targets import DEVICES, SHARED_BYTES, inspect

pytest.importorskip("triton")

TENSOR_CORES = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}
ITEM_BYTES = {"bf16": 2, "f16": 2, "f32": 4}
SECTOR = 32  # bytes that a GPU reads from memory at once
LLAMA = {"heads": 32, "kv_heads": 8, "causal": True}
SIDES = {"rows": 4096, "columns": 4096}

# The first shape of each kernel goes to every target in CI, and the next three to one target each.
OLDEST_TRITON = pytest.importorskip("triton").__version__.startswith("3.6")
MASKED = [LLAMA | {"window": 512, "padded": True}, LLAMA | {"window": 512}, {"head_dim": 64, "padded": True}]
TYPICAL = {
    "rope": [
        {},
        {"variant": "cached", "dtype": "fp16", "heads": 8, "head_dim": 64},
        {"dtype": "fp32", "batch": 2, "heads": 64, "head_dim": 256, "rotary_fraction": 0.5},
        {"variant": "packed", "heads": 8},
        {"rotary_fraction": 0.25, "variant": "cached-fp32"},
        {"pairs": "interleaved", "head_dim": 256},
        {"variant": "cached", "key_heads": 8},
    ],
    "glu": [
        {"intermediate_size": 14336},
        {"activation": "gelu-tanh", "transpose": "halves", "dtype": "fp16", "intermediate_size": 4104},
        {"activation": "gelu", "dtype": "fp32", "intermediate_size": 1536},
    ],
    "rms_norm": [
        {"rounding": "llama", "residual": True},
        {"hidden_size": 128, "batch": 32, "dtype": "fp16"},
        {"hidden_size": 5120, "weight": "fp32"},
    ],
    "layer_norm": [
        {"hidden_size": 8192},
        {"hidden_size": 768, "dtype": "fp32", "training": True},
        {"hidden_size": 262144, "seq_len": 64, "weight": "fp32", "bias": "fp32"},
    ],
    "attention": [LLAMA, {"head_dim": 64, "dtype": "fp16"}, {"head_dim": 256, "heads": 8, "causal": True}, *MASKED],
    "kronecker": [SIDES | {"dtype": "bf16"}, SIDES, {"dtype": "fp16"}],
}


def passes(name):
    return find_kernel(name).axis("pass").choices


def cases():
    for name, points in TYPICAL.items():
        for i, point in enumerate(points):
            for j, arch in enumerate(DEVICES):
                for pass_ in passes(name):
                    marks = () if i == 0 or (i < 4 and i % len(DEVICES) == j) else pytest.mark.full
                    yield pytest.param(name, point | {"pass": pass_}, arch, marks=marks, id=f"{name}{i}-{pass_}-{arch}")


def tiles(launched, elements):
    """Its accesses to tiles of floating-point data, leaving out small ones such as statistics and angles."""
    return [each for each in launched.accesses if each.dtype in ITEM_BYTES and each.size >= elements]


@pytest.mark.parametrize(("name", "point", "arch"), list(cases()))
def test_no_spills_wide_accesses_and_tensor_cores(name, point, arch):
    for launched in inspect(name, point, arch):
        known = launched.name == "attention_dk_dv" and OLDEST_TRITON and MASKED[2].items() <= point.items()
        assert launched.usage.spill_bytes <= 24 * known, launched.name
        assert launched.shared <= SHARED_BYTES[arch]
        assert not re.search(r"\b(atom|red)\.global|_atomic_", launched.assembly)
        if name in ("attention", "kronecker") and launched.name != "attention_merge":
            narrow = arch != "gfx942" and (point.get("head_dim"), point["pass"]) == (256, "backward")
            assert TENSOR_CORES["sm_80" if narrow else arch] in launched.assembly  # its tiles are too small for wgmma
            assert not launched.serialised
            assert "xf32" not in launched.assembly  # AMD's TF32
        if arch != "gfx942":
            assert min(each.vector * ITEM_BYTES[each.dtype] for each in tiles(launched, 512)) >= 16, launched.name
            if (launched.name, point.get("hidden_size")) == ("norm_backward", 128):
                assert "ld.global.v4.b32" in launched.assembly  # with rows so short, most loads are of statistics
            elif launched.name == "attention_dk_dv" and OLDEST_TRITON:  # here too, with this version
                assert re.search(r"ld\.global\.v4\.b32|cp\.async\.cg", launched.assembly)
            else:
                assert launched.usage.load_bits == 128
            assert launched.usage.store_bits == 128 or launched.name in ("norm_row_means", "norm_add_sums")


@pytest.mark.parametrize(
    ("name", "point"),
    [
        *(("rope", {"batch": 2, "transpose": layout}) for layout in ("0-1", "2-3", "heads-first")),
        ("rope", {"batch": 2, "pass": "backward", "grad_layout": "2-3", "output_transpose": True}),
        *(("rms_norm", {"batch": 16, "transpose": layout}) for layout in ("0-1", "1-2", "0-2")),
        *(("layer_norm", {"batch": 16, "transpose": layout, "pass": "backward"}) for layout in ("0-1", "1-2", "0-2")),
        ("layer_norm", {"batch": 16, "grad_layout": "0-2", "pass": "backward"}),
        *(("attention", LLAMA | {"batch": 2, "transpose": layout}) for layout in ("0-1", "1-2", "2-3")),
        ("kronecker", SIDES | {"dtype": "bf16", "transpose": "0-1"}),
        ("glu", {"transpose": "0-1", "pass": "backward"}),
    ],
    ids=str,
)
def test_each_transposed_layout_is_coalesced(name, point):
    unweighted = {"weight": "none"} if name.endswith("norm") else {}  # a weight may be read an element at a time
    for launched in inspect(name, point | unweighted, "sm_90"):
        assert launched.usage.spill_bytes == 0
        assert tiles(launched, 1024)
        for each in tiles(launched, 1024):
            item = ITEM_BYTES[each.dtype]
            assert (each.vector * item, each.run * item >= SECTOR) == (16, True), each
        assert not re.search(r"ld\.global\S*\.b16", launched.assembly)  # a mask can undo what the layout allows


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
@pytest.mark.parametrize(("dtype", "suffix"), [("bf16", "bf16"), ("fp16", "f16")])
@pytest.mark.parametrize("pairs", ["half", "interleaved"])
def test_half_precision_rope_has_no_fused_multiply_add(arch, dtype, suffix, pairs):
    (launched,) = inspect("rope", {"dtype": dtype, "variant": "cached", "pairs": pairs}, arch)
    assert f"mul.rn.{suffix}" in launched.assembly
    assert "fma." not in launched.assembly


@pytest.mark.parametrize("point", [{}, {"head_dim": 64}, {"heads": 8}, {"rotary_fraction": 0.25}], ids=str)
def test_ropes_threads_share_the_cosines(point):
    (launched,) = inspect("rope", point, "sm_90")
    assert 1 <= launched.assembly.count("0f3F22F983") <= 4  # 2/π, for each angle that a thread reduces: 16 if unshared


@pytest.mark.parametrize(
    ("name", "point", "allowed"),
    [
        ("attention", {"dtype": "fp32", "head_dim": 32}, {}),
        pytest.param("attention", {"dtype": "fp32", "head_dim": 32, "pass": "backward"}, {}, marks=pytest.mark.full),
        ("kronecker", {}, {"tf32": True}),
    ],
)
def test_plain_tf32_only_if_torch_allows_it(name, point, allowed):
    both = inspect(name, point, "sm_80"), inspect(name, point | allowed, "sm_80", precision="high")
    for exact, relaxed in zip(*both, strict=True):
        assert exact.assembly.count(".tf32.tf32") == 3 * relaxed.assembly.count(".tf32.tf32") > 0
        assert "cvt.rna.tf32.f32" in relaxed.assembly
