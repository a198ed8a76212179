"""A batch as JSON, which is how nodes send results. The models that validate it come from the records' fields."""

import functools
import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, create_model

from fusetune.store.types import ENDINGS, Batch, Build, Findings, Progress
from fusetune_core.errors import InputError
from fusetune_core.fields import MAX_TEXT, Id, Limits, Name, Timestamp
from fusetune_core.records import Comparison, Round, Run, Study, Trial
from fusetune_core.types import Config, Problem, Scalar

FORMAT = 1
MAX_BYTES = 16 * 2**20

# Keys that the first release lacks, with their defaults. They are sent only when they say something.
_ADDED_TO_RUNS: dict[str, Any] = {"user": "", "labels": {}, "ending": ""}
_DEFAULT_LIMITS: dict[Any, dict[str, Any]] = {str: {"max_length": MAX_TEXT}, int: {"ge": 0, "lt": 2**63}}


class _Model(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


def _validated(kind: Any, **limits: Any) -> Any:
    """Returns the pydantic type that checks a field's JSON and converts it to the field's type."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _validated(args[0], **args[1].limits)
    if "choices" in limits:
        return Literal[limits["choices"]]
    if kind == Scalar:
        return bool | _validated(int, ge=-(2**64), le=2**64) | float | _validated(str)
    if origin in (Union, UnionType):
        return functools.reduce(operator.or_, map(_validated, args))
    if origin in (tuple, Sequence):
        items = Annotated[list[_validated(args[0])], Field(fail_fast=True, **limits)]  # type: ignore[misc,valid-type]
        return Annotated[items, AfterValidator(tuple)]
    if origin is Mapping:
        return Annotated[dict[_validated(Name), _validated(args[1])], Field(**limits)]  # type: ignore[misc]
    if kind in (Config, Problem):
        return Annotated[ConfigModel if kind is Config else ProblemModel, AfterValidator(lambda model: model.build())]
    if kind is Progress or hasattr(kind, "to_json"):
        return Annotated[_model(kind), AfterValidator(lambda model: kind(**vars(model)))]
    limits = limits or _DEFAULT_LIMITS.get(kind, {})
    return Annotated[kind, Field(**limits)] if limits else kind


@functools.cache
def _model(record: type, **extra: Any) -> Any:
    """Every field of the first release is required, whatever its default in the record."""
    hints = get_type_hints(record, include_extras=True) | extra
    required: dict[str, Any] = {
        name: (_validated(kind), _ADDED_TO_RUNS.get(name, ...) if record is Run else ...)
        for name, kind in hints.items()
    }
    return create_model(f"{record.__name__}Model", __base__=_Model, **required)


_Name: Any = _validated(Name)
_Scalars: Any = _validated(Mapping[str, Scalar], max_length=100)
_Size: Any = _validated(int) | _validated(float, ge=1e-12, le=2**53)


# A config and a problem hold sorted pairs, so their fields are not their JSON.
class ConfigModel(_Model):
    implementation: _Name
    params: _Scalars

    def build(self) -> Config:
        return Config.of(self.implementation, self.params)


class ProblemModel(_Model):
    kernel: _Name
    pass_: Literal["forward", "backward"] = Field(alias="pass")
    dtype: _Name
    sizes: Annotated[dict[_Name, _Size], Field(max_length=100)]
    options: _Scalars

    def build(self) -> Problem:
        return Problem.of(self.kernel, self.pass_, self.dtype, self.sizes, self.options)


_Run: Any = _model(Run, progress=Progress, ending=Annotated[str, Limits(choices=("", *ENDINGS))])
_Study: Any = _model(Study, seen=Timestamp, trials=Sequence[Trial], rounds=Sequence[Round])
_Ids: Any = _validated(Sequence[Id])
_Build: Any = _validated(Build)
_Comparison: Any = _validated(Comparison)


class BatchModel(_Model):
    """Runs, studies with some of their trials and rounds, and comparisons. Storing it twice stores it once."""

    format: Literal[1]
    runs: Annotated[list[_Run], Field(fail_fast=True)]
    studies: Annotated[list[_Study], Field(fail_fast=True)]
    builds: Annotated[list[_Build], Field(fail_fast=True)] = []
    comparisons: Annotated[list[_Comparison], Field(fail_fast=True)] = []
    misdated: _Ids = ()

    def build(self) -> Batch:
        findings = [Findings(_own(Study, each), each.trials, each.rounds, each.seen) for each in self.studies]
        progress = {run.id: run.progress for run in self.runs}
        runs, endings = [_own(Run, run) for run in self.runs], {run.id: run.ending for run in self.runs if run.ending}
        return Batch(runs, findings, progress, self.builds, self.comparisons, endings, self.misdated)


def _own(record: Any, model: BaseModel) -> Any:
    """Builds a record from a model that has extra fields."""
    return record(**{field.name: getattr(model, field.name) for field in fields(record)})


def load_batch(raw: bytes | str) -> Batch:
    if len(raw) > MAX_BYTES:
        raise InputError(f"the batch is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return BatchModel.model_validate_json(raw).build()
    except ValidationError as error:
        faults = error.errors(include_url=False)
    for fault in faults:
        if fault["loc"] == ("format",) and isinstance(fault["input"], int) and fault["input"] > FORMAT:
            raise InputError(f"the batch has a newer format than {FORMAT}, which this fusetune reads: upgrade it")
    place = ".".join(map(str, faults[0]["loc"]))[:200]
    raise InputError(
        f"the batch is not valid: {place + ': ' if place else ''}{faults[0]['msg'].removeprefix('Value error, ')}"
    )


def dump_batch(batch: Batch) -> bytes:
    runs = [_run_json(run, batch) for run in batch.runs]
    studies, builds = [_findings_json(each) for each in batch.findings], [each.to_json() for each in batch.builds]
    data = {"format": FORMAT, "runs": runs, "studies": studies, "builds": builds}
    if batch.comparisons:  # a server from before benchmarks refuses the key, even with an empty list
        data["comparisons"] = [each.to_json() for each in batch.comparisons]
    if batch.misdated:
        data["misdated"] = list(batch.misdated)
    return json.dumps(data, separators=(",", ":"), allow_nan=False, ensure_ascii=False).encode(errors="replace")


def for_first_release(batch: Batch) -> Batch:
    """Without what a server of the first release refuses to be told about runs and rounds."""
    return replace(batch, runs=[replace(run, user="", labels={}) for run in batch.runs], endings={}, misdated=())


def _run_json(run: Run, batch: Batch) -> dict[str, Any]:
    news = {"progress": batch.progress.get(run.id, Progress())._asdict(), "ending": batch.endings.get(run.id, "")}
    return {key: value for key, value in (run.to_json() | news).items() if value or key not in _ADDED_TO_RUNS}


def _findings_json(findings: Findings) -> dict[str, Any]:
    trials, rounds = [each.to_json() for each in findings.trials], [each.to_json() for each in findings.rounds]
    return {**findings.study.to_json(), "seen": findings.seen, "trials": trials, "rounds": rounds}
