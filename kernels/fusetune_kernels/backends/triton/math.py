"""What the Triton kernels share: a product that rounds to TF32, and a way to tell the compiler of alignment."""

import math

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


def unit_of(*values: int) -> int:
    """The UNIT for `multiple` that divides these arguments, or 1 if Triton needs no telling: a hint costs registers."""
    common = math.gcd(16, *values)
    return 1 if common == 16 else common


@triton.jit
def multiple(value: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """`value`, which must be a multiple of UNIT.

    Triton notices only multiples of 16 by itself, and reads an element at a time along any other stride or size.
    """
    return value // UNIT * UNIT if UNIT > 1 else value


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """The nearest value with 10 bits of mantissa, ties away from zero. The interpreter and AMD cannot run PTX."""
    if _COMPILED and is_cuda():
        rounded = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    else:
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        rounded = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)  # the carry could turn a NaN into a zero
    return rounded


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """`a @ b`, added to `sums` unless that is None.

    Tensor cores drop an fp32 operand's low 13 bits, which shrinks every product. So round first, as cuBLAS does.
    """
    if MATH == "tf32" and a.dtype == tl.float32:
        a, b = round_to_tf32(a), round_to_tf32(b)
    return tl.dot(a, b, sums, input_precision=MATH)
