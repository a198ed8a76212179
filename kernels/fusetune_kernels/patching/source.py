"""Reads a method's source, and compiles a copy in which a few expressions are replaced.

A gated activation or a residual add is an expression in the middle of `forward`, so there is no module to swap. The
copy keeps every other statement, and the file's name and line numbers.
"""

import ast
import copy
import inspect
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from types import CellType, CodeType
from typing import Any

from fusetune_kernels.patching.classes import Different, Function, redecorated

UNKNOWN: Any = object()  # the value of an expression that depends on the call


def names_in(function: Function) -> tuple[str, ...]:
    """The globals and attributes that it reads. This needs no source, so it is a quick first test."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return () if code is None else code.co_names


def tree_of(function: Function) -> ast.FunctionDef:
    """The definition under any decorators. It is shared, so it must not be changed."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    tree = None if code is None else _definition(code, code.co_filename)
    if tree is None:
        raise Different("the source of its forward is missing, or has changed since it was imported")
    return tree


@cache
def _definition(code: CodeType, _file: str) -> ast.FunctionDef | None:
    try:
        tree, codes = _parsed("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    if code not in codes:
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if (node.name, line) == (code.co_name, code.co_firstlineno):
                return node
    return None


@lru_cache(maxsize=8)
def _parsed(text: str) -> tuple[ast.Module, list[CodeType]]:
    tree = ast.parse(text)
    return tree, list(_codes(compile(tree, "<source>", "exec", dont_inherit=True)))


def _codes(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _codes(each)


class Reading:
    """One module's method. What depends only on the module's attributes is known before any call."""

    def __init__(self, module: Any, method: str = "forward") -> None:
        function = inspect.unwrap(getattr(type(module), method))
        self.tree, self._module, self._globals = tree_of(function), module, function.__globals__
        self._locals = {*function.__code__.co_varnames, *function.__code__.co_cellvars} - {self_name(self.tree)}

    def value(self, node: ast.expr, training: bool | None = None) -> Any:
        for each in ast.walk(node):
            if (
                (isinstance(each, ast.Name) and each.id in self._locals)
                or (isinstance(each, ast.Call) and ast.unparse(each.func) not in ("getattr", "hasattr"))
                or (isinstance(each, ast.Attribute) and each.attr == "training" and training is None)
            ):
                return UNKNOWN
        scope = {self_name(self.tree): _InMode(self._module, training)}
        try:
            return eval(compile(ast.Expression(node), "<source>", "eval"), self._globals, scope)
        except Exception:
            return UNKNOWN

    def _truth(self, test: ast.expr) -> bool | None:
        if isinstance(test, ast.BoolOp):
            decisive, parts = isinstance(test.op, ast.Or), [self._truth(each) for each in test.values]
            return decisive if decisive in parts else None if None in parts else not decisive
        value = self.value(test)
        return bool(value) if isinstance(value, int | float | str | None) else None

    def reached(self, node: Any = None) -> Iterator[Any]:
        """Every node but those in a branch that this module never takes."""
        node = self.tree if node is None else node
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.If | ast.IfExp) and (truth := self._truth(node.test)) is not None:
            taken: Any = node.body if truth else node.orelse
            children = taken if isinstance(taken, list) else [taken]
        for child in children:
            yield from self.reached(child)


class _InMode:
    """A module as it would be in training or in evaluation."""

    def __init__(self, module: Any, training: bool | None) -> None:
        self.__module, self.training = module, training

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__module, name)


def self_name(tree: ast.FunctionDef) -> str:
    return next((each.arg for each in (*tree.args.posonlyargs, *tree.args.args)), "self")


def attribute_called(node: Any, tree: ast.FunctionDef) -> str | None:
    """NAME, if the node is `self.NAME(...)`."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return node.func.attr if is_name(node.func.value, self_name(tree)) else None
    return None


def is_name(node: Any, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def assigned(statement: Any) -> str | None:
    """NAME, if the statement is `NAME = ...`."""
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1 and isinstance(statement.targets[0], ast.Name):
        return statement.targets[0].id
    return None


def blocks(tree: ast.AST) -> Iterator[list[Any]]:
    """Each list of statements that run one after another."""
    for node in ast.walk(tree):
        for field in ("body", "orelse"):
            if isinstance(block := getattr(node, field, None), list):
                yield block


def call(helper: str, *args: ast.expr, keywords: Any = ()) -> ast.Call:
    return ast.Call(ast.Name(f"_fusetune_{helper}", ast.Load()), list(args), list(keywords))


def substitute(tree: ast.AST, old: Any, new: Any) -> None:
    """Puts `new`, which may contain `old`, in the place of `old`."""
    ast.copy_location(new, old)
    for node in ast.walk(tree):
        for field, value in ast.iter_fields(node):
            if value is old:
                return setattr(node, field, new)
            if isinstance(value, list) and old in value:
                value[value.index(old)] = new
                return None


def rewritten(function: Function, edit: Callable[[ast.FunctionDef], None], **helpers: Function) -> Function:
    """A copy of `function` whose tree `edit` has changed. The new nodes reach the `helpers` through `call`."""

    def change(inner: Any) -> tuple[CodeType, tuple[CellType, ...]]:
        tree, old = copy.deepcopy(tree_of(inner)), inner.__code__
        names = (getattr(node, "attr", getattr(node, "id", "")) for node in ast.walk(tree))
        if any(name.startswith("__") and not name.endswith("__") for name in names):
            raise Different("its forward uses a name that is private to its class")
        edit(tree)
        cells = dict(zip(old.co_freevars, inner.__closure__ or (), strict=True))
        cells |= {f"_fusetune_{name}": CellType(helper) for name, helper in helpers.items()}
        outer: Any = ast.parse(f"def outer({', '.join(cells)}): pass")  # it is never run, and only makes them free
        outer.body[0].body, tree.decorator_list = [tree], []
        compiled = compile(ast.fix_missing_locations(outer), old.co_filename, "exec", dont_inherit=True)
        code = next(each for each in _codes(compiled) if each.co_name == tree.name)
        return code, tuple(cells[name] for name in code.co_freevars)

    return redecorated(function, change)
