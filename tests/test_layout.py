"""Rules of the layout that import-linter cannot state."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import fusetune_kernels as fk
from fusetune_kernels.registry import BUILT_IN

ROOT = Path(__file__).parent.parent


def python(code, cwd=ROOT):
    done = subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def constants(*folders):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield path, node.value


def test_the_public_names():
    assert set(fk.__all__) == {
        *("fused_apply_rotary_pos_emb" + variant for variant in ("", "_cached", "_thd", "_2d")),
        *("fused_rms_norm_fn", "FusedRMSNorm", "fused_layer_norm", "FusedLayerNorm", "flash_attention"),
        *("update_kronecker_factors", "all_gather_grad_and_kronecker_factors_tp"),
        "fused_linear_cross_entropy",
        *("swiglu", "geglu"),
        *("patch_model", "patch_triton", "load_configs", "warmup", "trace"),
        *("autotune", "Kernel", "Implementation", "Axis", "Space"),
    }
    assert all(callable(getattr(fk, name)) for name in fk.__all__)


def test_every_operations_folder_has_the_same_files():
    folders = [path.parent for path in (ROOT / "kernels/fusetune_kernels/ops").glob("*/__init__.py")]
    assert folders
    for folder in folders:
        files = {path.stem for path in folder.iterdir()}
        assert files >= {"api", "reference", "description", "triton", "numba", "torch", "presets"}, folder.name


def test_the_tuner_names_no_kernel():
    assert [found for found in constants("tuner", "server", "dashboards") if found[1] in BUILT_IN] == []


def test_only_measuring_and_compiling_ask_what_kind_of_device_it_is_on():
    asking = {path for path, text in constants("tuner", "server", "dashboards") if text in ("cuda", "cpu")}
    asking |= {path for path in (ROOT / "tuner").rglob("*.py") if re.search(r"torch\.cuda|is_cuda", path.read_text())}
    assert {path.relative_to(ROOT).parts[2] for path in asking} == {"measure", "aot", "doctor.py"}


def test_the_core_needs_only_the_standard_library():
    for path in (ROOT / "kernels/fusetune_core").glob("*.py"):
        imported = set(re.findall(r"^\s*(?:from (\w+)[\w.]* import|import (\w+))", path.read_text(), re.MULTILINE))
        assert {a or b for a, b in imported} <= {"fusetune_core", *sys.stdlib_module_names}, path


def test_help_imports_nothing_slow():
    code = """
import sys, fusetune.cli
fusetune.cli.build()(["--help"], standalone_mode=False)
assert not {"torch", "sqlalchemy", "scipy", "fastapi"} & set(sys.modules)
"""
    assert "export" in python(code)


def test_the_kernels_need_only_torch():
    code = """
import sys
sys.modules.update(dict.fromkeys("numba llvmlite triton scipy sqlalchemy httpx pydantic yaml psutil".split()))
import torch, fusetune_kernels as fk
x = torch.randn(4, 2, 2, 16)
with fk.trace() as calls:
    fk.fused_apply_rotary_pos_emb(x, torch.randn(4, 1, 1, 16))
    fk.fused_layer_norm(fk.fused_rms_norm_fn(x, None), 16)
    fk.flash_attention(x, x, x)
    fk.update_kronecker_factors([torch.eye(2), torch.eye(16)], x[0, 0], 0.9)
print(*(call.config.implementation for call in calls))
"""
    assert python(code).split() == ["torch"] * 5


def test_the_source_roots_shadow_nobody_from_the_repository_root(tmp_path):
    for name in ("kernels", "tuner"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("THEIRS = True")
    python(
        f"import sys; sys.path += [{str(tmp_path)!r}]; import kernels, tuner; assert kernels.__file__ and tuner.THEIRS"
    )
    without = """
import importlib.machinery as machinery
find = machinery.PathFinder.find_spec  # as if the `kernels` distribution were not installed
machinery.PathFinder.find_spec = lambda name, path=None, target=None: find(name, ["."] if name == "kernels" else path)
import importlib.metadata as metadata
named = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: named("absent" if name == "kernels" else name)
from transformers import LlamaForCausalLM
print(LlamaForCausalLM.__name__)
"""
    assert python(without) == "LlamaForCausalLM\n"
