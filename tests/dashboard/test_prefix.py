"""Pages served under a path prefix name no address outside it."""

import json
import re

import pytest
from fastapi.testclient import TestClient

from fusetune.store import study_id
from fusetune_server.app import create_app
from support.markup import Document
from support.team import fill_benchmarks, fill_team

ROOT = "/team/tuning"


@pytest.fixture
def mounted(store):
    with TestClient(create_app(store, root_path=ROOT), base_url="http://localhost") as client:
        yield lambda path: Document(client.get(ROOT + path).text)


def test_every_link_form_and_plot_stays_under_the_prefix(store, mounted, get):
    study, series = fill_team(store)[0], fill_benchmarks(store)
    get("/")  # what is remembered for one prefix must not serve another
    paths = ["/", "/winners?kernel=rope", "/explore", "/compare", "/runs", "/releases", "/releases/1", "/benchmarks"]
    for path in [*paths, f"/studies/{study_id(study)}", f"/benchmarks?series={series.id}", "/login", "/gone"]:
        page = mounted(path)
        named = ("href", "src", "data-then", "data-conflict")
        found = [values[name] for _, values in page.elements for name in named if name in values]
        found += re.findall(r'"(/[^"]*)"', json.dumps(page.figures))
        assert [url for url in found if not re.match(f"#|{ROOT}/(?!team)", url)] == [], path
    assert f'"http://localhost{ROOT}/api/v1/releases/1/table"' in mounted("/releases/1").text


@pytest.mark.parametrize(
    ("wanted", "path"), [(f"{ROOT}/runs", "/runs"), ("/runs", "/runs"), (f"{ROOT}//x", "/"), ("//x", "/"), ("", "/")]
)
def test_signing_in_leads_under_the_prefix(mounted, wanted, path):
    (form,) = (attributes for tag, attributes in mounted(f"/login?next={wanted}").elements if tag == "form")
    assert form["data-then"] == ROOT + path
