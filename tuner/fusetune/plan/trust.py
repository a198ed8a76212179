"""Launches that came from someone else. They name code, so they are repeated only if the user has named it too."""

import importlib.util
import os
import shlex
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusetune_core.errors import InputError
from fusetune_core.shapes import Recording, launch_line, read_recording, shape_line
from fusetune_core.types import Problem
from fusetune_kernels.external.adopted.replay import Replay

Launch = Mapping[str, Any]


class Refused(Exception):
    """Why a launch will not be repeated."""


class Trust:
    """`names` are installed packages and Python files. A launch's own paths are never used."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        self._files = [Path(os.path.abspath(os.path.expanduser(name))) for name in names if name.endswith(".py")]
        self._packages = {name: _folders(name) for name in names if not name.endswith(".py")}
        for file in self._files:
            if not os.path.isfile(file):
                raise InputError(f"--trust {file}: there is no such file")

    def accepted(self, launch: Launch) -> Launch:
        """The launch, with this machine's file for each module that it names. Nothing is imported."""
        try:
            local = self._localized(launch)
            replay = Replay(local)
            if not (replay.configs and replay.names and isinstance(local["arguments"], dict)):
                raise ValueError("it has no config, no tensor or no arguments")
            launch_line(Problem.of("", "", "", {}), local)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise Refused(f"it is damaged: {type(error).__name__}: {error!s:.200}") from None
        return local

    def _localized(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._localized(each) for each in value]
        if not isinstance(value, dict):
            return value
        local = {name: self._localized(each) for name, each in value.items()}
        return local | {"file": str(self._file(local))} if {"module", "file"} <= local.keys() else local

    def _file(self, home: Launch) -> Path:
        module = home["module"]
        parts = module.split(".")
        if not all(part.replace("-", "_").isidentifier() or part.isalnum() for part in parts):
            raise ValueError(f"{module!r:.100} is not a module's name")
        for file in self._files:
            stem = file.parent if file.name == "__init__.py" else file.with_suffix("")
            if list(stem.parts[-len(parts) :]) == parts:
                return file
        for package, folders in self._packages.items():
            if f"{module}.".startswith(f"{package}."):
                for stem in (folder.joinpath(*parts) for folder in folders):
                    for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                        if os.path.isfile(file):
                            return file
                raise Refused(f"the installed {package} has no module {module}")
        installed = not home.get("script") and parts[0].isidentifier() and _find(parts[0])
        name = parts[0] if installed else "/".join(["PATH/TO", *parts]) + ".py"
        raise Refused(f"it came from someone else. To import the code that it names, add --trust {shlex.quote(name)}")


def _find(top: str) -> list[Path]:
    """The folders that hold a top-level module. Looking for one imports nothing."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    if spec is None:
        return []
    return [Path(place).parent for place in spec.submodule_search_locations or [str(spec.origin)] * spec.has_location]


def _folders(package: str) -> list[Path]:
    if not (folders := _find(package.partition(".")[0])):
        raise InputError(f"--trust takes installed packages and FILE.py, and {package!r:.100} is neither")
    return folders


def write_recording(path: Path, recording: Recording) -> None:
    """Workers find a library's kernel in a file."""
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(shape_line(problem, count) for problem, count in recording.calls.items() if count)
        file.writelines(launch_line(p, launch) for p, launches in recording.launches.items() for launch in launches)
        file.writelines(launch_line(problem, reason) for problem, reason in recording.reasons.items())


def write_trusted(source: Path, target: Path, trust: Trust) -> list[str]:
    """Copies a recording that a server made. The launches that `trust` accepts become ones that can be repeated.

    Returns what was wrong with the lines that it left out.
    """
    with warnings.catch_warnings(record=True, action="always") as caught:
        recording = read_recording(source)
    for problem, launches in recording.untrusted.items():
        try:
            recording.launches.setdefault(problem, [dict(trust.accepted(launch)) for launch in launches])
            recording.reasons.pop(problem, None)
        except Refused as why:
            recording.reasons[problem] = str(why)
    write_recording(target, recording)
    return [str(warning.message) for warning in caught or ()]
