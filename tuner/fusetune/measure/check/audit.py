"""Runs a recorded launch under each config, in a worker, and has the results check each other."""

import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fusetune.measure.check import consensus
from fusetune.measure.check.consensus import Rule
from fusetune.measure.check.tensors import Copy, raw, same_bits, storages
from fusetune.measure.failures import Failure, classify
from fusetune.measure.worker.messages import NO_MAJORITY, SKIPPED, UNVERIFIED, Fault, Vote
from fusetune_core.types import Config
from fusetune_kernels.external.adopted.configs import is_interpreted
from fusetune_kernels.external.adopted.naming import LAUNCH_OPTIONS, setting_of
from fusetune_kernels.external.adopted.replay import SCALE, Pruned, Replay

Tensor = torch.Tensor

_TF32 = 2.0**-10  # also the least precise format that counts as half


@dataclass(frozen=True)
class _Result:
    tensors: list[Tensor]  # one that the config left alone is the original itself
    again: list[Tensor]  # from a second run
    gaps: bool  # whether it wrote between or around the tensors, inside their storages


class Audit:
    """`announce` is called before each launch, and restarts the clock that detects a hang."""

    def __init__(
        self, replay: Replay, device: torch.device, synchronize: Callable[[], None], announce: Callable[[], None]
    ) -> None:
        self.replay, self._synchronize, self._announce = replay, synchronize, announce
        torch.manual_seed(0)
        self.before = replay.tensors(device)
        self._everything = tuple(range(len(self.before)))
        self._results: dict[object, _Result] = {}
        self._distinct: list[list[Tensor]] = [[t] for t in self.before]  # most configs give the same bits
        self.interpreted = is_interpreted(replay.tuner)

    def screen(self, config: Config) -> Fault | None:
        """What shows without a comparison: an error, or a write out of bounds. The latter ends the worker."""
        try:
            self.result(config)
        except Pruned as reason:
            return Fault(SKIPPED, str(reason))
        except Exception as error:
            failure = classify(error)
            if failure.fatal or (failure.status == "crash" and not self.interpreted):
                raise failure from None
            return Fault(SKIPPED if _refused_itself(error) else failure.status, failure.message)
        return None

    def result(self, config: Config) -> _Result:
        self.replay.bind(config, self.before)  # a pruner may drop some warps and keep others
        same_code = self.interpreted and not set(LAUNCH_OPTIONS) & set(self.replay.tuner.arg_names)
        key = setting_of(config) if same_code else config
        if key not in self._results:
            first, gaps = self._run(config, self.before, self._everything)
            changed = tuple(at for at, t in enumerate(first) if t is not self.before[at])
            # This time the memory around its inputs holds NaN, so a read out of bounds shows in the outputs.
            self._results[key] = _Result(first, self._run(config, self.before, changed)[0], gaps)
        return self._results[key]

    def _run(self, config: Config, start: Sequence[Tensor], writable: tuple[int, ...]) -> tuple[list[Tensor], bool]:
        copy = Copy(tuple(start), writable, guarded=True)
        self._announce()
        self.replay.bind(config, copy.args)(*copy.args)
        self._synchronize()
        for at, guard in copy.guards:
            if where := guard.breach():
                raise Failure("wrong", f"it wrote out of bounds, {where} of {self.replay.names[at]}", fatal=True)
        outputs = [self._kept(at, t) if start is self.before else t.clone() for at, t in enumerate(copy.args)]
        for t, original in zip(copy.args, start, strict=True):
            if not same_bits(t, original):
                once = tuple(slice(1) if stride == 0 else slice(None) for stride in t.stride())
                t[once].copy_(original[once])
        pairs = zip(storages(copy.args).values(), storages(tuple(start)).values(), strict=True)
        return outputs, not all(same_bits(raw(ours), raw(original)) for ours, original in pairs)

    def _kept(self, at: int, t: Tensor) -> Tensor:
        if (known := next((each for each in self._distinct[at] if same_bits(each, t)), None)) is None:
            self._distinct[at].append(known := t.clone())
        return known

    def vote(self, voters: Sequence[Config], exclude: Collection[str], include: Collection[str]) -> Vote:
        results = {config: self.result(config) for config in voters}
        writers = [sum(r.tensors[at] is not t for r in results.values()) for at, t in enumerate(self.before)]
        rules: dict[int, Rule] = {}
        for at in filter(writers.__getitem__, self._everything):
            name = self.replay.names[at]
            rule = Rule(name, self._tolerance(at, voters[0]), self.replay.zeroed[at])
            if name in exclude:
                rule = replace(rule, mode="none", why="it was excluded")
            elif name not in include:
                alone = not any(count == len(voters) for other, count in enumerate(writers) if other != at)
                outputs = {config: result.tensors[at] for config, result in results.items()}
                mode, why = consensus.classify(
                    rule,
                    self.before[at],
                    outputs,
                    alone,
                    lambda config, at=at: self._is_read(at, config),  # type: ignore[misc]
                )
                rule = replace(rule, mode=mode, why=why)
            rules[at] = rule
        if all(rule.mode == "none" for rule in rules.values()) and not (
            rules and {r.name for r in rules.values()} <= set(exclude)
        ):
            why = (
                "none of the arguments that it writes can be compared" if rules else "it writes to none of its tensors"
            )
            return Vote(None, rules, dict.fromkeys(voters, Fault(UNVERIFIED, why)))
        faults = {config: fault for config, result in results.items() if (fault := self._unsteady(result, rules))}
        steady = [config for config in voters if config not in faults]
        found = consensus.groups(steady, lambda a, b: self._objection(results[a], results[b], rules) is None)
        if len(found) > 1 and len(found[0]) == len(found[1]):
            sizes = ", ".join(str(len(group)) for group in found)
            differing = self._objection(results[found[1][0]], results[found[0][0]], rules)
            fault = Fault(NO_MAJORITY, f"the configs agree only in groups of {sizes}. For one: {differing}")
            return Vote(None, rules, faults | dict.fromkeys(steady, fault))
        for config in (config for group in found[1:] for config in group):
            faults[config] = Fault("wrong", self._objection(results[config], results[found[0][0]], rules) or "")
        leader = found[0][0] if found else None
        return Vote(leader, rules, faults, self._notes(results[leader], rules) if leader else ())

    def judge(self, config: Config, vote: Vote) -> Fault | None:
        """Checks a config that had no vote."""
        assert vote.leader is not None
        if fault := self.screen(config) or self._unsteady(self.result(config), vote.rules):
            return fault
        why = self._objection(self.result(config), self.result(vote.leader), vote.rules)
        return Fault("wrong", why) if why else None

    def _objection(self, ours: _Result, theirs: _Result, rules: dict[int, Rule]) -> str | None:
        if ours.gaps != theirs.gaps:
            return (
                f"it {'writes' if ours.gaps else 'does not write'} outside its tensors, in the memory that they share"
            )
        for at, (name, before) in enumerate(zip(self.replay.names, self.before, strict=True)):
            rule = rules.get(at, Rule(name, 0.0, False))
            if why := rule.objection(before, ours.tensors[at], theirs.tensors[at]):
                return why
        return None

    def _unsteady(self, result: _Result, rules: dict[int, Rule]) -> Fault | None:
        """Atomic sums may round differently from one run to the next, and no more than that."""
        atomic = bool(self.replay.tuner.reset_to_zero) or "atomic_" in self.replay.source
        for at, rule in rules.items():
            first, second = result.tensors[at], result.again[at]
            if rule.mode == "none" or first is second:
                continue
            if first.is_floating_point() and second.float().isnan().sum() > first.float().isnan().sum():
                return Fault("wrong", f"{rule.name} depends on memory outside the kernel's arguments")
            if not atomic or rule.objection(self.before[at], first, second):
                return Fault("unrepeatable", f"two launches on the same inputs gave different values of {rule.name}")
        return None

    def _notes(self, result: _Result, rules: dict[int, Rule]) -> tuple[str, ...]:
        outputs = {rule.name: result.tensors[at] for at, rule in rules.items() if rule.mode != "none"}
        poor = [
            name for name, t in outputs.items() if t.is_floating_point() and t.float().isfinite().float().mean() < 0.6
        ]
        return tuple(f"much of {name} is NaN or infinite on random inputs, so its check is weak" for name in poor)

    @cached_property
    def _precision(self) -> float:
        """The coarsest rounding among the inputs, which a kernel's intermediate values may have too."""
        dtypes = {t.dtype for t in self.before if t.is_floating_point()}
        coarsest = min(max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0), torch.finfo(torch.bfloat16).eps)
        tensor_cores = self.before[0].is_cuda and torch.float32 in dtypes and "dot(" in self.replay.source
        return max(coarsest, _TF32 * tensor_cores)

    def _tolerance(self, at: int, config: Config) -> float:
        """Rounding matters more where terms cancel. Moving the inputs by one rounding shows how much more."""
        if not self.before[at].is_floating_point():
            return 0.0
        eps = max(self._precision, torch.finfo(self.before[at].dtype).eps)
        base, factor, most = (eps, 0.7, max(0.05, eps)) if eps >= _TF32 else (200 * eps, 32, 16_000 * eps)
        if "jittered" not in self._results:
            moved = self._varied(self._everything, lambda t: t * (1 + self._precision * torch.randn_like(t)))
            self._results["jittered"] = _Result(self._run(config, moved, self._everything)[0], [], False)
        a, b = (each.tensors[at].double() for each in (self.result(config), self._results["jittered"]))
        finite = a.isfinite() & b.isfinite()
        return min(max(base, factor * consensus.relative_error(a[finite], b[finite])[0]), most)

    def _is_read(self, at: int, config: Config) -> bool:
        if not self.before[at].is_floating_point():
            return self.replay.indices[at]
        outputs = self._run(config, self._varied([at], lambda t: SCALE * torch.randn_like(t)), self._everything)[0]
        pairs = enumerate(zip(outputs, self.result(config).tensors, strict=True))
        return any(not same_bits(a, b) for other, (a, b) in pairs if other != at and b is not self.before[other])

    def _varied(self, places: Collection[int], change: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
        tensors = Copy(self.before, ()).args
        for t in (tensors[at] for at in places if tensors[at].is_floating_point()):
            once = t[tuple(slice(1) if stride == 0 else slice(None) for stride in t.stride())]
            once.copy_(change(once.double()))
        return tensors


def _refused_itself(error: BaseException | None) -> bool:
    """Whether a `tl.static_assert` failed. Triton's autotuner passes over such a config."""
    while error is not None:
        frames = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
        if type(error).__name__ == "CompileTimeAssertionFailure" or any("static_assert" in name for name in frames):
            return True
        error = error.__cause__
    return False


class Agreed:
    """What a `Workload` expects of an audited launch: the results of the majority, under the vote's rules."""

    def __init__(self, audit: Audit, vote: Vote) -> None:
        assert vote.leader is not None
        agreed = audit.result(vote.leader).tensors
        self._checks = [(rule, audit.before[at], agreed[at]) for at, rule in vote.rules.items()]
        self.largest_bytes = 0  # a launch allocates nothing
        self.total_bytes = 0

    def objection(self, outputs: Sequence[Any]) -> str | None:
        pairs = zip(self._checks, outputs, strict=True)
        return next(filter(None, (rule.objection(before, t, agreed) for (rule, before, agreed), t in pairs)), None)
