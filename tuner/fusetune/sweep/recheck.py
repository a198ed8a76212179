"""Times a table's entries again, and tells a regression from noise."""

from dataclasses import dataclass
from typing import Any, Literal

from fusetune.measure import ProblemError, Worker
from fusetune.stats.verdict import Comparisons, baseline_of
from fusetune_core.records import Round, new_id
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config
from fusetune_kernels.external.adopted.recorded import RecordedKernel
from fusetune_kernels.kernel import Kernel

ATTEMPTS = 3  # a regression must show in this many rounds running
RIVAL_MARGIN = 0.05  # how much faster than the entry the default or PyTorch must certainly be
SLACK_US = 1.0  # the shortest calls vary by this much from one process to the next

Verdict = Literal["ok", "regressed", "noisy", "skipped"]


@dataclass(frozen=True)
class Finding:
    entry: Entry
    verdict: Verdict
    why: str = ""
    time_us: float | None = None
    speedup: float | None = None  # over the default

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "entry": self.entry.to_json()}


def recheck(worker: Worker, reference: str, kernel: Kernel, table: Table, entry: Entry, tolerance: float) -> Finding:
    """Noise comes and goes, and a regression stays: one good round clears an entry, and a noisy one proves nothing."""
    problem, device = entry.problem, entry.device
    named, axes = set(problem.axes), {"pass", "dtype", *(axis.name for axis in kernel.axes)}
    if isinstance(kernel, RecordedKernel):
        if problem not in kernel.launches:
            return Finding(entry, "skipped", "the recording has no such launch")
    elif not axes - set(kernel.added_axes) <= named <= axes:
        return Finding(entry, "regressed", f"{kernel.name} has other axes now, so no call will find this entry")
    if not kernel.accepts(problem, device, entry.config):
        return Finding(entry, "regressed", "the config is no longer valid, so calls fall back")
    banned = {
        ban.config
        for ban in table.bans
        if ban.kernel == problem.kernel and ban.problem in (None, problem) and ban.device in (None, device)
    }
    default = kernel.default(problem, device)
    rivals = [config for config in (default, *kernel.baselines(problem, device)) if config not in banned]
    try:
        if too_big := worker.too_big(reference, problem):
            return Finding(entry, "skipped", too_big)
        findings = []
        for _ in range(ATTEMPTS):
            round_ = worker.round(reference, problem, [entry.config, *rivals], new_id())
            findings.append(judge(entry, round_, default, tolerance))
            if findings[-1].verdict == "ok":
                return findings[-1]
    except ProblemError as error:
        return Finding(entry, "regressed", str(error))
    return next((finding for finding in findings if finding.verdict == "noisy"), findings[-1])


def judge(entry: Entry, round_: Round, default: Config, tolerance: float) -> Finding:
    """An entry has regressed if it fails, clearly loses to a rival, or even at its best is well over its old time."""
    trial = next(trial for trial in round_.trials if trial.config == entry.config)
    if trial.status != "ok" and not (trial.status == "timeout" and round_.noise):
        return Finding(entry, "regressed", f"{trial.status}: {trial.message}")
    if round_.noise:
        return Finding(entry, "noisy", f"cannot tell, as {round_.noise}")
    comparisons, default = Comparisons(round_), baseline_of(round_, default)
    time_us = comparisons.times[entry.config].value * 1e6
    speedup = comparisons.speedup(entry.config, default).value if default in comparisons.times else None
    gains = {rival: comparisons.speedup(rival, entry.config) for rival in comparisons.times}
    rival = max(gains, key=lambda config: gains[config].low)
    why = ""
    if gains[rival].low > 1 + RIVAL_MARGIN and not entry.pinned:
        why = f"{'the default' if rival == default else rival} is now {gains[rival].value:.2f}× as fast"
    elif entry.time_us and min(trial.samples) * 1e6 > entry.time_us * (1 + tolerance) + SLACK_US:
        why = f"it takes {time_us / entry.time_us:.2f}× as long as the table says"
    return Finding(entry, "regressed" if why else "ok", why, time_us, speedup)
