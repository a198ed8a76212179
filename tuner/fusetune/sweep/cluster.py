"""Workers on a Ray cluster: one actor for each device. The search and the database stay with the command."""

import contextlib
import logging
import math
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from fusetune.aot.worker import PrecompilingWorker
from fusetune.measure import visible_devices
from fusetune.measure.worker.messages import Compiled
from fusetune.sweep.local import opened
from fusetune.sweep.outcomes import Watcher
from fusetune_core.errors import FusetuneError, InputError
from fusetune_core.records import Round, Run, Study, Trial
from fusetune_core.types import Config, Device, Problem

START_SECONDS = 300  # a device that other Ray jobs hold for longer than this is left out


class _Host:
    """Runs on a node, where Ray shows it only the device that it was given."""

    def start(self, force: bool, timeout: float) -> tuple[Device, int]:
        self._worker = PrecompilingWorker(visible_devices()[0], force=force, timeout=timeout)
        return self._worker.device, self._worker.lookahead

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)

    def measure(self, method: str, seconds_left: float | None, *args: Any) -> Any:
        """The nodes' clocks are unrelated, so a deadline travels as the time that is left."""
        return self.call(method, *args, None if seconds_left is None else time.monotonic() + seconds_left)


class RayWorker:
    """A lost node raises FusetuneError, like any other fault of a machine."""

    def __init__(self, name: str, actor: Any, force: bool, timeout: float) -> None:
        self.name, self._actor, self._options = name, actor, (force, timeout)

    @cached_property
    def _started(self) -> tuple[Device, int]:
        return self._get(self._actor.start, *self._options, timeout=START_SECONDS)

    @property
    def device(self) -> Device:
        return self._started[0]

    @property
    def lookahead(self) -> int:
        return self._started[1]

    def run(self, command: str) -> Run:
        return self._get(self._actor.call, "run", command)

    def study(self, ref: str, problem: Problem) -> Study:
        return self._get(self._actor.call, "study", ref, problem)

    def too_big(self, ref: str, problem: Problem) -> str | None:
        return self._get(self._actor.call, "too_big", ref, problem)

    def compile_ahead(self, ref: str, problem: Problem, configs: Iterable[Config]) -> None:
        self._get(self._actor.call, "compile_ahead", ref, problem, list(configs))

    def compiled(self, ref: str, problem: Problem, config: Config, deadline: float | None) -> Compiled | None:
        return self._get(self._actor.measure, "compiled", _left(deadline), ref, problem, config)

    def trial(
        self, ref: str, problem: Problem, config: Config, run_id: str, best: float | None, deadline: float | None
    ) -> Trial:
        trial = self._get(self._actor.measure, "trial", _left(deadline), ref, problem, config, run_id, best)
        return replace(trial, created=time.time())

    def round(
        self,
        ref: str,
        problem: Problem,
        configs: Iterable[Config],
        run_id: str,
        incumbent: Config | None,
        deadline: float | None,
    ) -> Round:
        round_ = self._get(
            self._actor.measure, "round", _left(deadline), ref, problem, list(configs), run_id, incumbent
        )
        return replace(round_, created=time.time())  # the newest round decides, so one clock must date them all

    def abort(self) -> None:
        import ray

        ray.kill(self._actor)

    def _get(self, method: Any, *args: Any, timeout: float | None = None) -> Any:
        import ray

        try:
            return ray.get(method.remote(*args), timeout=timeout)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, FusetuneError):
                raise error.cause from None
            raise FusetuneError(f"{type(error.cause).__name__}: {error.cause}") from None
        except ray.exceptions.GetTimeoutError:
            raise FusetuneError(f"Ray did not free the device within {timeout} s") from None
        except ray.exceptions.RayError as error:
            raise FusetuneError(f"Ray lost its worker: {str(error).strip().splitlines()[-1]}") from None


def _left(deadline: float | None) -> float | None:
    return None if deadline is None else deadline - time.monotonic()


@contextlib.contextmanager
def ray_workers(
    address: str, force: bool, timeout: float, watcher: Watcher, deadline: float = math.inf
) -> Iterator[list[RayWorker]]:
    """A worker for each GPU in the cluster, or for each node's cores if it has no GPU at all."""
    # Ray announces a lost node on standard output, which belongs to the report.
    with contextlib.redirect_stdout(sys.stderr), _connected(address) as ray:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = [node for node in ray.nodes() if node["Alive"]]
        accelerated = any(node["Resources"].get("GPU") for node in nodes)
        host, workers = ray.remote(_Host), []
        for node in nodes:
            cores, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
            devices = gpus if accelerated else min(cores, 1)
            for number in range(devices):
                here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                # A GPU's worker needs few cores, and must not wait for ones that other jobs hold.
                share = {"num_gpus": 1, "num_cpus": 0} if accelerated else {"num_gpus": 0, "num_cpus": cores}
                name = f"device {number} of node {node['NodeID'][:8]} ({node['NodeManagerHostname']})"
                workers.append(
                    RayWorker(name, host.options(scheduling_strategy=here, **share).remote(), force, timeout)
                )
        if not workers:
            raise InputError(f"the Ray cluster at {address} has no node with a GPU or a core to spare")
        with opened(workers, watcher.note, deadline) as ready:
            yield ready


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray: pip install 'fusetune[ray]'") from None
    if address != "auto":
        _knock(address)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
    try:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray has put its own in place, which exits without a report
        yield ray
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray retries a wrong address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError:
        raise InputError(f"--ray takes HOST:PORT or auto, not {address!r:.100}") from None
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None
