"""Specs, as people write and save them."""

import itertools

import pytest

from fusetune.plan.request import make_plan
from fusetune_core.errors import InputError

YAML = """\
kernel: rope
axes:
  dtype: [bf16, fp16]
  seq_len: [2048, 4096]
  head_dim: [128, 256]
  rotary_fraction: [0.5, 1.0]
  transpose: [none, 0-1, 2-3]
  batch: 2
trials: 30
"""
TOML = """\
kernel = "rope"
trials = 30

[axes]
dtype = ["bf16", "fp16"]
seq_len = [2048, 4096]
head_dim = [128, 256]
rotary_fraction = [0.5, 1.0]
transpose = ["none", "0-1", "2-3"]
batch = 2
"""


@pytest.fixture
def plan(tmp_path):
    def read(content, name="spec.yaml", **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return make_plan(str(tmp_path / name), **flags)

    return read


def test_every_combination_is_a_job(plan):
    jobs = plan(YAML).jobs
    assert len({job.problem for job in jobs}) == len(jobs) == 2 * 2 * 2 * 2 * 3
    assert {job.problem["transpose"] for job in jobs} == {"none", "0-1", "2-3"}
    assert {(job.reference, job.trials, job.problem["heads"]) for job in jobs} == {("rope", 30, 32)}


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (TOML, "spec.toml"),
        (TOML.replace("\n", "\r\n").encode("utf-8-sig"), "SPEC.TOML"),
        (YAML.replace("\n", "\r\n").encode("utf-8-sig"), "spec.yml"),
        (YAML.encode("utf-16"), "spec.yaml"),
        (("\ufeff" + TOML).encode("utf-16-be"), "spec.toml"),
        (("# café – 5 €\n" + YAML.replace(" ", "\xa0")).encode("cp1252"), "spec.yaml"),
        (("# café\n" + TOML).encode("cp1252"), "spec.toml"),
        (f"# {'a.[' * 2000}\n" + TOML.replace('"rope"', f'"""\nrope{" " * 2000}"""'), "spec.toml"),
        (YAML.replace(" ", "\xa0"), "spec.yaml"),
        (YAML.upper(), "spec.yaml"),
        ("---\n\n" + YAML.replace("\n", "  # é\n\n"), "spec.yaml"),
        (YAML.replace("[bf16, fp16]", "BF16, torch.bfloat16, half").replace("seq_len", "seq-len"), "spec.yaml"),
        (YAML.replace("none", "null").replace("2048", "2_048"), "spec.yaml"),
    ],
    ids=itertools.count(),
)
def test_other_spellings_give_the_same_jobs(plan, content, name):
    assert plan(content, name).jobs == plan(YAML).jobs


def test_sweeps_inherit_from_the_top_and_from_anchors(plan):
    made = plan("""
        kernel: rope
        trials: 5
        strategy: Random
        seed: 3
        budget: 1h30m
        axes: {dtype: fp16}
        sweeps:
          - axes: &small {seq_len: 8, heads: 2}
          - axes: {<<: *small, heads: [2, 4]}
            trials: 9
          - axes: {dtype: fp32}
    """)
    found = [(job.problem.dtype, job.problem["seq_len"], job.problem["heads"], job.trials) for job in made.jobs]
    assert found == [("fp16", 8, 2, 9), ("fp16", 8, 4, 9), ("fp32", 2048, 32, 5)]
    assert (made.strategy, made.seed, made.budget) == ("random", 3, 5400)


def test_a_flag_replaces_its_axis(plan):
    jobs = plan(YAML, axes={"dtype": ["float32"], "heads": ["3"]}).jobs
    assert len(jobs) == 24
    assert {(job.problem.dtype, job.problem["heads"]) for job in jobs} == {("fp32", 3)}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kernel: rope", "kernel: ropes", "line 1: unknown kernel 'ropes'. Did you mean 'rope'"),
        ("kernel: rope", "kernel: [rope]", "line 1: kernel takes one value"),
        ("kernel: rope", "format: 2\nnovel: 1", "line 1: this spec has format 2"),
        ("kernel: rope\n", "", "line 1: this sweep names no `kernel`"),
        ("fp16]", "\n    fp61]", "line 4: unknown dtype 'fp61'"),
        ("seq_len", "seqlen", "line 4: unknown rope axis 'seqlen'. Did you mean 'seq_len'"),
        ("[2048, 4096]", "[]", "line 4: seq_len has no values"),
        ("[2048, 4096]", "", "line 4: seq_len has no values"),
        ("[2048, 4096]", "[[1]]", "line 4: seq_len takes a flat list"),
        ("[2048, 4096]", "-1", "line 4: seq_len must be a positive whole number"),
        ("[2048, 4096]", "[1", "line 5: not valid YAML.* from line 4"),
        ("[2048, 4096]", "\x01", "line 4: not valid YAML"),
        ("  head_dim", "\thead_dim", "line 5: not valid YAML.*not tabs"),
        ("head_dim", "seq_len", "line 5: 'seq_len' is given twice"),
        ("head_dim", "SEQ-LEN", "line 5: 'seq_len' is given twice"),
        ("[128, 256]", "6", "line 2: .*rotary size of 3"),
        ("trials: 30", "trails: 30", "line 9: unknown key 'trails'. Did you mean 'trials'"),
        ("trials: 30", "trials: 0", "line 9: trials must be"),
        ("trials: 30", "sweeps: []", "line 9: `sweeps` must be a list"),
        ("trials: 30", "trials: " + "[" * 100_000, "line 9: .*nest"),
        ("trials: 30", "trials:\n" + "- " * 20, "line 10: nested more than"),
        ("trials: 30", "trials: &a [*a]", "line 9: its aliases expand past"),
        (YAML, "", "line 1: expected a sweep"),
        (YAML, "#" * 300_000, "larger than the limit"),
    ],
    ids=lambda text: text[:24],
)
def test_a_broken_yaml_spec_names_its_line(plan, old, new, message):
    with pytest.raises(InputError, match=message):
        plan(YAML.replace(old, new))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TOML.replace('"fp16"', '"fp61"'), r"spec.toml, at axes.dtype\[1\]: unknown dtype"),
        (TOML.replace("seq_len", "seqlen"), "at axes.seqlen: unknown rope axis"),
        (TOML.replace("30", "thirty"), "line 2: not valid TOML"),
        (TOML + "heads = [1,", "line 11: not valid TOML"),
        (
            'kernel="rope"\n[[sweeps]]\naxes.heads=1\n# heads\n[[sweeps]]\naxes={heads=0}',
            r"at sweeps\[1\].axes.heads: heads must be",
        ),
        ('[[sweeps]]\nkernel="rope"\n\n[[sweeps]]\ntrials=1', r"at sweeps\[1\]: this sweep names no `kernel`"),
        ("a=" + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_broken_toml_spec_names_its_line_or_key(plan, content, message):
    with pytest.raises(InputError, match=message):
        plan(content, "spec.toml")


def test_aliases_that_multiply_are_refused(plan):
    levels = [f"l{i + 1}: &l{i + 1} [{', '.join([f'*l{i}'] * 10)}]" for i in range(10)]
    with pytest.raises(InputError, match="aliases expand past"):
        plan("\n".join(["l0: &l0 x", *levels]))


def test_a_huge_sweep_is_refused_before_it_is_expanded(plan):
    values = list(range(2, 2002, 2))
    with pytest.raises(InputError, match="1,000,000,000,000 problems, and the limit is 100,000"):
        plan(f"kernel: rope\naxes: {{seq_len: {values}, batch: {values}, heads: {values}, head_dim: {values}}}")
