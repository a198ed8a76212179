"""The errors of measuring, and the trial status for each exception."""

import traceback
from pathlib import Path

from fusetune_core.errors import FusetuneError, InputError

MAX_MESSAGE = 2000  # characters

_LIBRARIES = (
    *("torch.", "triton.", "numba.", "numpy.", "llvmlite.", "importlib.", "contextlib.", "fusetune."),
    *(f"fusetune_kernels.{name}." for name in ("external", "backends", "kernel", "runtime")),
)
_NO_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "too many resources requested")


class ProblemError(InputError):
    """No config can be measured on this problem: making its inputs or its reference failed."""


class OutOfTime(FusetuneError):
    """The deadline passed before the measurement ended. It says nothing about any config."""


class Failure(Exception):
    """A config's fault. After a `fatal` one, the process that ran it can no longer be trusted."""

    def __init__(self, status: str, message: str, fatal: bool = False) -> None:
        super().__init__(status, message, fatal)
        self.status, self.message, self.fatal = status, shorten(message), fatal


def shorten(text: str) -> str:
    """Both ends of a long message: compilers name the place first and the cause last."""
    text = text.strip().replace("\0", "").encode(errors="replace").decode()
    half = MAX_MESSAGE // 2 - 3
    return text if len(text) <= MAX_MESSAGE else f"{text[:half]}\n...\n{text[-half:]}"


def explain(error: BaseException) -> str:
    """The error, with the innermost line that is not a library's."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        path = frame.f_code.co_filename
        if not f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES) and not path.startswith("<"):
            place = f" ({Path(path).name}, line {line})"
    cause = error
    while cause.__cause__ is not None and type(cause).__name__ == "CompilationError":
        cause = cause.__cause__  # Triton wraps the error once for each function that it was inlining
    return shorten(f"{type(error).__name__}: {str(cause).strip()}{place}")


def out_of_resources(error: BaseException) -> bool:
    named = isinstance(error, MemoryError) or type(error).__name__ in ("OutOfResources", "OutOfMemoryError")
    return named or (isinstance(error, RuntimeError) and any(text in str(error) for text in _NO_MEMORY))


def from_compiler(error: BaseException) -> bool:
    """Whether a compiler refused the code. Kernels compile at their first launch, so the moment does not tell."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    inside = any(module.startswith("triton.backends.") and module.endswith(".compiler") for module in modules)
    raised = any(
        kind.__name__ in ("CompilationError", "PTXASError", "NumbaError", "BackendCompilerFailed")
        for kind in type(error).__mro__
    )
    return raised or (inside and not isinstance(error, OSError))


def classify(error: Exception, otherwise: str = "crash") -> Failure:
    if isinstance(error, Failure):
        return error
    status = "out_of_resources" if out_of_resources(error) else "compile_error" if from_compiler(error) else otherwise
    return Failure(status, explain(error))
