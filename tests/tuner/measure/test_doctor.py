import json
import os
import subprocess
import sys
from dataclasses import replace

import pynvml
import pytest
import torch

from fusetune import doctor
from fusetune.doctor import c_compiler, driver_for_ptxas, gpu_access
from fusetune.measure import nvml
from fusetune_core.table import Entry, Table
from fusetune_core.types import Config, Device, Environment, Problem
from support.fake_cuda import UUIDS, Card, StandInWorker

DRIVER = nvml.Driver("570.86.10", (12, 8), 8)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU machine fails without a C compiler")
def test_on_this_machine_a_missing_c_compiler_is_only_a_note():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "fusetune", "doctor", "--json"]
    variables = {"CC": "/no/such/cc", "FUSETUNE_CONFIGS": "/no/such/table.json", "FUSETUNE_STRICT": "1"}
    found = json.loads(subprocess.check_output(command, env=os.environ | variables))
    states = {each["subject"]: each["state"] for each in found}
    assert {"cpu": "ok", "GPU": "note", "C compiler": "note", "tune compile": "ok"}.items() <= states.items()
    assert states["table"] == "note"


def test_without_torch_it_says_so_and_exits_1():
    code = "import sys; sys.modules['torch'] = None; from fusetune.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "doctor"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "fix: pip install 'torch>=2.11'" in done.stdout


def test_on_a_gpu_machine_it_examines_each_card_and_the_toolchain(monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")
    card = Card()
    card.install(monkeypatch)
    card.compute_modes[1] = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    (tmp_path / "file").touch()
    monkeypatch.setattr(doctor, "Worker", StandInWorker)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setenv("CC", "/no/such/cc")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    found = {finding.subject: finding for finding in doctor.examine()}
    assert found["GPU"].detail == "2 found, driver 570.86.10 (CUDA 12.8)"
    assert found["cuda:0"].state == found["cuda:1"].state == "ok"
    assert found["compute mode"].detail.startswith("cuda:1 is in exclusive-process mode")
    assert found["C compiler"].state == found["Triton cache"].state == "fail"
    needs = triton.backends.nvidia.compiler.get_ptxas(90).version
    assert found["ptxas"].state == ("ok" if needs.startswith("12.") else "fail")


@pytest.mark.parametrize(
    ("count", "cuda", "driver", "state", "says"),
    [
        (8, "12.9", DRIVER, "ok", "8 found"),
        (8, "13.0", DRIVER, "fail", "too old for this torch"),
        (0, None, DRIVER, "fail", "built without CUDA"),
        (0, "12.8", DRIVER, "note", "torch sees no GPU"),
        (8, "12.8", None, "note", "without NVML"),
    ],
)
def test_why_torch_cannot_use_the_gpus(count, cuda, driver, state, says):
    finding = gpu_access(count, cuda, None, driver)
    assert (finding.state, says in finding.detail, bool(finding.fix)) == (state, True, state != "ok")


@pytest.mark.parametrize(
    ("mode", "states"), [("DEFAULT", []), ("EXCLUSIVE_PROCESS", ["note"]), ("PROHIBITED", ["fail"])]
)
def test_a_card_that_processes_cannot_share(monkeypatch, mode, states):
    card = Card()
    card.install(monkeypatch)
    card.compute_modes[1] = getattr(pynvml, f"NVML_COMPUTEMODE_{mode}")
    found = list(doctor.compute_mode("cuda:1"))
    assert [each.state for each in found] == states
    assert all(f"-i GPU-{UUIDS[1]} -c DEFAULT" in each.fix for each in found)
    assert not list(doctor.compute_mode("cuda:0")) and not card.contexts


def test_a_driver_must_be_of_the_major_version_of_tritons_ptxas():
    assert driver_for_ptxas("sm_90", "12.9", "TRITON_PTXAS_PATH", DRIVER).state == "ok"
    finding = driver_for_ptxas("sm_90", "13.4", "TRITON_PTXAS_PATH", DRIVER)
    assert finding.state == "fail"
    assert "point TRITON_PTXAS_PATH at a ptxas from CUDA 12" in finding.fix


def test_no_c_compiler_on_the_path(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install gcc" in c_compiler("fail").fix


@pytest.mark.parametrize(
    ("entries_from", "expected"),
    [
        ("", [("ok", "uses its own"), ("note", "to one of: SXM")]),
        ("SXM", [("ok", "uses its own"), ("ok", "uses the entries of SXM")]),
        ("A100", [("note", "matches no device"), ("ok", "uses its own"), ("note", "jobs run the defaults")]),
    ],
)
def test_the_tables_that_a_job_would_load(monkeypatch, tmp_path, entries_from, expected):
    sxm = Device("cuda", "SXM", "sm_90", 132)
    assert not list(doctor.job_tables([sxm]))
    entry = Entry(Problem.of("k", "forward", "bf16", {}), sxm, Environment("", "", ""), Config("torch"))
    Table([entry]).write(tmp_path / "site.json")
    monkeypatch.setenv("FUSETUNE_CONFIGS", f"{tmp_path}/site.json,{tmp_path}/absent.json")
    monkeypatch.setenv("FUSETUNE_ENTRIES_FROM", entries_from)
    found = list(doctor.job_tables([sxm, replace(sxm, name="PCIe")]))
    expected = [("ok", "site.json: entries 1"), ("note", "absent.json"), *expected]
    for finding, (state, words) in zip(found, expected, strict=True):
        assert finding.state == state and words in finding.detail + finding.fix
