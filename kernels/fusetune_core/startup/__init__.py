"""Makes a job's Python processes adopt `@triton.autotune` kernels, through their environment."""

import os
from collections.abc import MutableMapping
from pathlib import Path

ON_MISS = ("tune", "first", "error")
VARIABLE = "FUSETUNE_ON_MISS"  # set in every process that is to be hooked
_SITE = str(Path(__file__).with_name("site"))


def hook_children(environment: MutableMapping[str, str], on_miss: str) -> None:
    """Python imports the first `sitecustomize` on its path as it starts, so ours goes in front."""
    others = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path and path != _SITE]
    environment.update({"PYTHONPATH": os.pathsep.join([_SITE, *others]), VARIABLE: on_miss})


def miss_rule() -> str:
    rule = os.environ.get(VARIABLE, "").strip().lower()
    return rule if rule in ON_MISS else "tune"
