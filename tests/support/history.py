"""Made-up sweeps, for tests and load benchmarks. No time here is a measurement, and the devices' names say so."""

import hashlib
import itertools
import math
import random
import uuid

from fusetune.store import Batch, Findings, Progress
from fusetune_core.axes import DTYPE, PASS, Axis
from fusetune_core.records import CODE, NOISY, Commit, Comparison, Round, Run, Study, Trial
from fusetune_core.types import Config, Device, Environment, Problem

DEVICE = Device("cuda", "Made-up GPU", "sm_90", 132)
OTHER_DEVICE = Device("cpu", "Made-up CPU", "x86_64", 8)
ENVIRONMENT = Environment("aaaaaaaaaaaa", "2.11.0", "triton 3.6.0")
NEWER_ENVIRONMENT = Environment("bbbbbbbbbbbb", "2.11.0", "triton 3.7.0")
EPOCH = 1_750_000_000.0

AXES = (
    DTYPE,
    PASS,
    Axis("seq_len", 1024),
    Axis("head_dim", 128),
    Axis("batch", 1),
    Axis("transpose", "none", "layout", ("none", "0-1", "2-3")),
)
SPACES = {"triton": {"block": (16, 32, 64, 128, 256), "warps": (1, 2, 4, 8), "stages": (1, 2, 3)}, "torch": {}}
LAYOUT_COST = {"none": 1.0, "0-1": 1.1, "2-3": 1.5}
TORCH = Config.of("torch")


def config(block=32, warps=4, stages=1):
    return Config.of("triton", {"block": block, "warps": warps, "stages": stages})


DEFAULT = config()
CONFIGS = [config(*values) for values in itertools.product(*SPACES["triton"].values())]


def make_run(device=DEVICE, started=EPOCH, **fields):
    peaks = {"peak_bytes_per_s": 2e12, "peak_flops": {"fp32": 5e13, "bf16": 8e14, "fp16": 8e14}}
    return Run(device, **{"host": "node-1", "command": "tune run made-up", **peaks, **fields}, started=started)


def make_study(kernel="rope", device=DEVICE, environment=ENVIRONMENT, **point):
    """Axes that `point` leaves out take their defaults. Give the pass as `pass_`."""
    values = {axis.name: axis.default for axis in AXES} | {name.rstrip("_"): value for name, value in point.items()}
    sizes = {name: values[name] for name in ("seq_len", "head_dim", "batch")}
    problem = Problem.of(kernel, values["pass"], values["dtype"], sizes, {"transpose": values["transpose"]})
    elements = 32 * math.prod(sizes.values())
    moved = elements * (8 if values["dtype"] == "fp32" else 4)
    return Study(problem, device, environment, AXES, SPACES, DEFAULT, moved, 3 * elements)


def make_trial(run, config, seconds=1e-5, *, status="ok", samples=12, noise=0.005, rng=None, **fields):
    rng = rng or random.Random(config.key)
    times = tuple(seconds * math.exp(rng.gauss(0, noise)) for _ in range(samples)) if status == "ok" else ()
    return Trial(run.id, config, status, times, **{"repeatable": status == "ok" or None, **fields})


def make_round(run, times, *, incumbent=None, created=None, **options):
    """`times` gives each config its true seconds, or the status that it fails with."""
    when = {} if created is None else {"created": created}
    trials = tuple(
        make_trial(run, each, status=time, **when)
        if isinstance(time, str)
        else make_trial(run, each, time, **when, **options)
        for each, time in times.items()
    )
    return Round(run.id, trials, incumbent, **when)


def true_time(study, config):
    """The best block grows with the sequence, and PyTorch takes three times as long as the best config."""
    problem = study.problem
    best = (2e-6 + study.bytes / 1.6e12) * LAYOUT_COST[problem["transpose"]]
    if config == TORCH:
        return 3 * best
    params, ideal = config.params, min(max(problem["seq_len"] / 16, 16), 256)
    misfit = abs(math.log2(params["block"] / ideal)) + abs(math.log2(params["warps"] / 4)) + abs(params["stages"] - 2)
    return best * (1 + 0.08 * misfit)


def points():
    """Problems without end. The first few already vary the sequence length, head size and layout."""
    for batch in itertools.count(1):
        for pass_, dtype, transpose, head_dim, seq_len in itertools.product(
            ("forward", "backward"), ("bf16", "fp16", "fp32"), LAYOUT_COST, (128, 64), (512, 1024, 2048, 4096)
        ):
            yield {"pass_": pass_, "dtype": dtype, "transpose": transpose, "head_dim": head_dim, "seq_len": seq_len} | {
                "batch": batch
            }


def sweep(
    studies=24,
    trials=12,
    *,
    kernel="rope",
    device=DEVICE,
    environment=ENVIRONMENT,
    started=EPOCH,
    samples=12,
    seed=0,
    first=0,
    per_batch=20,
):
    """One finished run, as batches of `per_batch` studies: exactly `studies * trials` trials, the same every time.

    Each study ends with a round of up to 5 of its `trials` (at least 3). The search's trials with a block of 256 and 3
    stages fail. `first` skips that many problems, so that several sweeps can cover different ones.
    """
    rng = random.Random(hashlib.sha256(repr((seed, first, kernel, device, environment, started)).encode()).digest())
    run = make_run(device, started, id=_id(rng), host=f"node-{seed}")
    clock = (started + 0.1 * tick for tick in itertools.count(1))
    chosen = itertools.islice(points(), first, first + studies)
    for done in range(0, studies, per_batch):
        part = [make_study(kernel, device, environment, **point) for point in itertools.islice(chosen, per_batch)]
        findings = [_findings(run, study, trials, samples, rng, clock) for study in part]
        progress = Progress(next(clock), studies, done + len(part), done + len(part) == studies)
        yield Batch([run], findings, {run.id: progress})


def fill(store, *args, **options):
    """Stores `sweep(...)`, and returns its studies."""
    studies = []
    for batch in sweep(*args, **options):
        store.ingest(batch)
        studies += [findings.study for findings in batch.findings]
    return studies


def _id(rng):
    return uuid.UUID(int=rng.getrandbits(128)).hex


def _findings(run, study, count, samples, rng, clock):
    def trial(config, may_fail=False):
        stamp = {"id": _id(rng), "created": next(clock)}
        if may_fail and (config.params["block"], config.params["stages"]) == (256, 3):
            return make_trial(run, config, status="out_of_resources", message="needs too much shared memory", **stamp)
        return make_trial(run, config, true_time(study, config), samples=samples, noise=0.01, rng=rng, **stamp)

    finalists = max(min(count // 2, 5), 3)
    tried = itertools.islice(itertools.cycle(rng.sample(CONFIGS, len(CONFIGS))), count - finalists)
    search = [trial(config, may_fail=True) for config in tried]
    working = [each.config for each in search if each.samples]
    ranked = dict.fromkeys([DEFAULT, TORCH, *sorted(working, key=lambda each: true_time(study, each)), *CONFIGS])
    round_ = Round(run.id, tuple(map(trial, list(ranked)[:finalists])), None, _id(rng), next(clock))
    return Findings(study, search, [round_], run.started)


def make_commit(number, **fields):
    """Commits are an hour apart."""
    sha = hashlib.sha256(f"commit {number}".encode()).hexdigest()[:40]
    return Commit(**{"sha": sha, "branch": "main", "time": EPOCH + 3600 * number, **fields})


def make_comparison(run, times, point=None, *, benchmark="softmax", commit=0, noise="", options=None, **fields):
    """`times` gives each candidate its true seconds, or the status that it fails with. `commit` may be a number."""
    commit = make_commit(commit) if isinstance(commit, int) else commit
    point = {"n": 256, "dtype": "fp32"} if point is None else point
    rng = random.Random(repr((commit, point)))
    trials = tuple(
        make_trial(run, Config.of(name), status=time, message=f"{name} is {time}")
        if isinstance(time, str)
        else make_trial(run, Config.of(name), time, rng=rng, notes={CODE: name} | ({NOISY: noise} if noise else {}))
        for name, time in times.items()
    )
    options = options or {"pass": "forward", "cache": "warm"}
    return Comparison(run.id, benchmark, point, options, trials, commit, **{"created": commit.time + 60, **fields})
