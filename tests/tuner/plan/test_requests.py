"""Flags, presets, models, shards and orders."""

import json

import pytest

from fusetune.plan.jobs import shard, spread
from fusetune.plan.parsing import parse_budget, parse_shard, parse_words
from fusetune.plan.request import make_plan
from fusetune_core.errors import InputError

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "torch_dtype": "float16",
}


def problems(*args, **options):
    return [job.problem for job in make_plan(*args, **options).jobs]


def test_words_become_a_spec_and_axes():
    words = ["--seq-len", "1,2", "demo", "--dtype=bf16", "--dtype", "fp16,", "fp32", "--causal", "--batch", "-1"]
    axes = {"seq_len": ["1", "2"], "dtype": ["bf16", "fp16", "fp32"], "causal": ["true"], "batch": ["-1"]}
    assert parse_words(words) == ("demo", axes)


@pytest.mark.parametrize("words", [["a", "b"], ["--dtype="], ["--dtype", ","], ["-x"]])
def test_stray_words_are_refused(words):
    with pytest.raises(InputError):
        parse_words(words)


def test_budgets():
    texts = ["90", "1.5m", "90s", "1m30s", "1 min 30 sec", "0:01:30", "0.025H"]
    assert [parse_budget(text) for text in texts] == [90] * len(texts)
    for text in ["", "0", "-5m", "10ms", "m", "nan", "1:30", "1..5", "31d", "9" * 5000]:
        with pytest.raises(InputError, match="budget must be"):
            parse_budget(text)


def test_the_demo_varies_the_main_axes_and_has_a_real_shape():
    demo = problems("demo", kernels=["rope"])
    for axis in ("dtype", "seq_len", "head_dim", "rotary_fraction", "transpose"):
        assert len({problem[axis] for problem in demo}) > 1
    assert any((problem["heads"], problem["head_dim"]) == (32, 128) for problem in demo)


def test_axes_that_a_pass_cannot_see_are_timed_once():
    axes = {"pass": ["forward", "backward"], "transpose": ["none", "0-1", "2-3"], "batch": ["2"]}
    assert [problem.pass_ for problem in problems("rope", axes=axes)] == ["forward"] * 3 + ["backward"]


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (None, {}, "say what to tune: a preset .*demo"),
        ("dmeo", {}, "Did you mean 'demo'"),
        ("config.json", {}, "--model"),
        ("missing.yaml", {}, "cannot read missing.yaml"),
        ("demo", {"model": "config.json"}, "not both"),
        ("rope", {"axes": {"seqlen": ["1"]}}, "Did you mean '--seq-len'"),
        ("rope", {"axes": {"trails": ["1"]}, "options": ["--trials"]}, "Did you mean '--trials'"),
        ("rope", {"axes": {"dtype": ["bf61"]}}, "--dtype of rope: unknown dtype 'bf61'. Did you mean 'bf16'"),
        ("rope", {"axes": {"head_dim": ["7"]}}, "rotary size of 7"),
        ("rope-full", {"kernels": ["kronecker"]}, "rope-full has no sweep of kronecker"),
    ],
)
def test_bad_requests(spec, options, message):
    with pytest.raises(InputError, match=message):
        make_plan(spec, **options)


@pytest.mark.parametrize("config", [LLAMA, {"text_config": LLAMA, "torch_dtype": None}])
def test_a_model_gives_its_shapes_and_dtype(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = problems(model=str(tmp_path), kernels=["rope"])
    assert {(problem.dtype, problem["head_dim"]) for problem in found} == {("fp16", 128)}
    assert {problem.axes.get(name) for problem in found for name in ("heads", "key_heads")} - {None} == {8, 32}
    uses = {(problem.pass_, problem["seq_len"]) for problem in found}
    assert uses == {("forward", 1), ("forward", 128), ("forward", 2048), ("backward", 2048)}
    everything = problems(model=str(tmp_path), axes={"seq_len": ["77"], "dtype": ["fp32"]})
    assert {(problem.dtype, problem["seq_len"]) for problem in everything if problem.kernel == "rope"} == {("fp32", 77)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": }', "line 2: not valid JSON"),
        ("[]", "one JSON object"),
        ("{}", "no kernel finds its shapes"),
        ('{"num_attention_heads": 2, "rope_theta": 1}', "it has no 'hidden_size'"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_broken_model_config(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=message):
        make_plan(model=str(tmp_path / "config.json"), kernels=["rope"])


def test_shards_split_the_problems_evenly_whatever_their_order():
    jobs = make_plan("rope-full").jobs
    shares = [shard(jobs, index, 7) for index in range(1, 8)]
    assert sorted(job.problem.key for share in shares for job in share) == sorted(job.problem.key for job in jobs)
    loads = [sum(job.problem["seq_len"] * job.problem["head_dim"] for job in share) for share in shares]
    assert max(loads) < 1.05 * min(loads)
    assert set(shard(jobs[::-1], 3, 7)) == set(shares[2])
    assert parse_shard("3/8") == (3, 8)
    for text in ("0/8", "9/8", "3", "a/b", "/8"):
        with pytest.raises(InputError, match="from 1 to N"):
            parse_shard(text)


def test_a_spread_order_covers_every_family_before_a_second_size():
    jobs = make_plan("rope", axes={"dtype": ["fp32", "bf16", "fp16"], "seq_len": ["8", "16", "32"]}).jobs
    order = spread(jobs)
    assert len(order) == len(jobs) and set(order) == set(jobs)
    assert {job.problem.dtype for job in order[:3]} == {"fp32", "bf16", "fp16"}
