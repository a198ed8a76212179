"""How FUSETUNE_CONFIGS names several tables."""

import pytest

from fusetune_core.sources import join_sources, split_sources

SERVER, FILE_SERVER = "http://tuning:8000", "https://files.example/t.json"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.json", "b.json", "12:30,final.json"):
        (tmp_path / name).touch()


@pytest.mark.parametrize("separator", [",", ":", ", "])
@pytest.mark.parametrize(
    "sources",
    [
        ["a.json"],
        ["a.json", "b.json"],
        ["absent.json", "b.json", "gone.json"],
        ["12:30,final.json"],
        ["a.json", "12:30,final.json", "b.json"],
        [SERVER],
        [SERVER, "absent.json"],
        ["http://tuning", "a.json"],
        ["a.json", "HTTP://[::1]:8000/", "b.json"],
        [f"{SERVER}/api/v1/releases/v3/table", "absent.json"],
        [FILE_SERVER, SERVER, FILE_SERVER],
        [f"{FILE_SERVER}?at=12:30&keys=x,y", "a.json"],
        [f"{FILE_SERVER}?mirrors=http://x,http://y"],
    ],
    ids=" ".join,
)
def test_a_separator_inside_a_url_or_a_files_name_is_not_one(sources, separator):
    assert split_sources(separator.join(sources)) == sources


def test_a_space_ends_any_url():
    assert split_sources(f"{FILE_SERVER},absent.json") == [f"{FILE_SERVER},absent.json"]
    assert split_sources(join_sources([FILE_SERVER, "absent.json"])) == [FILE_SERVER, "absent.json"]


def test_empty_places_are_left_out():
    assert split_sources(":a.json,, b.json:") == ["a.json", "b.json"]
    assert split_sources("") == split_sources(" , ") == []
