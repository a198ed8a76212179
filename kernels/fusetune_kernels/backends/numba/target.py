"""What the CPU that Numba compiles for can do. Its features may be implied by its name, so LLVM itself is asked."""

import re
import zlib

from llvmlite import binding
from numba.core.registry import cpu_target

_TRIPLE, _NAME, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
_PROBE = """
declare float @llvm.fma.f32(float, float, float)
define void @probe(half* %at, float %x) {
  %stored = load half, half* %at
  %wide = fpext half %stored to float
  %sum = call float @llvm.fma.f32(float %wide, float %x, float %x)
  %rounded = fptrunc float %sum to half
  store half %rounded, half* %at
  ret void
}
"""
_MACHINE = binding.Target.from_triple(_TRIPLE).create_target_machine(cpu=_NAME, features=_FEATURES)
_ASSEMBLY = _MACHINE.emit_assembly(binding.parse_assembly(_PROBE))

# For a missing instruction LLVM calls a function. Those for fp16 are not in the process, and `fmaf` is very slow.
HAS_FP16 = re.search("extendhfsf|truncsfhf|h2f|f2h", _ASSEMBLY) is None
HAS_FMA = "fmaf" not in _ASSEMBLY
IS_X86 = _TRIPLE.startswith("x86_64")
REGISTER_BYTES = 64 if "+avx512bw" in _FEATURES else 32
HAS_BF16 = "+avx512bf16" in _FEATURES
# On AMD's cores a bf16 dot product does twice the work of a multiply-add in the same time. On Intel's it does not.
FAST_BF16_DOTS = HAS_BF16 and _NAME.startswith("znver")
TAG = f"{zlib.crc32(f'{_TRIPLE} {_NAME} {_FEATURES}'.encode()):08x}"  # tells targets apart in a file's name
