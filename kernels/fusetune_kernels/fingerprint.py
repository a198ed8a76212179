"""A hash of the code behind a timing. Comments, docstrings, formatting and the place of installation do not change it.

The files that a kernel lists count whole. Of the other files of the same package or folder, only the definitions that
those files use count, and the same goes for a function that is given on its own, such as a default.
"""

import ast
import hashlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def fingerprint(files: Iterable[Path], functions: Iterable[Callable[..., Any]] = ()) -> str:
    used = _Used()
    for path in map(Path, files):
        if module := _module(path):
            used.add(module, *module.body)
        else:
            used.texts.add(hash_bytes([path]))
    for function in functions:
        used.add_function(function)
    return hashlib.sha256("\n".join(sorted(used.texts)).encode(errors="backslashreplace")).hexdigest()[:12]


def hash_bytes(paths: Iterable[Path]) -> str:
    """A short hash of the files' whole text, whatever their line endings."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(Path(path).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]


class _Module:
    """A Python file's statements, and which of them bind each name."""

    def __init__(self, path: Path, tree: ast.Module) -> None:
        self.path, self.body = path, [each for each in tree.body if not _is_docstring(each)]
        self.binders: dict[str, list[ast.AST]] = defaultdict(list)
        self.imports: dict[str, tuple[int, str]] = {}  # a name's leading dots, and what it stands for
        for statement in self.body:
            for node in [statement] if isinstance(statement, _DEFINITIONS) else ast.walk(statement):
                if isinstance(node, _DEFINITIONS):
                    self.binders[node.name].append(statement)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    self.binders[node.id].append(statement)
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    self.imports |= _imported(node)
        self.root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())

    def resolve(self, level: int, dotted: str) -> tuple["_Module | None", str]:
        """The file of this project that a dotted name leads into, and the name in it. Nothing means all of it."""
        parts, base = dotted.split("."), self.path.parents[level - 1] if level else self.root
        own = self.path.relative_to(self.root).parts
        if level or len(own) == 1 or parts[0] == own[0]:  # another package beside ours is a library
            for length in range(len(parts), -bool(level), -1):
                stem = base.joinpath(*parts[:length])
                for path in (stem / "__init__.py", stem.with_suffix(".py")):
                    if path.is_file():
                        return _module(path), "".join(parts[length : length + 1])
        return None, ""


def _imported(node: ast.Import | ast.ImportFrom) -> dict[str, tuple[int, str]]:
    if isinstance(node, ast.Import):
        names = [(each.asname, each.name, each.name.partition(".")[0]) for each in node.names]
        return {alias or first: (0, name if alias else first) for alias, name, first in names}
    prefix = f"{node.module}." if node.module else ""
    return {each.asname or each.name: (node.level, prefix + each.name) for each in node.names}


def _module(path: Path) -> _Module | None:
    return _parsed(path.absolute(), path.read_bytes()) if path.suffix.lower() == ".py" else None


@cache
def _parsed(path: Path, text: bytes) -> _Module | None:
    try:
        return _Module(path, ast.parse(text))
    except (SyntaxError, ValueError):
        return None


class _Used:
    """The code that is reached from some starting points."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        self._seen: set[object] = set()

    def add(self, module: _Module, *nodes: ast.AST) -> None:
        """These nodes in this order, and each definition that they name."""
        self.texts.add("".join(_read(node)[0] for node in nodes))
        self._seen.update(nodes)
        for dotted in {name for node in nodes for name in _read(node)[1]}:
            self._add_name(module, dotted)

    def add_function(self, function: Callable[..., Any]) -> None:
        if isinstance(function := inspect.unwrap(function), partial):
            self.texts.update(repr(each) for each in function.args if isinstance(each, dict))
            function = function.func
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and Path(code.co_filename).is_file() and (module := _module(Path(code.co_filename))):
            for node in _functions(module):
                lines = (each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                if code.co_firstlineno in lines and (not isinstance(node, ast.Lambda) or _holds(node, code)):
                    self.add(module, node)

    def _add_name(self, module: _Module, dotted: str) -> None:
        if (module, dotted) in self._seen:
            return
        self._seen.add((module, dotted))
        name, dot, rest = dotted.partition(".")
        for statement in module.binders.get(name, ()):
            if statement not in self._seen:
                self.add(module, statement)
        if name in module.imports:
            level, target = module.imports[name]
            other, inner = module.resolve(level, target + dot + rest)
            if other and inner:
                self._add_name(other, inner)
            elif other:
                for each in (*other.binders, *other.imports):
                    self._add_name(other, each)


def _functions(module: _Module) -> Iterator[ast.FunctionDef | ast.Lambda]:
    nodes = (node for statement in module.body for node in ast.walk(statement))
    return (node for node in nodes if isinstance(node, ast.FunctionDef | ast.Lambda))


def _holds(node: ast.Lambda, code: CodeType) -> bool:
    """Tells apart the lambdas of one line."""
    starts = {(line, column) for line, _, column, end in code.co_positions() if line and column and end}
    body = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(body[0] <= start <= body[1] for start in starts)  # type: ignore[operator]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@cache
def _read(top: ast.AST) -> tuple[str, set[str]]:
    """A node as text that every version of Python spells alike, and the dotted names that it uses as values."""
    names = set()

    def spell(node: Any, follow: bool) -> str:
        if isinstance(node, list):
            return ",".join([spell(each, follow) for each in node if not _is_docstring(each)])
        if not isinstance(node, ast.AST):
            return repr(node)
        if dotted := _dotted(node):
            names.update([dotted] * follow)
            return dotted
        fields = [
            f"{field}={spell(value, follow and field not in ('annotation', 'returns'))}"
            for field, value in ast.iter_fields(node)
            if value not in (None, []) and field not in ("ctx", "kind")
        ]
        return f"{type(node).__name__}({' '.join(fields)})"

    return spell(top, True), names


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
