"""The bf16 kernels on AVX2, and with AVX-512's bf16 instructions. A CPU without those runs a model of each.

Numba fixes its target on import, so the checks run in other processes, with this file as their script.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from llvmlite import ir
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_kernels.backends.numba import bf16, target
from fusetune_kernels.backends.numba.pointers import F32, I32, constant, narrow
from fusetune_kernels.backends.numba.simd import call_llvm

pytestmark = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="they are x86's")
ZEN_4 = {"NUMBA_CPU_NAME": "znver4", "NUMBA_CPU_FEATURES": "+avx512bw,+avx512bf16"}
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
CHECKS = {"bf16": {}, "assembly": ZEN_4, "avx2": AVX2}


@pytest.mark.parametrize("check", CHECKS)
def test_in_another_process(check, tmp_path):
    if check == "avx2" and not (target.HAS_FMA and target.REGISTER_BYTES == 64):
        pytest.skip("the whole suite takes that path on this CPU, or it cannot run here")
    env = os.environ | CHECKS[check] | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, __file__, check], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def flushed(b, x):
    tiny = b.fcmp_ordered("<", call_llvm(b, "llvm.fabs", x), constant(F32, 2.0**-126, x))
    return b.select(tiny, constant(F32, 0.0, x), x)


def modelled_dots(b, sums, x, y):
    words = [b.bitcast(each, ir.VectorType(I32, 16)) for each in (x, y)]
    for half in (lambda w: b.and_(w, constant(I32, -0x10000, w)), lambda w: b.shl(w, constant(I32, 16, w))):
        factors = [flushed(b, b.bitcast(half(each), sums.type)) for each in words]
        sums = flushed(b, call_llvm(b, "llvm.fmuladd", *factors, flushed(b, sums)))
    return sums


def check_factors():
    for shape, scale in (((37, 301), 1), ((300, 48), 1), ((16, 1), 1), ((40, 64), 1e-21), ((40, 64), 0)):
        for grad in ((torch.randn(shape) * scale).bfloat16(), (torch.randn(shape[::-1]) * scale).bfloat16().T):
            factors = [torch.zeros(size, size) for size in shape]
            fk.update_kronecker_factors(factors, grad, 0.0)
            for factor, g in zip(factors, (grad.double(), grad.double().T), strict=True):
                assert_close(factor.double(), g @ g.T, rtol=1e-4, atol=1e-3 * scale**2 + 1e-43)


def check_attention():
    from support.attention import plain_attention, random_inputs, with_gradients

    mask = torch.rand(2, 210) < 0.7
    cases = [({}, 1, 1), ({"causal": True, "scale": -0.2}, 1, 1), ({"window": 40, "key_padding_mask": mask}, 1, 1)]
    for options, shrink, small in (*cases, ({}, 2.0**-125, 1), ({}, 1, 2.0**-125)):
        q, k, v = random_inputs(2, 75, 210, 4, 2, 48, 32)
        inputs = [(q / shrink / 4).bfloat16(), (k * shrink).bfloat16(), (v * small).bfloat16()]
        dout = (torch.randn(2, 75, 4, 32) / small / 8).bfloat16()
        with fk.trace() as calls:
            ours = with_gradients(lambda *t: fk.flash_attention(*t, return_lse=True, **options), inputs, dout)  # noqa: B023
        assert [call.config.implementation for call in calls] == ["numba"] * 2
        exact = with_gradients(lambda *t: plain_attention(*t, **options), [t.double() for t in inputs], dout)  # noqa: B023
        assert_close(ours[1].double(), exact[1], rtol=1e-5, atol=1e-5)
        for actual, expected in zip(ours, exact, strict=True):
            most = float(expected.nan_to_num(neginf=0).abs().max())
            assert_close(actual.double(), expected, rtol=0.01, atol=0.004 * most + 1e-40)


def check_rope():
    t, angles = torch.randn(64, 2, 3, 64).bfloat16(), torch.rand(64, 1, 1, 64)
    t[::2] *= 1e-38
    turned = torch.cat((-t[..., 32:], t[..., :32]), -1)
    expected = t * angles.cos().bfloat16() + turned * angles.sin().bfloat16()
    assert torch.equal(fk.fused_apply_rotary_pos_emb(t, angles), expected)


def check_assembly():
    """Compiled for Zen 4, and never run."""
    from fusetune_kernels.ops.kronecker.numba import _gram
    from fusetune_kernels.ops.rope.numba import _task

    assert target.FAST_BF16_DOTS
    for task, instruction in ((_gram(), "vdpbf16ps"), (_task("bf16"), "vcvtneps2bf16")):
        assert instruction in target._MACHINE.emit_assembly(task.compiled._library._final_module)


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "assembly":
        check_assembly()
        sys.exit()
    if sys.argv[1] == "bf16":
        if not target.HAS_BF16:
            bf16.add_dots, bf16.convert = modelled_dots, lambda b, x: narrow(b, flushed(b, x), "bf16")
        target.HAS_BF16 = target.FAST_BF16_DOTS = True
    check_factors()
    check_attention()
    check_rope()
