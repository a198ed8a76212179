"""Every private name of torch that we use. Where a version of torch lacks one, a slower public way takes its place."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree  # noqa: F401 (torch has no public module that walks nested arguments)

Tensor = torch.Tensor
_modules = torch.nn.modules.module

MISSING: list[str] = []  # the names that this torch lacks


def _private(path: str, public: Any) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING.append(path)
        return public


# The state of the thread. Every call reads some of it, so the C functions are called without their Python wrappers.


def _transform_wraps_new_tensors() -> bool:
    probe = torch.empty(0)
    return torch.func.debug_unwrap(probe) is not probe


@contextlib.contextmanager
def _each_autocast_off() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


deterministic = _private("_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
jit_tracing = _private("_C._is_tracing", torch.jit.is_tracing)
transforming = _private("_C._are_functorch_transforms_active", _transform_wraps_new_tensors)
dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)  # if unknown, every call takes the operator
dual_level = partial(getattr, forward_ad, "_current_level", 0)  # if unknown, every tensor is asked for its tangent
DUAL_LEVEL = "forward_ad._current_level" if hasattr(forward_ad, "_current_level") else "0"  # the same, as code
autocasting = _private("_C._is_any_autocast_enabled", lambda: any(map(torch.is_autocast_enabled, ("cpu", "cuda"))))
autocast_off = _private("_C._DisableAutocast", _each_autocast_off)
fp32_precision = partial(
    _private("_C._get_fp32_precision_getter", lambda *_: torch.backends.cuda.matmul.fp32_precision), "cuda", "matmul"
)
current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
flash_sdp_enabled = _private("_C._get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled)
cudnn_sdp_enabled = _private("_C._get_cudnn_sdp_enabled", torch.backends.cuda.cudnn_sdp_enabled)
efficient_sdp_enabled = _private("_C._get_mem_efficient_sdp_enabled", torch.backends.cuda.mem_efficient_sdp_enabled)
math_sdp_enabled = _private("_C._get_math_sdp_enabled", torch.backends.cuda.math_sdp_enabled)


# Tensors.


def _has_pointer(t: Tensor) -> bool:
    try:
        return bool(t.data_ptr() or t.is_meta or not t.numel())
    except RuntimeError:
        return False


has_storage = _private("_C._has_storage", _has_pointer)
is_zero_tensor = _private("Tensor._is_zerotensor", lambda t: False)  # if unknown, `_has_pointer` finds it
is_functional = _private("_is_functional_tensor", lambda t: not _has_pointer(t))
is_view = _private("Tensor._is_view", lambda t: True)
TensorGuards = _private("_C._dynamo.guards.TensorGuards", None)  # without them, no call takes the shortcut
empty_strided_cpu = _private(  # Inductor's allocator, which takes under half the time
    "_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
# Subclasses that stand in for a plain tensor, and pass any operator on to it.
STAND_INS = ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")


def storage_id(t: Tensor) -> int:
    """Equal for views of one storage. Unlike an address, it tells meta tensors apart."""
    storage = t.untyped_storage()
    return getattr(storage, "_cdata", None) or storage.data_ptr()


def size_hint(size: Any) -> Any:
    """The value that a symbolic number has in the call that is being traced. Asking publicly fixes it in the graph."""
    if not isinstance(size, torch.SymInt | torch.SymFloat):
        return size
    hint = getattr(size.node, "hint", None)
    return hint if hint is not None else int(size) if isinstance(size, torch.SymInt) else float(size)


# Operators and autograd.


def _in_inference_mode(operator: Callable[..., Any], *args: Any) -> Any:
    with torch.inference_mode():
        results = operator(*args)
    if isinstance(results, tuple | list):
        return type(results)(each.clone() for each in results)
    return None if results is None else results.clone()


_BelowAutograd = _private("_C._AutoDispatchBelowAutograd", None)
_has_kernel = _private(
    "_C._dispatch_has_kernel_for_dispatch_key", lambda *key: key == ("aten::layer_norm", "AutocastCUDA")
)
untraced = _private("_disable_dynamo", torch.compiler.disable)  # the public one imports Dynamo, which takes seconds


def below_autograd(operator: Callable[..., Any], *args: Any) -> Any:
    """Calls an operator from its own autograd kernel."""
    if _BelowAutograd is None:
        return _in_inference_mode(operator, *args)
    with _BelowAutograd():
        return operator(*args)


def recording_a_graph() -> bool:
    """Whether `make_fx` or a fake mode is at work. Other dispatch modes only watch."""
    if not dispatch_modes():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None or type(torch.empty(0)) is not Tensor


def constant_result(function: Callable[[Any], str]) -> Callable[[Any], str]:
    """What `torch.compiler.assume_constant_result` does, without importing Dynamo. If ignored, the graph breaks."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def has_autocast_rule(operator: str, device_type: str) -> bool:
    return _has_kernel(f"aten::{operator}", f"Autocast{device_type.upper()}")


def unchecked_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its checks for torch.func, for calls that are known to be outside any transform."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


@cache
def aten_operator(name: str) -> Callable[..., Any]:
    """The operator behind one of PyTorch's fused functions. If it is gone, its config fails and the next one runs."""
    return getattr(torch, f"_{name}", None) or getattr(torch.ops.aten, f"_{name}").default


def library_file() -> str:
    """The extension that torch's OpenMP runtime was loaded with."""
    return str(torch._C.__file__)


def dispatch_mode_class() -> Any:
    """The base class that PyTorch's manual documents under this private path."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class WithoutDynamo(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # True would import Dynamo, which takes seconds

    return WithoutDynamo


def functional_collectives() -> Any:
    """The collectives that torch.compile can trace."""
    import torch.distributed._functional_collectives as collectives

    return collectives


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs any hook, its own or a global one."""
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or _modules._global_forward_hooks
            or _modules._global_forward_pre_hooks
            or _modules._global_backward_hooks
            or _modules._global_backward_pre_hooks
        )
    except AttributeError:  # if unknown, every module is called
        return True


def edits(t: Tensor) -> int | None:
    """How often `t` has been written in place, or None if nothing counts that."""
    return None if t.is_inference() else getattr(t, "_version", None)


def dynamo_loaded() -> bool:
    """Whether anything may have been compiled. Asking torch would import Dynamo, which takes seconds."""
    return "torch._dynamo" in sys.modules


def not_compiling() -> contextlib.AbstractContextManager[Any]:
    """For a call under a dispatch mode. A compiled function that met one would run eagerly ever after."""
    return torch.compiler.set_stance("eager_on_recompile") if dynamo_loaded() else contextlib.nullcontext()


def keep_compiled_graphs() -> None:
    """Lets a compiled backward pass run more than once, which it cannot if it reuses its saved tensors' memory."""
    from torch._functorch import config

    config.donated_buffer = False


def profiled_allocations(call: Callable[[], Any]) -> list[int]:
    """The bytes of each CPU allocation that `call` makes, in order. A release is negative."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = (each for each in profile.kineto_results.events() if each.name() == "[memory]")  # type: ignore[union-attr]
    return [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]


def uncompiled(value: Any) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """What `torch.compile` was given to make `value`: the function, and the options. None if that is not known."""
    if not (inspect.isfunction(value) and "get_compiler_config" in vars(value)):
        return None
    try:
        from torch._dynamo.eval_frame import innermost_backend

        context = inspect.getclosurevars(value).nonlocals["self"]
        backend, options = innermost_backend(context.callback), {"dynamic": context._dynamic}
        if isinstance(backend, torch._TorchCompileInductorWrapper):
            options["options"] = backend.config
        else:
            options |= {"backend": backend.compiler_fn, **backend.kwargs}  # type: ignore[attr-defined]
        return vars(value)["_torchdynamo_orig_callable"], options | {"fullgraph": bool(context.fullgraph)}
    except (ImportError, AttributeError, KeyError):
        return None
