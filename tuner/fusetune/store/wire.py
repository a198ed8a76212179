"""A batch as JSON, which is how nodes send results. Reading one trusts nothing in it."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fusetune.store.codec import MAX_MESSAGE
from fusetune.store.types import Batch, Build, Findings, Progress, round_json, trial_json
from fusetune_core.axes import Axis
from fusetune_core.errors import InputError
from fusetune_core.records import Round, Run, Study, Trial
from fusetune_core.types import Config, Device, Environment, Problem

FORMAT = 1
MAX_BYTES = 16 * 2**20

Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$")]
Text = Annotated[str, Field(max_length=MAX_MESSAGE)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Moment = Annotated[float, Field(ge=0, le=1e11, description="seconds since 1970")]
Rate = Annotated[float, Field(ge=0, le=1e30)]
Seconds = Annotated[float, Field(ge=1e-12, le=1e6)]
Scalar = bool | Annotated[int, Field(ge=-(2**64), le=2**64)] | float | Text
Scalars = Annotated[dict[Name, Scalar], Field(max_length=100)]


class _Model(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class ConfigModel(_Model):
    implementation: Name
    params: Scalars

    def build(self) -> Config:
        return Config.of(self.implementation, self.params)


class ProblemModel(_Model):
    kernel: Name
    pass_: Literal["forward", "backward"] = Field(alias="pass")
    dtype: Name
    sizes: Annotated[dict[Name, Count | Annotated[float, Field(ge=1e-12, le=2**53)]], Field(max_length=100)]
    options: Scalars

    def build(self) -> Problem:
        return Problem.of(self.kernel, self.pass_, self.dtype, self.sizes, self.options)


class DeviceModel(_Model):
    kind: Name
    name: Annotated[str, Field(max_length=200)]
    arch: Annotated[str, Field(max_length=200)]
    units: Count

    def build(self) -> Device:
        return Device(**vars(self))


class EnvironmentModel(_Model):
    source: Text
    torch: Text
    compiler: Text


class AxisModel(_Model):
    name: Name
    default: Scalar
    role: Literal["size", "option", "layout"]
    choices: Annotated[list[Scalar], Field(max_length=1000)]
    help: Text


class ProgressModel(_Model):
    reported: Moment
    planned: Count
    done: Count
    finished: bool


class RunModel(_Model):
    id: Id
    device: DeviceModel
    host: Text
    command: Text
    driver: Text
    device_uuid: Text
    peak_bytes_per_s: Rate | None
    peak_flops: Annotated[dict[Name, Rate], Field(max_length=100)]
    started: Moment
    progress: ProgressModel

    def build(self) -> Run:
        fields = {**vars(self), "device": self.device.build()}
        del fields["progress"]
        return Run(**fields)


class TrialModel(_Model):
    id: Id
    run_id: Id
    config: ConfigModel
    status: Literal["ok", "wrong", "unrepeatable", "compile_error", "out_of_resources", "timeout", "crash"]
    samples: Annotated[list[Seconds], Field(max_length=100_000, fail_fast=True)]
    message: Text
    repeatable: bool | None
    workspace_bytes: Count | None
    notes: Scalars
    created: Moment

    def build(self) -> Trial:
        return Trial(**{**vars(self), "config": self.config.build(), "samples": tuple(self.samples)})


class RoundModel(_Model):
    id: Id
    run_id: Id
    trials: Annotated[list[TrialModel], Field(min_length=1, max_length=256, fail_fast=True)]
    incumbent: ConfigModel | None
    created: Moment

    def build(self) -> Round:
        incumbent = self.incumbent.build() if self.incumbent else None
        return Round(self.run_id, tuple(each.build() for each in self.trials), incumbent, self.id, self.created)


class StudyModel(_Model):
    problem: ProblemModel
    device: DeviceModel
    environment: EnvironmentModel
    axes: Annotated[list[AxisModel], Field(max_length=100, fail_fast=True)]
    spaces: dict[Name, dict[Name, Annotated[list[Scalar], Field(fail_fast=True)]]]
    default: ConfigModel
    bytes: Count
    flops: Count
    seen: Moment
    trials: Annotated[list[TrialModel], Field(fail_fast=True)]
    rounds: Annotated[list[RoundModel], Field(fail_fast=True)]

    def build(self) -> Findings:
        place = self.problem.build(), self.device.build(), Environment(**vars(self.environment))
        axes = tuple(Axis.from_json(vars(axis)) for axis in self.axes)
        study = Study(*place, axes, self.spaces, self.default.build(), self.bytes, self.flops)
        return Findings(study, [t.build() for t in self.trials], [r.build() for r in self.rounds], self.seen)


class BuildModel(_Model):
    problem: ProblemModel
    arch: Name
    environment: EnvironmentModel
    config: ConfigModel
    status: Literal["ok", "compile_error", "out_of_resources"]
    message: Text
    registers: Count | None
    spill_bytes: Count | None
    shared_bytes: Count | None
    load_bits: Count | None
    store_bits: Count | None


class BatchModel(_Model):
    """Runs, and studies with some of their trials and rounds. Storing it twice stores it once."""

    format: Literal[1]
    runs: Annotated[list[RunModel], Field(fail_fast=True)]
    studies: Annotated[list[StudyModel], Field(fail_fast=True)]
    builds: Annotated[list[BuildModel], Field(fail_fast=True)] = []

    def build(self) -> Batch:
        progress = {run.id: Progress(**vars(run.progress)) for run in self.runs}
        try:
            builds = [Build.from_json(each.model_dump(by_alias=True)) for each in self.builds]
            return Batch([run.build() for run in self.runs], [each.build() for each in self.studies], progress, builds)
        except ValueError as error:
            raise InputError(f"the batch is not valid: {error}") from None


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
    raise InputError(f"the batch is not valid: {place + ': ' if place else ''}{faults[0]['msg']}")


def dump_batch(batch: Batch) -> bytes:
    runs = [
        {
            **vars(run),
            "device": run.device.to_json(),
            "peak_flops": dict(run.peak_flops),
            "progress": batch.progress.get(run.id, Progress())._asdict(),
        }
        for run in batch.runs
    ]
    studies, builds = [_findings_json(each) for each in batch.findings], [each.to_json() for each in batch.builds]
    data = {"format": FORMAT, "runs": runs, "studies": studies, "builds": builds}
    return json.dumps(data, separators=(",", ":"), allow_nan=False, ensure_ascii=False).encode(errors="replace")


def _findings_json(findings: Findings) -> dict[str, Any]:
    study = findings.study
    return {
        **{name: getattr(study, name).to_json() for name in ("problem", "device", "environment", "default")},
        "axes": [axis.to_json() for axis in study.axes],
        "spaces": {name: {key: list(each) for key, each in space.items()} for name, space in study.spaces.items()},
        "bytes": study.bytes,
        "flops": study.flops,
        "seen": findings.seen,
        "trials": [trial_json(trial) for trial in findings.trials],
        "rounds": [round_json(round_) for round_ in findings.rounds],
    }
