"""How a job's calls meet a table: lookup, fallback, warnings, torch.compile and recording."""

import os
import signal
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch._dynamo.testing
from torch.testing import assert_close

import fusetune_kernels as fk
from fusetune_core.errors import FusetuneWarning, TableError
from fusetune_core.shapes import read_shapes, shape_line
from fusetune_core.table import Ban, Entry, Table
from fusetune_core.types import Config
from fusetune_kernels.ops.rope import numba as cpu
from fusetune_kernels.ops.rope.description import KERNEL
from fusetune_kernels.runtime import dispatch
from fusetune_kernels.runtime.devices import describe_device

CPU = describe_device(torch.device("cpu"))
PROBLEM = KERNEL.problem({"dtype": "fp32", "seq_len": 32, "heads": 8, "head_dim": 16})
DEFAULT = KERNEL.default(PROBLEM, CPU)
TUNED = Config.of("numba", DEFAULT.params | {"tile": 1, "streaming": True})
ENTRY = Entry(PROBLEM, CPU, KERNEL.environment(CPU), TUNED)


@pytest.fixture
def load(tmp_path):
    def load(*entries, bans=()):
        Table(entries, bans).write(tmp_path / "configs.json")
        fk.load_configs(tmp_path / "configs.json")

    return load


def call(seq=32, heads=8, function=fk.fused_apply_rotary_pos_emb):
    t, freqs = torch.randn(seq, 1, heads, 16), torch.randn(seq, 1, 1, 16)
    with fk.trace() as calls:
        out = function(t, freqs)
    assert torch.equal(out, t * freqs.cos() + torch.cat((-t[..., 8:], t[..., :8]), -1) * freqs.sin())
    (only,) = calls
    return only.source, only.config


def job(code, cwd, **env):
    start = """
        import os, sys, torch, fusetune_kernels as fk
        def rope(n=32):
            return fk.fused_apply_rotary_pos_emb(torch.ones(n, 1, 8, 16), torch.zeros(n, 1, 1, 16))
    """
    program = [sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(code)]
    return subprocess.run(program, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=500)


def test_exact_then_nearest_then_default(load):
    assert call() == ("default", DEFAULT)
    load(ENTRY)
    assert call() == call() == ("exact", TUNED)
    assert call(seq=50) == call(heads=3) == call(heads=6) == call(heads=12) == ("nearest", TUNED)
    assert call(seq=1000)[0] == "default"
    fk.load_configs(None)
    assert call() == ("default", DEFAULT)


def test_huge_pages_are_a_choice_only_where_a_sweep_can_see_their_effect():
    spaces = (KERNEL.spaces(KERNEL.problem({"seq_len": n}), CPU)["numba"] for n in (16, 2048, 4096))  # 8 KiB a token
    assert [tuple(space.parameters["huge_pages"]) for space in spaces] == [(False,), (True,), (False, True)]


def test_invalid_and_banned_configs_are_not_used(load):
    load(replace(ENTRY, config=Config.of("numba", {"gone": 1})))
    assert call() == ("default", DEFAULT)
    load(ENTRY, bans=[Ban("rope", TUNED), Ban("rope", DEFAULT)])
    assert call() == ("default", Config.of("torch"))


def test_deterministic_mode_skips_unrepeatable_configs(load):
    load(replace(ENTRY, repeatable=False))
    assert call() == ("exact", TUNED)
    torch.use_deterministic_algorithms(True)
    try:
        assert call() == ("default", DEFAULT)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("entry", "message", "source"),
    [
        (replace(ENTRY, device=replace(CPU, name="Other")), "has nothing for .* It holds: Other", "default"),
        (replace(ENTRY, environment=replace(ENTRY.environment, torch="1.0")), "torch changed from 1.0", "exact"),
        (ENTRY, "tile=1 failed on .* runs instead: RuntimeError: no such tile", "default"),
    ],
)
def test_each_problem_with_a_table_warns_once_or_raises_when_strict(load, monkeypatch, entry, message, source):
    prepare = cpu.prepare

    def fussy(problem, params, *args):
        if entry is ENTRY and params == TUNED.params:
            raise RuntimeError("no such tile")
        return prepare(problem, params, *args)

    monkeypatch.setattr(cpu, "prepare", fussy)
    load(entry)
    with pytest.warns(FusetuneWarning, match=message) as caught:
        assert call()[0] == source
        call(seq=33)
    assert len(caught) == 1
    monkeypatch.setenv("FUSETUNE_STRICT", "1")
    load(entry)
    with pytest.raises(FusetuneWarning, match=message):
        call()


def test_a_broken_table_raises_and_the_loaded_one_stays(load, tmp_path):
    load(ENTRY)
    (tmp_path / "cut.json").write_text(Table([ENTRY]).dumps()[:-9])
    with pytest.raises(TableError, match=r"cut\.json is truncated"):
        fk.load_configs(tmp_path / "cut.json")
    assert call() == ("exact", TUNED)


def test_the_environment_variable(tmp_path):
    show = "with fk.trace() as calls: rope()\nprint(calls[0].source)"
    Table([ENTRY]).write(tmp_path / "good.json")
    assert job(show, tmp_path, FUSETUNE_CONFIGS="good.json").stdout == "exact\n"
    missing = job(show, tmp_path, FUSETUNE_CONFIGS="missing.json")
    assert missing.stdout == "default\n"
    assert "FUSETUNE_CONFIGS is ignored" in missing.stderr


def test_the_memo_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_REMEMBERED", 5)
    for seq in range(1, 20):
        call(seq)
    assert len(dispatch.prepared) <= 5


def test_200_lengths_make_two_graphs_and_a_later_table_takes_effect(load):
    torch._dynamo.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("inductor")
    compiled = torch.compile(lambda t, f: fk.fused_apply_rotary_pos_emb(t, f), backend=counter, fullgraph=True)
    for seq in range(1, 201):
        assert call(seq, function=compiled)[0] == "default"
    load(ENTRY)
    assert call(function=compiled) == ("exact", TUNED)
    assert counter.frame_count <= 2


def test_every_variant_trains_under_compile():
    def model(t, freqs, ends):
        t = fk.fused_apply_rotary_pos_emb(t, freqs, True, offsets=1)
        t = fk.fused_apply_rotary_pos_emb_cached(t, freqs.cos(), freqs.sin(), interleaved=True)
        t = fk.fused_apply_rotary_pos_emb_2d(t.transpose(0, 1), 2, len(t) // 2, *[freqs.transpose(0, 1)] * 4)
        return fk.fused_apply_rotary_pos_emb_thd(t.flatten(0, 1), ends, freqs).square().sum()

    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for seq in (6, 8, 10, 12):
        args = torch.randn(seq, 2, 3, 16, requires_grad=True), torch.randn(seq + 1, 1, 1, 8), torch.tensor([0, 4, 9])
        assert_close(*(torch.autograd.grad(each(*args), args[0]) for each in (compiled, model)))
    assert counter.frame_count <= 2


@pytest.mark.parametrize(
    "point", [{"transpose": "2-3", "output_transpose": True}, {"variant": "cached"}, {"variant": "packed"}]
)
@pytest.mark.parametrize("implementation", ["numba", "torch"])
def test_opcheck(point, implementation):
    problem = KERNEL.problem({"dtype": "fp32", "seq_len": 5, "batch": 2, "heads": 3, "head_dim": 8} | point)
    t, *tensors, form = KERNEL.make_inputs(problem, torch.device("cpu"))
    with dispatch.force(
        lambda kernel, p: next(c for c in kernel.defaults(p, CPU) if c.implementation == implementation)
    ):
        results = torch.library.opcheck(torch.ops.fusetune.rope, (t.requires_grad_(), *tensors, *form))
    assert set(results.values()) == {"SUCCESS"}


def test_many_threads_may_call_at_once():
    inputs = [(torch.randn(256, 2, 8, 64), torch.randn(256, 1, 1, 64)) for _ in range(8)]
    expected = [fk.fused_apply_rotary_pos_emb(*each) for each in inputs]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda each: fk.fused_apply_rotary_pos_emb(*each), inputs * 10))
    assert all(map(torch.equal, results, expected * 10))


@pytest.mark.full
def test_a_forked_child_with_an_unwritable_cache_and_its_own_counts(tmp_path):
    (tmp_path / "file").touch()  # no user, not even root, can make a folder under a file
    code = """
        import multiprocessing, numba.core.caching as caching
        caching.CacheImpl._locator_classes[1:] = []  # leave only NUMBA_CACHE_DIR
        t, freqs = torch.randn(512, 2, 8, 64), torch.randn(512, 1, 1, 64)
        expected = fk.fused_apply_rotary_pos_emb(t, freqs).numpy()
        def child():
            with fk.trace() as calls:
                same = all((fk.fused_apply_rotary_pos_emb(t, freqs).numpy() == expected).all() for _ in range(3))
            sys.exit(not same or calls[0].config.implementation != "numba")
        fk.fused_apply_rotary_pos_emb(t, freqs)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        sys.exit(process.exitcode)
    """
    done = job(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"), FUSETUNE_RECORD="shapes.jsonl")
    assert done.returncode == 0, done.stderr
    assert list(read_shapes(tmp_path / "shapes.jsonl").values()) == [5]


def test_ranks_share_a_recording_and_a_killed_one_keeps_its_problems(tmp_path):
    path = tmp_path / "shapes.jsonl"
    path.write_text(shape_line(PROBLEM, 1)[:50])
    rank = "for n in list(range(1, 101)) * 3: rope(n)\n"
    codes = [rank, rank, f"{rank}rope(777)\nos.kill(os.getpid(), 9)"]
    with ThreadPoolExecutor(3) as pool:
        ends = [done.returncode for done in pool.map(lambda c: job(c, tmp_path, FUSETUNE_RECORD=str(path)), codes)]
    assert ends == [0, 0, -signal.SIGKILL]
    with pytest.warns(FusetuneWarning, match="torn line 1,"):
        counts = {problem["seq_len"]: count for problem, count in read_shapes(path).items()}
    assert counts.pop(777) == 1
    assert sorted(counts) == list(range(1, 101))
    assert all(7 <= count <= 9 for count in counts.values())


def test_warmup_prepares_the_tables_configs_and_folds_lengths(load, tmp_path, monkeypatch):
    problems = [KERNEL.problem({**PROBLEM.axes, "seq_len": n}) for n in range(1, 1001)]
    (tmp_path / "shapes.jsonl").write_text("".join(shape_line(problem, 1) for problem in problems))
    prepared, prepare = [], cpu.prepare
    monkeypatch.setattr(cpu, "prepare", lambda *args: prepared.append(args[1]) or prepare(*args))
    load(ENTRY)
    state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        assert fk.warmup(tmp_path / "shapes.jsonl", device="cpu") == len(prepared) < 60
    assert TUNED.params in prepared
    assert torch.equal(state, torch.get_rng_state())
