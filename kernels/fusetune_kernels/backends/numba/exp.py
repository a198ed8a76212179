"""A vector exponential."""

import math
from typing import Any

from fusetune_kernels.backends.numba.pointers import F32, I32, constant, native, shaped
from fusetune_kernels.backends.numba.simd import call_llvm, lanewise

_POWER_OF_TWO = (0.00132647423, 0.00967151798, 0.0555073376, 0.24022242, 0.693146978, 1.0)  # minimax on [-0.5, 0.5]
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number, with the exponent's bias, in the low bits


@native
def exp(_: Any, v: Any) -> Any:
    """For arguments below 88. It is within 2 units in the last place near 0, exact at 0 and -inf, and keeps NaN."""

    def body(b: Any, x: Any) -> Any:
        floor, log2e, rounder = (constant(F32, value, x) for value in (-88.0, math.log2(math.e), _ROUNDER))
        x = b.select(b.fcmp_ordered("<", x, floor), floor, x)
        biased = call_llvm(b, "llvm.fmuladd", x, log2e, rounder)
        fraction = call_llvm(b, "llvm.fmuladd", x, log2e, b.fsub(rounder, biased))
        power = constant(F32, _POWER_OF_TWO[0], x)
        for coefficient in _POWER_OF_TWO[1:]:
            power = call_llvm(b, "llvm.fmuladd", power, fraction, constant(F32, coefficient, x))
        return b.fmul(power, b.bitcast(b.shl(b.bitcast(biased, shaped(I32, x)), constant(I32, 23, x)), x.type))

    return lanewise(body, v)
