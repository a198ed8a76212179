"""`tune replay` and the files that it reads."""

import gzip
import json
import sys

import pytest

from fusetune.cli import main
from fusetune.search import recorded_csv, recording
from fusetune.search.recording import read_recording
from fusetune_core.types import Config

CLEAN = (
    "tile,order,copy,status,time_ms\n1,rows,false,failed,\n2,rows,false,ok,4\n2,rows,true,ok,2.5\n4,columns,true,ok,2\n"
)


@pytest.fixture
def tune(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tune", "replay", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def save(tmp_path):
    def write(content, name="space.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def test_scores_count_failures_and_stop_at_the_end_of_the_space(tune, save):
    text = "n,status,time_ms\n3,ok,2\n1,failed,\n4,ok,1\n2,ok,4\n"
    code, out, _ = tune(save(text), "--trials=9,1,2,3", "--strategy=exhaustive", "--json")
    assert code == 0
    expected = {1: 0.0, 2: 0.25, 3: 0.5, 9: 1.0}
    assert json.loads(out) == [{"strategy": "exhaustive", "trials": n, "score": s} for n, s in expected.items()]


def test_a_table_of_several_strategies(tune, save):
    code, out, _ = tune(save(CLEAN), "--trials=4", "--strategy=Model", "--strategy=random")
    assert code == 0
    assert [line.split() for line in out.splitlines() if "1.000" in line] == [["model", "1.000"], ["random", "1.000"]]


def test_a_warm_file_may_hold_some_of_the_rows(tune, save):
    rows = [f"{a},{b},ok,{1 if (a, b) == (13, 7) else 10}\n" for a in range(20) for b in range(20)]
    space = save("a,b,status,time_ms\n" + "".join(rows))
    warm = save("b,a,status,time_ms\n7,13,ok,30\n1,1,ok,50\n99,99,ok,1\n", "warm.csv")

    def score(*more):
        return json.loads(tune(space, "--trials=1", "--seeds=2", "--json", *more)[1])[0]["score"]

    assert (score(), score("--warm", warm)) == (pytest.approx(0.1), 1)
    assert "no config in common" in tune(space, "--trials=1", "--seeds=1", "--warm", save(CLEAN, "other.csv"))[2]


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.upper(),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ",\t"),
        CLEAN.replace("\n", ",,\n"),
        "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
        CLEAN.replace("\n2,", "\n2.0,").replace("failed,", "timeout"),
    ],
)
def test_files_as_people_save_them(save, saved):
    times = read_recording(save(saved)).times
    assert times == read_recording(save(CLEAN)).times
    assert times[Config.of("recorded", {"tile": 2, "order": "rows", "copy": True})] == 0.0025


def test_a_comma_in_a_name_is_not_the_delimiter_and_windows_1252_is_read(save):
    times = read_recording(save("tile (m,n)\tstatus\ttime_ms\né\tok\t2\n".encode("cp1252"))).times
    assert times == {Config.of("recorded", {"tile (m,n)": "é"}): 0.002}


def test_several_implementations(save):
    text = "implementation,tile,backend,status,time_ms\nnumba,8,,ok,1\nnumba,2,,ok,2\ntorch,,math,ok,3\nbare,,,ok,4\n"
    spaces = read_recording(save(text)).spaces
    assert {name: list(space) for name, space in spaces.items()} == {
        "bare": [{}],
        "numba": [{"tile": 2}, {"tile": 8}],
        "torch": [{"backend": "math"}],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no configs"),
        ("a,time_ms\n1,2\n", "line 1: no status column"),
        ("a,a,status,time_ms\n", "a name of its own"),
        ("a,status,time_ms\n1,failed,\n", "no optimum"),
        (CLEAN + "8,rows,true,okay,1\n", "line 6: unknown status 'okay'"),
        (CLEAN + "8,rows,true,ok,\n", "line 6: an ok row's time_ms"),
        (CLEAN + "8,rows,true,ok,nan\n", "line 6: an ok row's time_ms"),
        (CLEAN + "8,rows,true,ok,-1\n", "line 6: an ok row's time_ms"),
        (CLEAN + "8,rows,true,ok,1,5\n", "line 6: the row has 6 cells"),
        (CLEAN + "8,,true,ok,1\n", "line 6: order is empty in some rows"),
        (CLEAN + "2,rows,true,ok,1\n", "line 6: this config has a row already"),
        (",".join(map(str, range(100))), "limit of 64"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "truncated or damaged"),
        (b"\0\1\2", "not a text file"),
    ],
)
def test_a_bad_file_gets_one_message(tune, save, content, message):
    code, out, err = tune(save(content))
    assert (code, out) == (2, "")
    assert "space.csv" in err and message in err


def test_limits(tune, save, monkeypatch):
    assert "limit of 64 MiB" in tune(save(gzip.compress(b"\n" * (recording.MAX_BYTES + 1), 1)))[2]
    monkeypatch.setattr(recorded_csv, "MAX_ROWS", 3)
    assert "limit of 3 rows" in tune(save(CLEAN))[2]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--trials=0", "--trials takes"),
        ("--trials=many", "--trials takes"),
        ("--seeds=0", "--seeds"),
        ("--strategy=modle", "Did you mean 'model'"),
        ("--warm=absent.csv", "cannot read absent.csv"),
    ],
)
def test_bad_flags(tune, save, flag, message):
    code, _, err = tune(save(CLEAN), flag)
    assert code == 2
    assert message in err
