"""The Numba kernels on the first x86-64, which has no fp16 conversion, fused multiply-add, AVX or SSE4.

Numba fixes its target on import, so the checks run in one other process, with this file as its script.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_kernels.backends.numba import target
from fusetune_kernels.backends.numba.pointers import pointer
from fusetune_kernels.backends.numba.simd import convert_row
from fusetune_kernels.backends.numba.threads import Frame

pytestmark = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="it names an x86 target")


@pytest.mark.parametrize("which", ["norms", pytest.param("all", marks=pytest.mark.full)])
def test_the_kernels_are_right_without_optional_instructions(which):
    env = os.environ | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}
    done = subprocess.run([sys.executable, __file__, which], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux" or "NUMBA_CPU_NAME" in os.environ, reason="it reads this machine's flags")
def test_a_cpu_that_has_the_instructions_uses_them():
    flags = Path("/proc/cpuinfo").read_text().split()
    assert ("f16c" in flags) == target.HAS_FP16
    assert ("fma" in flags or "fma4" in flags) == target.HAS_FMA


def converted(values, of, to, dtype):
    def work(f):
        convert_row(pointer(f.out, to), pointer(f.values, of), f.count)

    out = torch.empty_like(values, dtype=dtype)
    Frame("out values", "count").compile(work).bind(1, count=len(values))(out.data_ptr(), values.data_ptr())
    return out


def check_conversions():
    """Every fp16 value, every tie between two of them, and the float32 values on either side of those."""
    halves = torch.arange(-(2**15), 2**15 + 5).to(torch.int16).view(torch.float16)  # five more for the scalar tail
    words = torch.arange(-(2**31), 2**31, 2**12)
    floats = torch.cat([words - 1, words, words + 1, words[2**18 - 5 : 2**18]]).to(torch.int32).view(torch.float32)
    for values, of, to, dtype in ((halves, "fp16", "fp32", torch.float32), (floats, "fp32", "fp16", torch.float16)):
        actual, expected = converted(values, of, to, dtype), values.to(dtype)
        assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(actual.signbit()[~values.isnan()], expected.signbit()[~values.isnan()])


def run_kernels(dtype, widened_to):
    """The outputs and gradients of each kernel, on inputs that are exact in `dtype`."""
    torch.manual_seed(0)

    def draw(*shape):
        return torch.randn(shape).to(dtype).to(widened_to).requires_grad_()

    angles = (torch.rand(19, 1, 1, 40) * 1e5).to(torch.promote_types(widened_to, torch.float32))
    results, everything = [], sys.argv[1] == "all"
    for function, args in (
        (fk.fused_rms_norm_fn, (draw(5, 77), draw(77))),
        (lambda x, w, b: fk.fused_layer_norm(x, 77, w, b), (draw(5, 77), draw(77), draw(77))),
        (lambda t: fk.fused_apply_rotary_pos_emb(t, angles), (draw(19, 2, 3, 40),)),
        (fk.flash_attention, (draw(1, 37, 2, 16), draw(1, 37, 2, 16), draw(1, 37, 2, 16))),
        (fk.flash_attention, (draw(1, 1, 2, 16), draw(1, 37, 2, 16), draw(1, 37, 2, 16))),
        (fk.swiglu, (draw(5, 77), draw(5, 77))),
    )[: None if everything else 1]:
        out = function(*args)
        results += [out, *torch.autograd.grad(out, args, draw(*out.shape))]
    factors = [torch.eye(size, dtype=angles.dtype) for size in (20, 35)]
    if everything:
        fk.update_kronecker_factors(factors, draw(20, 35).detach(), 0.9)
    return [each.double() for each in (*results, *factors)]


def check_kernels():
    from fusetune_kernels.kernel import REFERENCE
    from fusetune_kernels.runtime.devices import describe_device
    from fusetune_kernels.runtime.dispatch import force

    def on_numba(kernel, problem):
        defaults = kernel.defaults(problem, describe_device(torch.device("cpu")))
        return next(each for each in defaults if kernel.implementation(each.implementation).compiler == "numba")

    for dtype, tolerance in ((torch.float16, 5e-3), (torch.bfloat16, 4e-2), (torch.float32, 2e-5))[
        : None if sys.argv[1] == "all" else 1
    ]:
        with force(on_numba), fk.trace() as calls:
            actual = run_kernels(dtype, dtype)
        assert len(calls) == (13 if sys.argv[1] == "all" else 2)
        with force(lambda kernel, problem: REFERENCE):
            assert_close(actual, run_kernels(dtype, torch.float32), rtol=tolerance, atol=tolerance)


if __name__ == "__main__":
    assert not (target.HAS_FP16 or target.HAS_FMA)
    check_conversions()
    check_kernels()
