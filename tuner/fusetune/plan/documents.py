"""YAML and TOML as plain data, able to say where a value came from."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fusetune_core.errors import InputError
from fusetune_core.files import read_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 200_000  # with YAML's aliases written out
MAX_WORD = 1000  # characters in one of TOML's numbers or bare keys

Keys = tuple[str | int, ...]
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# Strings and comments. The closing quotes are optional, so that a scan never goes back.
_TOML_TEXT = re.compile(
    r'''"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|'{3}(?:[^']|'(?!''))*+'{0,5}|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*'?|#[^\n]*''',
    re.DOTALL,
)


@dataclass(frozen=True)
class Document:
    path: Path
    data: Any
    lines: Mapping[Keys, int] | None  # tomllib keeps no positions

    def place(self, keys: Keys) -> str:
        """The file, and the line of the value at `keys` or of the nearest one that holds it. In TOML, its key."""
        if self.lines is None:
            dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.50}" for key in keys)
            return f"{self.path}, at {dotted[1:]}" if keys else str(self.path)
        lines = (self.lines.get(keys[:length]) for length in range(len(keys), 0, -1))
        return f"{self.path}, line {next(filter(None, lines), 1)}"


def read_document(path: Path) -> Document:
    text = read_text(path, MAX_BYTES).replace("\xa0", " ")  # as pasted from a web page
    return _toml(path, text) if path.suffix.lower() == ".toml" else _yaml(path, text)


def _yaml(path: Path, text: str) -> Document:
    """Scalars stay text, for their axis to read: to YAML 1.1, `1:30` is 90 and `010` is 8."""
    lines: dict[Keys, int] = {}
    values = 0

    def refuse(at: Any, why: str) -> InputError:
        return InputError(f"{path}, line {at.start_mark.line + 1}: {why}")

    def convert(node: yaml.Node, keys: Keys, depth: int) -> Any:
        nonlocal values
        values += _weight(node)
        if depth > MAX_DEPTH or values > MAX_VALUES:
            raise refuse(node, f"its aliases expand past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        lines.setdefault(keys, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, (*keys, i), depth + 1) for i, item in enumerate(node.value)]
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise refuse(key, "a key must be a name")
            if key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise refuse(key, "`<<` takes a mapping")
                    for name, item in convert(source, keys, depth + 1).items():
                        merged.setdefault(name, item)
            elif key.value in own:
                raise refuse(key, f"{key.value!r:.50} is given twice")
            else:
                values += _weight(key) - 1
                lines[*keys, key.value] = key.start_mark.line + 1
                own[key.value] = convert(value, (*keys, key.value), depth + 1)
        return merged | own

    try:
        depth = 0
        for event in yaml.parse(text, _LOADER):  # before composing, which recurses
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise refuse(event, f"nested more than the limit of {MAX_DEPTH} levels deep")
        root = yaml.compose(text, _LOADER)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        began = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        tabs = ". Indent with spaces, not tabs" * ("\t" in "".join(text.split("\n")[line - 1 : line]))
        raise InputError(f"{path}, line {line}: not valid YAML: {error.problem}{began}{tabs}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise InputError(f"{path}, line {line}: not valid YAML: {error.reason}") from None
    return Document(path, root and convert(root, (), 0), lines)


def _weight(node: yaml.Node) -> int:
    """How many values a node counts as. Text may be a list with commas, or just long."""
    return 1 + node.value.count(",") + len(node.value) // 100 if isinstance(node, yaml.ScalarNode) else 1


def _toml(path: Path, text: str) -> Document:
    _check_toml_limits(path, text)
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        why, _, where = str(error).rpartition(" (at ")
        line = found[1] if (found := re.match(r"line (\d+)", where)) else text.rstrip().count("\n") + 1
        raise InputError(f"{path}, line {line}: not valid TOML: {why}") from None
    return Document(path, data, None)


def _check_toml_limits(path: Path, text: str) -> None:
    """tomllib has no limits of its own: it recurses into brackets, and takes quadratic memory for a dotted key."""
    depth = 0
    for number, line in enumerate(_TOML_TEXT.sub(lambda found: "\n" * found[0].count("\n"), text).split("\n"), 1):
        for piece in re.split(r"([][{}=,])", line):
            depth += (piece in ("[", "{")) - (piece in ("]", "}"))
            if depth > MAX_DEPTH or piece.count(".") >= MAX_DEPTH:
                raise InputError(f"{path}, line {number}: nested too deeply: the limit is {MAX_DEPTH} levels")
            if len(piece.strip()) > MAX_WORD:
                raise InputError(f"{path}, line {number}: a key or number is past the limit of {MAX_WORD:,} characters")
