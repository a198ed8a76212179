"""`tune record` and `tune audit` on kernels with planted faults, in the interpreter."""

import json

import pytest

from support.adopting import Job

# A fault, the BLOCK that has it, its status, and words of its message. 16 is the first config.
FAULTS = [
    ("slightly", 64, "wrong", "out differs"),
    ("slightly", 16, "wrong", "out differs"),
    ("column", 32, "wrong", "leaves 100 of the 400 values of out unwritten"),
    ("reversed", 32, "wrong", "out differs"),
    ("past the end", 128, "wrong", "out of bounds, 4 bytes after the end of out"),
    ("gap", 64, "wrong", "outside its tensors"),
    ("into the input", 32, "wrong", "writes 1 of the 400 values of x"),
    ("reads past the end", 32, "wrong", "depends on memory outside"),
    ("unrepeatable", 32, "unrepeatable", "different values of out"),
    ("crash", 32, "crash", "SIGSEGV"),
    ("refuses", 32, "skipped", "AssertionError"),
]
PARTIALS = ("sum", "sum,alone", "norm", "scratch", "one sum wrong", "norm,alone")


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("audit"))
    faults = [f"rows,{fault},{bad}" for fault, bad, *_ in FAULTS]
    halves = ["rows,percent,32,100,bfloat16", "rows,,0,100,float16"]
    others = ["split_vote", "gathered,100", "gathered,70000", "in_place", "factory"]
    job.said = job.record(*faults, "rows", *halves, *(f"partials,{kind}" for kind in PARTIALS), *others).stderr
    job.steps = (job.folder / "steps.txt").read_text()
    job.rows = job.audit("shapes.jsonl", status=1)
    return job


def of(rows, kernel, **options):
    own = [row for row in rows if row["kernel"] == f"planted.{kernel}"]
    own = [row for row in own if options.items() <= row["problem"]["options"].items()]
    assert own
    return own


def faulty(rows):
    return {(row["config"]["params"]["BLOCK"], row["status"]) for row in rows if row["status"] != "ok"}


@pytest.mark.parametrize(("fault", "bad", "status", "words"), FAULTS)
def test_exactly_the_planted_fault_is_found(audited, fault, bad, status, words):
    rows = of(audited.rows, "rows", fault=fault.replace("gap", "past the end"), bad=bad)
    assert len(rows) == 4 and faulty(rows) == {(bad, status)}
    assert words in next(row["message"] for row in rows if row["status"] != "ok")


def test_half_precision(audited):
    assert faulty(of(audited.rows, "rows", fault="percent")) == {(32, "wrong")}
    assert not faulty(of(audited.rows, "rows", fault=""))


def test_two_configs_that_disagree_have_no_majority(audited):
    assert faulty(of(audited.rows, "split_vote")) == {(16, "no_majority"), (32, "no_majority")}


def test_arguments_that_depend_on_the_config_are_named_and_blame_nobody(audited):
    rows = of(audited.rows, "partials")
    assert all(list(row["not_comparable"]) == ["sums"] for row in rows)
    for kind in ("sum", "scratch"):
        assert not faulty(of(rows, "partials", kind=kind))
    assert not faulty(of(rows, "partials", kind="norm", dtypes="fp32/fp32/fp32"))
    assert {status for _, status in faulty(of(rows, "partials", kind="norm", dtypes="fp32/none/fp32"))} == {
        "unverified"
    }
    assert faulty(of(rows, "partials", kind="one sum wrong")) == {(64, "wrong")}


@pytest.mark.full
def test_the_user_may_exclude_or_include_an_argument(audited):
    rows = audited.audit("shapes.jsonl", "--kernel", "split_vote", "--exclude", "split_vote:out")
    assert not faulty(rows) and rows[0]["not_comparable"] == {"out": "it was excluded"}
    rows = audited.audit("shapes.jsonl", "--kernel", "partials", "--include", "sums", status=1)
    assert faulty(of(rows, "partials", kind="scratch")) == {(32, "wrong")}
    assert "sums" in audited.tune("audit", "shapes.jsonl", "--exclude", "summs", status=2).stderr


def test_heuristics_pruners_indices_atomics_and_aliases_are_repeated(audited):
    rows = of(audited.rows, "gathered")
    assert [(row["config"]["params"]["BLOCK"], row["status"]) for row in rows] == [(32, "ok"), (64, "ok"), (128, "ok")]
    assert not faulty(of(audited.rows, "in_place"))


def test_what_cannot_be_repeated_is_listed_with_the_reason(audited):
    assert "planted.gathered cannot be repeated: with index, its index tensors hold over 65,536 values" in audited.said
    assert "hidden cannot be repeated: no attribute" in audited.said


def test_the_recording_holds_indices_and_no_floating_data(audited):
    text = (audited.folder / "shapes.jsonl").read_text()
    launches = [launch for line in text.splitlines() if isinstance(launch := json.loads(line).get("launch"), dict)]
    kept = [(each["name"], each["values"]) for launch in launches for each in launch["tensors"] if "values" in each]
    assert kept == [("index", [at * 7 % 400 for at in range(100)])] and "0.718" not in text


def test_the_scripts_own_work_is_not_run_again(audited):
    assert (audited.folder / "steps.txt").read_text() == audited.steps


@pytest.mark.full
def test_a_hang_costs_one_config_and_the_report_reads_plainly(job):
    job.record("rows,hang,32")
    assert [
        " ".join(line.split())
        for line in job.tune("audit", "shapes.jsonl", "--timeout", 2, status=1).stdout.splitlines()
    ][:5] == [
        "planted.rows",
        "fp32 100×4: 3 ok, 1 timeout",
        "BLOCK=32 num_stages=3 num_warps=4",
        "timeout: one call took more than 2 s",
        "In all: 3 ok, 1 timeout.",
    ]


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ('"storages":', '"storage":', 2, "is damaged"),
        ('"dtype":"float32"', '"dtype":"load"', 2, "is damaged"),
        ('"attribute":"rows"', '"attribute":"gone"', 1, "cannot load planted.gone"),
        ('"format":2', '"format":3', 2, "upgrade fusetune"),
    ],
)
def test_a_damaged_recording_is_named(audited, old, new, status, words):
    line = next(line for line in (audited.folder / "shapes.jsonl").read_text().splitlines() if '"launch"' in line)
    (audited.folder / "damaged.jsonl").write_text("\ufeff" + line.replace(old, new) + "\r\n\r\n")
    done = audited.tune("audit", "damaged.jsonl", status=status)
    assert words in done.stdout + done.stderr and "Traceback" not in done.stderr
