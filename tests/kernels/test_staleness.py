"""A result goes stale when, and only when, code that can affect it changes."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import fusetune_kernels
from fusetune_core.types import Device
from fusetune_kernels.fingerprint import fingerprint, hash_bytes
from fusetune_kernels.registry import find_kernel

CPU = Device("cpu", "Chip", "x86_64-avx2", 2)
BOTH = {"rope cpu", "rope cuda"}
EDITS = [
    ("ops/rope/numba/__init__.py", "def prepare(", "# why\ndef prepare(", set()),
    ("ops/rope/reference.py", "It defines the result", "It gives the result", set()),
    ("ops/rope/presets.py", "PRESETS", "_UNUSED = 1\nPRESETS", set()),
    ("ops/rope/spaces.py", '"stages": (1, 2, 3)', '"stages": (1, 2, 3, 4)', set()),
    ("ops/rope/numba/__init__.py", "t.numel() == 0", "t.numel() < 1", {"rope cpu"}),
    ("ops/rope/triton/__init__.py", "t.numel() == 0", "t.numel() < 1", {"rope cuda"}),
    ("ops/rope/spaces.py", "size >> 15", "size >> 16", {"rope cpu"}),
    ("ops/rope/spaces.py", "max(rotary_size(p), 2)", "max(rotary_size(p), 4)", {"rope cuda"}),
    ("ops/rope/arguments.py", "rot // 2", "rot >> 1", BOTH),
    ("ops/rope/torch.py", "table.numel() > 0", "table.numel() >= 1", BOTH),
    ("ops/norm/numba/__init__.py", "_AHEAD = 2048", "_AHEAD = 1024", {"rms_norm cpu"}),
    ("backends/pages.py", "HUGE_PAGE = 2 << 20", "HUGE_PAGE = 4 << 20", {"rope cpu", "rms_norm cpu"}),
    ("backends/triton/launch.py", "2**31 - 1", "2**31 - 2", {"rope cuda", "rms_norm cuda"}),
]
SCRIPT = """
import dataclasses, json, pathlib, sys, fusetune_kernels
from fusetune_core.types import Device
from fusetune_kernels.registry import find_kernel

def sources():
    return {
        f"{name} {kind}": dataclasses.replace(find_kernel(name)).environment(Device(kind, "", "", 2)).source
        for name in ("rope", "rms_norm") for kind in ("cpu", "cuda")
    }

before, stale = sources(), []
for name, old, new in json.loads(sys.argv[1]):
    path = pathlib.Path.cwd() / "fusetune_kernels" / name
    text = path.read_text()
    assert old in text, (name, old)
    path.write_text(text.replace(old, new, 1))
    stale.append([key for key, source in sources().items() if source != before[key]])
    path.write_text(text)
print(json.dumps([before["rope cpu"], stale]))
"""


def test_edits_to_the_built_in_kernels(tmp_path):
    shutil.copytree(Path(fusetune_kernels.__file__).parent, tmp_path / "fusetune_kernels")
    command = [sys.executable, "-c", SCRIPT, json.dumps([edit[:3] for edit in EDITS])]
    moved, stale = json.loads(subprocess.check_output(command, cwd=tmp_path, env=os.environ))
    assert moved == find_kernel("rope").environment(CPU).source
    assert [(*edit[:3], set(found)) for edit, found in zip(EDITS, stale, strict=True)] == EDITS


@pytest.mark.parametrize(
    ("name", "old", "new", "stale"),
    [
        ("kernel.py", "f(x):", 'f(\n    x,\n):\n    """Scales."""', False),
        ("kernel.py", "* x", "+ x", True),
        ("helper.py", "FACTOR = 2", "FACTOR = 3", True),
        ("helper.py", "FACTOR = 2", "FACTOR = 2.0", True),
        ("helper.py", "OTHER = 2", "OTHER = 3", False),
        ("kernel.cu", "1", "2", True),
    ],
)
@pytest.mark.parametrize("package", [False, True])
def test_edits_to_a_users_files(tmp_path, package, name, old, new, stale):
    imports = "from . import helper" if package else "import helper"
    files = {
        "kernel.py": f"{imports}\ndef f(x):\n    return helper.scale() * x\n",
        "helper.py": "FACTOR = 2\nOTHER = 2\ndef scale(): return FACTOR\n",
        "kernel.cu": "int x = 1;",
        **({"__init__.py": ""} if package else {}),
    }
    for each, text in files.items():
        (tmp_path / each).write_text(text)
    listed = tmp_path / "kernel.py", tmp_path / "kernel.cu"
    before = fingerprint(listed)
    (tmp_path / name).write_text(files[name].replace(old, new))
    assert (fingerprint(listed) != before) == stale


def test_a_table_that_hashed_the_files_text_is_current_while_they_are_unchanged():
    kernel = replace(find_kernel("rope"), sources=(Path(__file__),))
    stored = replace(kernel.environment(CPU), source=hash_bytes(kernel.sources))
    assert kernel.changes_since(stored, CPU) == ""
    assert "source changed" in kernel.changes_since(replace(stored, source="0" * 12), CPU)
