"""The compressed columns of the table `recordings`."""

import json
import zlib
from typing import Any

from fusetune.store import codec
from fusetune.store.pushed import Launches
from fusetune_core.types import canonical


def pack(data: object) -> bytes:
    return zlib.compress(canonical(data).encode(), 1)


def unpack(packed: bytes) -> Any:
    return json.loads(zlib.decompress(packed))


def pack_launches(launches: Launches) -> bytes:
    """A launch's arguments are in the order of the call, so their keys are not sorted."""
    return zlib.compress(json.dumps({problem.key: each for problem, each in launches.items()}).encode(), 1)


def unpack_launches(packed: bytes) -> Launches:
    return {codec.problem_of(key): launches for key, launches in unpack(packed).items()}
