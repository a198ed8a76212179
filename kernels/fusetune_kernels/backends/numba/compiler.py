"""Numba's compiler, without the work that our tasks do not need.

Numba optimises every function that a task calls and makes machine code for it, and then does both again for each
caller. Ours are only ever called from a task, so they stay as LLVM IR until the task is whole.
"""

import gc
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import caching, ccallback, codegen, compiler, compiler_machinery, registry, typed_passes, untyped_passes

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # arithmetic never raises, and nothing is reference-counted
_UNUSED = (  # they deal with arrays, closures, `with` blocks and functions that Numba inlines itself
    untyped_passes.WithLifting,
    untyped_passes.InlineClosureLikes,
    untyped_passes.InlineInlinables,
    typed_passes.InlineOverloads,
    typed_passes.NopythonRewrites,
)


class _Unoptimised(codegen.JITCodeLibrary):
    """Only for linking into another library."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _LowerForLinking(typed_passes.NativeLowering):
    _name = "fusetune_lower_for_linking"

    def run_pass(self, state: Any) -> bool:
        state.library = _Unoptimised(state.targetctx.codegen(), state.func_id.func_qualname)
        state.flags.no_compile = True
        super().run_pass(state)
        entry = object().__sizeof__  # Numba files the code under its entry point: any built-in that is unique
        state.targetctx.insert_user_function(entry, state.cr.fndesc, [state.library])
        state["cr"] = state.cr._replace(cfunc=entry)
        return True


class _TaskCompiler(compiler.CompilerBase):
    lowering: Any = typed_passes.NativeLowering

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        kept = [(each, title) for each, title in manager.passes if each not in _UNUSED]
        manager.passes = [(self.lowering if each is typed_passes.NativeLowering else each, t) for each, t in kept]
        manager.finalize()
        return [manager]


class _HelperCompiler(_TaskCompiler):
    lowering = _LowerForLinking


class _Helper(registry.CPUDispatcher):
    """Compiled once for each set of types. Numba would also compile it for each constant that it is called with."""

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template([_without_value(each) for each in args], kws)


def _without_value(kind: Any) -> Any:
    if isinstance(kind, types.BaseAnonymousTuple):
        return types.BaseTuple.from_types([_without_value(each) for each in kind])
    return kind.literal_type if isinstance(kind, types.IntegerLiteral | types.BooleanLiteral) else kind


class _Cache(caching.FunctionCache):
    """Loads code without Numba's support for NumPy, which takes longer to import than all of a first call."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        return self._load_overload(sig, target_context)


def helper(**options: bool) -> Callable[[Callable[..., Any]], Any]:
    """A decorator for the functions that a task calls. Python cannot call them."""
    options |= {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return lambda function: _Helper(function, {}, _OPTIONS | options, pipeline_class=_HelperCompiler)


def compile_task(work: Callable[[Any], None], frame: Any, cached: bool) -> Any:
    task: Any = ccallback.CFunc(work, ((frame,), types.void), {}, dict(_OPTIONS), pipeline_class=_TaskCompiler)
    if cached:
        task._cache = _Cache(work)
    collecting = gc.isenabled()
    gc.disable()  # each full collection would pass over all of PyTorch's objects
    try:
        task.compile()
    finally:
        if collecting:
            gc.enable()
    return task
