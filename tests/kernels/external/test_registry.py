"""Finding kernels: built in, in a file and in a package."""

import json
import sys

import pytest

from fusetune_core.errors import InputError
from fusetune_kernels.registry import BUILT_IN, find_kernel, kernel_names
from fusetune_kernels.runtime.devices import describe_device
from support.user_kernels import CPU

SOURCE = """\
import torch
import fusetune_kernels as fk

def make(n, dtype, device):
    return torch.randn(n, dtype=dtype, device=device)

def expected(x):
    return x + x

@fk.autotune([{"step": 1}], lambda x: {"n": len(x)}, axes={"n": 8}, make_inputs=make, reference=expected)
def double(x, *, step):
    return 2 * x
"""

DESCRIBED = """\
import torch
import fusetune_kernels as fk

def space(problem, device):
    return fk.Space({"step": [1, 2]}, lambda params: params["stpe"] > 1)

KERNEL = fk.Kernel(
    "negate", (fk.Axis("n", 8),), lambda problem, device: (torch.randn(problem["n"], device=device),),
    lambda problem, x: -x, (fk.Implementation("own", lambda *_: torch.neg, space),), len, len, sources=(),
)
"""


@pytest.fixture
def write(tmp_path):
    def save(text, name="mine.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def test_built_in_kernels_are_found_by_their_folders():
    assert {"rope", "kronecker"} <= set(BUILT_IN)
    assert [find_kernel(f" {name.upper().replace('_', '-')}").name for name in BUILT_IN] == list(BUILT_IN)
    with pytest.raises(InputError, match="Did you mean 'rope'"):
        find_kernel("ropes")


def test_a_file_is_run_once_and_its_only_kernel_needs_no_name(write):
    file = write(
        "\ufeff" + SOURCE.replace("\n", "\r\n") + "if __name__ == '__main__': raise SystemExit", "a b:c/m-1.py"
    )
    kernel = find_kernel(f"{file}:double")
    assert kernel is find_kernel(str(file))
    assert (kernel.name, kernel.sources) == ("double", (file,))
    assert find_kernel("double").sources == (file,)


def test_a_file_imports_its_neighbours_and_shadows_nothing(write):
    write("FACTOR = 2\n", "neighbour_of_json.py")
    assert (
        find_kernel(f"{write('import neighbour_of_json, json' + chr(10) + SOURCE, 'json.py')}:double").name == "double"
    )
    assert sys.modules["json"] is json


def test_an_edit_changes_the_environment(write):
    files = write(SOURCE, "a/k.py"), write(SOURCE, "b/k.py"), write(SOURCE.replace("2 * x", "x * 2"), "c/k.py")
    same, moved, edited = (find_kernel(str(file)).environment(describe_device(CPU)) for file in files)
    assert same == moved != edited


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def expected(x):", "def expected(x)", r"mine\.py, line 7: SyntaxError"),
        ("import torch", "import torhc", r"mine\.py, line 1: ModuleNotFoundError"),
        ("import torch", "raise SystemExit(0)", r"mine\.py, line 1: SystemExit"),
        ("reference=", "refrence=", r"mine\.py, line 10: TypeError.*refrence"),
        ('[{"step": 1}]', "[]", r"mine\.py, line 10: configs must be"),
        ("torch.randn(n,", "torch.randn(m,", r"mine\.py, line 5: NameError"),
        ("x + x", "torch.nn.functional.softmax(x, 3)", r"mine\.py, line 8: IndexError"),
        ("make(n,", "make(size,", r"mine\.py, line 4: TypeError.*'n'"),
        ("expected(x):", "expected(x, y):", r"mine\.py, line 7: TypeError.*'y'"),
        ("axes=", "name='RoPE', axes=", "like a built-in kernel"),
        ("axes=", "sources=['absent.py'], axes=", "absent.py"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_line(write, old, new, message):
    with pytest.raises(InputError, match=message):
        kernel = find_kernel(f"{write(SOURCE.replace(old, new))}:double")
        problem = kernel.problem({})
        kernel.reference(problem, *kernel.make_inputs(problem, CPU))


def test_a_mistake_in_a_full_description(write):
    file = write(DESCRIBED)
    kernel = find_kernel(f"{file}:KERNEL")
    assert kernel.sources == (file,)
    with pytest.raises(InputError, match=r"mine\.py, line 5: KeyError: 'stpe'"):
        list(kernel.spaces(kernel.problem({}), describe_device(CPU))["own"])


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("mine.py:doubel", "Did you mean 'double'"),
        ("mine.py:make", "is not a kernel"),
        ("mine.py", "The file holds: double, KERNEL"),
        ("absent.py:double", "cannot read"),
    ],
)
def test_a_wrong_reference(write, reference, message):
    folder = write(SOURCE + DESCRIBED).parent
    with pytest.raises(InputError, match=message):
        find_kernel(str(folder / reference))


def test_a_package_registers_kernels(write, tmp_path, monkeypatch):
    write(SOURCE.replace("def double", "def packaged"), "some_kernels.py")
    write("x = 1\ny = z\n", "broken_kernels.py")
    write("Metadata-Version: 2.1\nName: some-kernels\nVersion: 1\n", "some_kernels-1.dist-info/METADATA")
    points = "packaged = some_kernels:packaged\nalias = some_kernels:packaged\nodd = some_kernels:make\n"
    write(f"[fusetune.kernels]\n{points}broken = broken_kernels:k\n", "some_kernels-1.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(tmp_path)
    assert kernel_names() == [*BUILT_IN, "alias", "broken", "odd", "packaged"]
    assert find_kernel("Packaged").sources == (tmp_path / "some_kernels.py",)
    for name, message in {"alias": "kernel's name", "odd": "not a kernel", "broken": r"kernels\.py, line 2"}.items():
        with pytest.raises(InputError, match=message):
            find_kernel(name)
