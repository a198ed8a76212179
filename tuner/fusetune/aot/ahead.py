"""Compiles a sweep's configs for GPUs that are not here, and stores what each one needs."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache

from fusetune.aot.compiling import Compilers, affordable_workers
from fusetune.aot.targets import TARGETS
from fusetune.measure.worker.messages import UNKNOWN, Compiled, CompileRequest
from fusetune.search import Search
from fusetune.store import Build, Store
from fusetune_core.errors import FusetuneError
from fusetune_core.shapes import RECORDED
from fusetune_core.types import Problem
from fusetune_kernels.registry import find_kernel

_kernel = cache(find_kernel)


def requests_for(
    ref: str, problem: Problem, arch: str, count: int | None, strategy: str, seed: int
) -> Iterator[CompileRequest]:
    """The Triton default, then what a search with no results would ask for, up to `count`; or else the whole space."""
    kernel, device = _kernel(ref), TARGETS[arch].device
    spaces = {
        name: space
        for name, space in kernel.spaces(problem, device).items()
        if kernel.implementation(name).compiler == "triton"
    }
    if spaces:
        strategy = "exhaustive" if count is None else strategy
        search = Search(spaces, strategy=strategy, seed=seed, first=kernel.defaults(problem, device))
        for config in itertools.islice(iter(search.ask, None), count):
            yield CompileRequest(ref, problem, config, arch)


def is_default(request: CompileRequest) -> bool:
    if request.ref.startswith(RECORDED):  # Triton passes over a config that does not fit
        return False
    return request.config in _kernel(request.ref).defaults(request.problem, TARGETS[request.arch].device)


def compile_requests(
    requests: Iterator[CompileRequest], store: Store, workers: int | None, timeout: float
) -> Iterator[tuple[CompileRequest, Compiled]]:
    """Each result is stored before it is yielded, unless it is UNKNOWN."""
    # A library looks at the card once, as it is imported, so each target gets new processes.
    for arch, own in itertools.groupby(requests, key=lambda request: request.arch):
        with Compilers(workers or affordable_workers(), timeout) as compilers:
            if why := compilers.probe(arch):  # a broken installation must not be stored as every config's error
                raise FusetuneError(f"Triton cannot compile even a trivial kernel for {arch}: {why}")
            for request, compiled in compilers.build(own):
                if compiled.status != UNKNOWN:
                    environment = _kernel(request.ref).environment(TARGETS[arch].device)
                    store.add_builds([Build(request.problem, arch, environment, request.config, **asdict(compiled))])
                yield request, compiled
