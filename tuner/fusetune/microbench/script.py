"""Runs the benchmarks of a file, for `tune bench`."""

import ast
import contextlib
import inspect
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from fusetune.measure.failures import explain
from fusetune.microbench.session import CURRENT, Session
from fusetune_core.errors import FusetuneError, InputError

MAX_BYTES = 4 << 20


def split_target(target: str) -> tuple[Path, str]:
    file, colon, name = target.partition(".py:") if not Path(target).is_file() else (target, "", "")
    path = Path(file + colon[:-1]).expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {path}. Give FILE.py or FILE.py:NAME, or a kernel with --kernel")
    return path, name


def functions_in(path: Path) -> list[str]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
        tree = ast.parse(path.read_bytes(), str(path))
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"cannot read {path} as Python: {error}") from None
    return [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]


def run_file(path: Path, session: Session, then: Callable[[], list[str]]) -> None:
    """Runs it as `python FILE` would, and then calls the functions that `then` names. What it prints goes to stderr."""
    token, argv = CURRENT.set(session), sys.argv
    sys.path.insert(0, str(path.absolute().parent))
    sys.argv = [str(path)]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            defined = runpy.run_path(str(path.absolute()), run_name="__main__")
            for name in then():
                if all(each.default is not each.empty for each in inspect.signature(defined[name]).parameters.values()):
                    defined[name]()
    except SystemExit as stop:
        if stop.code:
            raise InputError(f"{path} exited with {stop.code!r:.200}") from None
    except FusetuneError:
        raise
    except Exception as error:
        raise InputError(f"{path} failed: {explain(error)}") from None
    finally:
        CURRENT.reset(token)
        sys.argv = argv
