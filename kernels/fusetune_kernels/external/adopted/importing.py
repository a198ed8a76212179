"""Finds a recorded kernel again. This imports the modules that a recording names, so a recording is code."""

import ast
import importlib
import symtable
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fusetune_core.errors import InputError
from fusetune_kernels.external.adopted.naming import Home, wrappers


def find_attribute(home: Home) -> Any:
    root = Path(home.file).parents[home.module.count(".") + (Path(home.file).stem == "__init__")]
    if str(root) not in sys.path:  # the job had it there: it is the script's folder, or the one that it ran in
        sys.path.append(str(root))
    try:
        module = _definitions(home) if home.script else importlib.import_module(home.module)
        return getattr(module, home.attribute)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {home.name} from {home.file}: {type(error).__name__}: {error}") from error


def find_tuner(home: Home) -> Any:
    tuner = next((each for each in wrappers(find_attribute(home)) if hasattr(each, "prune_configs")), None)
    if tuner is None:
        raise InputError(f"{home.name} is no longer under @triton.autotune")
    return tuner


@cache
def _definitions(home: Home) -> ModuleType:
    """Runs only those statements of a script that the kernel needs. The rest may well be a whole training run."""
    body = ast.parse(Path(home.file).read_bytes(), home.file).body
    needed, kept = {home.attribute}, {at for at, each in enumerate(body) if _sets_up_imports(each)}
    while True:
        needed |= {name for at in kept for name in _globals_read(body[at])}
        more = {at for at, statement in enumerate(body) if _bound(statement) & needed} - kept
        if not more:
            break
        kept |= more
    module = sys.modules[f"_fusetune_{home.name}"] = ModuleType(f"_fusetune_{home.name}")
    module.__file__, module.__package__ = home.file, home.module.rpartition(".")[0]
    exec(compile(ast.Module([body[at] for at in sorted(kept)], []), home.file, "exec"), vars(module))
    return module


def _sets_up_imports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__" or statement.names[0].name == "*"
    return ast.unparse(statement).startswith("sys.path")


def _globals_read(statement: ast.stmt) -> set[str]:
    """A kernel's arguments and variables often have the names of the script's own tensors."""

    def read(scope: symtable.SymbolTable) -> set[str]:
        own = {each.get_name() for each in scope.get_symbols() if each.is_referenced() and each.is_global()}
        return own.union(*map(read, scope.get_children()))

    return read(symtable.symtable(ast.unparse(statement), "<statement>", "exec"))


def _bound(node: ast.AST) -> set[str]:
    """The names that a top-level statement defines or adds to."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.Attribute) and node.attr in ("append", "extend") and isinstance(node.value, ast.Name):
        return {node.value.id}
    if isinstance(node, ast.For):  # its own variable is not what makes a loop needed
        return set().union(*map(_bound, node.body))
    return set() if isinstance(node, ast.comprehension) else set().union(*map(_bound, ast.iter_child_nodes(node)))
