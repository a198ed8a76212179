"""A module is patched by giving it a subclass of its own class, so its parameters, hooks and state dict stay."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.nn.utils import parametrize

from fusetune_kernels._torch_compat import has_hooks

Module = torch.nn.Module
Function = Callable[..., Any]
MakeForward = Callable[[Any, Any], Function]  # (the original class, a recipe) to the new method


class Different(Exception):
    """A module could not be shown to compute what a kernel does. The message says why."""


def is_patched(module: Module) -> bool:
    return hasattr(type(module), "_fusetune_recipe")


def patch(module: Module, make_forward: MakeForward, recipe: Hashable) -> None:
    if is_replaced(module):
        raise Different("another library has replaced its forward; call patch_model before that")
    patched = patched_class(parametrize.type_before_parametrizations(module), make_forward, recipe)
    if parametrize.is_parametrized(module):
        # Its class must stay outermost to be removed. Deep copies of the module share that class, so it is copied.
        patched = type(type(module).__name__, (patched,), dict(vars(type(module))))
    module.__class__ = patched
    if (name := _holder(module)) in vars(module):
        vars(module)[name] = MethodType(patched.forward, module)


def _holder(module: Module) -> str:
    """For a `device_map`, accelerate wraps a module's bound `forward`, and keeps it under another name."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def is_replaced(module: Module) -> bool:
    """Whether this one module has been given other code than its class's."""
    bound = vars(module).get(_holder(module))
    return bound is not None and getattr(bound, "__func__", None) is not type(module).forward


def is_watched(module: Any) -> bool:
    """Whether calling the module does more than run its class's `forward`, on the device that accelerate gave it."""
    if has_hooks(module):
        return True
    if "forward" not in module.__dict__:
        return False
    hook = module.__dict__.get("_hf_hook")
    if hook is not None and (type(hook).__name__ != "AlignDevicesHook" or not hasattr(module.forward, "func")):
        return True
    return is_replaced(module)


def patched_class(original: type, make_forward: MakeForward, recipe: Hashable) -> type[Module]:
    method = getattr(recipe, "method", "forward")
    return _subclass(original, make_forward, recipe, method, getattr(original, method))


@functools.cache
def _subclass(original: type, make_forward: MakeForward, recipe: Hashable, method: str, _now: Function) -> type[Module]:
    """It keeps the original's name, which wrapping policies and `_no_split_modules` go by."""

    def reduce(self: Module, protocol: Any) -> tuple[Any, ...]:
        return _rebuild, (original, make_forward, recipe), self.__getstate__()

    members = {method: make_forward(original, recipe), "__reduce_ex__": reduce, "_fusetune_recipe": recipe}
    return type(original.__name__, (original,), {**members, "__module__": original.__module__})


def _rebuild(original: Any, make_forward: MakeForward, recipe: Hashable) -> Module:
    try:
        return object.__new__(patched_class(original, make_forward, recipe))
    except Different:  # the class's code is no longer what it was when the model was saved
        return object.__new__(original)


def compiling() -> bool:
    """Whether torch.compile is tracing. It fuses a model's own pointwise code with its neighbours, but not ours."""
    return is_dynamo_compiling() and not is_exporting()


def switch(original: Any, fused: Function, method: str = "forward", when_compiled: bool = False) -> Function:
    """A method that runs `fused`, unless the model is being compiled or a library has since changed the class."""
    seen, tracing = getattr(original, method), compiling

    def forward(self: Any, /, *args: Any, **named: Any) -> Any:
        own = getattr(original, method)
        if own is not seen or (not when_compiled and tracing()):
            return own(self, *args, **named)
        return fused(self, *args, **named)

    return disguised(forward, seen)


def disguised(function: Any, original: Function) -> Function:
    """`function`, which may read no global, as a wrapper of `original`.

    It then has the original's signature, for torch.fx and torch.export. TorchScript compiles the source of what is
    wrapped, in the wrapper's globals, so a scripted module is the original one.
    """
    space = getattr(inspect.unwrap(original), "__globals__", {})
    code = function.__code__.replace()  # Dynamo keeps compiled frames by code object, for one set of globals
    return functools.update_wrapper(
        FunctionType(code, space, None, function.__defaults__, function.__closure__), original
    )


def redecorated(function: Any, change: Callable[[Any], tuple[Any, Any]]) -> FunctionType:
    """A copy of `function`, inside copies of its decorators. `change` gives the innermost one's code and closure."""
    inner = getattr(function, "__wrapped__", None)
    if not isinstance(function, FunctionType):
        raise Different("its forward is not a Python function")
    if inner is None:
        code, cells = change(function)
    elif any(cell.cell_contents is inner for cell in function.__closure__ or ()):
        new_inner, code = redecorated(inner, change), function.__code__
        cells = tuple(CellType(new_inner) if c.cell_contents is inner else c for c in function.__closure__ or ())
    else:
        raise Different("its forward has a decorator that cannot be copied")
    made = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    made.__kwdefaults__, made.__annotations__ = function.__kwdefaults__, function.__annotations__
    made.__dict__.update(function.__dict__, **({} if inner is None else {"__wrapped__": new_inner}))
    return made


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """The probes are small CPU computations, whatever modes the caller has switched on."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
    ):
        yield


def settings_of(module: Module) -> dict[str, Any]:
    """A module's plain attributes, which may choose its formula."""

    def is_plain(value: Any) -> bool:
        parts = value if isinstance(value, tuple) else (value,)
        return all(isinstance(part, int | float | str | torch.dtype | None) for part in parts)

    public = {name: value for name, value in vars(module).items() if name != "training" and not name.startswith("_")}
    return {name: value for name, value in public.items() if is_plain(value)}


def has_settings(module: Module, settings: tuple[tuple[str, Any], ...]) -> bool:
    for name, then in settings:
        now = getattr(module, name, None)
        if type(now) is not type(then) or now != then:
            return False
    return True


def agree(actual: Any, expected: torch.Tensor) -> bool:
    """Equal on nearly all elements. `assert_close` is too loose: it passes a different order of rounding."""
    if not isinstance(actual, torch.Tensor) or (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    actual, expected = actual.double(), expected.double()
    same = torch.isclose(actual, expected, rtol=2e-5, atol=2e-6)
    return bool(same.double().mean() >= 0.99) and torch.allclose(actual, expected, rtol=0.03, atol=0.03)
