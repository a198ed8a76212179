"""What this machine has: memory within its cgroup's limit, cores, caches, and a lock for each device."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import filelock
import psutil

from fusetune.measure.affinity import job_cores
from fusetune_core.errors import FusetuneError

_V2 = ("memory.max", "memory.current", "")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def free_memory() -> int:
    """Bytes that this process could still take."""
    return min([psutil.virtual_memory().available, *cgroup_room()])


def cgroup_folders(controller: str, root: Path, membership: Path) -> Iterator[tuple[Path, bool]]:
    """Where this process's group and those above it would be, each with whether it is of cgroup v1."""
    try:
        groups = [line.split(":", 2) for line in os.fsdecode(membership.read_bytes()).splitlines()]
    except OSError:
        return
    for _, controllers, path in groups:
        if not controllers or controller in controllers.split(","):
            mount, own = root / controller if controllers else root, Path(path.lstrip("/"))
            yield from ((mount / each, bool(controllers)) for each in (own, *own.parents))


def cgroup_room(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """The bytes left under each memory limit above this process. Cached files count as room: the kernel drops them."""
    for folder, v1 in cgroup_folders("memory", root, membership):
        limit, usage, prefix = _V1 if v1 else _V2
        with contextlib.suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text(), re.M)
            yield max(room + sum(map(int, cached)), 0)


def cores() -> int:
    return len(job_cores())


@cache
def cache_bytes() -> int:
    """The last-level caches of the cores that this process may use, together."""
    sizes = {}
    for core in job_cores():
        with contextlib.suppress(OSError, ValueError):
            last = max(Path(f"/sys/devices/system/cpu/cpu{core}/cache").glob("index*"))
            sizes[(last / "shared_cpu_list").read_text()] = int((last / "size").read_text().strip("K\n")) << 10
    return min(sum(sizes.values()) or 32 << 20, 512 << 20)


@contextlib.contextmanager
def exclusive(device: str, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds this host's lock on a device; the kernel releases it if we die. `waiting` may raise, to stop waiting."""
    with contextlib.ExitStack() as stack:
        # Whoever is next holds the queue, so a process that has just had its turn cannot take another first.
        with _locked(f"fusetune-{device}.queue", waiting):
            stack.enter_context(_locked(f"fusetune-{device}.lock", waiting))
        yield


@contextlib.contextmanager
def _locked(name: str, waiting: Callable[[], None]) -> Iterator[None]:
    lock = filelock.FileLock(Path(tempfile.gettempdir(), name), mode=0o666)  # other users take turns with us
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.02, poll_interval=0.02)
        except filelock.Timeout:
            waiting()
        except OSError as error:
            raise FusetuneError(
                f"cannot lock {lock.lock_file}: {error.strerror}. Set TMPDIR to a local folder"
            ) from error
    try:
        yield
    finally:
        lock.release()
