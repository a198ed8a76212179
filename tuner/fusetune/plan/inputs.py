"""Reads the file that a plan comes from. This needs no torch, so input that is too large is refused at once."""

import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusetune.plan.documents import Document, read_document
from fusetune.plan.jobs import check_size
from fusetune.plan.parsing import split_list
from fusetune_core.errors import InputError
from fusetune_core.files import read_text
from fusetune_core.shapes import read_recording
from fusetune_core.types import Problem

MAX_MODEL_BYTES = 4 * 2**20
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SPECS = (".yaml", ".yml", ".toml")
_RECORDINGS = (".jsonl", ".ndjson")

Flags = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class ModelConfig:
    path: Path
    config: Mapping[str, Any]

    @property
    def language_config(self) -> Mapping[str, Any]:
        """With the settings of a multimodal model's language part on top."""
        inner = self.config.get("text_config")
        return (
            {**self.config, **{k: v for k, v in inner.items() if v is not None}}
            if isinstance(inner, dict)
            else self.config
        )


@dataclass(frozen=True)
class Recorded:
    path: Path
    calls: Mapping[Problem, int]
    notes: list[str] = field(default_factory=list)
    untrusted: bool = False  # whether it holds launches from a server


Input = Document | ModelConfig | Recorded


def read_input(spec: str | None, model: str | None) -> Input | None:
    """The content of the file that the arguments name. A preset or a kernel gives None."""
    if spec is not None and model is not None:
        raise InputError("give a spec or --model, not both")
    if spec is not None and spec.lower().startswith(("http://", "https://")):
        raise InputError("a spec is not an address. To tune a server's list, use `tune run --uncovered --server URL`")
    path = Path(os.path.expanduser(spec or model or ""))
    if model is not None and not os.path.exists(path) and _HUB_NAME.fullmatch(model) and path.suffix != ".json":
        return _model(_download(model))
    if model is not None:
        return _model(path / "config.json" if os.path.isdir(path) else path)
    if spec is not None and spec.lower().endswith(_SPECS):
        return read_document(path)
    if spec is not None and names_recording(spec):
        return read_recorded(path)
    return None


def names_recording(word: str) -> bool:
    return word.lower().endswith(_RECORDINGS)


def read_recorded(path: str | Path) -> Recorded:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recording = read_recording(path)
    notes = [*(str(warning.message) for warning in caught), *recording.unrepeatable()]
    explained = {problem.kernel for problem in recording.reasons} - {problem.kernel for problem in recording.launches}
    calls = {problem: count for problem, count in recording.calls.items() if problem.kernel not in explained}
    return Recorded(Path(path), calls, notes, bool(recording.untrusted))


def _download(name: str) -> Path:
    """Only the config is fetched."""
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        why = "`pip install transformers` is needed" if isinstance(error, ImportError) else str(error).splitlines()[0]
        raise InputError(f"{name} is no file or folder here, and cannot be fetched from the hub: {why}") from None


def _model(path: Path) -> ModelConfig:
    text = read_text(path, MAX_MODEL_BYTES)
    try:
        config = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply: the limit is about 1,000 levels") from None
    except ValueError:
        raise InputError(f"{path} holds a number that is too long: the limit is 4,300 digits") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a Hugging Face config: it must hold one JSON object")
    return ModelConfig(path, config)


def refuse_huge_grid(given: Input | None, flags: Flags, kernels: Sequence[str]) -> None:
    """Counts what is certain before a kernel is loaded: the distinct numbers. `grids.expand` makes the exact count."""
    if isinstance(given, Document) and not kernels:
        top = _by_name(given.data)
        shared, listed = _counts(top.get("axes"), flags), top.get("sweeps")
        sweeps = listed if isinstance(listed, list) else [None]
        least = sum(math.prod((shared | _counts(_by_name(each).get("axes"), flags)).values()) for each in sweeps)
        check_size(least, exact=False)
    elif given is None and len(kernels) == 1:
        check_size(math.prod(_counts(flags, {}).values()), exact=False)


def _by_name(table: object) -> dict[str, Any]:
    items = table.items() if isinstance(table, dict) else ()
    return {key.strip().lower().replace("-", "_").replace(" ", "_"): value for key, value in items}


def _counts(axes: object, replaced: Flags) -> dict[str, int]:
    """How many numbers each axis has. No kernel has over 64 axes, so a wider table is left for its own error."""
    skipped = _by_name(dict(replaced))
    counts = {name: _numbers(values) for name, values in _by_name(axes).items() if name not in skipped}
    return counts if len(counts) <= 64 else {}


def _numbers(values: Any) -> int:
    texts = map(str, values) if isinstance(values, list) else split_list(str(values))
    return len({float(text) for text in texts if text.isascii() and text.replace(".", "", 1).isdigit()}) or 1
