"""States in which a page could mislead: twin devices, paged lists, pins under bans, lost races and flagged times."""

import time
from dataclasses import replace

import pytest

from fusetune.select import publish
from fusetune.store import study_id
from fusetune_server.pages import report
from support import history
from support.history import DEFAULT, TORCH, config, make_round, make_study, make_trial
from support.markup import Document
from support.server import make_token
from support.team import fill_flagged, fill_times


@pytest.fixture
def study(store):
    (only,) = fill_times(store, [({}, 1e-5)])
    return only


def problem_page(get, study):
    return get(f"/studies/{study_id(study)}")


def test_a_reader_is_told_the_role_wherever_a_control_is_missing(db, store, study, client, get):
    publish(store, reviewed_against=None, who="a")
    store.rules.pin(study, TORCH, who="a", reason="safer")
    publish(store, reviewed_against=1, who="a")
    store.rules.ban("rope", config(64), who="a", reason="hangs")
    places = [
        (f"/studies/{study_id(study)}", "Pinning and banning need"),
        ("/releases/1", "Rolling back needs"),
        ("/releases", "Publishing needs"),
        ("/releases", "Undoing one needs"),
    ]
    assert not any("the role" in get(path).text for path, _ in places)
    client.headers["Authorization"] = f"Bearer {make_token(db, 'viewer', 'read')}"
    for path, words in places:
        assert f"{words} a token with the role publish" in get(path).text
    assert "the role" not in Document(report.build(store)).text


def test_one_model_with_two_thread_counts_is_two_devices_everywhere(store, get):
    name = "Intel(R) Xeon(R) Platinum 8488C CPU with a very long name @ 2.00GHz"
    devices = [replace(history.OTHER_DEVICE, name=name, units=units) for units in (4, 8)]
    for device in devices:
        (study,) = fill_times(store, [({}, 1e-5)], device=device)
        store.rules.ban("rope", TORCH, problem=study.problem, device=device, who="a", reason="slow")
    for page in (*map(get, ("/", "/winners", "/releases", "/compare")), Document(report.build(store))):
        assert page.text.count(name) == sum(page.text.count(str(device)) for device in devices) > 0
    assert [row["Device"] for row in get("/winners").rows("Winners")] == list(map(str, devices))
    assert f"A {devices[0]} B {devices[1]} B over A" in get("/compare").text
    labels = get("/").figures["gains"]["layout"]["yaxis"]["ticktext"]
    assert [label[-11:] for label in labels] == ["(x86_64 ×4)", "(x86_64 ×8)"]


def test_every_page_of_winners_has_the_summary_and_columns_of_all_its_rows(store, get):
    history.fill(store, 76, 3)
    first, second = (get(f"/winners?page={number}") for number in (1, 2))
    assert {row["pass"] for row in first.rows("Winners")} == {"forward"}
    assert first.rows("Winners")[0].keys() == second.rows("Winners")[0].keys()
    assert all("In every row: batch 1 on Made-up GPU" in page.text for page in (first, second))
    assert "In every row: dtype bf16 pass backward" in get("/winners?axis.pass=backward").text


def test_rows_of_several_environments_say_which(store, get):
    environments = [replace(history.ENVIRONMENT, source=letter * 12) for letter in "abc"]
    for number, environment in enumerate(environments):
        history.fill(store, 1, 3, environment=environment, started=history.EPOCH + 100 * number)
    assert {row["Environment"] for row in get("/winners?state=stale").rows("Winners")} == {*map(str, environments[:2])}
    assert "Environment" not in get("/winners").rows("Winners")[0]


def test_a_pin_from_outside_the_round_keeps_the_rounds_comparison(store, study, get):
    store.add_trial(study, make_trial(store.runs().items[0].run, config(16), 15e-6, noise=0))
    store.rules.pin(study, config(16), who="a", reason="least memory")
    page = problem_page(get, study)
    assert [(row["Verdict"], row["Over the round's best"]) for row in page.rows("Candidates")] == [
        ("winner", "–"),
        ("best in round", "1.00×"),
        ("slower", "2.00×"),
        ("slower", "3.00×"),
    ]
    assert len(page.figures["round"]["layout"]["yaxis"]["ticktext"]) == 3 and "No round" not in page.text


def test_with_no_winner_the_page_names_what_a_job_runs(store, study, get):
    for banned in (config(64), TORCH, DEFAULT):
        store.rules.ban("rope", banned, who="a", reason="hangs")
    page = problem_page(get, study)
    assert "A job gets triton block 32 stages 1 warps 4 all defaults are banned" in page.text
    assert "round" in page.figures

    undecided = make_study(dtype="fp32")
    store.add_study(store.runs().items[0].run.id, undecided)
    store.rules.lift(2, who="a")
    assert "A job gets torch the usual default is banned" in problem_page(get, undecided).text


def test_a_rule_warns_of_the_pins_that_it_displaces_and_an_overruled_pin_is_marked(store, study, get, client):
    def add(kind, config, **more):
        body = {"study": study_id(study), "config": config.to_json(), "reason": "why not", **more}
        return client.post(f"/api/v1/{kind}s", json=body).json()["warnings"]

    def dialog(label, of=study):
        return next(a["data-warning"] for _, a in problem_page(get, of).elements if a.get("aria-label") == label)

    assert add("pin", DEFAULT) == []
    assert dialog("Pin #3").startswith(f"This replaces pin 1 of {DEFAULT}")
    assert add("pin", TORCH)[0].startswith("This replaces pin 1")
    assert (dialog("Ban #1")[:29], dialog("Ban #2")) == ("This overrules pin 2 of torch", "")
    (other,) = fill_times(store, [({"seq_len": 2}, 1e-5)])
    assert dialog("Ban #3", other) == "It has 1 pin elsewhere, which a wider ban may overrule."
    assert add("ban", TORCH, scope="everywhere")[0].startswith("This overrules pin 2")

    text = problem_page(get, study).text
    assert "Idle pin torch overruled by ban 3" in text and "Pinned" not in text
    assert [row["Config"] for row in get("/releases").rows("Pins and bans")][:2] == [
        "torch",
        "torch overruled by ban 3",
    ]
    assert [rule["idle"] for rule in client.get("/api/v1/rules").json()["items"]] == ["", "overruled by ban 3"]
    store.rules.lift(3, who="a")
    assert "Pinned torch why not" in problem_page(get, study).text


def test_a_pin_with_no_trial_in_the_current_environment_is_marked(store, study, get):
    store.rules.pin(study, config(64), who="a", reason="safer")
    store.add_run(run := history.make_run(started=history.EPOCH + 100))
    store.add_round(make_study(environment=history.NEWER_ENVIRONMENT), make_round(run, {DEFAULT: 1e-5}))
    assert "not in effect" in get("/releases").rows("Pins and bans")[0]["Config"]
    assert "not in effect" not in problem_page(get, study).text


def test_a_lost_race_says_when_the_content_is_live(store, study, get):
    def conflict(path):
        return next(
            attributes["data-conflict"] for _, attributes in get(path).elements if "data-conflict" in attributes
        )

    lost = conflict("/releases")
    publish(store, reviewed_against=None, who="a rival")
    assert "This content is already live. a rival" in (text := get(lost).text) and "new difference" not in text
    store.rules.pin(study, TORCH, who="a rival", reason="safer")
    assert "The draft has changed since. This is the new difference." in get(lost).text
    publish(store, reviewed_against=1, who="a rival")
    assert "Yours was not published" in (text := get(lost).text) and "new difference" not in text

    lost = conflict("/releases/1")
    store.releases.rollback(1, reviewed_against=2, who="a rival")
    assert "This content is already live" in (text := get(lost).text) and "new difference" not in text


def test_implausible_and_misdated_results_are_flagged_on_every_page(store, get):
    implausible, misdated = fill_flagged(store)
    for page in (get("/"), get("/explore"), Document(report.build(store))):
        assert "Implausible: in 1 problem" in page.text and "Misdated: in 1 problem" in page.text
        assert "busy" not in page.text and "See rope forward bf16, seq_len 8192" in page.text
    assert [row["Trials"] for row in get("/winners").rows("Winners")] == ["3", "implausible 2", "misdated 2"]

    page = problem_page(get, implausible)
    (flagged,) = (row for row in page.rows("Candidates") if row["Verdict"] == "implausible")
    assert (flagged["Time"], flagged["Actions"]) == ("1.00 ns implausible", "Ban")
    assert sum("It cannot win" in row["Config"] for row in page.rows("Trials")) == 1

    assert "Misdated: the deciding round" in problem_page(get, misdated).text
    store.add_round(misdated, make_round(store.runs().items[0].run, {DEFAULT: 1e-4}, created=time.time()))
    assert "misdated" not in get("/winners").text
    assert "counts as an older one" in problem_page(get, misdated).text


def test_retracting_its_run_clears_a_flag(store, study, get):
    store.add_run(run := history.make_run())
    store.add_trial(study, make_trial(run, config(16), 1e-12))
    assert "implausible" in get("/winners").text
    store.retractions.retract(run.id, who="a", reason="a bad node")
    assert "implausible" not in (get("/").text + get("/winners").text + problem_page(get, study).text).lower()


def test_a_pruned_trial_says_so(store, study, get):
    run = store.runs().items[0].run
    store.add_trial(study, make_trial(run, config(16), 15e-6, samples=1, noise=0, notes={"pruned": 12}))
    page = problem_page(get, study)
    assert page.rows("Candidates")[-1]["Time"] == "15.0 µs pruned"
    assert "Only the median of its 12 samples is kept" in page.rows("Trials")[-1]["Config"]
