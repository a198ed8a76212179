"""Made-up recordings, as a server receives them."""

from fusetune.store.pushed import Called, Pushed
from support import history


def called(calls=1, device=history.DEVICE, **point):
    """Calls of the made-up study at `point`."""
    study = history.make_study(**point)
    return Called(study.problem, device, calls, (study.bytes, study.flops))


def push(store, *each, name="shapes.jsonl", who="job", **fields):
    return store.recordings.add(Pushed(name, each, **fields), who=who)


def launch(module="planted", file="/elsewhere/planted.py", script=False, **arguments):
    """A launch of `module.rows`, as `tune record` writes one."""
    tensor = {"name": "x", "storage": 0, "offset": 0, "shape": [8], "strides": [1], "dtype": "float32"}
    config = {"params": {"BLOCK": 16}, "kwargs": {"BLOCK": 16}, "pre_hook": False, "grid": [1]}
    home = {"module": module, "attribute": "rows", "file": str(file), "script": script}
    given = {"positional": 2, "arguments": {"x": {"tensor": 0}, "n": 8, **arguments}}
    return {**home, **given, "configs": [config], "storages": [32], "tensors": [tensor]}
