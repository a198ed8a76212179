"""Noisy results, and options that some problems omit, on every page."""

from fusetune.store import study_id
from fusetune_server.pages import report
from support.markup import Document
from support.team import fill_noisy


def test_noise_is_flagged_and_left_out_of_means(store, get, client):
    noisy = fill_noisy(store)
    for path in ("/", "/explore", "/releases", f"/studies/{study_id(noisy)}"):
        assert "Noisy:" in get(path).text, path
    assert "Noisy:" in Document(report.build(store)).text
    assert "Over the default config 2.00×" in get("/").text
    assert [row["seq_len"] for row in get("/winners").rows("Winners") if "noisy" in row["Winner"]] == ["4096"]
    figures = get("/explore?x=seq_len&y=training").figures
    for name in ("heat", "scaling", "roofline"):
        assert [len(trace["x"]) for trace in figures[name]["data"] if trace.get("name") == "Noisy"] == [1], name
    assert get("/explore?axis.seq_len=4096").figures["heat"]["data"][0]["z"] == [[None]]
    cells = client.get("/api/v1/pivot?by=training").json()["items"]
    assert [(cell["values"], cell["count"], cell["noisy"]) for cell in cells] == [([False], 3, 1), ([True], 1, 0)]


def test_an_omitted_option_has_its_default(store, get):
    fill_noisy(store)
    assert sorted(row["training"] for row in get("/winners").rows("Winners")) == ["false"] * 4 + ["true"]
    assert len(get("/winners?axis.training=false").rows("Winners")) == 4
