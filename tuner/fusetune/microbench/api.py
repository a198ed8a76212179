"""`fusetune.bench`."""

import dis
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from fusetune.measure.functions.client import INSIDE
from fusetune.microbench.functions import Check, FunctionBenchmark, Work
from fusetune.microbench.result import Result
from fusetune.microbench.session import CURRENT, Session
from fusetune_core.errors import InputError


def bench(
    candidates: Mapping[str, Callable[..., Any]],
    inputs: Callable[..., Any],
    axes: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    bytes: Work = None,
    flops: Work = None,
    backward: bool = False,
    cache: Literal["cold", "warm"] = "cold",
    compile: bool | str | Iterable[str] = False,
    check: Check | Mapping[str, Check] = True,
    device: str | None = None,
    timeout: float | None = None,
    db: str | os.PathLike[str] | None = None,
) -> Result:
    """Checks each candidate against the first, and times them interleaved, at every combination of the axes' values.

    inputs: returns the candidates' arguments. It is given each axis, `dtype` (fp32 unless it is an axis) and `device`.
    name: what the history is kept under. By default, the file's name and the variable or function that this call is in.
    bytes, flops: the least that a call must move and compute: a number, or a function like `inputs`.
    backward: times the backward pass alone, and checks the gradients too.
    cache: "cold" rotates through copies of the inputs, and "warm" uses one.
    compile: also times `torch.compile` of these candidates, or with True of the first.
    check: False skips the comparison. A function replaces it: given an output and the first candidate's, it returns
        False or raises AssertionError. A dict sets either for some candidates.
    timeout: the seconds that one call may take; 60 by default.
    db: a database to store the results in; by default FUSETUNE_DB, or else none.
    """
    if INSIDE in os.environ:
        raise InputError("fusetune.bench was called by a candidate, or by a module that one imports")
    caller = sys._getframe(1)
    benchmark = FunctionBenchmark(
        _default_name(caller) if name is None else name,
        candidates,
        inputs,
        {} if axes is None else axes,
        moved=bytes,
        flops=flops,
        backward=backward,
        cache=cache,
        compiled=compile,
        check=check,
        caller=caller.f_globals,
    )
    if db is None:
        db = os.environ.get("FUSETUNE_DB") or None
    return (CURRENT.get() or Session()).run(benchmark, device=device, timeout=timeout, db=db)


def _default_name(caller: FrameType) -> str:
    code, file = caller.f_code, caller.f_globals.get("__file__")
    following = next(each for each in dis.get_instructions(code) if each.offset > caller.f_lasti)
    variable = following.argval if following.opname in ("STORE_NAME", "STORE_GLOBAL") else None
    parts = file and Path(file).stem, variable if code.co_name.startswith("<") else code.co_name
    return ":".join(filter(None, parts)) or "benchmark"
